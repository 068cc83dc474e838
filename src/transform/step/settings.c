/* The optimizer's settings. One variable holds each group's hyperparameters, then the loss scale.
 */
#include <math.h>
#include <string.h>

#include "transform/step/trainer.h"

static const char *const names[] = {
    "learning rate",    "weight decay",        "momentum", "dampening",
    "velocity scaling", "Nesterov switch",     "beta1",    "beta2",
    "epsilon",          "maximum weight norm", "alpha"};

static void check_values(const trm_optimizer *optimizer) {
  TRM_REQUIRE(optimizer->loss_scale > 0 && isfinite(optimizer->loss_scale),
              "the loss scale must be positive and finite, but is %g", optimizer->loss_scale);
  for (int i = 0; i < optimizer->group_count; i++) {
    const double *values = optimizer->groups[i].values;
    for (int j = 0; j < TRM_COUNT(names); j++)
      TRM_REQUIRE(!isnan(values[j]), "the %s is not a number", names[j]);
    TRM_REQUIRE(optimizer->method != TRM_SGD || values[TRM_VELOCITY_SCALING] > 0,
                "the velocity scaling must be positive, but is %g", values[TRM_VELOCITY_SCALING]);
  }
}

static int64_t settings_count(const trm_optimizer *optimizer) {
  return (int64_t)optimizer->group_count * TRM_HYPERPARAMETER_SLOTS + 1;
}

static const double *pack(trm_arena *arena, const trm_optimizer *optimizer) {
  double *values = TRM_NEW(arena, double, settings_count(optimizer)), *next = values;
  for (int i = 0; i < optimizer->group_count; i++, next += TRM_HYPERPARAMETER_SLOTS)
    memcpy(next, optimizer->groups[i].values, sizeof optimizer->groups[i].values);
  *next = optimizer->loss_scale;
  return values;
}

static void check_structure(const trm_optimizer *optimizer) {
  TRM_REQUIRE((unsigned)optimizer->method <= TRM_ADADELTA &&
                  optimizer->flags < TRM_UNDAMPENED_START * 2 && optimizer->group_count >= 0 &&
                  optimizer->clipping_count >= 0,
              "the optimizer has an unknown method or flag, or a negative count");
  for (int i = 0; i <= TRM_COUNT(optimizer->state_types); i++) {
    trm_dtype dtype = i ? optimizer->state_types[i - 1] : optimizer->accumulator_type;
    TRM_REQUIRE(!dtype || (trm_dtype_size(dtype) && trm_is_float(dtype)),
                "the optimizer's state must have floating-point types");
  }
}

static void add_weight(trm_stepper *s, int group, trm_tensor_id id) {
  trm_trainer *t = s->trainer;
  const trm_tensor *x = trm_forward_tensor(s, id);
  TRM_REQUIRE(x->kind == TRM_TENSOR_VARIABLE && trm_is_float(x->type.dtype),
              "cannot train '%s': it is not a floating-point variable", x->name);
  TRM_REQUIRE(!t->weight_of[id], "the optimizer has weight '%s' twice", x->name);
  trm_origin origin = {.name = x->name};
  TRM_PUSH(trm_scratch(), t->weights,
           (trm_trainable){x, s->step->slots[id], group,
                           trm_source_new(s->b.graph->module, "Update", &origin),
                           .waits = s->options.automatic_loss_scaling != NULL});
  t->weight_of[id] = t->weights.count;
}

static void mark_clipped(trm_stepper *s, const trm_clipping *clipping) {
  trm_trainer *t = s->trainer;
  TRM_REQUIRE(clipping->max_norm > 0, "the norm to clip to must be positive, but is %g",
              clipping->max_norm);
  for (int i = 0; !clipping->weight_count && i < t->weights.count; i++)
    t->weights.at[i].waits = true;
  for (int i = 0; i < clipping->weight_count; i++) {
    const trm_tensor *x = trm_forward_tensor(s, clipping->weights[i]);
    TRM_REQUIRE(t->weight_of[x->id], "cannot clip the gradient of '%s': it is not trained",
                x->name);
    t->weights.at[t->weight_of[x->id] - 1].waits = true;
  }
}

