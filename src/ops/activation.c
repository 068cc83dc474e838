/* Activation functions. Where one has a kink, its gradient there is PyTorch's. */
#include <math.h>

#include "ops/common.h"

/* dx = dy * slope, with `slope` in the wide type. */
static void chain(trm_builder *b, const trm_gradient *g, trm_tensor *slope) {
  g->dx[0] = trm_cast(b, trm_mul(b, trm_widen(b, g->dy[0]), slope), g->x[0]->type.dtype);
}

static trm_tensor *times(trm_builder *b, trm_tensor *x, double factor) {
  return factor == 1 ? x : trm_with(b, TRM_MUL, x, factor);
}

static trm_tensor *sigmoid(trm_builder *b, trm_tensor *x) { return trm_unary(b, TRM_SIGMOID, x); }

static void expand_relu(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  out[0] = trm_select(b, trm_with(b, TRM_LE, x, 0), trm_like(b, x, 0), x);
}

/* From the result, so that the operand need not be kept. */
static void differentiate_relu(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  (void)op;
  trm_tensor *is_off = trm_with(b, TRM_LE, g->y[0], 0);
  g->dx[0] = trm_select(b, is_off, trm_like(b, g->dy[0], 0), g->dy[0]);
}

static void expand_leaky_relu(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  trm_require_float(x);
  out[0] = trm_select(b, trm_exceeds(b, x, 0), x, times(b, x, trm_attr_float(op, "alpha", 0.01)));
}

static void expand_prelu(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0], *slope = trm_broadcast(b, op->inputs.at[1], &x->type);
  out[0] = trm_select(b, trm_exceeds(b, x, 0), x, trm_mul(b, x, slope));
}

static void expand_thresholded_relu(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  out[0] = trm_masked(b, trm_exceeds(b, x, trm_attr_float(op, "alpha", 1)), x);
}

/* The branch not taken gets zero: an overflow there would make the gradient NaN. */
static trm_tensor *elu(trm_builder *b, trm_tensor *x, double alpha, double input_scale) {
  trm_tensor *positive = trm_exceeds(b, x, 0);
  trm_tensor *rest = times(b, trm_select(b, positive, trm_like(b, x, 0), x), input_scale);
  return trm_select(b, positive, x, times(b, trm_unary(b, TRM_EXPM1, rest), alpha));
}

static void expand_elu(trm_builder *b, const trm_op *op, trm_tensor **out) {
  out[0] = elu(b, op->inputs.at[0], trm_attr_float(op, "alpha", 1), 1);
}

static void expand_selu(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *y = elu(b, op->inputs.at[0], trm_attr_float(op, "alpha", 1.6732632423543772), 1);
  out[0] = times(b, y, trm_attr_float(op, "gamma", 1.0507009873554805));
}

static void expand_celu(trm_builder *b, const trm_op *op, trm_tensor **out) {
  double alpha = trm_attr_float(op, "alpha", 1);
  TRM_REQUIRE(alpha != 0, "'alpha' cannot be zero");
  out[0] = elu(b, op->inputs.at[0], alpha, 1 / alpha);
}

static trm_tensor *hard_sigmoid(trm_builder *b, trm_tensor *x, double alpha, double beta) {
  trm_require_float(x);
  trm_tensor *y = trm_with(b, TRM_ADD, times(b, x, alpha), beta), *one = trm_like(b, x, 1);
  y = trm_select(b, trm_with(b, TRM_LE, y, 0), trm_like(b, y, 0), y);
  return trm_select(b, trm_binary(b, TRM_LE, one, y), one, y);
}

static void expand_hard_sigmoid(trm_builder *b, const trm_op *op, trm_tensor **out) {
  out[0] = hard_sigmoid(b, op->inputs.at[0], trm_attr_float(op, "alpha", 0.2),
                        trm_attr_float(op, "beta", 0.5));
}

static void expand_hard_swish(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  out[0] = trm_mul(b, x, hard_sigmoid(b, trm_with(b, TRM_ADD, x, 3), 1.0 / 6, 0));
}

