/* MatMul, and convolution with its two gradients, one sum at a time. */
#include "runtime/routines/routines.h"

static trm_scalar add_product(trm_dtype dtype, trm_scalar sum, const trm_buffers *io, int64_t i,
                              int64_t j) {
  trm_scalar x = trm_load(dtype, io->in[0], i), y = trm_load(dtype, io->in[1], j);
  if (dtype == TRM_FLOAT32 || dtype == TRM_FLOAT64) return (trm_scalar){.f = sum.f + x.f * y.f};
  return (trm_scalar){.u = sum.u + x.u * y.u};
}

static void evaluate_matmul(const trm_operation *op, const trm_buffers *io) {
  const trm_type *type = op->outputs[0];
  int64_t m = type->dims[1], n = type->dims[2], k = op->inputs[0]->dims[2];
  for (int64_t row = 0; row < type->dims[0] * m; row++) {
    for (int64_t column = 0; column < n; column++) {
      trm_scalar sum = {0};
      for (int64_t i = 0; i < k; i++)
        sum = add_product(type->dtype, sum, io, row * k + i, (row / m * k + i) * n + column);
      trm_store(type->dtype, io->out[0], row * n + column, sum);
    }
  }
}

/* A convolution's three tensors, with their spatial axes flattened. */
typedef struct {
  const trm_conv_params *params;
  const trm_type *x, *w, *y;
  int64_t pixels, taps, places, inputs, outputs; /* The last two count one group's channels. */
} geometry;

static geometry geometry_of(const trm_operation *op, const trm_type *x, const trm_type *w,
                            const trm_type *y) {
  const trm_conv_params *params = op->params;
  return (geometry){params,
                    x,
                    w,
                    y,
                    trm_lines_along(x, 1).inner,
                    trm_lines_along(w, 1).inner,
                    trm_lines_along(y, 1).inner,
                    w->dims[1],
                    w->dims[0] / params->groups};
}

/* The pixel that `tap` reads for the output at `place`, or -1 in the padding. */
static int64_t pixel_at(const geometry *g, int64_t place, int64_t tap) {
  int64_t pixel = 0, unit = 1;
  for (int axis = g->x->rank; axis-- > 2; unit *= g->x->dims[axis]) {
    int64_t at = place % g->y->dims[axis] * g->params->strides[axis - 2] +
                 tap % g->w->dims[axis] * g->params->dilations[axis - 2] -
                 g->params->before[axis - 2];
    if (at < 0 || at >= g->x->dims[axis]) return -1;
    pixel += at * unit;
    place /= g->y->dims[axis];
    tap /= g->w->dims[axis];
  }
  return pixel;
}

/* The output whose `tap` reads `pixel`, or -1. */
static int64_t place_at(const geometry *g, int64_t pixel, int64_t tap) {
  int64_t place = 0, unit = 1;
  for (int axis = g->x->rank; axis-- > 2; unit *= g->y->dims[axis]) {
    int64_t stride = g->params->strides[axis - 2];
    int64_t at = pixel % g->x->dims[axis] + g->params->before[axis - 2] -
                 tap % g->w->dims[axis] * g->params->dilations[axis - 2];
    if (at < 0 || at % stride || at / stride >= g->y->dims[axis]) return -1;
    place += at / stride * unit;
    pixel /= g->x->dims[axis];
    tap /= g->w->dims[axis];
  }
  return place;
}

static void evaluate_conv(const trm_operation *op, const trm_buffers *io) {
  geometry g = geometry_of(op, op->inputs[0], op->inputs[1], op->outputs[0]);
  for (int64_t i = 0, count = trm_type_elements(g.y); i < count; i++) {
    int64_t m = i / g.places % g.y->dims[1], first = i / g.places / g.outputs * g.inputs;
    trm_scalar sum = {0};
    for (int64_t tap = 0; tap < g.taps; tap++) {
      int64_t pixel = pixel_at(&g, i % g.places, tap);
      for (int64_t c = 0; pixel >= 0 && c < g.inputs; c++)
        sum = add_product(g.y->dtype, sum, io, (first + c) * g.pixels + pixel,
                          (m * g.inputs + c) * g.taps + tap);
    }
    trm_store(g.y->dtype, io->out[0], i, sum);
  }
}

static void evaluate_input_gradient(const trm_operation *op, const trm_buffers *io) {
  geometry g = geometry_of(op, op->outputs[0], op->inputs[1], op->inputs[0]);
  for (int64_t i = 0, count = trm_type_elements(g.x); i < count; i++) {
    int64_t c = i / g.pixels % g.inputs, first = i / g.pixels / g.inputs * g.outputs;
    trm_scalar sum = {0};
    for (int64_t tap = 0; tap < g.taps; tap++) {
      int64_t place = place_at(&g, i % g.pixels, tap);
      for (int64_t m = first; place >= 0 && m < first + g.outputs; m++)
        sum = add_product(g.x->dtype, sum, io, m * g.places + place,
                          (m % g.y->dims[1] * g.inputs + c) * g.taps + tap);
    }
    trm_store(g.x->dtype, io->out[0], i, sum);
  }
}

static void evaluate_weight_gradient(const trm_operation *op, const trm_buffers *io) {
  geometry g = geometry_of(op, op->inputs[0], op->outputs[0], op->inputs[1]);
  for (int64_t i = 0, count = trm_type_elements(g.w); i < count; i++) {
    int64_t m = i / g.taps / g.inputs, c = m / g.outputs * g.inputs + i / g.taps % g.inputs;
    trm_scalar sum = {0};
    for (int64_t place = 0; place < g.places; place++) {
      int64_t pixel = pixel_at(&g, place, i % g.taps);
      for (int64_t n = 0; pixel >= 0 && n < g.x->dims[0]; n++)
        sum = add_product(g.w->dtype, sum, io, (n * g.x->dims[1] + c) * g.pixels + pixel,
                          (n * g.y->dims[1] + m) * g.places + place);
    }
    trm_store(g.w->dtype, io->out[0], i, sum);
  }
}

const trm_routine trm_matmul_routine = {"MatMul", evaluate_matmul};
const trm_routine trm_conv_routine = {"Conv", evaluate_conv};
const trm_routine trm_conv_input_gradient_routine = {"ConvInputGradient", evaluate_input_gradient};
const trm_routine trm_conv_weight_gradient_routine = {"ConvWeightGradient",
                                                      evaluate_weight_gradient};
