/* Ops that make a tensor from a shape, or fill part of one: padding, masks and ranges. */
#include <math.h>

#include "ops/common.h"

static int shape_bound(int64_t axis, int rank) {
  return (int)TRM_MIN(TRM_MAX(axis < 0 ? axis + rank : axis, 0), rank);
}

static void expand_shape(trm_builder *b, const trm_op *op, trm_tensor **out) {
  const trm_type *type = &op->inputs.at[0]->type;
  int start = shape_bound(trm_attr_int(op, "start", 0), type->rank);
  int end = shape_bound(trm_attr_int(op, "end", type->rank), type->rank);
  out[0] = trm_int_vector(b, TRM_MAX(end - start, 0), type->dims + start);
}

static void expand_size(trm_builder *b, const trm_op *op, trm_tensor **out) {
  out[0] = trm_size_scalar(b, TRM_INT64, trm_elements(op->inputs.at[0]));
}

/* ConstantOfShape(shape, value?) */
static void expand_constant_of_shape(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_ints shape = trm_known_sizes(op->inputs.at[0], "shape");
  trm_tensor *value = trm_input(op, 1);
  value = value ? trm_single(b, value, "value") : trm_number(b, TRM_FLOAT32, 0);
  trm_type type = trm_type_of(value->type.dtype, shape.count, shape.at);
  out[0] = trm_broadcast(b, value, &type);
}

static void expand_init(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_ints shape = trm_attr_ints(op, "shape");
  trm_type type = trm_type_of(trm_attr_dtype(op, "dtype", TRM_FLOAT32), shape.count, shape.at);
  out[0] = trm_full(b, &type, 0);
}

static long double range_operand(trm_tensor *x, const char *role) {
  if (trm_is_float(x->type.dtype)) return trm_known_floats(x, role).at[0];
  return trm_known_ints(x, role).at[0];
}

static int64_t count_steps(trm_tensor *const *operands) {
  trm_dtype dtype = operands[0]->type.dtype;
  long double start = range_operand(operands[0], "start"),
              limit = range_operand(operands[1], "limit");
  long double delta = range_operand(operands[2], "delta"), steps = (limit - start) / delta;
  /* 0.3f / 0.1f is 3 in float32, and a little more in any wider type. */
  if (trm_is_float(dtype)) steps = dtype == TRM_FLOAT64 ? (double)steps : (float)steps;
  TRM_REQUIRE(delta != 0 && steps <= TRM_MAX_ELEMENTS,
              "cannot count from %Lg to %Lg in steps of %Lg", start, limit, delta);
  return steps > 0 ? (int64_t)ceill(steps) : 0;
}

/* False unless all three are whole numbers, and an end is symbolic. */
static bool count_symbolic_steps(trm_tensor *const *operands, trm_size *out_count) {
  static const char *const roles[] = {"start", "limit", "delta"};
  trm_size values[3];
  if (!operands[0]->sizes && !operands[1]->sizes) return false;
  for (int i = 0; i < 3; i++) {
    long double value = operands[i]->sizes ? 0 : range_operand(operands[i], roles[i]);
    if (value != truncl(value) || fabsl(value) > TRM_MAX_ELEMENTS) return false;
    values[i] = operands[i]->sizes ? operands[i]->sizes[0] : (int64_t)value;
  }
  int64_t delta = trm_size_fix(values[2]);
  trm_size span = trm_size_sub(values[delta > 0], values[delta <= 0]);
  *out_count = delta && trm_size_lt(0, span) ? trm_size_ceil_div(span, imaxabs(delta)) : 0;
  return delta;
}

static bool is_known_as(trm_tensor *x, double value) {
  return trm_is_known(x) && trm_known_floats(x, "").at[0] == value;
}

