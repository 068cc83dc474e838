/* Turning a forward graph into a whole step, for inference or for training.
 *
 * One run of a step is `iterations` rounds. Each round runs `accumulation` micro-batches through
 * the forward graph and, when training, the backward pass, and then updates the weights once.
 * docs/training.md has the formulas. */
#ifndef TREMULA_STEP_H
#define TREMULA_STEP_H

#include <tremula/session.h>

typedef enum trm_hyperparameter {
  TRM_LEARNING_RATE = 0,
  TRM_WEIGHT_DECAY = 1,
  TRM_MOMENTUM = 2,         /* SGD and the adaptive methods. */
  TRM_DAMPENING = 3,        /* SGD. */
  TRM_VELOCITY_SCALING = 4, /* SGD; must be positive. */
  TRM_NESTEROV = 5,         /* SGD; 0 or 1. */
  TRM_BETA1 = 6,
  TRM_BETA2 = 7,
  TRM_EPSILON = 8,
  TRM_MAX_WEIGHT_NORM = 9, /* LAMB; a constant 0 turns the trust ratio off. */
  TRM_ALPHA = 10,          /* RMSProp and AdaDelta. */
  TRM_HYPERPARAMETER_SLOTS = 16,
} trm_hyperparameter;

/* Weights that share their settings. */
typedef struct trm_weight_group {
  const trm_tensor_id *weights; /* Float variables, each in one group only. */
  int weight_count;
  double values[TRM_HYPERPARAMETER_SLOTS];
  /* A bit for each value that never changes. A constant zero costs no work and no state. */
  unsigned constant;
  /* None, or an entry per replica: gradients are reduced among replicas with equal entries. */
  const int32_t *replica_groups;
  int replica_count;
} trm_weight_group;

/* Scales these weights' gradients down together, if their joint norm is above `max_norm`. */
typedef struct trm_clipping {
  const trm_tensor_id *weights; /* None means all. */
  int weight_count;
  double max_norm;
} trm_clipping;

typedef enum trm_method {
  TRM_SGD = 0,
  TRM_ADAM = 1,
  TRM_ADAM_NO_BIAS = 2,
  TRM_ADAMAX = 3,
  TRM_LAMB = 4,
  TRM_LAMB_NO_BIAS = 5,
  TRM_ADAGRAD = 6,
  TRM_RMSPROP = 7,
  TRM_CENTERED_RMSPROP = 8,
  TRM_ADADELTA = 9,
} trm_method;

enum trm_optimizer_flag {
  /* Weight decay is added to the gradient, as SGD's always is, and not to the update. */
  TRM_L2_DECAY = 1 << 0,
  /* SGD applies momentum and decay to the velocity at the end of the step before. */
  TRM_COMBINED_VELOCITY = 1 << 1,
  TRM_TENSORFLOW_RMSPROP = 1 << 2,
  /* Adam's and LAMB's moments stay multiplied by the loss scale. */
  TRM_SCALED_STATE = 1 << 3,
  /* SGD's first step is not dampened, as in PyTorch. It then keeps a step count. */
  TRM_UNDAMPENED_START = 1 << 4,
};

typedef struct trm_optimizer {
  trm_method method;
  unsigned flags;
  const trm_weight_group *groups;
  int group_count;
  const trm_clipping *clippings;
  int clipping_count;
  double loss_scale;
  /* 0 means the weight's own type. */
  trm_dtype accumulator_type, state_types[3];
} trm_optimizer;

/* At the first of every `period` updates, halves the loss scale if over `threshold` of the tracked
 * gradients' elements are above `bin_edge` times their type's largest value, and doubles it
 * otherwise. An update whose gradients are not finite is skipped. */
typedef struct trm_loss_scaling {
  double bin_edge, threshold;
  int period;
  const trm_tensor_id *tracked; /* Forward tensors. */
  int tracked_count;
  /* With none listed: the operands of products and convolutions alone, not every tensor. If some of
   * those are float16, only they count. */
  bool products_only;
} trm_loss_scaling;

