/* Memory for tensors that a session keeps. */
#ifndef TRM_BASE_PAGES_H
#define TRM_BASE_PAGES_H

#include "base/arena.h"

/* Zeroed and aligned to a cache line. A large block costs nothing until it is touched, and uses
 * huge pages where the system has them. */
void *trm_alloc_pages(trm_arena *arena, size_t bytes);

/* The same, for memory that no arena owns. A zeroed struct holds nothing. */
typedef struct trm_pages {
  void *data, *start;
  size_t mapped_bytes; /* Zero if `start` is from the allocator. */
} trm_pages;

trm_pages trm_new_pages(size_t bytes);
void trm_free_pages(trm_pages pages);

/* For another's memory that is about to be filled. If it is fresh, that spares most page faults. */
void trm_prefer_huge_pages(void *data, size_t bytes);

#endif
