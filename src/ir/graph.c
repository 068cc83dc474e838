#include "ir/graph.h"

static void release(void *resource) {
  trm_module *module = resource;
  if (atomic_fetch_sub(&module->owners, 1) > 1) return;
  trm_arena arena = module->arena; /* The module lives in its own arena. */
  trm_arena_free(&arena);
}

trm_module *trm_module_new(trm_arena *owner) {
  trm_arena arena = {0};
  trm_module *module = TRM_NEW(&arena, trm_module, 1);
  module->arena = arena;
  trm_module_share(module, owner);
  trm_graph_new(module, "main");
  return module;
}

void trm_module_share(trm_module *module, trm_arena *owner) {
  atomic_fetch_add(&module->owners, 1);
  trm_arena_defer(owner, release, module);
}

trm_status trm_module_create(trm_module **out_module) {
  TRM_ENTER();
  *out_module = trm_module_new(trm_scratch());
  atomic_fetch_add(&(*out_module)->owners, 1);
  return TRM_LEAVE();
}

void trm_module_free(trm_module *module) {
  if (module) release(module);
}

trm_graph *trm_graph_new(trm_module *module, const char *name) {
  trm_graph *graph = TRM_NEW(&module->arena, trm_graph, 1);
  graph->module = module;
  graph->id = module->graphs.count;
  graph->name = trm_copy_string(&module->arena, name ? name : "");
  TRM_PUSH(&module->arena, module->graphs, graph);
  return graph;
}

trm_tensor *trm_tensor_new(trm_graph *graph, trm_tensor_kind kind, const char *name,
                           const trm_type *type, const void *data) {
  trm_module *module = graph->module;
  trm_tensor *tensor = TRM_NEW(&module->arena, trm_tensor, 1);
  *tensor = (trm_tensor){.type = trm_type_of(type->dtype, type->rank, type->dims),
                         .kind = kind,
                         .id = module->tensors.count,
                         .index = graph->tensors.count,
                         .name = name && *name ? trm_copy_string(&module->arena, name) : "",
                         .graph = graph,
                         .data = data};
  TRM_PUSH(&module->arena, module->tensors, tensor);
  TRM_PUSH(&module->arena, graph->tensors, tensor);
  if (kind == TRM_TENSOR_INPUT) TRM_PUSH(&module->arena, graph->inputs, tensor);
  if (kind == TRM_TENSOR_VARIABLE) TRM_PUSH(&module->arena, module->variables, tensor);
  return tensor;
}

void trm_graph_add_output(trm_graph *graph, trm_tensor *tensor) {
  TRM_PUSH(&graph->module->arena, graph->outputs, tensor);
}

trm_tensor *trm_op_add_output(trm_op *op, const trm_type *type) {
  trm_tensor *tensor = trm_tensor_new(op->graph, TRM_TENSOR_RESULT, NULL, type, NULL);
  tensor->producer = op;
  TRM_PUSH(&op->graph->module->arena, op->outputs, tensor);
  return tensor;
}

void trm_note_needed(const trm_tensor *x) {
  /* An op is first expanded in a module of its own, on the operands of the real one. */
  while (!x->graph->module->needed && x->producer && x->producer->inputs.count == 1)
    x = x->producer->inputs.at[0];
  if (x->graph->module->needed) *x->graph->module->needed = x;
}

trm_graph *trm_graph_at(const trm_module *module, trm_graph_id id) {
  TRM_REQUIRE(id >= 0 && id < module->graphs.count, "the module has no graph %d", id);
  return module->graphs.at[id];
}

trm_tensor *trm_tensor_at(const trm_module *module, trm_tensor_id id) {
  TRM_REQUIRE(id >= 0 && id < module->tensors.count && !module->tensors.at[id]->erased,
              "the module has no tensor %d", id);
  return module->tensors.at[id];
}

trm_tensor *trm_tensor_in(const trm_graph *graph, trm_tensor_id id) {
  trm_tensor *x = trm_tensor_at(graph->module, id);
  TRM_REQUIRE(x->graph == graph, "tensor '%s' belongs to graph '%s', not to '%s'", x->name,
              x->graph->name, graph->name);
  return x;
}

trm_op *trm_op_at(const trm_module *module, trm_op_id id) {
  TRM_REQUIRE(id >= 0 && id < module->ops.count && !module->ops.at[id]->erased,
              "the module has no op %d", id);
  return module->ops.at[id];
}

trm_tensors trm_tensors_new(int count) {
  return (trm_tensors){TRM_NEW(trm_scratch(), trm_tensor *, count), count, count};
}
