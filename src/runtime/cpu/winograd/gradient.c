/* The gradient of the weights, as [parts * out, in * taps]. A task sums over one part of the tiles,
 * for a block of output channels by a panel of input channels. */
#include <math.h>
#include <string.h>

#include "runtime/cpu/winograd/heads.h"

enum { DEPTH = TRM_WINOGRAD_GRADIENT_DEPTH, BLOCK_VECTORS = 4, VECTOR = 16 };
/* How much larger than a tap the sums that went into it may be. Ordinary data stay below a tenth.
 */
enum { WORST_CANCELLATION = 512 };

typedef trm_winograd_gradient_head weight_gradient;

/* The taps of a block lie as its sums do: a matrix of [out, in] for each. */
static void transform_sums(float *taps, const trm_tiling *t, const float *sums, int64_t out,
                           int64_t in) {
  int64_t plane = trm_plane_of(out, in);
  trm_transform_job job = {.out_stride = plane, .count = out * in};
  job.out = taps;
  for (int64_t point = 0; point < t->points; point++) job.in[point] = sums + point * plane;
  t->transforms->to_weights(&job);
}

/* Whether the taps are finite, and none is the small difference of huge sums, as when a huge pixel
 * meets a gradient of zero. Every pixel shows in the first, second or last point along each axis.
 */
static bool is_sound(const weight_gradient *g, const float *taps, const float *sums, int64_t out,
                     int64_t in) {
  int64_t side = g->t.size + 2, plane = trm_plane_of(out, in), telling[] = {0, 1, side - 1};
  float of_taps[TRM_TAPS], of_sums[TRM_TAPS], total = 0, largest = 0, least = INFINITY;
  g->panels.isa->magnitudes(of_taps, TRM_TAPS, taps, plane, out * in);
  for (int i = 0; i < TRM_TAPS; i++) {
    const float *point = sums + (telling[i / 3] * side + telling[i % 3]) * plane;
    g->panels.isa->magnitudes(&of_sums[i], 1, point, 0, out * in);
    total += of_taps[i];
    largest = TRM_MAX(largest, of_sums[i]);
    least = TRM_MIN(least, of_taps[i]);
  }
  return isfinite(total) && largest <= WORST_CANCELLATION * least;
}

/* A product for each tap, over the pixels of one tile at a time. */
static void sum_directly(float *taps, const trm_head_call *call, trm_span tiles, trm_span out,
                         trm_span in) {
  const weight_gradient *g = (const weight_gradient *)call->head;
  const trm_tiling *t = &g->t;
  _Alignas(64) float dy[4 * 4 * BLOCK_VECTORS * VECTOR], x[4 * 4 * TRM_MOST_PANEL_COLUMNS];
  trm_point_products p = {.a = dy,
                          .b = x,
                          .rows = out.count,
                          .width = in.count,
                          .transposes_a = true,
                          .accumulates = true};
  int64_t plane = trm_plane_of(out.count, in.count);
  memset(taps, 0, (size_t)(TRM_TAPS * plane) * sizeof *taps);
  for (int64_t tile = tiles.first; tile < tiles.first + tiles.count; tile++)
    for (int tap = 0; tap < TRM_TAPS; tap++) {
      p.depth = 0;
      for (int64_t i = 0; i < t->size * t->size; i++) {
        int64_t row = i / t->size, column = i % t->size;
        if (trm_copy_square_pixel(dy + p.depth * out.count, t, &g->gradient, call->in[1], tile, row,
                                  column, out))
          trm_copy_square_pixel(x + p.depth++ * in.count, t, &g->image, call->in[0], tile,
                                row + tap / 3, column + tap % 3, in);
      }
      p.c = taps + tap * plane;
      trm_multiply_points(g->panels.isa, 1, &p);
    }
}

static void finish_rows(const trm_head_call *call, const float *taps, trm_span rows,
                        trm_span channels) {
  _Alignas(64) float row[TRM_MOST_PANEL_COLUMNS][TRM_TAPS];
  int64_t width = channels.count, plane = trm_plane_of(rows.count, width);
  for (int64_t i = 0; i < rows.count; i++, taps += width) {
    for (int64_t j = 0; j < width; j++) {
      _Pragma("GCC unroll 9") for (int tap = 0; tap < TRM_TAPS; tap++) row[j][tap] =
          taps[tap * plane + j];
    }
    trm_finish_tile(call, row[0], 0, rows.first + i, 1, channels.first * TRM_TAPS,
                    width * TRM_TAPS);
  }
}

