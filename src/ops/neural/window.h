/* The sliding windows of convolution and pooling, over the spatial axes of [n,c,...]. */
#ifndef TRM_OPS_NEURAL_WINDOW_H
#define TRM_OPS_NEURAL_WINDOW_H

#include "ops/neural/common.h"

typedef struct trm_window {
  int rank; /* Spatial. */
  int64_t size[TRM_MAX_SPATIAL];
  trm_size count[TRM_MAX_SPATIAL]; /* Of windows. */
  trm_conv_params params;
} trm_window;

enum { TRM_PAD_EXPLICIT, TRM_PAD_VALID, TRM_PAD_SAME_UPPER, TRM_PAD_SAME_LOWER };
int trm_auto_pad(const trm_op *op);

/* Reads `count` integers under 2^31 in magnitude, or `fallback` for each if there are none. */
void trm_spatial_attr(const trm_op *op, const char *name, int count, int64_t fallback,
                      int64_t *out);
/* Reads the attributes, and leaves `count` unset. NULL `size` means that of `kernel_shape`. */
trm_window trm_window_read(const trm_op *op, const trm_type *x, const int64_t *size);
/* The same, and then resolves `auto_pad` and counts the windows, as `ceil_mode` says. */
trm_window trm_window_over(const trm_op *op, const trm_type *x, const int64_t *size);

/* From a window's first element to its last, both included. */
static inline int64_t trm_window_span(const trm_window *w, int i) {
  return (w->size[i] - 1) * w->params.dilations[i] + 1;
}

/* From the first window's first element to the last one's last. */
static inline trm_size trm_windows_reach(const trm_window *w, int i) {
  return trm_size_mad(trm_size_sub(w->count[i], 1), w->params.strides[i], trm_window_span(w, i));
}

/* [n, c, windows..., elements of a window...], padded with `fill`. */
trm_tensor *trm_unfold(trm_builder *b, trm_tensor *x, const trm_window *w, trm_tensor *fill);

#endif