static void expand_range(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *operands[] = {trm_single(b, op->inputs.at[0], "start"),
                            trm_single(b, op->inputs.at[1], "limit"),
                            trm_single(b, op->inputs.at[2], "delta")};
  trm_dtype dtype = operands[0]->type.dtype, wide = trm_is_float(dtype) ? TRM_FLOAT64 : dtype;
  trm_size count;
  if (!count_symbolic_steps(operands, &count)) count = count_steps(operands);
  trm_tensor *y = trm_iota(b, wide, count);
  if (!is_known_as(operands[2], 1)) y = trm_mul(b, y, trm_cast(b, operands[2], wide));
  if (!is_known_as(operands[0], 0)) y = trm_add(b, y, trm_cast(b, operands[0], wide));
  out[0] = trm_cast(b, y, dtype);
}

/* Column minus row, for the matrices in the last two axes. */
static trm_tensor *diagonal_numbers(trm_builder *b, const trm_type *type) {
  TRM_REQUIRE(type->rank >= 2, "needs matrices, but has %s", trm_show(type).text);
  trm_type matrix = trm_type_of(TRM_INT64, 2, type->dims + type->rank - 2);
  return trm_sub(b, trm_iota_along(b, &matrix, 1), trm_iota_along(b, &matrix, 0));
}

static void expand_eye_like(trm_builder *b, const trm_op *op, trm_tensor **out) {
  const trm_type *type = &op->inputs.at[0]->type;
  trm_tensor *ones =
      trm_with(b, TRM_EQ, diagonal_numbers(b, type), (double)trm_attr_int(op, "k", 0));
  out[0] = trm_broadcast(b, trm_cast(b, ones, trm_attr_dtype(op, "dtype", type->dtype)), type);
}

static void expand_trilu(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0], *k = trm_input(op, 1), *numbers = diagonal_numbers(b, &x->type);
  k = k ? trm_cast(b, trm_single(b, k, "k"), TRM_INT64) : trm_number(b, TRM_INT64, 0);
  bool upper = trm_attr_int(op, "upper", 1);
  out[0] = trm_masked(b, trm_binary(b, TRM_LE, upper ? k : numbers, upper ? numbers : k), x);
}

typedef enum { CONSTANT, REFLECT, EDGE, WRAP } pad_mode;

/* The `count` elements from position `start` of an axis that goes on for ever, all outside `x`. */
static trm_tensor *margin(trm_builder *b, trm_tensor *x, int axis, trm_size start, trm_size count,
                          pad_mode mode) {
  trm_size length = x->type.dims[axis];
  bool is_before = trm_size_lt(start, 0);
  if (mode == EDGE || length == 1)
    return trm_slice(b, x, axis, is_before ? 0 : trm_size_sub(length, 1), count, 0);
  if (mode == WRAP && trm_size_le(count, length))
    return trm_slice(b, x, axis, is_before ? trm_size_sub(length, count) : 0, count, 1);
  if (mode == REFLECT && trm_size_lt(count, length))
    return trm_slice(b, x, axis, is_before ? count : trm_size_sub(length, 2), count, -1);
  trm_size period = mode == WRAP ? length : trm_size_mad(length, 2, -2);
  trm_tensor *at =
      trm_with_size(b, TRM_ADD, trm_iota(b, TRM_INT64, count), trm_size_mod(start, period));
  at = trm_with_size(b, TRM_REM, at, period);
  if (mode == REFLECT)
    at = trm_binary(b, TRM_MINIMUM, at, trm_sub(b, trm_size_scalar(b, TRM_INT64, period), at));
  return trm_take(b, x, at, axis);
}

