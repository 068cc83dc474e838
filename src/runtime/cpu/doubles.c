/* A task makes one block of the result. For each stretch of the depth, it copies its part of both
 * operands into strips that tiles read in order. */
#include "runtime/cpu/doubles.h"

#include <string.h>

#include "base/pool.h"

enum {
  DEPTH = 128,     /* Of a stretch. A strip of `b` then stays in the level 1 cache. */
  MOST_SIDE = 192, /* Of a block. Each side is whole tiles, on every instruction set... */
  LEAST_SIDE = 96, /* ...as this is. */
  TASKS_A_THREAD = 2,
  TASK_PRODUCTS = 1 << 17,
};

typedef double loose_double __attribute__((aligned(1)));

typedef struct {
  const trm_double_product *params;
  const trm_buffers *io;
  int64_t m, n, rows, columns; /* Of a matrix, and of a block with its padding. */
  int64_t down, across, blocks, blocks_a_task, tasks, threads, scratch_doubles;
} call;

static int64_t rounded_up(int64_t count, int64_t unit) { return trm_ceil_div(count, unit) * unit; }

static call call_of(const trm_operation *op, const trm_buffers *io) {
  const trm_double_product *p = op->params;
  const trm_size *dims = op->outputs[0]->dims;
  int64_t large_blocks =
      dims[0] * trm_ceil_div(dims[1], MOST_SIDE) * trm_ceil_div(dims[2], MOST_SIDE);
  int64_t side = large_blocks < (int64_t)TASKS_A_THREAD * op->threads ? LEAST_SIDE : MOST_SIDE;
  call c = {.params = p, .io = io, .m = dims[1], .n = dims[2]};
  c.rows = rounded_up(trm_ceil_div(c.m, trm_ceil_div(c.m, side)), TRM_DOUBLE_TILE_ROWS);
  c.columns = rounded_up(trm_ceil_div(c.n, trm_ceil_div(c.n, side)), p->isa->double_tile_columns);
  c.down = trm_ceil_div(c.m, c.rows);
  c.across = trm_ceil_div(c.n, c.columns);
  c.blocks = dims[0] * c.down * c.across;
  c.blocks_a_task = trm_ceil_div(TASK_PRODUCTS, c.rows * c.columns * p->depth);
  c.tasks = trm_ceil_div(c.blocks, c.blocks_a_task);
  c.threads = TRM_MIN(op->threads, c.tasks);
  c.scratch_doubles = c.rows * c.columns + (c.rows + c.columns) * DEPTH;
  return c;
}

/* Where a block's rows of `a`, or its columns of `b`, lie. */
typedef struct {
  const loose_double *matrix;
  int64_t count, positions[MOST_SIDE];
} lines;

/* Copies `depth` elements of each line. A strip is [depth][width], and the last ends in zeros. */
static void pack_strips(double *out, int64_t width, const lines *from, const int64_t *steps,
                        int64_t depth) {
  for (int64_t first = 0; first < from->count; first += width) {
    const int64_t *at = from->positions + first;
    int64_t count = TRM_MIN(width, from->count - first), gaps = 0;
    for (int64_t j = 0; j < count; j++) gaps |= at[j] - at[0] - j;
    if (count < width) memset(out, 0, (size_t)(depth * width) * sizeof *out);
    for (int64_t k = 0; k < depth; k++, out += width) {
      const loose_double *in = from->matrix + steps[k];
      if (gaps)
        for (int64_t j = 0; j < count; j++) out[j] = in[at[j]];
      else
        memcpy(out, in + at[0], (size_t)count * sizeof *out);
    }
  }
}

static void find_lines(lines *out, const void *data, const trm_stack *stack, int64_t matrix,
                       const trm_view *axis, int64_t first, int64_t count) {
  out->matrix = (const loose_double *)data + trm_view_position(&stack->batch, matrix);
  out->count = count;
  trm_view_positions(axis, first, count, out->positions);
}

static void make_block(const call *c, int64_t block, double *sums) {
  const trm_double_product *p = c->params;
  double *b = sums + c->rows * c->columns, *a = b + c->columns * DEPTH;
  int64_t matrix = block / c->across / c->down, width = p->isa->double_tile_columns;
  int64_t row = block / c->across % c->down * c->rows, column = block % c->across * c->columns;
  lines rows, columns;
  find_lines(&rows, c->io->in[0], &p->a, matrix, &p->a.rows, row, TRM_MIN(c->rows, c->m - row));
  find_lines(&columns, c->io->in[1], &p->b, matrix, &p->b.columns, column,
             TRM_MIN(c->columns, c->n - column));
  for (int64_t done = 0; done < p->depth; done += DEPTH) {
    int64_t depth = TRM_MIN(DEPTH, p->depth - done), steps[DEPTH];
    trm_view_positions(&p->a.columns, done, depth, steps);
    pack_strips(a, TRM_DOUBLE_TILE_ROWS, &rows, steps, depth);
    trm_view_positions(&p->b.rows, done, depth, steps);
    pack_strips(b, width, &columns, steps, depth);
    for (int64_t j = 0; j < columns.count; j += width)
      for (int64_t i = 0; i < rows.count; i += TRM_DOUBLE_TILE_ROWS)
        p->isa->double_tile(sums + i * c->columns + j, c->columns, a + i * depth, b + j * depth,
                            depth, done > 0);
  }
  for (int64_t i = 0; i < rows.count; i++)
    memcpy((loose_double *)c->io->out[0] + (matrix * c->m + row + i) * c->n + column,
           sums + i * c->columns, (size_t)columns.count * sizeof *sums);
}

static void make_blocks(const void *context, int64_t task, int thread) {
  const call *c = context;
  int64_t first = task * c->blocks_a_task;
  for (int64_t block = first; block < TRM_MIN(first + c->blocks_a_task, c->blocks); block++)
    make_block(c, block, (double *)c->io->out[1] + thread * c->scratch_doubles);
}

static void run(const trm_operation *op, const trm_buffers *io) {
  call c = call_of(op, io);
  trm_parallel((int)c.threads, c.tasks, make_blocks, &c);
}

static void resize(const trm_operation *op) {
  call c = call_of(op, NULL);
  op->outputs[1]->dims[0] = c.threads * c.scratch_doubles * (int64_t)sizeof(double);
}

static void measure(const trm_operation *op, trm_work *work) {
  const trm_double_product *p = op->params;
  work->flops = 2 * (double)trm_type_elements(op->outputs[0]) * (double)p->depth;
}

const trm_routine trm_double_product_routine = {"MatMul", run, resize, measure,
                                                .needs_scratch = true};
