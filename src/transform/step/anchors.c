/* Sending tensors to the host, as often as each anchor asks. */
#include <string.h>

#include "base/table.h"
#include "transform/step/stepper.h"

static bool is_state(const trm_anchor *anchor) { return anchor->role > TRM_ROLE_GRADIENT; }

static bool is_setting(const trm_anchor *anchor) { return (int)anchor->role >= TRM_ROLES; }

static bool changes_in_update(const trm_anchor *anchor) {
  return anchor->role != TRM_ROLE_ACCUMULATOR && anchor->role != TRM_ROLE_LOSS_SCALE &&
         anchor->role < TRM_ROLE_LOSS_SCALE_STATISTICS;
}

static int slot_of(const trm_stepper *s, const trm_anchor *anchor) {
  trm_tensor_id owner =
      anchor->role < TRM_ROLE_LOSS_SCALE ? trm_forward_tensor(s, anchor->tensor)->id : TRM_NONE;
  int slot = s->step->slots[owner][anchor->role];
  TRM_REQUIRE(slot != TRM_NO_SLOT, "this step keeps nothing that anchor '%s' could return",
              anchor->name);
  return slot;
}

static bool is_role(unsigned role) {
  return role <= TRM_ROLE_DECAY_FACTOR || role - TRM_ROLE_SETTING <= TRM_ALPHA;
}

static void check(const trm_stepper *s, const trm_anchor *anchor, trm_table *names) {
  TRM_REQUIRE(anchor->name && is_role(anchor->role) && (unsigned)anchor->returns <= TRM_RETURN_SUM,
              "an anchor needs a name, a role and a way to return");
  void **seen = trm_table_slot(names, anchor->name, strlen(anchor->name));
  TRM_REQUIRE(!*seen, "two anchors are named '%s'", anchor->name);
  *seen = names;
  TRM_REQUIRE(anchor->role == TRM_ROLE_VALUE || s->options.optimizer,
              "anchor '%s' exists only in training", anchor->name);
  int64_t batches = (int64_t)s->options.iterations * s->options.accumulation;
  TRM_REQUIRE(
      anchor->returns != TRM_RETURN_EVERY_N || (anchor->period > 0 && anchor->period <= batches),
      "the period of anchor '%s' is %d, but must be from 1 to the %lld micro-batches", anchor->name,
      anchor->period, (long long)batches);
}

static bool has_loops(const trm_stepper *s) {
  return s->options.iterations > 1 || s->options.accumulation > 1;
}

static trm_type type_of(const trm_stepper *s, const trm_anchor *anchor) {
  if (is_setting(anchor)) return (trm_type){TRM_FLOAT32};
  return (is_state(anchor) ? s->slots.at[slot_of(s, anchor)]
                           : trm_forward_tensor(s, anchor->tensor))
      ->type;
}

void trm_begin_anchors(trm_stepper *s) {
  trm_table names = {.arena = trm_scratch()};
  s->sums = TRM_NEW(trm_scratch(), int, s->options.anchor_count);
  for (int i = 0; i < s->options.anchor_count; i++) {
    const trm_anchor *anchor = &s->options.anchors[i];
    check(s, anchor, &names);
    trm_type type = type_of(s, anchor);
    if (trm_is_narrow(type.dtype)) type.dtype = TRM_FLOAT32;
    bool is_summed = anchor->returns == TRM_RETURN_SUM && has_loops(s);
    s->sums[i] = is_summed ? trm_add_slot(s, trm_full(&s->b, &type, 0)) : TRM_NO_SLOT;
  }
}

static void store(trm_builder *b, const char *name, trm_tensor *value) {
  trm_emit_many(b, "HostStore", TRM_LIST(value), TRM_ATTRS(TRM_STRING("stream", name)), 0);
}

static void store_if(trm_builder *b, trm_tensor *condition, const char *name, trm_tensor *value) {
  trm_module *module = b->graph->module;
  trm_builder yes = {trm_graph_new(module, "store"), b->source, false};
  const trm_graph *no = trm_graph_new(module, "skip");
  store(&yes, name, trm_tensor_new(yes.graph, TRM_TENSOR_INPUT, NULL, &value->type, NULL));
  trm_emit_many(b, "If", TRM_LIST(condition, value),
                TRM_ATTRS(TRM_GRAPH("then_branch", yes.graph), TRM_GRAPH("else_branch", no)), 0);
}

