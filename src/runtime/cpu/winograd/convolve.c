/* A task is a block of tiles by some panels of output channels. */
#include <math.h>

#include "base/pool.h"
#include "runtime/cpu/winograd/heads.h"

enum {
  WEIGHT_ROWS = 16,  /* Input channels whose weights are gathered together. */
  SHALLOW = 32,      /* The depth of a block whose weights a task transforms by itself. */
  BLOCK_EIGHTHS = 5, /* Of the level 2 cache, for a block's pixels and sums. */
  /* The error of every result in a tile is up to about 2e-5 of the largest, taking each pixel as
   * the sum of its channels' magnitudes. So they may differ by this factor at most. */
  WIDEST_SPREAD = 32,
};

enum { IMAGE, WEIGHTS, PREPARED_WEIGHTS }; /* The head's inputs. */

typedef trm_winograd_weights weights;
typedef trm_winograd_head convolution;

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
  float *out = (float *)call->io->out[0] + panel * trm_panel_floats(w) +
               first * trm_panel_width(&w->panels, panel);
  transform_weights(out, w->panels.rows, w, call->io->in[0], panel, (trm_span){first, WEIGHT_ROWS});
}

static void evaluate_weights(const trm_operation *op, const trm_buffers *io) {
  const weights *w = op->params;
  trm_parallel(op->threads, w->panels.count * w->panels.rows / WEIGHT_ROWS, prepare_rows,
               &(weights_call){w, io});
}

const trm_routine trm_winograd_weights_routine = {"WinogradWeights", evaluate_weights};

/* The head. */

/* The part of a tile that is in the result. */
typedef struct {
  int64_t corner, height, width;
} patch;

static int64_t pixels_within(const trm_tiling *t, int64_t room) {
  return room >= t->size * t->dilation ? t->size : trm_ceil_div(room, t->dilation);
}

static patch patch_of(const trm_tiling *t, int64_t tile) {
  trm_corner at = trm_corner_of(t, tile);
  return (patch){(at.image * t->height + at.top) * t->width + at.left,
                 pixels_within(t, t->height - at.top), pixels_within(t, t->width - at.left)};
}

static void finish_patch(const trm_head_call *call, const trm_tiling *t, patch place, float *pixels,
                         trm_span columns) {
  int64_t neighbours = t->dilation == 1 ? place.width : 1;
  for (int64_t y = 0; y < place.height; y++)
    for (int64_t x = 0; x < place.width; x += neighbours)
      trm_finish_tile(call, pixels + (y * t->size + x) * columns.count, columns.count,
                      place.corner + (y * t->width + x) * t->dilation, neighbours, columns.first,
                      columns.count);
}

/* Whether the results are finite, and none is so small that the errors of another could swamp it.
 */
static bool is_sound(const convolution *c, patch place, const float *pixels, int64_t width) {
  int64_t size = c->w.t.size;
  float magnitudes[4 * 4], total = 0, largest = 0, least = INFINITY;
  c->w.panels.isa->magnitudes(magnitudes, size * size, pixels, width, width);
  for (int64_t i = 0; i < size * size; i++) {
    total += magnitudes[i];
    largest = TRM_MAX(largest, magnitudes[i]);
  }
  for (int64_t y = 0; y < place.height; y++)
    for (int64_t x = 0; x < place.width; x++) least = TRM_MIN(least, magnitudes[y * size + x]);
  return isfinite(total) && largest <= WIDEST_SPREAD * least;
}

/* A row for each pixel of the tile, with its window in WEIGHT_ROWS channels, ordered as weights
 * are.
 */
static void gather_windows(float *out, const trm_head_call *call, int64_t tile, int64_t channel) {
  const convolution *c = (const convolution *)call->head;
  const trm_tiling *t = &c->w.t;
  float square[6][6][WEIGHT_ROWS] = {0};
  for (int64_t y = 0; y < c->squares.side; y++)
    for (int64_t x = 0; x < c->squares.side; x++)
      trm_copy_square_pixel(square[y][x], t, &c->squares, call->in[IMAGE], tile, y, x,
                            (trm_span){channel, WEIGHT_ROWS});
  for (int64_t i = 0; i < t->size * t->size; i++, out += WEIGHT_ROWS * TRM_TAPS)
    for (int tap = 0; tap < TRM_TAPS; tap++) {
      const float *values = square[i / t->size + tap / 3][i % t->size + tap % 3];
      for (int j = 0; j < WEIGHT_ROWS; j++) out[j * TRM_TAPS + tap] = values[j];
    }
}