/* Only what later calls compare: the caller's lists do not outlive this one. */
static trm_optimizer summary_of(trm_arena *arena, const trm_optimizer *optimizer) {
  trm_optimizer copy = *optimizer;
  copy.groups = trm_copy(arena, copy.groups, (size_t)copy.group_count * sizeof *copy.groups);
  copy.clippings =
      trm_copy(arena, copy.clippings, (size_t)copy.clipping_count * sizeof *copy.clippings);
  return copy;
}

void trm_add_settings(trm_stepper *s) {
  const trm_optimizer *optimizer = s->options.optimizer;
  check_structure(optimizer);
  check_values(optimizer);
  s->trainer->weight_of = TRM_NEW(trm_scratch(), int, s->forward->tensors.count);
  for (int i = 0; i < optimizer->group_count; i++) {
    const trm_weight_group *group = &optimizer->groups[i];
    TRM_REQUIRE(!group->replica_count || group->replica_count == s->options.replicas,
                "a replica grouping is for %d replicas, but there are %d", group->replica_count,
                s->options.replicas);
    for (int j = 0; j < group->weight_count; j++) add_weight(s, i, group->weights[j]);
  }
  for (int i = 0; i < optimizer->clipping_count; i++) mark_clipped(s, &optimizer->clippings[i]);
  trm_arena *arena = trm_builder_arena(&s->b);
  trm_type type = {TRM_FLOAT64, 1, {settings_count(optimizer)}};
  s->trainer->settings = trm_add_variable(s, "hyperparameters", &type, pack(arena, optimizer));
  s->step->settings = s->slots.at[s->trainer->settings]->id;
  s->step->optimizer = summary_of(arena, optimizer);
}

static trm_tensor *setting_at(trm_stepper *s, int64_t index) {
  return trm_strided(&s->b, s->slots.at[s->trainer->settings], &(trm_view){.offset = index},
                     &(trm_type){0});
}

trm_tensor *trm_setting(trm_stepper *s, const trm_trainable *weight, trm_hyperparameter which) {
  const trm_weight_group *group = &s->options.optimizer->groups[weight->group];
  if (group->constant >> which & 1) return trm_number(&s->b, TRM_FLOAT64, group->values[which]);
  return setting_at(s, (int64_t)weight->group * TRM_HYPERPARAMETER_SLOTS + which);
}

bool trm_is_always_zero(const trm_stepper *s, const trm_trainable *weight,
                        trm_hyperparameter which) {
  const trm_weight_group *group = &s->options.optimizer->groups[weight->group];
  return group->constant >> which & 1 && group->values[which] == 0;
}

trm_tensor *trm_fixed_loss_scale(trm_stepper *s) {
  return setting_at(s, settings_count(s->options.optimizer) - 1);
}

static void require_compatible(const trm_optimizer *old, const trm_optimizer *next) {
  TRM_REQUIRE(old->method == next->method && old->flags == next->flags &&
                  old->accumulator_type == next->accumulator_type &&
                  !memcmp(old->state_types, next->state_types, sizeof old->state_types),
              "the optimizer's method, modes and types cannot change once it is compiled");
  TRM_REQUIRE(old->group_count == next->group_count,
              "the optimizer was compiled with %d groups of weights, not %d", old->group_count,
              next->group_count);
  bool clips_alike = old->clipping_count == next->clipping_count;
  for (int i = 0; clips_alike && i < old->clipping_count; i++)
    clips_alike = old->clippings[i].max_norm == next->clippings[i].max_norm;
  TRM_REQUIRE(clips_alike, "the optimizer's clipping cannot change once it is compiled");
  for (int i = 0; i < old->group_count; i++) {
    const double *was = old->groups[i].values, *is = next->groups[i].values;
    for (int j = 0; j < TRM_COUNT(names); j++)
      TRM_REQUIRE(!(old->groups[i].constant >> j & 1) || was[j] == is[j],
                  "the %s was compiled as the constant %g, and cannot become %g", names[j], was[j],
                  is[j]);
  }
}

trm_status trm_step_set_optimizer(const trm_step *step, trm_session *session,
                                  const trm_optimizer *optimizer) {
  TRM_ENTER();
  TRM_REQUIRE(step->settings != TRM_NONE, "an inference step has no optimizer");
  require_compatible(&step->optimizer, optimizer);
  check_values(optimizer);
  trm_propagate(trm_session_write_variable(session, step->settings, TRM_ALL_REPLICAS,
                                           pack(trm_scratch(), optimizer),
                                           (size_t)settings_count(optimizer) * sizeof(double)));
  return TRM_LEAVE();
}
