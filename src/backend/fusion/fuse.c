/* Deciding which ops share a kernel, and in which order kernels run. Ops are taken in order, and
 * each joins a group that it reads from, or a recent one that reads what it reads. */
#include <stdlib.h>

#include "backend/fusion/fusion.h"
#include "backend/fusion/group.h"
#include "compile/range_checks.h"

enum {
  WINDOW = 8, /* Joining an older group would keep the result alive for long. */
  TINY = 256, /* Kernels this small cost less than their launch. */
};

typedef TRM_VEC(trm_group *) groups;

typedef struct {
  trm_grouping s;
  bool fuses;
  trm_tensor **replaces;         /* By tensor id: the variable or carried value that it succeeds. */
  trm_group **last_readers;      /* By tensor id. */
  const bool *is_variable_write; /* Likewise. */
} fuser;

/* The groups of one graph, either static or not. */
typedef struct {
  groups all;
  int next, barrier; /* Positions. A body may read anything before the barrier. */
  int checked;       /* The position of the last check, which no write to a variable may pass. */
} sequence;

/* Lists what the op reads from memory or from its own group, looking through what floats. */
static void list_reads(const fuser *f, const trm_op *op, trm_tensors *reads) {
  bool is_plain = !trm_is_fusable(f->s.roles, op) || op->def == &trm_head_def;
  for (int i = 0; i < op->inputs.count; i++) {
    trm_view view;
    trm_scalar value;
    trm_tensor *x = op->inputs.at[i];
    if (!i && op->def == &trm_gather_def && !is_plain) {
      x = trm_axis_view(x, &view);
    } else if (!is_plain && (i || !(op->def->flags & TRM_OP_UPDATES))) {
      if (trm_is_uniform(x, &value)) continue;
      if (op->def != &trm_view_def) x = trm_view_base(x, &view);
      if (trm_made_by(x, &trm_iota_def)) continue;
    }
    if (f->s.roles[x->id].floats || trm_made_by(x, &trm_border_def))
      list_reads(f, x->producer, reads);
    else
      TRM_PUSH(trm_scratch(), *reads, x);
  }
}

/* NULL if the value is there before the op's sequence starts. */
static trm_group *maker(const fuser *f, const trm_op *op, bool is_static, const trm_tensor *x) {
  trm_group *group = f->s.homes[x->id].group;
  return group && x->graph == op->graph && group->is_static == is_static ? group : NULL;
}

static bool shares_a_load(const trm_group *group, trm_tensors reads) {
  for (int i = 0; i < group->kernel.steps.count; i++)
    for (int j = 0; j < reads.count; j++)
      if (group->kernel.steps.at[i].tensor == reads.at[j] &&
          2 * trm_hint(trm_elements(reads.at[j])) > trm_hint(group->kernel.count))
        return true;
  return false;
}

/* A group that nothing has read yet can move to the end, where all that the op needs is ready. */
static bool try_group(fuser *f, sequence *order, trm_group *group, const trm_op *op, int earliest) {
  if (!group || !group->members.count) return false;
  bool is_near = group->position + WINDOW >= order->next;
  bool stays = group->position >= earliest && (is_near || op->def == &trm_place_def);
  bool moves = !stays && !group->has_readers && group->position > order->barrier;
  if (!(stays || moves) || !trm_join_group(&f->s, group, op)) return false;
  if (moves) group->position = ++order->next;
  return true;
}

