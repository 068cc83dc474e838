/* Pooling over regions of interest: along the height, and then along the width. */
#include <math.h>

#include "ops/neural/common.h"

/* What the bins of each region read along one axis. All are [regions, bins, taps]. */
typedef struct {
  trm_tensor *places, *is_used;
  trm_tensor *weights; /* May be NULL. */
} taps;

static trm_tensor *combine(trm_builder *b, trm_fn fn, trm_tensor *values, const taps *t,
                           unsigned others, int axis) {
  if (t->weights) values = trm_mul(b, values, trm_unsqueeze(b, t->weights, others));
  values = trm_only_where(b, trm_unsqueeze(b, t->is_used, others), values,
                          fn == TRM_ADD ? 0 : -INFINITY);
  values = trm_reduce(b, fn, values, 1U << axis);
  /* An empty bin gives zero. */
  trm_tensor *is_filled = trm_unsqueeze(b, trm_reduce(b, TRM_OR, t->is_used, 1U << 2), others);
  return trm_squeeze(b, trm_only_where(b, is_filled, values, 0), 1U << axis);
}

/* From [n,c,h,w] to [regions, c, bins, bins]. `images` is [regions,1,1]. */
static trm_tensor *pool(trm_builder *b, trm_fn fn, trm_tensor *x, trm_tensor *images,
                        const taps t[2]) {
  const int64_t *dims = x->type.dims, *across = t[1].places->type.dims;
  trm_tensor *rows = trm_add(b, trm_with_size(b, TRM_MUL, trm_cast(b, images, TRM_INT32), dims[2]),
                             trm_cast(b, t[0].places, TRM_INT32));
  x = trm_reshape(b, trm_move_axis(b, x, 1, 3),
                  TRM_DIMS(trm_size_mul(dims[0], dims[2]), dims[3], dims[1]));
  x = combine(b, fn, trm_take(b, x, rows, 0), &t[0], 3U << 3, 2);
  trm_tensor *columns = trm_reshape(b, trm_cast(b, t[1].places, TRM_INT32),
                                    TRM_DIMS(across[0], 1, trm_size_mul(across[1], across[2]), 1));
  x = trm_reshape(b, trm_gather(b, x, columns, 2),
                  TRM_DIMS(across[0], x->type.dims[1], across[1], across[2], dims[1]));
  return trm_move_axis(b, combine(b, fn, x, &t[1], 1U << 1 | 1U << 4, 3), 3, 1);
}

/* Column `i` of the regions, scaled, as [regions,1,1]. */
static trm_tensor *edge(trm_builder *b, const trm_op *op, int i) {
  trm_tensor *column = trm_laid_along(b, trm_pick(b, op->inputs.at[1], 1, i), 0, 3);
  return trm_scaled(b, column, trm_attr_float(op, "spatial_scale", 1));
}

static void check_operands(const trm_op *op, int64_t columns) {
  const trm_tensor *x = op->inputs.at[0], *regions = op->inputs.at[1];
  trm_require_float(x, "the input");
  trm_require_rank(x, "the input", 4, 4);
  TRM_REQUIRE(trm_size_lt(trm_size_mul(x->type.dims[0], x->type.dims[2]), INT32_MAX),
              "%s is too large", trm_show(&x->type).text);
  trm_require_float(regions, "'rois'");
  trm_require_shape(regions, "'rois'", TRM_DIMS(regions->type.dims[0], columns));
}

static taps aligned_taps(trm_builder *b, const trm_op *op, int axis, bool averages) {
  const trm_type *x = &op->inputs.at[0]->type;
  int64_t size = x->dims[2 + axis],
          bins = trm_attr_size(op, axis ? "output_width" : "output_height", 1);
  int64_t samples = trm_attr_int(op, "sampling_ratio", 0);
  trm_tensor *start = edge(b, op, 1 - axis), *length = trm_sub(b, edge(b, op, 3 - axis), start);
  if (trm_attr_choice(op, "coordinate_transformation_mode", "half_pixel output_half_pixel"))
    length = trm_with(b, TRM_MAXIMUM, length, 1);
  else
    start = trm_with(b, TRM_SUB, start, 0.5);
  trm_tensor *bin = trm_with(b, TRM_DIV, length, (double)bins);
  start = trm_add(b, start, trm_mul(b, bin, trm_counting_along(b, x->dtype, bins, 1, 3)));
  trm_tensor *count =
      samples > 0 ? trm_full(b, &bin->type, (double)samples) : trm_unary(b, TRM_CEIL, bin);
  trm_tensor *share = trm_inverse(b, trm_with(b, TRM_MAXIMUM, count, 1)),
             *spacing = trm_mul(b, bin, share);
  /* Samples that adapt to the region are over half a pixel apart, so this many cross the image. */
  trm_tensor *which =
      trm_counting_along(b, x->dtype, samples > 0 ? samples : trm_size_mad(size, 2, 6), 2, 3);
  if (samples <= 0) {
    trm_tensor *outside = trm_div(b, trm_sub(b, trm_like(b, start, -2), start),
                                  trm_with(b, TRM_MAXIMUM, spacing, 0.5));
    outside = trm_binary(b, TRM_MINIMUM, trm_unary(b, TRM_FLOOR, outside),
                         trm_with(b, TRM_SUB, count, 1));
    which = trm_add(b, which, trm_with(b, TRM_MAXIMUM, outside, 0));
  }
  trm_tensor *at = trm_add(b, start, trm_mul(b, trm_with(b, TRM_ADD, which, 0.5), spacing));
  trm_size last = trm_size_sub(size, 1);
  trm_tensor *is_near = trm_binary(
      b, TRM_EQ, at, trm_with_size(b, TRM_MINIMUM, trm_with(b, TRM_MAXIMUM, at, -1), size));
  at = trm_with_size(b, TRM_MINIMUM, trm_with(b, TRM_MAXIMUM, at, 0), last);
  trm_tensor *low = trm_unary(b, TRM_FLOOR, at), *past = trm_sub(b, at, low);
  trm_tensor *high = trm_with_size(b, TRM_MINIMUM, trm_with(b, TRM_ADD, low, 1), last);
  trm_tensor *is_used = trm_broadcast(b, trm_binary(b, TRM_LT, which, count), &at->type);
  trm_tensor *weights =
      trm_concat(b,
                 TRM_LIST(trm_only_where(b, is_near, trm_sub(b, trm_like(b, at, 1), past), 0),
                          trm_only_where(b, is_near, past, 0)),
                 2);
  return (taps){trm_concat(b, TRM_LIST(low, high), 2), trm_concat(b, TRM_LIST(is_used, is_used), 2),
                averages ? trm_mul(b, weights, share) : weights};
}

