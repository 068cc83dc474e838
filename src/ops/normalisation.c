/* Batch, layer, RMS, group and instance normalisation, which share one formula, and the rest. */
#include <inttypes.h>

#include "ops/neural/common.h"
#include "ops/neural/selection.h"

enum { BATCH, LAYER, RMS, GROUP, INSTANCE };

/* The operands, widened and reshaped so that the statistics run over `axes`, and the statistics. */
typedef struct {
  trm_tensor *x, *scale, *bias; /* The last two may be NULL. */
  unsigned axes;
  trm_size count;
  trm_tensor *mean; /* NULL for RMS. */
  trm_tensor *centred, *variance, *inverse_deviation;
} norm;

/* Input `i`, which has an element per channel, reshaped to `shape`. */
static trm_tensor *per_channel(trm_builder *b, trm_tensor **inputs, int count, int i,
                               const trm_type *shape) {
  if (i >= count || !inputs[i]) return NULL;
  TRM_REQUIRE(trm_size_eq(trm_elements(inputs[i]), trm_type_elements(shape)),
              "input %d is %s, but needs an element for each channel of %s", i,
              trm_show(&inputs[i]->type).text, trm_show(&inputs[0]->type).text);
  return trm_cast(b, trm_reshape_as(b, inputs[i], shape), shape->dtype);
}

static trm_type channels_of(const trm_tensor *x, unsigned axes) {
  trm_type shape = x->type;
  for (int i = 0; i < shape.rank; i++)
    if (!(axes >> i & 1)) shape.dims[i] = 1;
  return shape;
}

static trm_tensor *in_groups(trm_builder *b, const trm_op *op, trm_tensor *x) {
  x = trm_fix_axes(b, x, 1U << 1);
  int64_t groups = trm_attr_size(op, "num_groups", 0), members = x->type.dims[1] / groups;
  TRM_REQUIRE(members * groups == x->type.dims[1],
              "cannot split the channels of %s into %" PRId64 " groups", trm_show(&x->type).text,
              groups);
  bool is_strided = trm_attr_int(op, "strided", 0);
  return trm_reshape(b, x,
                     TRM_DIMS(x->type.dims[0], is_strided ? members : groups,
                              is_strided ? groups : members, trm_lines_along(&x->type, 1).inner));
}

static trm_tensor *layer_operand(trm_builder *b, trm_tensor *operand, const trm_tensor *x) {
  if (!operand) return NULL;
  trm_type both = trm_broadcast_type(&x->type, &operand->type);
  TRM_REQUIRE(trm_shapes_agree(&both, &x->type), "cannot broadcast %s to %s",
              trm_show(&operand->type).text, trm_show(&x->type).text);
  unsigned leading = trm_axes_from(0, x->type.rank - operand->type.rank);
  return trm_cast_like(b, trm_unsqueeze(b, operand, leading), x);
}

static norm operands_of(trm_builder *b, const trm_op *op, trm_tensor **inputs) {
  int kind = op->def->variant, count = op->inputs.count;
  trm_require_float(inputs[0], "the input");
  norm n = {trm_widen(b, inputs[0])};
  if (kind == LAYER || kind == RMS) {
    n.axes = trm_axes_from(trm_axis_of(op, n.x, -1), n.x->type.rank);
    n.scale = layer_operand(b, count > 1 ? inputs[1] : NULL, n.x);
    n.bias = layer_operand(b, count > 2 ? inputs[2] : NULL, n.x);
    return n;
  }
  if (kind == BATCH && n.x->type.rank == 1) n.x = trm_unsqueeze(b, n.x, 2);
  trm_require_rank(n.x, "the input", 2, TRM_MAX_RANK);
  n.axes = trm_axes_from(2, n.x->type.rank) | (kind == BATCH);
  if (kind == GROUP) {
    n.x = in_groups(b, op, n.x);
    n.axes = 1U << 3 | 1U << (trm_attr_int(op, "strided", 0) ? 1 : 2);
  }
  trm_type channels = channels_of(n.x, kind == GROUP ? 6 : 2);
  n.scale = per_channel(b, inputs, count, 1, &channels);
  n.bias = per_channel(b, inputs, count, 2, &channels);
  return n;
}

