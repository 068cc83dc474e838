/* Values become places in buffers. A result takes over a buffer only if all in it is dead, or dies
 * at this op and is read there through the index map of the write. */
#include "compile/plan.h"

#include "base/mapped.h"
#include "base/pages.h"
#include "compile/export.h"
#include "compile/liveness.h"
#include "compile/recipe.h"

/* Smaller outputs are copied: it costs less than checking that the host's memory is safe to use. */
enum { LEND_BYTES = 16 * 1024 };

typedef struct {
  trm_allocation span;    /* Its `bytes` are set only if it is prepared. */
  const trm_tensor *like; /* That fills it. */
  trm_size bytes;
  int index;    /* Among the working buffers. */
  trm_ref home; /* Its base is TRM_BASE_WORK until something better is known. */
  int busy;     /* The last use of the values that it has held so far. */
  int written;
  int slot;         /* If not zero, a base that points at it or at memory that the host lends. */
  bool is_variable; /* A variable itself, and not its shadow. */
  bool is_fixed;    /* Never written by a run. */
  int reservations; /* As a variable, or as what a body hands on: only that value may take it. */
  int claimed;      /* The last If or Repeat to gather a result in it. */
  const trm_tensor *first;
  bool is_read_again; /* After the session is made. */
} buffer;

typedef struct {
  buffer *in;
  trm_size offset;
} place;

typedef struct {
  trm_ref *ref;
  place at;
  bool skips_slot;
} unresolved;

typedef struct {
  int launch;
  const trm_op *store;
} offer;

typedef struct {
  const trm_program *program;
  trm_executable *plan;
  trm_liveness live;
  bool reuses;
  place *places;    /* By tensor id. */
  buffer **wishes;  /* Likewise: where the value must end up. */
  bool *is_offered; /* Likewise: whether the host may lend memory for it. */
  TRM_VEC(buffer *) buffers;
  TRM_VEC(unresolved) refs;
  TRM_VEC(offer) offers;
  bool runs_once; /* Of the ops being planned. */
  trm_exporter exporter;
  bool shares_host_memory;

  TRM_VEC(const trm_op *) borrows; /* The loads that point at the host's memory. */
} planner;

static trm_size bytes_of(const trm_tensor *x) { return trm_size_in_bytes(&x->type); }

static buffer *new_buffer(planner *p, const trm_tensor *like, int position) {
  buffer *fresh = TRM_NEW(trm_scratch(), buffer, 1);
  *fresh = (buffer){.span = {.start = position, .end = position},
                    .like = like,
                    .bytes = bytes_of(like),
                    .home.base = TRM_BASE_WORK,
                    .busy = position,
                    .written = position};
  TRM_PUSH(trm_scratch(), p->buffers, fresh);
  return fresh;
}

static void hold(buffer *held, int until) {
  held->busy = TRM_MAX(held->busy, until);
  held->span.end = TRM_MAX(held->span.end, until);
}

static void put(planner *p, const trm_tensor *x, place at) {
  p->places[x->id] = at;
  if (!at.in->first) at.in->first = x;
  hold(at.in, p->live.last_use[x->id]);
}

static place place_of(planner *p, const trm_tensor *x) {
  if (!p->places[x->id].in) {
    buffer *constant = p->places[x->id].in = new_buffer(p, x, 0);
    constant->home = (trm_ref){TRM_BASE_ZERO, (uintptr_t)x->data};
    constant->is_fixed = true;
  }
  return p->places[x->id];
}

static trm_launch *launch(planner *p, trm_launch_kind kind, const trm_op *op, int ref_count) {
  trm_executable *plan = p->plan;
  trm_ref *refs = TRM_NEW(p->program->arena, trm_ref, ref_count);
  TRM_PUSH(p->program->arena, plan->launches,
           (trm_launch){.kind = kind,
                        .ref_count = ref_count,
                        .op = op ? trm_export_op(&p->exporter, op) : NULL,
                        .refs = refs,
                        .position = op ? p->live.position[op->id] : 0});
  plan->most_refs = TRM_MAX(plan->most_refs, ref_count);
  return &plan->launches.at[plan->launches.count - 1];
}

