/* Comparisons, and logical and bitwise ops. */
#include <math.h>

#include "ops/common.h"

static void expand_map(trm_builder *b, const trm_op *op, trm_tensor **out) {
  out[0] = trm_map(b, (trm_fn)op->def->variant, op->inputs);
}

static void expand_swapped(trm_builder *b, const trm_op *op, trm_tensor **out) {
  out[0] = trm_binary(b, (trm_fn)op->def->variant, op->inputs.at[1], op->inputs.at[0]);
}

/* Any number but zero is true. */
static void expand_logical(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensors truths = trm_tensors_new(op->inputs.count);
  for (int i = 0; i < truths.count; i++) truths.at[i] = trm_cast(b, op->inputs.at[i], TRM_BOOL);
  out[0] = trm_map(b, (trm_fn)op->def->variant, truths);
}

static void expand_xnor(trm_builder *b, const trm_op *op, trm_tensor **out) {
  out[0] = trm_unary(b, TRM_NOT, trm_map(b, TRM_XOR, op->inputs));
}

static void expand_shift(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_attr_require(op, "direction");
  bool right = trm_attr_choice(op, "direction", "LEFT RIGHT");
  out[0] = trm_map(b, right ? TRM_SHR : TRM_SHL, op->inputs);
}

static void expand_is_nan(trm_builder *b, const trm_op *op, trm_tensor **out) {
  out[0] = trm_binary(b, TRM_NE, op->inputs.at[0], op->inputs.at[0]);
}

static void expand_is_inf(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = trm_widen(b, op->inputs.at[0]);
  bool positive = trm_attr_int(op, "detect_positive", 1);
  bool negative = trm_attr_int(op, "detect_negative", 1);
  if (!trm_is_float(x->type.dtype) || !(positive || negative)) {
    trm_type result = trm_type_of(TRM_BOOL, x->type.rank, x->type.dims);
    out[0] = trm_full(b, &result, 0);
    return;
  }
  if (positive && negative) x = trm_unary(b, TRM_ABS, x);
  out[0] = trm_with(b, TRM_EQ, x, positive ? INFINITY : -INFINITY);
}

static void expand_is_finite(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  out[0] = trm_is_float(x->type.dtype) ? trm_is_finite(b, x) : trm_binary(b, TRM_EQ, x, x);
}

#define OP(name, inputs, attributes, flags, expand, fn) \
  { name, inputs, inputs, attributes, TRM_OP_ELEMENTWISE | (flags), expand, .variant = (fn) }

const trm_op_def trm_logic_ops[] = {
    OP("Equal", 2, NULL, 0, expand_map, TRM_EQ),
    OP("NotEqual", 2, NULL, 0, expand_map, TRM_NE),
    OP("Less", 2, NULL, TRM_OP_COMPARES, expand_map, TRM_LT),
    OP("LessOrEqual", 2, NULL, TRM_OP_COMPARES, expand_map, TRM_LE),
    OP("Greater", 2, NULL, TRM_OP_COMPARES, expand_swapped, TRM_LT),
    OP("GreaterOrEqual", 2, NULL, TRM_OP_COMPARES, expand_swapped, TRM_LE),
    OP("Where", 3, NULL, TRM_OP_UNCHECKED, expand_map, TRM_SELECT),
    OP("Not", 1, NULL, 0, expand_logical, TRM_NOT),
    OP("And", 2, NULL, 0, expand_logical, TRM_AND),
    OP("Or", 2, NULL, 0, expand_logical, TRM_OR),
    OP("Xor", 2, NULL, 0, expand_logical, TRM_XOR),
    OP("BitwiseNot", 1, NULL, 0, expand_map, TRM_NOT),
    OP("BitwiseAnd", 2, NULL, 0, expand_map, TRM_AND),
    OP("BitwiseOr", 2, NULL, 0, expand_map, TRM_OR),
    OP("BitwiseXor", 2, NULL, 0, expand_map, TRM_XOR),
    OP("BitwiseXnor", 2, NULL, 0, expand_xnor, 0),
    OP("BitShift", 2, "direction", 0, expand_shift, 0),
    OP("IsNaN", 1, NULL, 0, expand_is_nan, 0),
    OP("IsInf", 1, "detect_negative detect_positive", 0, expand_is_inf, 0),
    OP("IsFinite", 1, NULL, 0, expand_is_finite, 0),
    {0},
};
