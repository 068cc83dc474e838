/* The public functions that build graphs. */
#include "ir/builder.h"

trm_status trm_graph_create(trm_module *module, const char *name, trm_graph_id *out_graph) {
  TRM_ENTER();
  *out_graph = trm_graph_new(module, name)->id;
  return TRM_LEAVE();
}

static trm_tensor *add_tensor(trm_graph *graph, trm_tensor_kind kind, const char *name,
                              const trm_type *type, const void *data) {
  trm_type checked = trm_type_of(type->dtype, type->rank, type->dims);
  TRM_REQUIRE(kind == TRM_TENSOR_INPUT || !trm_is_symbolic_type(&checked),
              "only an input can have symbolic sizes");
  size_t bytes = kind == TRM_TENSOR_INPUT ? 0 : trm_type_bytes(&checked);
  TRM_REQUIRE(kind >= TRM_TENSOR_INPUT && kind <= TRM_TENSOR_VARIABLE,
              "only inputs, constants and variables can be added");
  TRM_REQUIRE(kind != TRM_TENSOR_VARIABLE || graph->id == TRM_MAIN_GRAPH,
              "variables belong in the main graph, not in '%s'", graph->name);
  TRM_REQUIRE(kind != TRM_TENSOR_CONSTANT || data || !bytes, "a constant needs data");
  TRM_REQUIRE(kind != TRM_TENSOR_INPUT || !data, "an input cannot have data");
  if (data || kind == TRM_TENSOR_CONSTANT) data = trm_copy(&graph->module->arena, data, bytes);
  return trm_tensor_new(graph, kind, name, &checked, data);
}

trm_status trm_graph_add_tensor(trm_module *module, trm_graph_id graph, trm_tensor_kind kind,
                                const char *name, const trm_type *type, const void *data,
                                trm_tensor_id *out_tensor) {
  TRM_ENTER();
  trm_use_symbols(module->symbols);
  *out_tensor = add_tensor(trm_graph_at(module, graph), kind, name, type, data)->id;
  return TRM_LEAVE();
}

static void set_outputs(trm_graph *graph, const trm_tensor_id *ids, int count) {
  trm_tensors outputs = {0};
  for (int i = 0; i < count; i++)
    TRM_PUSH(&graph->module->arena, outputs, trm_tensor_in(graph, ids[i]));
  graph->outputs = outputs;
}

trm_status trm_graph_set_outputs(trm_module *module, trm_graph_id graph,
                                 const trm_tensor_id *tensors, int count) {
  TRM_ENTER();
  set_outputs(trm_graph_at(module, graph), tensors, count);
  return TRM_LEAVE();
}

static trm_op *add_op(trm_graph *graph, const trm_op_desc *desc) {
  TRM_REQUIRE(desc->type && desc->input_count >= 0 && desc->attr_count >= 0,
              "an op needs a type, and counts that are not negative");
  trm_builder b = {graph, trm_source_new(graph->module, desc->type, &desc->origin), false};
  trm_context_push(&(trm_context){trm_describe_source, b.source, NULL});
  const trm_op_def *def = trm_op_def_find(desc->type);
  if (!def) trm_raise(TRM_UNSUPPORTED, "there is no such op");
  trm_tensors inputs = trm_tensors_new(desc->input_count);
  for (int i = 0; i < inputs.count; i++)
    if (desc->inputs[i] != TRM_NONE) inputs.at[i] = trm_tensor_in(graph, desc->inputs[i]);
  while (inputs.count && !inputs.at[inputs.count - 1]) inputs.count--;
  return trm_add_op(&b, def, inputs, (trm_attrs){desc->attrs, desc->attr_count}, desc->output_count,
                    desc->in_place);
}

trm_status trm_graph_add_op(trm_module *module, trm_graph_id graph, const trm_op_desc *desc,
                            trm_op_id *out_op) {
  TRM_ENTER();
  trm_use_symbols(module->symbols);
  *out_op = add_op(trm_graph_at(module, graph), desc)->id;
  return TRM_LEAVE();
}
