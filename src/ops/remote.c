/* Remote buffers. A buffer is a variable of the main graph whose first axis counts its entries. Ops
 * name it by its id, in the attribute `buffer`, so that any subgraph can reach it; nothing else in
 * the module may use that variable. */
#include <inttypes.h>
#include <string.h>

#include "ops/primitive/primitives.h"

static void *entry_of(const trm_op *op, const trm_buffers *io, const trm_tensor *like) {
  trm_context context = {trm_describe_source, op->source, NULL};
  trm_context_push(&context);
  const trm_type *type;
  char *entries = io->host->variable(io->host, *(const trm_tensor_id *)op->params, &type);
  trm_type entry = trm_type_of(type->dtype, TRM_MAX(type->rank - 1, 0), type->dims + 1);
  TRM_REQUIRE(type->rank && trm_same_type(&entry, &like->type), "the buffer holds %s, not %s",
              trm_show(&entry).text, trm_show(&like->type).text);
  int64_t offset = trm_load(TRM_INT64, io->in[0], 0).i;
  if (offset < 0 || offset >= type->dims[0])
    trm_raise(TRM_ABORTED, "offset %" PRId64 " is out of range for a buffer of %" PRId64 " entries",
              offset, type->dims[0]);
  trm_context_pop(&context);
  return entries + (size_t)offset * trm_type_bytes(&entry);
}

static void evaluate_load(const trm_op *op, const trm_buffers *io) {
  const trm_tensor *y = op->outputs.at[0];
  memcpy(io->out[0], entry_of(op, io, y), trm_type_bytes(&y->type));
}

static void evaluate_store(const trm_op *op, const trm_buffers *io) {
  const trm_tensor *x = op->inputs.at[1];
  memcpy(entry_of(op, io, x), io->in[1], trm_type_bytes(&x->type));
}

static trm_tensor_id buffer_of(const trm_op *op) {
  trm_attr_require(op, "buffer");
  return (trm_tensor_id)trm_attr_int(op, "buffer", 0);
}

static trm_tensor *offset_of(trm_builder *b, const trm_op *op) {
  trm_tensor *offset = op->inputs.at[0];
  TRM_REQUIRE(trm_elements(offset) == 1 && !trm_is_float(offset->type.dtype),
              "the offset must be one integer, but is %s", trm_show(&offset->type).text);
  return trm_cast(b, offset, TRM_INT64);
}

/* RemoteLoad(offset) */
static void expand_load(trm_builder *b, const trm_op *op, trm_tensor **out) {
  static const trm_op_def primitive = {"RemoteLoad", .flags = TRM_OP_EFFECT,
                                       .evaluate = evaluate_load};
  trm_tensor_id buffer = buffer_of(op);
  trm_ints shape = trm_attr_ints(op, "shape");
  trm_type type =
      trm_type_of((trm_dtype)trm_attr_int(op, "dtype", TRM_FLOAT32), shape.count, shape.at);
  out[0] =
      trm_emit_primitive(b, &primitive, TRM_LIST(offset_of(b, op)), &buffer, sizeof buffer, &type);
}

/* RemoteStore(offset, entry) */
static void expand_store(trm_builder *b, const trm_op *op, trm_tensor **out) {
  static const trm_op_def primitive = {"RemoteStore", .flags = TRM_OP_EFFECT,
                                       .evaluate = evaluate_store};
  (void)out;
  trm_tensor_id buffer = buffer_of(op);
  trm_tensor *offset = offset_of(b, op), *entry = op->inputs.at[1];
  if (trm_elements(entry))
    trm_add_primitive(b, &primitive, TRM_LIST(offset, entry), &buffer, sizeof buffer, NULL);
}

const trm_op_def trm_remote_ops[] = {
    {"RemoteLoad", 1, 1, "buffer dtype shape",
     TRM_OP_EFFECT | TRM_OP_UNCHECKED | TRM_OP_STOPS_GRADIENT, expand_load},
    {"RemoteStore", 2, 2, "buffer", TRM_OP_EFFECT, expand_store},
    {0},
};
