/* What the parts of a training step share. */
#ifndef TRM_TRANSFORM_STEP_TRAINER_H
#define TRM_TRANSFORM_STEP_TRAINER_H

#include "transform/autodiff/backward.h"
#include "transform/step/stepper.h"

typedef struct trm_trainable {
  const trm_tensor *forward;
  int *slots; /* By role. */
  int group;
  const trm_source *source;
  bool has_gradient;
  bool waits;           /* Its update depends on the gradients of other weights. */
  trm_tensor *gradient; /* The round's, once it is known. */
} trm_trainable;

/* Gradients that cross between replicas together. */
typedef struct trm_bucket {
  TRM_VEC(trm_trainable *) weights;
  size_t bytes;
} trm_bucket;

typedef struct trm_trainer {
  TRM_VEC(trm_trainable) weights;
  int *weight_of; /* One more than the index of a weight, by the id of its forward tensor. */
  int settings;   /* The slot of the hyperparameters. */
  trm_bucket bucket;
  int applied_scale; /* The slot of the loss scale as the loss's type can hold it. */
  struct trm_recomputer *recomputer;
} trm_trainer;

static inline trm_tensor **trm_own_slot(const trm_stepper *s, trm_role role) {
  return &s->slots.at[s->step->slots[TRM_NONE][role]];
}

/* settings.c. Values are float64 scalars. */

/* Checks the optimizer, lists its weights and adds the variable for its hyperparameters. */
void trm_add_settings(trm_stepper *s);
trm_tensor *trm_setting(trm_stepper *s, const trm_trainable *weight, trm_hyperparameter which);
bool trm_is_always_zero(const trm_stepper *s, const trm_trainable *weight,
                        trm_hyperparameter which);
trm_tensor *trm_fixed_loss_scale(trm_stepper *s);

/* optimizer.c */

void trm_add_optimizer_state(trm_stepper *s, trm_trainable *weight);
/* Updates the weight and its state by its gradient times `scale`, a float64 scalar. */
void trm_apply_optimizer(trm_stepper *s, const trm_trainable *weight, trm_tensor *scale);

/* update.c */

/* Takes this replica's gradient for the round, and updates the weight as soon as it can. */
void trm_submit_gradient(trm_stepper *s, trm_trainable *weight, trm_tensor *gradient);
void trm_finish_updates(trm_stepper *s);

/* loss_scale.c */

/* After all other variables. */
void trm_add_loss_scale_slots(trm_stepper *s);
/* Sets the round's loss scale. */
void trm_begin_loss_scale(trm_stepper *s);
/* The tensors whose gradients automatic scaling looks at, if the options list none. */
trm_tensors trm_tracked_by_default(const trm_stepper *s, trm_ops forward);
void trm_track_gradient(trm_stepper *s, trm_tensor *gradient);
/* After the round's updates. `is_finite` tells whether all the weights' gradients were. */
void trm_adapt_loss_scale(trm_stepper *s, trm_tensor *is_finite);

/* recompute.c */

/* Chooses among the forward ops. NULL if none is to be recomputed. */
struct trm_recomputer *trm_plan_recomputation(const trm_stepper *s, trm_ops forward,
                                              trm_tensors checkpoints);
trm_tensor *trm_recomputed(struct trm_recomputer *r, trm_builder *b, trm_tensor *x);

#endif
