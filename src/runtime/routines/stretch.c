#include "runtime/routines/stretch.h"

#include <math.h>

double trm_stretch_scale(const trm_stretch *s) {
  double from = (double)s->from, to = (double)s->to;
  /* With antialiasing, PyTorch takes only the scale from aligned corners, and half pixels still. */
  if (s->transformation == TRM_RESIZE_PYTORCH_CORNERS && to != from)
    return to > 1 ? (to - 1) / (from - 1) : INFINITY;
  return s->scale != 0 ? s->scale : to / fmax(from, 1);
}

/* Where in the input the output's element `i` lies. */
static double source_of(const trm_stretch *s, int64_t i) {
  double at = (double)i, last = (double)s->from - 1, scale = trm_stretch_scale(s),
         centred = (at + 0.5) / scale;
  centred = (s->is_single ? (float)centred : centred) - 0.5;
  switch (s->transformation) {
  case TRM_RESIZE_SYMMETRIC: return centred + ((double)s->from - (double)s->to / scale) / 2;
  case TRM_RESIZE_PYTORCH_HALF_PIXEL: return s->to > 1 ? centred : 0;
  case TRM_RESIZE_ALIGN_CORNERS: return s->to > 1 ? at * last / (double)(s->to - 1) : 0;
  case TRM_RESIZE_ASYMMETRIC: return at / scale;
  case TRM_RESIZE_TENSORFLOW_NEAREST: return (float)(centred + 0.5);
  case TRM_RESIZE_CROP:
    if (s->to == 1) return (s->start + s->end) * last / 2;
    return at * (s->end - s->start) * last / (double)(s->to - 1) + s->start * last;
  default: return centred;
  }
}

double trm_nearest_source(const trm_stretch *s, int64_t i) {
  double at = source_of(s, i);
  switch (s->rounding) {
  case TRM_RESIZE_PREFER_FLOOR: return ceil(at - 0.5);
  case TRM_RESIZE_PREFER_CEIL: return floor(at + 0.5);
  case TRM_RESIZE_FLOOR: return floor(at);
  case TRM_RESIZE_CEIL: return ceil(at);
  /* Its text does not say, but its own example shrinks [1, 2, 3, 4] by 0.6 to [1, 3]. */
  case TRM_RESIZE_OPSET_10: return trm_stretch_scale(s) < 1 ? ceilf((float)at) : floor(at);
  default: return floorf((float)i * (float)(1 / trm_stretch_scale(s)));
  }
}

double trm_clamp_source(const trm_stretch *s, double at) {
  return fmin(fmax(at, 0), (double)s->from - 1);
}

static double sharpness_of(const trm_stretch *s) {
  return s->is_antialiased ? fmin(trm_stretch_scale(s), 1) : 1;
}

int64_t trm_count_taps(const trm_stretch *s) {
  return s->mode == TRM_RESIZE_NEAREST
             ? 1
             : 2 * (int64_t)ceil((s->mode == TRM_RESIZE_LINEAR ? 1 : 2) / sharpness_of(s));
}

static double place_of_tap(const trm_stretch *s, int64_t i, int64_t tap) {
  int64_t before = trm_count_taps(s) / 2 - 1;
  return s->mode == TRM_RESIZE_NEAREST ? trm_nearest_source(s, i)
                                       : floor(source_of(s, i)) + (double)(tap - before);
}

static double raw_weight(const trm_stretch *s, int64_t i, int64_t tap) {
  double place = place_of_tap(s, i, tap), a = s->cubic_coefficient;
  double d = fabs(place - source_of(s, i)) * sharpness_of(s);
  if (s->excludes_outside && trm_clamp_source(s, place) != place) return 0;
  if (s->mode == TRM_RESIZE_LINEAR) return fmax(1 - d, 0);
  if (d <= 1) return ((a + 2) * d - (a + 3)) * d * d + 1;
  return d < 2 ? a * (((d - 5) * d + 8) * d - 4) : 0;
}

void trm_fill_resize_table(const trm_resize_table_params *params, const trm_type *type, void *out) {
  const trm_stretch *s = &params->stretch;
  int64_t rows = type->dims[0];
  for (int64_t i = 0; i < s->to; i++) {
    double sum = 0;
    for (int64_t tap = 0; params->contents == TRM_RESIZE_WEIGHTS && tap < rows; tap++)
      sum += raw_weight(s, i, tap);
    for (int64_t tap = 0; tap < rows; tap++) {
      double entry = params->contents == TRM_RESIZE_PLACES
                         ? trm_clamp_source(s, place_of_tap(s, i, tap))
                     : params->contents == TRM_RESIZE_WEIGHTS
                         ? raw_weight(s, i, tap) / (sum != 0 ? sum : 1)
                         : source_of(s, i) == trm_clamp_source(s, source_of(s, i));
      trm_store(type->dtype, out, tap * s->to + i,
                trm_convert((trm_scalar){.f = entry}, TRM_FLOAT64, type->dtype));
    }
  }
}

static void evaluate_table(const trm_operation *op, const trm_buffers *io) {
  trm_fill_resize_table(op->params, op->outputs[0], io->out[0]);
}

const trm_routine trm_resize_table_routine = {"ResizeTable", evaluate_table};
