/* Making forward ops safe to run a second time. */
#include <string.h>

#include "transform/autodiff/backward.h"

static bool has_effects(const trm_op *op) {
  for (int i = 0; i < TRM_COUNT(op->bodies) && op->bodies[i]; i++)
    for (int j = 0; j < op->bodies[i]->ops.count; j++)
      if (has_effects(op->bodies[i]->ops.at[j])) return true;
  return op->def->flags & TRM_OP_EFFECT;
}

static void require_repeatable(const trm_op *op) {
  for (int i = 0; i < TRM_COUNT(op->bodies) && op->bodies[i]; i++)
    trm_erase_unused(op->bodies[i], 0, op->bodies[i]->ops.count, op->bodies[i]->outputs);
  /* An effect with no operand takes something new from outside each time. */
  if (!(op->def->flags & TRM_OP_EFFECT) || op->inputs.count) return;
  trm_context_push(&(trm_context){trm_describe_source, op->source, NULL});
  trm_raise(TRM_UNSUPPORTED,
            "the gradient needs this result again, but it differs each time; pass it in as an "
            "input of the subgraph");
}

static void need(trm_table *needed, trm_tensors tensors) {
  for (int i = 0; i < tensors.count; i++)
    if (tensors.at[i]) *trm_table_slot(needed, &tensors.at[i]->id, sizeof(int)) = needed;
}

void trm_erase_unused(trm_graph *graph, int first, int replayed, trm_tensors results) {
  trm_table needed = {.arena = trm_scratch()};
  need(&needed, results);
  for (int i = graph->ops.count; i-- > first;) {
    trm_op *op = graph->ops.at[i];
    bool stays = i >= replayed && has_effects(op);
    for (int j = 0; j < op->outputs.count; j++)
      stays |= trm_table_find(&needed, &op->outputs.at[j]->id, sizeof(int)) != NULL;
    if (stays) need(&needed, op->inputs);
    if (stays && i < replayed) require_repeatable(op);
    op->erased = !stays;
    for (int j = 0; j < op->outputs.count; j++) op->outputs.at[j]->erased = !stays;
  }
  int kept = first;
  for (int i = first; i < graph->ops.count; i++)
    if (!graph->ops.at[i]->erased) graph->ops.at[kept++] = graph->ops.at[i];
  graph->ops.count = kept;
}

static bool draws(const trm_op *op) {
  for (int i = 0; i < TRM_COUNT(op->bodies) && op->bodies[i]; i++)
    for (int j = 0; j < op->bodies[i]->ops.count; j++)
      if (draws(op->bodies[i]->ops.at[j])) return true;
  return op->def == &trm_next_seed_def;
}

static void insert(trm_arena *arena, trm_tensors *list, int position, trm_tensor *x) {
  TRM_PUSH(arena, *list, x);
  memmove(list->at + position + 1, list->at + position,
          (size_t)(list->count - 1 - position) * sizeof(trm_tensor *));
  list->at[position] = x;
}

/* The ops that this adds come after their readers in the graph's list; its order sorts them. */
static void give_seed(trm_op *op, trm_tensor *seed) {
  trm_arena *arena = &op->graph->module->arena;
  bool is_loop = op->def == TRM_REPEAT_DEF;
  if (op->def == &trm_next_seed_def) {
    op->def = &trm_materialise_def;
    TRM_PUSH(arena, op->inputs, seed);
  }
  for (int i = 0, first = !is_loop; i < TRM_COUNT(op->bodies) && op->bodies[i]; i++) {
    trm_graph *body = op->bodies[i];
    trm_builder b = {body, op->source, false};
    trm_tensor *own = trm_tensor_new(body, TRM_TENSOR_INPUT, "seed", &seed->type, NULL);
    int position = is_loop ? op->outputs.count : 0, count = body->ops.count;
    body->inputs.count--;
    insert(arena, &body->inputs, position, own);
    insert(arena, &op->inputs, first + position, seed);
    first += body->inputs.count;
    for (int j = 0; j < count; j++)
      if (draws(body->ops.at[j]))
        give_seed(body->ops.at[j], trm_random_bits(&b, own, (uint32_t)j + 1, &seed->type));
    if (!is_loop) continue;
    trm_graph_add_output(body, trm_random_bits(&b, own, 0, &seed->type));
    trm_op_add_output(op, &seed->type);
  }
}

void trm_pass_seeds_in(trm_op *op) {
  if (op->bodies[0] && draws(op))
    give_seed(op, trm_next_seed(&(trm_builder){op->graph, op->source, false}));
}
