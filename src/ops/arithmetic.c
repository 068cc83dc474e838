/* Elementwise arithmetic and mathematical functions. */
#include <math.h>

#include "ops/common.h"

static void expand_map(trm_builder *b, const trm_op *op, trm_tensor **out) {
  out[0] = trm_map(b, (trm_fn)op->def->variant, op->inputs);
}

/* A divisor that meets no element divides nothing. */
static void check_divisor(trm_builder *b, const trm_op *op, const trm_tensor *result) {
  if (trm_is_float(result->type.dtype) || !trm_elements(result)) return;
  trm_check_range(b, op->inputs.at[1], (trm_range){.is_banned = true}, "the divisor",
                  "for integer division");
}

static void expand_div(trm_builder *b, const trm_op *op, trm_tensor **out) {
  out[0] = trm_div(b, op->inputs.at[0], op->inputs.at[1]);
  check_divisor(b, op, out[0]);
}

static bool scales(const trm_tensor *factor, const trm_tensor *x) {
  return factor->type.dtype == TRM_FLOAT32 && trm_elements(factor) == 1 &&
         trm_is_narrow(x->type.dtype);
}

/* As on an IPU, one float32 number may scale a tensor of narrow floats, which keeps its type. */
static void expand_mul(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0], *y = op->inputs.at[1];
  if (scales(x, y) || scales(y, x))
    out[0] = trm_cast(b, trm_mul(b, trm_widen(b, x), trm_widen(b, y)),
                      (scales(x, y) ? y : x)->type.dtype);
  else
    out[0] = trm_mul(b, x, y);
}

static void expand_fold(trm_builder *b, const trm_op *op, trm_tensor **out) {
  out[0] = op->inputs.at[0];
  for (int i = 1; i < op->inputs.count; i++)
    out[0] = trm_binary(b, (trm_fn)op->def->variant, out[0], op->inputs.at[i]);
}

/* Operands that tie share the gradient, as in PyTorch. With `whole_ties` each gets all of it. */
static void differentiate_extreme(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  trm_tensors wins = trm_tensors_new(op->inputs.count);
  trm_tensor *dy = trm_widen(b, g->dy[0]), *winners = trm_like(b, dy, 0);
  for (int i = 0; i < wins.count; i++) {
    trm_tensor *x = g->x[i];
    wins.at[i] =
        trm_binary(b, TRM_OR, trm_binary(b, TRM_EQ, x, g->y[0]), trm_binary(b, TRM_NE, x, x));
    winners = trm_add(b, winners, trm_cast(b, wins.at[i], dy->type.dtype));
  }
  if (!trm_attr_int(op, "whole_ties", 0)) dy = trm_div(b, dy, winners);
  for (int i = 0; i < wins.count; i++) {
    const trm_type *type = &g->x[i]->type;
    if (g->wanted[i])
      g->dx[i] = trm_cast(b, trm_sum_to(b, trm_masked(b, wins.at[i], dy), type), type->dtype);
  }
}

static void expand_mean(trm_builder *b, const trm_op *op, trm_tensor **out) {
  expand_fold(b, op, out);
  out[0] = trm_with(b, TRM_DIV, out[0], op->inputs.count);
}

static trm_tensor *reciprocal(trm_builder *b, trm_tensor *x) {
  return trm_div(b, trm_like(b, x, 1), x);
}

static void expand_reciprocal(trm_builder *b, const trm_op *op, trm_tensor **out) {
  out[0] = reciprocal(b, op->inputs.at[0]);
}

static void expand_rsqrt(trm_builder *b, const trm_op *op, trm_tensor **out) {
  out[0] = reciprocal(b, trm_unary(b, TRM_SQRT, op->inputs.at[0]));
}

static void expand_square(trm_builder *b, const trm_op *op, trm_tensor **out) {
  out[0] = trm_mul(b, op->inputs.at[0], op->inputs.at[0]);
}

static void expand_sign(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  trm_tensor *rest = trm_select(b, trm_with(b, TRM_LT, x, 0), trm_like(b, x, -1), x);
  out[0] = trm_select(b, trm_exceeds(b, x, 0), trm_like(b, x, 1), rest);
}

