/* Memory for tensors that a session keeps. */
#ifndef TRM_BASE_PAGES_H
#define TRM_BASE_PAGES_H

#include "base/arena.h"

/* Zeroed and aligned to a cache line. A large block costs nothing until it is touched, and uses
 * huge pages where the system has them. */
void *trm_alloc_pages(trm_arena *arena, size_t bytes);

#endif