/* Something that belongs to a tensor of the forward graph. */
typedef enum trm_role {
  TRM_ROLE_VALUE = 0,       /* As an anchor: at the end of the forward pass. */
  TRM_ROLE_GRADIENT = 1,    /* Of one micro-batch on one replica, times the loss scale. */
  TRM_ROLE_ACCUMULATOR = 2, /* A weight's gradients so far in this round. */
  TRM_ROLE_UPDATED = 3,     /* A weight after its update. */
  /* SGD: velocity. Adam, AdaMax and LAMB: the two moments. Adaptive methods: the squared gradient;
   * the mean gradient (centred) or squared update (AdaDelta); the momentum. */
  TRM_ROLE_STATE1 = 4,
  TRM_ROLE_STATE2 = 5,
  TRM_ROLE_STATE3 = 6,
  TRM_ROLE_STEP_COUNT = 7, /* A float32 scalar, where the formula needs one. */
  /* These belong to no tensor. The two scales and the factor are float32 scalars. */
  TRM_ROLE_LOSS_SCALE = 8,             /* The optimizer's scale times the factor. */
  TRM_ROLE_LOSS_SCALE_FACTOR = 9,      /* Automatic scaling's choice. */
  TRM_ROLE_LOSS_SCALE_PHASE = 10,      /* int32: the place of the last update in its period. */
  TRM_ROLE_LOSS_SCALE_STATISTICS = 11, /* int64[2]: elements below and above the edge so far. */
  TRM_ROLE_FIXED_LOSS_SCALE = 12,      /* The optimizer's scale. */
  /* These are float32 scalars of a weight's update, and can only be anchored. */
  TRM_ROLE_STEP_SIZE = 13,    /* What plain SGD multiplies the loss-scaled gradient by. */
  TRM_ROLE_DECAY_FACTOR = 14, /* What plain SGD multiplies the weight by. */
  TRM_ROLE_SETTING = 16,      /* Plus a trm_hyperparameter: its value. */
} trm_role;

typedef enum trm_returns {
  TRM_RETURN_ALL = 0,     /* iterations x accumulation transfers. */
  TRM_RETURN_FINAL = 1,   /* One: the last micro-batch's. */
  TRM_RETURN_EVERY_N = 2, /* Micro-batches `period`, 2 x `period`... of the run. */
  TRM_RETURN_SUM = 3,     /* One. */
} trm_returns;

/* An output stream. */
typedef struct trm_anchor {
  const char *name;
  trm_tensor_id tensor; /* Of the forward main graph. */
  trm_role role;
  trm_returns returns;
  int period;
} trm_anchor;

/* How gradients combine over micro-batches and replicas. */
typedef enum trm_reduction {
  TRM_REDUCE_SUM = 0,
  TRM_REDUCE_MEAN = 1,
  TRM_REDUCE_RUNNING_MEAN = 2, /* The mean, by partial results that cannot overflow. */
} trm_reduction;

/* Which results the backward pass computes again, so that they need not be kept. */
typedef enum trm_recompute {
  TRM_RECOMPUTE_LISTED = 0,   /* Only those of `recomputed`. The others include these. */
  TRM_RECOMPUTE_SEGMENTS = 1, /* All, between checkpoints that are chosen to save the most. */
  TRM_RECOMPUTE_NORMS = 2,    /* Normalisations and the elementwise ops after them. */
  TRM_RECOMPUTE_STAGES = 3,   /* All, except what passes from one IPU to another. */
} trm_recompute;

/* Zero is the default of every field. */
typedef struct trm_step_options {
  int iterations, accumulation;
  int replicas; /* Of all processes together. */
  const trm_anchor *anchors;
  int anchor_count;
  const trm_optimizer *optimizer; /* NULL for inference. */
  trm_tensor_id loss;             /* The sum of its elements is minimised. */
  trm_reduction reduction;
  const trm_loss_scaling *automatic_loss_scaling;
  trm_recompute recompute;
  const trm_op_id *recomputed;
  int recomputed_count;
  const trm_tensor_id *checkpoints; /* Never recomputed. */
  int checkpoint_count;
} trm_step_options;

typedef struct trm_step trm_step;

/* Makes a new module, which the caller frees, and leaves `forward` as it is. Each input of the
 * forward main graph becomes a stream of the same name, with a transfer per micro-batch; its
 * outputs are ignored. Changes that it makes to variables are kept. `*out_step` lives as long as
 * the new module. */
TRM_API trm_status trm_step_create(trm_module *forward, const trm_step_options *options,
                                   trm_module **out_module, const trm_step **out_step);

/* The step's variable that holds a forward variable's value or optimizer state, or TRM_NONE. */
TRM_API trm_tensor_id trm_step_variable(const trm_step *step, trm_tensor_id tensor, trm_role role);

/* Gives a session of the step new hyperparameters and a new loss scale. It refuses, and changes
 * nothing, if the method, the number of groups or a constant value differs. */
TRM_API trm_status trm_step_set_optimizer(const trm_step *step, trm_session *session,
                                          const trm_optimizer *optimizer);

/* Most optimizer state starts as zeros. A combined velocity with decay starts from the weight, and
 * TensorFlow's RMSProp at one. A new session has those for the first values of the forward graph's
 * variables; this sets them for the listed weights as they are in the session now. */
TRM_API trm_status trm_step_start_state(const trm_step *step, trm_session *session,
                                        const trm_optimizer *optimizer,
                                        const trm_tensor_id *weights, int weight_count);

#endif