/* NULL if there is no such loop. */
static trm_tensor *count_in(const trm_stepper *s, int counter) {
  return counter == TRM_NO_SLOT ? NULL : s->slots.at[counter];
}

/* The number of the current micro-batch in the whole step, or NULL if it is the only one. After a
 * round's update, it is that of the round's last. */
static trm_tensor *batch_number(trm_stepper *s) {
  trm_builder *b = &s->b;
  int accumulation = s->options.accumulation;
  trm_tensor *round = count_in(s, s->round), *within = count_in(s, s->micro_batch);
  if (accumulation == 1) return round;
  within = within ? trm_cast(b, within, TRM_INT64) : trm_number(b, TRM_INT64, accumulation - 1);
  if (!round) return within;
  return trm_add(b, trm_with(b, TRM_MUL, trm_cast(b, round, TRM_INT64), accumulation), within);
}

/* `condition` and `fn(count % period, period - 1)`. Either tensor may be NULL. */
static trm_tensor *and_count(trm_stepper *s, trm_tensor *condition, trm_fn fn, trm_tensor *count,
                             int period) {
  if (!count || period == 1) return condition;
  trm_builder *b = &s->b;
  trm_tensor *test = trm_with(b, fn, trm_with(b, TRM_REM, count, period), period - 1);
  return condition ? trm_binary(b, TRM_AND, condition, test) : test;
}

static void record(trm_stepper *s, int index, trm_tensor *value, trm_tensor *condition) {
  trm_builder *b = &s->b;
  const trm_anchor *anchor = &s->options.anchors[index];
  if (s->sums[index] != TRM_NO_SLOT) {
    trm_tensor **sum = &s->slots.at[s->sums[index]];
    trm_fn fn = value->type.dtype == TRM_BOOL ? TRM_OR : TRM_ADD;
    trm_tensor *more = trm_binary(b, fn, *sum, trm_widen(b, value));
    *sum = condition ? trm_select(b, condition, more, *sum) : more;
    return;
  }
  if (anchor->returns == TRM_RETURN_FINAL) {
    condition = and_count(s, condition, TRM_EQ, count_in(s, s->round), s->options.iterations);
    condition =
        and_count(s, condition, TRM_EQ, count_in(s, s->micro_batch), s->options.accumulation);
  } else if (anchor->returns == TRM_RETURN_EVERY_N) {
    condition = and_count(s, condition, TRM_EQ, batch_number(s), anchor->period);
  }
  if (condition)
    store_if(b, condition, anchor->name, value);
  else
    store(b, anchor->name, value);
}

void trm_record_anchor(trm_stepper *s, int anchor, trm_tensor *value) {
  record(s, anchor, value, NULL);
}

/* What an update changes is sent after it, in place of the round's last micro-batch. */
void trm_record_state_anchors(trm_stepper *s, bool updated) {
  for (int i = 0; i < s->options.anchor_count; i++) {
    const trm_anchor *anchor = &s->options.anchors[i];
    if (!is_state(anchor)) continue;
    trm_tensor *value =
        is_setting(anchor) ? trm_anchored_setting(s, anchor) : s->slots.at[slot_of(s, anchor)];
    if (!changes_in_update(anchor)) {
      if (!updated) record(s, i, value, NULL);
    } else if (updated) {
      record(s, i, value, NULL);
    } else if (s->micro_batch != TRM_NO_SLOT && anchor->returns != TRM_RETURN_FINAL) {
      record(s, i, value,
             and_count(s, NULL, TRM_NE, count_in(s, s->micro_batch), s->options.accumulation));
    }
  }
}

void trm_end_anchors(trm_stepper *s) {
  for (int i = 0; i < s->options.anchor_count; i++) {
    if (s->sums[i] == TRM_NO_SLOT) continue;
    const trm_anchor *anchor = &s->options.anchors[i];
    store(&s->b, anchor->name, trm_cast(&s->b, s->slots.at[s->sums[i]], type_of(s, anchor).dtype));
  }
}
