/* A round of training: the forward and backward passes of each micro-batch, then the update. */
#include "transform/step/trainer.h"

void trm_begin_training(trm_stepper *s) {
  const trm_tensor *loss = trm_forward_tensor(s, s->options.loss);
  TRM_REQUIRE(trm_is_float(loss->type.dtype), "the loss must be floating-point, but '%s' is %s",
              loss->name, trm_show(&loss->type).text);
  TRM_REQUIRE((unsigned)s->options.reduction <= TRM_REDUCE_RUNNING_MEAN &&
                  (unsigned)s->options.recompute <= TRM_RECOMPUTE_STAGES,
              "there is no such reduction or kind of recomputation");
  trm_trainer *t = s->trainer = TRM_NEW(trm_scratch(), trm_trainer, 1);
  trm_add_settings(s);
  for (int i = 0; i < t->weights.count; i++) trm_add_optimizer_state(s, &t->weights.at[i]);
  trm_add_loss_scale_slots(s);
  for (int i = 0; i < s->forward->variables.count; i++)
    s->step->slots[s->forward->variables.at[i]->id][TRM_ROLE_UPDATED] = i;
  for (int i = 0; s->options.accumulation > 1 && i < t->weights.count; i++) {
    trm_type type = t->weights.at[i].forward->type;
    if (s->options.optimizer->accumulator_type) type.dtype = s->options.optimizer->accumulator_type;
    t->weights.at[i].slots[TRM_ROLE_ACCUMULATOR] = trm_add_slot(s, trm_full(&s->b, &type, 0));
  }
}

static void accumulate(trm_stepper *s, trm_trainable *weight, trm_tensor *gradient) {
  trm_builder *b = &s->b;
  const trm_source *outer = b->source;
  b->source = weight->source;
  trm_tensor **total = &s->slots.at[weight->slots[TRM_ROLE_ACCUMULATOR]];
  if (s->options.reduction == TRM_REDUCE_RUNNING_MEAN)
    *total = trm_emit(b, "Accumulate", TRM_LIST(*total, gradient, s->slots.at[s->micro_batch]),
                      TRM_ATTRS(TRM_STRING("mode", "mean")));
  else if (gradient->type.dtype == (*total)->type.dtype)
    *total = trm_add_sparsely(b, *total, gradient);
  else
    *total = trm_emit(b, "Accumulate", TRM_LIST(*total, gradient), TRM_NO_ATTRS);
  b->source = outer;
}

/* What becomes of the gradient of a tensor of the micro-batch. */
typedef struct {
  trm_trainable *weight;
  bool is_tracked;
} use;

typedef struct {
  trm_stepper *s;
  use *uses; /* By the tensor's index. */
} micro_batch;

static void use_gradient(trm_backward *pass, trm_tensor *x) {
  const micro_batch *batch = pass->context;
  trm_stepper *s = batch->s;
  use own = batch->uses[x->index];
  batch->uses[x->index] = (use){0};
  trm_tensor *gradient = trm_is_float(x->type.dtype) ? trm_backward_gradient(pass, x) : NULL;
  if (gradient && own.is_tracked) trm_track_gradient(s, gradient);
  if (!gradient || !own.weight) return;
  own.weight->has_gradient = true;
  (s->options.accumulation > 1 ? accumulate : trm_submit_gradient)(s, own.weight, gradient);
}

static trm_tensor *forward_value(trm_backward *pass, trm_tensor *x) {
  const micro_batch *batch = pass->context;
  return trm_recomputed(batch->s->trainer->recomputer, &pass->b, x);
}

/* The tensors of the forward graph that the options name, and then their values. */
typedef struct {
  trm_tensors all, anchors, checkpoints, tracked;
  trm_tensor **loss;
} named;

static trm_tensors add_named(const trm_stepper *s, trm_tensors *all, const trm_tensor_id *ids,
                             int count) {
  trm_tensors part = {all->at + all->count, count, 0};
  for (int i = 0; i < count; i++) all->at[all->count++] = trm_forward_tensor(s, ids[i]);
  return part;
}

static named find_named(const trm_stepper *s) {
  const trm_step_options *o = &s->options;
  const trm_loss_scaling *scaling = o->automatic_loss_scaling;
  int tracked = scaling ? scaling->tracked_count : 0;
  named n = {trm_tensors_new(1 + o->anchor_count + o->checkpoint_count + tracked)};
  n.all.count = 0;
  n.loss = add_named(s, &n.all, &o->loss, 1).at;
  n.anchors = (trm_tensors){n.all.at + 1, o->anchor_count, 0};
  for (int i = 0; i < o->anchor_count; i++)
    add_named(s, &n.all, o->anchors[i].role <= TRM_ROLE_GRADIENT ? &o->anchors[i].tensor : &o->loss,
              1);
  n.checkpoints = add_named(s, &n.all, o->checkpoints, o->checkpoint_count);
  if (scaling) n.tracked = add_named(s, &n.all, scaling->tracked, tracked);
  return n;
}

