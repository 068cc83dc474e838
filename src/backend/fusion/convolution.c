/* Convolutions and their gradients as products of sliding windows, with the channels last. */
#include "backend/fusion/convolution.h"

trm_tensor *trm_split_axis(trm_builder *b, trm_tensor *x, int axis, int64_t groups) {
  trm_type shape = trm_unsqueeze(b, x, 1U << axis)->type;
  shape.dims[axis] = groups;
  shape.dims[axis + 1] = trm_size_div(shape.dims[axis + 1], groups);
  return trm_reshape_as(b, x, &shape);
}

static trm_tensor *as_image(const trm_conv_lowering *c, trm_tensor *x, int64_t groups) {
  return trm_split_axis(c->b, trm_move_axis(c->b, x, 1, -1), c->rank + 1, groups);
}

static trm_tensor *from_image(const trm_conv_lowering *c, trm_tensor *image,
                              const trm_type *result) {
  trm_type shape = image->type;
  shape.dims[--shape.rank - 1] = result->dims[1];
  return trm_move_axis(c->b, trm_reshape_as(c->b, image, &shape), -1, 1);
}

static trm_tensor *as_weights(const trm_conv_lowering *c, trm_tensor *w, int64_t groups) {
  return trm_move_axis(c->b, trm_move_axis(c->b, trm_split_axis(c->b, w, 0, groups), 2, -1), 1, -1);
}

/* Whether it has a stride for each axis, and its channels are neighbours. */
static bool is_channels_last(trm_tensor *image) {
  trm_view view;
  trm_tensor *base = trm_axis_view(image, &view);
  if (base == image) return true;
  view = trm_view_canonical(&view);
  return !view.rank || view.run[view.rank - 1].stride == 1;
}

trm_size trm_convolved_length(trm_size length, trm_size taps, const trm_conv_params *p, int i) {
  trm_size padded = trm_size_add(length, trm_size_add(p->before[i], p->after[i]));
  trm_size span = trm_size_mad(trm_size_sub(taps, 1), p->dilations[i], 1);
  return trm_size_add(trm_size_div(trm_size_sub(padded, span), p->strides[i]), 1);
}

trm_type trm_convolved_type(const trm_type *image, const trm_size *taps, trm_size outputs,
                            const trm_conv_params *p) {
  trm_type result = *image;
  for (int i = 0; i < image->rank - 3; i++)
    result.dims[i + 1] = trm_convolved_length(image->dims[i + 1], taps[i], p, i);
  result.dims[result.rank - 1] = outputs;
  return result;
}

trm_tensor *trm_convolution_windows(trm_builder *b, trm_tensor *image, const int64_t *taps,
                                    const trm_conv_params *p) {
  int rank = image->type.rank - 3;
  int64_t before[TRM_MAX_RANK] = {0}, after[TRM_MAX_RANK] = {0};
  for (int i = 0; i < rank; i++) {
    before[i + 1] = p->before[i];
    after[i + 1] = p->after[i];
  }
  trm_tensor *x = trm_pad(b, image, before, after, NULL);
  if (!is_channels_last(x) && trm_size_product(taps, rank) > 1) x = trm_dense(b, x);
  for (int i = 0; i < rank; i++)
    x = trm_windows(b, x, i + 1, taps[i], p->strides[i], p->dilations[i]);
  return trm_move_axis(b, trm_move_axis(b, x, rank + 1, -1), rank + 1, -1);
}

static unsigned axis_range(int first, int count) { return ((1U << count) - 1) << first; }

