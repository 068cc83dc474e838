/* From a replica's gradients to updates: reduction across replicas, unscaling and clipping. */
#include <string.h>

#include "transform/step/trainer.h"

/* Large enough that waiting for the other replicas costs little, and small enough for the cache. */
enum { BUCKET_BYTES = 4 << 20 };

static trm_ints replica_groups(const trm_stepper *s, const trm_trainable *weight) {
  const trm_weight_group *group = &s->options.optimizer->groups[weight->group];
  int64_t *groups = TRM_NEW(trm_scratch(), int64_t, s->options.replicas);
  for (int i = 0; i < group->replica_count; i++) groups[i] = group->replica_groups[i];
  return (trm_ints){groups, s->options.replicas};
}

static int replicas_sharing(const trm_stepper *s, const trm_trainable *weight) {
  trm_ints groups = replica_groups(s, weight);
  int count = 0;
  for (int i = 0; i < groups.count; i++) count += groups.at[i] == groups.at[0];
  return count;
}

/* What turns a gradient into the one that the formulas mean. A mean is that of all replicas'
 * losses, also for a weight that only some of them share. */
static trm_tensor *unscaling(trm_stepper *s) {
  double terms = s->options.reduction == TRM_REDUCE_SUM ? 1 : s->options.replicas;
  if (s->options.reduction == TRM_REDUCE_MEAN) terms *= s->options.accumulation;
  return trm_div(&s->b, trm_number(&s->b, TRM_FLOAT64, 1 / terms),
                 trm_cast(&s->b, s->slots.at[s->trainer->applied_scale], TRM_FLOAT64));
}

trm_tensor *trm_anchored_setting(trm_stepper *s, const trm_anchor *anchor) {
  trm_builder *b = &s->b;
  int number = s->trainer->weight_of[trm_forward_tensor(s, anchor->tensor)->id];
  TRM_REQUIRE(number, "anchor '%s' is a setting of a tensor that is not trained", anchor->name);
  const trm_trainable *weight = &s->trainer->weights.at[number - 1];
  if (anchor->role >= TRM_ROLE_SETTING)
    return trm_cast(b, trm_setting(s, weight, anchor->role - TRM_ROLE_SETTING), TRM_FLOAT32);
  TRM_REQUIRE(
      s->options.optimizer->method == TRM_SGD && trm_is_always_zero(s, weight, TRM_MOMENTUM),
      "anchor '%s' exists only for SGD without momentum", anchor->name);
  trm_tensor *one = trm_number(b, TRM_FLOAT64, 1);
  trm_tensor *rate = trm_mul(b, trm_setting(s, weight, TRM_LEARNING_RATE),
                             trm_sub(b, one, trm_setting(s, weight, TRM_DAMPENING)));
  trm_tensor *value =
      anchor->role == TRM_ROLE_STEP_SIZE
          ? trm_mul(b, rate, unscaling(s))
          : trm_sub(b, one, trm_mul(b, rate, trm_setting(s, weight, TRM_WEIGHT_DECAY)));
  return trm_cast(b, value, TRM_FLOAT32);
}

/* `clip` and `condition` may be NULL. */
static void update(trm_stepper *s, const trm_trainable *weight, trm_tensor *clip,
                   trm_tensor *condition) {
  static const trm_role changed[] = {TRM_ROLE_VALUE, TRM_ROLE_STATE1, TRM_ROLE_STATE2,
                                     TRM_ROLE_STATE3, TRM_ROLE_STEP_COUNT};
  const trm_source *outer = s->b.source;
  s->b.source = weight->source;
  trm_tensor *old[TRM_COUNT(changed)] = {0}, *scale = unscaling(s);
  for (int i = 0; condition && i < TRM_COUNT(changed); i++)
    if (weight->slots[changed[i]] != TRM_NO_SLOT) old[i] = s->slots.at[weight->slots[changed[i]]];
  trm_apply_optimizer(s, weight, clip ? trm_mul(&s->b, scale, clip) : scale);
  for (int i = 0; i < TRM_COUNT(changed); i++) {
    if (!old[i]) continue;
    trm_tensor **slot = &s->slots.at[weight->slots[changed[i]]];
    *slot = trm_select(&s->b, condition, *slot, old[i]);
  }
  s->b.source = outer;
}

static void empty_bucket(trm_stepper *s) {
  trm_builder *b = &s->b;
  trm_bucket bucket = s->trainer->bucket;
  if (!bucket.weights.count) return;
  s->trainer->bucket = (trm_bucket){0};
  trm_tensors parts = trm_tensors_new(bucket.weights.count);
  for (int i = 0; i < parts.count; i++) {
    trm_tensor *gradient = bucket.weights.at[i]->gradient;
    parts.at[i] = trm_reshape(b, gradient, TRM_DIMS(trm_elements(gradient)));
  }
  trm_tensor *sums =
      trm_collective(b, TRM_ADD, trm_concat(b, parts, 0), replica_groups(s, bucket.weights.at[0]));
  int64_t start = 0;
  for (int i = 0; i < parts.count; start += trm_elements(parts.at[i++])) {
    trm_trainable *weight = bucket.weights.at[i];
    weight->gradient = trm_reshape_as(b, trm_slice(b, sums, 0, start, trm_elements(parts.at[i]), 1),
                                      &weight->forward->type);
    if (!weight->waits) update(s, weight, NULL, NULL);
  }
}

