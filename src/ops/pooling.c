/* Pooling over sliding windows, over adaptive ones, and over whole planes. */
#include <inttypes.h>
#include <math.h>

#include "ops/neural/window.h"

static trm_tensor *lowest_like(trm_builder *b, const trm_tensor *x) {
  return trm_scalar_constant(b, x->type.dtype, trm_lowest(x->type.dtype));
}

/* Reduces, and drops, the axes from `rank` on. */
static trm_tensor *collapse(trm_builder *b, trm_fn fn, trm_tensor *x, int rank) {
  unsigned axes = trm_axes_from(rank, x->type.rank);
  return trm_squeeze(b, trm_reduce(b, fn, x, axes), axes);
}

static trm_tensor *window_sums(trm_builder *b, trm_tensor *x, const trm_window *w) {
  return collapse(b, TRM_ADD, trm_unfold(b, x, w, NULL), x->type.rank);
}

/* The shape of one channel of one image. */
static trm_type plane_of(const trm_tensor *x, trm_dtype dtype) {
  trm_type plane = x->type;
  plane.dtype = dtype;
  plane.dims[0] = plane.dims[1] = 1;
  TRM_REQUIRE(trm_size_lt(trm_type_elements(&plane), INT32_MAX), "%s is too large",
              trm_show(&x->type).text);
  return plane;
}

static trm_tensor *plane_positions(trm_builder *b, const trm_tensor *x) {
  trm_type plane = plane_of(x, TRM_INT32);
  return trm_reshape_as(b, trm_iota(b, TRM_INT32, trm_type_elements(&plane)), &plane);
}

/* The least of `positions` at which each window holds its maximum `y`. */
static trm_tensor *first_maximum(trm_builder *b, trm_tensor *windows, trm_tensor *positions,
                                 trm_tensor *y) {
  int rank = y->type.rank;
  y = trm_unsqueeze(b, y, trm_axes_from(rank, windows->type.rank));
  trm_tensor *wins = trm_binary(b, TRM_EQ, windows, y);
  if (trm_is_float(y->type.dtype))
    wins = trm_binary(b, TRM_OR, wins, trm_binary(b, TRM_NE, windows, windows));
  return collapse(b, TRM_MINIMUM, trm_only_where(b, wins, positions, INT32_MAX), rank);
}

static trm_tensor *winners(trm_builder *b, trm_tensor *x, trm_tensor *y, const trm_window *w) {
  trm_tensor *nowhere = trm_number(b, TRM_INT32, INT32_MAX);
  return first_maximum(b, trm_unfold(b, x, w, lowest_like(b, x)),
                       trm_unfold(b, plane_positions(b, x), w, nowhere), y);
}

/* The indices output, from positions within the planes of `x`. */
static trm_tensor *as_indices(trm_builder *b, const trm_op *op, trm_tensor *x,
                              trm_tensor *positions) {
  trm_tensor *indices = trm_cast(b, positions, TRM_INT64);
  if (trm_attr_int(op, "storage_order", 0)) {
    trm_tensor *rest = indices;
    indices = trm_like(b, rest, 0);
    for (int i = x->type.rank - 1; i >= 2; i--) {
      trm_size size = x->type.dims[i];
      indices = trm_add(b, trm_with_size(b, TRM_MUL, indices, size),
                        trm_with_size(b, TRM_REM, rest, size));
      rest = trm_with_size(b, TRM_DIV, rest, size);
    }
  }
  if (trm_attr_int(op, "indices_per_plane", 0)) return indices;
  trm_type planes = x->type;
  for (int i = 2; i < planes.rank; i++) planes.dims[i] = 1;
  trm_tensor *starts = trm_with_size(b, TRM_MUL, trm_iota(b, TRM_INT64, trm_type_elements(&planes)),
                                     trm_lines_along(&x->type, 1).inner);
  return trm_add(b, indices, trm_reshape_as(b, starts, &planes));
}

static void expand_max_pool(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  trm_window w = trm_window_over(op, &x->type, NULL);
  out[0] = collapse(b, TRM_MAXIMUM, trm_unfold(b, x, &w, lowest_like(b, x)), x->type.rank);
  if (op->outputs.count > 1) out[1] = as_indices(b, op, x, winners(b, x, out[0], &w));
}

