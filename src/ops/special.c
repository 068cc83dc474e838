/* Scalar functions that PyTorch has and ONNX lacks. Most work in float64, and round once. */
#include <math.h>

#include "ops/common.h"

static trm_tensor *precise(trm_builder *b, trm_tensor *x) {
  trm_require_float(x);
  return trm_cast(b, x, TRM_FLOAT64);
}

static trm_tensor *rounded(trm_builder *b, const trm_op *op, trm_tensor *y) {
  return trm_cast(b, y, op->inputs.at[0]->type.dtype);
}

static trm_tensor *negated(trm_builder *b, trm_tensor *x) { return trm_unary(b, TRM_NEG, x); }

static void expand_log10(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *natural = trm_unary(b, TRM_LOG, precise(b, op->inputs.at[0]));
  out[0] = rounded(b, op, trm_with(b, TRM_DIV, natural, M_LN10));
}

static void expand_hypot(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = trm_unary(b, TRM_ABS, op->inputs.at[0]);
  trm_tensor *y = trm_unary(b, TRM_ABS, op->inputs.at[1]);
  trm_tensor *is_infinite =
      trm_binary(b, TRM_OR, trm_with(b, TRM_EQ, x, INFINITY), trm_with(b, TRM_EQ, y, INFINITY));
  trm_tensor *unit = trm_detach(b, trm_binary(b, TRM_MAXIMUM, x, y));
  unit = trm_select(b, trm_with(b, TRM_EQ, unit, 0), trm_like(b, unit, 1), unit);
  x = trm_div(b, x, unit);
  y = trm_div(b, y, unit);
  trm_tensor *length = trm_unary(b, TRM_SQRT, trm_add(b, trm_mul(b, x, x), trm_mul(b, y, y)));
  out[0] = trm_select(b, is_infinite, trm_like(b, x, INFINITY), trm_mul(b, unit, length));
}

/* x - y, but zero for equal infinities. */
static trm_tensor *gap(trm_builder *b, trm_tensor *x, trm_tensor *y) {
  return trm_masked(b, trm_binary(b, TRM_NE, x, y), trm_sub(b, x, y));
}

static void expand_log_add_exp(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0], *y = op->inputs.at[1];
  trm_tensor *ratio = trm_unary(b, TRM_EXP, negated(b, trm_unary(b, TRM_ABS, gap(b, x, y))));
  out[0] = trm_add(b, trm_binary(b, TRM_MAXIMUM, x, y), trm_unary(b, TRM_LOG1P, ratio));
}

static void differentiate_log_add_exp(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  (void)op;
  for (int i = 0; i < 2; i++) {
    trm_tensor *weight = trm_unary(b, TRM_SIGMOID, gap(b, g->x[i], g->x[!i]));
    if (g->wanted[i]) g->dx[i] = trm_sum_to(b, trm_mul(b, g->dy[0], weight), &g->x[i]->type);
  }
}

static void expand_lgamma(trm_builder *b, const trm_op *op, trm_tensor **out) {
  out[0] = trm_unary(b, TRM_LGAMMA, op->inputs.at[0]);
}

static void differentiate_lgamma(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  (void)op;
  g->dx[0] = trm_mul(b, g->dy[0], trm_emit(b, "Digamma", TRM_LIST(g->x[0]), TRM_NO_ATTRS));
}

/* Steps up by psi(x + 1) = psi(x) + 1 / x to where the asymptotic series is exact. */
static trm_tensor *positive_digamma(trm_builder *b, trm_tensor *x) {
  static const double bernoulli[] = {1. / 12,  -691. / 32760, 1. / 132, -1. / 240,
                                     1. / 252, -1. / 120,     1. / 12};
  trm_tensor *one = trm_like(b, x, 1), *sum = trm_like(b, x, 0), *series = sum;
  for (int i = 0; i < 10; i++, x = trm_add(b, x, one)) sum = trm_add(b, sum, trm_div(b, one, x));
  trm_tensor *inverse = trm_div(b, one, x), *square = trm_mul(b, inverse, inverse);
  for (int i = 0; i < TRM_COUNT(bernoulli); i++)
    series = trm_mul(b, trm_with(b, TRM_ADD, series, bernoulli[i]), square);
  series = trm_add(b, series, trm_with(b, TRM_MUL, inverse, 0.5));
  return trm_sub(b, trm_unary(b, TRM_LOG, x), trm_add(b, series, sum));
}

/* sin(pi x) by Taylor's series, for an x up to a half. Float64's own sine is not vectorised. */
static trm_tensor *sine_of_half_turns(trm_builder *b, trm_tensor *x) {
  enum { TERMS = 11 };
  double terms[TERMS] = {M_PI};
  for (int i = 1; i < TERMS; i++) terms[i] = -terms[i - 1] * M_PI * M_PI / (2 * i * (2 * i + 1));
  trm_tensor *square = trm_mul(b, x, x), *sum = trm_like(b, x, terms[TERMS - 1]);
  for (int i = TERMS - 1; i--;) sum = trm_with(b, TRM_ADD, trm_mul(b, sum, square), terms[i]);
  return trm_mul(b, sum, x);
}

/* Below zero, psi(x) = psi(1 - x) - pi / tan(pi x). */
static void expand_digamma(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = precise(b, op->inputs.at[0]), *negative = trm_with(b, TRM_LT, x, 0);
  trm_tensor *y = positive_digamma(b, trm_select(b, negative, trm_sub(b, trm_like(b, x, 1), x), x));
  trm_tensor *phase =
      trm_select(b, negative, trm_sub(b, x, trm_unary(b, TRM_ROUND, x)), trm_like(b, x, 0.25));
  trm_tensor *complement = trm_sub(b, trm_like(b, x, 0.5), trm_unary(b, TRM_ABS, phase));
  trm_tensor *cotangent =
      trm_div(b, sine_of_half_turns(b, complement), sine_of_half_turns(b, phase));
  y = trm_sub(b, y, trm_masked(b, negative, trm_with(b, TRM_MUL, cotangent, M_PI)));
  out[0] = rounded(b, op, trm_select(b, trm_with(b, TRM_EQ, phase, 0), trm_like(b, x, NAN), y));
}

#define OP(name, inputs, flags, ...) \
  { name, inputs, inputs, NULL, TRM_OP_ELEMENTWISE | TRM_OP_WIDENS | (flags), __VA_ARGS__ }

const trm_op_def trm_special_ops[] = {
    OP("Log10", 1, TRM_OP_POLE_AT_ZERO, expand_log10),
    OP("Hypot", 2, 0, expand_hypot),
    OP("LogAddExp", 2, 0, expand_log_add_exp, differentiate_log_add_exp),
    OP("Lgamma", 1, TRM_OP_POLE_UP_TO_ZERO, expand_lgamma, differentiate_lgamma),
    OP("Digamma", 1, TRM_OP_POLE_AT_ZERO, expand_digamma),
    {0},
};
