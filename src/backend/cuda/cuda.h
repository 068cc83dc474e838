/* The CUDA back end's own passes. */
#ifndef TRM_BACKEND_CUDA_CUDA_H
#define TRM_BACKEND_CUDA_CUDA_H

#include "backend/fusion/fusion.h"
#include "runtime/cuda/device.h"

static inline trm_gpu_device *trm_gpu_of(const trm_program *program) {
  return (trm_gpu_device *)program->device;
}

/* Ops for cuBLASLt and cuDNN, whose parameters are a trm_gpu_product and a trm_gpu_convolution. */
extern const trm_op_def trm_gpu_product_def, trm_gpu_convolution_def;
extern const trm_rules trm_gpu_rules;
/* Makes the addition of a bias, and rounding to the operands' type, part of a product. */
void trm_absorb_epilogues(trm_program *program);
/* Whether cuBLASLt can do it. */
bool trm_can_multiply(const trm_program *program, const trm_gpu_product *product);
/* The float16 or bfloat16 tensor that `x` was widened from, or NULL. */
trm_tensor *trm_narrow_source(trm_builder *b, trm_tensor *x);
/* In a buffer of its own, and so as well aligned as any. */
trm_tensor *trm_aligned(trm_builder *b, trm_tensor *x);
/* Writes attention with products, on blocks of queries. */
void trm_block_attention(trm_program *program);

enum {
  TRM_ENOUGH_THREADS = 1 << 17, /* To fill a GPU. */
  TRM_MERGED_RUNS = 8,
};

/* Merge(keys, order), along the last axis. `order` has runs of indices that are sorted by their
 * keys, and each TRM_MERGED_RUNS of those become one. */
extern const trm_op_def trm_merge_def;
typedef struct trm_merge_params {
  int64_t run_length, is_descending;
} trm_merge_params;

/* Writes Sort as merges, and sorts the indices of some scatters. It is the last pass to make any.
 */
void trm_sort_by_merging(trm_program *program);
/* Whether a scatter's equal indices are then side by side, so that a thread can take each run of
 * them. */
static inline bool trm_scatters_by_runs(int64_t rows, int64_t length) {
  enum { LONGEST_WALK = 32 };
  return length > LONGEST_WALK && rows < TRM_ENOUGH_THREADS;
}

/* Appends the function's body and gives its number of threads; or 0, if the op is not generated. */
int64_t trm_print_gpu_kernel(trm_text *text, const trm_op *op);
/* Compiles and loads every generated kernel, and sets the program's `device_calls`. */
void trm_generate_gpu_code(trm_program *program);

#endif
