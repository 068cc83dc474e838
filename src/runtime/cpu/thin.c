#include "runtime/cpu/thin.h"

enum {
  TASK_BYTES = 256 * 1024, /* Of `b`. */
  MOST_PARTS = 16,         /* Whatever the threads: sums do not depend on them. */
  MOST_SUMS = 4096,        /* In a task, so that they stay in the level 1 cache. */
  COLUMN_UNIT = 16,        /* A whole number of vectors. */
};

static void run_task(const void *context, int64_t task, int thread) {
  const trm_head_call *call = context;
  const trm_thin_head *p = (const trm_thin_head *)call->head;
  int64_t each = p->head.tasks / p->parts, part = task / each;
  int64_t first = part * p->part_depth, column = task % each * p->task_columns;
  int64_t start = p->b_offset + first * p->b_depth_stride + column * p->b_column_stride;
  trm_thin_job job = {.b = (const char *)call->in[1] + start * p->b_bytes,
                      .rows = p->rows,
                      .depth = TRM_MIN(p->part_depth, p->depth - first),
                      .columns = TRM_MIN(p->task_columns, p->head.columns - column),
                      .stride = p->b_column_stride == 1 ? p->b_depth_stride : p->b_column_stride,
                      .c = (float *)(call->scratch + (size_t)thread * p->head.scratch_bytes),
                      .c_stride = p->task_columns};
  for (int i = 0; i < p->rows; i++)
    job.a[i] = (const float *)call->in[0] + p->a_offset + i * p->a_stride + first;
  (*p->multiply)(&job);
  trm_finish_tile(call, job.c, job.c_stride, part * p->rows, p->rows, column, job.columns);
}

static void arrange(trm_head *head, int threads) { head->threads = TRM_MIN(threads, head->tasks); }

const trm_head_kind trm_thin_kind = {"thin product", sizeof(trm_thin_head), arrange, run_task};

void trm_plan_thin_product(trm_thin_head *p, const trm_isa *isa, int64_t columns,
                           trm_float_format format) {
  bool by_columns = p->b_column_stride == 1;
  p->multiply = &(by_columns ? isa->thin_by_columns : isa->thin_by_depth)[format];
  p->b_bytes = trm_float_bytes(format);
  int64_t wanted = trm_ceil_div(p->depth * columns * p->b_bytes, TASK_BYTES);
  wanted = (int64_t)1 << (63 - __builtin_clzll((unsigned long long)wanted)); /* To share evenly. */
  p->part_depth = trm_ceil_div(p->depth, by_columns ? TRM_MIN(wanted, MOST_PARTS) : 1);
  p->parts = trm_ceil_div(p->depth, p->part_depth);
  int64_t each = TRM_MAX(by_columns ? 1 : wanted, trm_ceil_div(columns * p->rows, MOST_SUMS));
  p->task_columns = trm_ceil_div(columns, each * COLUMN_UNIT) * COLUMN_UNIT;
  p->head = (trm_head){.kind = &trm_thin_kind,
                       .columns = columns,
                       .tasks = p->parts * trm_ceil_div(columns, p->task_columns),
                       .scratch_bytes = (size_t)(p->rows * p->task_columns) * sizeof(float),
                       .flops = 2 * (double)(p->rows * columns) * (double)p->depth,

                       .streams_b = true};
}
