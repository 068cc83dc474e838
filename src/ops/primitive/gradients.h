/* The parts of gradient rules that several primitives share, or that are too long to sit beside
 * their definitions. */
#ifndef TRM_OPS_PRIMITIVE_GRADIENTS_H
#define TRM_OPS_PRIMITIVE_GRADIENTS_H

#include "ops/primitive/primitives.h"

void trm_differentiate_map(trm_builder *b, const trm_op *op, const trm_gradient *g);

/* The reverse of reading through `view`: a tensor of shape `base`, in which each element is the sum
 * of the elements of `x` that were read from there. */
trm_tensor *trm_spread(trm_builder *b, trm_tensor *x, const trm_view *view, const trm_type *base);

/* An op that combines `updates` into `base` with `fn`. A Reduce has no base. */
typedef struct trm_merge {
  const trm_op *op;
  trm_fn fn;
  trm_tensor *base, *updates, *indices;
  /* For each update, the element of `x` at the place that it goes to. */
  trm_tensor *(*read)(trm_builder *b, const struct trm_merge *merge, trm_tensor *x);
  /* The op, with other operands and another function. */
  trm_tensor *(*write)(trm_builder *b, const struct trm_merge *merge, trm_tensor *base,
                       trm_tensor *updates, trm_fn fn);
} trm_merge;

void trm_differentiate_merge(trm_builder *b, const trm_merge *merge, const trm_gradient *g,
                             trm_tensor **out_base, trm_tensor **out_updates);

#endif