static void refer(planner *p, trm_launch *user, int index, place at) {
  at.in->is_read_again |= !p->runs_once;
  bool skips_slot = user->kind == TRM_LAUNCH_LOAD || user->kind == TRM_LAUNCH_LEND;
  TRM_PUSH(trm_scratch(), p->refs, (unresolved){&user->refs[index], at, skips_slot});
}

static void copy(planner *p, place from, buffer *to, int position) {
  trm_launch *added = launch(p, TRM_LAUNCH_COPY, NULL, 2);
  added->amount = to->bytes;
  added->position = position;
  added->writes_variable = to->is_variable;
  added->is_pure = true;
  refer(p, added, 0, from);
  refer(p, added, 1, (place){to, 0});
  hold(to, position);
  to->written = position;
}

/* Moves all values at once: one that sits where another is going is first set aside. */
static void move_all(planner *p, trm_tensors values, buffer **targets, int position) {
  place *from = TRM_NEW(trm_scratch(), place, values.count);
  for (int i = 0; i < values.count; i++) {
    from[i] = place_of(p, values.at[i]);
    if (from[i].in != targets[i]) targets[i]->written = position;
  }
  for (int i = 0; i < values.count; i++) {
    if (from[i].in == targets[i] || from[i].in->written != position) continue;
    buffer *aside = new_buffer(p, values.at[i], position);
    copy(p, from[i], aside, position);
    from[i] = (place){aside, 0};
  }
  for (int i = 0; i < values.count; i++)
    if (from[i].in != targets[i]) copy(p, from[i], targets[i], position);
}

static bool is_alias(const trm_op *op) {
  return op->def == &trm_view_def && trm_view_is_contiguous(op->params);
}

/* Asks for `x`, and for the values that it is an update of, to be made in `target`. */
static void wish(planner *p, const trm_graph *graph, const trm_tensor *x, buffer *target) {
  while (x->graph == graph && x->producer && !x->producer->prepares && !p->wishes[x->id] &&
         bytes_of(x) == target->bytes) {
    const trm_op *op = x->producer;
    p->wishes[x->id] = target;
    int operand = 0;
    while (op->outputs.at[operand] != x) operand++;
    bool updates = !operand && (is_alias(op) || op->def->flags & TRM_OP_UPDATES);
    if (!updates && op->def != TRM_REPEAT_DEF) break;
    x = op->inputs.at[operand];
  }
}

static bool can_write(planner *p, const trm_op *op, int output, const buffer *target) {
  int position = p->live.position[op->id];
  if (target->is_fixed || target->bytes != bytes_of(op->outputs.at[output])) return false;
  if (target->busy > position || target->written == position) return false;
  for (int i = 0; i < op->inputs.count; i++) {
    if (place_of(p, op->inputs.at[i]).in != target) continue;
    if (!p->reuses || bytes_of(op->inputs.at[i]) != target->bytes || !op->def->may_overwrite ||
        !op->def->may_overwrite(op, output, i))
      return false;
  }
  return true;
}

/* A gradient that took over a buffer of the forward pass could not be made in the host's memory. */
static buffer *choose(planner *p, const trm_op *op, int output) {
  const trm_tensor *y = op->outputs.at[output];
  if (p->wishes[y->id] && can_write(p, op, output, p->wishes[y->id])) return p->wishes[y->id];
  for (int i = 0; i < op->inputs.count; i++) {
    buffer *held = place_of(p, op->inputs.at[i]).in;
    bool is_on_tape = p->plan->pause && held->span.start < p->plan->pause;
    if (!held->reservations && !(is_on_tape && p->is_offered[y->id]) &&
        can_write(p, op, output, held))
      return held;
  }
  return new_buffer(p, y, p->live.position[op->id]);
}

