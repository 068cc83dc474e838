/* Reading images at positions that are data: GridSample, with AffineGrid, and DeformConv. */
#include <inttypes.h>

#include "ops/neural/window.h"

enum { LINEAR, NEAREST, CUBIC };
enum { ZEROS, BORDER, REFLECTION };

typedef struct {
  int mode, padding;
  bool aligned;
} sampler;

/* Brings pixel coordinates into an axis of `size`, unless the padding is zeros. */
static trm_tensor *fold_inside(trm_builder *b, const sampler *s, trm_tensor *at, double size) {
  if (s->padding == ZEROS) return at;
  double low = s->aligned ? 0 : -0.5, span = s->aligned ? size - 1 : size;
  if (s->padding == REFLECTION && span > 0) {
    at = trm_with(b, TRM_REM, trm_unary(b, TRM_ABS, trm_with(b, TRM_SUB, at, low)), 2 * span);
    at =
        trm_select(b, trm_with(b, TRM_LE, at, span), at, trm_sub(b, trm_like(b, at, 2 * span), at));
    at = trm_with(b, TRM_ADD, at, low);
  }
  return trm_clamped(b, at, 0, size - 1);
}

/* The weights of the neighbours, along axis 1, of positions that lie `t` past a pixel. */
static trm_tensor *tap_weights(trm_builder *b, int mode, trm_tensor *t) {
  /* For each power of `t`, from the highest, its coefficient for each neighbour. */
  static const double linear[] = {-1, 1, 1, 0};
  static const double cubic[] = {-0.75, 1.25, -1.25, 0.75, 1.5, -2.25, 1.5, -0.75,
                                 -0.75, 0,    0.75,  0,    0,   1,     0,   0};
  int64_t taps = mode == LINEAR ? 2 : 4;
  trm_type row = {t->type.dtype, 3, {1, taps, 1}};
  trm_tensor *sum = NULL;
  for (int64_t i = 0; i < taps; i++)
    sum = trm_plus(b, sum ? trm_mul(b, sum, t) : NULL,
                   trm_table_of(b, &row, (mode == LINEAR ? linear : cubic) + i * taps));
  return sum;
}

/* Every pair from [n,j,points] and [n,k,points], as [n,j*k,points]. */
static trm_tensor *pairs(trm_builder *b, trm_fn fn, trm_tensor *x, trm_tensor *y) {
  if (!x) return y;
  trm_tensor *all = trm_binary(b, fn, trm_unsqueeze(b, x, 1U << 2), trm_unsqueeze(b, y, 1U << 1));
  const int64_t *dims = all->type.dims;
  return trm_reshape(b, all, TRM_DIMS(dims[0], dims[1] * dims[2], dims[3]));
}

/* Reads [n,c,...] at pixel coordinates, one [n,1,points] per spatial axis. Gives [n,c,points]. */
static trm_tensor *sample(trm_builder *b, const sampler *s, trm_tensor *x,
                          trm_tensor **coordinates) {
  int64_t pixels = trm_lines_along(&x->type, 1).inner;
  TRM_REQUIRE(pixels < INT32_MAX, "%s is too large", trm_show(&x->type).text);
  trm_tensor *indices = NULL, *weights = NULL;
  for (int i = 0; i < x->type.rank - 2; i++) {
    double size = (double)x->type.dims[i + 2];
    trm_tensor *at = s->mode == CUBIC ? coordinates[i] : fold_inside(b, s, coordinates[i], size);
    trm_tensor *places = trm_unary(b, s->mode == NEAREST ? TRM_ROUND : TRM_FLOOR, at);
    trm_tensor *w = trm_like(b, x, 1);
    if (s->mode != NEAREST) {
      w = tap_weights(b, s->mode, trm_sub(b, at, places));
      trm_tensor *steps = trm_counting_along(b, x->type.dtype, w->type.dims[1], 1, 3);
      places = trm_add(b, places, trm_with(b, TRM_SUB, steps, s->mode == CUBIC));
    }
    if (s->mode == CUBIC) places = fold_inside(b, s, places, size);
    trm_tensor *inside = trm_clamped(b, places, 0, size - 1);
    weights =
        pairs(b, TRM_MUL, weights, trm_only_where(b, trm_binary(b, TRM_EQ, inside, places), w, 0));
    indices = pairs(b, TRM_ADD, indices ? trm_scaled(b, indices, size) : NULL,
                    trm_cast(b, inside, TRM_INT32));
  }
  x = trm_reshape(b, x, TRM_DIMS(x->type.dims[0], x->type.dims[1], pixels));
  TRM_ASSERT(indices);
  const int64_t *dims = indices->type.dims;
  x = trm_gather(b, x, trm_reshape(b, indices, TRM_DIMS(dims[0], 1, dims[1] * dims[2])), 2);
  x = trm_reshape(b, x, TRM_DIMS(dims[0], x->type.dims[1], dims[1], dims[2]));
  x = trm_reduce(b, TRM_ADD, trm_mul(b, x, trm_unsqueeze(b, weights, 1U << 1)), 1U << 2);
  return trm_squeeze(b, x, 1U << 2);
}

