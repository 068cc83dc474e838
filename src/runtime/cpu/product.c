/* Blocking a product for the caches and the threads. A task is a block of rows by some panels. */
#include "runtime/cpu/product.h"

#include <stdlib.h>

enum {
  MOST_ROWS = 256,    /* In a task. Fewer if... */
  PACKED_ROWS = 144,  /* ...its block of `a` is copied, or... */
  STREAMED_ROWS = 48, /* ...all of `b` stays in the cache, and the rows pass by it. */
  MOST_PANELS = 8,    /* In a task. */
  PANEL_EIGHTHS = 2,  /* Of the level 2 cache, for a block of one panel. */
  PACKED_DEPTH = 256, /* Of a block of `a` that is copied. */
  MOST_SEGMENTS = 160,
  MOST_UNDECODED_ROWS = 4, /* Each decodes the codes for itself. More share a decoded copy. */

  SHARED_WORK = 1 << 19, /* Multiplications that are worth waking other threads. */
};

typedef trm_product_head product;

typedef struct {
  const product *p;
  const trm_head_call *call;
  float *scratch;
  const trm_tiles *tiles;
  int64_t matrix, first_row, rows, first_panel;
  int64_t result_row, start, end; /* The last two are along the depth. */
  int64_t row_offsets[MOST_ROWS + TRM_MOST_TILE_ROWS];
  trm_segment segments[MOST_SEGMENTS + 2];
  trm_tile_job job;
  int64_t end_panel;
} task;

static int64_t depth_of(const product *p) { return p->panels.rows * p->types.steps_a_row; }

static bool decodes(const product *p) { return p->types.decoder && p->m > MOST_UNDECODED_ROWS; }

/* Whether each task makes float32 panels of `b` in its scratch. */
static bool copies_b(const product *p) { return p->packs_b || decodes(p); }

static const trm_tiles *tiles_of(const product *p) {
  return decodes(p) ? &p->panels.isa->tiles[TRM_SINGLES] : p->types.tiles;
}

static struct trm_run last_run(const trm_view *view) {
  return view->rank ? view->run[view->rank - 1] : (struct trm_run){1, 1};
}

static void point_at_a(task *t, int64_t first, int64_t depth) {
  const product *p = t->p;
  struct trm_run run = last_run(&p->a.columns);
  t->job.a = (const char *)t->call->in[TRM_PRODUCT_A] +
             trm_view_position(&p->a.batch, t->matrix) * p->types.a_bytes;
  t->job.a_step = run.stride;
  t->job.segment_count = 0;
  for (int64_t k = first, length; k < first + depth; k += length) {
    length = TRM_MIN(run.size - k % run.size, first + depth - k);
    t->segments[t->job.segment_count++] =
        (trm_segment){trm_view_position(&p->a.columns, k), length};
  }
}

static int64_t packed_a_width(const product *p, int64_t rows) {
  int64_t lanes = p->panels.isa->lanes;
  return (trm_ceil_div(rows, lanes) | 1) * lanes; /* Odd, so that it uses all sets of the cache. */
}

/* Copies the block as [depth][rows]. */
static void pack_a(task *t, int64_t first, int64_t depth) {
  const product *p = t->p;
  int64_t steps[PACKED_DEPTH], width = packed_a_width(p, t->rows);
  float *packed = t->scratch + p->a_offset;
  trm_view_positions(&p->a.rows, t->first_row, t->rows, t->row_offsets);
  trm_view_positions(&p->a.columns, first, depth, steps);
  p->panels.isa->pack[TRM_SINGLES](
      packed, width,
      (const float *)t->call->in[TRM_PRODUCT_A] + trm_view_position(&p->a.batch, t->matrix), steps,
      depth, t->row_offsets, t->rows);
  for (int64_t i = 0; i < t->rows; i++) t->row_offsets[i] = i;
  t->job.a = packed;
  t->job.a_step = width;
  t->job.segment_count = 1;
  t->segments[0] = (trm_segment){0, depth};
}