/* From the operand alone, so that the steps between need not be kept. */
static void differentiate_hard_swish(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  (void)op;
  trm_tensor *x = trm_widen(b, g->x[0]), *rising = trm_with(b, TRM_ADD, times(b, x, 1.0 / 3), 0.5);
  trm_tensor *slope =
      trm_select(b, trm_binary(b, TRM_LE, trm_like(b, x, 3), x), trm_like(b, x, 1), rising);
  chain(b, g, slope);
  g->dx[0] = trm_select(b, trm_with(b, TRM_LE, x, -3), trm_like(b, g->dx[0], 0), g->dx[0]);
}

static void expand_shrink(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_dtype dtype = op->inputs.at[0]->type.dtype;
  trm_tensor *x = trm_cast(b, op->inputs.at[0], trm_is_float(dtype) ? dtype : TRM_FLOAT64);
  double bias = trm_attr_float(op, "bias", 0), limit = trm_attr_float(op, "lambd", 0.5);
  trm_tensor *upper = trm_masked(b, trm_exceeds(b, x, limit), trm_with(b, TRM_SUB, x, bias));
  trm_tensor *y =
      trm_select(b, trm_with(b, TRM_LT, x, -limit), trm_with(b, TRM_ADD, x, bias), upper);
  out[0] = trm_cast(b, y, dtype);
}

static void expand_softsign(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  out[0] = trm_div(b, x, trm_with(b, TRM_ADD, trm_unary(b, TRM_ABS, x), 1));
}

/* The quotient rule cancels for a large operand. */
static void differentiate_softsign(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  (void)op;
  trm_tensor *divisor = trm_with(b, TRM_ADD, trm_unary(b, TRM_ABS, trm_widen(b, g->x[0])), 1);
  chain(b, g, trm_div(b, trm_like(b, divisor, 1), trm_mul(b, divisor, divisor)));
}

/* `beta` and `threshold` are PyTorch's. */
static void expand_softplus(trm_builder *b, const trm_op *op, trm_tensor **out) {
  double beta = trm_attr_float(op, "beta", 1), limit = trm_attr_float(op, "threshold", INFINITY);
  trm_tensor *x = op->inputs.at[0], *z = times(b, x, beta);
  trm_tensor *small = trm_unary(b, TRM_EXP, trm_unary(b, TRM_NEG, trm_unary(b, TRM_ABS, z)));
  trm_tensor *y = trm_add(b, trm_with(b, TRM_MAXIMUM, z, 0), trm_unary(b, TRM_LOG1P, small));
  y = times(b, y, 1 / beta);
  out[0] = isinf(limit) && limit > 0 ? y : trm_select(b, trm_exceeds(b, z, limit), x, y);
}

static void differentiate_softplus(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  trm_tensor *z = times(b, trm_widen(b, g->x[0]), trm_attr_float(op, "beta", 1));
  trm_tensor *is_linear = trm_exceeds(b, z, trm_attr_float(op, "threshold", INFINITY));
  chain(b, g, trm_select(b, is_linear, trm_like(b, z, 1), sigmoid(b, z)));
}

static trm_tensor *softplus(trm_builder *b, trm_tensor *x) {
  return trm_emit(b, "Softplus", TRM_LIST(x), TRM_NO_ATTRS);
}

static void expand_log_sigmoid(trm_builder *b, const trm_op *op, trm_tensor **out) {
  out[0] = trm_unary(b, TRM_NEG, softplus(b, trm_unary(b, TRM_NEG, op->inputs.at[0])));
}

static void expand_mish(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  out[0] = trm_mul(b, x, trm_unary(b, TRM_TANH, softplus(b, x)));
}

/* The slope of x * sigmoid(z), where `x_dz` is x times the slope of z. */
static trm_tensor *gated_slope(trm_builder *b, trm_tensor *z, trm_tensor *x_dz) {
  trm_tensor *gate = sigmoid(b, z), *rest = trm_sub(b, trm_like(b, z, 1), gate);
  return trm_mul(b, gate, trm_with(b, TRM_ADD, trm_mul(b, x_dz, rest), 1));
}

static void expand_swish(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  out[0] = trm_mul(b, x, sigmoid(b, times(b, x, trm_attr_float(op, "alpha", 1))));
}

