/* The steps in which rules are written. */
#include <string.h>

#include "onnx/import.h"

const trm_onnx_attr *trm_take_attr(trm_node *n, const char *name) {
  for (int i = 0; i < n->attrs.count; i++) {
    if (strcmp(n->attrs.at[i].plain.name, name) != 0) continue;
    const trm_onnx_attr *taken = trm_copy(trm_scratch(), &n->attrs.at[i], sizeof *taken);
    n->attrs.at[i] = n->attrs.at[--n->attrs.count];
    return taken;
  }
  return NULL;
}

static const trm_attr *plain(const trm_onnx_attr *attr) {
  if (attr->refused)
    trm_raise(TRM_UNSUPPORTED, "attribute '%s' is %s, which is not supported", attr->plain.name,
              attr->refused);
  TRM_REQUIRE(!attr->tensor && !attr->graph, "attribute '%s' cannot be a %s", attr->plain.name,
              attr->tensor ? "tensor" : "graph");
  return &attr->plain;
}

/* An op with that attribute alone, for the readers of ir/attribute.h. */
static const trm_op *take(trm_node *n, const char *name) {
  const trm_onnx_attr *attr = trm_take_attr(n, name);
  trm_op holder = {.attrs = attr ? plain(attr) : NULL, .attr_count = attr != NULL};
  return trm_copy(trm_scratch(), &holder, sizeof holder);
}

int64_t trm_take_int(trm_node *n, const char *name, int64_t fallback) {
  return trm_attr_int(take(n, name), name, fallback);
}

double trm_take_float(trm_node *n, const char *name, double fallback) {
  return trm_attr_float(take(n, name), name, fallback);
}

const char *trm_take_string(trm_node *n, const char *name, const char *fallback) {
  return trm_attr_string(take(n, name), name, fallback);
}

trm_ints trm_take_ints(trm_node *n, const char *name) { return trm_attr_ints(take(n, name), name); }

const trm_onnx_graph *trm_take_graph(trm_node *n, const char *name) {
  const trm_onnx_attr *attr = trm_take_attr(n, name);
  TRM_REQUIRE(attr && attr->graph, "attribute '%s' must be a graph", name);
  return attr->graph;
}

trm_tensor *trm_take_constant(trm_node *n, const char *name, trm_dtype dtype) {
  const trm_op *holder = take(n, name);
  if (!holder->attr_count) return NULL;
  if (holder->attrs->kind == TRM_ATTR_INTS)
    return trm_int_vector(n->b, holder->attrs->count, holder->attrs->ints);
  trm_floats values = trm_attr_floats(holder, name);
  trm_type type = trm_type_of(dtype, values.count != 1, (const int64_t[]){values.count});
  void *data = trm_alloc(trm_scratch(), trm_type_bytes(&type), 1);
  for (int i = 0; i < values.count; i++)
    trm_store(dtype, data, i, trm_convert((trm_scalar){.f = values.at[i]}, TRM_FLOAT64, dtype));
  return trm_constant(n->b, &type, data);
}

void trm_give_attr(trm_node *n, trm_attr attr) {
  for (int i = 0; i < n->attrs.count; i++)
    if (!strcmp(n->attrs.at[i].plain.name, attr.name)) return;
  TRM_PUSH(trm_scratch(), n->attrs, (trm_onnx_attr){.plain = trm_attr_copy(trm_scratch(), &attr)});
}

void trm_give_input(trm_node *n, int index, trm_tensor *x) {
  while (n->inputs.count <= index) TRM_PUSH(trm_scratch(), n->inputs, NULL);
  n->inputs.at[index] = x;
}

trm_tensor *trm_optional_operand(const trm_node *n, int index) {
  return index < n->inputs.count ? n->inputs.at[index] : NULL;
}

trm_tensor *trm_operand(const trm_node *n, int index) {
  trm_tensor *x = trm_optional_operand(n, index);
  TRM_REQUIRE(x, "input %d is missing", index);
  return x;
}

trm_tensors trm_operands_from(const trm_node *n, int first) {
  trm_tensors list = {0};
  for (int i = first; i < n->inputs.count; i++) TRM_PUSH(trm_scratch(), list, trm_operand(n, i));
  return list;
}

void trm_emit_node(trm_node *n) {
  if (n->is_done) return;
  trm_attr *attrs = TRM_NEW(trm_scratch(), trm_attr, n->attrs.count);
  for (int i = 0; i < n->attrs.count; i++) attrs[i] = *plain(&n->attrs.at[i]);
  while (n->inputs.count && !n->inputs.at[n->inputs.count - 1]) n->inputs.count--;
  n->outputs =
      trm_emit_many(n->b, n->type, n->inputs, (trm_attrs){attrs, n->attrs.count}, n->output_count);
  n->outputs = trm_join(n->outputs, TRM_NO_TENSORS); /* Rules may edit the list. */
  n->is_done = true;
}

void trm_finish_node(trm_node *n, trm_tensors outputs) {
  if (n->attrs.count)
    trm_raise(TRM_UNSUPPORTED, "does not take attribute '%s' here", plain(n->attrs.at)->name);
  n->outputs = trm_join(outputs, TRM_NO_TENSORS);
  n->is_done = true;
}

trm_tensors trm_join(trm_tensors front, trm_tensors back) {
  trm_tensors both = trm_tensors_new(front.count + back.count);
  for (int i = 0; i < both.count; i++)
    both.at[i] = i < front.count ? front.at[i] : back.at[i - front.count];
  return both;
}

trm_tensor *trm_emit_reshape(trm_builder *b, trm_tensor *x, int rank, const int64_t *dims) {
  trm_type wanted = trm_type_of(x->type.dtype, rank, dims);
  if (trm_same_shape(&wanted, &x->type)) return x;
  return trm_emit(b, "Reshape", TRM_LIST(x, trm_int_vector(b, rank, dims)),
                  TRM_ATTRS(TRM_INT("allowzero", 1)));
}

trm_tensor *trm_emit_binary(trm_builder *b, const char *type, trm_tensor *x, trm_tensor *y) {
  return trm_emit(b, type, TRM_LIST(x, y), TRM_NO_ATTRS);
}

trm_tensor *trm_emit_cast(trm_builder *b, trm_tensor *x, trm_dtype dtype) {
  if (x->type.dtype == dtype) return x;
  return trm_emit(b, "Cast", TRM_LIST(x), TRM_ATTRS(TRM_INT("to", dtype)));
}

trm_tensor *trm_emit_zeros(trm_builder *b, const trm_type *type) {
  trm_tensor *shape = trm_int_vector(b, type->rank, type->dims);
  return trm_emit(b, "Expand", TRM_LIST(trm_number(b, type->dtype, 0), shape), TRM_NO_ATTRS);
}

trm_tensor *trm_emit_unpack(trm_builder *b, trm_tensor *bytes, int64_t bits, int64_t count) {
  return trm_emit(b, "Unpack",
                  TRM_LIST(bytes, trm_scalar_constant(b, TRM_INT64, (trm_scalar){.i = count})),
                  TRM_ATTRS(TRM_INT("bits", bits)));
}
