/* The order of range checks. A check is an effect: it ends a chain of kernels on the CPU, and a GPU
 * waits for it. So checks leave the middle of a graph. One on the graph's inputs, as of token ids
 * or labels, moves to the start; any other moves down to the next effect or write to a variable. */
#include "compile/range_checks.h"

#include <stdlib.h>

#include "ops/primitive/range.h"

typedef struct {
  const bool *is_variable_write; /* By tensor id. */
  /* The rest is by op id. */
  bool *is_early;   /* Index arithmetic on the graph's inputs, or a check of that. */
  bool *is_checked; /* Early, and a check depends on it. */
  bool *is_pinned;  /* It must stay before the graph's last check. */
  bool *is_held;    /* It moves behind that. */
  struct rank {
    int after, index; /* It runs just after the op at index `after`, which may be itself. */
  } * ranks;
} scheduler;

static bool holds(const trm_op *op, bool (*test)(const trm_op *op)) {
  for (int i = 0; i < TRM_COUNT(op->bodies) && op->bodies[i]; i++)
    for (int j = 0; j < op->bodies[i]->ops.count; j++)
      if (holds(op->bodies[i]->ops.at[j], test)) return true;
  return test(op);
}

static bool is_check(const trm_op *op) { return op->def == &trm_check_range_def; }

bool trm_holds_check(const trm_op *op) { return holds(op, is_check); }

/* Follows the planner, which makes a value where its update, reshape or loop is to end up. */
static void mark_write(bool *marks, const trm_tensor *x) {
  while (x->producer && !marks[x->id]) {
    const trm_op *op = x->producer;
    marks[x->id] = true;
    int output = 0;
    while (op->outputs.at[output] != x) output++;
    for (int i = 0; i < TRM_COUNT(op->bodies) && op->bodies[i]; i++)
      mark_write(marks, op->bodies[i]->outputs.at[output]);
    bool rearranges = op->def == &trm_view_def && trm_elements(op->inputs.at[0]) == trm_elements(x);
    if (!rearranges && !(op->def->flags & TRM_OP_UPDATES) && op->def != TRM_REPEAT_DEF) return;
    x = op->inputs.at[output];
  }
}

bool *trm_find_variable_writes(const trm_module *module) {
  bool *marks = TRM_NEW(trm_scratch(), bool, module->tensors.count);
  const trm_graph *main = module->graphs.at[TRM_MAIN_GRAPH];
  for (int i = 0; i < main->outputs.count; i++) mark_write(marks, main->outputs.at[i]);
  return marks;
}

static bool writes_variable(const scheduler *s, const trm_op *op) {
  for (int i = 0; i < op->outputs.count; i++)
    if (s->is_variable_write[op->outputs.at[i]->id]) return true;
  return false;
}

static bool is_ordered(const trm_op *op) { return op->def->flags & TRM_OP_EFFECT || op->bodies[0]; }

/* Whether a user can tell that it ran before a check failed, as with a print. */
static bool is_observable(const trm_op *op) {
  return op->def->flags & TRM_OP_EFFECT && op->inputs.count && !is_check(op);
}

/* The op that makes an input, if it is in the same graph. */
static const trm_op *maker(const trm_op *op, int input) {
  const trm_op *producer = op->inputs.at[input]->producer;
  return producer && producer->graph == op->graph ? producer : NULL;
}

static bool can_run_early(const scheduler *s, const trm_op *op) {
  if (!is_check(op) && (is_ordered(op) || writes_variable(s, op))) return false;
  if (!is_check(op) && op->def != &trm_view_def && trm_is_float(op->outputs.at[0]->type.dtype))
    return false;
  for (int i = 0; i < op->inputs.count; i++) {
    const trm_op *from = maker(op, i);
    if (from && !s->is_early[from->id] && from->def != &trm_host_load_def) return false;
  }
  return true;
}

static int by_rank(const void *first, const void *second, void *ranks) {
  struct rank a = ((struct rank *)ranks)[(*(trm_op *const *)first)->id];
  struct rank b = ((struct rank *)ranks)[(*(trm_op *const *)second)->id];
  return a.after != b.after ? a.after - b.after : a.index - b.index;
}

