#include "runtime/cpu/transpose.h"

enum { TILE_ROWS = 64, TILE_COLUMNS = TRM_MOST_PANEL_COLUMNS, TASK_COLUMNS = 4 * TILE_COLUMNS };

static void run_task(const void *context, int64_t task, int thread) {
  const trm_head_call *call = context;
  const trm_transpose_head *t = (const trm_transpose_head *)call->head;
  float *tile = (float *)(call->scratch + (size_t)thread * t->head.scratch_bytes);
  int64_t across = trm_ceil_div(t->head.columns, TASK_COLUMNS),
          first = task % across * TASK_COLUMNS;
  int64_t row = task / across * TILE_ROWS,
          rows = TRM_MIN(TILE_ROWS, trm_view_count(&t->rows) - row);
  int64_t row_positions[TILE_ROWS], column_positions[TILE_COLUMNS];
  trm_view_positions(&t->rows, row, rows, row_positions);
  for (int64_t column = first; column < TRM_MIN(first + TASK_COLUMNS, t->head.columns);
       column += TILE_COLUMNS) {
    int64_t columns = TRM_MIN(TILE_COLUMNS, t->head.columns - column),
            width = trm_ceil_div(columns, t->isa->lanes) * t->isa->lanes;
    for (int64_t i = 0; i < columns; i++) column_positions[i] = (column + i) * t->column_stride;
    t->isa->pack[TRM_SINGLES](tile, width, call->in[0], row_positions, rows, column_positions,
                              columns);
    trm_finish_tile(call, tile, width, row, rows, column, columns);
  }
}

static void arrange(trm_head *head, int threads) {
  const trm_transpose_head *t = (const trm_transpose_head *)head;
  head->tasks =
      trm_ceil_div(trm_view_count(&t->rows), TILE_ROWS) * trm_ceil_div(head->columns, TASK_COLUMNS);
  head->scratch_bytes = sizeof(float[TILE_ROWS][TILE_COLUMNS]);
  head->threads = TRM_MIN(threads, head->tasks);
}

const trm_head_kind trm_transpose_kind = {"transpose", sizeof(trm_transpose_head), arrange,
                                          run_task};