static void expand_grid_sample(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0], *grid = op->inputs.at[1], *coordinates[TRM_MAX_SPATIAL];
  trm_require_rank(x, "the input", 3, 2 + TRM_MAX_SPATIAL);
  int rank = x->type.rank - 2;
  TRM_REQUIRE(grid->type.rank == x->type.rank && grid->type.dims[0] == x->type.dims[0] &&
                  grid->type.dims[rank + 1] == rank,
              "grid %s does not fit %s", trm_show(&grid->type).text, trm_show(&x->type).text);
  sampler s = {trm_attr_choice(op, "mode", "linear nearest cubic"),
               trm_attr_choice(op, "padding_mode", "zeros border reflection"),
               trm_attr_int(op, "align_corners", 0)};
  trm_type result = x->type;
  if (!trm_is_float(result.dtype)) x = trm_cast(b, x, TRM_FLOAT64);
  int64_t points = trm_lines_along(&grid->type, 0).inner / rank;
  for (int i = 0; i < rank; i++) {
    double size = (double)x->type.dims[i + 2];
    result.dims[i + 2] = grid->type.dims[i + 1];
    trm_tensor *at =
        trm_reshape(b, trm_pick(b, grid, -1, rank - 1 - i), TRM_DIMS(result.dims[0], 1, points));
    at = trm_scaled(b, trm_with(b, TRM_ADD, trm_cast_like(b, at, x), 1), (size - s.aligned) / 2);
    coordinates[i] = s.aligned ? at : trm_with(b, TRM_SUB, at, 0.5);
  }
  out[0] = trm_cast(b, trm_reshape_as(b, sample(b, &s, x, coordinates), &result), result.dtype);
}

static void expand_affine_grid(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *theta = op->inputs.at[0];
  trm_ints size = trm_known_ints(op->inputs.at[1], "size");
  TRM_REQUIRE(size.count == 4 || size.count == 5, "'size' needs 4 or 5 values, but has %d",
              size.count);
  int rank = size.count - 2;
  trm_require_float(theta, "'theta'");
  trm_require_shape(theta, "'theta'", TRM_DIMS(size.at[0], rank, rank + 1));
  trm_type image = trm_type_of(theta->type.dtype, size.count, size.at);
  theta = trm_unsqueeze(b, theta, trm_axes_from(1, rank + 1));
  trm_tensor *grid = trm_pick(b, theta, -1, rank);
  for (int i = 0; i < rank; i++) {
    double length = (double)image.dims[i + 2],
           span = length - (trm_attr_int(op, "align_corners", 0) != 0);
    trm_tensor *at = trm_counting_along(b, image.dtype, image.dims[i + 2], i + 1, rank + 2);
    at = trm_scaled(b, trm_with(b, TRM_SUB, at, (length - 1) / 2), span > 0 ? 2 / span : 0);
    grid = trm_add(b, grid, trm_mul(b, at, trm_pick(b, theta, -1, rank - 1 - i)));
  }
  out[0] = grid;
}