static trm_group *find_group(fuser *f, sequence *order, const trm_op *op, trm_tensors reads) {
  const trm_tensor *y = op->outputs.at[0];
  bool is_static = f->s.roles[y->id].is_static;
  /* A new value can take the old one's memory only after all that read it. */
  const trm_group *reader = f->replaces[y->id] ? f->last_readers[f->replaces[y->id]->id] : NULL;
  int earliest = reader && reader->first->graph == op->graph ? reader->position : 0;
  if (f->is_variable_write[y->id]) earliest = TRM_MAX(earliest, order->checked);
  trm_group *latest = NULL;
  for (int i = 0; i < reads.count; i++) {
    trm_group *group = maker(f, op, is_static, reads.at[i]);
    if (group && (!latest || group->position > latest->position)) latest = group;
  }
  if (latest) earliest = TRM_MAX(earliest, latest->position);
  if (try_group(f, order, latest, op, earliest)) return latest;
  for (int i = 0; i < reads.count; i++) {
    trm_group *group = maker(f, op, is_static, reads.at[i]);
    if (group != latest && try_group(f, order, group, op, earliest)) return group;
  }
  for (int i = order->all.count; i-- && i + WINDOW >= order->all.count;) {
    trm_group *group = order->all.at[i];
    if ((group->kernel.count <= TINY || shares_a_load(group, reads)) && !group->kernel.head &&
        group->position >= earliest && try_group(f, order, group, op, earliest))
      return group;
  }
  return NULL;
}

static void place_op(fuser *f, sequence orders[2], const trm_op *op) {
  const trm_role *role = op->outputs.count ? &f->s.roles[op->outputs.at[0]->id] : &(trm_role){0};
  bool is_leaf = op->def == &trm_view_def || op->def == &trm_iota_def;
  if (role->floats || (is_leaf && !role->is_stored) || op->def == &trm_border_def) return;
  sequence *order = &orders[!role->is_static];
  trm_tensors reads = {0};
  list_reads(f, op, &reads);
  bool is_fusable = trm_is_fusable(f->s.roles, op);
  trm_group *group = is_fusable && f->fuses ? find_group(f, order, op, reads) : NULL;
  if (!group) {
    group = TRM_NEW(trm_scratch(), trm_group, 1);
    *group = (trm_group){.first = op, .position = ++order->next, .is_static = role->is_static};
    TRM_PUSH(trm_scratch(), order->all, group);
    if (is_fusable) trm_start_group(&f->s, group, op);
    for (int i = 0; !is_fusable && i < op->outputs.count; i++)
      f->s.homes[op->outputs.at[i]->id].group = group;
    if (op->bodies[0]) order->barrier = group->position;
    if (trm_holds_check(op)) order->checked = group->position;
  }
  for (int i = 0; i < reads.count; i++) {
    int id = reads.at[i]->id;
    trm_group *source = f->s.homes[id].group, **last = &f->last_readers[id];
    if (source == group) continue;
    if (source) source->has_readers = true;
    f->s.roles[id].is_stored = true;
    if (!*last || (*last)->position < group->position) *last = group;
  }
}

static int operand_index(trm_tensors *inputs, trm_tensor *x) {
  for (int i = 0; i < inputs->count; i++)
    if (inputs->at[i] == x) return i;
  TRM_PUSH(trm_scratch(), *inputs, x);
  return inputs->count - 1;
}

/* Numbers the operands. The planner looks for the base of an update in the first input. */
static void list_operands(const trm_group *group, trm_kernel *kernel, trm_tensors *inputs,
                          trm_tensors *outputs) {
  for (; kernel->head && kernel->head_inputs < group->first->inputs.count; kernel->head_inputs++)
    TRM_PUSH(trm_scratch(), *inputs, group->first->inputs.at[kernel->head_inputs]);
  for (int i = 0; i < kernel->steps.count; i++) {
    trm_step *step = &kernel->steps.at[i];
    if (step->base) step->base = 1 + operand_index(inputs, step->tensor->producer->inputs.at[0]);
  }
  for (int i = 0; i < kernel->steps.count; i++) {
    trm_step *step = &kernel->steps.at[i];
    if (step->kind == TRM_STEP_LOAD) step->operand = operand_index(inputs, step->tensor);
  }
  for (int i = 0; i < kernel->steps.count; i++) {
    trm_step *step = &kernel->steps.at[i];
    if (step->kind == TRM_STEP_STORE)
      step->operand = inputs->count + operand_index(outputs, step->tensor);
  }
}

static void note_source(trm_arena *arena, trm_kernel *kernel, const trm_source *source) {
  for (int i = 0; i < kernel->sources.count; i++)
    if (kernel->sources.at[i] == source) return;
  TRM_PUSH(arena, kernel->sources, source);
}

