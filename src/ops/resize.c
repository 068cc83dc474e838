/* Resize, one axis at a time, with positions and weights worked out while compiling. */
#include <math.h>

#include "ops/neural/common.h"

enum { NEAREST, LINEAR, CUBIC };
enum {
  HALF_PIXEL,
  SYMMETRIC,
  PYTORCH_HALF_PIXEL,
  ALIGN_CORNERS,
  ASYMMETRIC,
  CROP,
  PYTORCH_CORNERS
};
enum { PREFER_FLOOR, PREFER_CEIL, FLOOR, CEIL, PYTORCH };
/* Up to this many neighbours are added one by one; more are reduced. */
enum { FEW_TAPS = 4 };

typedef struct {
  int axis, transformation;
  int64_t from, to; /* Sizes. */
  double scale, start, end;
  bool is_single; /* Divides in float32, as PyTorch does, so that a scale's own rounding cancels. */
} stretch;

/* Where in the input the output's element `i` lies. */
static double source_of(const stretch *s, int64_t i) {
  double at = (double)i, last = (double)s->from - 1, centred = (at + 0.5) / s->scale;
  centred = (s->is_single ? (float)centred : centred) - 0.5;
  switch (s->transformation) {
  case SYMMETRIC: return centred + ((double)s->from - (double)s->to / s->scale) / 2;
  case PYTORCH_HALF_PIXEL: return s->to > 1 ? centred : 0;
  case ALIGN_CORNERS: return s->to > 1 ? at * last / (double)(s->to - 1) : 0;
  case ASYMMETRIC: return at / s->scale;
  case CROP:
    if (s->to == 1) return (s->start + s->end) * last / 2;
    return at * (s->end - s->start) * last / (double)(s->to - 1) + s->start * last;
  default: return centred;
  }
}

static double nearest_to(const stretch *s, int rounding, int64_t i) {
  double at = source_of(s, i);
  switch (rounding) {
  case PREFER_FLOOR: return ceil(at - 0.5);
  case PREFER_CEIL: return floor(at + 0.5);
  case FLOOR: return floor(at);
  case CEIL: return ceil(at);
  default: return floorf((float)i * (float)(1 / s->scale));
  }
}

static double inside(const stretch *s, double at) { return fmin(fmax(at, 0), (double)s->from - 1); }

static trm_tensor *take_listed(trm_builder *b, trm_tensor *x, const stretch *s, const double *at,
                               int64_t count) {
  return trm_take(b, x, trm_table_of(b, &(trm_type){TRM_INT32, 1, {count}}, at), s->axis);
}

static trm_tensor *resize_nearest(trm_builder *b, const trm_op *op, trm_tensor *x,
                                  const stretch *s) {
  int rounding = trm_attr_choice(op, "nearest_mode",
                                 "round_prefer_floor round_prefer_ceil floor ceil pytorch");
  double *at = TRM_NEW(trm_scratch(), double, s->to);
  for (int64_t i = 0; i < s->to; i++) at[i] = inside(s, nearest_to(s, rounding, i));
  /* Evenly spaced elements, each repeated as often, are a view. */
  int64_t repeats = 1;
  while (repeats < s->to && at[repeats] == at[0]) repeats++;
  int64_t first = (int64_t)at[0], step = repeats < s->to ? (int64_t)at[repeats] - first : 1;
  bool is_regular = s->to % repeats == 0 && x->type.rank < TRM_MAX_RANK;
  for (int64_t i = 0; i < s->to; i++) is_regular &= (int64_t)at[i] == first + i / repeats * step;
  if (!is_regular) return take_listed(b, x, s, at, s->to);
  trm_type result = x->type;
  result.dims[s->axis] = s->to;
  x = trm_unsqueeze(b, trm_slice(b, x, s->axis, first, s->to / repeats, step), 2U << s->axis);
  trm_type repeated = x->type;
  repeated.dims[s->axis + 1] = repeats;
  return trm_reshape_as(b, trm_broadcast(b, x, &repeated), &result);
}

static double kernel(int mode, double a, double distance) {
  double d = fabs(distance);
  if (mode == LINEAR) return fmax(1 - d, 0);
  if (d <= 1) return ((a + 2) * d - (a + 3)) * d * d + 1;
  return d < 2 ? a * (((d - 5) * d + 8) * d - 4) : 0;
}

static trm_tensor *resize_smoothly(trm_builder *b, const trm_op *op, trm_tensor *x,
                                   const stretch *s, int mode) {
  double a = trm_attr_float(op, "cubic_coeff_a", -0.75);
  double sharpness = trm_attr_int(op, "antialias", 0) ? fmin(s->scale, 1) : 1;
  bool excludes = trm_attr_int(op, "exclude_outside", 0);
  int64_t reach = (int64_t)ceil((mode == LINEAR ? 1 : 2) / sharpness), taps = 2 * reach;
  double *at = TRM_NEW(trm_scratch(), double, taps * s->to);
  double *weights = TRM_NEW(trm_scratch(), double, taps * s->to);
  for (int64_t i = 0; i < s->to; i++) {
    double source = source_of(s, i), sum = 0;
    for (int64_t k = 0, j = i; k < taps; k++, j += s->to) {
      double place = floor(source) + (double)(k + 1 - reach);
      at[j] = inside(s, place);
      sum += weights[j] =
          excludes && at[j] != place ? 0 : kernel(mode, a, (place - source) * sharpness);
    }
    for (int64_t k = 0; k < taps && sum != 0; k++) weights[k * s->to + i] /= sum;
  }
  trm_tensor *y = NULL;
  int64_t count = taps <= FEW_TAPS ? s->to : taps * s->to;
  for (int64_t j = 0; j < taps * s->to; j += count) {
    trm_tensor *w = trm_table_of(b, &(trm_type){x->type.dtype, 1, {count}}, weights + j);
    y = trm_plus(b, y,
                 trm_mul(b, take_listed(b, x, s, at + j, count),
                         trm_laid_along(b, w, s->axis, x->type.rank)));
  }
  if (taps <= FEW_TAPS) return y;
  trm_type result = x->type;
  result.dims[s->axis] = s->to;
  trm_lines lines = trm_lines_along(&result, s->axis);
  y = trm_reshape(b, y, TRM_DIMS(lines.outer, taps, s->to, lines.inner));
  return trm_reshape_as(b, trm_reduce(b, TRM_ADD, y, 1U << 1), &result);
}

