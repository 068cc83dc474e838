#include "base/table.h"

#include <string.h>

struct trm_entry {
  const void *key;
  size_t bytes;
  uint64_t hash;
  void *value;
};

static uint64_t mix(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * 0x9E3779B97F4A7C15U;
  return hash ^ hash >> 29;
}

/* A word at a time. Each step is a bijection, so changing any one word changes the result. */
uint64_t trm_hash(const void *data, size_t bytes) {
  uint64_t hash = mix(0, bytes), word;
  const char *at = data;
  for (; bytes >= sizeof word; bytes -= sizeof word, at += sizeof word) {
    memcpy(&word, at, sizeof word);
    hash = mix(hash, word);
  }
  for (word = 0; bytes; bytes--) word = word << 8 | (uint8_t)at[bytes - 1];
  return mix(mix(hash, word), 0);
}

static struct trm_entry *probe(const trm_table *table, const void *key, size_t bytes,
                               uint64_t hash) {
  for (size_t i = hash;; i++) {
    struct trm_entry *entry = &table->entries[i & (table->capacity - 1)];
    if (!entry->key ||
        (entry->hash == hash && entry->bytes == bytes && !memcmp(entry->key, key, bytes)))
      return entry;
  }
}

static void grow(trm_table *table) {
  trm_table grown = *table;
  grown.capacity = TRM_MAX(2 * table->capacity, (size_t)16);
  grown.entries = TRM_NEW(table->arena, struct trm_entry, grown.capacity);
  for (size_t i = 0; i < table->capacity; i++) {
    const struct trm_entry *entry = &table->entries[i];
    if (entry->key) *probe(&grown, entry->key, entry->bytes, entry->hash) = *entry;
  }
  *table = grown;
}

void **trm_table_slot(trm_table *table, const void *key, size_t bytes) {
  if (2 * table->count >= table->capacity) grow(table);
  uint64_t hash = trm_hash(key, bytes);
  struct trm_entry *entry = probe(table, key, bytes, hash);
  if (!entry->key) {
    *entry = (struct trm_entry){trm_copy(table->arena, key, bytes), bytes, hash, NULL};
    table->count++;
  }
  return &entry->value;
}

void *trm_table_find(const trm_table *table, const void *key, size_t bytes) {
  return table->count ? probe(table, key, bytes, trm_hash(key, bytes))->value : NULL;
}
