#include "backend/cpu/winograd.h"

#include "backend/cpu/cpu.h"
#include "backend/cpu/product.h"
#include "base/pool.h"

enum {
  TAPS = 9,
  FEWEST_CHANNELS = 32,
  CHANNEL_BLOCK = 128,
  WEIGHT_BLOCK = 16, /* Input channels whose weights are transformed together. */
};

typedef struct {
  const trm_transforms *transforms;
  int64_t size, points; /* The side of a tile, and the products that it takes. */
  int64_t images, height, width, rows, columns, tiles; /* Of the result, in pixels and in tiles. */
  int64_t threads;
} tiling;

typedef struct {
  const void *params;
  const trm_buffers *io;
} invocation;

/* Tiles(image): [points, tiles, channels]. */

typedef struct {
  tiling t;
  trm_transform_fn *transform;
  trm_view image; /* A run for each of n, y, x, the one group, and the channels. */
  int64_t side, top, left;
} tiles_params;

static void transform_tile_row(const void *context, int64_t task, int thread) {
  static const float padding[CHANNEL_BLOCK];
  (void)thread;
  const invocation *call = context;
  const tiles_params *p = call->params;
  const struct trm_run *run = p->image.run;
  const float *image = (const float *)call->io->in[0] + p->image.offset + task / p->t.rows * run[0].stride;
  int64_t top = task % p->t.rows * p->t.size - p->top, channels = run[4].size;
  trm_transform_job job = {.out_stride = p->t.tiles * channels};
  for (int64_t column = 0; column < p->t.columns; column++) {
    int64_t left = column * p->t.size - p->left;
    for (int64_t first = 0; first < channels; first += CHANNEL_BLOCK) {
      const float **in = job.in;
      for (int64_t y = top; y < top + p->side; y++)
        for (int64_t x = left; x < left + p->side; x++)
          *in++ = y >= 0 && y < run[1].size && x >= 0 && x < run[2].size
                      ? image + y * run[1].stride + x * run[2].stride + first
                      : padding;
      job.out = (float *)call->io->out[0] + (task * p->t.columns + column) * channels + first;
      job.count = TRM_MIN(CHANNEL_BLOCK, channels - first);
      p->transform(&job);
    }
  }
}

static void evaluate_tiles(const trm_op *op, const trm_buffers *io) {
  const tiles_params *p = op->params;
  trm_parallel((int)p->t.threads, p->t.images * p->t.rows, transform_tile_row, &(invocation){p, io});
}

static trm_tensor *tiles_of(trm_builder *b, trm_tensor *image, tiles_params p) {
  static const trm_op_def def = {"WinogradTiles", .evaluate = evaluate_tiles};
  trm_tensor *base = trm_axis_view(image, &p.image);
  if (p.image.run[4].stride != 1) base = trm_axis_view(trm_dense(b, image), &p.image);
  trm_type result = {TRM_FLOAT32, 3, {p.t.points, p.t.tiles, image->type.dims[4]}};
  return trm_emit_primitive(b, &def, TRM_LIST(base), &p, sizeof p, &result);
}

/* Weights(w): a packed stack of [points, in, out]. */

typedef struct {
  tiling t;
  trm_stack stack; /* One matrix, with a row for each tap of each input channel. */
  trm_panels source, packed;
} weights_params;

static void transform_weights(const void *context, int64_t task, int thread) {
  (void)thread;
  const invocation *call = context;
  const weights_params *p = call->params;
  _Alignas(64) float taps[WEIGHT_BLOCK * TAPS * TRM_MOST_PANEL_COLUMNS];
  int64_t blocks = p->packed.rows / WEIGHT_BLOCK, panel = task / blocks, first = task % blocks * WEIGHT_BLOCK;
  int64_t width = trm_panel_width(&p->packed, panel);
  trm_pack_rows(taps, &p->source, &p->stack, call->io->in[0], 0, panel, first * TAPS, (int64_t)WEIGHT_BLOCK * TAPS);
  trm_transform_job job = {.out_stride = trm_panel_offset(&p->packed, 1, 0, 0), .count = width};
  for (int64_t row = 0; row < WEIGHT_BLOCK; row++) {
    for (int tap = 0; tap < TAPS; tap++) job.in[tap] = taps + (row * TAPS + tap) * width;
    job.out = (float *)call->io->out[0] + trm_panel_offset(&p->packed, 0, panel, first + row);
    p->t.transforms->of_weights(&job);
  }
}

