/* Differentiable loops over a sequence, whose size in the graph does not depend on its length. */
#ifndef TRM_OPS_NEURAL_RECURRENCE_H
#define TRM_OPS_NEURAL_RECURRENCE_H

#include "ops/neural/common.h"

/* One step of a recurrence. Its operands are `states`, then `sequences`, then tensors that all
 * steps share. States have a first axis of size 1; sequences, of which the first must be there,
 * have time as theirs, and a step sees them at size 1. */
typedef struct trm_cell {
  trm_op_def def; /* TRM_CELL_DEF. It is in no table. */
  int states, sequences, results;
  /* Sets `out` to the next states and then the results, from nothing but `x` and attributes. */
  void (*step)(trm_builder *b, const trm_op *op, trm_tensor **x, trm_tensor **out);
} trm_cell;

void trm_expand_cell(trm_builder *b, const trm_op *op, trm_tensor **out);
void trm_differentiate_cell(trm_builder *b, const trm_op *op, const trm_gradient *g);

/* With the attribute `backwards`, the steps run from the last to the first. */
#define TRM_CELL_DEF(name, operands, attributes)                                  \
  {                                                                               \
    name, 1, operands, attributes " backwards", TRM_OP_SYMBOLIC, trm_expand_cell, \
        trm_differentiate_cell                                                    \
  }

/* The last states, and then each result of all steps, joined along time. */
trm_tensors trm_recur(trm_builder *b, const trm_cell *cell, trm_tensors operands, trm_attrs attrs);

#endif
