/* Work on constants and on variables that no run changes is done once, not in every run. */
#include <stdlib.h>

#include "compile/program.h"

static bool is_static_op(const trm_op *op, const bool *is_static) {
  if (op->def->flags & (TRM_OP_EFFECT | TRM_OP_OPAQUE) || op->bodies[0]) return false;
  for (int i = 0; i < op->inputs.count; i++)
    if (!is_static[op->inputs.at[i]->id]) return false;
  for (int i = 0; i < op->outputs.count; i++)
    if (trm_is_symbolic_type(&op->outputs.at[i]->type)) return false;
  return !trm_holds_symbols(op->params, op->params_bytes);
}

static void mark(const trm_graph *graph, bool *is_static) {
  for (int i = 0; i < graph->ops.count; i++) {
    const trm_op *op = graph->ops.at[i];
    for (int j = 0; j < TRM_COUNT(op->bodies) && op->bodies[j]; j++) mark(op->bodies[j], is_static);
    for (int j = 0; j < op->outputs.count; j++)
      is_static[op->outputs.at[j]->id] = is_static_op(op, is_static);
  }
}

bool *trm_find_static(const trm_module *module) {
  bool *is_static = TRM_NEW(trm_scratch(), bool, module->tensors.count);
  const trm_graph *main = module->graphs.at[TRM_MAIN_GRAPH];
  for (int i = 0; i < module->tensors.count; i++)
    is_static[i] = module->tensors.at[i]->kind == TRM_TENSOR_CONSTANT;
  for (int i = 0; i < main->inputs.count; i++)
    is_static[main->inputs.at[i]->id] =
        main->inputs.at[i] == main->outputs.at[i] && !module->is_volatile[i];
  mark(main, is_static);
  return is_static;
}

static void gather(trm_graph *graph, const bool *is_static, trm_ops *front) {
  int kept = 0;
  for (int i = 0; i < graph->ops.count; i++) {
    trm_op *op = graph->ops.at[i];
    for (int j = 0; j < TRM_COUNT(op->bodies) && op->bodies[j]; j++)
      gather(op->bodies[j], is_static, front);
    op->prepares = is_static_op(op, is_static);
    if (op->prepares)
      TRM_PUSH(&graph->module->arena, *front, op);
    else
      graph->ops.at[kept++] = op;
  }
  graph->ops.count = kept;
}

static int root_of(int *parents, int at) {
  while (parents[at] != at) at = parents[at] = parents[parents[at]];
  return at;
}

typedef struct {
  trm_op *op;
  int place;
} placed_op;

static int by_preparation(const void *first, const void *second) {
  const placed_op *a = first, *b = second;
  int order = a->op->preparation - b->op->preparation;
  return order ? order : a->place - b->place;
}

/* Ops that feed one another form a preparation, which can be run and shared apart from the rest.
 * All those that read no variable form number 0. */
static void group(const trm_module *module, trm_ops ops) {
  int *parents = TRM_NEW(trm_scratch(), int, module->ops.count);
  int *numbers = TRM_NEW(trm_scratch(), int, module->ops.count), count = 0;
  placed_op *sorted = TRM_NEW(trm_scratch(), placed_op, ops.count);
  for (int i = 0; i < ops.count; i++) {
    const trm_op *op = ops.at[i];
    parents[op->id] = op->id;
    for (int j = 0; j < op->inputs.count; j++)
      if (op->inputs.at[j]->producer)
        parents[root_of(parents, op->inputs.at[j]->producer->id)] = op->id;
  }
  for (int i = 0; i < ops.count; i++) {
    int *number = &numbers[root_of(parents, ops.at[i]->id)];
    for (int j = 0; !*number && j < ops.at[i]->inputs.count; j++)
      if (ops.at[i]->inputs.at[j]->kind == TRM_TENSOR_INPUT) *number = ++count;
  }
  for (int i = 0; i < ops.count; i++) {
    ops.at[i]->preparation = numbers[root_of(parents, ops.at[i]->id)];
    sorted[i] = (placed_op){ops.at[i], i};
  }
  qsort(sorted, (size_t)ops.count, sizeof *sorted, by_preparation);
  for (int i = 0; i < ops.count; i++) ops.at[i] = sorted[i].op;
}

void trm_hoist(trm_program *program) {
  trm_graph *main = trm_program_main(program);
  trm_ops ops = {0};
  gather(main, trm_find_static(program->module), &ops);
  group(program->module, ops);
  for (int i = 0; i < ops.count; i++) {
    ops.at[i]->graph = main;
    for (int j = 0; j < ops.at[i]->outputs.count; j++) ops.at[i]->outputs.at[j]->graph = main;
  }
  for (int i = 0; i < main->ops.count; i++) TRM_PUSH(&program->module->arena, ops, main->ops.at[i]);
  main->ops = ops;
}
