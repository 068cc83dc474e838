/* What the losses share, with each other and with the softmax before them. */
#ifndef TRM_OPS_NEURAL_LOSS_H
#define TRM_OPS_NEURAL_LOSS_H

#include "ops/neural/common.h"

enum { TRM_LOSS_MEAN, TRM_LOSS_SUM, TRM_LOSS_NONE };

static inline int trm_loss_reduction(const trm_op *op) {
  return trm_attr_choice(op, "reduction", "mean sum none");
}

/* Rank 0. */
static inline trm_tensor *trm_total(trm_builder *b, trm_tensor *x) {
  return trm_reshape(b, trm_reduce(b, TRM_ADD, x, ~0U), 0, NULL);
}

static inline trm_tensor *trm_reduce_loss(trm_builder *b, const trm_op *op, trm_tensor *x) {
  if (trm_loss_reduction(op) == TRM_LOSS_NONE) return x;
  if (trm_loss_reduction(op) == TRM_LOSS_SUM) return trm_total(b, x);
  return trm_with_size(b, TRM_DIV, trm_total(b, x), trm_elements(x));
}

/* If `dy` comes from an Nll of `y` alone, and `y` is a softmax along the last axis: the gradient at
 * the softmax's input, without the 1/y that would overflow. Otherwise NULL. */
trm_tensor *trm_softmax_gradient_under_loss(trm_builder *b, trm_tensor *y, trm_tensor *dy);

#endif
