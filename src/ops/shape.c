/* Ops that only rearrange elements. */
#include "ops/common.h"
#include "ops/neural/selection.h"

static void expand_reshape(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  trm_ints shape = trm_known_sizes(op->inputs.at[1], "shape");
  int64_t *dims = trm_copy(trm_scratch(), shape.at, (size_t)shape.count * sizeof *dims);
  for (int i = 0; i < shape.count && !trm_attr_int(op, "allowzero", 0); i++) {
    if (!trm_size_eq(dims[i], 0)) continue;
    TRM_REQUIRE(i < x->type.rank, "size 0 copies axis %d, which %s lacks", i,
                trm_show(&x->type).text);
    dims[i] = x->type.dims[i];
  }
  out[0] = trm_reshape(b, x, shape.count, dims);
}

static void expand_flatten(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  int64_t axis = trm_attr_int(op, "axis", 1), dims[2] = {1, 1};
  if (axis != x->type.rank) axis = trm_axis(axis, x->type.rank);
  for (int i = 0; i < x->type.rank; i++)
    dims[i >= axis] = trm_size_mul(dims[i >= axis], x->type.dims[i]);
  out[0] = trm_reshape(b, x, 2, dims);
}

static void expand_squeeze(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  trm_ints axes = trm_known_ints(trm_input(op, 1), "axes");
  unsigned mask = trm_axis_mask(axes, x->type.rank);
  for (int i = 0; !axes.count && i < x->type.rank; i++)
    mask |= (unsigned)(x->type.dims[i] == 1) << i;
  out[0] = trm_squeeze(b, x, mask);
}

static void expand_unsqueeze(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  trm_ints axes = trm_known_ints(op->inputs.at[1], "axes");
  out[0] = trm_unsqueeze(b, x, trm_axis_mask(axes, x->type.rank + axes.count));
}

static void expand_transpose(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  int64_t reversed[TRM_MAX_RANK];
  for (int i = 0; i < x->type.rank; i++) reversed[i] = x->type.rank - 1 - i;
  trm_ints order = trm_attr_ints(op, "perm");
  if (!order.count) order = (trm_ints){reversed, x->type.rank};
  out[0] = trm_transpose(b, x, order.count, order.at);
}

static void expand_expand(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  trm_ints shape = trm_known_sizes(op->inputs.at[1], "shape");
  trm_type wanted = trm_type_of(x->type.dtype, shape.count, shape.at);
  wanted = trm_broadcast_type(&x->type, &wanted);
  out[0] = trm_broadcast(b, x, &wanted);
}

static void expand_tile(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  trm_ints repeats = trm_known_sizes(op->inputs.at[1], "repeats");
  TRM_REQUIRE(repeats.count == x->type.rank, "has %d repeats for %s", repeats.count,
              trm_show(&x->type).text);
  trm_type result = x->type;
  trm_view dense = trm_view_dense(&x->type), view = {0};
  for (int i = 0; i < repeats.count; i++) {
    int64_t times = trm_hint(repeats.at[i]), length;
    TRM_REQUIRE(trm_size_le(0, repeats.at[i]) &&
                    !__builtin_mul_overflow(trm_hint(result.dims[i]), times, &length),
                "cannot repeat axis %d %" PRId64 " times", i, times);
    result.dims[i] = trm_size_mul(result.dims[i], repeats.at[i]);
    trm_view_add(&view, repeats.at[i], 0);
    trm_view_add(&view, dense.run[i].size, dense.run[i].stride);
  }
  out[0] = trm_strided(b, x, &view, &result);
}

static trm_size clamp_index(trm_size index, trm_size length, int64_t low, trm_size high) {
  if (trm_size_lt(index, 0)) index = index < -TRM_MAX_ELEMENTS ? low : trm_size_add(index, length);
  return trm_size_min(trm_size_max(low, index), high);
}