static void add_backward_pass(trm_stepper *s, trm_backward *pass, trm_tensors weights, named *n) {
  micro_batch batch = {s, TRM_NEW(trm_scratch(), use, s->b.graph->tensors.count)};
  pass->context = &batch;
  pass->on_complete = use_gradient;
  s->trainer->recomputer = trm_plan_recomputation(s, pass->ops, n->checkpoints);
  if (s->trainer->recomputer) pass->value = forward_value;
  for (int i = 0; i < weights.count; i++) {
    batch.uses[weights.at[i]->index].weight = &s->trainer->weights.at[i];
    trm_backward_want(pass, weights.at[i]);
    trm_backward_watch(pass, weights.at[i]);
  }
  if (s->options.automatic_loss_scaling && !n->tracked.count)
    n->tracked = trm_tracked_by_default(s, pass->ops);
  for (int i = 0; i < n->tracked.count; i++) {
    batch.uses[n->tracked.at[i]->index].is_tracked = true;
    trm_backward_watch(pass, n->tracked.at[i]);
  }
  trm_tensor *loss = *n->loss;
  trm_tensor *scale = trm_cast(&s->b, s->slots.at[s->trainer->applied_scale], loss->type.dtype);
  trm_backward_seed(pass, loss, trm_broadcast(&s->b, scale, &loss->type));
  trm_backward_run(pass);
  trm_backward_require_path(pass, loss);
  use_gradient(pass, loss); /* No op need read the loss. */
  pass->context = NULL;
}

static void add_micro_batch(trm_stepper *s) {
  const trm_anchor *anchors = s->options.anchors;
  trm_tensors weights = trm_tensors_new(s->trainer->weights.count);
  for (int i = 0; i < weights.count; i++)
    weights.at[i] = s->slots.at[s->trainer->weights.at[i].slots[TRM_ROLE_VALUE]];
  named n = find_named(s);
  int first = s->b.graph->ops.count;
  trm_add_forward_pass(s, n.all, weights);
  trm_backward pass = {s->b, trm_ops_since(s->b.graph, first), s->forward};
  for (int i = 0; i < pass.ops.count; i++) trm_pass_seeds_in(pass.ops.at[i]);
  for (int i = 0; i < n.anchors.count; i++) {
    if (anchors[i].role == TRM_ROLE_VALUE) trm_record_anchor(s, i, n.anchors.at[i]);
    if (anchors[i].role == TRM_ROLE_GRADIENT) trm_backward_want(&pass, n.anchors.at[i]);
  }
  add_backward_pass(s, &pass, weights, &n);
  for (int i = 0; i < n.anchors.count; i++) {
    if (anchors[i].role != TRM_ROLE_GRADIENT) continue;
    trm_tensor *x = n.anchors.at[i];
    trm_record_anchor(s, i, trm_or_zeros(&s->b, trm_backward_gradient(&pass, x), x));
  }
  trm_record_state_anchors(s, false);
}

void trm_add_training_round(trm_stepper *s) {
  trm_trainer *t = s->trainer;
  int accumulators = s->options.accumulation > 1 ? t->weights.count : 0;
  trm_tensors zeros = trm_tensors_new(accumulators);
  for (int i = 0; i < accumulators; i++) {
    trm_tensor **total = &s->slots.at[t->weights.at[i].slots[TRM_ROLE_ACCUMULATOR]];
    zeros.at[i] = *total;
    *total = trm_full(&s->b, &(*total)->type, 0);
  }
  trm_begin_loss_scale(s);
  trm_repeat(s, "micro-batch", s->options.accumulation, &s->micro_batch, add_micro_batch);
  for (int i = 0; i < accumulators; i++) {
    trm_tensor **total = &s->slots.at[t->weights.at[i].slots[TRM_ROLE_ACCUMULATOR]];
    if (t->weights.at[i].has_gradient) trm_submit_gradient(s, &t->weights.at[i], *total);
    *total = zeros.at[i]; /* So that it is not carried to the next round. */
  }
  trm_finish_updates(s);
  trm_record_state_anchors(s, true);
}