/* For each pixel of `x`, the entries of `y` whose windows may cover it, along new last axes. */
static trm_tensor *covering(trm_builder *b, trm_tensor *y, const trm_type *x, const trm_window *w,
                            trm_tensor *fill) {
  trm_window back = {w->rank};
  for (int i = 0; i < w->rank; i++) {
    int64_t stride = w->params.strides[i];
    back.size[i] = (trm_window_span(w, i) - 1) / stride + 1;
    back.count[i] = trm_size_ceil_div(
        trm_size_max(1, trm_size_add(x->dims[i + 2], w->params.before[i])), stride);
    back.params.strides[i] = back.params.dilations[i] = 1;
    back.params.before[i] = back.size[i] - 1;
  }
  unsigned phases = 0;
  for (int i = 0; i < w->rank; i++) phases |= 1U << (2 * i + 3);
  return trm_unsqueeze(b, trm_unfold(b, y, &back, fill), phases);
}

/* Gradients scatter nothing: each pixel sums over the windows that cover it. Every spatial axis is
 * split into blocks of one stride, whose pixels share their windows. */
typedef struct {
  trm_type shape;  /* [n, c, a block and a pixel in it for each axis..., covering windows...] */
  trm_type padded; /* The input, in whole blocks. */
  int64_t before[TRM_MAX_RANK], after[TRM_MAX_RANK];
} blocking;

static blocking blocking_of(const trm_type *x, const trm_window *w, const trm_tensor *covered) {
  blocking k = {covered->type, *x};
  for (int i = 0; i < w->rank; i++) {
    k.shape.dims[2 * i + 3] = w->params.strides[i];
    k.padded.dims[i + 2] = trm_size_mul(k.shape.dims[2 * i + 2], w->params.strides[i]);
    k.before[i + 2] = w->params.before[i];
    k.after[i + 2] =
        trm_size_sub(k.padded.dims[i + 2], trm_size_add(k.before[i + 2], x->dims[i + 2]));
  }
  return k;
}

static trm_tensor *pixel_sums(trm_builder *b, trm_tensor *terms, blocking k) {
  trm_tensor *sums = collapse(b, TRM_ADD, trm_broadcast(b, terms, &k.shape), 2 * k.padded.rank - 2);
  for (int i = 2; i < k.padded.rank; i++) {
    k.before[i] = trm_size_neg(k.before[i]);
    k.after[i] = trm_size_neg(k.after[i]);
  }
  return trm_pad(b, trm_reshape_as(b, sums, &k.padded), k.before, k.after, NULL);
}

static void differentiate_max_pool(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  if (!g->dy[0]) return;
  trm_tensor *x = trm_widen(b, g->x[0]);
  trm_window w = trm_window_over(op, &x->type, NULL);
  trm_tensor *none = trm_number(b, TRM_INT32, -1);
  trm_tensor *won =
      covering(b, winners(b, x, trm_widen(b, trm_exact_result(b, op, g)), &w), &x->type, &w, none);
  trm_tensor *dy = covering(b, trm_widen(b, g->dy[0]), &x->type, &w, NULL);
  blocking k = blocking_of(&x->type, &w, dy);
  trm_type blocks = k.shape;
  for (int i = 0; i < blocks.rank; i++)
    if (i < 2 || i >= 2 * w.rank + 2) blocks.dims[i] = 1;
  trm_tensor *pixels = trm_pad(b, plane_positions(b, x), k.before, k.after, none);
  trm_tensor *is_mine = trm_binary(b, TRM_EQ, won, trm_reshape_as(b, pixels, &blocks));
  trm_set_gradient(b, g, 0, pixel_sums(b, trm_only_where(b, is_mine, dy, 0), k));
}

/* Divides a value for each window of `x` by the number of pixels that count in it. */
static trm_tensor *averaged(trm_builder *b, const trm_op *op, const trm_tensor *x, trm_window w,
                            trm_tensor *sums) {
  trm_type plane = plane_of(x, sums->type.dtype);
  bool is_uniform = true, counts_padding = trm_attr_int(op, "count_include_pad", 0);
  double taps = 1;
  for (int i = 0; i < w.rank; i++) {
    if (counts_padding) {
      plane.dims[i + 2] =
          trm_size_add(plane.dims[i + 2], trm_size_add(w.params.before[i], w.params.after[i]));
      w.params.before[i] = 0;
    }
    trm_size before = w.params.before[i];
    trm_size overhang =
        trm_size_sub(trm_windows_reach(&w, i), trm_size_add(before, plane.dims[i + 2]));
    /* A symbolic one depends on a remainder, so asking for its sign would take a variant for each.
     */
    bool stays_inside = trm_is_symbolic(overhang) ? !trm_attr_int(op, "ceil_mode", 0) &&
                                                        (counts_padding || !w.params.after[i])
                                                  : overhang <= 0;
    is_uniform = is_uniform && !before && stays_inside;
    taps *= (double)w.size[i];
  }
  if (is_uniform || trm_attr_find(op, "divisor"))
    return trm_scaled(b, sums, 1 / trm_attr_float(op, "divisor", taps));
  trm_tensor *counts = window_sums(b, trm_full(b, &plane, 1), &w);
  return trm_mul(b, sums, trm_inverse(b, trm_with(b, TRM_MAXIMUM, counts, 1)));
}