static void raise_early_checks(scheduler *s, trm_ops ops) {
  for (int i = 0; i < ops.count; i++) s->is_early[ops.at[i]->id] = can_run_early(s, ops.at[i]);
  for (int i = ops.count; i--;) {
    const trm_op *op = ops.at[i];
    s->is_checked[op->id] = s->is_early[op->id] && (is_check(op) || s->is_checked[op->id]);
    for (int j = 0; s->is_checked[op->id] && j < op->inputs.count; j++)
      if (maker(op, j)) s->is_checked[maker(op, j)->id] = true;
  }
  /* Early checks keep their order, so that the first bad index is the one reported. */
  for (int i = 0, barrier = -1; i < ops.count; i++) {
    const trm_op *op = ops.at[i];
    int after = !s->is_checked[op->id] ? i : is_check(op) ? barrier : -1;
    for (int j = 0; j < op->inputs.count; j++)
      if (maker(op, j)) after = TRM_MAX(after, s->ranks[maker(op, j)->id].after);
    s->ranks[op->id] = (struct rank){after, i};
    if (holds(op, is_observable) || (is_check(op) && s->is_early[op->id])) barrier = after;
  }
  qsort_r(ops.at, (size_t)ops.count, sizeof(trm_op *), by_rank, s->ranks);
}

static void pin_makers(scheduler *s, trm_tensors tensors) {
  for (int i = 0; i < tensors.count; i++)
    if (tensors.at[i]->producer) s->is_pinned[tensors.at[i]->producer->id] = true;
}

/* A body reads outer tensors directly. */
static void pin_operands(scheduler *s, const trm_op *op) {
  pin_makers(s, op->inputs);
  for (int i = 0; i < TRM_COUNT(op->bodies) && op->bodies[i]; i++) {
    const trm_graph *body = op->bodies[i];
    pin_makers(s, body->outputs);
    for (int j = 0; j < body->ops.count; j++) pin_operands(s, body->ops.at[j]);
  }
}

static bool must_wait(const scheduler *s, const trm_op *op) {
  if (s->is_pinned[op->id]) return false;
  for (int i = 0; i < op->inputs.count; i++)
    if (maker(op, i) && s->is_held[maker(op, i)->id]) return true;
  return writes_variable(s, op);
}

/* Moves the writes to variables, and what reads them, behind the op at index `last`. */
static void hold_writes(scheduler *s, trm_ops ops, int last) {
  for (int i = last; i >= 0; i--) {
    const trm_op *op = ops.at[i];
    s->is_pinned[op->id] |= is_ordered(op);
    if (s->is_pinned[op->id]) pin_operands(s, op);
  }
  trm_ops held = {0};
  int next = 0;
  for (int i = 0; i <= last; i++) {
    trm_op *op = ops.at[i];
    s->is_held[op->id] = must_wait(s, op);
    if (s->is_held[op->id])
      TRM_PUSH(trm_scratch(), held, op);
    else
      ops.at[next++] = op;
  }
  for (int i = 0; i < held.count; i++) ops.at[next++] = held.at[i];
}

static void sink_late_checks(const scheduler *s, trm_ops ops) {
  trm_ops sinking = {0};
  for (int i = 0, next = 0; i <= ops.count; i++) {
    trm_op *op = i < ops.count ? ops.at[i] : NULL;
    if (op && is_check(op) && !s->is_early[op->id]) {
      TRM_PUSH(trm_scratch(), sinking, op);
      continue;
    }
    if (!op || is_ordered(op) || writes_variable(s, op)) {
      for (int j = 0; j < sinking.count; j++) ops.at[next++] = sinking.at[j];
      sinking.count = 0;
    }
    if (op) ops.at[next++] = op;
  }
}

static int last_check(trm_ops ops) {
  int last = ops.count - 1;
  while (last >= 0 && !trm_holds_check(ops.at[last])) last--;
  return last;
}

/* Bodies come first, so that no op of theirs is yet pinned from outside. */
static void schedule(scheduler *s, const trm_graph *graph) {
  trm_ops ops = graph->ops;
  if (last_check(ops) < 0) return;
  for (int i = 0; i < ops.count; i++)
    for (int j = 0; j < TRM_COUNT(ops.at[i]->bodies) && ops.at[i]->bodies[j]; j++)
      schedule(s, ops.at[i]->bodies[j]);
  raise_early_checks(s, ops);
  hold_writes(s, ops, last_check(ops));
  sink_late_checks(s, ops);
}

void trm_place_checks(trm_program *program) {
  if (last_check(trm_program_main(program)->ops) < 0) return;
  trm_prove_checks(program);
  trm_arena *scratch = trm_scratch();
  int count = program->module->ops.count;
  scheduler s = {.is_variable_write = trm_find_variable_writes(program->module),
                 .is_early = TRM_NEW(scratch, bool, count),
                 .is_checked = TRM_NEW(scratch, bool, count),
                 .is_pinned = TRM_NEW(scratch, bool, count),
                 .is_held = TRM_NEW(scratch, bool, count),
                 .ranks = TRM_NEW(scratch, struct rank, count)};
  schedule(&s, trm_program_main(program));
}