trm_tensor *trm_convolve(const trm_conv_lowering *c, trm_tensor *image, trm_tensor *w,
                         const trm_conv_params *p) {
  trm_builder *b = c->b;
  const int64_t *taps = &w->type.dims[1];
  int64_t groups = w->type.dims[0], in = taps[c->rank], out = taps[c->rank + 1];
  trm_tensor *fast = trm_convolve_lone_pixel(c, image, w, p);
  if (!fast) fast = c->rules->convolve(b, c->program, image, w, p, c->has_static_weights);
  if (!fast) fast = trm_convolve_by_taps(c, image, w, p);
  if (fast) return fast;
  trm_type result = trm_convolved_type(&image->type, taps, out, p);
  trm_tensor *windows = trm_convolution_windows(b, image, taps, p);
  int64_t pixels = trm_size_product(result.dims, c->rank + 1),
          tap_count = trm_size_product(taps, c->rank);
  if (in == 1 && groups > 1) {
    w = trm_move_axis(b, trm_squeeze(b, w, 2U << c->rank), 0, c->rank);
    trm_tensor *terms = trm_mul(b, windows, trm_dense(b, w));
    return trm_reshape_as(b, trm_reduce(b, TRM_ADD, terms, axis_range(c->rank + 1, c->rank)),
                          &result);
  }
  trm_tensor *rows =
      trm_reshape(b, trm_move_axis(b, windows, -2, 0), TRM_DIMS(groups, pixels, tap_count * in));
  trm_tensor *y = trm_matmul(b, rows, trm_reshape(b, w, TRM_DIMS(groups, tap_count * in, out)));
  return trm_reshape_as(b, trm_swap_axes(b, y, 0, 1), &result);
}

/* The pixels of `x` whose position along each axis leaves the same remainder by the stride get
 * their gradient from the same taps: a convolution of `dy` with stride 1. NULL if there are none.
 */
static trm_tensor *phase_gradient(const trm_conv_lowering *c, trm_tensor *dy, trm_tensor *w,
                                  const trm_view *pixels, const int64_t *remainders,
                                  const trm_conv_params *p) {
  trm_conv_params phase = {.groups = p->groups};
  for (int i = 0; i < c->rank; i++) {
    int64_t stride = p->strides[i], dilation = p->dilations[i], taps = w->type.dims[i + 1];
    int64_t start = remainders[i] + trm_size_fix(p->before[i]), first = 0, step = 1;
    while (first < taps && (start - first * dilation) % stride) first++;
    if (first == taps) return NULL;
    while (step < taps && step * dilation % stride) step++;
    int64_t count = (taps - first - 1) / step + 1, last = first + (count - 1) * step;
    w = trm_slice(c->b, w, i + 1, last, count, -step);
    phase.strides[i] = 1;
    phase.dilations[i] = count > 1 ? step * dilation / stride : 1;
    phase.before[i] = (last * dilation - start) / stride;
    phase.after[i] = trm_size_add(trm_size_sub(pixels->run[i + 1].size, dy->type.dims[i + 1]),
                                  (count - 1) * phase.dilations[i] - phase.before[i]);
  }
  return trm_convolve(c, dy, w, &phase);
}

static trm_tensor *input_gradient(const trm_conv_lowering *c, trm_tensor *dy, trm_tensor *w,
                                  const trm_type *x, const trm_conv_params *p) {
  trm_type result = dy->type;
  int64_t phases = 1, spans[TRM_MAX_SPATIAL];
  for (int i = 0; i < c->rank; i++) {
    result.dims[i + 1] = x->dims[i + 2];
    phases *= spans[i] = trm_size_fix(trm_size_min(p->strides[i], x->dims[i + 2]));
  }
  result.dims[c->rank + 2] = trm_size_fix(x->dims[1]) / p->groups;
  trm_tensor *dx = c->rules->input_gradient
                       ? c->rules->input_gradient(c->b, c->program, dy, w, &result, p)
                       : NULL;
  if (dx) return dx;
  w = trm_swap_axes(c->b, w, -1, -2);
  dx = trm_full(c->b, &result, 0);
  for (int64_t phase = 0; phase < phases; phase++) {
    trm_view pixels = trm_view_dense(&result);
    int64_t remainders[TRM_MAX_SPATIAL];
    for (int64_t i = c->rank, rest = phase; i--; rest /= spans[i]) {
      struct trm_run *run = &pixels.run[i + 1];
      remainders[i] = rest % spans[i];
      pixels.offset = trm_size_mad(remainders[i], run->stride, pixels.offset);
      *run =
          (struct trm_run){trm_size_ceil_div(trm_size_sub(run->size, remainders[i]), p->strides[i]),
                           trm_size_mul(run->stride, spans[i])};
    }
    trm_tensor *part = phase_gradient(c, dy, w, &pixels, remainders, p);
    if (part) dx = trm_place(c->b, dx, part, &pixels, TRM_SET);
  }
  return dx;
}

