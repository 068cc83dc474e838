/* The public functions that build and edit graphs. */
#include <string.h>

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

static trm_tensor *tensor_of(const trm_graph *graph, trm_tensor_id id) {
  trm_tensor *x = trm_tensor_at(graph->module, id);
  TRM_REQUIRE(x->graph == graph, "tensor '%s' belongs to graph '%s', not to '%s'", x->name,
              x->graph->name, graph->name);
  return x;
}

static void set_outputs(trm_graph *graph, const trm_tensor_id *ids, int count) {
  trm_tensors outputs = {0};
  for (int i = 0; i < count; i++)
    TRM_PUSH(&graph->module->arena, outputs, tensor_of(graph, ids[i]));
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
    if (desc->inputs[i] != TRM_NONE) inputs.at[i] = tensor_of(graph, desc->inputs[i]);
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

trm_status trm_op_add_ordering(trm_module *module, trm_op_id before, trm_op_id after) {
  TRM_ENTER();
  trm_op *first = trm_op_at(module, before), *second = trm_op_at(module, after);
  TRM_REQUIRE(first->graph == second->graph && first != second,
              "only two ops of one graph can be ordered");
  TRM_PUSH(&module->arena, second->after, first);
  return TRM_LEAVE();
}

static void set_input(trm_op *op, int index, trm_tensor_id id) {
  trm_context_push(&(trm_context){trm_describe_source, op->source, NULL});
  TRM_REQUIRE(index >= 0 && trm_input(op, index), "has no input %d", index);
  trm_tensor *x = tensor_of(op->graph, id);
  TRM_REQUIRE(trm_types_agree(&x->type, &op->inputs.at[index]->type), "input %d is %s, not %s",
              index, trm_show(&op->inputs.at[index]->type).text, trm_show(&x->type).text);
  op->inputs.at[index] = x;
  for (int i = 0; i < op->outputs.count; i++) op->outputs.at[i]->data = NULL;
}

trm_status trm_op_set_input(trm_module *module, trm_op_id op, int index, trm_tensor_id tensor) {
  TRM_ENTER();
  trm_use_symbols(module->symbols);
  set_input(trm_op_at(module, op), index, tensor);
  return TRM_LEAVE();
}

static void set_attr(trm_op *op, const trm_attr *attr) {
  trm_context_push(&(trm_context){trm_describe_source, op->source, NULL});
  TRM_REQUIRE(op->def->attributes, "has no attributes");
  trm_arena *arena = &op->graph->module->arena;
  trm_op changed = *op;
  trm_attr *attrs = TRM_NEW(arena, trm_attr, op->attr_count + 1);
  changed.attrs = attrs;
  changed.attr_count = 0;
  for (int i = 0; i < op->attr_count; i++)
    if (strcmp(op->attrs[i].name, attr->name) != 0) attrs[changed.attr_count++] = op->attrs[i];
  attrs[changed.attr_count++] = trm_attr_copy(arena, attr);
  const trm_tensor *results = trm_infer(&changed);
  for (int i = 0; i < op->outputs.count; i++)
    TRM_REQUIRE(trm_types_agree(&results[i].type, &op->outputs.at[i]->type),
                "attribute '%s' would change the type of output %d", attr->name, i);
  for (int i = 0; i < op->outputs.count; i++) op->outputs.at[i]->data = NULL;
  *op = changed;
}

trm_status trm_op_set_attr(trm_module *module, trm_op_id op, const trm_attr *attr) {
  TRM_ENTER();
  trm_use_symbols(module->symbols);
  set_attr(trm_op_at(module, op), attr);
  return TRM_LEAVE();
}

static void require_unused(const trm_op *op, trm_tensors uses) {
  for (int i = 0; i < uses.count; i++)
    TRM_REQUIRE(!uses.at[i] || uses.at[i]->producer != op, "cannot be erased: '%s' is still in use",
                uses.at[i]->name);
}

static void erase(trm_op *op) {
  trm_context_push(&(trm_context){trm_describe_source, op->source, NULL});
  trm_graph *graph = op->graph;
  require_unused(op, graph->outputs);
  for (int i = 0; i < graph->ops.count; i++)
    if (!graph->ops.at[i]->erased) require_unused(op, graph->ops.at[i]->inputs);
  /* What was ordered through the op stays ordered. */
  for (int i = 0; i < graph->ops.count; i++) {
    trm_op *later = graph->ops.at[i];
    for (int j = later->after.count; j--;) {
      if (later->after.at[j] != op) continue;
      for (int k = 0; k < op->after.count; k++)
        TRM_PUSH(&graph->module->arena, later->after, op->after.at[k]);
      later->after.at[j] = later->after.at[--later->after.count];
    }
  }
  op->erased = true;
  for (int i = 0; i < op->outputs.count; i++) op->outputs.at[i]->erased = true;
}

trm_status trm_op_erase(trm_module *module, trm_op_id op) {
  TRM_ENTER();
  erase(trm_op_at(module, op));
  return TRM_LEAVE();
}

trm_status trm_tensor_set_name(trm_module *module, trm_tensor_id tensor, const char *name) {
  TRM_ENTER();
  trm_tensor_at(module, tensor)->name = trm_copy_string(&module->arena, name ? name : "");
  return TRM_LEAVE();
}
