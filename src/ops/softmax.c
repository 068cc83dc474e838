/* Softmax and its relatives. */
#include <math.h>

#include "ops/neural/loss.h"
#include "ops/neural/selection.h"

/* SafeSoftmax gives zeros, where Softmax gives NaN, for a row that is all minus infinity. */
enum { PLAIN, SAFE };

/* The maxima are counted apart, since their ones would round away the terms that decide a
 * log-probability near zero. */
trm_tensor *trm_log_normaliser(trm_builder *b, trm_tensor *x, unsigned axes) {
  trm_tensor *is_top = trm_cast_like(b, trm_with(b, TRM_EQ, x, 0), x);
  trm_tensor *rest = trm_reduce(b, TRM_ADD, trm_sub(b, trm_unary(b, TRM_EXP, x), is_top), axes);
  trm_tensor *ties = trm_with(b, TRM_SUB, trm_reduce(b, TRM_ADD, is_top, axes), 1);
  return trm_unary(b, TRM_LOG1P, trm_add(b, rest, ties));
}

static void expand_log_softmax(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  unsigned axes = 1U << trm_axis_of(op, x, -1);
  x = trm_sub(b, x, trm_reduce(b, TRM_MAXIMUM, x, axes));
  out[0] = trm_sub(b, x, trm_log_normaliser(b, x, axes));
}

static void expand_softmax(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  unsigned axes = 1U << trm_axis_of(op, x, -1);
  trm_tensor *top = trm_reduce(b, TRM_MAXIMUM, x, axes);
  if (op->def->variant == SAFE)
    top = trm_only_where(b, trm_with(b, TRM_NE, top, -INFINITY), top, 0);
  trm_tensor *powers = trm_unary(b, TRM_EXP, trm_sub(b, x, top));
  trm_tensor *sum = trm_reduce(b, TRM_ADD, powers, axes);
  if (op->def->variant == SAFE) sum = trm_with(b, TRM_MAXIMUM, sum, 1);
  out[0] = trm_mul(b, powers, trm_inverse(b, sum));
}

static void differentiate_softmax(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  int axis = trm_axis_of(op, g->y[0], -1);
  if (axis == g->y[0]->type.rank - 1 && op->def->variant == PLAIN)
    g->dx[0] = trm_softmax_gradient_under_loss(b, g->y[0], g->dy[0]);
  if (g->dx[0]) return;
  trm_tensor *y = trm_widen(b, g->y[0]), *dy = trm_widen(b, g->dy[0]);
  trm_tensor *dot = trm_reduce(b, TRM_ADD, trm_mul(b, dy, y), 1U << axis);
  g->dx[0] = trm_cast_like(b, trm_mul(b, y, trm_sub(b, dy, dot)), g->y[0]);
}

static void differentiate_log_softmax(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  trm_tensor *y = trm_widen(b, g->y[0]), *dy = trm_widen(b, g->dy[0]);
  trm_tensor *sum = trm_reduce(b, TRM_ADD, dy, 1U << trm_axis_of(op, y, -1));
  g->dx[0] = trm_cast_like(b, trm_sub(b, dy, trm_mul(b, trm_unary(b, TRM_EXP, y), sum)), g->y[0]);
}

static void expand_hardmax(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  int axis = trm_axis_of(op, x, -1);
  trm_tensor *best = trm_cast(b, trm_arg_reduce(b, TRM_MAXIMUM, x, axis, false), TRM_INT32);
  trm_tensor *places = trm_counting_along(b, TRM_INT32, x->type.dims[axis], axis, x->type.rank);
  out[0] = trm_cast_like(b, trm_binary(b, TRM_EQ, best, places), x);
}

static int softmax_axis(const trm_op *op, int axis, int operand) {
  return axis == trm_axis_of(op, op->inputs.at[operand], -1) ? TRM_MIXED : axis;
}

static const trm_row_rule rows = {softmax_axis};

const trm_op_def trm_softmax_ops[] = {
    {"Softmax", 1, 1, "axis", TRM_OP_WIDENS | TRM_OP_SYMBOLIC, expand_softmax,
     differentiate_softmax, PLAIN, &rows},
    {"SafeSoftmax", 1, 1, "axis", TRM_OP_WIDENS | TRM_OP_SYMBOLIC, expand_softmax,
     differentiate_softmax, SAFE, &rows},
    {"LogSoftmax", 1, 1, "axis", TRM_OP_WIDENS | TRM_OP_SYMBOLIC, expand_log_softmax,
     differentiate_log_softmax, .rows = &rows},
    {"Hardmax", 1, 1, "axis", TRM_OP_STOPS_GRADIENT | TRM_OP_SYMBOLIC, expand_hardmax},
    {0},
};
