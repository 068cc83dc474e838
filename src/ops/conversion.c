/* Changes of element type: casts and linear quantisation. */
#include <math.h>

#include "ops/common.h"

trm_tensor *trm_saturating_cast(trm_builder *b, trm_tensor *x, trm_dtype dtype) {
  if (x->type.dtype != dtype && trm_is_narrow(dtype) && trm_dtype_size(dtype) == 1) {
    uint8_t code = INT8_MAX;
    while (!isfinite(trm_load(dtype, &code, 0).f)) code--;
    double largest = trm_load(dtype, &code, 0).f;
    x = trm_clamp(b, trm_cast(b, x, TRM_FLOAT32), -largest, largest);
  }
  return trm_cast(b, x, dtype);
}

static trm_tensor *convert(trm_builder *b, const trm_op *op, trm_tensor *x, trm_dtype dtype) {
  return trm_attr_int(op, "saturate", 1) ? trm_saturating_cast(b, x, dtype) : trm_cast(b, x, dtype);
}

static trm_dtype target_of(const trm_op *op) {
  trm_attr_require(op, "to");
  return trm_attr_dtype(op, "to", 0);
}

static void check_fit(trm_builder *b, trm_tensor *x, trm_dtype dtype) {
  if (trm_is_float(x->type.dtype) || trm_is_float(dtype) || dtype == TRM_BOOL ||
      dtype == x->type.dtype)
    return;
  int64_t highest = dtype == TRM_UINT64 ? INT64_MAX : trm_highest(dtype).i;
  trm_check_range(b, x, trm_int_range(trm_lowest(dtype).i, highest), "the integer", "for %s",
                  trm_dtype_name(dtype));
}

/* With `checked`, an integer that does not fit an integer type is an error, and does not wrap.
 * `round_mode` concerns only a type that Tremula lacks. */
static void expand_cast(trm_builder *b, const trm_op *op, trm_tensor **out) {
  if (trm_attr_int(op, "checked", 0)) check_fit(b, op->inputs.at[0], target_of(op));
  out[0] = convert(b, op, op->inputs.at[0], target_of(op));
}

static void expand_cast_like(trm_builder *b, const trm_op *op, trm_tensor **out) {
  out[0] = convert(b, op, op->inputs.at[0], op->inputs.at[1]->type.dtype);
}

static void expand_bitcast(trm_builder *b, const trm_op *op, trm_tensor **out) {
  out[0] = trm_bitcast(b, op->inputs.at[0], target_of(op));
}

/* (x, n) gives x * 2^n. The product is exact in float32, so only the last cast rounds. As on an
 * IPU, what is too large for an 8-bit float becomes NaN. */
static void expand_scaled_cast(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *exponent = trm_signed_indices(b, trm_single(b, op->inputs.at[1], "log2_scale"));
  exponent = trm_cast(b, trm_clamp(b, exponent, -126, 127), TRM_INT32);
  trm_tensor *bits = trm_with(b, TRM_SHL, trm_with(b, TRM_ADD, exponent, 127), 23);
  trm_tensor *x = trm_cast(b, op->inputs.at[0], TRM_FLOAT32);
  out[0] = trm_cast(b, trm_mul(b, x, trm_bitcast(b, bits, TRM_FLOAT32)), target_of(op));
}

/* A scale or zero point for the whole tensor, each index of an axis, or each block along it. */
static trm_tensor *spread(trm_builder *b, const trm_op *op, trm_tensor *parameter) {
  const trm_type *type = &op->inputs.at[0]->type;
  int64_t block = trm_attr_int(op, "block_size", 0);
  if (trm_elements(parameter) == 1) return trm_reshape(b, parameter, 0, NULL);
  int axis = type->rank == 1 ? 0 : trm_axis(trm_attr_int(op, "axis", 1), type->rank);
  if (!block) return trm_broadcast(b, trm_along(b, parameter, axis, type->rank), type);
  trm_type blocks = *type;
  int64_t length = trm_size_fix(type->dims[axis]);
  block = TRM_MIN(block, TRM_MAX(length, 1));
  blocks.dims[axis] = (length + block - 1) / block;
  TRM_REQUIRE(block > 0 && trm_shapes_agree(&blocks, &parameter->type),
              "%s does not fit %s in blocks of %" PRId64 " along axis %d",
              trm_show(&parameter->type).text, trm_show(type).text, block, axis);
  trm_lines lines = trm_lines_along(&blocks, axis);
  trm_view repeated = {
      0, 3, {{trm_size_mul(lines.outer, lines.length), lines.inner}, {block, 0}, {lines.inner, 1}}};
  blocks.dims[axis] *= block;
  return trm_slice(b, trm_strided(b, parameter, &repeated, &blocks), axis, 0, type->dims[axis], 1);
}

