/* The routines that write their operands through views. */
#include <string.h>

#include "runtime/routines/routines.h"

static void combine(trm_fn fn, trm_dtype dtype, void *out, const trm_view *view, const void *in) {
  for (int64_t i = 0, count = trm_view_count(view); i < count; i++)
    trm_combine(fn, dtype, out, trm_view_position(view, i), in, i);
}

static void evaluate_place(const trm_operation *op, const trm_buffers *io) {
  const trm_place_params *params = op->params;
  const trm_type *type = op->outputs[0];
  if (io->out[0] != io->in[0]) memcpy(io->out[0], io->in[0], trm_type_bytes(type));
  combine((trm_fn)params->fn, type->dtype, io->out[0], &params->view, io->in[1]);
}

trm_view trm_placed_view(const trm_operation *op, int operand) {
  trm_view view = trm_view_dense(op->outputs[0]);
  for (int i = 0; i < view.rank; i++) view.run[i].size = op->inputs[operand]->dims[i];
  if (op->routine == &trm_pad_routine) {
    const trm_pad_params *params = op->params;
    for (int i = 0; i < view.rank; i++)
      view.offset = trm_size_mad(params->before[i], view.run[i].stride, view.offset);
  } else {
    int64_t axis = ((const trm_axis_params *)op->params)->axis;
    for (int i = 0; i < operand; i++)
      view.offset = trm_size_mad(op->inputs[i]->dims[axis], view.run[axis].stride, view.offset);
  }
  return trm_view_canonical(&view);
}

static void evaluate_pad(const trm_operation *op, const trm_buffers *io) {
  const trm_type *type = op->outputs[0];
  for (int64_t i = 0, count = trm_type_elements(type); i < count; i++)
    trm_combine(TRM_SET, type->dtype, io->out[0], i, io->in[1], 0);
  trm_view inside = trm_placed_view(op, 0);
  combine(TRM_SET, type->dtype, io->out[0], &inside, io->in[0]);
}

static void evaluate_concat(const trm_operation *op, const trm_buffers *io) {
  for (int i = 0; i < op->input_count; i++) {
    trm_view part = trm_placed_view(op, i);
    combine(TRM_SET, op->outputs[0]->dtype, io->out[0], &part, io->in[i]);
  }
}

const trm_routine trm_place_routine = {"Place", evaluate_place};
const trm_routine trm_pad_routine = {"Pad", evaluate_pad};
const trm_routine trm_concat_routine = {"Concat", evaluate_concat};