static trm_tensor *extrapolate(trm_builder *b, const trm_op *op, trm_tensor *y, const stretch *s) {
  double *is_inside = TRM_NEW(trm_scratch(), double, s->to);
  for (int64_t i = 0; i < s->to; i++) is_inside[i] = source_of(s, i) == inside(s, source_of(s, i));
  trm_tensor *mask = trm_table_of(b, &(trm_type){TRM_BOOL, 1, {s->to}}, is_inside);
  return trm_only_where(b, trm_laid_along(b, mask, s->axis, y->type.rank), y,
                        trm_attr_float(op, "extrapolation_value", 0));
}

static void fit_sizes(const trm_op *op, stretch *all, int count) {
  int policy = trm_attr_choice(op, "keep_aspect_ratio_policy", "stretch not_larger not_smaller");
  double common = all[0].scale;
  for (int i = 0; i < count; i++) common = (policy == 1 ? fmin : fmax)(common, all[i].scale);
  for (int i = 0; policy && i < count; i++) {
    all[i].scale = common;
    all[i].to = (int64_t)fmin(common * (double)all[i].from + 0.5, INT32_MAX);
  }
}

/* Gives how many axes are resized. */
static int read_stretches(const trm_op *op, stretch *all) {
  const trm_type *x = &op->inputs.at[0]->type;
  int transformation = trm_attr_choice(op, "coordinate_transformation_mode",
                                       "half_pixel half_pixel_symmetric pytorch_half_pixel "
                                       "align_corners asymmetric tf_crop_and_resize "
                                       "pytorch_antialias_corners");
  trm_ints axes = trm_attr_ints(op, "axes");
  trm_axis_mask(axes, x->rank);
  int count = axes.count ? axes.count : x->rank;
  trm_floats roi = trm_known_floats(transformation == CROP ? trm_input(op, 1) : NULL, "roi");
  trm_floats scales = trm_known_floats(trm_input(op, 2), "scales");
  trm_floats sizes = trm_known_floats(trm_input(op, 3), "sizes");
  TRM_REQUIRE(!scales.count != !sizes.count && scales.count + sizes.count == count,
              "needs either %d scales or %d sizes, but has %d and %d", count, count, scales.count,
              sizes.count);
  TRM_REQUIRE(transformation != CROP || roi.count == 2 * count, "'roi' needs %d values", 2 * count);
  for (int i = 0; i < count; i++) {
    int axis = axes.count ? trm_axis(axes.at[i], x->rank) : i;
    double from = (double)x->dims[axis], to = sizes.count ? sizes.at[i] : from * scales.at[i];
    if (scales.count && op->inputs.at[2]->type.dtype != TRM_FLOAT64 && from < 0x1p24)
      to = (float)to;
    TRM_REQUIRE(to >= 0 && to < INT32_MAX && from < INT32_MAX && (from > 0 || to == 0),
                "cannot resize axis %d of %s to %g", axis, trm_show(x).text, to);
    all[i] = (stretch){axis,
                       transformation,
                       x->dims[axis],
                       (int64_t)to,
                       sizes.count ? to / fmax(from, 1) : scales.at[i],
                       roi.count ? roi.at[i] : 0,
                       roi.count ? roi.at[count + i] : 1};
    /* With antialiasing, PyTorch takes only the scale from aligned corners, and half pixels still.
     */
    if (transformation == PYTORCH_CORNERS && to != from)
      all[i].scale = to > 1 ? (to - 1) / (from - 1) : INFINITY;
  }
  if (sizes.count) fit_sizes(op, all, count);
  return count;
}

static void expand_resize(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  trm_dtype dtype = x->type.dtype;
  stretch all[TRM_MAX_RANK];
  int count = read_stretches(op, all), mode = trm_attr_choice(op, "mode", "nearest linear cubic");
  if (mode != NEAREST) x = trm_is_float(dtype) ? trm_widen(b, x) : trm_cast(b, x, TRM_FLOAT64);
  /* The last axis is the dearest to gather along, so it goes first, while the tensor is small. */
  for (int i = count - 1; i >= 0; i--) {
    stretch *s = &all[i];
    s->is_single = mode != NEAREST && x->type.dtype == TRM_FLOAT32;
    if (s->to == s->from && s->scale == 1 && s->start == 0 && s->end == 1) continue;
    if (!s->to)
      x = trm_slice(b, x, s->axis, 0, 0, 1);
    else
      x = mode == NEAREST ? resize_nearest(b, op, x, s) : resize_smoothly(b, op, x, s, mode);
  }
  for (int i = 0; i < count; i++)
    if (all[i].transformation == CROP) x = extrapolate(b, op, x, &all[i]);
  out[0] =
      mode == NEAREST || trm_is_float(dtype) ? trm_cast(b, x, dtype) : trm_round_into(b, x, dtype);
}

const trm_op_def trm_resize_ops[] = {
    {"Resize", 1, 4,
     "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside "
     "extrapolation_value keep_aspect_ratio_policy mode nearest_mode",
     0, expand_resize},
    {0},
};
