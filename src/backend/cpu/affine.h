/* Recognising quantised operands, however a model spells their decoding.
 *
 * These functions look at how a value of the Program is computed, and add ops that compute parts of
 * it. A pass prunes what it then leaves unused. */
#ifndef TRM_BACKEND_CPU_AFFINE_H
#define TRM_BACKEND_CPU_AFFINE_H

#include "compile/rewrite.h"

typedef struct trm_whole_range {
  int64_t low, high;
} trm_whole_range;

/* Whether all elements, of whatever type, are sure to be modest whole numbers. Gives their limits.
 */
bool trm_are_whole(trm_tensor *x, trm_whole_range *out);

/* (codes - zero) * scale + bias. All have one shape, and all but the codes may be NULL. */
typedef struct trm_affine {
  trm_tensor *codes, *zero, *scale, *bias;
  trm_whole_range range; /* Of the codes: at most 256 values. */
} trm_affine;

/* False if `x` is not of that form. */
bool trm_read_affine(trm_builder *b, trm_tensor *x, trm_affine *out);

/* The length of the blocks along an axis in which `x`, which may be NULL, is sure not to change. */
trm_size trm_block_along(trm_builder *b, trm_tensor *x, int axis, trm_size length);
/* One element from each block along the axis. NULL stays NULL. */
trm_tensor *trm_one_per_block(trm_builder *b, trm_tensor *x, int axis, trm_size block);

/* If an elementwise op computes `x`, or what `x` is a view of, gives the op, and its operands as
 * seen through that view. A look-up in a small table counts, with the indices as its operand. */
const trm_op *trm_elementwise_behind(trm_builder *b, trm_tensor *x, trm_tensors *out_operands);
/* Such an op on other operands. */
trm_tensor *trm_repeat_elementwise(trm_builder *b, const trm_op *op, trm_tensors operands);
/* `x`, with views only at the leaves of its expression, so that one kernel can compute it all. */
trm_tensor *trm_without_inner_views(trm_builder *b, trm_tensor *x);
/* The leaf of that expression that has the most bytes in memory, and the bytes of them all. */
trm_tensor *trm_largest_leaf(trm_tensor *x, int64_t *out_total_bytes);

#endif