/* The gradient of depthwise weights. Each tap sums over the pixels with vectors of channels. All
 * taps take one band of rows before the next, while it is in the cache. */
static trm_tensor *sum_for_each_tap(const trm_conv_lowering *c, trm_tensor *windows,
                                    trm_tensor *dy) {
  enum { BAND_ELEMENTS = 32768, FEWEST_PIXELS = 48 };
  trm_builder *b = c->b;
  int64_t height = trm_hint(dy->type.dims[1]);
  int64_t width = trm_hint(trm_size_product(dy->type.dims + 2, c->rank - 1));
  int64_t channels = trm_hint(trm_size_product(dy->type.dims + c->rank + 1, 2));
  int64_t pixels = TRM_MAX(BAND_ELEMENTS / channels, FEWEST_PIXELS);
  int64_t bands =
      trm_divisor(trm_size_factor(dy->type.dims[1]), TRM_MAX(height * width / pixels, 1));
  windows = trm_split_axis(b, windows, 1, bands);
  for (int i = 0; i < c->rank; i++) windows = trm_move_axis(b, windows, 2 * c->rank + 1, 2);
  dy = trm_unsqueeze(b, trm_split_axis(b, dy, 1, bands), axis_range(2, c->rank));
  trm_tensor *sums =
      trm_reduce(b, TRM_ADD, trm_mul(b, windows, dy), axis_range(c->rank + 2, c->rank));
  return trm_reduce(b, TRM_ADD, sums, axis_range(0, 2));
}

/* In the order of the weights' own memory, since their update reads it beside them. */
static trm_tensor *weight_gradient(const trm_conv_lowering *c, trm_tensor *image, trm_tensor *dy,
                                   const trm_type *w, const trm_conv_params *p) {
  trm_builder *b = c->b;
  int64_t groups = p->groups, in = w->dims[1], out = w->dims[0] / groups;
  int64_t pixels = trm_size_product(dy->type.dims, c->rank + 1),
          taps = trm_size_product(&w->dims[2], c->rank);
  trm_tensor *dw = c->rules->weight_gradient(b, c->program, image, dy, w, p);
  if (dw) return dw;
  trm_tensor *windows = trm_convolution_windows(b, image, &w->dims[2], p);
  if (in == 1 && groups > 1) {
    dw = sum_for_each_tap(c, windows, is_channels_last(dy) ? dy : trm_dense(b, dy));
    dw = trm_swap_axes(b, trm_reshape(b, dw, TRM_DIMS(taps, groups * out)), 0, 1);
    return trm_reshape_as(b, trm_dense(b, dw), w);
  }
  windows = trm_reshape(b, trm_move_axis(b, windows, -2, 0), TRM_DIMS(groups, pixels, taps * in));
  dy = trm_reshape(b, trm_move_axis(b, dy, -2, 0), TRM_DIMS(groups, pixels, out));
  if (taps == 1) return trm_reshape_as(b, trm_matmul(b, trm_swap_axes(b, dy, 1, 2), windows), w);
  dw = trm_matmul(b, trm_swap_axes(b, windows, 1, 2), dy);
  dw = trm_swap_axes(b, trm_reshape(b, dw, TRM_DIMS(groups, taps, in, out)), 1, 3);
  return trm_reshape_as(b, trm_dense(b, dw), w);
}

trm_tensor *trm_lower_convolution(trm_builder *b, const trm_program *program,
                                  const trm_rules *rules, const trm_op *op, trm_tensors inputs,
                                  bool has_static_weights) {
  const trm_conv_params *p = op->params;
  const trm_type *result = &op->outputs.at[0]->type;
  trm_conv_lowering c = {b, program, rules, result->rank - 2, has_static_weights};
  trm_tensor *image = as_image(&c, inputs.at[0], p->groups);
  if (op->def == &trm_conv_weight_gradient_def)
    return weight_gradient(&c, image, as_image(&c, inputs.at[1], p->groups), result, p);
  trm_tensor *w = as_weights(&c, inputs.at[1], p->groups);
  return from_image(&c,
                    op->def == &trm_conv_def ? trm_convolve(&c, image, w, p)
                                             : input_gradient(&c, image, w, result, p),
                    result);
}
