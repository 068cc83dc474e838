/* Arenas own all memory, so that an error can unwind without leaking. */
#ifndef TRM_BASE_ARENA_H
#define TRM_BASE_ARENA_H

#include <stddef.h>
#include <stdint.h>

/* A zeroed struct is an empty arena. */
typedef struct trm_arena {
  struct trm_chunk *chunk;
  struct trm_cleanup *cleanup;
  size_t used;
} trm_arena;

/* The one source of memory; it behaves as malloc does. Tests replace it to make it fail. */
extern void *(*trm_allocator)(size_t bytes);

/* Zeroed. Raises when there is no memory or the size overflows. */
void *trm_alloc(trm_arena *arena, size_t count, size_t size);
/* For tensors: aligned to a cache line, and not zeroed. */
void *trm_alloc_buffer(trm_arena *arena, size_t bytes);
void *trm_copy(trm_arena *arena, const void *data, size_t bytes);
/* NULL gives NULL. */
char *trm_copy_string(trm_arena *arena, const char *text);

/* Calls `release(resource)` when the arena is freed, or at once if that cannot be recorded. */
void trm_arena_defer(trm_arena *arena, void (*release)(void *), void *resource);
/* Frees all that was added since `mark` was copied from the arena. */
void trm_arena_rewind(trm_arena *arena, trm_arena mark);
void trm_arena_free(trm_arena *arena);
/* A new arena that is freed with `parent`, if not before. */
trm_arena *trm_arena_child(trm_arena *parent);

#define TRM_NEW(arena, type, count) ((type *)trm_alloc(arena, (size_t)(count), sizeof(type)))
#define TRM_COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))
enum { TRM_CACHE_LINE = 64 };

#define TRM_MIN(a, b) ((a) < (b) ? (a) : (b))
#define TRM_MAX(a, b) ((a) > (b) ? (a) : (b))
static inline int64_t trm_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

/* A growing array. A zeroed one is empty. */
#define TRM_VEC(type)    \
  struct {               \
    type *at;            \
    int count, capacity; \
  }

void *trm_grow(trm_arena *arena, void *items, int count, int *capacity, size_t size);

#define TRM_PUSH(arena, vec, ...)                                                         \
  do {                                                                                    \
    __typeof__(*(vec).at) trm_item_ = __VA_ARGS__;                                        \
    (vec).at = trm_grow(arena, (vec).at, (vec).count, &(vec).capacity, sizeof trm_item_); \
    (vec).at[(vec).count++] = trm_item_;                                                  \
  } while (0)

#endif
