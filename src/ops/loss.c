/* Losses over class labels, and the two that only reduce. */
#include "ops/neural/loss.h"

#include <inttypes.h>

enum { LIKELIHOOD, CROSS_ENTROPY, GRAPHCORE };

/* A classification, with the class axis kept, at size 1, in all that is per sample. */
typedef struct {
  trm_tensor *x; /* Widened. */
  int axis;
  trm_tensor *labels;        /* int32 */
  trm_tensor *is_counted;    /* NULL if no label is ignored. */
  trm_tensor *class_weights; /* Along the class axis, or NULL. */
  trm_tensor *weights;       /* Of each sample's label, or NULL. */
  trm_tensor *divisor;       /* NULL but for a mean. */
  double smoothing;
} samples;

static bool holds_probabilities(const trm_op *op) {
  return op->def->variant == GRAPHCORE && !trm_attr_int(op, "inputIsLogProbability", 0);
}

static trm_tensor *divisor_of(trm_builder *b, const trm_op *op, const samples *s) {
  if (trm_loss_reduction(op) != TRM_LOSS_MEAN) return NULL;
  if (!s->weights && !s->is_counted)
    return trm_size_scalar(b, s->x->type.dtype, trm_elements(s->labels));
  trm_tensor *weights = s->weights ? s->weights : trm_like(b, s->x, 1);
  trm_tensor *total = trm_total(b, trm_only_where(b, s->is_counted, weights, 0));
  /* With every label ignored, Graphcore's mean is zero and ONNX's is NaN. */
  return op->def->variant == GRAPHCORE ? trm_with(b, TRM_MAXIMUM, total, 1) : total;
}

static samples samples_of(trm_builder *b, const trm_op *op, trm_tensor **inputs) {
  bool is_graphcore = op->def->variant == GRAPHCORE;
  trm_require_float(inputs[0], "the input");
  trm_require_rank(inputs[0], "the input", 1, TRM_MAX_RANK);
  trm_require_integer(inputs[1], "the label tensor");
  samples s = {trm_widen(b, inputs[0])};
  int rank = s.x->type.rank;
  s.axis = is_graphcore || rank == 1 ? rank - 1 : 1;
  s.x = trm_fix_axes(b, s.x, 1U << s.axis);
  trm_type shape = {0};
  for (int i = 0; i < rank; i++)
    if (i != s.axis) shape.dims[shape.rank++] = s.x->type.dims[i];
  trm_require_shape(inputs[1], "the label tensor", shape.rank, shape.dims);
  trm_tensor *labels = trm_unsqueeze(b, inputs[1], 1U << s.axis);
  s.labels = trm_cast(b, labels, TRM_INT32);
  const char *ignored = is_graphcore ? "ignoreIndex" : "ignore_index";
  trm_range classes = trm_int_range(0, s.x->type.dims[s.axis] - 1);
  if (trm_attr_find(op, ignored)) {
    if (trm_dtype_size(labels->type.dtype) < sizeof(int64_t)) labels = s.labels;
    trm_scalar index = {.i = trm_attr_int(op, ignored, 0)};
    s.is_counted = trm_binary(b, TRM_NE, labels, trm_scalar_constant(b, labels->type.dtype, index));
    /* A negative index stands for the uint32 label that has its bits. */
    classes.spared =
        trm_convert(index, TRM_INT64, inputs[1]->type.dtype == TRM_UINT32 ? TRM_UINT32 : TRM_INT64);
    classes.spares = true;
  }
  trm_check_range(b, inputs[1], classes, "label", "for %" PRId64 " classes",
                  s.x->type.dims[s.axis]);
  if (!is_graphcore && op->inputs.count > 2 && inputs[2]) {
    trm_require_shape(inputs[2], "the weight tensor", TRM_DIMS(s.x->type.dims[s.axis]));
    s.class_weights = trm_laid_along(b, trm_cast_like(b, inputs[2], s.x), s.axis, rank);
    s.weights = trm_gather(b, s.class_weights, s.labels, s.axis);
  }
  s.divisor = divisor_of(b, op, &s);
  s.smoothing = trm_attr_float(op, "label_smoothing", 0);
  TRM_REQUIRE(s.smoothing >= 0 && s.smoothing <= 1, "'label_smoothing' must be between 0 and 1");
  return s;
}

/* Log-softmax of some of the scores `x`, so that picking one needs no pass over the others. */
static trm_tensor *log_probabilities(trm_builder *b, const samples *s, trm_tensor *x) {
  trm_tensor *top = trm_reduce(b, TRM_MAXIMUM, s->x, 1U << s->axis);
  trm_tensor *normaliser = trm_log_normaliser(b, trm_sub(b, s->x, top), 1U << s->axis);
  return trm_sub(b, trm_sub(b, x, top), normaliser);
}