static trm_tensor *slice(trm_builder *b, trm_tensor *x, int axis, trm_size start, trm_size end,
                         int64_t step) {
  TRM_REQUIRE(step, "the step along axis %d is zero", axis);
  int64_t back = step < 0;
  trm_size length = x->type.dims[axis], highest = trm_size_sub(length, back);
  step = TRM_MIN(TRM_MAX(step, -TRM_MAX_ELEMENTS), TRM_MAX_ELEMENTS);
  start = clamp_index(start, length, 0, highest);
  end = clamp_index(end, length, -back, highest);
  trm_size span = back ? trm_size_sub(start, end) : trm_size_sub(end, start);
  return trm_slice(b, x, axis, start,
                   trm_size_lt(0, span) ? trm_size_ceil_div(span, imaxabs(step)) : 0, step);
}

static void expand_slice(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  trm_ints starts = trm_known_sizes(op->inputs.at[1], "starts");
  trm_ints ends = trm_known_sizes(op->inputs.at[2], "ends");
  trm_ints axes = trm_known_ints(trm_input(op, 3), "axes");
  trm_ints steps = trm_known_ints(trm_input(op, 4), "steps");
  int count = starts.count;
  TRM_REQUIRE(ends.count == count && (!axes.count || axes.count == count) &&
                  (!steps.count || steps.count == count),
              "'starts', 'ends', 'axes' and 'steps' must have one length");
  trm_axis_mask(axes, x->type.rank);
  for (int i = 0; i < count; i++)
    x = slice(b, x, trm_axis(axes.count ? axes.at[i] : i, x->type.rank), starts.at[i], ends.at[i],
              steps.count ? steps.at[i] : 1);
  out[0] = x;
}

static void expand_subsample(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_ints strides = trm_required_ints(op, "strides");
  out[0] = op->inputs.at[0];
  for (int i = 0; i < strides.count; i++) {
    TRM_REQUIRE(strides.at[i] > 0, "strides must be positive, but one is %" PRId64, strides.at[i]);
    out[0] = slice(b, out[0], trm_axis(i, out[0]->type.rank), 0, INT64_MAX, strides.at[i]);
  }
}

trm_tensor *trm_reverse(trm_builder *b, trm_tensor *x, unsigned axes) {
  for (int i = 0; i < x->type.rank; i++)
    if (axes >> i & 1)
      x = trm_slice(b, x, i, trm_size_sub(x->type.dims[i], 1), x->type.dims[i], -1);
  return x;
}

static void expand_reverse(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  out[0] = trm_reverse(b, x, trm_axis_mask(trm_attr_ints(op, "dimensions"), x->type.rank));
}

trm_tensor *trm_along(trm_builder *b, trm_tensor *x, int axis, int rank) {
  int64_t dims[TRM_MAX_RANK];
  for (int i = 0; i < rank; i++) dims[i] = i == axis ? trm_elements(x) : 1;
  return trm_reshape(b, x, rank, dims);
}

/* Without sizes the parts are equal, but for the last, which may be shorter. */
static void expand_split(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  int axis = trm_axis(trm_attr_int(op, "axis", 0), x->type.rank), count = op->outputs.count;
  trm_ints sizes = trm_known_sizes(trm_input(op, 1), "split");
  int64_t parts = sizes.count ? sizes.count : trm_attr_int(op, "num_outputs", count);
  TRM_REQUIRE(count && parts == count, "makes %" PRId64 " parts, but has %d outputs", parts, count);
  trm_size length = x->type.dims[axis], start = 0;
  for (int i = 0; i < count; i++) {
    trm_size size =
        sizes.count ? sizes.at[i]
                    : trm_size_min(trm_size_ceil_div(length, count), trm_size_sub(length, start));
    out[i] = trm_slice(b, x, axis, start, size, 1);
    start = trm_size_add(start, size);
  }
  TRM_REQUIRE(trm_size_eq(start, length), "the parts add up to %" PRId64 ", not to axis %d of %s",
              trm_hint(start), axis, trm_show(&x->type).text);
}

static void expand_concat(trm_builder *b, const trm_op *op, trm_tensor **out) {
  int axis = trm_axis(trm_required_int(op, "axis"), op->inputs.at[0]->type.rank);
  out[0] = trm_concat(b, op->inputs, axis);
}