static bool uses_running_statistics(const trm_op *op) {
  return op->def->variant == BATCH && !trm_attr_int(op, "training_mode", 0);
}

static trm_tensor *running(trm_builder *b, trm_tensor **inputs, int i, const norm *n) {
  trm_type channels = channels_of(n->x, 2);
  return per_channel(b, inputs, 5, i, &channels);
}

static norm norm_of(trm_builder *b, const trm_op *op, trm_tensor **inputs) {
  norm n = operands_of(b, op, inputs);
  n.count = trm_count_along(&n.x->type, n.axes);
  bool is_given = uses_running_statistics(op);
  if (op->def->variant != RMS)
    n.mean = is_given ? running(b, inputs, 3, &n) : trm_mean(b, n.x, n.axes);
  n.centred = n.mean ? trm_sub(b, n.x, n.mean) : n.x;
  n.variance =
      is_given ? running(b, inputs, 4, &n) : trm_mean(b, trm_mul(b, n.centred, n.centred), n.axes);
  trm_tensor *padded = trm_with(b, TRM_ADD, n.variance, trm_attr_float(op, "epsilon", 1e-5F));
  n.inverse_deviation = trm_inverse(b, trm_unary(b, TRM_SQRT, padded));
  return n;
}

/* The axes of the statistics along which neither scale nor bias varies. */
static unsigned uniform_axes(const norm *n) {
  unsigned axes = n->axes;
  for (int i = 0; i < n->x->type.rank; i++)
    if ((n->scale && n->scale->type.dims[i] != 1) || (n->bias && n->bias->type.dims[i] != 1))
      axes &= ~(1U << i);
  return axes;
}

/* `x * scale / deviation`, joining the two factors first where that is the smaller job. */
static trm_tensor *rescale(trm_builder *b, const norm *n, trm_tensor *x) {
  if (uniform_axes(n)) return trm_mul(b, x, trm_times(b, n->inverse_deviation, n->scale));
  return trm_times(b, trm_mul(b, x, n->inverse_deviation), n->scale);
}

static double momentum_of(const trm_op *op) { return trm_attr_float(op, "momentum", 0.9F); }

/* `x` times `factor`, and times what makes a variance unbiased, if the op asks for that. */
static trm_tensor *corrected(trm_builder *b, const trm_op *op, const norm *n, trm_tensor *x,
                             double factor) {
  if (!x || !trm_attr_int(op, "unbiased", 0) || n->count <= 1)
    return x ? trm_scaled(b, x, factor) : NULL;
  trm_tensor *count = trm_size_scalar(b, TRM_FLOAT64, n->count);
  trm_tensor *correction = trm_div(b, count, trm_with(b, TRM_SUB, count, 1));
  return trm_mul(b, x, trm_cast_like(b, trm_scaled(b, correction, factor), x));
}

/* Whether the last output is the batch's variance, as in ONNX, or its inverse deviation. */
static bool saves_variance(const trm_op *op) { return trm_attr_int(op, "saves_variance", 0); }

static trm_tensor *shaped_like(trm_builder *b, trm_tensor *x, const trm_tensor *model) {
  return trm_cast_like(b, trm_reshape_as(b, x, &model->type), model);
}

static void give_batch_statistics(trm_builder *b, const trm_op *op, const norm *n,
                                  trm_tensor **out) {
  trm_tensor **inputs = op->inputs.at;
  trm_tensor *news[] = {trm_scaled(b, n->mean, 1 - momentum_of(op)),
                        corrected(b, op, n, n->variance, 1 - momentum_of(op))};
  for (int i = 0; i < 2; i++) {
    trm_tensor *old = trm_scaled(b, running(b, inputs, 3 + i, n), momentum_of(op));
    out[1 + i] = shaped_like(b, trm_add(b, old, news[i]), inputs[3 + i]);
  }
  out[3] = shaped_like(b, n->mean, inputs[3]);
  trm_tensor *saved =
      saves_variance(op) ? corrected(b, op, n, n->variance, 1) : n->inverse_deviation;
  out[4] = shaped_like(b, saved, inputs[4]);
}

