/* Adding gradients without adding zeros. The gradient of a slice or a lookup is mostly zeros. */
#ifndef TRM_OPS_PRIMITIVE_SUM_H
#define TRM_OPS_PRIMITIVE_SUM_H

#include "ops/primitive/primitives.h"

/* A sum of gradients. Zeroed, it is empty. Slices of one tensor wait in `parts`, to be joined. */
typedef struct trm_sum {
  trm_tensor *total;
  trm_tensors parts;
} trm_sum;

void trm_sum_add(trm_builder *b, trm_sum *sum, trm_tensor *term);
/* NULL if it is empty. */
trm_tensor *trm_sum_total(trm_builder *b, trm_sum *sum);
/* `total + term`, touching only the part of `total` where `term` is not known to be zero. */
trm_tensor *trm_add_sparsely(trm_builder *b, trm_tensor *total, trm_tensor *term);

#endif
