/* A task is a block of tiles by some panels of output channels. */
#include "backend/cpu/winograd/tiling.h"
#include "backend/cpu/winograd/winograd.h"
#include "base/pool.h"

enum {
  WEIGHT_ROWS = 16,          /* Input channels whose weights are gathered together. */
  SHALLOW = 32,              /* The depth of a block whose weights a task transforms by itself. */
  BLOCK_FLOATS = 150 * 1024, /* Of a block's pixels and sums, to stay in the level 2 cache. */
};

typedef struct {
  trm_tiling t;
  trm_stack stack; /* One matrix, with a row for each tap of each input channel. */
  trm_panels source, panels;
  int64_t threads;
} weights;

/* Fills `rows` of a block that is `depth` rows deep and starts at `out`. */
static void transform_weights(float *out, int64_t depth, const weights *w, const float *data,
                              int64_t panel, trm_span rows) {
  _Alignas(64) float taps[WEIGHT_ROWS * TRM_TAPS * TRM_MOST_PANEL_COLUMNS];
  int64_t width = trm_panel_width(&w->panels, panel);
  trm_transform_job job = {.out = out, .out_stride = trm_plane_of(depth, width), .count = width};
  for (int64_t first = rows.first; first < rows.first + rows.count; first += WEIGHT_ROWS) {
    trm_pack_rows(taps, &w->source, &w->stack, data, 0, panel, first * TRM_TAPS,
                  WEIGHT_ROWS * TRM_TAPS);
    for (int64_t row = 0; row < WEIGHT_ROWS; row++, job.out += width) {
      for (int tap = 0; tap < TRM_TAPS; tap++) job.in[tap] = taps + (row * TRM_TAPS + tap) * width;
      w->t.transforms->of_weights(&job);
    }
  }
}

/* WinogradWeights(w): a block of all input channels for each panel. */

static int64_t panel_floats(const weights *w) {
  return w->t.points * trm_plane_of(w->panels.rows, w->panels.width);
}

typedef struct {
  const weights *w;
  const trm_buffers *io;
} weights_call;

static void prepare_rows(const void *context, int64_t task, int thread) {
  (void)thread;
  const weights_call *call = context;
  const weights *w = call->w;
  int64_t blocks = w->panels.rows / WEIGHT_ROWS, panel = task / blocks,
          first = task % blocks * WEIGHT_ROWS;
  float *out = (float *)call->io->out[0] + panel * panel_floats(w) +
               first * trm_panel_width(&w->panels, panel);
  transform_weights(out, w->panels.rows, w, call->io->in[0], panel, (trm_span){first, WEIGHT_ROWS});
}

static void evaluate_weights(const trm_op *op, const trm_buffers *io) {
  const weights *w = op->params;
  trm_parallel((int)w->threads, w->panels.count * w->panels.rows / WEIGHT_ROWS, prepare_rows,
               &(weights_call){w, io});
}

static trm_tensor *prepared(trm_builder *b, trm_tensor *source, const weights *w) {
  static const trm_op_def def = {"WinogradWeights", .evaluate = evaluate_weights};
  trm_type result = {TRM_FLOAT32, 2, {w->panels.count, panel_floats(w)}};
  return trm_emit_primitive(b, &def, TRM_LIST(source), w, sizeof *w, &result);
}

/* The head. */

typedef struct {
  trm_head head;
  weights w;
  trm_squares squares;
  int64_t blocks, groups, depth, is_prepared;
  int64_t sums_offset, weights_offset; /* In a thread's scratch, in floats, after the pixels. */
} convolution;

static void finish_panel(const trm_head_call *call, const trm_tiling *t, const float *sums,
                         trm_span tiles, trm_span columns) {
  _Alignas(64) float pixels[4 * 4 * TRM_MOST_PANEL_COLUMNS];
  int64_t width = columns.count, plane = trm_plane_of(tiles.count, width);
  trm_transform_job job = {.out = pixels, .out_stride = width, .count = width};
  for (int64_t i = 0; i < tiles.count; i++) {
    int64_t tile = tiles.first + i, row = tile / t->columns;
    int64_t top = row % t->rows * t->size, left = tile % t->columns * t->size;
    int64_t corner = (row / t->rows * t->height + top) * t->width + left;
    for (int64_t point = 0; point < t->points; point++)
      job.in[point] = sums + point * plane + i * width;
    t->transforms->to_result(&job);
    for (int64_t y = 0; y < t->size && top + y < t->height; y++)
      trm_finish_tile(call, pixels + y * t->size * width, width, corner + y * t->width,
                      TRM_MIN(t->size, t->width - left), columns.first, width);
  }
}

/* What the next steps of a task will need. */
typedef struct {
  const trm_head_call *call;
  trm_span tiles, columns; /* To be finished. There may be no columns. */
  int64_t next_tile;
  trm_span next_channels; /* To be transformed. */
} outlook;

static void look_ahead(const void *context, int64_t index) {
  const outlook *o = context;
  const convolution *c = (const convolution *)o->call->head;
  const trm_tiling *t = &c->w.t;
  int64_t i = index >> t->size / 2, row = index & (t->size - 1);
  if (o->next_channels.count)
    trm_prefetch_square(t, &c->squares, o->call->in[0], o->next_tile + i, row, o->next_channels);
  if (!o->columns.count || !o->call->prefetches) return;
  uint32_t tile = (uint32_t)(o->tiles.first + i), band = tile / (uint32_t)t->columns,
           image = band / (uint32_t)t->rows;
  int64_t y = (band - image * t->rows) * t->size + row, left = (tile - band * t->columns) * t->size;
  if (y < t->height)
    trm_prefetch_tile(o->call, (image * t->height + y) * t->width + left,
                      TRM_MIN(t->size, t->width - left), o->columns.first, o->columns.count);
}