static void expand_norm(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  norm n = norm_of(b, op, op->inputs.at);
  if (uses_running_statistics(op)) {
    trm_tensor *factor = trm_mul(b, n.inverse_deviation, n.scale);
    trm_tensor *shift = trm_sub(b, n.bias, trm_mul(b, n.mean, factor));
    out[0] = shaped_like(b, trm_add(b, trm_mul(b, n.x, factor), shift), x);
    return;
  }
  out[0] = shaped_like(b, trm_plus(b, rescale(b, &n, n.centred), n.bias), x);
  if (op->outputs.count == 1) return;
  if (op->def->variant == BATCH) give_batch_statistics(b, op, &n, out);
  trm_tensor *statistics[] = {n.mean, n.inverse_deviation};
  for (int i = 0; i < 2; i++) {
    if (op->def->variant == LAYER) {
      bool is_brief = trm_attr_int(op, "stash_type", TRM_FLOAT32) == TRM_BFLOAT16;
      out[1 + i] = trm_cast(b, statistics[i], is_brief ? TRM_BFLOAT16 : TRM_FLOAT32);
    }
    if (op->def->variant == GROUP)
      out[1 + i] = trm_cast_like(b, trm_reshape(b, statistics[i], TRM_DIMS(-1)), x);
  }
}

/* The gradient of output `i` times `factor`, as a statistic; NULL if there is none. */
static trm_tensor *statistic_gradient(trm_builder *b, const trm_op *op, const trm_gradient *g,
                                      const norm *n, int i, double factor) {
  if (i >= op->outputs.count || !g->dy[i]) return NULL;
  return trm_scaled(b, shaped_like(b, g->dy[i], n->variance), factor);
}

static void differentiate_norm(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  norm n = norm_of(b, op, g->x);
  bool is_batch = op->def->variant == BATCH;
  trm_tensor *dy = g->dy[0] ? shaped_like(b, g->dy[0], n.x) : trm_full(b, &n.x->type, 0);
  trm_tensor *r = n.inverse_deviation;
  /* These two sums are the only reductions of whole tensors, but in a layer norm. */
  trm_tensor *sum = trm_reduce(b, TRM_ADD, dy, uniform_axes(&n));
  trm_tensor *moment = trm_reduce(b, TRM_ADD, trm_mul(b, dy, n.centred), uniform_axes(&n));
  if (n.scale && g->wanted[1])
    trm_set_gradient(b, g, 1, trm_sum_to(b, trm_mul(b, moment, r), &n.scale->type));
  if (n.bias && g->wanted[2]) trm_set_gradient(b, g, 2, trm_sum_to(b, sum, &n.bias->type));

  trm_tensor *d_r = trm_reduce(b, TRM_ADD, trm_times(b, moment, n.scale), n.axes);
  if (!saves_variance(op))
    d_r = trm_plus(b, d_r, statistic_gradient(b, op, g, &n, is_batch ? 4 : 2, 1));
  trm_tensor *d_variance = trm_mul(b, trm_mul(b, trm_mul(b, d_r, r), r), trm_scaled(b, r, -0.5));
  trm_tensor *d_mean = NULL;
  if (n.mean) {
    d_mean = trm_reduce(b, TRM_ADD, trm_times(b, sum, n.scale), n.axes);
    d_mean = trm_plus(b, trm_mul(b, d_mean, trm_unary(b, TRM_NEG, r)),
                      statistic_gradient(b, op, g, &n, is_batch ? 3 : 1, 1));
  }
  trm_tensor *dx = rescale(b, &n, dy);
  if (uses_running_statistics(op)) {
    trm_set_gradient(b, g, 0, dx);
    trm_set_gradient(b, g, 3, d_mean);
    trm_set_gradient(b, g, 4, d_variance);
    return;
  }
  if (is_batch) {
    d_mean = trm_plus(b, d_mean, statistic_gradient(b, op, g, &n, 1, 1 - momentum_of(op)));
    d_variance =
        trm_plus(b, d_variance,
                 corrected(b, op, &n, statistic_gradient(b, op, g, &n, 2, 1), 1 - momentum_of(op)));
    if (saves_variance(op))
      d_variance =
          trm_plus(b, d_variance, corrected(b, op, &n, statistic_gradient(b, op, g, &n, 4, 1), 1));
    for (int i = 1; i <= 2; i++)
      trm_set_gradient(b, g, 2 + i, statistic_gradient(b, op, g, &n, i, momentum_of(op)));
  }
  if (!g->wanted[0]) return;
  dx = trm_add(b, dx, trm_mul(b, n.centred, trm_share_of(b, d_variance, 2, n.count)));
  trm_set_gradient(b, g, 0, d_mean ? trm_add(b, dx, trm_share_of(b, d_mean, 1, n.count)) : dx);
}

