#include "base/arena.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"

/* GCC says in one way that ASan is on, and Clang in another. */
#ifndef __has_feature
#define __has_feature(feature) 0
#endif
#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
#include <sanitizer/asan_interface.h>
enum { GUARD_BYTES = 16 };
#else
#define ASAN_POISON_MEMORY_REGION(at, bytes) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(at, bytes) ((void)0)
enum { GUARD_BYTES = 0 };
#endif

enum { CHUNK_BYTES = 32 * 1024 };

struct trm_chunk {
  struct trm_chunk *previous;
  size_t capacity;
  char bytes[];
};

struct trm_cleanup {
  struct trm_cleanup *previous;
  void (*release)(void *);
  void *resource;
};

void *(*trm_allocator)(size_t bytes) = malloc;

static void *take(trm_arena *arena, size_t bytes, size_t alignment) {
  if (bytes > PTRDIFF_MAX / 2) return NULL;
  size_t needed = bytes + alignment + GUARD_BYTES;
  if (!arena->chunk || arena->chunk->capacity - arena->used < needed) {
    size_t capacity = TRM_MAX(needed, (size_t)CHUNK_BYTES);
    struct trm_chunk *chunk = trm_allocator(sizeof *chunk + capacity);
    if (!chunk) return NULL;
    *chunk = (struct trm_chunk){arena->chunk, capacity};
    ASAN_POISON_MEMORY_REGION(chunk->bytes, capacity);
    arena->chunk = chunk;
    arena->used = 0;
  }
  char *start = arena->chunk->bytes + arena->used;
  start += -(uintptr_t)start & (alignment - 1);
  arena->used = (size_t)(start - arena->chunk->bytes) + bytes + GUARD_BYTES;
  ASAN_UNPOISON_MEMORY_REGION(start, bytes);
  return start;
}

static void *take_or_raise(trm_arena *arena, size_t bytes, size_t alignment) {
  void *memory = take(arena, bytes, alignment);
  if (!memory) trm_raise(TRM_OUT_OF_MEMORY, "cannot allocate %zu bytes", bytes);
  return memory;
}

void *trm_alloc(trm_arena *arena, size_t count, size_t size) {
  size_t bytes;
  if (__builtin_mul_overflow(count, size, &bytes)) bytes = SIZE_MAX;
  return memset(take_or_raise(arena, bytes, sizeof(int64_t)), 0, bytes);
}

void *trm_alloc_buffer(trm_arena *arena, size_t bytes) {
  return take_or_raise(arena, bytes, TRM_CACHE_LINE);
}

void *trm_copy(trm_arena *arena, const void *data, size_t bytes) {
  void *copy = take_or_raise(arena, bytes, sizeof(int64_t));
  return bytes ? memcpy(copy, data, bytes) : copy;
}

char *trm_copy_string(trm_arena *arena, const char *text) {
  return text ? trm_copy(arena, text, strlen(text) + 1) : NULL;
}

void trm_arena_defer(trm_arena *arena, void (*release)(void *), void *resource) {
  struct trm_cleanup *cleanup = take(arena, sizeof *cleanup, sizeof(int64_t));
  if (!cleanup) {
    release(resource);
    trm_raise(TRM_OUT_OF_MEMORY, "cannot allocate %zu bytes", sizeof *cleanup);
  }
  *cleanup = (struct trm_cleanup){arena->cleanup, release, resource};
  arena->cleanup = cleanup;
}

void trm_arena_rewind(trm_arena *arena, trm_arena mark) {
  for (; arena->cleanup != mark.cleanup; arena->cleanup = arena->cleanup->previous)
    arena->cleanup->release(arena->cleanup->resource);
  while (arena->chunk != mark.chunk) {
    struct trm_chunk *chunk = arena->chunk;
    arena->chunk = chunk->previous;
    free(chunk);
  }
  arena->used = mark.used;
}

void trm_arena_free(trm_arena *arena) { trm_arena_rewind(arena, (trm_arena){0}); }

static void free_child(void *child) { trm_arena_free(child); }

trm_arena *trm_arena_child(trm_arena *parent) {
  trm_arena *child = TRM_NEW(parent, trm_arena, 1);
  trm_arena_defer(parent, free_child, child);
  return child;
}

void *trm_grow(trm_arena *arena, void *items, int count, int *capacity, size_t size) {
  if (count < *capacity) return items;
  if (count > INT_MAX / 2) trm_raise(TRM_OUT_OF_MEMORY, "a list has grown past %d items", count);
  int wanted = TRM_MAX(4, 2 * count);
  void *grown = trm_alloc(arena, (size_t)wanted, size);
  if (count) memcpy(grown, items, (size_t)count * size);
  *capacity = wanted;
  return grown;
}
