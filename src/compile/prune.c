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

static bool is_needed(const trm_op *op, const bool *needed) {
  bool stays = has_effects(op);
  for (int i = 0; i < op->outputs.count; i++) stays |= needed[op->outputs.at[i]->id];
  return stays;
}

static bool is_innermost_loop(const trm_op *op) {
  for (int i = 0; op->def == TRM_REPEAT_DEF && i < op->bodies[0]->ops.count; i++)
    if (op->bodies[0]->ops.at[i]->bodies[0]) return false;
  return op->def == TRM_REPEAT_DEF;
}

/* A value must be carried if its last one is needed, or if an iteration needs it for what is. */
static void drop_idle_carries(trm_op *loop, bool *needed) {
  trm_graph *body = loop->bodies[0];
  if (!trm_attr_find(loop, "count")) needed[body->inputs.at[0]->id] = true;
  for (int kept = 0, before = -1; kept > before;) {
    before = kept;
    kept = 0;
    for (int i = body->ops.count; i--;)
      if (is_needed(body->ops.at[i], needed)) keep_all(body->ops.at[i]->inputs, needed);
    for (int i = 0; i < body->inputs.count; i++) {
      if (!needed[body->inputs.at[i]->id] && !needed[loop->outputs.at[i]->id]) continue;
      needed[body->outputs.at[i]->id] = needed[loop->outputs.at[i]->id] = true;
      kept++;
    }
  }
  trm_tensors *lists[] = {&loop->inputs, &body->inputs, &body->outputs, &loop->outputs};
  for (int i = 0; i < TRM_COUNT(lists); i++) {
    int kept = 0;
    for (int j = 0; j < lists[i]->count; j++)
      if (needed[loop->outputs.at[j]->id]) lists[i]->at[kept++] = lists[i]->at[j];
    lists[i]->count = kept;
  }
}

static void prune_graph(trm_graph *graph, bool *needed, bool narrows_loops) {
  keep_all(graph->outputs, needed);
  int first = graph->ops.count;
  for (int i = graph->ops.count; i--;) {
    trm_op *op = graph->ops.at[i];
    bool stays = is_needed(op, needed);
    if (stays && narrows_loops && is_innermost_loop(op)) drop_idle_carries(op, needed);
    for (int j = 0; j < TRM_COUNT(op->bodies) && op->bodies[j]; j++) {
      if (stays)
        prune_graph(op->bodies[j], needed, narrows_loops);
      else
        op->bodies[j]->ops.count = 0;
    }
    if (!stays) continue;
    keep_all(op->inputs, needed);
    graph->ops.at[--first] = op;
  }
  if (first) graph->ops = (trm_ops){graph->ops.at + first, graph->ops.count - first, 0};
}

static void prune(trm_program *program, bool narrows_loops) {
  prune_graph(trm_program_main(program),
              TRM_NEW(trm_scratch(), bool, program->module->tensors.count), narrows_loops);
}

void trm_prune(trm_program *program) { prune(program, false); }
void trm_prune_loops(trm_program *program) { prune(program, true); }
