/* Ops that talk to the host. */
#include "ops/primitive/primitives.h"

static const char *stream_of(const trm_op *op) {
  trm_attr_require(op, "stream");
  return trm_attr_string(op, "stream", NULL);
}

static void expand_load(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_ints shape = trm_attr_ints(op, "shape");
  trm_type type =
      trm_type_of((trm_dtype)trm_attr_int(op, "dtype", TRM_FLOAT32), shape.count, shape.at);
  out[0] = trm_host_load(b, stream_of(op), &type);
}

static void expand_store(trm_builder *b, const trm_op *op, trm_tensor **out) {
  (void)out;
  trm_host_store(b, stream_of(op), op->inputs.at[0]);
}

/* Always with no input; otherwise if any element is not zero. */
static void expand_abort(trm_builder *b, const trm_op *op, trm_tensor **out) {
  static const trm_op_def primitive = {"Abort", .flags = TRM_OP_EFFECT | TRM_OP_MAY_STOP,
                                       .routine = &trm_abort_routine};
  (void)out;
  trm_tensor *x = trm_input(op, 0);
  trm_tensor *stops =
      x ? trm_reduce(b, TRM_OR, trm_cast(b, x, TRM_BOOL), ~0U) : trm_number(b, TRM_BOOL, 1);
  trm_add_primitive(b, &primitive, TRM_LIST(stops), NULL, 0, NULL);
}

const trm_op_def trm_host_ops[] = {
    {"HostLoad", 0, 0, "stream dtype shape", TRM_OP_EFFECT | TRM_OP_UNCHECKED, expand_load},
    {"HostStore", 1, 1, "stream", TRM_OP_EFFECT, expand_store},
    {"Abort", 0, 1, NULL, TRM_OP_EFFECT, expand_abort},
    {0},
};
