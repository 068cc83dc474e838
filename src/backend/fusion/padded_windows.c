/* Convolutions whose windows are mostly padding, which a product of windows would multiply. */
#include "backend/fusion/convolution.h"

/* Along an axis that has one pixel, each result has one tap, and the others meet padding. So the
 * results there are further channels of a convolution with one tap. */
trm_tensor *trm_convolve_lone_pixel(const trm_conv_lowering *c, trm_tensor *image, trm_tensor *w,
                                    const trm_conv_params *p) {
  trm_builder *b = c->b;
  for (int i = 0, axis = 1; i < c->rank; i++, axis++) {
    int64_t taps = w->type.dims[axis], before = p->before[i], stride = p->strides[i];
    if (image->type.dims[axis] != 1 || taps == 1 || p->dilations[i] != 1 || trm_is_symbolic(taps) ||
        trm_is_symbolic(before) || trm_is_symbolic(p->after[i]))
      continue;
    int64_t results = trm_convolved_length(1, taps, p, i);
    if (before >= taps || before < (results - 1) * stride) continue;
    trm_type merged = w->type;
    merged.dims[axis] = 1;
    merged.dims[c->rank + 2] = trm_size_mul(merged.dims[c->rank + 2], results);
    w = trm_move_axis(b, trm_slice(b, w, axis, before, results, -stride), axis, -2);
    trm_conv_params inner = *p;
    inner.before[i] = inner.after[i] = 0;
    trm_tensor *y = trm_convolve(c, image, trm_reshape_as(b, w, &merged), &inner);
    y = trm_swap_axes(b, trm_split_axis(b, y, c->rank + 2, results), axis, -2);
    return trm_squeeze(b, y, 1U << (c->rank + 2));
  }
  return NULL;
}

/* The results along an axis for which a tap meets the image and not its padding. */
typedef struct {
  int64_t first, count, first_pixel;
} reach;

static reach reach_of(int64_t tap, int64_t length, int64_t results, const trm_conv_params *p,
                      int i) {
  int64_t shift = tap * p->dilations[i] - p->before[i], stride = p->strides[i];
  int64_t first = trm_ceil_div(TRM_MAX(-shift, 0), stride);
  int64_t end = TRM_MIN(trm_ceil_div(TRM_MAX(length - shift, 0), stride), results);
  return (reach){first, TRM_MAX(end - first, 0), first * stride + shift};
}

/* Whether windows are so much padding, as with a wide dilation, that a product for each tap pays.
 */
static bool is_mostly_padding(const trm_conv_lowering *c, const trm_type *image, const trm_type *w,
                              const trm_type *result, const trm_conv_params *p) {
  enum { MOST_TAPS = 27, FEWEST_CHANNELS = 64, MANY_PIXELS = 256, USEFUL_PERCENT = 70 };
  if (trm_is_symbolic_type(w) || trm_holds_symbols(p, sizeof *p) ||
      trm_size_product(w->dims + 1, c->rank) > MOST_TAPS || w->dims[c->rank + 1] < FEWEST_CHANNELS)
    return false;
  /* Weights that change are read whole for each tap. */
  if (!c->has_static_weights && trm_hint(trm_size_product(result->dims, c->rank + 1)) < MANY_PIXELS)
    return false;
  double percent = 100;
  for (int i = 0; i < c->rank; i++) {
    int64_t length = image->dims[i + 1], results = result->dims[i + 1], met = 0;
    if (trm_is_symbolic(length)) return false;
    for (int64_t tap = 0; tap < w->dims[i + 1]; tap++)
      met += reach_of(tap, length, results, p, i).count;
    percent *= (double)met / (double)(results * w->dims[i + 1]);
  }
  return percent < USEFUL_PERCENT;
}

trm_tensor *trm_convolve_by_taps(const trm_conv_lowering *c, trm_tensor *image, trm_tensor *w,
                                 const trm_conv_params *p) {
  trm_builder *b = c->b;
  trm_type result =
      trm_convolved_type(&image->type, w->type.dims + 1, w->type.dims[c->rank + 2], p);
  if (!is_mostly_padding(c, &image->type, &w->type, &result, p)) return NULL;
  trm_tensor *y = trm_full(b, &result, 0);
  trm_conv_params plain = {.groups = p->groups};
  for (int i = 0; i < c->rank; i++) plain.strides[i] = plain.dilations[i] = 1;
  for (int64_t tap = 0; tap < trm_size_product(w->type.dims + 1, c->rank); tap++) {
    trm_tensor *pixels = image, *weights = w;
    trm_view reached = trm_view_dense(&result);
    int axis = c->rank;
    for (int64_t rest = tap; axis; rest /= w->type.dims[axis--]) {
      int64_t index = rest % w->type.dims[axis];
      reach r = reach_of(index, image->type.dims[axis], result.dims[axis], p, axis - 1);
      if (!r.count) break;
      pixels = trm_slice(b, pixels, axis, r.first_pixel, r.count, p->strides[axis - 1]);
      weights = trm_slice(b, weights, axis, index, 1, 1);
      reached.offset = trm_size_mad(r.first, reached.run[axis].stride, reached.offset);
      reached.run[axis].size = r.count;
    }
    if (!axis) y = trm_place(b, y, trm_convolve(c, pixels, weights, &plain), &reached, TRM_ADD);
  }
  return y;
}
