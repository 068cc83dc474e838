/* The routines that make each element of their result by itself. */
#include <string.h>

#include "base/bits.h"
#include "runtime/routines/routines.h"

static trm_scalar element(const trm_operation *op, const trm_buffers *io, int operand, int64_t i) {
  if (operand >= op->input_count) return (trm_scalar){0};
  return trm_load(op->inputs[operand]->dtype, io->in[operand], i);
}

static void evaluate_map(const trm_operation *op, const trm_buffers *io) {
  trm_fn fn = (trm_fn)((const trm_map_params *)op->params)->fn;
  const trm_type *result = op->outputs[0];
  trm_dtype dtype = op->inputs[0]->dtype;
  if (fn == TRM_BITCAST) {
    memmove(io->out[0], io->in[0], trm_type_bytes(result));
    return;
  }
  for (int64_t i = 0, count = trm_type_elements(result); i < count; i++) {
    trm_scalar x = element(op, io, 0, i), y = element(op, io, 1, i), z = element(op, io, 2, i);
    if (fn == TRM_CAST)
      x = trm_convert(x, dtype, result->dtype);
    else if (fn == TRM_SELECT)
      x = x.i ? y : z;
    else if (fn == TRM_HASH)
      x.u = trm_threefry((unsigned)x.u, (unsigned)y.u, (unsigned)z.u);
    else
      x = trm_apply(fn, dtype, x, y);
    trm_store(result->dtype, io->out[0], i, x);
  }
}

static void evaluate_view(const trm_operation *op, const trm_buffers *io) {
  const trm_view *view = op->params;
  int64_t size = (int64_t)trm_dtype_size(op->outputs[0]->dtype);
  for (int64_t i = 0, count = trm_view_count(view); i < count; i++)
    memcpy((char *)io->out[0] + i * size,
           (const char *)io->in[0] + trm_view_position(view, i) * size, (size_t)size);
}

static void evaluate_iota(const trm_operation *op, const trm_buffers *io) {
  const trm_type *type = op->outputs[0];
  for (int64_t i = 0; i < type->dims[0]; i++)
    trm_store(type->dtype, io->out[0], i, (trm_scalar){.i = i});
}

static void evaluate_copy(const trm_operation *op, const trm_buffers *io) {
  memcpy(io->out[0], io->in[0], trm_type_bytes(op->outputs[0]));
}

void trm_store_sizes(const trm_type *type, void *out, const trm_size *sizes) {
  for (int64_t i = 0; i < trm_type_elements(type); i++)
    trm_store(type->dtype, out, i,
              trm_convert((trm_scalar){.i = sizes[i]}, TRM_INT64, type->dtype));
}

static void evaluate_sizes(const trm_operation *op, const trm_buffers *io) {
  trm_store_sizes(op->outputs[0], io->out[0], op->params);
}

const trm_routine trm_map_routine = {"Map", evaluate_map};
const trm_routine trm_view_routine = {"View", evaluate_view};
const trm_routine trm_iota_routine = {"Iota", evaluate_iota};
const trm_routine trm_copy_routine = {"Copy", evaluate_copy};
const trm_routine trm_sizes_routine = {"Sizes", evaluate_sizes};
