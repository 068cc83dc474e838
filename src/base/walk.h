/* Visiting plain data that is linked by pointers, in order to copy it elsewhere. */
#ifndef TRM_BASE_WALK_H
#define TRM_BASE_WALK_H

#include <stddef.h>
#include <string.h>

typedef struct trm_walker {
  /* `field` holds NULL, or the address of so many bytes that belong to the data. */
  void (*follow)(struct trm_walker *walker, const void *field, size_t bytes);
  /* These bytes, whole words, are zero in the copy. */
  void (*forget)(struct trm_walker *walker, const void *field, size_t bytes);
} trm_walker;

#define TRM_FOLLOW(walker, pointer, count) \
  (walker)->follow(walker, &(pointer),     \
                   (size_t)(count) * sizeof *(pointer)) /* NOLINT(bugprone-sizeof-expression) */
#define TRM_FOLLOW_LIST(walker, list) TRM_FOLLOW(walker, (list).at, (list).count)
#define TRM_FORGET(walker, field) \
  (walker)->forget(walker, &(field), sizeof(field)) /* NOLINT(bugprone-sizeof-expression) */

static inline void trm_follow_string(trm_walker *walker, const char *const *field) {
  walker->follow(walker, field, *field ? strlen(*field) + 1 : 0);
}

#endif
