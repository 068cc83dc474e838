/* Convolutions to so few channels, such as an image's three, that they leave most of a vector
 * empty.
 *
 * The taps along the last axes become further columns of the product. Each pixel of the input then
 * gets its term for each of those taps, and a result is the sum of its neighbours' terms. */
#include "backend/cpu/cpu.h"

enum { TERM_COST = 3 }; /* Of storing a term and adding it, in multiplications of vectors. */

static bool has_few_outputs(const trm_builder *b, const trm_tensor *image, trm_size outputs,
                            const trm_conv_params *p) {
  return image->type.dtype == TRM_FLOAT32 && p->groups == 1 && !trm_is_symbolic(outputs) &&
         2 * outputs <= trm_target_of(b)->isa->lanes;
}

/* The first spatial axis whose taps become columns: `rank`, if none should. */
static int first_spread_axis(const trm_builder *b, const trm_type *image, const trm_type *w,
                             const trm_conv_params *p) {
  int rank = w->rank - 3, best = rank;
  int64_t lanes = trm_target_of(b)->isa->lanes, columns = w->dims[rank + 2];
  int64_t depth = trm_size_product(w->dims + 1, rank + 1);
  double least = (double)depth, pixels = 1; /* Of the input, for one of the result. */
  trm_type result = trm_convolved_type(image, w->dims + 1, columns, p);
  for (int i = rank - 1; i >= 0 && p->strides[i] == 1; i--) {
    int64_t taps = w->dims[i + 1];
    columns *= taps;
    /* The terms must not take much more memory than the image. */
    if (columns > TRM_MAX(2 * w->dims[rank + 1], lanes)) break;
    depth /= taps;
    pixels *= (double)trm_hint(image->dims[i + 1]) / (double)trm_hint(result.dims[i + 1]);
    double cost = pixels * (double)(depth * trm_ceil_div(columns, lanes)) +
                  TRM_MAX(pixels, 1) * TERM_COST * (double)columns;
    if (cost >= least) continue;
    least = cost;
    best = i;
  }
  return best;
}

/* `terms` is [image, pixels..., taps..., outputs], with the taps of the axes from `first` on. */
static trm_tensor *sum_terms(trm_builder *b, trm_tensor *terms, int first, int rank,
                             const trm_conv_params *p) {
  trm_size before[TRM_MAX_RANK] = {0}, after[TRM_MAX_RANK] = {0};
  for (int i = first; i < rank; i++) {
    before[i + 1] = p->before[i];
    after[i + 1] = p->after[i];
  }
  terms = trm_pad(b, terms, before, after, NULL);
  trm_type shape = terms->type;
  trm_view view = trm_view_dense(&shape);
  unsigned tap_axes = 0;
  for (int i = first; i < rank; i++) {
    int axis = rank + 1 + i - first;
    struct trm_run *pixel = &view.run[i + 1], *tap = &view.run[axis];
    shape.dims[i + 1] = pixel->size = trm_size_sub(pixel->size, (tap->size - 1) * p->dilations[i]);
    tap->stride = trm_size_mad(pixel->stride, p->dilations[i], tap->stride);
    tap_axes |= 1U << axis;
  }
  return trm_reduce(b, TRM_ADD, trm_strided(b, terms, &view, &shape), tap_axes);
}

trm_tensor *trm_convolve_to_few(trm_builder *b, trm_tensor *image, trm_tensor *w,
                                const trm_conv_params *p) {
  int rank = w->type.rank - 3;
  trm_size in = w->type.dims[rank + 1], out = w->type.dims[rank + 2];
  if (!has_few_outputs(b, image, out, p) || trm_is_symbolic_type(&w->type)) return NULL;
  int first = first_spread_axis(b, &image->type, &w->type, p);
  if (first == rank) return NULL;
  int64_t taps[TRM_MAX_SPATIAL];
  trm_conv_params inner = *p;
  for (int i = 0; i < rank; i++) {
    taps[i] = i < first ? w->type.dims[i + 1] : 1;
    if (i >= first) inner.before[i] = inner.after[i] = 0;
  }
  trm_tensor *windows = trm_convolution_windows(b, image, taps, &inner);
  int64_t kept = trm_size_product(taps, rank);
  int64_t spread = trm_size_product(w->type.dims + 1 + first, rank - first);
  trm_type shape = windows->type;
  shape.rank = rank + 1;
  trm_tensor *rows = trm_reshape(b, windows, TRM_DIMS(1, trm_type_elements(&shape), kept * in));
  trm_tensor *columns = trm_swap_axes(b, trm_reshape(b, w, TRM_DIMS(kept, spread, in, out)), 1, 2);
  columns = trm_reshape(b, columns, TRM_DIMS(1, kept * in, spread * out));
  for (int i = first; i < rank; i++) shape.dims[shape.rank++] = w->type.dims[i + 1];
  shape.dims[shape.rank++] = out;
  trm_tensor *sums =
      sum_terms(b, trm_reshape_as(b, trm_matmul(b, rows, columns), &shape), first, rank, p);
  trm_type result = trm_convolved_type(&image->type, w->type.dims + 1, out, p);
  return trm_reshape_as(b, sums, &result);
}

/* Here the outputs are the rows of the product, and the windows fill its vectors. */
trm_tensor *trm_weight_gradient_of_few(trm_builder *b, trm_tensor *image, trm_tensor *dy,
                                       const trm_type *w, const trm_conv_params *p) {
  int rank = w->rank - 2;
  trm_size out = w->dims[0], in = w->dims[1], taps = trm_size_product(w->dims + 2, rank);
  if (!has_few_outputs(b, image, out, p) || trm_hint(in) < trm_target_of(b)->isa->lanes)
    return NULL;
  trm_size pixels = trm_size_product(dy->type.dims, rank + 1);
  trm_tensor *windows = trm_convolution_windows(b, image, w->dims + 2, p);
  trm_tensor *dw =
      trm_matmul(b, trm_swap_axes(b, trm_reshape(b, dy, TRM_DIMS(1, pixels, out)), 1, 2),
                 trm_reshape(b, windows, TRM_DIMS(1, pixels, trm_size_mul(taps, in))));
  dw = trm_swap_axes(b, trm_reshape(b, dw, TRM_DIMS(out, taps, in)), 1, 2);
  return trm_reshape_as(b, trm_dense(b, dw), w);
}