static void point_at_scales(task *t, int64_t panel, int64_t first) {
  const product *p = t->p;
  const void *const *in = t->call->in;
  trm_panels blocks = p->panels;
  blocks.rows = depth_of(p) / p->types.block;
  int64_t at = trm_panel_offset(&blocks, t->matrix, panel, first / p->types.block);
  t->job.scales = (const float *)in[TRM_PRODUCT_SCALES] + at;
  t->job.biases = p->types.has_biases ? (const float *)in[TRM_PRODUCT_BIASES] + at : NULL;
  t->job.block = p->types.block;
  t->job.zero = (float)p->types.zero;
  if (p->types.decoder) return;
  int64_t chunk = TRM_MIN(p->types.block, TRM_MOST_CHUNK_CODES);
  t->job.chunks_in_row = depth_of(p) / chunk;
  at = (t->matrix * p->m + t->first_row) * t->job.chunks_in_row + first / chunk;
  t->job.a_scales = (const float *)in[TRM_PRODUCT_A_SCALES] + at;
  t->job.a_sums = (const float *)in[TRM_PRODUCT_A_SUMS] + at;
}

/* Also points the job's prefetch at the block of `b` that follows this one. */
static void point_at_b(task *t, int64_t panel, int64_t first, int64_t depth) {
  const product *p = t->p;
  const trm_panels *panels = &p->panels;
  const char *source = t->call->in[TRM_PRODUCT_B];
  float *copy = t->scratch + p->b_offset;
  int64_t row = first / p->types.steps_a_row, rows = depth / p->types.steps_a_row;
  int64_t bytes = trm_float_bytes(panels->format);
  if (p->packs_b) {
    trm_pack_rows(copy, panels, &p->b, source, t->matrix, panel, row, rows);
  } else {
    t->job.b = source + trm_panel_offset(panels, t->matrix, panel, row) * bytes;
    t->job.prefetch = (uintptr_t)t->job.b + (uintptr_t)(rows * t->job.width * bytes);
  }
  if (p->types.block) point_at_scales(t, panel, first);
  if (decodes(p)) p->types.decoder->decode(copy, &t->job, depth);
  if (copies_b(p)) t->job.b = copy;
}

/* Memory that is about to be packed: a few cache lines for each step along the depth. Each tile
 * fetches one of them for all steps, since the processor foresees no such strides. */
typedef struct {
  uintptr_t start, step;
  int64_t lines;
} strip;

static strip strip_of(const void *data, int64_t bytes, int64_t start, const trm_view *along,
                      const trm_view *across, int64_t step, int64_t first, int64_t count) {
  if (along->rank != 1 || across->rank != 1 || across->run[0].stride != 1 ||
      step >= along->run[0].size)
    return (strip){0};
  uintptr_t stride = (uintptr_t)(along->run[0].stride * bytes);
  return (strip){(uintptr_t)data + (uintptr_t)((start + first) * bytes) + (uintptr_t)step * stride,
                 stride, trm_ceil_div(count * bytes, TRM_CACHE_LINE)};
}

/* What the task packs after this panel: of `b`, and after its last panel, of `a`. */
static void find_strips(const task *t, int64_t panel, int64_t first, strip out[2]) {
  const product *p = t->p;
  bool is_last = panel + 1 == t->end_panel;
  int64_t step = is_last ? first + p->depth : first;
  out[0] = out[1] = (strip){0};
  if (p->packs_b && p->types.steps_a_row == 1)
    out[0] = strip_of(t->call->in[TRM_PRODUCT_B], trm_float_bytes(p->panels.format),
                      trm_view_position(&p->b.batch, t->matrix), &p->b.rows, &p->b.columns, step,
                      (is_last ? t->first_panel : panel + 1) * p->panels.width, p->panels.width);
  if (p->packs_a && is_last)
    out[1] = strip_of(t->call->in[TRM_PRODUCT_A], sizeof(float),
                      trm_view_position(&p->a.batch, t->matrix), &p->a.columns, &p->a.rows, step,
                      t->first_row, t->rows);
}

static uintptr_t prefetch_step(const task *t, int64_t tiles) {
  const product *p = t->p;
  if (p->packs_b || tiles == 1 || !t->tiles->prefetch_step) return 0;
  /* Codes take fewer bytes than their decoded copy. */
  return t->tiles->prefetch_step(t->job.width, decodes(p) ? tiles * p->types.steps_a_row : tiles);
}

