#include "compile/program.h"

static bool has_effects(const trm_op *op) {
  for (int i = 0; i < TRM_COUNT(op->bodies) && op->bodies[i]; i++)
    for (int j = 0; j < op->bodies[i]->ops.count; j++)
      if (has_effects(op->bodies[i]->ops.at[j])) return true;
  return op->def->flags & TRM_OP_EFFECT && op->def != &trm_next_seed_def;
}

static void keep_all(trm_tensors tensors, bool *needed) {
  for (int i = 0; i < tensors.count; i++) needed[tensors.at[i]->id] = true;
}

static void prune_graph(trm_graph *graph, bool *needed) {
  keep_all(graph->outputs, needed);
  int first = graph->ops.count;
  for (int i = graph->ops.count; i--;) {
    trm_op *op = graph->ops.at[i];
    bool stays = has_effects(op);
    for (int j = 0; j < op->outputs.count; j++) stays |= needed[op->outputs.at[j]->id];
    for (int j = 0; j < TRM_COUNT(op->bodies) && op->bodies[j]; j++) {
      if (stays)
        prune_graph(op->bodies[j], needed);
      else
        op->bodies[j]->ops.count = 0;
    }
    if (!stays) continue;
    keep_all(op->inputs, needed);
    graph->ops.at[--first] = op;
  }
  if (first) graph->ops = (trm_ops){graph->ops.at + first, graph->ops.count - first, 0};
}

void trm_prune(trm_program *program) {
  prune_graph(trm_program_main(program),
              TRM_NEW(trm_scratch(), bool, program->module->tensors.count));
}
