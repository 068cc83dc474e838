/* Resize, one axis at a time, by tables of positions and weights. */
#include <math.h>

#include "ops/neural/common.h"
#include "runtime/routines/stretch.h"

/* Up to this many neighbours are added one by one; more are reduced. */
enum { FEW_TAPS = 4 };

static trm_stretch at_hints(trm_stretch s) {
  s.from = trm_hint(s.from);
  s.to = trm_hint(s.to);
  return s;
}

/* A constant, unless a size is symbolic. */
static trm_tensor *table_of(trm_builder *b, const trm_stretch *s, int contents, trm_dtype dtype) {
  static const trm_op_def def = {"ResizeTable", .flags = TRM_OP_STOPS_GRADIENT,
                                 .routine = &trm_resize_table_routine};
  trm_stretch hint = at_hints(*s);
  trm_resize_table_params params = {*s, contents};
  trm_type type = trm_type_of(
      dtype, TRM_DIMS(contents == TRM_RESIZE_IS_INSIDE ? 1 : trm_count_taps(&hint), s->to));
  if (trm_is_symbolic(s->from) || trm_is_symbolic(s->to))
    return trm_emit_primitive(b, &def, TRM_NO_TENSORS, &params, sizeof params, &type);
  void *data = trm_alloc(trm_scratch(), trm_type_bytes(&type), 1);
  trm_fill_resize_table(&params, &type, data);
  return trm_constant(b, &type, data);
}

/* Whether each element comes `repeats` times at any length, if it does at this one. The scale must
 * be that whole number, and positions must not depend on the ends, nor be rounded to float32. */
static bool always_repeats(const trm_stretch *s, int64_t repeats) {
  bool is_exact = s->rounding != TRM_RESIZE_PYTORCH || !(repeats & (repeats - 1));
  return trm_stretch_scale(s) == (double)repeats && is_exact &&
         s->transformation != TRM_RESIZE_ALIGN_CORNERS && s->transformation < TRM_RESIZE_CROP;
}

/* Evenly spaced elements, each repeated as often, are a view. NULL for any others. */
static trm_tensor *as_view(trm_builder *b, trm_tensor *x, const trm_stretch *s) {
  trm_stretch hint = at_hints(*s);
  int64_t first = (int64_t)trm_clamp_source(&hint, trm_nearest_source(&hint, 0)), repeats = 1,
          step = 0;
  while (repeats < hint.to &&
         !(step = (int64_t)trm_clamp_source(&hint, trm_nearest_source(&hint, repeats)) - first))
    repeats++;
  if (!step) step = 1;
  trm_size distinct;
  if (!trm_size_divides(repeats, s->to, &distinct) || x->type.rank == TRM_MAX_RANK) return NULL;
  if ((trm_is_symbolic(s->from) || trm_is_symbolic(s->to)) &&
      (distinct != s->from || !always_repeats(&hint, repeats)))
    return NULL;
  for (int64_t i = 0; i < hint.to; i++)
    if ((int64_t)trm_clamp_source(&hint, trm_nearest_source(&hint, i)) !=
        first + i / repeats * step)
      return NULL;
  int axis = (int)s->axis;
  trm_type result = x->type;
  result.dims[axis] = s->to;
  x = trm_unsqueeze(b, trm_slice(b, x, axis, first, distinct, step), 2U << axis);
  trm_type repeated = x->type;
  repeated.dims[axis + 1] = repeats;
  return trm_reshape_as(b, trm_broadcast(b, x, &repeated), &result);
}

static trm_tensor *resize_nearest(trm_builder *b, trm_tensor *x, const trm_stretch *s) {
  trm_tensor *view = as_view(b, x, s);
  return view ? view
              : trm_take(b, x, trm_pick(b, table_of(b, s, TRM_RESIZE_PLACES, TRM_INT32), 0, 0),
                         (int)s->axis);
}