static void run_panel(task *t, int64_t panel, int64_t first, int64_t depth) {
  const product *p = t->p;
  const trm_panels *panels = &p->panels;
  trm_tile_job *job = &t->job;
  int64_t width = trm_panel_width(panels, panel), column = panel * panels->width;
  int64_t columns = TRM_MIN(width, panels->columns - column), row = t->result_row;
  int64_t tiles = trm_tiles_for(t->tiles, t->rows, panels->width,
                                p->fetches_b_ahead && t->tiles->prefetch_step);
  int64_t least = t->rows / tiles, longer = t->rows % tiles;
  bool is_direct = !t->call->code && columns == width, is_deep = p->depth < depth_of(p);
  bool finishes = !is_direct && first + depth == t->end;
  job->width = width;
  job->first_column = column;
  point_at_b(t, panel, first, depth);
  job->accumulates = first > t->start;
  job->c_stride = is_direct ? panels->columns : width;
  job->c = is_direct ? (float *)t->call->arguments[0] + row * panels->columns + column
           : is_deep ? t->scratch + (panel - t->first_panel) * p->rows * panels->width
                     : t->scratch;
  job->prefetch_step = prefetch_step(t, tiles);
  job->rows = t->row_offsets;
  strip strips[2];
  find_strips(t, panel, first, strips);
  for (int64_t tile = 0; tile < tiles; tile++) {
    int64_t rows = least + (tile < longer);
    if (finishes) trm_prefetch_tile(t->call, row, rows, column, columns);
    strip *next = &strips[!strips[0].lines];
    if (next->lines && (p->packs_b || tile >= tiles - next->lines)) {
      job->prefetch = next->start + (uintptr_t)--next->lines * TRM_CACHE_LINE;
      job->prefetch_step = next->step;
    } else if (p->packs_b) {
      job->prefetch = (uintptr_t)job->b;
      job->prefetch_step = 0;
    }
    t->tiles->by_rows[rows - 1](job);
    if (finishes) trm_finish_tile(t->call, job->c, width, row, rows, column, columns);
    if (is_direct || is_deep) job->c += rows * job->c_stride;
    job->rows += rows;
    row += rows;
    if (!job->a_scales) continue;
    job->a_scales += rows * job->chunks_in_row;
    job->a_sums += rows * job->chunks_in_row;
  }
}

/* At most `p->rows` rows of one matrix, by one group of panels. */
static void run_block(const trm_head_call *call, int thread, int64_t row, int64_t rows,
                      int64_t group) {
  const product *p = (const product *)call->head;
  task t;
  t.p = p;
  t.call = call;
  t.scratch = (float *)(call->scratch + (size_t)thread * p->head.scratch_bytes);
  bool is_small = p->types.small_tiles && p->types.small_tiles->rows &&
                  *(const bool *)call->in[TRM_PRODUCT_IS_SMALL];
  t.tiles = is_small ? p->types.small_tiles : tiles_of(p);
  t.result_row = row;
  t.matrix = p->part_depth ? 0 : row / p->m;
  t.start = row / p->m * p->part_depth;
  t.end = p->part_depth ? TRM_MIN(t.start + p->part_depth, depth_of(p)) : depth_of(p);
  t.first_row = row % p->m;
  t.rows = rows;
  t.first_panel = group * p->panel_group;
  t.job.segments = t.segments;
  t.job.a_scales = NULL;
  t.job.group_width = p->types.group_width;
  t.job.columns = p->panels.columns;
  if (!p->packs_a) trm_view_positions(&p->a.rows, t.first_row, t.rows, t.row_offsets);
  t.end_panel = TRM_MIN(t.first_panel + p->panel_group, p->panels.count);
  for (int64_t first = t.start; first < t.end; first += p->depth) {
    int64_t depth = TRM_MIN(p->depth, t.end - first);
    (p->packs_a ? pack_a : point_at_a)(&t, first, depth);
    for (int64_t panel = t.first_panel; panel < t.end_panel; panel++)
      run_panel(&t, panel, first, depth);
  }
}

static void run_task(const void *context, int64_t index, int thread) {
  const trm_head_call *call = context;
  const product *p = (const product *)call->head;
  if (p->part_depth) { /* In the order of memory. */
    run_block(call, thread, index % p->batch, 1, index / p->batch);
    return;
  }
  int64_t each = p->row_blocks * p->panel_groups, within = index % each;
  int64_t row = (p->rows_are_outer ? within / p->panel_groups : within % p->row_blocks) * p->rows;
  int64_t group = p->rows_are_outer ? within % p->panel_groups : within / p->row_blocks;
  run_block(call, thread, index / each * p->m + row, TRM_MIN(p->rows, p->m - row), group);
}

