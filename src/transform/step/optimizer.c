/* The optimizers' formulas. Factors are worked out first, as float64 scalars, so that the work on
 * each weight is one short elementwise chain in float32 or wider. */
#include <float.h>

#include "transform/step/trainer.h"

typedef struct {
  trm_stepper *s;
  trm_builder *b;
  const trm_trainable *weight;
  trm_method method;
  unsigned flags;
  trm_tensor *w;
} update;

static bool is_adam(trm_method method) { return method >= TRM_ADAM && method <= TRM_LAMB_NO_BIAS; }

static bool corrects_bias(trm_method method) {
  return method == TRM_ADAM || method == TRM_ADAMAX || method == TRM_LAMB;
}

static bool is_tensorflow(const trm_optimizer *optimizer) {
  return optimizer->flags & TRM_TENSORFLOW_RMSPROP &&
         (optimizer->method == TRM_RMSPROP || optimizer->method == TRM_CENTERED_RMSPROP);
}

/* State. */

static bool keeps(const trm_stepper *s, const trm_trainable *weight, trm_role role) {
  const trm_optimizer *optimizer = s->options.optimizer;
  bool has_momentum = !trm_is_always_zero(s, weight, TRM_MOMENTUM);
  if (role == TRM_ROLE_STEP_COUNT)
    return corrects_bias(optimizer->method) ||
           (optimizer->method == TRM_SGD && optimizer->flags & TRM_UNDAMPENED_START &&
            has_momentum && !trm_is_always_zero(s, weight, TRM_DAMPENING));
  if (optimizer->method == TRM_SGD)
    return role == TRM_ROLE_STATE1 && (has_momentum || (optimizer->flags & TRM_COMBINED_VELOCITY &&
                                                        s->options.accumulation > 1));
  if (is_adam(optimizer->method)) return role != TRM_ROLE_STATE3;
  if (role == TRM_ROLE_STATE2)
    return optimizer->method == TRM_CENTERED_RMSPROP || optimizer->method == TRM_ADADELTA;
  return role == TRM_ROLE_STATE1 || has_momentum;
}

/* The multiple of a weight that its combined velocity starts as. */
static double first_decay(const trm_optimizer *optimizer, int group) {
  const double *values = optimizer->groups[group].values;
  if (optimizer->method != TRM_SGD || !(optimizer->flags & TRM_COMBINED_VELOCITY)) return 0;
  return (1 - values[TRM_DAMPENING]) * values[TRM_WEIGHT_DECAY] * values[TRM_VELOCITY_SCALING];
}

/* The first value of TRM_ROLE_STATE1, for a weight that holds `values`. NULL is zeros, for both. */
static const void *first_state(trm_arena *arena, const trm_optimizer *optimizer, int group,
                               const trm_type *type, const void *values, trm_dtype dtype) {
  double decay = values ? first_decay(optimizer, group) : 0;
  if (decay == 0 && !is_tensorflow(optimizer)) return NULL;
  int64_t count = trm_type_elements(type);
  void *data = trm_alloc(arena, (size_t)count, trm_dtype_size(dtype));
  for (int64_t i = 0; i < count; i++)
    trm_store(dtype, data, i,
              (trm_scalar){.f = decay == 0 ? 1 : decay * trm_load(type->dtype, values, i).f});
  return data;
}

static void start_state(const trm_step *step, trm_session *session, const trm_optimizer *optimizer,
                        int group, trm_tensor_id weight) {
  trm_tensor_id id = trm_step_variable(step, weight, TRM_ROLE_STATE1);
  if (id == TRM_NONE || (first_decay(optimizer, group) == 0 && !is_tensorflow(optimizer))) return;
  const trm_tensor *state = trm_tensor_at(step->module, id),
                   *w =
                       trm_tensor_at(step->module, trm_step_variable(step, weight, TRM_ROLE_VALUE));
  trm_session_info info;
  trm_session_describe(session, &info);
  for (int replica = 0; replica < info.replicas; replica++) {
    trm_arena mark = *trm_scratch();
    size_t bytes = trm_type_bytes(&w->type);
    void *values = trm_alloc_buffer(trm_scratch(), bytes);
    trm_propagate(trm_session_read_variable(session, w->id, replica, values, bytes));
    trm_propagate(trm_session_write_variable(
        session, id, replica,
        first_state(trm_scratch(), optimizer, group, &w->type, values, state->type.dtype),
        trm_type_bytes(&state->type)));
    trm_arena_rewind(trm_scratch(), mark);
  }
}