static void expand_roi_align(trm_builder *b, const trm_op *op, trm_tensor **out) {
  check_operands(op, 4);
  trm_require_shape(op->inputs.at[2], "'batch_indices'", TRM_DIMS(op->inputs.at[1]->type.dims[0]));
  trm_check_positions(b, op->inputs.at[2], "batch index", op->inputs.at[0], 0);
  bool averages = !trm_attr_choice(op, "mode", "avg max");
  taps t[] = {aligned_taps(b, op, 0, averages), aligned_taps(b, op, 1, averages)};
  out[0] = pool(b, averages ? TRM_ADD : TRM_MAXIMUM, op->inputs.at[0],
                trm_laid_along(b, op->inputs.at[2], 0, 3), t);
}

static trm_tensor *nearest_pixel(trm_builder *b, trm_tensor *x) {
  return trm_unary(b, TRM_FLOOR, trm_with(b, TRM_ADD, x, 0.5));
}

static taps whole_pixel_taps(trm_builder *b, const trm_op *op, int axis, int64_t bins) {
  const trm_type *x = &op->inputs.at[0]->type;
  trm_tensor *start = nearest_pixel(b, edge(b, op, 2 - axis));
  trm_tensor *length =
      trm_with(b, TRM_ADD, trm_sub(b, nearest_pixel(b, edge(b, op, 4 - axis)), start), 1);
  trm_tensor *bin = trm_with(b, TRM_DIV, trm_with(b, TRM_MAXIMUM, length, 1), (double)bins);
  trm_tensor *which = trm_counting_along(b, x->dtype, bins, 1, 3);
  trm_tensor *first = trm_unary(b, TRM_FLOOR, trm_mul(b, which, bin));
  trm_tensor *end = trm_unary(b, TRM_CEIL, trm_mul(b, trm_with(b, TRM_ADD, which, 1), bin));
  trm_tensor *places = trm_counting_along(b, x->dtype, x->dims[2 + axis], 2, 3),
             *at = trm_sub(b, places, start);
  trm_tensor *is_used =
      trm_binary(b, TRM_AND, trm_binary(b, TRM_LE, first, at), trm_binary(b, TRM_LT, at, end));
  return (taps){trm_broadcast(b, places, &is_used->type), is_used};
}

static void expand_max_roi_pool(trm_builder *b, const trm_op *op, trm_tensor **out) {
  check_operands(op, 5);
  trm_ints bins = trm_attr_ints(op, "pooled_shape");
  TRM_REQUIRE(bins.count == 2 && bins.at[0] > 0 && bins.at[1] > 0,
              "attribute 'pooled_shape' needs two positive sizes");
  taps t[] = {whole_pixel_taps(b, op, 0, bins.at[0]), whole_pixel_taps(b, op, 1, bins.at[1])};
  trm_tensor *images = trm_pick(b, op->inputs.at[1], 1, 0);
  trm_check_positions(b, images, "batch index", op->inputs.at[0], 0);
  out[0] = pool(b, TRM_MAXIMUM, op->inputs.at[0], trm_laid_along(b, images, 0, 3), t);
}

const trm_op_def trm_regions_ops[] = {
    {"RoiAlign", 3, 3,
     "coordinate_transformation_mode mode output_height output_width sampling_ratio spatial_scale",
     TRM_OP_WIDENS | TRM_OP_SYMBOLIC, expand_roi_align},
    {"MaxRoiPool", 2, 2, "pooled_shape spatial_scale", TRM_OP_WIDENS | TRM_OP_SYMBOLIC,
     expand_max_roi_pool},
    {0},
};
