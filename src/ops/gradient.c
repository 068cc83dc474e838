/* Ops that pass their operands on unchanged, and steer the backward pass. */
#include "ops/primitive/primitives.h"

static void expand_results(trm_builder *b, const trm_op *op, trm_tensor **out) {
  (void)b;
  for (int i = 0; i < op->outputs.count && i < op->inputs.count; i++) out[i] = op->inputs.at[i];
}

/* WithGradient(results..., operands..., saved...) gives the results. The subgraph whose id is
 * `graph` takes their gradients and the saved tensors, and gives the operands' gradients.
 *
 * Checkpoint(x...) is never recomputed. */
const trm_op_def trm_gradient_ops[] = {
    {"WithGradient", 1, TRM_VARIADIC, "graph", TRM_OP_UNCHECKED | TRM_OP_SYMBOLIC, expand_results},
    {"Checkpoint", 1, TRM_VARIADIC, NULL, TRM_OP_UNCHECKED | TRM_OP_SYMBOLIC, expand_results},
    {0},
};