trm_status trm_step_start_state(const trm_step *step, trm_session *session,
                                const trm_optimizer *optimizer, const trm_tensor_id *weights,
                                int weight_count) {
  TRM_ENTER();
  bool *is_listed = TRM_NEW(trm_scratch(), bool, step->tensor_count);
  for (int i = 0; i < weight_count; i++) {
    TRM_REQUIRE(trm_step_variable(step, weights[i], TRM_ROLE_VALUE) != TRM_NONE,
                "tensor %d is not a variable of the forward graph", weights[i]);
    is_listed[weights[i]] = true;
  }
  for (int group = 0; group < optimizer->group_count; group++)
    for (int i = 0; i < optimizer->groups[group].weight_count; i++) {
      trm_tensor_id weight = optimizer->groups[group].weights[i];
      if (weight >= 0 && weight < step->tensor_count && is_listed[weight])
        start_state(step, session, optimizer, group, weight);
    }
  return TRM_LEAVE();
}

void trm_add_optimizer_state(trm_stepper *s, trm_trainable *weight) {
  for (int role = TRM_ROLE_STATE1; role <= TRM_ROLE_STEP_COUNT; role++) {
    if (!keeps(s, weight, (trm_role)role)) continue;
    int index = role - TRM_ROLE_STATE1;
    trm_type type = weight->forward->type;
    if (role == TRM_ROLE_STEP_COUNT)
      type = (trm_type){.dtype = TRM_FLOAT32};
    else if (s->options.optimizer->state_types[index])
      type.dtype = s->options.optimizer->state_types[index];
    const char *name =
        trm_format(trm_scratch(), "state %d of %s", index + 1, weight->forward->name);
    const void *first =
        index ? NULL
              : first_state(trm_builder_arena(&s->b), s->options.optimizer, weight->group,
                            &weight->forward->type, weight->forward->data, type.dtype);
    weight->slots[role] = trm_add_variable(s, name, &type, first);
  }
}

static bool has(const update *u, trm_role role) { return u->weight->slots[role] != TRM_NO_SLOT; }

static trm_tensor *load(const update *u, trm_role role) {
  return trm_cast(u->b, u->s->slots.at[u->weight->slots[role]], u->w->type.dtype);
}

static trm_tensor *store(const update *u, trm_role role, trm_tensor *value) {
  trm_tensor **slot = &u->s->slots.at[u->weight->slots[role]];
  *slot = trm_cast(u->b, value, (*slot)->type.dtype);
  return value;
}

/* Words for the formulas. */

static trm_tensor *setting(const update *u, trm_hyperparameter which) {
  return trm_setting(u->s, u->weight, which);
}

static bool uses(const update *u, trm_hyperparameter which) {
  return !trm_is_always_zero(u->s, u->weight, which);
}

static trm_tensor *one_minus(const update *u, trm_tensor *x) {
  return trm_sub(u->b, trm_like(u->b, x, 1), x);
}

static trm_tensor *inverse(const update *u, trm_tensor *x) {
  return trm_div(u->b, trm_like(u->b, x, 1), x);
}

static trm_tensor *root(const update *u, trm_tensor *x) { return trm_unary(u->b, TRM_SQRT, x); }

static trm_tensor *square(const update *u, trm_tensor *x) { return trm_mul(u->b, x, x); }

static trm_tensor *times(const update *u, trm_tensor *factor, trm_tensor *x) {
  return trm_mul(u->b, trm_cast(u->b, factor, x->type.dtype), x);
}

static trm_tensor *plus(const update *u, trm_tensor *x, trm_tensor *scalar) {
  return trm_add(u->b, x, trm_cast(u->b, scalar, x->type.dtype));
}

/* `x + factor * decay * w`, where a NULL factor is 1. */
static trm_tensor *decayed(const update *u, trm_tensor *x, trm_tensor *factor, trm_tensor *w) {
  if (!uses(u, TRM_WEIGHT_DECAY)) return x;
  trm_tensor *decay = setting(u, TRM_WEIGHT_DECAY);
  return trm_add(u->b, x, times(u, factor ? trm_mul(u->b, factor, decay) : decay, w));
}

static trm_tensor *moving_average(const update *u, trm_role role, trm_hyperparameter which,
                                  trm_tensor *x) {
  trm_tensor *kept = setting(u, which);
  return store(u, role,
               trm_add(u->b, times(u, kept, load(u, role)), times(u, one_minus(u, kept), x)));
}

