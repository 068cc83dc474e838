/* Remote buffers. A buffer is a variable of the main graph whose first axis counts its entries. Ops
 * name it by its id, in the attribute `buffer`, so that any subgraph can reach it; nothing else in
 * the module may use that variable. */

#include "ops/primitive/primitives.h"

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
                                       .routine = &trm_remote_load_routine};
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
                                       .routine = &trm_remote_store_routine};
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