static void expand_lrn(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  int64_t size = trm_attr_size(op, "size", 0);
  trm_tensor *squares = trm_pad_axis(b, trm_mul(b, x, x), 1, (size - 1) / 2, size / 2, 0);
  trm_tensor *sums =
      trm_reduce(b, TRM_ADD, trm_windows(b, squares, 1, size, 1, 1), 1U << x->type.rank);
  sums = trm_scaled(b, trm_reshape_as(b, sums, &x->type),
                    trm_attr_float(op, "alpha", 1e-4F) / (double)size);
  sums = trm_with(b, TRM_ADD, sums, trm_attr_float(op, "bias", 1));
  out[0] = trm_mul(b, x, trm_with(b, TRM_POW, sums, -trm_attr_float(op, "beta", 0.75)));
}

static void expand_lp_norm(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  int64_t p = trm_attr_int(op, "p", 2);
  TRM_REQUIRE(p == 1 || p == 2, "attribute 'p' must be 1 or 2, but is %" PRId64, p);
  trm_require_float(x, "the input");
  trm_tensor *sum = trm_reduce(b, TRM_ADD, p == 1 ? trm_unary(b, TRM_ABS, x) : trm_mul(b, x, x),
                               1U << trm_axis_of(op, x, -1));
  sum = trm_only_where(b, trm_with(b, TRM_NE, sum, 0), sum, 1);
  out[0] = trm_mul(b, x, trm_inverse(b, p == 1 ? sum : trm_unary(b, TRM_SQRT, sum)));
}

static void expand_mean_variance(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  trm_ints listed = trm_attr_ints(op, "axes");
  unsigned axes =
      trm_axis_mask(listed.at ? listed : (trm_ints){(const int64_t[]){0, 2, 3}, 3}, x->type.rank);
  if (!axes) axes = trm_axes_from(0, x->type.rank);
  x = trm_sub(b, x, trm_mean(b, x, axes));
  trm_tensor *deviation = trm_root(b, trm_mean(b, trm_mul(b, x, x), axes), 2);
  deviation = trm_with(b, TRM_ADD, deviation, trm_attr_float(op, "epsilon", 1e-9F));
  out[0] = trm_mul(b, x, trm_inverse(b, deviation));
}

static int norm_axis(const trm_op *op, int axis, int operand) {
  bool is_by_rows = op->def->variant == LAYER || op->def->variant == RMS;
  return is_by_rows && axis < trm_axis_of(op, op->inputs.at[0], -1)
             ? trm_broadcast_axis(op, axis, operand)
             : TRM_MIXED;
}

static const trm_row_rule norm_rows = {norm_axis};

#define NORM(name, least, most, attributes, kind)                                          \
  {                                                                                        \
    name, least, most, attributes, TRM_OP_SYMBOLIC, expand_norm, differentiate_norm, kind, \
        &norm_rows                                                                         \
  }

const trm_op_def trm_normalisation_ops[] = {
    NORM("BatchNormalization", 5, 5, "epsilon momentum saves_variance training_mode unbiased",
         BATCH),
    NORM("LayerNormalization", 1, 3, "axis epsilon stash_type", LAYER),
    NORM("RMSNormalization", 1, 2, "axis epsilon stash_type", RMS),
    NORM("GroupNormalization", 1, 3, "epsilon num_groups stash_type strided", GROUP),
    NORM("InstanceNormalization", 1, 3, "epsilon", INSTANCE),
    {"LRN", 1, 1, "alpha beta bias size", TRM_OP_WIDENS | TRM_OP_SYMBOLIC, expand_lrn},
    {"LpNormalization", 1, 1, "axis p", TRM_OP_WIDENS | TRM_OP_SYMBOLIC, expand_lp_norm},
    {"MeanVarianceNormalization", 1, 1, "axes epsilon", TRM_OP_WIDENS | TRM_OP_SYMBOLIC,
     expand_mean_variance},
    {0},
};