static void run_rows(const trm_head_call *call, int64_t first, int64_t end) {
  const product *p = (const product *)call->head;
  for (int64_t row = first, rows; row < end; row += rows) {
    int64_t left = TRM_MIN(end - row, p->m - row % p->m);
    rows = trm_ceil_div(left, trm_ceil_div(left, p->rows));
    for (int64_t group = 0; group < p->panel_groups; group++) run_block(call, 0, row, rows, group);
  }
}

/* The size of the fewest equal parts, each at most about `most` and a multiple of `unit`. */
static int64_t even_part(int64_t count, int64_t most, int64_t unit) {
  int64_t parts = trm_ceil_div(count, TRM_MAX(most / unit, 1) * unit);
  return TRM_MIN(trm_ceil_div(trm_ceil_div(count, parts), unit) * unit, count);
}

static void count_tasks(product *p) {
  p->row_blocks = trm_ceil_div(p->m, p->rows);
  p->panel_groups = trm_ceil_div(p->panels.count, p->panel_group);
  p->head.tasks = p->batch * p->row_blocks * p->panel_groups;
}

static bool is_balanced(const product *p) {
  int64_t threads = p->head.threads;
  bool is_even = p->head.tasks % threads == 0 && p->panels.count % p->panel_group == 0;
  return threads == 1 || p->head.tasks >= (is_even ? 2 : 8) * threads;
}

static void choose_blocks(product *p, int threads) {
  const trm_panels *panels = &p->panels;
  int64_t k = p->part_depth ? p->part_depth : depth_of(p), unit = tiles_of(p)->rows(panels->width);
  struct trm_run run = last_run(&p->a.columns);
  /* With few rows, reading `b` takes longer than multiplying. */
  double work =
      (double)p->batch * (double)TRM_MAX(p->m, 8) * (double)k * (double)panels->padded_columns;
  p->head.threads = work < SHARED_WORK ? 1 : threads;
  p->packs_a = llabs(run.stride) > 8 && panels->count > 1 && p->m > unit;
  int64_t deepest = p->packs_a ? PACKED_DEPTH
                               : trm_floats_in_eighths(PANEL_EIGHTHS) / TRM_MOST_PANEL_COLUMNS *
                                     (decodes(p) ? 1 : p->types.steps_a_row);
  p->depth = even_part(k, TRM_MIN(deepest, run.size * MOST_SEGMENTS),
                       p->types.block ? p->types.block : p->types.steps_a_row);
  p->rows_are_outer = p->m > panels->columns;
  bool stays = p->rows_are_outer && trm_is_small(panels) && p->batch < 2 * p->head.threads;
  p->panel_group = p->packs_a || stays ? even_part(panels->count, MOST_PANELS, 1) : 1;
  p->rows = even_part(p->m, p->packs_a ? PACKED_ROWS : stays ? STREAMED_ROWS : MOST_ROWS, unit);
  for (count_tasks(p); !is_balanced(p); count_tasks(p)) {
    if (p->panel_group > 1 && (p->rows <= STREAMED_ROWS || !p->packs_a))
      p->panel_group = trm_ceil_div(p->panel_group, 2);
    else if (p->rows > 4 * unit)
      p->rows = even_part(p->m, p->rows - unit, unit);
    else
      break;
  }
}

static void arrange(trm_head *head, int threads) {
  product *p = (product *)head;
  trm_panels *panels = &p->panels;
  trm_arrange_panels(panels);
  choose_blocks(p, threads);
  head->streams_b = !p->packs_b && head->threads > 1 && p->m <= TRM_MOST_TILE_ROWS;
  p->fetches_b_ahead =
      !copies_b(p) && p->row_blocks == 1 && trm_overflows_cache(panels->rows * panels->columns);
  int64_t sums = p->depth < depth_of(p) ? p->rows * p->panel_group : TRM_MOST_TILE_ROWS;
  p->a_offset = sums * panels->width;
  p->b_offset = p->a_offset + (p->packs_a ? packed_a_width(p, p->rows) * p->depth : 0);
  int64_t floats = p->b_offset + (copies_b(p) ? p->depth * panels->width : 0);
  head->scratch_bytes = (size_t)trm_ceil_div(floats, 32) * 32 * sizeof(float);
  head->flops =
      2 * (double)((p->part_depth ? 1 : p->batch) * p->m * panels->columns) * (double)depth_of(p);
}

const trm_head_kind trm_product_kind = {"product", sizeof(product), arrange, run_task, run_rows};