static trm_tensor *descend(const update *u, trm_tensor *direction) {
  return trm_sub(u->b, u->w, times(u, setting(u, TRM_LEARNING_RATE), direction));
}

/* The methods. Each gives the new weight. */

static trm_tensor *sgd(const update *u, trm_tensor *g) {
  trm_builder *b = u->b;
  trm_tensor *momentum = setting(u, TRM_MOMENTUM), *whole = decayed(u, g, NULL, u->w), *v;
  bool has_velocity = has(u, TRM_ROLE_STATE1);
  bool is_combined = has_velocity && u->flags & TRM_COMBINED_VELOCITY;
  trm_tensor *scaling =
      has_velocity ? setting(u, TRM_VELOCITY_SCALING) : trm_number(b, TRM_FLOAT64, 1);
  trm_tensor *dampening = setting(u, TRM_DAMPENING);
  if (has(u, TRM_ROLE_STEP_COUNT)) { /* The count is 1 in the first step. */
    trm_tensor *count =
        trm_cast(b, u->s->slots.at[u->weight->slots[TRM_ROLE_STEP_COUNT]], TRM_FLOAT64);
    dampening = trm_mul(b, dampening, trm_with(b, TRM_MINIMUM, trm_with(b, TRM_ADD, count, -1), 1));
  }
  trm_tensor *gain = trm_mul(b, one_minus(u, dampening), scaling);
  if (is_combined)
    v = trm_add(b, load(u, TRM_ROLE_STATE1), times(u, gain, g));
  else if (has_velocity)
    v = store(u, TRM_ROLE_STATE1,
              trm_add(b, times(u, momentum, load(u, TRM_ROLE_STATE1)), times(u, gain, whole)));
  else
    v = times(u, gain, whole);
  trm_tensor *direction = times(u, inverse(u, scaling), v);
  if (uses(u, TRM_NESTEROV)) {
    trm_tensor *on = setting(u, TRM_NESTEROV);
    trm_tensor *ahead = trm_add(b, trm_mul(b, on, momentum), one_minus(u, on));
    direction = trm_add(b, times(u, on, whole), times(u, ahead, direction));
  }
  trm_tensor *w = descend(u, direction);
  if (is_combined) store(u, TRM_ROLE_STATE1, decayed(u, times(u, momentum, v), gain, w));
  return w;
}

static trm_tensor *bias_correction(const update *u, trm_hyperparameter beta) {
  trm_tensor *count = u->s->slots.at[u->weight->slots[TRM_ROLE_STEP_COUNT]];
  trm_tensor *power =
      trm_binary(u->b, TRM_POW, setting(u, beta), trm_cast(u->b, count, TRM_FLOAT64));
  return inverse(u, one_minus(u, power));
}

static trm_tensor *descend_by_trust(const update *u, trm_tensor *direction) {
  trm_tensors operands = TRM_LIST(u->w, direction, setting(u, TRM_LEARNING_RATE),
                                  trm_reduce(u->b, TRM_ADD, square(u, u->w), ~0U),
                                  trm_reduce(u->b, TRM_ADD, square(u, direction), ~0U),
                                  setting(u, TRM_MAX_WEIGHT_NORM));
  return trm_emit(u->b, "AdamVarUpdate", operands, TRM_NO_ATTRS);
}

static trm_tensor *adam(const update *u, trm_tensor *g) {
  trm_builder *b = u->b;
  trm_tensor *epsilon = setting(u, TRM_EPSILON), *size;
  if (u->flags & TRM_L2_DECAY) g = decayed(u, g, NULL, u->w);
  if (u->flags & TRM_SCALED_STATE) {
    g = times(u, trm_fixed_loss_scale(u->s), g);
    epsilon = trm_mul(b, trm_fixed_loss_scale(u->s), epsilon);
  }
  trm_tensor *mean = moving_average(u, TRM_ROLE_STATE1, TRM_BETA1, g);
  if (u->method == TRM_ADAMAX) {
    trm_tensor *faded = times(u, setting(u, TRM_BETA2), load(u, TRM_ROLE_STATE2));
    size = store(u, TRM_ROLE_STATE2, trm_binary(b, TRM_MAXIMUM, faded, trm_unary(b, TRM_ABS, g)));
  } else {
    size = root(u, moving_average(u, TRM_ROLE_STATE2, TRM_BETA2, square(u, g)));
  }
  if (corrects_bias(u->method)) {
    mean = times(u, bias_correction(u, TRM_BETA1), mean);
    if (u->method != TRM_ADAMAX) size = times(u, root(u, bias_correction(u, TRM_BETA2)), size);
  }
  trm_tensor *direction = trm_div(b, mean, plus(u, size, epsilon));
  if (!(u->flags & TRM_L2_DECAY)) direction = decayed(u, direction, NULL, u->w);
  bool is_lamb = u->method == TRM_LAMB || u->method == TRM_LAMB_NO_BIAS;
  return (is_lamb && uses(u, TRM_MAX_WEIGHT_NORM) ? descend_by_trust : descend)(u, direction);
}