/* Graphcore keeps each label's probability from zero: by `least`, or by more in float16. */
static trm_tensor *floored(trm_builder *b, trm_tensor *picked, const trm_tensor *input,
                           double least) {
  return trm_with(b, TRM_MAXIMUM, picked, input->type.dtype == TRM_FLOAT16 ? 0x1p-14 : least);
}

static trm_tensor *label_log_probabilities(trm_builder *b, const trm_op *op, const samples *s,
                                           const trm_tensor *input) {
  trm_tensor *picked = trm_gather(b, s->x, s->labels, s->axis);
  if (op->def->variant == CROSS_ENTROPY) return log_probabilities(b, s, picked);
  return holds_probabilities(op) ? trm_unary(b, TRM_LOG, floored(b, picked, input, 1e-7)) : picked;
}

static trm_tensor *sample_losses(trm_builder *b, const trm_op *op, const samples *s,
                                 const trm_tensor *input) {
  trm_tensor *gain = trm_times(b, label_log_probabilities(b, op, s, input), s->weights);
  if (s->smoothing > 0) {
    trm_tensor *all = trm_times(b, log_probabilities(b, s, s->x), s->class_weights);
    gain = trm_add(b, trm_scaled(b, gain, 1 - s->smoothing),
                   trm_scaled(b, trm_mean(b, all, 1U << s->axis), s->smoothing));
  }
  return trm_only_where(b, s->is_counted, trm_unary(b, TRM_NEG, gain), 0);
}

static void expand_classification(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  samples s = samples_of(b, op, op->inputs.at);
  trm_tensor *loss = trm_squeeze(b, sample_losses(b, op, &s, x), 1U << s.axis);
  if (trm_loss_reduction(op) != TRM_LOSS_NONE) loss = trm_total(b, loss);
  out[0] = trm_cast_like(b, s.divisor ? trm_div(b, loss, s.divisor) : loss, x);
  if (op->def->variant == CROSS_ENTROPY && op->outputs.count > 1)
    out[1] = trm_cast_like(b, log_probabilities(b, &s, s.x), x);
}

static trm_tensor *at_labels(trm_builder *b, const samples *s, trm_tensor *values) {
  const trm_type *type = &s->x->type;
  trm_tensor *classes = trm_counting_along(b, TRM_INT32, type->dims[s->axis], s->axis, type->rank);
  return trm_only_where(b, trm_binary(b, TRM_EQ, classes, s->labels), values, 0);
}

/* The gradient of each sample's loss, from that of the result: one number, or one for each. */
static trm_tensor *sample_gradients(trm_builder *b, const samples *s, trm_tensor *dy) {
  dy = trm_cast_like(b, dy, s->x);
  dy =
      trm_elements(dy) == 1 ? trm_reshape(b, dy, 0, NULL) : trm_reshape_as(b, dy, &s->labels->type);
  return trm_only_where(b, s->is_counted, s->divisor ? trm_div(b, dy, s->divisor) : dy, 0);
}

/* `pull` is the gradient of each sample's weighted log-likelihood. */
static trm_tensor *class_weight_gradient(trm_builder *b, const trm_op *op, const trm_gradient *g,
                                         const samples *s, trm_tensor *pull) {
  trm_tensor *own = trm_scaled(b, label_log_probabilities(b, op, s, g->x[0]), 1 - s->smoothing);
  if (s->divisor) own = trm_add(b, own, trm_widen(b, g->y[0]));
  trm_tensor *terms = at_labels(b, s, trm_mul(b, own, pull));
  if (s->smoothing > 0) {
    trm_tensor *share = trm_scaled(b, pull, s->smoothing / (double)s->x->type.dims[s->axis]);
    terms = trm_add(b, terms, trm_mul(b, log_probabilities(b, s, s->x), share));
  }
  return trm_sum_to(b, terms, &s->class_weights->type);
}

/* NllGradient(probabilities, labels, gradient of the loss). */
static void expand_nll_gradient(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor **x = op->inputs.at;
  samples s = samples_of(b, op, x);
  trm_tensor *picked = floored(b, trm_gather(b, s.x, s.labels, s.axis), x[0], 1e-10);
  trm_tensor *pull = trm_unary(b, TRM_NEG, sample_gradients(b, &s, x[2]));
  out[0] = trm_cast_like(b, at_labels(b, &s, trm_div(b, pull, picked)), x[0]);
}

/* It is in no table. It stays whole so that the gradient of a softmax can tell it. */
static const trm_op_def nll_gradient_def = {"NllGradient",
                                            3,
                                            3,
                                            "reduction ignoreIndex inputIsLogProbability",
                                            TRM_OP_SYMBOLIC,
                                            expand_nll_gradient,
                                            .variant = GRAPHCORE};