static trm_tensor *weighted(trm_builder *b, trm_tensor *x, int axis, trm_tensor *places,
                            trm_tensor *weights) {
  return trm_mul(b, trm_take(b, x, trm_reshape(b, places, TRM_DIMS(-1)), axis),
                 trm_laid_along(b, weights, axis, x->type.rank));
}

static trm_tensor *resize_smoothly(trm_builder *b, trm_tensor *x, const trm_stretch *s) {
  trm_tensor *places = table_of(b, s, TRM_RESIZE_PLACES, TRM_INT32), *y = NULL;
  trm_tensor *weights = table_of(b, s, TRM_RESIZE_WEIGHTS, x->type.dtype);
  int64_t taps = places->type.dims[0];
  int axis = (int)s->axis;
  for (int64_t tap = 0; taps <= FEW_TAPS && tap < taps; tap++)
    y = trm_plus(b, y,
                 weighted(b, x, axis, trm_pick(b, places, 0, tap), trm_pick(b, weights, 0, tap)));
  if (y) return y;
  trm_type result = x->type;
  result.dims[axis] = s->to;
  trm_lines lines = trm_lines_along(&result, axis);
  y = trm_reshape(b, weighted(b, x, axis, places, weights),
                  TRM_DIMS(lines.outer, taps, s->to, lines.inner));
  return trm_reshape_as(b, trm_reduce(b, TRM_ADD, y, 1U << 1), &result);
}

static trm_tensor *extrapolate(trm_builder *b, const trm_op *op, trm_tensor *y,
                               const trm_stretch *s) {
  trm_tensor *mask =
      trm_laid_along(b, table_of(b, s, TRM_RESIZE_IS_INSIDE, TRM_BOOL), (int)s->axis, y->type.rank);
  return trm_only_where(b, mask, y, trm_attr_float(op, "extrapolation_value", 0));
}

static void fix_sizes(trm_stretch *s) {
  s->from = trm_size_fix(s->from);
  s->to = trm_size_fix(s->to);
}

static void keep_aspect_ratio(const trm_op *op, trm_stretch *all, int count) {
  int policy = trm_attr_choice(op, "keep_aspect_ratio_policy", "stretch not_larger not_smaller");
  if (!policy) return;
  for (int i = 0; i < count; i++) fix_sizes(&all[i]);
  double common = trm_stretch_scale(all);
  for (int i = 0; i < count; i++)
    common = (policy == 1 ? fmin : fmax)(common, trm_stretch_scale(&all[i]));
  for (int i = 0; i < count; i++) {
    all[i].scale = common;
    all[i].to = (int64_t)fmin(common * (double)all[i].from + 0.5, INT32_MAX);
  }
}

static trm_size scaled_length(trm_size from, double scale, trm_dtype dtype) {
  if (scale == trunc(scale) && trm_is_symbolic(from) && (double)trm_hint(from) * scale < 0x1p24) {
    trm_size exact = trm_size_mul(from, (int64_t)scale);
    if (scale == 1 || trm_size_lt(exact, 1 << 24)) return exact;
  }
  return dtype == TRM_FLOAT64 ? (int64_t)((double)trm_size_fix(from) * scale)
                              : trm_size_scaled(from, (float)scale);
}

