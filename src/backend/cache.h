/* The kernel cache. An entry is compiled code, followed by the recipe that it was made from and a
 * checksum of both. So neither a damaged file nor a colliding name is ever loaded.
 *
 * All that these functions give is in scratch memory. */
#ifndef TRM_BACKEND_CACHE_H
#define TRM_BACKEND_CACHE_H

#include <stdbool.h>

#include "base/text.h"

typedef struct trm_cache_entry {
  const char *recipe, *path; /* The path is NULL if there is no cache. */
} trm_cache_entry;

/* A NULL `folder` is the default one. */
trm_cache_entry trm_cache_entry_for(const char *folder, const char *recipe);
/* Empty unless the entry is whole. */
trm_text trm_cache_read(const trm_cache_entry *entry);
/* A cache that is full or read-only just stays as it is. */
void trm_cache_write(const trm_cache_entry *entry, const void *code, size_t bytes);

/* Empty if it cannot be read. */
trm_text trm_read_file(const char *path);
bool trm_append_to_file(const char *path, const void *data, size_t bytes);

#endif