/* `sums` has room for the results. */
static void convolve_directly(const trm_head_call *call, const int64_t *tiles, int count,
                              int64_t panel, trm_span columns, float *sums) {
  const convolution *c = (const convolution *)call->head;
  const weights *w = &c->w;
  enum { DEPTH = WEIGHT_ROWS * TRM_TAPS };
  _Alignas(64) float taps[DEPTH * TRM_MOST_PANEL_COLUMNS], windows[4 * 4 * DEPTH];
  int64_t pixels = w->t.size * w->t.size, each = pixels * columns.count;
  trm_point_products p = {
      .a = windows, .b = taps, .rows = pixels, .depth = DEPTH, .width = columns.count};
  for (int64_t channel = 0; channel < w->panels.rows; channel += WEIGHT_ROWS) {
    trm_pack_rows(taps, &w->source, &w->stack, call->in[WEIGHTS], 0, panel, channel * TRM_TAPS,
                  DEPTH);
    p.accumulates = channel > 0;
    for (int i = 0; i < count; i++) {
      gather_windows(windows, call, tiles[i], channel);
      p.c = sums + i * each;
      trm_multiply_points(w->panels.isa, 1, &p);
    }
  }
  for (int i = 0; i < count; i++)
    finish_patch(call, &w->t, patch_of(&w->t, tiles[i]), sums + i * each, columns);
}

static void finish_panel(const trm_head_call *call, float *sums, trm_span tiles, int64_t panel) {
  const convolution *c = (const convolution *)call->head;
  const trm_tiling *t = &c->w.t;
  _Alignas(64) float pixels[4 * 4 * TRM_MOST_PANEL_COLUMNS];
  trm_span columns = {panel * c->w.panels.width, trm_panel_width(&c->w.panels, panel)};
  int64_t width = columns.count, plane = trm_plane_of(tiles.count, width);
  int64_t spoilt[TRM_MOST_BLOCK_ROWS];
  int spoilt_count = 0;
  trm_transform_job job = {.out = pixels, .out_stride = width, .count = width};
  for (int64_t i = 0; i < tiles.count; i++) {
    for (int64_t point = 0; point < t->points; point++)
      job.in[point] = sums + point * plane + i * width;
    t->transforms->to_result(&job);
    patch place = patch_of(t, tiles.first + i);
    if (is_sound(c, place, pixels, width))
      finish_patch(call, t, place, pixels, columns);
    else
      spoilt[spoilt_count++] = tiles.first + i;
  }
  if (spoilt_count) convolve_directly(call, spoilt, spoilt_count, panel, columns, sums);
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
    trm_prefetch_square(t, &c->squares, o->call->in[IMAGE], o->next_tile + i, row,
                        o->next_channels);
  if (!o->columns.count || !o->call->prefetches || t->dilation > 1) return;
  patch place = patch_of(t, o->tiles.first + i);
  if (row < place.height)
    trm_prefetch_tile(o->call, place.corner + row * t->width, place.width, o->columns.first,
                      o->columns.count);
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
        trm_transform_squares(scratch, t, &c->squares, call->in[IMAGE], tiles, channels);
      if (c->is_prepared)
        p.b = (const float *)call->in[PREPARED_WEIGHTS] + panel * trm_panel_floats(&c->w);
      else
        transform_weights(scratch + c->weights_offset, channels.count, &c->w, call->in[WEIGHTS],
                          panel, channels);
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
      trm_multiply_points(panels->isa, t->points, &p);
    }
    finish_panel(call, p.c, tiles, panel);
  }
}

static void arrange(trm_head *head, int thread_count) {
  convolution *c = (convolution *)head;
  trm_tiling *t = &c->w.t;
  const trm_panels *panels = &c->w.panels;
  int64_t threads = head->threads = thread_count;
  trm_count_tiles(t);
  head->flops = 2 * (double)(t->points * t->tiles * panels->rows * panels->columns);
  c->depth = c->is_prepared ? panels->rows : SHALLOW;
  int64_t fitting =
      trm_floats_in_eighths(BLOCK_EIGHTHS) / t->points / (c->depth + panels->width) / 6 * 6;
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

const trm_head_kind trm_winograd_kind = {"winograd", sizeof(convolution), arrange, run_task};