/* The powers that need no call of pow, or NULL. */
static trm_tensor *simple_power(trm_builder *b, trm_tensor *x, double exponent) {
  if (exponent == 1) return x;
  if (exponent == 2) return trm_mul(b, x, x);
  if (exponent == 3) return trm_mul(b, trm_mul(b, x, x), x);
  if (!trm_is_float(x->type.dtype)) return NULL;
  if (exponent == 0.5) return trm_unary(b, TRM_SQRT, x);
  if (exponent == -0.5) return reciprocal(b, trm_unary(b, TRM_SQRT, x));
  return exponent == -1 ? reciprocal(b, x) : NULL;
}

/* The result has the type of the base. */
static void expand_pow(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = trm_widen(b, op->inputs.at[0]), *y = op->inputs.at[1], *power = NULL;
  trm_type result = trm_broadcast_type(&op->inputs.at[0]->type, &y->type);
  if (trm_elements(y) == 1 && trm_is_known(y))
    power = simple_power(b, x, trm_known_floats(y, "exponent").at[0]);
  if (!power) {
    if (!trm_is_float(result.dtype) && trm_is_float(y->type.dtype)) x = trm_cast(b, x, TRM_FLOAT64);
    power = trm_binary(b, TRM_POW, x, trm_cast(b, y, x->type.dtype));
  }
  out[0] = trm_broadcast(b, trm_cast(b, power, result.dtype), &result);
}

static trm_tensor *sign_bit(trm_builder *b, trm_tensor *x) {
  x = trm_widen(b, x);
  if (trm_is_float(x->type.dtype))
    x = trm_bitcast(b, x, x->type.dtype == TRM_FLOAT64 ? TRM_INT64 : TRM_INT32);
  return trm_with(b, TRM_LT, x, 0);
}

static trm_tensor *copy_sign(trm_builder *b, trm_tensor *x, trm_tensor *y) {
  x = trm_unary(b, TRM_ABS, x);
  return trm_select(b, sign_bit(b, y), trm_unary(b, TRM_NEG, x), x);
}

static void expand_sign_bit(trm_builder *b, const trm_op *op, trm_tensor **out) {
  out[0] = sign_bit(b, op->inputs.at[0]);
}

static void expand_copy_sign(trm_builder *b, const trm_op *op, trm_tensor **out) {
  out[0] = copy_sign(b, op->inputs.at[0], op->inputs.at[1]);
}

/* Whether the quotient that left this remainder was rounded up. */
static trm_tensor *rounded_up(trm_builder *b, trm_tensor *remainder, trm_tensor *divisor) {
  trm_tensor *signs_differ =
      trm_binary(b, TRM_XOR, trm_with(b, TRM_LT, remainder, 0), trm_with(b, TRM_LT, divisor, 0));
  return trm_binary(b, TRM_AND, signs_differ, trm_with(b, TRM_NE, remainder, 0));
}

trm_tensor *trm_floor_mod(trm_builder *b, trm_tensor *x, trm_tensor *y) {
  trm_tensor *remainder = trm_binary(b, TRM_REM, x, y);
  if (trm_is_unsigned(x->type.dtype)) return remainder;
  return trm_select(b, rounded_up(b, remainder, y), trm_add(b, remainder, y), remainder);
}

/* From the exact remainder: floor(x / y) is one too large when the division rounds up. */
static trm_tensor *floor_div(trm_builder *b, trm_tensor *x, trm_tensor *y) {
  trm_tensor *remainder = trm_binary(b, TRM_REM, x, y), *quotient = trm_div(b, x, y);
  trm_tensor *excess = trm_cast(b, rounded_up(b, remainder, y), x->type.dtype);
  if (!trm_is_float(x->type.dtype)) return trm_sub(b, quotient, excess);
  trm_tensor *whole = trm_unary(b, TRM_ROUND, trm_div(b, trm_sub(b, x, remainder), y));
  return trm_select(b, trm_with(b, TRM_EQ, y, 0), quotient, trm_sub(b, whole, excess));
}

static void expand_floor_div(trm_builder *b, const trm_op *op, trm_tensor **out) {
  out[0] = floor_div(b, op->inputs.at[0], op->inputs.at[1]);
  check_divisor(b, op, out[0]);
}

