/* Resizing one axis: which elements of the input each of the result reads, and with what weights.
 */
#ifndef TRM_RUNTIME_ROUTINES_STRETCH_H
#define TRM_RUNTIME_ROUTINES_STRETCH_H

#include "runtime/operation.h"

enum { TRM_RESIZE_NEAREST, TRM_RESIZE_LINEAR, TRM_RESIZE_CUBIC };
enum {
  TRM_RESIZE_HALF_PIXEL,
  TRM_RESIZE_SYMMETRIC,
  TRM_RESIZE_PYTORCH_HALF_PIXEL,
  TRM_RESIZE_ALIGN_CORNERS,
  TRM_RESIZE_ASYMMETRIC,
  TRM_RESIZE_CROP,
  TRM_RESIZE_PYTORCH_CORNERS,
  TRM_RESIZE_TENSORFLOW_NEAREST
};
enum {
  TRM_RESIZE_PREFER_FLOOR,
  TRM_RESIZE_PREFER_CEIL,
  TRM_RESIZE_FLOOR,
  TRM_RESIZE_CEIL,
  TRM_RESIZE_PYTORCH,
  TRM_RESIZE_OPSET_10
};

typedef struct {
  int64_t axis, mode, transformation, rounding;
  trm_size from, to;
  double scale; /* Zero if it follows from the sizes. */
  double start, end, cubic_coefficient;
  /* It divides in float32, as PyTorch does, so that a scale's own rounding cancels. */
  int64_t is_single;
  int64_t is_antialiased, excludes_outside;
} trm_stretch;

/* These need plain numbers for the sizes. */
double trm_stretch_scale(const trm_stretch *s);
double trm_nearest_source(const trm_stretch *s, int64_t i);
double trm_clamp_source(const trm_stretch *s, double at);
int64_t trm_count_taps(const trm_stretch *s);

/* A table has a row for each tap, and a column for each element of the result. */
enum { TRM_RESIZE_PLACES, TRM_RESIZE_WEIGHTS, TRM_RESIZE_IS_INSIDE };

typedef struct {
  trm_stretch stretch;
  int64_t contents;
} trm_resize_table_params;

extern const trm_routine trm_resize_table_routine;
void trm_fill_resize_table(const trm_resize_table_params *params, const trm_type *type, void *out);

#endif