static void plan_plain(planner *p, const trm_op *op) {
  int position = p->live.position[op->id];
  if (is_alias(op)) {
    place at = place_of(p, op->inputs.at[0]);
    at.offset = trm_size_mad(((const trm_view *)op->params)->offset,
                             (int64_t)trm_dtype_size(op->outputs.at[0]->type.dtype), at.offset);
    put(p, op->outputs.at[0], at);
    return;
  }
  bool borrows =
      op->def == &trm_host_load_def && !p->wishes[op->outputs.at[0]->id] && p->shares_host_memory;
  trm_launch_kind kind = borrows                          ? TRM_LAUNCH_LOAD
                         : op->def == &trm_collective_def ? TRM_LAUNCH_COLLECTIVE
                                                          : TRM_LAUNCH_EVALUATE;
  trm_launch *added = launch(p, kind, op, op->inputs.count + op->outputs.count);
  added->is_pure = kind == TRM_LAUNCH_EVALUATE && !(op->def->flags & TRM_OP_EFFECT);
  p->plan->is_random |= op->def == &trm_next_seed_def;
  for (int i = 0; i < op->inputs.count; i++) refer(p, added, i, place_of(p, op->inputs.at[i]));
  for (int i = 0; i < op->outputs.count; i++) {
    buffer *target = choose(p, op, i);
    target->written = position;
    added->writes_variable |= target->is_variable;
    put(p, op->outputs.at[i], (place){target, 0});
    refer(p, added, op->inputs.count + i, (place){target, 0});
    if (!borrows) continue;
    target->is_fixed = true;
    added->slot = target->slot = p->plan->base_count++;
    TRM_PUSH(trm_scratch(), p->borrows, op);
  }
}

static void plan_ops(planner *p, const trm_graph *graph, int first, int end);

static void plan_body(planner *p, const trm_graph *body, buffer **targets) {
  for (int i = 0; i < body->outputs.count; i++) wish(p, body, body->outputs.at[i], targets[i]);
  plan_ops(p, body, 0, body->ops.count);
  move_all(p, body->outputs, targets, p->live.end[body->id]);
}

/* Where the results of an If or a Repeat gather. All else in them must be dead by `free_at`. */
static buffer **choose_targets(planner *p, const trm_op *op, int free_at) {
  int position = p->live.position[op->id];
  buffer **targets = TRM_NEW(trm_scratch(), buffer *, op->outputs.count);
  for (int i = 0; i < op->outputs.count; i++) {
    trm_size bytes = bytes_of(op->outputs.at[i]);
    buffer *target = p->wishes[op->outputs.at[i]->id];
    if ((!target || target->busy > free_at) && op->def == TRM_REPEAT_DEF && p->reuses) {
      target = place_of(p, op->inputs.at[i]).in;
      if (target->reservations || target->is_fixed || target->bytes != bytes) target = NULL;
    }
    if (!target || target->busy > free_at || target->claimed == position)
      target = new_buffer(p, op->outputs.at[i], position);
    target->claimed = position;
    target->reservations++;
    targets[i] = target;
  }
  return targets;
}

static void finish_region(planner *p, const trm_op *op, buffer **targets, int end) {
  for (int i = 0; i < op->outputs.count; i++) {
    targets[i]->reservations--;
    hold(targets[i], end);
    put(p, op->outputs.at[i], (place){targets[i], 0});
  }
}

static int here(const planner *p) { return p->plan->launches.count; }

static void plan_if(planner *p, const trm_op *op) {
  int end = p->live.end[op->bodies[1]->id], test = here(p);
  buffer **targets = choose_targets(p, op, end);
  refer(p, launch(p, TRM_LAUNCH_JUMP_UNLESS, op, 1), 0, place_of(p, op->inputs.at[0]));
  plan_body(p, op->bodies[0], targets);
  int leave = here(p);
  launch(p, TRM_LAUNCH_JUMP, op, 0);
  p->plan->launches.at[test].target = here(p);
  plan_body(p, op->bodies[1], targets);
  p->plan->launches.at[leave].target = here(p);
  finish_region(p, op, targets, end);
}

