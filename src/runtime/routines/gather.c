/* Gather and Scatter. */
#include <string.h>

#include "runtime/routines/routines.h"

/* Where element `i` of the indices points in a tensor of `type`, or -1 if outside it. */
static int64_t target(const trm_operation *op, const trm_buffers *io, trm_lines table,
                      trm_lines moved, int64_t i) {
  int64_t index = trm_load(op->inputs[1]->dtype, io->in[1], i).i;
  if (index < 0) index += table.length;
  if (index < 0 || index >= table.length) return -1;
  return (i / (moved.length * moved.inner) * table.length + index) * table.inner + i % table.inner;
}

static trm_lines lines_of(const trm_operation *op, int operand) {
  return trm_lines_along(op->inputs[operand], ((const trm_axis_params *)op->params)->axis);
}

static void evaluate_gather(const trm_operation *op, const trm_buffers *io) {
  const trm_type *type = op->outputs[0];
  trm_lines table = lines_of(op, 0), moved = lines_of(op, 1);
  memset(io->out[0], 0, trm_type_bytes(type));
  for (int64_t i = 0, count = trm_type_elements(type); i < count; i++) {
    int64_t from = target(op, io, table, moved, i);
    if (from >= 0) trm_combine(TRM_SET, type->dtype, io->out[0], i, io->in[0], from);
  }
}

static void evaluate_scatter(const trm_operation *op, const trm_buffers *io) {
  const trm_type *type = op->outputs[0];
  trm_fn fn = (trm_fn)((const trm_axis_params *)op->params)->fn;
  trm_lines table = lines_of(op, 0), moved = lines_of(op, 1);
  if (io->out[0] != io->in[0]) memcpy(io->out[0], io->in[0], trm_type_bytes(type));
  for (int64_t i = 0, count = trm_type_elements(op->inputs[2]); i < count; i++) {
    int64_t at = target(op, io, table, moved, i);
    if (at >= 0) trm_combine(fn, type->dtype, io->out[0], at, io->in[2], i);
  }
}

const trm_routine trm_gather_routine = {"Gather", evaluate_gather};
const trm_routine trm_scatter_routine = {"Scatter", evaluate_scatter};
