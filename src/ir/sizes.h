/* Tensors whose elements are sizes, such as a Shape. While they are small, the builder follows
 * their expressions through integer arithmetic, as it folds constants, so they can decide other
 * shapes. */
#ifndef TRM_IR_SIZES_H
#define TRM_IR_SIZES_H

#include "ir/builder.h"

/* Sizes(): its parameters are its elements. */
extern const trm_op_def trm_sizes_def;

/* Of any element type. A constant, unless a size is symbolic. */
trm_tensor *trm_size_tensor(trm_builder *b, const trm_type *type, const trm_size *sizes);
/* Rank 0. */
trm_tensor *trm_size_scalar(trm_builder *b, trm_dtype dtype, trm_size size);

/* Sets the `sizes` or the `data` of a primitive's result, if its `fold_sizes` can give them. */
void trm_fold_sizes(trm_op *op);
/* A `fold_sizes` for primitives that only move elements. */
bool trm_move_sizes(const trm_op *op, const trm_size *const *in, trm_size *out);

#endif
