/* Blocking a product for the caches and the threads. A task is a block of rows by some panels. */
#include "runtime/cpu/product.h"

#include <stdlib.h>

enum {
  MOST_ROWS = 512,    /* In a task. */
  PACKED_DEPTH = 256, /* Of a block of `a` that is copied. */
  MOST_SEGMENTS = 160,

  SHARED_WORK = 1 << 19, /* Multiplications that are worth waking other threads. */
};

typedef trm_product_head product;

typedef struct {
  const product *p;
  const trm_head_call *call;
  float *scratch;
  int64_t matrix, first_row, rows, first_panel;
  int64_t row_offsets[MOST_ROWS];
  trm_segment segments[MOST_SEGMENTS + 2];
  trm_tile_job job;
} task;

static int64_t tile_rows(const trm_panels *panels) { return panels->isa->tile_rows(panels->width); }

static struct trm_run last_run(const trm_view *view) {
  return view->rank ? view->run[view->rank - 1] : (struct trm_run){1, 1};
}

static void point_at_a(task *t, int64_t first, int64_t depth) {
  const product *p = t->p;
  struct trm_run run = last_run(&p->a.columns);
  t->job.a = (const float *)t->call->in[0] + trm_view_position(&p->a.batch, t->matrix);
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
  p->panels.isa->pack_panel(
      packed, width, (const float *)t->call->in[0] + trm_view_position(&p->a.batch, t->matrix),
      steps, depth, t->row_offsets, t->rows);
  for (int64_t i = 0; i < t->rows; i++) t->row_offsets[i] = i;
  t->job.a = packed;
  t->job.a_step = width;
  t->job.segment_count = 1;
  t->segments[0] = (trm_segment){0, depth};
}

static void point_at_b(task *t, int64_t panel, int64_t first, int64_t depth) {
  const product *p = t->p;
  if (p->packs_b) {
    t->job.b = t->scratch + p->b_offset;
    trm_pack_rows(t->scratch + p->b_offset, &p->panels, &p->b, t->call->in[1], t->matrix, panel,
                  first, depth);
  } else {
    t->job.b =
        (const float *)t->call->in[1] + trm_panel_offset(&p->panels, t->matrix, panel, first);
  }
}

/* While its tiles run, they fetch the block of `b` that follows this one. */
static void run_panel(task *t, int64_t panel, int64_t first, int64_t depth) {
  const product *p = t->p;
  const trm_panels *panels = &p->panels;
  trm_tile_job *job = &t->job;
  int64_t width = trm_panel_width(panels, panel), column = panel * panels->width;
  int64_t columns = TRM_MIN(width, panels->columns - column), row = t->matrix * p->m + t->first_row;
  int64_t tiles = trm_ceil_div(t->rows, tile_rows(panels));
  int64_t least = t->rows / tiles, longer = t->rows % tiles;
  bool is_direct = !t->call->code && columns == width, is_deep = p->depth < panels->rows;
  bool finishes = !is_direct && first + depth == panels->rows;
  point_at_b(t, panel, first, depth);
  job->accumulates = first > 0;
  job->c_stride = is_direct ? panels->columns : width;
  job->c = is_direct ? (float *)t->call->arguments[0] + row * panels->columns + column
           : is_deep ? t->scratch + (panel - t->first_panel) * p->rows * panels->width
                     : t->scratch;
  job->prefetch = (uintptr_t)(job->b + depth * width);
  job->prefetch_step = p->packs_b || tiles == 1 ? 0 : panels->isa->prefetch_step(width, tiles);
  job->width = width;
  job->rows = t->row_offsets;
  for (int64_t tile = 0; tile < tiles; tile++) {
    int64_t rows = least + (tile < longer);
    if (finishes) trm_prefetch_tile(t->call, row, rows, column, columns);
    panels->isa->tiles[rows - 1](job);
    if (finishes) trm_finish_tile(t->call, job->c, width, row, rows, column, columns);
    if (is_direct || is_deep) job->c += rows * job->c_stride;
    job->rows += rows;
    row += rows;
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
  t.matrix = row / p->m;
  t.first_row = row % p->m;
  t.rows = rows;
  t.first_panel = group * p->panel_group;
  t.job.segments = t.segments;
  if (!p->packs_a) trm_view_positions(&p->a.rows, t.first_row, t.rows, t.row_offsets);
  int64_t end = TRM_MIN(t.first_panel + p->panel_group, p->panels.count);
  for (int64_t first = 0; first < p->panels.rows; first += p->depth) {
    int64_t depth = TRM_MIN(p->depth, p->panels.rows - first);
    (p->packs_a ? pack_a : point_at_a)(&t, first, depth);
    for (int64_t panel = t.first_panel; panel < end; panel++) run_panel(&t, panel, first, depth);
  }
}

static void run_task(const void *context, int64_t index, int thread) {
  const trm_head_call *call = context;
  const product *p = (const product *)call->head;
  int64_t each = p->row_blocks * p->panel_groups, within = index % each;
  int64_t row = (p->rows_are_outer ? within / p->panel_groups : within % p->row_blocks) * p->rows;
  int64_t group = p->rows_are_outer ? within % p->panel_groups : within / p->row_blocks;
  run_block(call, thread, index / each * p->m + row, TRM_MIN(p->rows, p->m - row), group);
}

static void run_part(const trm_head_call *call, int64_t part, int64_t parts) {
  const product *p = (const product *)call->head;
  int64_t count = p->batch * p->m / parts;
  for (int64_t row = part * count, end = row + count, rows; row < end; row += rows) {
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
  int64_t k = panels->rows, unit = tile_rows(panels);
  struct trm_run run = last_run(&p->a.columns);
  /* With few rows, reading `b` takes longer than multiplying. */
  double work =
      (double)p->batch * (double)TRM_MAX(p->m, 8) * (double)k * (double)panels->padded_columns;
  p->head.threads = work < SHARED_WORK ? 1 : threads;
  p->packs_a = llabs(run.stride) > 8 && panels->count > 1 && p->m > unit;
  int64_t deepest = p->packs_a ? PACKED_DEPTH : panels->isa->panel_depth;
  p->depth = even_part(k, TRM_MIN(deepest, run.size * MOST_SEGMENTS), 1);
  p->rows_are_outer = p->m > panels->columns;
  bool stays = p->rows_are_outer && trm_is_small(panels) && p->batch < 2 * p->head.threads;
  p->panel_group = p->packs_a || stays ? even_part(panels->count, 8, 1) : 1;
  p->rows = even_part(p->m, p->packs_a ? 144 : stays ? 48 : 256, unit);
  for (count_tasks(p); !is_balanced(p); count_tasks(p)) {
    if (p->panel_group > 1 && (p->rows <= 48 || !p->packs_a))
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
  int64_t sums = p->depth < panels->rows ? p->rows * p->panel_group : tile_rows(panels);
  p->a_offset = sums * panels->width;
  p->b_offset = p->a_offset + (p->packs_a ? packed_a_width(p, p->rows) * p->depth : 0);
  int64_t floats = p->b_offset + (p->packs_b ? p->depth * panels->width : 0);
  head->scratch_bytes = (size_t)trm_ceil_div(floats, 32) * 32 * sizeof(float);
  head->flops = 2 * (double)(p->batch * p->m * panels->columns) * (double)panels->rows;
}

trm_head trm_start_product(trm_size matrices, trm_size columns) {
  return (trm_head){.name = "product",
                    .columns = columns,
                    .run = run_task,
                    .run_part = run_part,
                    .matrices = matrices,
                    .arrange = arrange};
}