static int concat_axis(const trm_op *op, int axis, int operand) {
  int joined = trm_axis(trm_required_int(op, "axis"), op->inputs.at[operand]->type.rank);
  return axis == joined ? TRM_MIXED : axis;
}

static const trm_row_rule concat_rows = {concat_axis};

static int64_t block_size(const trm_op *op) {
  const trm_type *type = &op->inputs.at[0]->type;
  int64_t size = trm_required_int(op, "blocksize");
  TRM_REQUIRE(type->rank == 4, "needs an image of rank 4, but has %s", trm_show(type).text);
  TRM_REQUIRE(size > 0 && size < 1 << 16, "'blocksize' cannot be %" PRId64, size);
  return size;
}

static void expand_depth_to_space(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = trm_fix_axes(b, op->inputs.at[0], 1U << 1);
  const int64_t *d = x->type.dims, k = block_size(op), depth = d[1] / (k * k);
  TRM_REQUIRE(depth * k * k == d[1], "the channels of %s do not fill blocks of size %" PRId64,
              trm_show(&x->type).text, k);
  if (trm_attr_choice(op, "mode", "DCR CRD"))
    x = trm_transpose(b, trm_reshape(b, x, TRM_DIMS(d[0], depth, k, k, d[2], d[3])),
                      TRM_DIMS(0, 1, 4, 2, 5, 3));
  else
    x = trm_transpose(b, trm_reshape(b, x, TRM_DIMS(d[0], k, k, depth, d[2], d[3])),
                      TRM_DIMS(0, 3, 4, 1, 5, 2));
  out[0] = trm_reshape(b, x, TRM_DIMS(d[0], depth, trm_size_mul(d[2], k), trm_size_mul(d[3], k)));
}

static void expand_space_to_depth(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  const int64_t *d = x->type.dims, k = block_size(op);
  trm_size height = trm_size_div(d[2], k), width = trm_size_div(d[3], k);
  TRM_REQUIRE(
      trm_size_eq(trm_size_mul(height, k), d[2]) && trm_size_eq(trm_size_mul(width, k), d[3]),
      "%s does not divide into blocks of size %" PRId64, trm_show(&x->type).text, k);
  x = trm_reshape(b, x, TRM_DIMS(d[0], d[1], height, k, width, k));
  x = trm_attr_choice(op, "mode", "DCR CRD") ? trm_transpose(b, x, TRM_DIMS(0, 1, 3, 5, 2, 4))
                                             : trm_transpose(b, x, TRM_DIMS(0, 3, 5, 1, 2, 4));
  out[0] = trm_reshape(b, x, TRM_DIMS(d[0], -1, height, width));
}

enum { VIEW = TRM_OP_VIEW | TRM_OP_SYMBOLIC };

const trm_op_def trm_shape_ops[] = {
    {"Reshape", 2, 2, "allowzero", VIEW, expand_reshape},
    {"Flatten", 1, 1, "axis", VIEW, expand_flatten},
    {"Squeeze", 1, 2, NULL, VIEW, expand_squeeze},
    {"Unsqueeze", 2, 2, NULL, VIEW, expand_unsqueeze},
    {"Transpose", 1, 1, "perm", VIEW, expand_transpose},
    {"Expand", 2, 2, NULL, VIEW, expand_expand},
    {"Tile", 2, 2, NULL, VIEW, expand_tile},
    {"Slice", 3, 5, NULL, VIEW, expand_slice},
    {"Subsample", 1, 1, "strides", VIEW, expand_subsample},
    {"Reverse", 1, 1, "dimensions", VIEW, expand_reverse},
    {"Split", 1, 2, "axis num_outputs", VIEW, expand_split},
    {"Concat", 1, TRM_VARIADIC, "axis", VIEW, expand_concat, .rows = &concat_rows},
    {"DepthToSpace", 1, 1, "blocksize mode", VIEW, expand_depth_to_space},
    {"SpaceToDepth", 1, 1, "blocksize mode", VIEW, expand_space_to_depth},
    {0},
};
