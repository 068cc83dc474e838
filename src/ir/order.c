/* Ops keep the order they were added in, except that each waits for what it depends on. */
#include "base/table.h"
#include "ir/graph.h"

typedef struct {
  trm_op *op;
  int next; /* Counts through its inputs, then its orderings. */
  bool done;
} visit;

static trm_op *dependency(const trm_op *op, int index) {
  if (index >= op->inputs.count) return op->after.at[index - op->inputs.count];
  return op->inputs.at[index] ? op->inputs.at[index]->producer : NULL;
}

static bool is_in_order(const trm_graph *graph) {
  for (int i = 0; i < graph->ops.count; i++) {
    const trm_op *op = graph->ops.at[i];
    if (op->erased) return false;
    for (int j = 0; j < op->inputs.count + op->after.count; j++)
      if (dependency(op, j) && dependency(op, j)->id >= op->id) return false;
  }
  return true;
}

trm_ops trm_ops_since(const trm_graph *graph, int first) {
  int count = graph->ops.count - first;
  trm_op *const *ops = count ? graph->ops.at + first : NULL;
  return (trm_ops){trm_copy(trm_scratch(), ops, (size_t)count * sizeof(trm_op *)), count, count};
}

trm_ops trm_graph_order(const trm_graph *graph) {
  if (is_in_order(graph)) return trm_ops_since(graph, 0);
  trm_arena *arena = trm_scratch();
  trm_ops order = {0};
  trm_table visits = {.arena = arena};
  TRM_VEC(visit *) stack = {0};
  for (int i = 0; i < graph->ops.count || stack.count;) {
    visit *top = stack.count ? stack.at[stack.count - 1] : NULL;
    if (top && top->next == top->op->inputs.count + top->op->after.count) {
      top->done = true;
      stack.count--;
      TRM_PUSH(arena, order, top->op);
      continue;
    }
    trm_op *op = top ? dependency(top->op, top->next++) : graph->ops.at[i++];
    if (!op || op->erased || op->graph != graph) continue;
    visit **seen = (visit **)trm_table_slot(&visits, &op->id, sizeof op->id);
    if (!*seen) {
      *seen = trm_copy(arena, &(visit){.op = op}, sizeof(visit));
      TRM_PUSH(arena, stack, *seen);
    } else if (!(*seen)->done) {
      trm_context_push(&(trm_context){trm_describe_source, op->source, NULL});
      trm_raise(TRM_INVALID, "this op is ordered after itself");
    }
  }
  return order;
}
