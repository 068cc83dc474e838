/* Weights of 4-bit integers, which a file stores two to a byte. */
#include <string.h>

#include "onnx/import.h"

static trm_onnx_node unpacking(trm_arena *arena, const trm_onnx_value *value, const char *source) {
  trm_onnx_node node = {
      .type = "UnpackInt4", .domain = "", .overload = "", .origin.name = value->name};
  const trm_attr attrs[] = {TRM_INT("to", value->type.dtype),
                            {"shape", TRM_ATTR_INTS, value->type.rank, .ints = value->type.dims}};
  TRM_PUSH(arena, node.inputs, source);
  TRM_PUSH(arena, node.outputs, value->name);
  for (int i = 0; i < TRM_COUNT(attrs); i++)
    TRM_PUSH(arena, node.attrs, (trm_onnx_attr){.plain = trm_attr_copy(arena, &attrs[i])});
  return node;
}

static bool is_optional_input(const trm_onnx_graph *graph, const char *name) {
  for (int i = 0; i < graph->optional_inputs.count; i++)
    if (!strcmp(graph->optional_inputs.at[i].value.name, name)) return true;
  return false;
}

void trm_onnx_expose_packing(trm_arena *arena, trm_onnx_graph *graph) {
  int stored_nodes = graph->nodes.count;
  const trm_onnx_node *stored = graph->nodes.at;
  trm_onnx_graph exposed = {0};
  for (int i = 0; i < graph->initializers.count; i++) {
    trm_onnx_value *value = &graph->initializers.at[i].value;
    if (!trm_is_nibble(value->type.dtype) || is_optional_input(graph, value->name)) continue;
    trm_type type = trm_onnx_type(value);
    if (trm_type_elements(&type) <= TRM_FOLD_ELEMENTS) continue;
    const char *source = trm_format(arena, "%s (packed)", value->name);
    TRM_PUSH(arena, exposed.nodes, unpacking(arena, value, source));
    *value = (trm_onnx_value){.name = source, .type = trm_onnx_packed_type(&type)};
  }
  if (!exposed.nodes.count) return;
  for (int i = 0; i < stored_nodes; i++) TRM_PUSH(arena, exposed.nodes, stored[i]);
  graph->nodes = exposed.nodes;
}

void trm_import_int4(trm_node *n) {
  trm_ints shape = trm_take_ints(n, "shape");
  trm_type type = trm_type_of((trm_dtype)trm_take_int(n, "to", 0), shape.count, shape.at);
  trm_tensor *codes = trm_emit_unpack(n->b, trm_operand(n, 0), 4, trm_type_elements(&type));
  trm_finish_node(n, TRM_LIST(trm_emit_cast(
                         n->b, trm_emit_reshape(n->b, codes, type.rank, type.dims), type.dtype)));
}