static void plan_repeat(planner *p, const trm_op *op) {
  const trm_graph *body = op->bodies[0];
  int position = p->live.position[op->id], counter = p->plan->counter_count;
  buffer **targets = choose_targets(p, op, position);
  move_all(p, op->inputs, targets, position);
  for (int i = 0; i < body->inputs.count; i++) put(p, body->inputs.at[i], (place){targets[i], 0});
  bool is_counted = trm_attr_find(op, "count") != NULL;
  if (is_counted) {
    trm_launch *start = launch(p, TRM_LAUNCH_START_COUNT, op, 0);
    start->amount = trm_attr_symbolic(op, "count", 0);
    start->slot = p->plan->counter_count++;
  }
  int test = here(p);
  if (is_counted)
    launch(p, TRM_LAUNCH_COUNT_DOWN, op, 0)->slot = counter;
  else
    refer(p, launch(p, TRM_LAUNCH_JUMP_UNLESS, op, 1), 0, (place){targets[0], 0});
  plan_body(p, body, targets);
  if (is_counted && op->graph->id == TRM_MAIN_GRAPH) launch(p, TRM_LAUNCH_MEET, op, 0);
  launch(p, TRM_LAUNCH_JUMP, op, 0)->target = test;
  p->plan->launches.at[test].target = here(p);
  finish_region(p, op, targets, p->live.end[body->id]);
}

static void plan_ops(planner *p, const trm_graph *graph, int first, int end) {
  for (int i = first; i < end; i++) {
    const trm_op *op = graph->ops.at[i];
    if (op->def == TRM_IF_DEF)
      plan_if(p, op);
    else if (op->def == TRM_REPEAT_DEF)
      plan_repeat(p, op);
    else
      plan_plain(p, op);
  }
}

static buffer *variable_buffer(planner *p, const trm_tensor *x, int base) {
  buffer *own = new_buffer(p, x, 0);
  own->home.base = base;
  own->reservations = 1;
  return own;
}

/* Gives where each variable's last value goes. */
static buffer **plan_variables(planner *p, const trm_graph *main) {
  buffer **targets = TRM_NEW(trm_scratch(), buffer *, main->inputs.count);
  for (int i = 0; i < main->inputs.count; i++) {
    const trm_tensor *x = main->inputs.at[i];
    targets[i] = variable_buffer(p, x, TRM_BASE_VARIABLES + i);
    targets[i]->is_variable = true;
    put(p, x, (place){targets[i], 0});
    p->plan->variables.at[i].is_written = x != main->outputs.at[i];
    if (x != main->outputs.at[i] && p->live.may_stop) {
      trm_shadow shadow = {p->plan->base_count++, i};
      TRM_PUSH(p->program->arena, p->plan->shadows, shadow);
      targets[i] = variable_buffer(p, x, shadow.base);
    }
    wish(p, main, main->outputs.at[i], targets[i]);
  }
  return targets;
}

/* What outlives the ops from `first` to `end` keeps its memory for good. */
static void plan_preparation(planner *p, const trm_graph *main, int first, int end,
                             int64_t *offsets) {
  trm_executable *plan = p->plan;
  trm_preparation added = {.first = here(p), .base = plan->base_count};
  int first_buffer = p->buffers.count;
  p->runs_once = !main->ops.at[first]->preparation;
  plan_ops(p, main, first, end);
  p->runs_once = false;
  added.end = here(p);
  if (added.first == added.end) return;
  TRM_VEC(trm_allocation *) kept = {0};
  for (int i = first_buffer; i < p->buffers.count; i++) {
    buffer *each = p->buffers.at[i];
    if (each->home.base != TRM_BASE_WORK ||
        each->busy <= p->live.position[main->ops.at[end - 1]->id])
      continue;
    each->home.base = added.base;
    each->is_fixed = true;
    each->span.bytes = (size_t)each->bytes;
    TRM_PUSH(trm_scratch(), kept, &each->span);
  }
  added.bytes = trm_assign_offsets(kept.at, kept.count);
  added.offset = plan->prepared_bytes;
  for (int i = first; i < end; i++)
    for (int j = 0; j < main->ops.at[i]->outputs.count; j++) {
      int id = main->ops.at[i]->outputs.at[j]->id;
      const buffer *in = p->places[id].in;
      offsets[id] = in->home.base == added.base ? (int64_t)in->span.offset : TRM_NOT_KEPT;
    }
  trm_write_recipe(p->program, main->ops.at + first, end - first, offsets, &added);
  for (int i = 0; i < added.sources.count; i++)
    plan->variables.at[added.sources.at[i]].is_prepared = true;
  plan->base_count++;
  plan->prepared_bytes += added.bytes;
  TRM_PUSH(p->program->arena, plan->preparations, added);
}

