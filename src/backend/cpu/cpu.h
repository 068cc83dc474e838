/* The CPU back end's own passes, and how it runs a kernel. */
#ifndef TRM_BACKEND_CPU_CPU_H
#define TRM_BACKEND_CPU_CPU_H

#include "backend/fusion/fusion.h"
#include "backend/fusion/kernel.h"

/* A result with more elements than this does not stay in the level 2 cache. */
enum { TRM_CACHED_ELEMENTS = 256 * 1024 };

/* Gives each kernel its code. */
void trm_generate_code(trm_program *program);
/* Joins neighbouring kernels that can run part by part. */
void trm_form_chains(trm_program *program);

/* The back end's `describe`. */
void trm_describe_work(const trm_op *op, trm_work *work);

/* Appends the body of a trm_code_fn, and sets the kernel's outer loop. */
void trm_print_kernel_code(trm_text *text, trm_kernel *kernel, trm_arena *arena);
/* A kernel's `resize`: shares its work out among threads. */
void trm_resize_kernel(const trm_op *op);

void trm_evaluate_kernel(const trm_op *op, const trm_buffers *io);
/* Whether a kernel that has its code can run in equal parts. For each operand, gives whether part i
 * touches only the i-th part of it. */
bool trm_kernel_divides(const trm_op *op, int64_t parts, bool *out_is_sliced);
/* On the calling thread, with a head's scratch for one. */
void trm_run_kernel_part(const trm_op *op, const trm_buffers *io, int64_t part, int64_t parts);

void trm_finish_tile(const trm_head_call *call, const float *tile, int64_t stride, int64_t row,
                     int64_t rows, int64_t column, int64_t columns);

static inline void trm_prefetch_tile(const trm_head_call *call, int64_t row, int64_t rows,
                                     int64_t column, int64_t columns) {
  if (call->prefetches) call->code(call->arguments, row, rows, NULL, 0, column, columns);
}

#endif