/* Cropping comes first, so a margin repeats only what is kept. */
static trm_tensor *pad_from_itself(trm_builder *b, trm_tensor *x, const int64_t *before,
                                   const int64_t *after, pad_mode mode) {
  int64_t front[TRM_MAX_RANK], back[TRM_MAX_RANK];
  for (int i = 0; i < x->type.rank; i++) {
    front[i] = trm_size_min(0, before[i]);
    back[i] = trm_size_min(0, after[i]);
  }
  x = trm_pad(b, x, front, back, NULL);
  for (int i = 0; i < x->type.rank; i++) {
    trm_size first = trm_size_max(0, before[i]), last = trm_size_max(0, after[i]),
             length = x->type.dims[i];
    if (!first && !last) continue;
    TRM_REQUIRE(length && TRM_MAX(trm_hint(first), trm_hint(last)) < TRM_MAX_ELEMENTS,
                "cannot extend axis %d of %s", i, trm_show(&x->type).text);
    x = trm_concat(b,
                   TRM_LIST(margin(b, x, i, trm_size_neg(first), first, mode), x,
                            margin(b, x, i, length, last, mode)),
                   i);
  }
  return x;
}

static void expand_pad(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0], *value = trm_input(op, 2);
  trm_ints pads = trm_known_sizes(op->inputs.at[1], "pads");
  trm_ints axes = trm_known_ints(trm_input(op, 3), "axes");
  int count = axes.count ? axes.count : x->type.rank;
  TRM_REQUIRE(pads.count == 2 * count, "needs %d pads, but has %d", 2 * count, pads.count);
  trm_axis_mask(axes, x->type.rank);
  int64_t before[TRM_MAX_RANK] = {0}, after[TRM_MAX_RANK] = {0};
  for (int i = 0; i < count; i++) {
    int axis = axes.count ? trm_axis(axes.at[i], x->type.rank) : i;
    before[axis] = pads.at[i];
    after[axis] = pads.at[count + i];
  }
  pad_mode mode = (pad_mode)trm_attr_choice(op, "mode", "constant reflect edge wrap");
  out[0] = mode == CONSTANT
               ? trm_pad(b, x, before, after, value && trm_elements(value) ? value : NULL)
               : pad_from_itself(b, x, before, after, mode);
}

static void expand_center_crop_pad(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  trm_ints shape = trm_known_ints(op->inputs.at[1], "shape"), axes = trm_attr_ints(op, "axes");
  int count = axes.at ? axes.count : x->type.rank;
  TRM_REQUIRE(shape.count == count, "needs %d sizes, but has %d", count, shape.count);
  trm_axis_mask(axes, x->type.rank);
  trm_type_of(x->type.dtype, shape.count, shape.at);
  int64_t before[TRM_MAX_RANK] = {0}, after[TRM_MAX_RANK] = {0};
  for (int i = 0; i < count; i++) {
    int axis = axes.at ? trm_axis(axes.at[i], x->type.rank) : i;
    int64_t growth = shape.at[i] - x->type.dims[axis];
    before[axis] = growth / 2;
    after[axis] = growth - before[axis];
  }
  out[0] = trm_pad(b, x, before, after, NULL);
}

enum { FROM_SHAPE = TRM_OP_STOPS_GRADIENT | TRM_OP_UNCHECKED | TRM_OP_SYMBOLIC };

const trm_op_def trm_fill_ops[] = {
    {"Shape", 1, 1, "start end", FROM_SHAPE, expand_shape},
    {"Size", 1, 1, NULL, FROM_SHAPE, expand_size},
    {"Init", 0, 0, "shape dtype", FROM_SHAPE, expand_init},
    {"EyeLike", 1, 1, "dtype k", FROM_SHAPE, expand_eye_like},
    {"Range", 3, 3, "stash_type", TRM_OP_STOPS_GRADIENT | TRM_OP_SYMBOLIC, expand_range},
    {"ConstantOfShape", 1, 2, NULL, TRM_OP_UNCHECKED | TRM_OP_SYMBOLIC, expand_constant_of_shape},
    {"Trilu", 1, 2, "upper", TRM_OP_UNCHECKED | TRM_OP_SYMBOLIC, expand_trilu},
    {"Pad", 2, 4, "mode", TRM_OP_UNCHECKED | TRM_OP_SYMBOLIC, expand_pad},
    {"CenterCropPad", 2, 2, "axes", TRM_OP_UNCHECKED, expand_center_crop_pad},
    {0},
};
