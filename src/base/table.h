/* A hash table from bytes to pointers. */
#ifndef TRM_BASE_TABLE_H
#define TRM_BASE_TABLE_H

#include "base/arena.h"

/* Start one as `{.arena = arena}`. It copies its keys. */
typedef struct trm_table {
  trm_arena *arena;
  struct trm_entry *entries;
  size_t count, capacity;
} trm_table;

/* The place of the key's value, which is NULL at first. Valid until the next key is added. */
void **trm_table_slot(trm_table *table, const void *key, size_t bytes);
/* NULL if the key is absent. */
void *trm_table_find(const trm_table *table, const void *key, size_t bytes);

uint64_t trm_hash(const void *data, size_t bytes);

#endif