/* Gives the number of ops that they hold. */
static int plan_preparations(planner *p, const trm_graph *main) {
  int64_t *offsets = TRM_NEW(trm_scratch(), int64_t, p->program->module->tensors.count);
  trm_op *const *ops = main->ops.at;
  int end = 0;

  for (int first = 0; first < main->ops.count && ops[first]->prepares; first = end) {
    while (end < main->ops.count && ops[end]->prepares &&
           ops[end]->preparation == ops[first]->preparation)
      end++;
    plan_preparation(p, main, first, end, offsets);
  }
  p->plan->prepare_count = here(p);
  return end;
}

static bool is_large_store(const planner *p, const trm_op *op) {
  return op->def == &trm_host_store_def && p->shares_host_memory &&
         bytes_of(op->inputs.at[0]) >= LEND_BYTES;
}

/* Adds a launch for each large output, which does nothing until it has a slot. */
static void offer_outputs(planner *p, trm_op *const *ops, int count) {
  for (int i = 0; i < count; i++) {
    if (!is_large_store(p, ops[i])) continue;
    trm_view view;
    p->is_offered[trm_view_base(ops[i]->inputs.at[0], &view)->id] = true;
    TRM_PUSH(trm_scratch(), p->offers, (offer){here(p), ops[i]});
    launch(p, TRM_LAUNCH_LEND, ops[i], 1);
  }
}

/* A large output is computed in the host's memory, if nothing writes its buffer afterwards, and the
 * buffer is needed in one pass alone. */
static void lend_outputs(planner *p) {
  int *stores = TRM_NEW(trm_scratch(), int, p->program->streams.count);
  for (int i = 0; i < here(p); i++) {
    const trm_launch *each = &p->plan->launches.at[i];
    if (each->kind == TRM_LAUNCH_EVALUATE && each->op->routine == &trm_host_store_routine)
      stores[trm_stream_of(each->op)]++;
  }
  for (int i = 0; i < p->offers.count; i++) {
    const trm_op *op = p->offers.at[i].store;
    trm_launch *lend = &p->plan->launches.at[p->offers.at[i].launch];
    buffer *held = place_of(p, op->inputs.at[0]).in;
    if (stores[trm_stream_of(lend->op)] > 1 || held->home.base != TRM_BASE_WORK || held->slot ||
        held->bytes != bytes_of(op->inputs.at[0]) || held->written > p->live.position[op->id] ||
        (held->span.start < p->plan->pause && p->plan->pause < held->span.end))
      continue;
    lend->slot = held->slot = p->plan->base_count++;
    refer(p, lend, 0, (place){held, 0});
  }
}

/* The inputs that the backward pass reads may have moved since the forward pass. */
static void borrow_again(planner *p) {
  for (int i = 0; i < p->borrows.count; i++) {
    const trm_op *op = p->borrows.at[i];
    buffer *held = place_of(p, op->outputs.at[0]).in;
    if (held->busy < p->plan->pause) continue;
    trm_launch *load = launch(p, TRM_LAUNCH_LOAD, op, 1);
    load->slot = held->slot;
    load->position = p->plan->pause;
    refer(p, load, 0, (place){held, 0});
  }
}

static void plan_passes(planner *p, const trm_graph *main, int first) {
  trm_op *const *ops = main->ops.at;
  int end = first;
  while (end < main->ops.count && ops[end]->def != &trm_pause_def) end++;
  if (end > first) offer_outputs(p, ops + first, end - first);
  plan_ops(p, main, first, end);
  if (end == main->ops.count) return;
  p->plan->pause = p->live.position[ops[end]->id];
  p->plan->backward_start = here(p);
  borrow_again(p);
  offer_outputs(p, ops + end, main->ops.count - end);
  plan_ops(p, main, end + 1, main->ops.count);
}

/* Small constants go when the Program does. Of those that lie in a mapped file, the host needs a
 * copy if it reads them after the session is made. */