static trm_tensor *adaptive_direction(const update *u, trm_tensor *g) {
  trm_builder *b = u->b;
  trm_tensor *epsilon = setting(u, TRM_EPSILON);
  trm_tensor *squares =
      u->method == TRM_ADAGRAD
          ? store(u, TRM_ROLE_STATE1, trm_add(b, load(u, TRM_ROLE_STATE1), square(u, g)))
          : moving_average(u, TRM_ROLE_STATE1, TRM_ALPHA, square(u, g));
  if (u->method == TRM_ADADELTA) {
    trm_tensor *earlier = root(u, plus(u, load(u, TRM_ROLE_STATE2), epsilon));
    trm_tensor *x = trm_div(b, trm_mul(b, g, earlier), root(u, plus(u, squares, epsilon)));
    moving_average(u, TRM_ROLE_STATE2, TRM_ALPHA, square(u, x));
    return x;
  }
  if (u->method == TRM_CENTERED_RMSPROP) {
    /* Rounding can take a variance below zero. */
    squares = trm_sub(b, squares, square(u, moving_average(u, TRM_ROLE_STATE2, TRM_ALPHA, g)));
    squares = trm_with(b, TRM_MAXIMUM, squares, 0);
  }
  return trm_div(b, g,
                 is_tensorflow(u->s->options.optimizer) ? root(u, plus(u, squares, epsilon))
                                                        : plus(u, root(u, squares), epsilon));
}

static trm_tensor *adaptive(const update *u, trm_tensor *g) {
  bool is_l2 = u->flags & TRM_L2_DECAY;
  bool rate_first = has(u, TRM_ROLE_STATE3) && is_tensorflow(u->s->options.optimizer);
  trm_tensor *x = adaptive_direction(u, is_l2 ? decayed(u, g, NULL, u->w) : g);
  if (rate_first) x = times(u, setting(u, TRM_LEARNING_RATE), x);
  if (has(u, TRM_ROLE_STATE3))
    x = store(u, TRM_ROLE_STATE3,
              trm_add(u->b, times(u, setting(u, TRM_MOMENTUM), load(u, TRM_ROLE_STATE3)), x));
  if (!is_l2) x = decayed(u, x, NULL, u->w);
  return rate_first ? trm_sub(u->b, u->w, x) : descend(u, x);
}

/* A weight that leaves the range of float16 has diverged. Saturating it would hide that. */
static trm_tensor *infinite_if_diverged(trm_builder *b, trm_tensor *w) {
  trm_tensor *fits = trm_with(b, TRM_LT, trm_unary(b, TRM_ABS, w), TRM_FLOAT16_OVERFLOW);
  return trm_select(b, fits, w, trm_with(b, TRM_MUL, w, FLT_MAX));
}

void trm_apply_optimizer(trm_stepper *s, const trm_trainable *weight, trm_tensor *scale) {
  const trm_optimizer *optimizer = s->options.optimizer;
  trm_builder *b = &s->b;
  update u = {s,
              b,
              weight,
              optimizer->method,
              optimizer->flags,
              trm_widen(b, s->slots.at[weight->slots[TRM_ROLE_VALUE]])};
  if (has(&u, TRM_ROLE_STEP_COUNT))
    store(&u, TRM_ROLE_STEP_COUNT, trm_with(b, TRM_ADD, load(&u, TRM_ROLE_STEP_COUNT), 1));
  trm_tensor *g = times(&u, scale, trm_cast(b, weight->gradient, u.w->type.dtype));
  trm_tensor *w = (u.method == TRM_SGD ? sgd : is_adam(u.method) ? adam : adaptive)(&u, g);
  bool is_half = weight->forward->type.dtype == TRM_FLOAT16;
  store(&u, TRM_ROLE_VALUE, is_half ? infinite_if_diverged(b, w) : w);
}