static void expand_average_pool(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  trm_require_float(x, "the input");
  trm_window w = trm_window_over(op, &x->type, NULL);
  out[0] = averaged(b, op, x, w, window_sums(b, x, &w));
}

/* Whether each pixel of a block is a tap of each covering window, along axis `i`. NULL for all. */
static trm_tensor *is_tap(trm_builder *b, const trm_window *w, int i, const trm_type *shape) {
  int64_t stride = w->params.strides[i], windows = shape->dims[2 * w->rank + 2 + i];
  if (windows * stride == w->size[i] && trm_window_span(w, i) == w->size[i]) return NULL;
  trm_tensor *later = trm_counting_along(b, TRM_INT64, windows, 2 * w->rank + 2 + i, shape->rank);
  trm_tensor *offsets =
      trm_sub(b, trm_counting_along(b, TRM_INT64, stride, 2 * i + 3, shape->rank),
              trm_scaled(b, trm_with(b, TRM_SUB, later, (double)windows - 1), (double)stride));
  trm_tensor *gaps = trm_with(b, TRM_REM, offsets, (double)w->params.dilations[i]);
  return trm_binary(b, TRM_AND, trm_with(b, TRM_EQ, gaps, 0),
                    trm_with(b, TRM_LT, offsets, (double)trm_window_span(w, i)));
}

static void differentiate_average_pool(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  const trm_tensor *x = g->x[0];
  trm_window w = trm_window_over(op, &x->type, NULL);
  trm_tensor *terms =
      covering(b, averaged(b, op, x, w, trm_widen(b, g->dy[0])), &x->type, &w, NULL);
  blocking k = blocking_of(&x->type, &w, terms);
  trm_tensor *is_inside = NULL;
  for (int i = 0; i < w.rank; i++) {
    trm_tensor *along = is_tap(b, &w, i, &k.shape);
    if (along) is_inside = is_inside ? trm_binary(b, TRM_AND, is_inside, along) : along;
  }
  trm_set_gradient(b, g, 0, pixel_sums(b, trm_only_where(b, is_inside, terms, 0), k));
}

static trm_tensor *powers(trm_builder *b, trm_tensor *x, double p) {
  TRM_REQUIRE(p > 0, "attribute 'p' must be positive");
  if (p == 2) return trm_mul(b, x, x);
  x = trm_unary(b, TRM_ABS, x);
  return p == 1 ? x : trm_with(b, TRM_POW, x, p);
}

static void expand_lp_pool(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  trm_window w = trm_window_over(op, &x->type, NULL);
  double p = trm_attr_float(op, "p", 2);
  out[0] = trm_root(b, window_sums(b, powers(b, x, p), &w), p);
}

static unsigned spatial_axes(const trm_tensor *x) {
  trm_require_rank(x, "the input", 2, TRM_MAX_RANK);
  return trm_axes_from(2, x->type.rank);
}

static void expand_global_average(trm_builder *b, const trm_op *op, trm_tensor **out) {
  out[0] = trm_mean(b, op->inputs.at[0], spatial_axes(op->inputs.at[0]));
}

static void expand_global_max(trm_builder *b, const trm_op *op, trm_tensor **out) {
  out[0] = trm_reduce(b, TRM_MAXIMUM, op->inputs.at[0], spatial_axes(op->inputs.at[0]));
}

/* Gives `dy` to the first maximum among the last axes of `windows`. */
static trm_tensor *route_to_first(trm_builder *b, trm_tensor *windows, trm_tensor *positions,
                                  trm_tensor *y, trm_tensor *dy) {
  unsigned axes = trm_axes_from(y->type.rank, windows->type.rank);
  trm_tensor *won = trm_unsqueeze(b, first_maximum(b, windows, positions, y), axes);
  return trm_only_where(b, trm_binary(b, TRM_EQ, won, positions), trm_unsqueeze(b, dy, axes), 0);
}

static void differentiate_global_max(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  trm_tensor *x = g->x[0];
  trm_tensor *y = trm_squeeze(b, trm_exact_result(b, op, g), spatial_axes(x));
  trm_tensor *dy = trm_reshape_as(b, g->dy[0], &y->type);
  trm_set_gradient(b, g, 0, route_to_first(b, x, plane_positions(b, x), y, dy));
}

