/* Ops about storage, with which front ends write views and updates in place. */
#include "ops/primitive/primitives.h"

static void expand_identity(trm_builder *b, const trm_op *op, trm_tensor **out) {
  (void)b;
  out[0] = op->inputs.at[0];
}

/* Assign(target, value): `value`, broadcast and cast to the type of `target`. */
static void expand_assign(trm_builder *b, const trm_op *op, trm_tensor **out) {
  const trm_type *target = &op->inputs.at[0]->type;
  out[0] = trm_broadcast(b, trm_cast(b, op->inputs.at[1], target->dtype), target);
}

/* Strides and the offset count elements of the first input in row-major order. */
static trm_view strided_view(const trm_op *op, trm_type *out_type) {
  trm_ints shape = trm_attr_sizes(op, "shape"), strides = trm_attr_sizes(op, "strides");
  TRM_REQUIRE(shape.count == strides.count, "has %d sizes but %d strides", shape.count,
              strides.count);
  *out_type = trm_type_of(op->inputs.at[0]->type.dtype, shape.count, shape.at);
  trm_view view = {.offset = trm_attr_symbolic(op, "offset", 0)};
  for (int i = 0; i < shape.count; i++) trm_view_add(&view, shape.at[i], strides.at[i]);
  return view;
}

static void expand_as_strided(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_type type;
  trm_view view = strided_view(op, &type);
  out[0] = trm_strided(b, op->inputs.at[0], &view, &type);
}

/* PutStrided(base, value): `base`, with `value` in the places that AsStrided would read. */
static void expand_put_strided(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_type type;
  trm_view view = strided_view(op, &type);
  trm_tensor *value = op->inputs.at[1];
  TRM_REQUIRE(value->type.dtype == type.dtype, "cannot put %s into %s", trm_show(&value->type).text,
              trm_show(&op->inputs.at[0]->type).text);
  out[0] = trm_place(b, op->inputs.at[0], trm_broadcast(b, value, &type), &view, TRM_SET);
}

const trm_op_def trm_storage_ops[] = {
    {"Identity", 1, 1, NULL, TRM_OP_VIEW | TRM_OP_SYMBOLIC, expand_identity},
    {"Detach", 1, 1, NULL, TRM_OP_VIEW | TRM_OP_STOPS_GRADIENT | TRM_OP_SYMBOLIC, expand_identity},
    {"Assign", 2, 2, NULL, TRM_OP_SYMBOLIC, expand_assign},
    {"AsStrided", 1, 1, "shape strides offset", TRM_OP_VIEW | TRM_OP_SYMBOLIC, expand_as_strided},
    {"PutStrided", 2, 2, "shape strides offset", TRM_OP_UNCHECKED | TRM_OP_SYMBOLIC,
     expand_put_strided},
    {0},
};
