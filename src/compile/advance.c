/* A slope that depends on forward values alone is computed in the forward pass, if keeping it takes
 * less memory than keeping them. GELU's needs its operand and an erf. */
#include <stdlib.h>

#include "compile/rewrite.h"

enum { MOST_OPS = 48 };

typedef struct {
  int *position;  /* By op id, in its graph; even, so that a moved op fits in between. */
  int *late_uses; /* By tensor id: how many ops of the backward pass read it, through any view. */
  bool *is_slope; /* By op id: a Map of the backward pass that no gradient reaches. */
} survey;

/* A slope and all that it is computed from since the forward pass. */
typedef struct {
  const trm_op *ops[MOST_OPS];
  const trm_tensor *reads[3 * MOST_OPS];
  int op_count, read_count, ready_at;
} cone;

static trm_tensor *base_of(trm_tensor *x) {
  while (trm_made_by(x, &trm_view_def)) x = x->producer->inputs.at[0];
  return x;
}

static bool is_late(const trm_op *op) { return op && op->source && op->source->is_gradient; }

static bool gather(const survey *s, const trm_op *op, cone *c) {
  for (int i = 0; i < c->op_count; i++)
    if (c->ops[i] == op) return true;
  if (c->op_count == MOST_OPS) return false;
  c->ops[c->op_count++] = op;
  for (int i = 0; i < op->inputs.count; i++) {
    const trm_op *maker = op->inputs.at[i]->producer;
    if (op->def == &trm_map_def) c->reads[c->read_count++] = base_of(op->inputs.at[i]);
    if (!maker || maker->graph != op->graph) continue;
    if (maker->def != &trm_view_def && !s->is_slope[maker->id])
      c->ready_at = TRM_MAX(c->ready_at, s->position[maker->id]);
    else if (!gather(s, maker, c))
      return false;
  }
  return true;
}

static int64_t bytes_saved(const survey *s, const cone *c) {
  int64_t saved = -trm_hint(trm_size_in_bytes(&c->ops[0]->outputs.at[0]->type));
  for (int i = 0; i < c->read_count; i++) {
    const trm_tensor *x = c->reads[i];
    int reads = 0, first = i;
    for (int j = c->read_count; j--;)
      if (c->reads[j] == x) reads++, first = j;
    if (first != i || !x->producer) continue;
    saved += ((reads == s->late_uses[x->id]) - s->is_slope[x->producer->id]) *
             trm_hint(trm_size_in_bytes(&x->type));
  }
  return saved;
}

static int by_position(const void *first, const void *second, void *position) {
  const trm_op *a = *(trm_op *const *)first, *b = *(trm_op *const *)second;
  int lead = ((int *)position)[a->id] - ((int *)position)[b->id];
  return lead ? lead : a->id - b->id;
}

static void advance_in(survey *s, trm_graph *graph) {
  for (int i = 0; i < graph->ops.count; i++) {
    const trm_op *op = graph->ops.at[i];
    s->position[op->id] = 2 * i;
    s->is_slope[op->id] = is_late(op) && op->def == &trm_map_def;
    for (int j = 0; is_late(op) && op->def != &trm_view_def && j < op->inputs.count; j++) {
      const trm_tensor *x = base_of(op->inputs.at[j]);
      s->late_uses[x->id]++;
      s->is_slope[op->id] &= !is_late(x->producer) || s->is_slope[x->producer->id];
    }
    for (int j = 0; j < TRM_COUNT(op->bodies) && op->bodies[j]; j++) advance_in(s, op->bodies[j]);
  }
  for (int i = 0; i < graph->ops.count; i++) {
    cone c = {.ready_at = -2};
    if (!s->is_slope[graph->ops.at[i]->id] || !gather(s, graph->ops.at[i], &c) ||
        bytes_saved(s, &c) <= 0)
      continue;
    for (int j = 0; j < c.op_count; j++)
      s->position[c.ops[j]->id] = TRM_MIN(s->position[c.ops[j]->id], c.ready_at + 1);
  }
  if (graph->ops.count)
    qsort_r(graph->ops.at, (size_t)graph->ops.count, sizeof(trm_op *), by_position, s->position);
}

void trm_advance_slopes(trm_program *program) {
  const trm_module *module = program->module;
  survey s = {TRM_NEW(trm_scratch(), int, module->ops.count),
              TRM_NEW(trm_scratch(), int, module->tensors.count),
              TRM_NEW(trm_scratch(), bool, module->ops.count)};
  advance_in(&s, trm_program_main(program));
}
