#include "ir/builder.h"

static void verify_use(const trm_graph *graph, const trm_tensor *x) {
  TRM_REQUIRE(!x || !x->erased, "uses tensor %d, whose op was erased", x->id);
  TRM_REQUIRE(!x || x->graph == graph, "uses tensor %d of graph '%s' in graph '%s'", x->id,
              x->graph->name, graph->name);
}

static void verify_op(const trm_op *op) {
  trm_context context = {trm_describe_source, op->source, NULL};
  trm_context_push(&context);
  for (int i = 0; i < op->inputs.count; i++) verify_use(op->graph, op->inputs.at[i]);
  if (op->def->expand || op->def->infer) {
    trm_arena mark = *trm_scratch();
    trm_op copy = *op;
    const trm_tensor *results = trm_infer(&copy);
    for (int i = 0; i < op->outputs.count; i++)
      TRM_REQUIRE(trm_types_agree(&results[i].type, &op->outputs.at[i]->type),
                  "output %d is %s, but its operands give %s", i,
                  trm_show(&op->outputs.at[i]->type).text, trm_show(&results[i].type).text);
    trm_arena_rewind(trm_scratch(), mark);
  }
  trm_context_pop(&context);
}

void trm_verify_graphs(const trm_module *module) {
  for (int g = 0; g < module->graphs.count; g++) {
    const trm_graph *graph = module->graphs.at[g];
    trm_ops order = trm_graph_order(graph);
    for (int i = 0; i < order.count; i++) verify_op(order.at[i]);
    for (int i = 0; i < graph->outputs.count; i++) verify_use(graph, graph->outputs.at[i]);
  }
}

static void verify_visible(trm_tensors tensors, const bool *visible, const trm_module *module) {
  for (int i = 0; i < tensors.count; i++) {
    const trm_tensor *x = tensors.at[i];
    TRM_ASSERT(x && x->graph->module == module);
    TRM_ASSERT(visible[x->id] || (x->kind == TRM_TENSOR_CONSTANT && x->data));
  }
}

static void set_visible(trm_tensors tensors, bool *visible, bool value) {
  for (int i = 0; i < tensors.count; i++) visible[tensors.at[i]->id] = value;
}

static void verify_region(const trm_graph *graph, bool *visible) {
  set_visible(graph->inputs, visible, true);
  for (int i = 0; i < graph->ops.count; i++) {
    const trm_op *op = graph->ops.at[i];
    TRM_ASSERT(!op->def->expand && !op->in_place && !op->erased);
    verify_visible(op->inputs, visible, graph->module);
    for (int j = 0; j < TRM_COUNT(op->bodies) && op->bodies[j]; j++) {
      const trm_graph *body = op->bodies[j];
      verify_region(body, visible);
      TRM_ASSERT(body->outputs.count == op->outputs.count);
      for (int k = 0; k < op->outputs.count; k++)
        TRM_ASSERT(trm_types_agree(&body->outputs.at[k]->type, &op->outputs.at[k]->type));
    }
    for (int j = 0; op->def->flags & TRM_OP_ELEMENTWISE && j < op->inputs.count; j++)
      TRM_ASSERT(trm_shapes_agree(&op->inputs.at[j]->type, &op->outputs.at[0]->type));
    set_visible(op->outputs, visible, true);
  }
  verify_visible(graph->outputs, visible, graph->module);
  set_visible(graph->tensors, visible, false);
}

void trm_verify_program(const trm_module *module) {
  const trm_graph *main = module->graphs.at[TRM_MAIN_GRAPH];
  TRM_ASSERT(main->inputs.count == main->outputs.count);
  for (int i = 0; i < main->inputs.count; i++)
    TRM_ASSERT(trm_same_type(&main->inputs.at[i]->type, &main->outputs.at[i]->type));
  verify_region(main, TRM_NEW(trm_scratch(), bool, module->tensors.count));
}
