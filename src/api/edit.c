/* The public functions that change what has been built. */
#include <string.h>

#include "ir/builder.h"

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
  trm_tensor *x = trm_tensor_in(op->graph, id);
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

static void move_input(trm_tensor *x, int position) {
  trm_tensors inputs = x->graph->inputs;
  TRM_REQUIRE(x->kind == TRM_TENSOR_INPUT && x->graph->id != TRM_MAIN_GRAPH,
              "tensor '%s' is no input of a subgraph", x->name);
  TRM_REQUIRE(position >= 0 && position < inputs.count, "graph '%s' has no input %d",
              x->graph->name, position);
  int at = 0;
  while (inputs.at[at] != x) at++;
  for (int step = position > at ? 1 : -1; at != position; at += step)
    inputs.at[at] = inputs.at[at + step];
  inputs.at[position] = x;
}

trm_status trm_graph_move_input(trm_module *module, trm_tensor_id input, int position) {
  TRM_ENTER();
  move_input(trm_tensor_at(module, input), position);
  return TRM_LEAVE();
}

static void reconnect(trm_op *op, const trm_tensor_id *ids, int count) {
  trm_context_push(&(trm_context){trm_describe_source, op->source, NULL});
  TRM_REQUIRE(op->bodies[0], "runs no subgraph");
  trm_op changed = *op;
  changed.inputs = TRM_NO_TENSORS;
  for (int i = 0; i < count; i++)
    TRM_PUSH(&op->graph->module->arena, changed.inputs, trm_tensor_in(op->graph, ids[i]));
  changed.outputs.count = TRM_MAX(op->outputs.count, op->bodies[0]->outputs.count);
  const trm_tensor *results = trm_infer(&changed);
  for (int i = 0; i < op->outputs.count; i++)
    TRM_REQUIRE(trm_types_agree(&results[i].type, &op->outputs.at[i]->type),
                "output %d would change its type", i);
  op->inputs = changed.inputs;
  while (op->outputs.count < changed.outputs.count)
    trm_op_add_output(op, &results[op->outputs.count].type);
}

trm_status trm_op_reconnect(trm_module *module, trm_op_id op, const trm_tensor_id *inputs,
                            int count) {
  TRM_ENTER();
  trm_use_symbols(module->symbols);
  reconnect(trm_op_at(module, op), inputs, count);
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

static void withdraw(trm_op *op) {
  trm_graph *graph = op->graph;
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
  for (int i = 0; i < op->outputs.count; i++) {
    op->outputs.at[i]->producer = NULL;
    op->outputs.at[i]->data = NULL;
  }
}

trm_status trm_op_withdraw(trm_module *module, trm_op_id op) {
  TRM_ENTER();
  withdraw(trm_op_at(module, op));
  return TRM_LEAVE();
}

static void erase(trm_op *op) {
  trm_context_push(&(trm_context){trm_describe_source, op->source, NULL});
  trm_graph *graph = op->graph;
  require_unused(op, graph->outputs);
  for (int i = 0; i < graph->ops.count; i++)
    if (!graph->ops.at[i]->erased) require_unused(op, graph->ops.at[i]->inputs);
  withdraw(op);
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
