#include "transform/ambiguity.h"

#include <string.h>

#include "ops/primitive/primitives.h"
#include "transform/functionalise.h"

/* An op's access to storage through one of its inputs. */
typedef struct {
  const trm_op *op;
  const trm_tensor *through;
  bool writes;
} access;

typedef struct {
  TRM_VEC(access) reads, writes; /* Those that a later access may still clash with. */
} storage;

typedef TRM_VEC(const trm_tensor *) owners;

typedef struct {
  int *position, *chain; /* By op id. An op follows all from the position `chain` up to itself. */
  int *seen, searches;   /* By op id: the last search that reached it. */
  TRM_VEC(const trm_op *) stack;
  owners *owners;    /* By tensor id: the tensors whose storage it lies in. */
  storage *storages; /* By the owner's id. */
  bool *checked;     /* By graph id. */
} checker;

static bool is_view(const trm_op *op) { return op->in_place && op->def->flags & TRM_OP_VIEW; }

/* How many of the first inputs share storage with the output. */
static int aliased_inputs(const trm_tensor *y) {
  const trm_op *op = y->producer;
  if (!op || !op->in_place) return 0;
  if (!is_view(op)) return op->outputs.at[0] == y;
  return op->def->max_inputs == TRM_VARIADIC ? op->inputs.count : 1;
}

static const trm_op *dependency(const trm_op *op, int index) {
  if (index >= op->inputs.count) return op->after.at[index - op->inputs.count];
  return op->inputs.at[index] ? op->inputs.at[index]->producer : NULL;
}

static bool precedes(checker *c, const trm_op *earlier, const trm_op *later) {
  int position = c->position[earlier->id];
  c->searches++;
  c->stack.count = 0;
  TRM_PUSH(trm_scratch(), c->stack, later);
  while (c->stack.count) {
    const trm_op *op = c->stack.at[--c->stack.count];
    if (c->chain[op->id] <= position) return true;
    for (int i = 0; i < op->inputs.count + op->after.count; i++) {
      const trm_op *next = dependency(op, i);
      if (!next || c->position[next->id] < position || c->seen[next->id] == c->searches) continue;
      c->seen[next->id] = c->searches;
      TRM_PUSH(trm_scratch(), c->stack, next);
    }
  }
  return false;
}

/* The elements of `owner` that a tensor reaches, a flag for each. */
typedef struct {
  const trm_tensor *owner;
  bool *reached;
} footprint;

static bool *flags_for(const trm_tensor *x) {
  return TRM_NEW(trm_scratch(), bool, trm_elements(x));
}

static void mark(footprint *f, const trm_tensor *x, const bool *elements, int depth);

static void mark_step(footprint *f, const trm_op *view, const trm_tensor *step,
                      const bool *elements, int depth) {
  const trm_op *op = step->producer;
  if (step->kind == TRM_TENSOR_INPUT) {
    mark(f, trm_operand_behind(view, step), elements, depth + 1);
    return;
  }
  for (int i = 0; op && i < (op->def == &trm_concat_def ? op->inputs.count : 1); i++) {
    const trm_tensor *operand = op->inputs.at[i];
    bool *flags = flags_for(operand);
    if (op->def == &trm_view_def) {
      for (int64_t at = 0; at < trm_elements(step); at++)
        flags[trm_view_position(op->params, at)] |= elements[at];
    } else if (op->def == &trm_concat_def || op->def == &trm_pad_def) {
      trm_view part = trm_part_view(op, i);
      for (int64_t at = 0; at < trm_elements(operand); at++)
        flags[at] = elements[trm_view_position(&part, at)];
    } else {
      memset(flags, true, (size_t)trm_elements(operand));
    }
    mark_step(f, view, operand, flags, depth);
  }
}

static void mark(footprint *f, const trm_tensor *x, const bool *elements, int depth) {
  TRM_REQUIRE(depth <= TRM_MAX_VIEW_DEPTH, "views nest over %d deep", TRM_MAX_VIEW_DEPTH);
  while (aliased_inputs(x) && !is_view(x->producer)) x = x->producer->inputs.at[0];
  const trm_op *view = x->producer;
  for (int64_t at = 0; x == f->owner && at < trm_elements(x); at++) f->reached[at] |= elements[at];
  for (int i = 0; aliased_inputs(x) && i < view->outputs.count; i++)
    if (view->outputs.at[i] == x)
      mark_step(f, view, trm_view_steps(view, view->inputs).at[i], elements, depth);
}

static bool overlap(const trm_tensor *owner, const trm_tensor *x, const trm_tensor *y) {
  trm_arena mark_before = *trm_scratch();
  footprint prints[2] = {{owner, flags_for(owner)}, {owner, flags_for(owner)}};
  for (int i = 0; i < 2; i++) {
    const trm_tensor *through = i ? y : x;
    mark(&prints[i], through, memset(flags_for(through), true, (size_t)trm_elements(through)), 0);
  }
  bool found = false;
  for (int64_t at = 0; at < trm_elements(owner); at++)
    found |= prints[0].reached[at] && prints[1].reached[at];
  trm_arena_rewind(trm_scratch(), mark_before);
  return found;
}

