/* Packing the right operand of a product. */
#include "base/pool.h"
#include "runtime/cpu/product.h"

enum {
  BLOCK_ROWS = 512,   /* In a task, unless... */
  TASKS_A_THREAD = 4, /* ...that would leave fewer than this. */
  FEWEST_ROWS = 32,
  SHARED_ELEMENTS = 16384,
};

void trm_arrange_panels(trm_panels *panels) {
  int64_t vectors = trm_ceil_div(panels->columns, panels->lanes);
  panels->count = trm_ceil_div(panels->columns, TRM_MOST_PANEL_COLUMNS);
  int64_t unit = panels->count > 1 ? panels->unit : 1;
  panels->width = trm_ceil_div(vectors, panels->count * unit) * unit * panels->lanes;
  panels->padded_columns = vectors * panels->lanes;
}

static void pack_rows(trm_pack_fn *pack, char *out, int64_t out_bytes, const trm_panels *panels,
                      const trm_stack *stack, const char *data, int64_t matrix, int64_t panel,
                      int64_t row, int64_t count) {
  int64_t rows[BLOCK_ROWS], columns[TRM_MOST_PANEL_COLUMNS];
  int64_t first = panel * panels->width, width = trm_panel_width(panels, panel);
  int64_t used = TRM_MIN(width, panels->columns - first);
  trm_view_positions(&stack->columns, first, used, columns);
  data += trm_view_position(&stack->batch, matrix) * trm_float_bytes(panels->format);
  for (int64_t done = 0; done < count; done += BLOCK_ROWS) {
    int64_t block = TRM_MIN(BLOCK_ROWS, count - done);
    trm_view_positions(&stack->rows, row + done, block, rows);
    pack(out + done * width * out_bytes, width, data, rows, block, columns, used);
  }
}

void trm_pack_rows(float *out, const trm_panels *panels, const trm_stack *stack, const void *data,
                   int64_t matrix, int64_t panel, int64_t row, int64_t count) {
  pack_rows(panels->isa->pack_widening[panels->format], (char *)out, sizeof *out, panels, stack,
            data, matrix, panel, row, count);
}

typedef struct {
  const trm_pack_params *params;
  const trm_buffers *io;
  int64_t block_rows;
} packing;

static void pack_block(const void *context, int64_t task, int thread) {
  (void)thread;
  const packing *call = context;
  const trm_panels *panels = &call->params->panels;
  int64_t blocks = trm_ceil_div(panels->rows, call->block_rows), panel = task % panels->count;
  int64_t row = task / panels->count % blocks * call->block_rows,
          matrix = task / panels->count / blocks;
  int64_t bytes = trm_float_bytes(panels->format);
  pack_rows(panels->isa->pack[panels->format],
            (char *)call->io->out[0] + trm_panel_offset(panels, matrix, panel, row) * bytes, bytes,
            panels, &call->params->stack, call->io->in[0], matrix, panel, row,
            TRM_MIN(call->block_rows, panels->rows - row));
}

static void evaluate(const trm_operation *op, const trm_buffers *io) {
  const trm_pack_params *params = op->params;
  int threads = trm_type_elements(op->outputs[0]) < SHARED_ELEMENTS ? 1 : op->threads;
  int64_t panels = op->outputs[0]->dims[0] * params->panels.count, rows = params->panels.rows;
  int64_t block_rows = BLOCK_ROWS;
  while (block_rows > FEWEST_ROWS &&
         panels * trm_ceil_div(rows, block_rows) < TASKS_A_THREAD * threads)
    block_rows /= 2;
  trm_parallel(threads, panels * trm_ceil_div(rows, block_rows), pack_block,
               &(packing){params, io, block_rows});
}

static void resize(const trm_operation *op) {
  trm_arrange_panels(&((trm_pack_params *)op->params)->panels);
}

const trm_routine trm_pack_routine = {"Pack", evaluate, resize};
