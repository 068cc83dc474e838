/* The heads for a Winograd convolution and for its weight gradient. See backend/cpu/winograd.h. */
#ifndef TRM_RUNTIME_CPU_WINOGRAD_HEADS_H
#define TRM_RUNTIME_CPU_WINOGRAD_HEADS_H

#include "runtime/cpu/winograd/tiling.h"

/* WinogradWeights(w) transforms all the weights. */
extern const trm_routine trm_winograd_weights_routine;
typedef struct {
  trm_tiling t;
  trm_stack stack; /* One matrix, with a row for each tap of each input channel. */
  trm_panels source, panels;

} trm_winograd_weights;

static inline int64_t trm_panel_floats(const trm_winograd_weights *w) {
  return w->t.points * trm_plane_of(w->panels.rows, w->panels.width);
}

/* Its inputs are the image, the weights and, if it `is_prepared`, their transforms. */
typedef struct {
  trm_head head;
  trm_winograd_weights w;
  trm_squares squares;
  int64_t blocks, groups, depth, is_prepared;
  int64_t sums_offset, weights_offset; /* In a thread's scratch, in floats, after the pixels. */
} trm_winograd_head;

extern const trm_head_kind trm_winograd_kind;

/* Its inputs are the image and the result's gradient. */
enum { TRM_WINOGRAD_GRADIENT_DEPTH = 32 }; /* Tiles that are summed at a time. */
typedef struct {
  trm_head head;
  trm_tiling t;
  trm_squares image, gradient;
  trm_panels panels; /* Of the input channels. */
  int64_t out, parts, blocks;
  int64_t image_offset, sums_offset; /* In a thread's scratch, in floats, after the gradient. */
} trm_winograd_gradient_head;

extern const trm_head_kind trm_winograd_gradient_kind;

/* Fills in all from `parts` on, to suit so many threads. */
void trm_start_winograd_gradient(trm_winograd_gradient_head *g, int64_t threads);

#endif