static bool fits_bucket(const trm_stepper *s, const trm_trainable *weight) {
  const trm_bucket *bucket = &s->trainer->bucket;
  if (!bucket->weights.count) return true;
  const trm_trainable *first = bucket->weights.at[0];
  return bucket->bytes + trm_type_bytes(&weight->gradient->type) <= BUCKET_BYTES &&
         first->gradient->type.dtype == weight->gradient->type.dtype &&
         !memcmp(replica_groups(s, first).at, replica_groups(s, weight).at,
                 (size_t)s->options.replicas * sizeof(int64_t));
}

void trm_submit_gradient(trm_stepper *s, trm_trainable *weight, trm_tensor *gradient) {
  trm_bucket *bucket = &s->trainer->bucket;
  weight->gradient = trm_widen(&s->b, gradient);
  if (replicas_sharing(s, weight) == 1) {
    if (!weight->waits) update(s, weight, NULL, NULL);
    return;
  }
  if (!fits_bucket(s, weight)) empty_bucket(s);
  TRM_PUSH(trm_scratch(), bucket->weights, weight);
  bucket->bytes += trm_type_bytes(&weight->gradient->type);
  if (bucket->bytes >= BUCKET_BYTES) empty_bucket(s);
}

/* A float64 scalar. The gradient is unscaled first, so that its squares stay in range. */
static trm_tensor *squared_norm(trm_stepper *s, const trm_trainable *weight) {
  trm_builder *b = &s->b;
  trm_tensor *g = weight->gradient;
  if (!g) return trm_number(b, TRM_FLOAT64, 0);
  g = trm_mul(b, trm_cast(b, unscaling(s), g->type.dtype), g);
  return trm_cast(b, trm_reshape(b, trm_reduce(b, TRM_ADD, trm_mul(b, g, g), ~0U), 0, NULL),
                  TRM_FLOAT64);
}

static trm_trainable *member(const trm_trainer *t, const trm_clipping *clipping, int index) {
  return &t->weights
              .at[clipping->weight_count ? t->weight_of[clipping->weights[index]] - 1 : index];
}

static int member_count(const trm_trainer *t, const trm_clipping *clipping) {
  return clipping->weight_count ? clipping->weight_count : t->weights.count;
}

static trm_tensor *joint_squared_norm(trm_stepper *s, const trm_clipping *clipping) {
  trm_tensor *total = trm_number(&s->b, TRM_FLOAT64, 0);
  for (int i = 0; i < member_count(s->trainer, clipping); i++)
    total = trm_add(&s->b, total, squared_norm(s, member(s->trainer, clipping, i)));
  return total;
}

/* A weight in several clippings takes the smallest of their factors. */
static void add_clip_factors(trm_stepper *s, const trm_clipping *clipping, trm_tensors factors) {
  trm_builder *b = &s->b;
  trm_tensor *norm = trm_unary(b, TRM_SQRT, joint_squared_norm(s, clipping));
  trm_tensor *limit = trm_like(b, norm, clipping->max_norm);
  trm_tensor *factor = trm_select(b, trm_binary(b, TRM_LE, norm, limit), trm_like(b, norm, 1),
                                  trm_div(b, limit, norm));
  for (int i = 0; i < member_count(s->trainer, clipping); i++) {
    trm_tensor **own = &factors.at[member(s->trainer, clipping, i) - s->trainer->weights.at];
    *own = *own ? trm_binary(b, TRM_MINIMUM, *own, factor) : factor;
  }
}

/* On every replica, so that all take the same decision. */
static trm_tensor *all_are_finite(trm_stepper *s) {
  trm_ints everyone = {TRM_NEW(trm_scratch(), int64_t, s->options.replicas), s->options.replicas};
  trm_tensor *total =
      trm_collective(&s->b, TRM_ADD, joint_squared_norm(s, &(trm_clipping){0}), everyone);
  return trm_with(&s->b, TRM_EQ, trm_sub(&s->b, total, total), 0);
}

void trm_finish_updates(trm_stepper *s) {
  const trm_optimizer *optimizer = s->options.optimizer;
  trm_trainer *t = s->trainer;
  empty_bucket(s);
  trm_tensors factors = trm_tensors_new(t->weights.count);
  for (int i = 0; i < optimizer->clipping_count; i++)
    add_clip_factors(s, &optimizer->clippings[i], factors);
  trm_tensor *is_finite = s->options.automatic_loss_scaling ? all_are_finite(s) : NULL;
  for (int i = 0; i < t->weights.count; i++)
    if (t->weights.at[i].waits && t->weights.at[i].gradient)
      update(s, &t->weights.at[i], factors.at[i], is_finite);
  if (is_finite) trm_adapt_loss_scale(s, is_finite);
}