/* The attribute's type, unless it is absent or 0. */
static trm_dtype optional_dtype(const trm_op *op, const char *name, trm_dtype fallback) {
  return trm_attr_int(op, name, 0) ? trm_attr_dtype(op, name, 0) : fallback;
}

static void expand_quantize(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *scale = spread(b, op, op->inputs.at[1]), *zero = trm_input(op, 2);
  trm_dtype dtype = optional_dtype(op, "output_dtype", zero ? zero->type.dtype : TRM_UINT8);
  trm_dtype precision = optional_dtype(op, "precision", scale->type.dtype);
  if (!trm_is_float(precision)) precision = TRM_FLOAT64;
  trm_tensor *y =
      trm_div(b, trm_cast(b, op->inputs.at[0], precision), trm_cast(b, scale, precision));
  if (zero) zero = spread(b, op, zero);
  if (!trm_is_float(dtype)) {
    out[0] = trm_round_into(b, y, zero, dtype);
    return;
  }
  y = trm_widen(b, y);
  out[0] = convert(b, op, zero ? trm_add(b, y, trm_cast(b, zero, y->type.dtype)) : y, dtype);
}

static void expand_dequantize(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *scale = spread(b, op, op->inputs.at[1]), *zero = trm_input(op, 2);
  trm_dtype dtype = optional_dtype(op, "output_dtype", scale->type.dtype);
  trm_require_float(scale);
  scale = trm_widen(b, scale);
  trm_tensor *y = trm_cast(b, op->inputs.at[0], scale->type.dtype);
  if (zero) y = trm_sub(b, y, trm_cast(b, spread(b, op, zero), scale->type.dtype));
  out[0] = trm_cast(b, trm_mul(b, y, scale), dtype);
}

static void expand_dynamic_quantize(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  trm_require_float(x);
  trm_tensor *low = trm_with(b, TRM_MINIMUM, trm_reduce(b, TRM_MINIMUM, x, ~0U), 0);
  trm_tensor *high = trm_with(b, TRM_MAXIMUM, trm_reduce(b, TRM_MAXIMUM, x, ~0U), 0);
  trm_tensor *range = trm_sub(b, high, low);
  range = trm_select(b, trm_with(b, TRM_EQ, range, 0), trm_like(b, range, UINT8_MAX), range);
  out[1] = trm_reshape(b, trm_with(b, TRM_DIV, range, UINT8_MAX), 0, NULL);
  trm_tensor *depth = trm_reshape(b, trm_unary(b, TRM_NEG, low), 0, NULL);
  out[2] = trm_emit(b, "QuantizeLinear", TRM_LIST(depth, out[1]), TRM_NO_ATTRS);
  out[0] = trm_emit(b, "QuantizeLinear", TRM_LIST(x, out[1], out[2]), TRM_NO_ATTRS);
}

const trm_op_def trm_conversion_ops[] = {
    {"Cast", 1, 1, "to saturate round_mode checked", TRM_OP_ELEMENTWISE, expand_cast},
    {"CastLike", 2, 2, "saturate round_mode", TRM_OP_SYMBOLIC, expand_cast_like},
    {"BitCast", 1, 1, "to", TRM_OP_ELEMENTWISE | TRM_OP_UNCHECKED | TRM_OP_STOPS_GRADIENT,
     expand_bitcast},
    {"Pow2ScaleThenCast", 2, 2, "to", TRM_OP_ELEMENTWISE, expand_scaled_cast},
    {"CastThenPow2Scale", 2, 2, "to", TRM_OP_ELEMENTWISE, expand_scaled_cast},
    {"QuantizeLinear", 2, 3, "axis block_size output_dtype precision saturate", TRM_OP_SYMBOLIC,
     expand_quantize},
    {"DequantizeLinear", 2, 3, "axis block_size output_dtype", TRM_OP_SYMBOLIC, expand_dequantize},
    {"DynamicQuantizeLinear", 1, 1, NULL, TRM_OP_STOPS_GRADIENT | TRM_OP_SYMBOLIC,
     expand_dynamic_quantize},
    {0},
};
