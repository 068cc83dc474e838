/* Sorting and searching. NaN counts as the largest value, and ties keep their order. */
#include "ops/common.h"

static int axis_of(const trm_op *op) {
  return trm_axis(trm_attr_int(op, "axis", -1), op->inputs.at[0]->type.rank);
}

static void expand_sort(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  out[1] = trm_argsort(b, x, axis_of(op), trm_attr_int(op, "descending", 0));
  out[0] = trm_gather(b, x, out[1], axis_of(op));
}

static void expand_top_k(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  int axis = axis_of(op);
  bool largest = trm_attr_int(op, "largest", 1);
  trm_size k = trm_known_size(b, op->inputs.at[1], "K");
  TRM_REQUIRE(trm_size_le(0, k) && trm_size_le(k, x->type.dims[axis]),
              "cannot take %" PRId64 " from axis %d of %s", trm_hint(k), axis,
              trm_show(&x->type).text);
  out[1] = k == 1 && largest ? trm_arg_reduce(b, TRM_MAXIMUM, x, axis, false)
                             : trm_ranked(b, x, axis, largest, 0, k);
  out[0] = trm_gather(b, x, out[1], axis);
}

/* The K-th smallest, counting from one. The axis stays. */
static void expand_kth_value(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  int axis = axis_of(op);
  trm_size k = trm_known_size(b, op->inputs.at[1], "K");
  TRM_REQUIRE(trm_size_le(1, k) && trm_size_le(k, x->type.dims[axis]),
              "axis %d of %s has no value number %" PRId64, axis, trm_show(&x->type).text,
              trm_hint(k));
  out[1] = trm_ranked(b, x, axis, false, trm_size_sub(k, 1), 1);
  out[0] = trm_gather(b, x, out[1], axis);
}

/* For each element of [rows, n], how many of its row's sorted boundaries lie below it, or with
 * `right` not above it. A binary search. */
static trm_tensor *search(trm_builder *b, trm_tensor *x, trm_tensor *boundaries, bool right) {
  int64_t length = boundaries->type.dims[1];
  trm_type type = trm_type_of(TRM_INT64, 2, x->type.dims);
  trm_tensor *count = trm_full(b, &type, 0);
  for (int64_t step = length ? (int64_t)1 << (63 - __builtin_clzll((uint64_t)length)) : 0; step;
       step /= 2) {
    trm_tensor *next =
        trm_with(b, TRM_MINIMUM, trm_with(b, TRM_ADD, count, (double)step), (double)length);
    trm_tensor *boundary = trm_gather(b, boundaries, trm_with(b, TRM_SUB, next, 1), 1);
    count = trm_select(b, trm_binary(b, right ? TRM_LT : TRM_LE, x, boundary), count, next);
  }
  return count;
}

/* Boundaries of a rank above one have a row for each row of the input. */
static void expand_bucketize(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0], *boundaries = trm_fix_axes(b, op->inputs.at[1], ~0U);
  const trm_type *type = &x->type;
  int last = boundaries->type.rank - 1;
  bool fits = last == 0 || (last > 0 && type->rank == last + 1);
  int64_t rows = 1;
  for (int i = 0; fits && i < last; rows *= boundaries->type.dims[i++])
    fits = trm_size_eq(type->dims[i], boundaries->type.dims[i]);
  TRM_REQUIRE(fits, "boundaries %s do not fit %s", trm_show(&boundaries->type).text,
              trm_show(type).text);
  if (type->dtype != boundaries->type.dtype) {
    x = trm_cast(b, x, TRM_FLOAT64);
    boundaries = trm_cast(b, boundaries, TRM_FLOAT64);
  }
  x = trm_reshape(b, x, TRM_DIMS(rows, -1));
  boundaries = trm_reshape(b, boundaries, TRM_DIMS(rows, -1));
  out[0] = trm_reshape_as(b, search(b, x, boundaries, trm_attr_int(op, "right", 0)), type);
}

/* Bin i counts the elements from level i - 1 up to, but without, level i. */
static void expand_histogram(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_attr_require(op, "levels");
  trm_floats levels = trm_attr_floats(op, "levels");
  for (int i = 1; i < levels.count; i++)
    TRM_REQUIRE(levels.at[i - 1] <= levels.at[i], "'levels' must be in ascending order");
  trm_tensor *x = trm_reshape(b, op->inputs.at[0], TRM_DIMS(1, -1));
  if (!trm_is_float(x->type.dtype)) x = trm_cast(b, x, TRM_FLOAT64);
  if (trm_attr_int(op, "absolute_of_input", 0)) x = trm_unary(b, TRM_ABS, x);
  trm_tensor *edges = trm_constant(b, &(trm_type){TRM_FLOAT64, 2, {1, levels.count}}, levels.at);
  trm_tensor *bins = search(b, x, trm_cast(b, edges, x->type.dtype), true);
  trm_tensor *zeros = trm_full(b, &(trm_type){TRM_UINT32, 2, {1, levels.count + 1}}, 0);
  trm_tensor *ones = trm_broadcast(b, trm_number(b, TRM_UINT32, 1), &x->type);
  out[0] = trm_squeeze(b, trm_scatter(b, zeros, bins, ones, 1, TRM_ADD), 1);
}

const trm_op_def trm_order_ops[] = {
    {"Sort", 1, 1, "axis descending", TRM_OP_UNCHECKED | TRM_OP_SYMBOLIC, expand_sort},
    {"TopK", 2, 2, "axis largest sorted", TRM_OP_UNCHECKED | TRM_OP_SYMBOLIC, expand_top_k},
    {"KthValue", 2, 2, "axis", TRM_OP_UNCHECKED | TRM_OP_SYMBOLIC, expand_kth_value},
    {"Bucketize", 2, 2, "right", TRM_OP_STOPS_GRADIENT | TRM_OP_SYMBOLIC, expand_bucketize},
    {"Histogram", 1, 1, "levels absolute_of_input", TRM_OP_STOPS_GRADIENT, expand_histogram},
    {0},
};