/* A Border is made just before its first use. */
static trm_tensors ready_inputs(trm_rewriter *r, trm_tensors inputs) {
  for (int i = 0; i < inputs.count; i++) {
    const trm_tensor *x = inputs.at[i];
    if (trm_made_by(x, &trm_border_def) && !r->values[x->id])
      r->values[x->id] =
          trm_emit_like(&r->b, x->producer, trm_rewritten_all(r, x->producer->inputs)).at[0];
  }
  return trm_rewritten_all(r, inputs);
}

static void emit_kernel(trm_rewriter *r, trm_group *group) {
  fuser *f = r->state;
  trm_arena *arena = f->s.arena;
  trm_finish_group(&f->s, group);
  trm_kernel *kernel = trm_copy(arena, &group->kernel, sizeof *kernel);
  kernel->steps.at =
      trm_copy(arena, kernel->steps.at, (size_t)kernel->steps.count * sizeof(trm_step));

  trm_tensors inputs = {0}, outputs = {0};
  list_operands(group, kernel, &inputs, &outputs);
  /* Its operands alone may not show that it depends on sizes, and so cannot be hoisted. */
  unsigned flags = group->first->def->flags & (TRM_OP_OPAQUE | TRM_OP_UPDATES);
  trm_define_kernel(kernel, group->is_static ? flags : flags | TRM_OP_OPAQUE);
  note_source(arena, kernel, group->first->source);
  for (int i = 0; i < kernel->steps.count; i++) {
    trm_step *step = &kernel->steps.at[i];
    if (step->inputs && step->tensor && step->kind != TRM_STEP_LOAD)
      note_source(arena, kernel, step->tensor->producer->source);
    step->tensor = NULL;
  }
  trm_op *op = trm_add_primitive(&r->b, &kernel->def, ready_inputs(r, inputs), NULL, 0, NULL);
  for (int i = 0; i < outputs.count; i++)
    r->values[outputs.at[i]->id] = trm_op_add_output(op, &outputs.at[i]->type);
  /* The size of its scratch follows when the head is arranged. */
  if (kernel->head) trm_op_add_output(op, &(trm_type){TRM_UINT8, 1, {0}});
}

static void emit_group(trm_rewriter *r, trm_group *group) {
  const trm_op *op = group->first;
  r->b.source = op->source;
  if (group->members.count) {
    emit_kernel(r, group);
    return;
  }
  trm_tensors results = trm_rewrite_copy(r, op, ready_inputs(r, op->inputs));
  for (int i = 0; i < op->outputs.count; i++) r->values[op->outputs.at[i]->id] = results.at[i];
}

static int by_position(const void *first, const void *second) {
  return (*(trm_group *const *)first)->position - (*(trm_group *const *)second)->position;
}

static void walk(trm_rewriter *r, const trm_graph *graph) {
  fuser *f = r->state;
  sequence orders[2] = {0};
  for (int i = 0; i < graph->inputs.count; i++)
    f->replaces[graph->outputs.at[i]->id] = graph->inputs.at[i];
  for (int i = 0; i < graph->ops.count; i++) place_op(f, orders, graph->ops.at[i]);
  for (int i = 0; i < TRM_COUNT(orders); i++) {
    groups all = orders[i].all;
    if (all.count) qsort(all.at, (size_t)all.count, sizeof(trm_group *), by_position);
    for (int j = 0; j < all.count; j++) emit_group(r, all.at[j]);
  }
}

void trm_form_kernels(trm_program *program) {
  trm_arena *scratch = trm_scratch();
  int count = program->module->tensors.count;
  bool fuses = !trm_is_disabled(program, "fuse");
  fuser f = {{trm_arena_child(program->arena), trm_find_roles(program->module, fuses),
              TRM_NEW(scratch, trm_home, count)},
             fuses,
             TRM_NEW(scratch, trm_tensor *, count),
             TRM_NEW(scratch, trm_group *, count),
             trm_find_variable_writes(program->module)};
  trm_rewrite(program, &(trm_rewriter){.walk = walk, .state = &f});
  trm_prune(program);
}