static void expand_mod(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0], *y = op->inputs.at[1];
  if (trm_attr_int(op, "fmod", 0))
    out[0] = trm_binary(b, TRM_REM, x, y);
  else if (trm_is_float(x->type.dtype))
    out[0] = copy_sign(b, trm_floor_mod(b, x, y), y);
  else
    out[0] = trm_floor_mod(b, x, y);
  check_divisor(b, op, out[0]);
}

/* Giving a zero remainder its sign must not flip the gradient. */
static void differentiate_mod(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  trm_tensor *x = g->x[0], *y = g->x[1];
  if (g->wanted[0]) g->dx[0] = trm_sum_to(b, g->dy[0], &x->type);
  if (!g->wanted[1]) return;
  trm_tensor *quotient =
      trm_attr_int(op, "fmod", 0) ? trm_unary(b, TRM_TRUNC, trm_div(b, x, y)) : floor_div(b, x, y);
  g->dx[1] = trm_sum_to(b, trm_mul(b, trm_unary(b, TRM_NEG, g->dy[0]), quotient), &y->type);
}

static void expand_increment_mod(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_attr_require(op, "modulus");
  TRM_REQUIRE(trm_attr_float(op, "modulus", 0) != 0, "'modulus' is out of range: it cannot be 0");
  trm_tensor *x = trm_with(b, TRM_ADD, op->inputs.at[0], trm_attr_float(op, "increment", 1));
  out[0] = trm_with(b, TRM_REM, x, trm_attr_float(op, "modulus", 0));
}

/* An integer is scaled by a fraction in floating point. */
static trm_tensor *scaled(trm_builder *b, trm_tensor *x, double scale) {
  if (scale == 1) return x;
  if (trm_is_float(x->type.dtype) || scale == trunc(scale)) return trm_with(b, TRM_MUL, x, scale);
  return trm_cast(b, trm_with(b, TRM_MUL, trm_cast(b, x, TRM_FLOAT64), scale), x->type.dtype);
}

static void expand_scale(trm_builder *b, const trm_op *op, trm_tensor **out) {
  out[0] = scaled(b, op->inputs.at[0], trm_attr_float(op, "scale", 1));
}

/* ScaledAdd(x, y, a?, b?): a tensor scale replaces the attribute. */
static void expand_scaled_add(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *terms[2];
  for (int i = 0; i < 2; i++) {
    trm_tensor *x = op->inputs.at[i], *scale = trm_input(op, 2 + i);
    terms[i] = scale ? trm_mul(b, x, trm_cast(b, trm_single(b, scale, "scale"), x->type.dtype))
                     : scaled(b, x, trm_attr_float(op, i ? "scale1" : "scale0", 1));
  }
  out[0] = trm_add(b, terms[0], terms[1]);
}

/* The upper limit wins where they cross. As on an IPU, `x` gets no gradient at a limit. */
static void expand_clip(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0], *low = trm_input(op, 1), *high = trm_input(op, 2);
  if (low && trm_elements(low) == 1 && low->type.rank > x->type.rank) low = trm_single(b, low, "");
  if (high && trm_elements(high) == 1 && high->type.rank > x->type.rank)
    high = trm_single(b, high, "");
  if (low) x = trm_select(b, trm_binary(b, TRM_LE, x, low), low, x);
  out[0] = high ? trm_select(b, trm_binary(b, TRM_LE, high, x), high, x) : x;
}

/* ONNX allows integers here. */
static void expand_erf(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  trm_tensor *real = trm_is_float(x->type.dtype) ? x : trm_cast(b, x, TRM_FLOAT32);
  out[0] = trm_cast(b, trm_unary(b, TRM_ERF, real), x->type.dtype);
}

#define OP(name, inputs, attributes, flags, ...) \
  { name, inputs, inputs, attributes, TRM_OP_ELEMENTWISE | (flags), __VA_ARGS__ }
#define MAP(name, inputs, fn, flags) OP(name, inputs, NULL, flags, expand_map, .variant = (fn))
#define FOLD(name, attributes, fn, ...)                                                 \
  {                                                                                     \
    name, 1, TRM_VARIADIC, attributes, TRM_OP_ELEMENTWISE | TRM_OP_WIDENS, __VA_ARGS__, \
        .variant = (fn)                                                                 \
  }