/* What the next step of a task will need: more tiles, or else the rows that it finishes. */
typedef struct {
  const trm_head_call *call;
  trm_span tiles, in, out;
  int64_t first_row;
} outlook;

static void look_ahead(const void *context, int64_t index) {
  const outlook *o = context;
  const weight_gradient *g = (const weight_gradient *)o->call->head;
  if (!o->tiles.count) {
    trm_prefetch_tile(o->call, o->first_row + index / TRM_TAPS, 1,
                      o->in.first * TRM_TAPS + index % TRM_TAPS * o->in.count, o->in.count);
    return;
  }
  int64_t tile = o->tiles.first + (index >> g->t.size / 2), row = index & (g->t.size - 1);
  trm_prefetch_square(&g->t, &g->image, o->call->in[0], tile, row, o->in);
  trm_prefetch_square(&g->t, &g->gradient, o->call->in[1], tile, row, o->out);
}

static void run_task(const void *context, int64_t task, int thread) {
  const trm_head_call *call = context;
  const weight_gradient *g = (const weight_gradient *)call->head;
  float *scratch = (float *)(call->scratch + (size_t)thread * g->head.scratch_bytes);
  int64_t panel = task % g->panels.count, block = task / g->panels.count % g->blocks;
  int64_t part = task / g->panels.count / g->blocks;
  trm_span in = {panel * g->panels.width, trm_panel_width(&g->panels, panel)};
  trm_span vectors = trm_part_of((trm_span){0, g->out / VECTOR}, block, g->blocks);
  trm_span out = {vectors.first * VECTOR, vectors.count * VECTOR};
  trm_span all = trm_part_of((trm_span){0, g->t.tiles}, part, g->parts);
  trm_point_products p = {
      scratch,           scratch + g->image_offset, scratch + g->sums_offset, out.count,
      .width = in.count, .transposes_a = true,      .errand = look_ahead};
  for (int64_t i = 0, count = trm_ceil_div(all.count, DEPTH); i < count; i++) {
    trm_span tiles = trm_part_of(all, i, count);
    trm_transform_squares(scratch, &g->t, &g->gradient, call->in[1], tiles, out);
    trm_transform_squares(scratch + g->image_offset, &g->t, &g->image, call->in[0], tiles, in);
    outlook next = {call, i + 1 < count ? trm_part_of(all, i + 1, count) : (trm_span){0}, in, out,
                    part * g->out + out.first};
    p.context = &next;
    p.errands = next.tiles.count ? next.tiles.count * g->t.size : out.count * TRM_TAPS;
    p.depth = tiles.count;
    p.accumulates = i > 0;
    trm_multiply_points(g->panels.isa, g->t.points, &p);
  }
  float *taps = scratch; /* The transformed pixels, which take more room, are done with. */
  transform_sums(taps, &g->t, p.c, out.count, in.count);
  if (!is_sound(g, taps, p.c, out.count, in.count)) sum_directly(taps, call, all, out, in);
  finish_rows(call, taps, (trm_span){part * g->out + out.first, out.count}, in);
}

static void arrange(trm_head *head, int threads) {
  head->threads = threads;
  weight_gradient *g = (weight_gradient *)head;
  trm_count_tiles(&g->t);
  head->flops = 2 * (double)(g->t.points * g->t.tiles * g->panels.columns * g->out);
}

const trm_head_kind trm_winograd_gradient_kind = {"winograd-gradient", sizeof(weight_gradient),
                                                  arrange, run_task};

/* The number of parts is a size of the result. Each needs tiles, so symbolic sizes get one. */
void trm_start_winograd_gradient(weight_gradient *g, int64_t threads) {
  int64_t rows = BLOCK_VECTORS * VECTOR, width = g->panels.width;
  g->blocks = trm_ceil_div(g->out, rows);
  int64_t each = g->blocks * g->panels.count;
  g->parts = 1;
  while (!trm_holds_symbols(&g->t, sizeof g->t) && g->parts * each % threads &&
         g->parts * each < 8 * threads && g->t.tiles / g->parts > 2 * DEPTH)
    g->parts++;
  g->head.tasks = g->parts * each;
  g->image_offset = g->t.points * trm_plane_of(DEPTH, rows);
  g->sums_offset = g->image_offset + g->t.points * trm_plane_of(DEPTH, width);
  g->head.scratch_bytes =
      (size_t)(g->sums_offset + g->t.points * trm_plane_of(rows, width)) * sizeof(float);
}