static void evaluate_weights(const trm_op *op, const trm_buffers *io) {
  const weights_params *p = op->params;
  trm_parallel((int)p->t.threads, p->packed.count * p->packed.rows / WEIGHT_BLOCK, transform_weights, &(invocation){p, io});
}

static trm_tensor *packed_weights(trm_builder *b, trm_tensor *w, const tiling *t) {
  static const trm_op_def def = {"WinogradWeights", .evaluate = evaluate_weights};
  int64_t in = w->type.dims[3], out = w->type.dims[4];
  weights_params p = {*t, .source = trm_panels_for(in * TAPS, out), .packed = trm_panels_for(in, out)};
  w = trm_reshape(b, trm_move_axis(b, w, 3, 1), TRM_DIMS(1, in * TAPS, out));
  trm_type result = {TRM_FLOAT32, 2, {t->points, in * p.packed.padded_columns}};
  return trm_emit_primitive(b, &def, TRM_LIST(trm_stack_of(w, &p.stack)), &p, sizeof p, &result);
}

/* The head that turns products back into pixels. */

typedef struct {
  trm_head head;
  tiling t;
} result_head;

static void finish_tile_row(const void *context, int64_t task, int thread) {
  const trm_head_call *call = context;
  const tiling *t = &((const result_head *)call->head)->t;
  int64_t channels = call->head->columns, top = task % t->rows * t->size;
  float *pixels = (float *)(call->scratch + (size_t)thread * call->head->scratch_bytes);
  trm_transform_job job = {.out = pixels, .out_stride = channels, .count = channels};
  for (int64_t column = 0; column < t->columns; column++) {
    for (int64_t i = 0; i < t->points; i++)
      job.in[i] = (const float *)call->in[0] + (i * t->tiles + task * t->columns + column) * channels;
    t->transforms->to_result(&job);
    int64_t left = column * t->size;
    for (int64_t y = 0; y < t->size && top + y < t->height; y++)
      trm_finish_tile(call, pixels + y * t->size * channels, channels,
                      (task / t->rows * t->height + top + y) * t->width + left,
                      TRM_MIN(t->size, t->width - left), 0, channels);
  }
}

/* WeightGradient(products [points, out, in]): [out, in, 3, 3]. */

static void finish_weights(const void *context, int64_t task, int thread) {
  (void)thread;
  const invocation *call = context;
  const trm_op *op = call->params;
  const tiling *t = op->params;
  int64_t in = op->inputs.at[0]->type.dims[2], plane = op->inputs.at[0]->type.dims[1] * in;
  _Alignas(64) float taps[TAPS][CHANNEL_BLOCK];
  trm_transform_job job = {.out = taps[0], .out_stride = CHANNEL_BLOCK};
  for (int64_t first = task * in, end = first + in; first < end; first += CHANNEL_BLOCK) {
    for (int64_t i = 0; i < t->points; i++) job.in[i] = (const float *)call->io->in[0] + i * plane + first;
    job.count = TRM_MIN(CHANNEL_BLOCK, end - first);
    t->transforms->to_weights(&job);
    float *out = (float *)call->io->out[0] + first * TAPS;
    for (int64_t i = 0; i < job.count; i++) {
      _Pragma("GCC unroll 9") for (int tap = 0; tap < TAPS; tap++) out[i * TAPS + tap] = taps[tap][i];
    }
  }
}

static void evaluate_weight_gradient(const trm_op *op, const trm_buffers *io) {
  const tiling *t = op->params;
  trm_parallel((int)t->threads, op->outputs.at[0]->type.dims[0], finish_weights, &(invocation){op, io});
}

