#include "compile/liveness.h"

#include "ops/primitive/primitives.h"

typedef struct {
  trm_liveness live;
  int next, *born; /* By tensor id. */
  TRM_VEC(const trm_op *) loops;
} walker;

static void set_born(walker *w, trm_tensors tensors, int position) {
  for (int i = 0; i < tensors.count; i++)
    w->born[tensors.at[i]->id] = w->live.last_use[tensors.at[i]->id] = position;
}

static void number(walker *w, const trm_graph *graph) {
  set_born(w, graph->inputs, w->next - 1);
  for (int i = 0; i < graph->ops.count; i++) {
    const trm_op *op = graph->ops.at[i];
    w->live.position[op->id] = w->next++;
    w->live.may_stop |= (op->def->flags & TRM_OP_MAY_STOP) != 0;
    for (int j = 0; j < TRM_COUNT(op->bodies) && op->bodies[j]; j++) number(w, op->bodies[j]);
    set_born(w, op->outputs, w->next - 1);
  }
  w->live.end[graph->id] = w->next++;
}

static void use(walker *w, trm_tensors tensors, int position) {
  for (int i = 0; i < tensors.count; i++) {
    int id = tensors.at[i]->id, until = position;
    for (int j = 0; j < w->loops.count; j++)
      if (w->born[id] < w->live.position[w->loops.at[j]->id])
        until = TRM_MAX(until, w->live.end[w->loops.at[j]->bodies[0]->id]);
    w->live.last_use[id] = TRM_MAX(w->live.last_use[id], until);
  }
}

static void find_uses(walker *w, const trm_graph *graph) {
  for (int i = 0; i < graph->ops.count; i++) {
    const trm_op *op = graph->ops.at[i];
    use(w, op->inputs, w->live.position[op->id]);
    if (op->def == TRM_REPEAT_DEF) TRM_PUSH(trm_scratch(), w->loops, op);
    for (int j = 0; j < TRM_COUNT(op->bodies) && op->bodies[j]; j++) find_uses(w, op->bodies[j]);
    w->loops.count -= op->def == TRM_REPEAT_DEF;
  }
  use(w, graph->outputs, w->live.end[graph->id]);
}

trm_liveness trm_find_liveness(const trm_module *module) {
  trm_arena *arena = trm_scratch();
  walker w = {{TRM_NEW(arena, int, module->ops.count), TRM_NEW(arena, int, module->graphs.count),
               TRM_NEW(arena, int, module->tensors.count), false},
              1,
              TRM_NEW(arena, int, module->tensors.count)};
  number(&w, module->graphs.at[TRM_MAIN_GRAPH]);
  find_uses(&w, module->graphs.at[TRM_MAIN_GRAPH]);
  return w.live;
}