/* This rule and Gelu's keep the operand alone for the backward pass. */
static void differentiate_swish(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  trm_tensor *z = times(b, trm_widen(b, g->x[0]), trm_attr_float(op, "alpha", 1));
  chain(b, g, gated_slope(b, z, z));
}

static bool is_approximate(const trm_op *op) {
  return trm_attr_choice(op, "approximate", "none tanh");
}

/* (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel. This is 2u, or with 3 for `weight`,
 * x times its slope. */
static trm_tensor *gelu_cubic(trm_builder *b, trm_tensor *x, double weight) {
  double scale = M_SQRT2 * M_2_SQRTPI;
  trm_tensor *square = times(b, trm_mul(b, x, x), weight * 0.044715 * scale);
  return trm_mul(b, x, trm_with(b, TRM_ADD, square, scale));
}

static trm_tensor *normal_cdf(trm_builder *b, trm_tensor *x) {
  return trm_with(b, TRM_ADD, times(b, trm_unary(b, TRM_ERF, times(b, x, M_SQRT1_2)), 0.5), 0.5);
}

static void expand_gelu(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  out[0] = trm_mul(b, x, is_approximate(op) ? sigmoid(b, gelu_cubic(b, x, 1)) : normal_cdf(b, x));
}

static void differentiate_gelu(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  trm_tensor *x = trm_widen(b, g->x[0]);
  if (is_approximate(op)) {
    /* The slope is flat long before the cube overflows. */
    x = trm_clamp(b, x, -1e3, 1e3);
    chain(b, g, gated_slope(b, gelu_cubic(b, x, 1), gelu_cubic(b, x, 3)));
    return;
  }
  trm_tensor *bell = trm_unary(b, TRM_EXP, times(b, trm_mul(b, x, x), -0.5));
  trm_tensor *density = times(b, bell, M_2_SQRTPI * M_SQRT1_2 / 2);
  chain(b, g, trm_add(b, normal_cdf(b, x), trm_mul(b, x, density)));
}

static void expand_gated(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *gate = op->inputs.at[0], *value = op->inputs.at[1];
  TRM_REQUIRE(trm_types_agree(&gate->type, &value->type), "the gate %s and the value %s must match",
              trm_show(&gate->type).text, trm_show(&value->type).text);
  trm_attrs attrs = {op->attrs, op->attr_count};
  out[0] =
      trm_mul(b, trm_emit(b, op->def->variant ? "Gelu" : "Swish", TRM_LIST(gate), attrs), value);
}

#define OP(name, inputs, attributes, ...) \
  { name, inputs, inputs, attributes, TRM_OP_ELEMENTWISE | TRM_OP_WIDENS, __VA_ARGS__ }

const trm_op_def trm_activation_ops[] = {
    {"Relu", 1, 1, NULL, TRM_OP_ELEMENTWISE, expand_relu, differentiate_relu},
    OP("LeakyRelu", 1, "alpha", expand_leaky_relu),
    OP("PRelu", 2, NULL, expand_prelu),
    OP("ThresholdedRelu", 1, "alpha", expand_thresholded_relu),
    OP("Elu", 1, "alpha", expand_elu),
    OP("Selu", 1, "alpha gamma", expand_selu),
    OP("Celu", 1, "alpha", expand_celu),
    OP("HardSigmoid", 1, "alpha beta", expand_hard_sigmoid),
    OP("HardSwish", 1, NULL, expand_hard_swish, differentiate_hard_swish),
    OP("Shrink", 1, "bias lambd", expand_shrink),
    OP("Softsign", 1, NULL, expand_softsign, differentiate_softsign),
    OP("Softplus", 1, "beta threshold", expand_softplus, differentiate_softplus),
    OP("LogSigmoid", 1, NULL, expand_log_sigmoid),
    OP("Mish", 1, NULL, expand_mish),
    OP("Swish", 1, "alpha", expand_swish, differentiate_swish),
    OP("Gelu", 1, "approximate", expand_gelu, differentiate_gelu),
    OP("SwiGLU", 2, "alpha", expand_gated, .variant = 0),
    OP("GeGLU", 2, "approximate", expand_gated, .variant = 1),
    {0},
};