/* Where along spatial axis `i` each tap of each window would lie, as [taps, windows]. */
static trm_tensor *regular_positions(trm_builder *b, const trm_window *w, int i, trm_dtype dtype) {
  trm_type taps = trm_type_of(dtype, w->rank, w->size),
           windows = trm_type_of(dtype, w->rank, w->count);
  trm_tensor *within = trm_scaled(b, trm_iota_along(b, &taps, i), (double)w->params.dilations[i]);
  trm_tensor *start = trm_scaled(b, trm_iota_along(b, &windows, i), (double)w->params.strides[i]);
  start = trm_with(b, TRM_SUB, start, (double)w->params.before[i]);
  return trm_add(b, trm_laid_along(b, within, 0, 2), trm_laid_along(b, start, 1, 2));
}

static void expand_deform_conv(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0], *weights = op->inputs.at[1], *offsets = op->inputs.at[2];
  trm_require_float(x, "the input");
  trm_require_rank(weights, "the weight tensor", x->type.rank, x->type.rank);
  trm_window w = trm_window_over(op, &x->type, weights->type.dims + 2);
  int64_t batch = x->type.dims[0], channels = x->type.dims[1],
          sets = trm_attr_size(op, "offset_group", 1);
  TRM_REQUIRE(channels % sets == 0, "cannot split %s into %" PRId64 " offset groups",
              trm_show(&x->type).text, sets);
  trm_type result = x->type, image = x->type;
  for (int i = 0; i < w.rank; i++) result.dims[i + 2] = w.count[i];
  int64_t taps = trm_lines_along(&weights->type, 1).inner;
  result.dims[1] = sets * taps * w.rank;
  trm_require_shape(offsets, "'offset'", result.rank, result.dims);
  int64_t windows = trm_lines_along(&result, 1).inner;
  offsets = trm_reshape(b, offsets, TRM_DIMS(batch * sets, taps, w.rank, windows));
  trm_tensor *coordinates[TRM_MAX_SPATIAL], *mask = trm_input(op, 4);
  for (int i = 0; i < w.rank; i++) {
    trm_tensor *at =
        trm_add(b, trm_pick(b, offsets, 2, i), regular_positions(b, &w, i, image.dtype));
    coordinates[i] = trm_reshape(b, at, TRM_DIMS(batch * sets, 1, taps * windows));
  }
  image.dims[0] *= sets;
  image.dims[1] /= sets;
  trm_tensor *columns =
      sample(b, &(sampler){LINEAR, ZEROS}, trm_reshape_as(b, x, &image), coordinates);
  if (mask) {
    result.dims[1] = sets * taps;
    trm_require_shape(mask, "'mask'", result.rank, result.dims);
    columns = trm_mul(b, columns, trm_reshape_as(b, mask, &coordinates[0]->type));
  }
  columns = trm_reshape(b, columns, TRM_DIMS(batch, channels * taps, windows));
  result.dims[1] = weights->type.dims[0];
  weights = trm_reshape(b, weights, TRM_DIMS(result.dims[1], weights->type.dims[1] * taps, 1));
  trm_tensor *y = trm_emit(b, "Conv", TRM_LIST(columns, weights, trm_input(op, 3)),
                           TRM_ATTRS(TRM_INT("group", w.params.groups)));
  out[0] = trm_reshape_as(b, y, &result);
}

const trm_op_def trm_sampling_ops[] = {
    {"GridSample", 2, 2, "align_corners mode padding_mode", TRM_OP_WIDENS, expand_grid_sample},
    {"AffineGrid", 2, 2, "align_corners", TRM_OP_WIDENS, expand_affine_grid},
    {"DeformConv", 3, 5, "dilations group kernel_shape offset_group pads strides", TRM_OP_WIDENS,
     expand_deform_conv},
    {0},
};