const trm_op_def trm_arithmetic_ops[] = {
    MAP("Add", 2, TRM_ADD, 0),
    MAP("Sub", 2, TRM_SUB, 0),
    OP("Mul", 2, NULL, 0, expand_mul),
    OP("Div", 2, NULL, TRM_OP_POLE_AT_ZERO, expand_div),
    MAP("Atan2", 2, TRM_ATAN2, 0),
    MAP("Neg", 1, TRM_NEG, 0),
    MAP("Abs", 1, TRM_ABS, 0),
    MAP("Floor", 1, TRM_FLOOR, 0),
    MAP("Ceil", 1, TRM_CEIL, 0),
    MAP("Round", 1, TRM_ROUND, 0),
    MAP("Trunc", 1, TRM_TRUNC, 0),
    MAP("Sqrt", 1, TRM_SQRT, 0),
    MAP("Exp", 1, TRM_EXP, 0),
    MAP("Expm1", 1, TRM_EXPM1, 0),
    MAP("Log", 1, TRM_LOG, TRM_OP_POLE_AT_ZERO),
    MAP("Log1p", 1, TRM_LOG1P, TRM_OP_POLE_AT_ONE),
    MAP("Sin", 1, TRM_SIN, 0),
    MAP("Cos", 1, TRM_COS, 0),
    MAP("Tan", 1, TRM_TAN, 0),
    MAP("Asin", 1, TRM_ASIN, 0),
    MAP("Acos", 1, TRM_ACOS, 0),
    MAP("Atan", 1, TRM_ATAN, 0),
    MAP("Sinh", 1, TRM_SINH, 0),
    MAP("Cosh", 1, TRM_COSH, 0),
    MAP("Tanh", 1, TRM_TANH, 0),
    MAP("Asinh", 1, TRM_ASINH, 0),
    MAP("Acosh", 1, TRM_ACOSH, 0),
    MAP("Atanh", 1, TRM_ATANH, TRM_OP_POLE_AT_ONE),
    MAP("Erfc", 1, TRM_ERFC, 0),
    MAP("Erfinv", 1, TRM_ERFINV, TRM_OP_POLE_AT_ONE),
    MAP("Exp2", 1, TRM_EXP2, 0),
    MAP("Log2", 1, TRM_LOG2, TRM_OP_POLE_AT_ZERO),
    MAP("Sigmoid", 1, TRM_SIGMOID, 0),
    FOLD("Sum", NULL, TRM_ADD, expand_fold),
    FOLD("Mean", NULL, TRM_ADD, expand_mean),
    FOLD("Max", "whole_ties", TRM_MAXIMUM, expand_fold, differentiate_extreme),
    FOLD("Min", "whole_ties", TRM_MINIMUM, expand_fold, differentiate_extreme),
    OP("Erf", 1, NULL, 0, expand_erf),
    OP("Reciprocal", 1, NULL, TRM_OP_POLE_AT_ZERO, expand_reciprocal),
    OP("Rsqrt", 1, NULL, TRM_OP_WIDENS | TRM_OP_POLE_AT_ZERO, expand_rsqrt),
    OP("Square", 1, NULL, 0, expand_square),
    OP("Sign", 1, NULL, TRM_OP_STOPS_GRADIENT, expand_sign),
    OP("SignBit", 1, NULL, 0, expand_sign_bit),
    OP("CopySign", 2, NULL, 0, expand_copy_sign),
    OP("Pow", 2, NULL, TRM_OP_POLE_AT_ZERO, expand_pow),
    OP("Mod", 2, "fmod", TRM_OP_WIDENS, expand_mod, differentiate_mod),
    OP("FloorDiv", 2, NULL, TRM_OP_WIDENS | TRM_OP_POLE_AT_ZERO | TRM_OP_STOPS_GRADIENT,
       expand_floor_div),
    OP("IncrementMod", 1, "increment modulus", TRM_OP_WIDENS, expand_increment_mod),
    OP("Scale", 1, "scale", TRM_OP_WIDENS, expand_scale),
    {"ScaledAdd", 2, 4, "scale0 scale1", TRM_OP_ELEMENTWISE | TRM_OP_WIDENS, expand_scaled_add},
    {"Clip", 1, 3, NULL, TRM_OP_ELEMENTWISE, expand_clip},
    {0},
};
