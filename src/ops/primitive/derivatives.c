/* The derivatives of Map's scalar functions. */
#include <math.h>

#include "ops/primitive/gradients.h"

static trm_tensor *square(trm_builder *b, trm_tensor *x) { return trm_mul(b, x, x); }

static trm_tensor *negated(trm_builder *b, trm_tensor *x) { return trm_unary(b, TRM_NEG, x); }

static trm_tensor *root(trm_builder *b, trm_tensor *x) { return trm_unary(b, TRM_SQRT, x); }

static trm_tensor *one_minus(trm_builder *b, trm_tensor *x) {
  return trm_sub(b, trm_like(b, x, 1), x);
}

static trm_tensor *one_plus(trm_builder *b, trm_tensor *x) { return trm_with(b, TRM_ADD, x, 1); }

static trm_tensor *unless(trm_builder *b, trm_tensor *condition, trm_tensor *x) {
  return trm_select(b, condition, trm_like(b, x, 0), x);
}

static trm_tensor *bell(trm_builder *b, trm_tensor *x, double height) {
  return trm_with(b, TRM_MUL, trm_unary(b, TRM_EXP, negated(b, square(b, x))), height);
}

/* NULL for a function that is flat wherever it is continuous. */
static trm_tensor *of_unary(trm_builder *b, trm_fn fn, trm_tensor *x, trm_tensor *y,
                            trm_tensor *dy) {
  /* clang-format off */
  switch (fn) {
    case TRM_CAST: return trm_cast(b, dy, x->type.dtype);
    case TRM_NEG: return negated(b, dy);
    case TRM_ABS: return unless(b, trm_with(b, TRM_EQ, x, 0), trm_select(b, trm_with(b, TRM_LT, x, 0), negated(b, dy), dy));
    case TRM_SQRT: return trm_div(b, dy, trm_add(b, y, y));
    case TRM_EXP: return trm_mul(b, dy, y);
    case TRM_EXP2: return trm_mul(b, dy, trm_with(b, TRM_MUL, y, M_LN2));
    case TRM_EXPM1: return trm_mul(b, dy, trm_unary(b, TRM_EXP, x));
    case TRM_LOG: return trm_div(b, dy, x);
    case TRM_LOG2: return trm_div(b, dy, trm_with(b, TRM_MUL, x, M_LN2));
    case TRM_LOG1P: return trm_div(b, dy, one_plus(b, x));
    case TRM_SIN: return trm_mul(b, dy, trm_unary(b, TRM_COS, x));
    case TRM_COS: return trm_mul(b, dy, negated(b, trm_unary(b, TRM_SIN, x)));
    case TRM_TAN: return trm_mul(b, dy, one_plus(b, square(b, y)));
    case TRM_ASIN: return trm_div(b, dy, root(b, one_minus(b, square(b, x))));
    case TRM_ACOS: return trm_div(b, negated(b, dy), root(b, one_minus(b, square(b, x))));
    case TRM_ATAN: return trm_div(b, dy, one_plus(b, square(b, x)));
    case TRM_SINH: return trm_mul(b, dy, trm_unary(b, TRM_COSH, x));
    case TRM_COSH: return trm_mul(b, dy, trm_unary(b, TRM_SINH, x));
    case TRM_TANH: return trm_mul(b, dy, one_minus(b, square(b, y)));
    case TRM_ASINH: return trm_div(b, dy, root(b, one_plus(b, square(b, x))));
    case TRM_ACOSH: return trm_div(b, dy, root(b, trm_with(b, TRM_SUB, square(b, x), 1)));
    case TRM_ATANH: return trm_div(b, dy, one_minus(b, square(b, x)));
    case TRM_ERF: return trm_mul(b, dy, bell(b, x, M_2_SQRTPI));
    case TRM_ERFC: return trm_mul(b, dy, bell(b, x, -M_2_SQRTPI));
    case TRM_ERFINV: return trm_div(b, dy, bell(b, y, M_2_SQRTPI));
    case TRM_SIGMOID: return trm_mul(b, dy, trm_mul(b, y, one_minus(b, y)));
    default: return NULL;
  }
  /* clang-format on */
}

/* 0 to the power 0 is flat in both operands, as in PyTorch. */
static trm_tensor *of_power(trm_builder *b, const trm_gradient *g, int operand) {
  trm_tensor *x = g->x[0], *power = g->x[1];
  if (!operand) {
    trm_tensor *lower = trm_binary(b, TRM_POW, x, trm_with(b, TRM_SUB, power, 1));
    return unless(b, trm_with(b, TRM_EQ, power, 0), trm_mul(b, power, lower));
  }
  trm_tensor *is_flat = trm_binary(b, TRM_AND, trm_with(b, TRM_EQ, x, 0),
                                   trm_binary(b, TRM_LE, trm_like(b, x, 0), power));
  return unless(b, is_flat, trm_mul(b, g->y[0], trm_unary(b, TRM_LOG, x)));
}

/* Operands that tie share the gradient. */
static trm_tensor *of_extreme(trm_builder *b, trm_fn fn, trm_tensor *own, trm_tensor *other,
                              trm_tensor *dy) {
  trm_tensor *loses =
      fn == TRM_MAXIMUM ? trm_binary(b, TRM_LT, own, other) : trm_binary(b, TRM_LT, other, own);
  trm_tensor *ties = trm_binary(b, TRM_EQ, own, other);
  return unless(b, loses, trm_select(b, ties, trm_with(b, TRM_MUL, dy, 0.5), dy));
}

static trm_tensor *of_binary(trm_builder *b, trm_fn fn, const trm_gradient *g, int operand) {
  trm_tensor *own = g->x[operand], *other = g->x[!operand], *dy = g->dy[0];
  switch (fn) {
  case TRM_SET: return operand ? dy : NULL;
  case TRM_ADD: return dy;
  case TRM_SUB: return operand ? negated(b, dy) : dy;
  case TRM_MUL: return trm_mul(b, dy, other);
  case TRM_DIV:
    return operand ? negated(b, trm_mul(b, trm_div(b, dy, own), g->y[0])) : trm_div(b, dy, other);
  case TRM_REM:
    return operand ? trm_mul(b, dy, negated(b, trm_unary(b, TRM_TRUNC, trm_div(b, other, own))))
                   : dy;
  case TRM_POW: return trm_mul(b, dy, of_power(b, g, operand));
  case TRM_ATAN2: {
    trm_tensor *radius2 = trm_add(b, square(b, own), square(b, other));
    return unless(b, trm_with(b, TRM_EQ, radius2, 0),
                  trm_mul(b, operand ? negated(b, other) : other, trm_div(b, dy, radius2)));
  }
  default:
    TRM_ASSERT(fn == TRM_MAXIMUM || fn == TRM_MINIMUM);
    return of_extreme(b, fn, own, other, dy);
  }
}

void trm_differentiate_map(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  trm_fn fn = trm_fn_of(op);
  trm_tensor *dy = g->dy[0];
  for (int i = 0; i < op->inputs.count; i++) {
    if (!g->wanted[i]) continue;
    if (fn == TRM_SELECT)
      g->dx[i] = i == 1 ? trm_select(b, g->x[0], dy, trm_like(b, dy, 0)) : unless(b, g->x[0], dy);
    else if (op->inputs.count == 1)
      g->dx[i] = of_unary(b, fn, g->x[0], g->y[0], dy);
    else
      g->dx[i] = of_binary(b, fn, g, i);
  }
}
