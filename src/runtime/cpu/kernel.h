/* Running a kernel on the thread pool. */
#ifndef TRM_RUNTIME_CPU_KERNEL_H
#define TRM_RUNTIME_CPU_KERNEL_H

#include "base/machine.h"
#include "runtime/kernel.h"

/* Whether so many floats do not stay in the level 2 cache. */
static inline bool trm_overflows_cache(int64_t floats) {
  return floats >= trm_floats_in_eighths(8);
}

extern const trm_routine trm_cpu_kernel_routine;
/* Does some rows of a head, or else some iterations of the outer loop, on the calling thread. */
void trm_run_kernel_range(const trm_operation *op, const trm_buffers *io, int64_t first,
                          int64_t end);

void trm_finish_tile(const trm_head_call *call, const float *tile, int64_t stride, int64_t row,
                     int64_t rows, int64_t column, int64_t columns);

static inline void trm_prefetch_tile(const trm_head_call *call, int64_t row, int64_t rows,
                                     int64_t column, int64_t columns) {
  if (call->prefetches) call->code(call->arguments, row, rows, NULL, 0, column, columns);
}

#endif