/* The gradient at the input of a softmax, from the operands of an NllGradient on its result. */
static trm_tensor *score_gradient(trm_builder *b, const trm_op *op) {
  samples s = samples_of(b, op, op->inputs.at);
  trm_tensor *error = trm_sub(b, s.x, at_labels(b, &s, trm_like(b, s.x, 1)));
  error = trm_mul(b, error, sample_gradients(b, &s, op->inputs.at[2]));
  return trm_cast_like(b, trm_only_where(b, s.is_counted, error, 0), op->inputs.at[0]);
}

trm_tensor *trm_softmax_gradient_under_loss(trm_builder *b, trm_tensor *y, trm_tensor *dy) {
  if (!trm_made_by(dy, &nll_gradient_def) || dy->producer->inputs.at[0] != y) return NULL;
  return score_gradient(b, dy->producer);
}

static void differentiate_classification(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  if (holds_probabilities(op)) {
    trm_tensors operands = TRM_LIST(g->x[0], g->x[1], g->dy[0]);
    trm_attrs attrs = {op->attrs, op->attr_count};
    g->dx[0] = trm_add_op(b, &nll_gradient_def, operands, attrs, 1, false)->outputs.at[0];
    return;
  }
  samples s = samples_of(b, op, g->x);
  unsigned axes = 1U << s.axis;
  /* The gradient of the log-probabilities, and its sum over the classes. */
  trm_tensor *d_log = NULL, *sum = NULL;
  if (g->dy[0]) {
    trm_tensor *pull = trm_unary(b, TRM_NEG, sample_gradients(b, &s, g->dy[0]));
    if (s.class_weights && g->wanted[2])
      trm_set_gradient(b, g, 2, class_weight_gradient(b, op, g, &s, pull));
    sum = trm_scaled(b, trm_times(b, pull, s.weights), 1 - s.smoothing);
    d_log = at_labels(b, &s, sum);
    if (s.smoothing > 0) {
      pull = trm_scaled(b, pull, s.smoothing);
      trm_tensor *share = trm_scaled(b, pull, 1 / (double)s.x->type.dims[s.axis]);
      d_log = trm_add(b, d_log, trm_times(b, share, s.class_weights));
      sum = trm_add(b, sum,
                    s.class_weights ? trm_mul(b, pull, trm_mean(b, s.class_weights, axes)) : pull);
    }
  }
  if (op->outputs.count > 1 && g->dy[1]) {
    d_log = trm_plus(b, d_log, trm_widen(b, g->dy[1]));
    sum = trm_plus(b, sum, trm_reduce(b, TRM_ADD, trm_widen(b, g->dy[1]), axes));
  }
  if (op->def->variant == CROSS_ENTROPY) {
    trm_tensor *probabilities = trm_unary(b, TRM_EXP, log_probabilities(b, &s, s.x));
    d_log = trm_sub(b, d_log, trm_mul(b, probabilities, sum));
  }
  trm_set_gradient(b, g, 0, d_log);
}

/* NllWithSoftmaxGradient(probabilities, labels, gradient of the loss): Nll, and its gradient at the
 * input of the softmax that gave the probabilities. */
static void expand_with_softmax_gradient(trm_builder *b, const trm_op *op, trm_tensor **out) {
  expand_classification(b, op, out);
  out[1] = score_gradient(b, op);
}

static void expand_l1(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *loss = trm_reduce_loss(b, op, trm_unary(b, TRM_ABS, op->inputs.at[0]));
  out[0] = trm_scaled(b, loss, trm_attr_float(op, "lambda", 1));
}

static void expand_identity_loss(trm_builder *b, const trm_op *op, trm_tensor **out) {
  out[0] = trm_reduce_loss(b, op, op->inputs.at[0]);
}

#define CLASSIFICATION(name, most, attributes, kind)                   \
  {                                                                    \
    name, 2, most, attributes, TRM_OP_SYMBOLIC, expand_classification, \
        differentiate_classification, kind                             \
  }

const trm_op_def trm_loss_ops[] = {
    CLASSIFICATION("NegativeLogLikelihoodLoss", 3, "reduction ignore_index", LIKELIHOOD),
    CLASSIFICATION("SoftmaxCrossEntropyLoss", 3, "reduction ignore_index label_smoothing",
                   CROSS_ENTROPY),
    CLASSIFICATION("Nll", 2, "reduction ignoreIndex inputIsLogProbability", GRAPHCORE),
    {"NllWithSoftmaxGradient", 3, 3, "reduction ignoreIndex", 0, expand_with_softmax_gradient,
     .variant = GRAPHCORE},
    {"L1", 1, 1, "lambda reduction", TRM_OP_WIDENS | TRM_OP_SYMBOLIC, expand_l1},
    {"IdentityLoss", 1, 1, "reduction", TRM_OP_WIDENS | TRM_OP_SYMBOLIC, expand_identity_loss},
    {0},
};