/* Roughly, cycles for each vector of weights: the products or else the wait for the weights to come
 * from memory, then the transforms of the weights and of the pixels. Size 0 is the plain way. */
static double cost(const tiling *t, int64_t in, int64_t out, bool has_static_weights) {
  double pixels = (double)(t->images * t->height * t->width), tiles = (double)t->tiles;
  double preparing = has_static_weights ? 0 : 24;
  if (!t->size) return TAPS * (TRM_MAX(pixels, 16) + preparing);
  return (double)t->points * (TRM_MAX(tiles, 16) + preparing + 16 * tiles * (1 / (double)in + 1 / (double)out));
}

static tiling choose_tiling(const trm_program *program, const trm_type *image, const int64_t *taps,
                            int64_t out, const trm_conv_params *p, bool has_static_weights) {
  tiling best = {0};
  int64_t in = image->dims[image->rank - 1];
  if (image->dtype != TRM_FLOAT32 || image->rank != 5 || p->groups > 1 || in % 16 || out % 16 ||
      TRM_MIN(in, out) < FEWEST_CHANNELS || trm_is_disabled(program, "winograd"))
    return best;
  for (int i = 0; i < 2; i++)
    if (taps[i] != 3 || p->strides[i] != 1 || p->dilations[i] != 1) return best;
  best.images = image->dims[0];
  best.height = image->dims[1] + p->before[0] + p->after[0] - 2;
  best.width = image->dims[2] + p->before[1] + p->after[1] - 2;
  best.threads = program->threads;
  for (int64_t size = 2; size <= 4; size += 2) {
    tiling t = best;
    t.transforms = &trm_host_target()->isa->winograd[size / 4];
    t.size = size;
    t.points = (size + 2) * (size + 2);
    t.rows = trm_ceil_div(t.height, size);
    t.columns = trm_ceil_div(t.width, size);
    t.tiles = t.images * t.rows * t.columns;
    if (cost(&t, in, out, has_static_weights) < 0.9 * cost(&best, in, out, has_static_weights)) best = t;
  }
  return best;
}

static trm_tensor *image_tiles(trm_builder *b, trm_tensor *image, const tiling *t, const trm_conv_params *p) {
  return tiles_of(b, image, (tiles_params){*t, t->transforms->of_image, .side = t->size + 2, .top = p->before[0], .left = p->before[1]});
}

trm_tensor *trm_winograd_convolve(trm_builder *b, const trm_program *program, trm_tensor *image,
                                  trm_tensor *w, const trm_conv_params *p, bool has_static_weights) {
  int64_t out = w->type.dims[w->type.rank - 1];
  tiling t = choose_tiling(program, &image->type, &w->type.dims[1], out, p, has_static_weights);
  if (!t.size) return NULL;
  trm_tensor *tiles = image_tiles(b, image, &t, p);
  trm_tensor *products = trm_packed_product(b, tiles, packed_weights(b, w, &t), out, program->threads);
  result_head head = {{"winograd", out, t.images * t.rows, program->threads,
                       (size_t)(t.size * t.size * out) * sizeof(float), 0, finish_tile_row}, t};
  trm_type result = {TRM_FLOAT32, 5, {t.images, t.height, t.width, 1, out}};
  return trm_emit_primitive(b, &trm_head_def, TRM_LIST(products), &head, sizeof head, &result);
}

trm_tensor *trm_winograd_weight_gradient(trm_builder *b, const trm_program *program,
                                         trm_tensor *image, trm_tensor *dy, const trm_type *w,
                                         const trm_conv_params *p) {
  static const trm_op_def def = {"WinogradWeightGradient", .evaluate = evaluate_weight_gradient};
  tiling t = choose_tiling(program, &image->type, &w->dims[2], w->dims[0], p, false);
  if (!t.size) return NULL;
  dy = tiles_of(b, dy, (tiles_params){t, t.transforms->of_gradient, .side = t.size});
  trm_tensor *products = trm_matmul(b, trm_swap_axes(b, dy, 1, 2), image_tiles(b, image, &t, p));
  return trm_emit_primitive(b, &def, TRM_LIST(products), &t, sizeof t, w);
}