static void expand_global_lp(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  double p = trm_attr_float(op, "p", 2);
  out[0] = trm_root(b, trm_reduce(b, TRM_ADD, powers(b, x, p), spatial_axes(x)), p);
}

/* As trm_windows, for `count` windows that share out `axis` as PyTorch does. */
static trm_tensor *adaptive_windows(trm_builder *b, trm_tensor *x, int axis, int64_t count,
                                    trm_tensor *fill) {
  trm_size length = x->type.dims[axis];
  TRM_REQUIRE(count > 0 && length && trm_hint(length) < INT32_MAX,
              "cannot pool axis %d of %s to size %" PRId64, axis, trm_show(&x->type).text, count);
  trm_size even;
  if (trm_size_divides(count, length, &even)) {
    trm_view view = trm_view_dense(&x->type);
    trm_type shape = trm_unsqueeze(b, x, 1U << x->type.rank)->type;
    trm_view_add(&view, shape.dims[x->type.rank] = even, view.run[axis].stride);
    view.run[axis] =
        (struct trm_run){shape.dims[axis] = count, trm_size_mul(view.run[axis].stride, even)};
    return trm_strided(b, x, &view, &shape);
  }
  trm_size widest = trm_size_min(trm_size_add(trm_size_div(length, count), 2), length);
  trm_tensor *edges =
      trm_with_size(b, TRM_MUL, trm_counting_along(b, TRM_INT64, count, 0, 2), length);
  trm_tensor *at =
      trm_add(b, trm_with(b, TRM_DIV, edges, (double)count), trm_iota(b, TRM_INT64, widest));
  trm_tensor *is_inside = trm_binary(b, TRM_LT, trm_scaled(b, at, (double)count),
                                     trm_with_size(b, TRM_ADD, edges, length));
  is_inside = trm_unsqueeze(b, is_inside, trm_axes_from(2, x->type.rank - axis + 1));
  return trm_move_axis(b, trm_select(b, is_inside, trm_take(b, x, at, axis), fill), axis + 1, -1);
}

/* Gives the number of spatial axes. */
static int adaptive_counts(const trm_op *op, const trm_tensor *x,
                           int64_t out_counts[TRM_MAX_SPATIAL]) {
  trm_require_rank(x, "the input", 3, 2 + TRM_MAX_SPATIAL);
  trm_attr_require(op, "output_shape");
  trm_spatial_attr(op, "output_shape", x->type.rank - 2, 0, out_counts);
  return x->type.rank - 2;
}

static trm_tensor *adaptive_unfold(trm_builder *b, const trm_op *op, trm_tensor *x,
                                   trm_tensor *fill) {
  int64_t counts[TRM_MAX_SPATIAL];
  for (int i = 0, rank = adaptive_counts(op, x, counts); i < rank; i++)
    x = adaptive_windows(b, x, i + 2, counts[i], fill);
  return x;
}

/* Uneven windows are gathered, so each such axis is reduced before the next one is gathered. */
static trm_tensor *adaptive_reduce(trm_builder *b, const trm_op *op, trm_fn fn, trm_tensor *x,
                                   trm_tensor *fill) {
  int64_t counts[TRM_MAX_SPATIAL];
  for (int i = 0, rank = adaptive_counts(op, x, counts); i < rank; i++) {
    trm_size length = x->type.dims[i + 2], width;
    x = adaptive_windows(b, x, i + 2, counts[i], fill);
    if (i + 1 == rank || !trm_size_divides(counts[i], length, &width))
      x = collapse(b, fn, x, rank + 2);
  }
  return x;
}

static void expand_adaptive_average(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0], *zero = trm_like(b, x, 0);
  trm_require_float(x, "the input");
  trm_tensor *sums = adaptive_reduce(b, op, TRM_ADD, x, zero);
  trm_type plane = plane_of(x, x->type.dtype);
  trm_tensor *sizes = adaptive_reduce(b, op, TRM_ADD, trm_full(b, &plane, 1), zero);
  out[0] = trm_mul(b, sums, trm_inverse(b, sizes));
}

static trm_tensor *adaptive_winners(trm_builder *b, const trm_op *op, trm_tensor *x,
                                    trm_tensor *y) {
  trm_tensor *nowhere = trm_number(b, TRM_INT32, INT32_MAX);
  return first_maximum(b, adaptive_unfold(b, op, x, lowest_like(b, x)),
                       adaptive_unfold(b, op, plane_positions(b, x), nowhere), y);
}

