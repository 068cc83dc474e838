/* Packing the right operand of a product. */
#include "backend/cpu/product.h"
#include "base/pool.h"

enum { BLOCK_ROWS = 512, SHARED_ELEMENTS = 16384 };

/* Moves the runs that count the last `count` elements out of `view`. */
static bool take_axis(trm_view *view, int64_t count, trm_view *out) {
  if (!trm_view_split(view, count)) return false;
  int64_t end = view->rank;
  for (trm_size taken = 1; taken != count;)
    taken = trm_size_mul(taken, view->run[--view->rank].size);
  *out = (trm_view){0};
  for (int64_t i = view->rank; i < end; i++)
    trm_view_add(out, view->run[i].size, view->run[i].stride);
  return true;
}

trm_tensor *trm_stack_of(trm_tensor *x, trm_stack *out_stack) {
  trm_tensor *base = trm_view_base(x, &out_stack->batch);
  for (;; base = x, out_stack->batch = trm_view_flat(trm_elements(x)))
    if (take_axis(&out_stack->batch, x->type.dims[2], &out_stack->columns) &&
        take_axis(&out_stack->batch, x->type.dims[1], &out_stack->rows))
      return base;
}

void trm_arrange_panels(trm_panels *panels) {
  const trm_isa *isa = panels->isa;
  int64_t vectors = trm_ceil_div(panels->columns, isa->lanes);
  panels->count = trm_ceil_div(panels->columns, TRM_MOST_PANEL_COLUMNS);
  int64_t unit = panels->count > 1 ? isa->panel_unit : 1;
  panels->width = trm_ceil_div(vectors, panels->count * unit) * unit * isa->lanes;
  panels->padded_columns = vectors * isa->lanes;
}

trm_panels trm_panels_for(trm_size rows, trm_size columns) {
  trm_panels panels = {trm_host_target()->isa, rows, columns};
  if (!trm_is_symbolic(columns)) trm_arrange_panels(&panels);
  return panels;
}

void trm_pack_rows(float *out, const trm_panels *panels, const trm_stack *stack, const float *data,
                   int64_t matrix, int64_t panel, int64_t row, int64_t count) {
  int64_t rows[BLOCK_ROWS], columns[TRM_MOST_PANEL_COLUMNS];
  int64_t first = panel * panels->width, width = trm_panel_width(panels, panel);
  int64_t used = TRM_MIN(width, panels->columns - first);
  trm_view_positions(&stack->columns, first, used, columns);
  data += trm_view_position(&stack->batch, matrix);
  for (int64_t done = 0; done < count; done += BLOCK_ROWS) {
    int64_t block = TRM_MIN(BLOCK_ROWS, count - done);
    trm_view_positions(&stack->rows, row + done, block, rows);
    panels->isa->pack_panel(out + done * width, width, data, rows, block, columns, used);
  }
}

typedef struct {
  trm_panels panels;
  trm_stack stack;
  int64_t threads;
} pack_params;

typedef struct {
  const pack_params *params;
  const trm_buffers *io;
} packing;

static void pack_block(const void *context, int64_t task, int thread) {
  (void)thread;
  const packing *call = context;
  const trm_panels *panels = &call->params->panels;
  int64_t blocks = trm_ceil_div(panels->rows, BLOCK_ROWS), panel = task % panels->count;
  int64_t row = task / panels->count % blocks * BLOCK_ROWS, matrix = task / panels->count / blocks;
  trm_pack_rows((float *)call->io->out[0] + trm_panel_offset(panels, matrix, panel, row), panels,
                &call->params->stack, call->io->in[0], matrix, panel, row,
                TRM_MIN(BLOCK_ROWS, panels->rows - row));
}

static void evaluate(const trm_op *op, const trm_buffers *io) {
  const pack_params *params = op->params;
  int64_t blocks = op->outputs.at[0]->type.dims[0] * trm_ceil_div(params->panels.rows, BLOCK_ROWS);
  trm_parallel(trm_elements(op->outputs.at[0]) < SHARED_ELEMENTS ? 1 : (int)params->threads,
               blocks * params->panels.count, pack_block, &(packing){params, io});
}

static void resize(const trm_op *op) { trm_arrange_panels(&((pack_params *)op->params)->panels); }

trm_tensor *trm_pack(trm_builder *b, trm_tensor *x, int threads) {
  static const trm_op_def def = {"Pack", .evaluate = evaluate, .resize = resize};
  pack_params params = {.panels = trm_panels_for(x->type.dims[1], x->type.dims[2]),
                        .threads = threads};
  int64_t lanes = params.panels.isa->lanes;
  trm_size padded = trm_size_mul(trm_size_ceil_div(x->type.dims[2], lanes), lanes);
  trm_type packed = {TRM_FLOAT32, 2, {x->type.dims[0], trm_size_mul(x->type.dims[1], padded)}};
  return trm_emit_primitive(b, &def, TRM_LIST(trm_stack_of(x, &params.stack)), &params,
                            sizeof params, &packed);
}
