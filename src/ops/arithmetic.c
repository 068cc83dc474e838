/* ONNX's elementwise arithmetic. */
#include "ops/primitive/primitives.h"

static void expand_map(trm_builder *b, const trm_op *op, trm_tensor **out) {
  out[0] = trm_map(b, (trm_fn)op->def->variant, op->inputs);
}

static void expand_relu(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  out[0] = trm_select(b, trm_with(b, TRM_LE, x, 0), trm_like(b, x, 0), x);
}

static void differentiate_relu(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  (void)op;
  trm_tensor *is_off = trm_with(b, TRM_LE, g->y[0], 0);
  g->dx[0] = trm_select(b, is_off, trm_like(b, g->dy[0], 0), g->dy[0]);
}

#define MAP(name, inputs, fn, flags) \
  { name, inputs, inputs, NULL, TRM_OP_ELEMENTWISE | (flags), expand_map, .variant = (fn) }

const trm_op_def trm_arithmetic_ops[] = {
    MAP("Add", 2, TRM_ADD, 0),
    MAP("Sub", 2, TRM_SUB, 0),
    MAP("Mul", 2, TRM_MUL, 0),
    MAP("Div", 2, TRM_DIV, TRM_OP_POLE_AT_ZERO),
    MAP("Exp", 1, TRM_EXP, 0),
    {"Relu", 1, 1, NULL, TRM_OP_ELEMENTWISE, expand_relu, differentiate_relu},
    {0},
};