static void require_order(checker *c, const trm_tensor *owner, access earlier, access later) {
  if (precedes(c, earlier.op, later.op) || !overlap(owner, earlier.through, later.through)) return;
  char first[512], second[512];
  trm_describe_source(earlier.op->source, first, sizeof first);
  trm_describe_source(later.op->source, second, sizeof second);
  trm_raise(TRM_INVALID,
            "in-place ambiguity: %s %s '%s', and %s %s it, in no given order. Put both in a "
            "sequence (popxl.in_sequence), or pass the result of the first to the second",
            first, earlier.writes ? "writes" : "reads", owner->name, second,
            later.writes ? "writes" : "reads");
}

/* Whether no view lies between `x` and its storage. */
static bool is_whole(const trm_tensor *x) {
  while (aliased_inputs(x) && !is_view(x->producer)) x = x->producer->inputs.at[0];
  return !aliased_inputs(x);
}

static void note(checker *c, const trm_tensor *owner, access now) {
  storage *s = &c->storages[owner->id];
  for (int i = 0; i < s->writes.count; i++) require_order(c, owner, s->writes.at[i], now);
  if (!now.writes) {
    TRM_PUSH(trm_scratch(), s->reads, now);
    return;
  }
  for (int i = 0; i < s->reads.count; i++) require_order(c, owner, s->reads.at[i], now);
  /* What follows a write to all of the storage follows everything before it. */
  if (s->reads.count + s->writes.count && is_whole(now.through))
    s->reads.count = s->writes.count = 0;
  TRM_PUSH(trm_scratch(), s->writes, now);
}

static owners owners_of(checker *c, const trm_tensor *x) {
  owners *known = &c->owners[x->id];
  if (!known->count) TRM_PUSH(trm_scratch(), *known, x);
  return *known;
}

static void share_owners(checker *c, const trm_tensor *y) {
  owners *all = &c->owners[y->id];
  for (int i = 0; i < aliased_inputs(y); i++) {
    owners more = owners_of(c, y->producer->inputs.at[i]);
    for (int j = 0; j < more.count; j++) {
      bool is_new = true;
      for (int k = 0; k < all->count; k++) is_new &= all->at[k] != more.at[j];
      if (is_new) TRM_PUSH(trm_scratch(), *all, more.at[j]);
    }
  }
}

static bool writes_input(const trm_op *op, int index) {
  trm_ints modifies = op->def->infer ? trm_attr_ints(op, "modifies") : (trm_ints){0};
  for (int i = 0; i < modifies.count; i++)
    if (modifies.at[i] == index) return true;
  return op->in_place && !index;
}

static void check_op(checker *c, const trm_op *op, int position, const trm_op *previous) {
  c->position[op->id] = c->chain[op->id] = position;
  for (int i = 0; previous && i < op->inputs.count + op->after.count; i++)
    if (dependency(op, i) == previous) c->chain[op->id] = c->chain[previous->id];
  for (int i = 0; i < op->outputs.count; i++) share_owners(c, op->outputs.at[i]);
  for (int i = 0; i < op->inputs.count && !is_view(op); i++) {
    const trm_tensor *x = op->inputs.at[i];
    owners all = x ? owners_of(c, x) : (owners){0};
    for (int j = 0; j < all.count; j++) note(c, all.at[j], (access){op, x, writes_input(op, i)});
  }
}

void trm_refuse_ambiguous_writes(const trm_module *module) {
  trm_arena *arena = trm_scratch(), before = *arena;
  checker c = {.position = TRM_NEW(arena, int, module->ops.count),
               .chain = TRM_NEW(arena, int, module->ops.count),
               .seen = TRM_NEW(arena, int, module->ops.count),
               .owners = TRM_NEW(arena, owners, module->tensors.count),
               .storages = TRM_NEW(arena, storage, module->tensors.count),
               .checked = TRM_NEW(arena, bool, module->graphs.count)};
  TRM_VEC(const trm_graph *) pending = {0};
  TRM_PUSH(arena, pending, module->graphs.at[TRM_MAIN_GRAPH]);
  while (pending.count) {
    trm_ops order = trm_graph_order(pending.at[--pending.count]);
    for (int i = 0; i < order.count; i++) {
      const trm_op *op = order.at[i];
      check_op(&c, op, i, i ? order.at[i - 1] : NULL);
      for (int j = 0; j < TRM_COUNT(op->bodies) && op->bodies[j]; j++) {
        if (!c.checked[op->bodies[j]->id]) TRM_PUSH(arena, pending, op->bodies[j]);
        c.checked[op->bodies[j]->id] = true;
      }
    }
  }
  trm_arena_rewind(arena, before);
}