static void expand_adaptive_max(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  out[0] = adaptive_reduce(b, op, TRM_MAXIMUM, x, lowest_like(b, x));
  if (op->outputs.count > 1) out[1] = as_indices(b, op, x, adaptive_winners(b, op, x, out[0]));
}

/* Zeros of `shape`, with `values` put at `indices`, which start again in each of `rows` rows. */
static trm_tensor *unpool(trm_builder *b, trm_tensor *values, trm_tensor *indices,
                          const trm_type *shape, int64_t rows, trm_fn fn) {
  trm_tensor *zeros = trm_full(b, shape, 0);
  if (!trm_elements(values)) return zeros;
  return trm_reshape_as(b,
                        trm_scatter(b, trm_reshape(b, zeros, TRM_DIMS(rows, -1)),
                                    trm_reshape(b, indices, TRM_DIMS(rows, -1)),
                                    trm_reshape(b, values, TRM_DIMS(rows, -1)), 1, fn),
                        shape);
}

static void differentiate_adaptive_max(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  const trm_type *x = &g->x[0]->type;
  if (!g->dy[0]) return;
  g->dx[0] = unpool(b, g->dy[0], adaptive_winners(b, op, g->x[0], trm_exact_result(b, op, g)), x,
                    trm_size_mul(x->dims[0], x->dims[1]), TRM_ADD);
}

static void expand_max_unpool(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0], *indices = op->inputs.at[1];
  trm_require_shape(indices, "the index tensor", x->type.rank, x->type.dims);
  trm_window w = trm_window_read(op, &x->type, NULL);
  trm_type natural = x->type;
  for (int i = 0; i < w.rank; i++) {
    TRM_REQUIRE(natural.dims[i + 2] < INT32_MAX, "%s is too large", trm_show(&x->type).text);
    natural.dims[i + 2] = (natural.dims[i + 2] - 1) * w.params.strides[i] + w.size[i] -
                          w.params.before[i] - w.params.after[i];
  }
  trm_ints given = trm_known_ints(trm_input(op, 2), "output_shape");
  trm_type shape = given.count ? trm_type_of(natural.dtype, given.count, given.at) : natural;
  TRM_REQUIRE(shape.rank == natural.rank && shape.dims[0] == natural.dims[0] &&
                  shape.dims[1] == natural.dims[1],
              "cannot unpool %s to %s", trm_show(&x->type).text, trm_show(&shape).text);
  int64_t planes = trm_attr_int(op, "indices_per_plane", 0) ? shape.dims[0] * shape.dims[1] : 1;
  out[0] = unpool(b, x, indices, &shape, planes, TRM_SET);
  trm_check_range(b, indices, trm_int_range(0, trm_type_elements(&shape) / TRM_MAX(planes, 1) - 1),
                  "index", "for %s%s", planes > 1 ? "a plane of " : "", trm_show(&shape).text);
}

#define WINDOW "auto_pad ceil_mode dilations kernel_shape pads strides"

const trm_op_def trm_pooling_ops[] = {
    {"MaxPool", 1, 1, WINDOW " storage_order indices_per_plane",
     TRM_OP_WIDENS | TRM_OP_UNCHECKED | TRM_OP_SYMBOLIC, expand_max_pool, differentiate_max_pool},
    {"AveragePool", 1, 1, WINDOW " count_include_pad divisor", TRM_OP_WIDENS | TRM_OP_SYMBOLIC,
     expand_average_pool, differentiate_average_pool},
    {"LpPool", 1, 1, WINDOW " p", TRM_OP_WIDENS | TRM_OP_SYMBOLIC, expand_lp_pool},
    {"GlobalAveragePool", 1, 1, NULL, TRM_OP_WIDENS | TRM_OP_SYMBOLIC, expand_global_average},
    {"GlobalMaxPool", 1, 1, NULL, TRM_OP_UNCHECKED | TRM_OP_SYMBOLIC, expand_global_max,
     differentiate_global_max},
    {"GlobalLpPool", 1, 1, "p", TRM_OP_WIDENS | TRM_OP_SYMBOLIC, expand_global_lp},
    {"AdaptiveAveragePool", 1, 1, "output_shape", TRM_OP_WIDENS | TRM_OP_SYMBOLIC,
     expand_adaptive_average},
    {"AdaptiveMaxPool", 1, 1, "output_shape indices_per_plane", TRM_OP_UNCHECKED | TRM_OP_SYMBOLIC,
     expand_adaptive_max, differentiate_adaptive_max},
    {"MaxUnpool", 2, 3, "kernel_shape pads strides indices_per_plane", TRM_OP_UNCHECKED,
     expand_max_unpool},
    {0},
};
