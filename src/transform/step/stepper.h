/* What the parts of the step transform share.
 *
 * The step is written on immutable values. Whatever lasts from one micro-batch or round to the next
 * has a slot, which holds its latest value; the first slots are the step's variables, in order. */
#ifndef TRM_TRANSFORM_STEP_STEPPER_H
#define TRM_TRANSFORM_STEP_STEPPER_H

#include <tremula/step.h>

#include "ops/primitive/primitives.h"

enum { TRM_ROLES = TRM_ROLE_FIXED_LOSS_SCALE + 1, TRM_NO_SLOT = -1 };

struct trm_step {
  const trm_module *module;
  int tensor_count;        /* Of the forward module. */
  int (*slots)[TRM_ROLES]; /* By the forward tensor's id; row TRM_NONE is the step's own. */
  trm_optimizer optimizer; /* Without its lists of weights. */
  trm_tensor_id settings;  /* The variable that holds the hyperparameters, or TRM_NONE. */
};

typedef struct trm_stepper {
  trm_step_options options;
  trm_module *forward;
  trm_step *step;
  trm_builder b;
  trm_tensors slots;
  int round, micro_batch; /* Slots that count from 0, for the loops that exist. */
  int *sums;              /* A slot for each anchor that is summed. */
  struct trm_trainer *trainer;
} trm_stepper;

int trm_add_slot(trm_stepper *s, trm_tensor *value);
/* Borrows `data`. Only before any other kind of slot is added. */
int trm_add_variable(trm_stepper *s, const char *name, const trm_type *type, const void *data);
/* Adds what `body` adds, to be run `count` times. Meanwhile, the slot `*counter` counts. */
void trm_repeat(trm_stepper *s, const char *name, int count, int *counter,
                void (*body)(trm_stepper *));
/* Raises unless `id` names a tensor of the forward main graph. */
trm_tensor *trm_forward_tensor(const trm_stepper *s, trm_tensor_id id);

/* Adds one micro-batch's loads and forward pass. `watched` holds forward tensors, and gets their
 * values. `trained` has the values of the weights that get gradients. */
void trm_add_forward_pass(trm_stepper *s, trm_tensors watched, trm_tensors trained);

/* Anchors. */

void trm_begin_anchors(trm_stepper *s);
/* Once per micro-batch, for each anchor of a value or a gradient. */
void trm_record_anchor(trm_stepper *s, int anchor, trm_tensor *value);
/* The other anchors: after each micro-batch, and after each update. */
void trm_record_state_anchors(trm_stepper *s, bool updated);
void trm_end_anchors(trm_stepper *s);

/* Training. */

/* Checks the optimizer, and adds its variables. */
void trm_begin_training(trm_stepper *s);
void trm_add_training_round(trm_stepper *s);
/* For the roles from TRM_ROLE_STEP_SIZE on. */
trm_tensor *trm_anchored_setting(trm_stepper *s, const trm_anchor *anchor);

#endif