static void run_task(const void *context, int64_t task, int thread) {
  const trm_head_call *call = context;
  const convolution *c = (const convolution *)call->head;
  const trm_tiling *t = &c->w.t;
  const trm_panels *panels = &c->w.panels;
  float *scratch = (float *)(call->scratch + (size_t)thread * c->head.scratch_bytes);
  trm_span tiles = trm_part_of((trm_span){0, t->tiles}, task % c->blocks, c->blocks);
  trm_span group = trm_part_of((trm_span){0, panels->count}, task / c->blocks, c->groups);
  trm_point_products p = {scratch,
                          scratch + c->weights_offset,
                          scratch + c->sums_offset,
                          tiles.count,
                          .prefetches_b = c->is_prepared,
                          .errand = look_ahead,
                          .errands = tiles.count * t->size};
  for (int64_t panel = group.first; panel < group.first + group.count; panel++) {
    p.width = trm_panel_width(panels, panel);
    for (int64_t first = 0; first < panels->rows; first += c->depth) {
      trm_span channels = {first, TRM_MIN(c->depth, panels->rows - first)};
      if (panel == group.first || c->depth < panels->rows)
        trm_transform_squares(scratch, t, &c->squares, call->in[0], tiles, channels);
      if (c->is_prepared)
        p.b = (const float *)call->in[1] + panel * panel_floats(&c->w);
      else
        transform_weights(scratch + c->weights_offset, channels.count, &c->w, call->in[1], panel,
                          channels);
      int64_t end = first + channels.count;
      bool is_last = end == panels->rows,
           moves_on = is_last && panel + 1 == group.first + group.count;
      p.context = &(outlook){
          call,
          tiles,
          {panel * panels->width, is_last ? p.width : 0},
          tiles.first + moves_on * tiles.count,
          {is_last ? 0 : end, moves_on ? c->depth : TRM_MIN(c->depth, panels->rows - end)}};
      p.depth = channels.count;
      p.accumulates = first > 0;
      trm_multiply_points(panels->isa, t, &p);
    }
    finish_panel(call, t, p.c, tiles, (trm_span){panel * panels->width, p.width});
  }
}

/* Weights that change, and that few blocks use, are transformed by each. */
static void choose_blocks(convolution *c, bool has_static_weights) {
  const trm_tiling *t = &c->w.t;
  const trm_panels *panels = &c->w.panels;
  int64_t threads = c->head.threads;
  c->is_prepared = has_static_weights || t->tiles > 128;
  c->depth = c->is_prepared ? panels->rows : SHALLOW;
  int64_t fitting = BLOCK_FLOATS / t->points / (c->depth + panels->width) / 6 * 6;
  c->blocks = trm_ceil_div(t->tiles, c->is_prepared ? TRM_MIN(TRM_MAX(fitting, 24), 48) : 64);
  c->groups = c->is_prepared && c->blocks >= 2 * threads ? 1 : TRM_MIN(threads, panels->count);
  if (!c->is_prepared) c->groups = panels->count;
  while (c->blocks * c->groups % threads && c->blocks * c->groups < 16 * threads &&
         t->tiles / c->blocks > 6)
    c->blocks++;
  int64_t rows = trm_ceil_div(t->tiles, c->blocks);
  c->sums_offset = t->points * trm_plane_of(rows, c->depth);
  c->weights_offset = c->sums_offset + t->points * trm_plane_of(rows, panels->width);
  int64_t own = c->is_prepared ? 0 : t->points * trm_plane_of(c->depth, panels->width);
  c->head.scratch_bytes = (size_t)(c->weights_offset + own) * sizeof(float);
  c->head.tasks = c->blocks * c->groups;
}

trm_tensor *trm_winograd_convolve(trm_builder *b, const trm_program *program, trm_tensor *image,
                                  trm_tensor *w, const trm_conv_params *p,
                                  bool has_static_weights) {
  int64_t in = w->type.dims[w->type.rank - 2], out = w->type.dims[w->type.rank - 1];
  trm_tiling t =
      trm_choose_tiling(program, &image->type, &w->type.dims[1], out, p, has_static_weights);
  if (!t.size) return NULL;
  convolution c = {{"winograd", out, .threads = program->threads,
                    .flops = 2 * (double)(t.points * t.tiles * in * out), .run = run_task},
                   {t, .source = trm_panels_for(in * TRM_TAPS, out),
                    .panels = trm_panels_for(in, out), .threads = program->threads},
                   {t.transforms->of_image, t.size + 2, p->before[0], p->before[1]}};
  choose_blocks(&c, has_static_weights);
  image = trm_cut_into_squares(b, image, &c.squares);
  w = trm_stack_of(trm_reshape(b, trm_move_axis(b, w, 3, 1), TRM_DIMS(1, in * TRM_TAPS, out)),
                   &c.w.stack);
  trm_type result = {TRM_FLOAT32, 5, {t.images, t.height, t.width, 1, out}};
  return trm_emit_primitive(b, &trm_head_def,
                            TRM_LIST(image, c.is_prepared ? prepared(b, w, &c.w) : w), &c, sizeof c,
                            &result);
}