/* Gives how many axes are resized. */
static int read_stretches(const trm_op *op, trm_stretch *all) {
  const trm_type *x = &op->inputs.at[0]->type;
  trm_stretch common = {
      .mode = trm_attr_choice(op, "mode", "nearest linear cubic"),
      .transformation = trm_attr_choice(op, "coordinate_transformation_mode",
                                        "half_pixel half_pixel_symmetric pytorch_half_pixel "
                                        "align_corners asymmetric tf_crop_and_resize "
                                        "pytorch_antialias_corners tf_half_pixel_for_nn"),
      .end = 1,
      .cubic_coefficient = trm_attr_float(op, "cubic_coeff_a", -0.75),
      .is_antialiased = trm_attr_int(op, "antialias", 0),
      .excludes_outside = trm_attr_int(op, "exclude_outside", 0)};
  if (common.mode == TRM_RESIZE_NEAREST)
    common.rounding = trm_attr_choice(
        op, "nearest_mode", "round_prefer_floor round_prefer_ceil floor ceil pytorch opset_10");
  trm_ints axes = trm_attr_ints(op, "axes");
  trm_axis_mask(axes, x->rank);
  int count = axes.count ? axes.count : x->rank;
  trm_floats roi =
      trm_known_floats(common.transformation == TRM_RESIZE_CROP ? trm_input(op, 1) : NULL, "roi");
  trm_floats scales = trm_known_floats(trm_input(op, 2), "scales");
  trm_ints sizes = trm_known_sizes(trm_input(op, 3), "sizes");
  TRM_REQUIRE(!scales.count != !sizes.count && scales.count + sizes.count == count,
              "needs either %d scales or %d sizes, but has %d and %d", count, count, scales.count,
              sizes.count);
  TRM_REQUIRE(common.transformation != TRM_RESIZE_CROP || roi.count == 2 * count,
              "'roi' needs %d values", 2 * count);
  for (int i = 0; i < count; i++) {
    trm_stretch *s = &all[i];
    *s = common;
    s->axis = axes.count ? trm_axis(axes.at[i], x->rank) : i;
    s->from = x->dims[s->axis];
    s->scale = sizes.count ? 0 : scales.at[i];
    double from = (double)trm_hint(s->from);
    double to = sizes.count ? (double)trm_hint(sizes.at[i]) : from * s->scale;
    TRM_REQUIRE(to >= 0 && to < INT32_MAX && from < INT32_MAX && (from > 0 || to == 0),
                "cannot resize axis %d of %s to %g", (int)s->axis, trm_show(x).text, to);
    s->to =
        sizes.count ? sizes.at[i] : scaled_length(s->from, s->scale, op->inputs.at[2]->type.dtype);
    s->to = trm_type_of(TRM_BOOL, 1, &s->to).dims[0];
    if (roi.count) s->start = roi.at[i], s->end = roi.at[count + i];
    if (s->is_antialiased) fix_sizes(s); /* They decide the number of taps. */
  }
  if (sizes.count) keep_aspect_ratio(op, all, count);
  return count;
}

static void expand_resize(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  trm_dtype dtype = x->type.dtype;
  trm_stretch all[TRM_MAX_RANK];
  int count = read_stretches(op, all), mode = trm_attr_choice(op, "mode", "nearest linear cubic");
  if (mode != TRM_RESIZE_NEAREST)
    x = trm_is_float(dtype) ? trm_widen(b, x) : trm_cast(b, x, TRM_FLOAT64);
  /* The last axis is the dearest to gather along, so it goes first, while the tensor is small. */
  for (int i = count - 1; i >= 0; i--) {
    trm_stretch *s = &all[i];
    s->is_single = mode != TRM_RESIZE_NEAREST && x->type.dtype == TRM_FLOAT32;
    if (s->to == s->from && (s->scale == 1 || s->scale == 0) && s->start == 0 && s->end == 1)
      continue;
    if (!s->to)
      x = trm_slice(b, x, (int)s->axis, 0, 0, 1);
    else
      x = mode == TRM_RESIZE_NEAREST ? resize_nearest(b, x, s) : resize_smoothly(b, x, s);
  }
  for (int i = 0; i < count; i++)
    if (all[i].transformation == TRM_RESIZE_CROP) x = extrapolate(b, op, x, &all[i]);
  out[0] = mode == TRM_RESIZE_NEAREST || trm_is_float(dtype) ? trm_cast(b, x, dtype)
                                                             : trm_round_into(b, x, NULL, dtype);
}

const trm_op_def trm_resize_ops[] = {
    {"Resize", 1, 4,
     "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside "
     "extrapolation_value keep_aspect_ratio_policy mode nearest_mode",
     TRM_OP_SYMBOLIC, expand_resize},
    {0},
};