static void detach_constants(planner *p) {
  trm_arena *arena = p->program->arena;
  for (int i = 0; i < p->buffers.count; i++) {
    buffer *each = p->buffers.at[i];
    const void *data = (const void *)each->home.offset;
    size_t bytes = (size_t)each->bytes;
    if (each->home.base != TRM_BASE_ZERO) continue;
    if (trm_elements(each->like) <= TRM_FOLD_ELEMENTS) {
      each->home.offset = (uintptr_t)trm_copy(arena, data, bytes);
    } else if (p->shares_host_memory && each->is_read_again && trm_is_mapped(data)) {
      each->home.offset = (uintptr_t)trm_alloc_pages(arena, bytes);
      trm_copy_releasing((void *)each->home.offset, data, bytes);
    }
    TRM_PUSH(arena, p->plan->constants,
             (trm_constant_bytes){(const void *)each->home.offset, bytes});
  }
}

static void resolve(planner *p) {
  trm_executable *plan = p->plan;
  trm_arena *arena = p->program->arena;
  for (int i = 0; i < p->buffers.count; i++) {
    buffer *each = p->buffers.at[i];
    if (each->home.base != TRM_BASE_WORK) continue;
    each->index = plan->working.count;
    const trm_op *maker = each->first ? each->first->producer : NULL;
    TRM_PUSH(arena, plan->working,
             (trm_planned){each->span, trm_export_type(&p->exporter, each->like),
                           maker ? maker->source : NULL});
  }
  for (int i = 0; i < p->refs.count; i++) {
    unresolved each = p->refs.at[i];
    const buffer *in = each.at.in;
    bool has_slot = in->slot && !each.skips_slot;
    each.ref->base = has_slot ? in->slot : in->home.base;
    if (each.ref->base == TRM_BASE_WORK) {
      TRM_PUSH(arena, plan->placements, (trm_placement){each.ref, in->index, each.at.offset});
      continue;
    }
    size_t start = has_slot ? 0 : in->home.offset + in->span.offset;
    each.ref->offset = start + (uintptr_t)trm_hint(each.at.offset);
    if (trm_is_symbolic(each.at.offset))
      TRM_PUSH(arena, plan->placements, (trm_placement){each.ref, -1, each.at.offset, start});
  }
}

/* The lists have stopped growing, so their entries stay where they are. */
static void finish_sizes(planner *p) {
  trm_executable *plan = p->plan;
  trm_exporter *e = &p->exporter;
  for (int i = 0; i < p->program->streams.count; i++)
    TRM_PUSH(e->arena, plan->streams, p->program->streams.at[i]);
  for (int i = 0; i < plan->streams.count; i++)
    for (int axis = 0; axis < plan->streams.at[i].type.rank; axis++)
      trm_export_size(e, &plan->streams.at[i].type.dims[axis]);
  for (int i = 0; i < plan->placements.count; i++)
    trm_export_size(e, &plan->placements.at[i].offset);
  for (int i = 0; i < plan->launches.count; i++) trm_export_size(e, &plan->launches.at[i].amount);
  if (e->formulas) trm_finish_formulas(e->formulas);
  plan->formulas = e->formulas;
}

void trm_make_plan(const trm_program *program, trm_executable *plan) {
  const trm_graph *main = trm_program_main(program);
  int tensors = program->module->tensors.count;
  plan->base_count = TRM_BASE_VARIABLES + main->inputs.count;
  planner p = {program,
               plan,
               trm_find_liveness(program->module),
               !trm_is_disabled(program, "reuse"),
               TRM_NEW(trm_scratch(), place, tensors),
               TRM_NEW(trm_scratch(), buffer *, tensors),
               TRM_NEW(trm_scratch(), bool, tensors),
               .exporter = trm_start_export(program),
               .shares_host_memory = program->device->calls->shares_host_memory};
  buffer **targets = plan_variables(&p, main);
  plan_passes(&p, main, plan_preparations(&p, main));
  move_all(&p, main->outputs, targets, p.live.end[main->id]);
  lend_outputs(&p);
  detach_constants(&p);
  resolve(&p);
  finish_sizes(&p);
}
