/* Reductions and running totals. */
#include <math.h>

#include "ops/common.h"
#include "ops/neural/selection.h"

static unsigned reduced_axes(const trm_op *op, trm_tensor *const *inputs) {
  int rank = inputs[0]->type.rank;
  trm_ints axes = trm_known_ints(op->inputs.count > 1 ? inputs[1] : NULL, "axes");
  if (axes.count || trm_attr_int(op, "noop_with_empty_axes", 0)) return trm_axis_mask(axes, rank);
  return (1U << rank) - 1;
}

static trm_tensor *keep_or_drop(trm_builder *b, const trm_op *op, trm_tensor *y, unsigned axes) {
  return trm_attr_int(op, "keepdims", 1) ? y : trm_squeeze(b, y, axes);
}

static trm_tensor *sum_of_magnitudes(trm_builder *b, trm_tensor *x, unsigned axes) {
  return trm_reduce(b, TRM_ADD, trm_unary(b, TRM_ABS, x), axes);
}

static trm_tensor *sum_of_squares(trm_builder *b, trm_tensor *x, unsigned axes) {
  return trm_reduce(b, TRM_ADD, trm_mul(b, x, x), axes);
}

static trm_tensor *norm(trm_builder *b, trm_tensor *x, unsigned axes) {
  return trm_unary(b, TRM_SQRT, sum_of_squares(b, x, axes));
}

static trm_tensor *log_sum(trm_builder *b, trm_tensor *x, unsigned axes) {
  return trm_unary(b, TRM_LOG, trm_reduce(b, TRM_ADD, x, axes));
}

static trm_tensor *log_sum_exp(trm_builder *b, trm_tensor *x, unsigned axes) {
  trm_tensor *peak = trm_reduce(b, TRM_MAXIMUM, trm_detach(b, x), axes);
  peak = trm_masked(b, trm_is_finite(b, peak), peak);
  return trm_add(b, log_sum(b, trm_unary(b, TRM_EXP, trm_sub(b, x, peak)), axes), peak);
}

enum { MEAN, L1, SUM_SQUARE, L2, LOG_SUM, LOG_SUM_EXP };
static const struct {
  trm_tensor *(*reduce)(trm_builder *b, trm_tensor *x, unsigned axes);
  trm_dtype for_integers;
} formulas[] = {
    [MEAN] = {trm_mean, TRM_INT64},     [L1] = {sum_of_magnitudes},
    [SUM_SQUARE] = {sum_of_squares},    [L2] = {norm, TRM_FLOAT64},
    [LOG_SUM] = {log_sum, TRM_FLOAT64}, [LOG_SUM_EXP] = {log_sum_exp, TRM_FLOAT64},
};

static void expand_formula(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  trm_dtype dtype = x->type.dtype, wide = formulas[op->def->variant].for_integers;
  unsigned axes = reduced_axes(op, op->inputs.at);
  if (wide && !trm_is_float(dtype) && !(dtype == TRM_UINT64 && wide == TRM_INT64))
    x = trm_cast(b, x, wide);
  trm_tensor *y = trm_cast(b, formulas[op->def->variant].reduce(b, x, axes), dtype);
  out[0] = keep_or_drop(b, op, y, axes);
}

static void expand_reduce(trm_builder *b, const trm_op *op, trm_tensor **out) {
  unsigned axes = reduced_axes(op, op->inputs.at);
  out[0] =
      keep_or_drop(b, op, trm_reduce(b, (trm_fn)op->def->variant, op->inputs.at[0], axes), axes);
}

/* A result or its gradient, ready to broadcast against the operand. */
static trm_tensor *restored(trm_builder *b, const trm_op *op, const trm_gradient *g,
                            trm_tensor *y) {
  y = trm_widen(b, y);
  return trm_attr_int(op, "keepdims", 1) ? y : trm_unsqueeze(b, y, reduced_axes(op, g->x));
}

/* Elements that tie share the gradient, as in PyTorch. With `whole_ties` each gets all of it. */
static void differentiate_extreme(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  trm_tensor *x = trm_widen(b, g->x[0]), *dy = restored(b, op, g, g->dy[0]);
  trm_tensor *y = restored(b, op, g, trm_exact_result(b, op, g));
  trm_tensor *wins =
      trm_binary(b, TRM_OR, trm_binary(b, TRM_EQ, x, y), trm_binary(b, TRM_NE, x, x));
  if (!trm_attr_int(op, "whole_ties", 0))
    dy = trm_div(b, dy,
                 trm_reduce(b, TRM_ADD, trm_cast(b, wins, x->type.dtype), reduced_axes(op, g->x)));
  g->dx[0] = trm_cast(b, trm_masked(b, wins, dy), g->x[0]->type.dtype);
}

/* Zero, not NaN, where the norm is zero. */
static void differentiate_norm(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  trm_tensor *y = restored(b, op, g, g->y[0]);
  trm_tensor *ratio = trm_div(b, restored(b, op, g, g->dy[0]), y);
  ratio = trm_masked(b, trm_with(b, TRM_NE, y, 0), ratio);
  g->dx[0] = trm_cast(b, trm_mul(b, trm_widen(b, g->x[0]), ratio), g->x[0]->type.dtype);
}

static int axis_of(const trm_op *op, int64_t fallback) {
  return trm_axis(trm_attr_int(op, "axis", fallback), op->inputs.at[0]->type.rank);
}

static void expand_arg_reduce(trm_builder *b, const trm_op *op, trm_tensor **out) {
  int axis = axis_of(op, 0);
  trm_tensor *indices = trm_arg_reduce(b, (trm_fn)op->def->variant, op->inputs.at[0], axis,
                                       trm_attr_int(op, "select_last_index", 0));
  out[0] = keep_or_drop(b, op, indices, 1U << axis);
}

/* The lower median and its flat index among the reduced axes. As in PyTorch, NaN wins. */
static void expand_median(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  unsigned axes = reduced_axes(op, op->inputs.at);
  trm_type kept = x->type;
  int64_t length = 1;
  for (int i = kept.rank; i--;) {
    if (!(axes >> i & 1)) continue;
    length = trm_size_mul(length, kept.dims[i]);
    kept.dims[i] = 1;
    x = trm_move_axis(b, x, i, kept.rank - __builtin_popcount(axes >> i));
  }
  TRM_REQUIRE(length, "%s has no median", trm_show(&op->inputs.at[0]->type).text);
  x = trm_reshape(b, x, TRM_DIMS(trm_type_elements(&kept), length));
  trm_tensor *at = trm_ranked(b, x, 1, false, trm_size_div(trm_size_sub(length, 1), 2), 1);
  if (trm_is_float(x->type.dtype)) {
    trm_tensor *is_nan = trm_binary(b, TRM_NE, trm_widen(b, x), trm_widen(b, x));
    trm_type places = trm_type_of(TRM_INT64, x->type.rank, x->type.dims);
    trm_tensor *last_nan = trm_reduce(
        b, TRM_MAXIMUM,
        trm_select(b, is_nan, trm_iota_along(b, &places, 1), trm_number(b, TRM_INT64, -1)),
        1U << 1);
    at = trm_select(b, trm_with(b, TRM_LT, last_nan, 0), at, last_nan);
  }
  out[0] = keep_or_drop(b, op, trm_reshape_as(b, trm_gather(b, x, at, 1), &kept), axes);
  out[1] = keep_or_drop(b, op, trm_reshape_as(b, at, &kept), axes);
}

/* `x` moved `steps` along the axis, with `fill` coming in. */
static trm_tensor *shifted(trm_builder *b, trm_tensor *x, int axis, int64_t steps, double fill) {
  int64_t before[TRM_MAX_RANK] = {0}, after[TRM_MAX_RANK] = {0};
  before[axis] = steps;
  after[axis] = -steps;
  return trm_pad(b, x, before, after, trm_like(b, x, fill));
}

static void expand_running_total(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  trm_fn fn = (trm_fn)op->def->variant;
  int axis = trm_axis(trm_known_int(b, op->inputs.at[1], "axis", 0), x->type.rank);
  unsigned reversed = trm_attr_int(op, "reverse", 0) ? 1U << axis : 0;
  x = trm_reverse(b, x, reversed);
  if (trm_attr_int(op, "exclusive", 0)) x = shifted(b, x, axis, 1, fn == TRM_MUL);
  out[0] = trm_reverse(b, trm_scan(b, fn, x, axis), reversed);
}

/* The running extreme, and the last index at which it was reached. */
static void expand_running_extreme(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  int axis = axis_of(op, 0);
  trm_tensor *best = trm_scan(b, (trm_fn)op->def->variant, x, axis);
  trm_tensor *wins =
      trm_binary(b, TRM_OR, trm_binary(b, TRM_EQ, x, best), trm_binary(b, TRM_NE, x, x));
  trm_type type = x->type;
  type.dtype = trm_size_le(type.dims[axis], INT32_MAX) ? TRM_INT32 : TRM_INT64;
  trm_tensor *at =
      trm_scan(b, TRM_MAXIMUM, trm_masked(b, wins, trm_iota_along(b, &type, axis)), axis);
  /* An expansion is kept as table ops only in order to be differentiated. */
  out[0] = b->expands ? best : trm_gather(b, x, at, axis);
  out[1] = trm_cast(b, at, TRM_INT64);
}

/* By doubling: no one shift keeps every prefix in range. */
static void expand_log_cum_sum_exp(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  int axis = axis_of(op, 0);
  trm_require_float(x);
  for (int64_t steps = 1; steps < x->type.dims[axis]; steps *= 2)
    x = trm_emit(b, "LogAddExp", TRM_LIST(x, shifted(b, x, axis, steps, -INFINITY)), TRM_NO_ATTRS);
  out[0] = x;
}

static int kept_axis(const trm_op *op, int axis, int operand) {
  if (operand) return TRM_SAME_FOR_ALL;
  unsigned reduced = reduced_axes(op, op->inputs.at);
  for (int i = 0; !trm_attr_int(op, "keepdims", 1) && i <= axis; i++) axis += reduced >> i & 1;
  return reduced >> axis & 1 ? TRM_MIXED : axis;
}

static const trm_row_rule rows = {kept_axis};

#define REDUCE(name, flags, expand, which, ...)                                     \
  {                                                                                 \
    name, 1, 2, "keepdims noop_with_empty_axes", TRM_OP_SYMBOLIC | (flags), expand, \
        .variant = (which), .rows = &rows, __VA_ARGS__                              \
  }
#define EXTREME(name, fn)                                                                       \
  {                                                                                             \
    name, 1, 2, "keepdims noop_with_empty_axes whole_ties", TRM_OP_UNCHECKED | TRM_OP_SYMBOLIC, \
        expand_reduce, differentiate_extreme, fn, &rows                                         \
  }
#define ARG(name, fn)                                                                  \
  {                                                                                    \
    name, 1, 1, "axis keepdims select_last_index", TRM_OP_SYMBOLIC, expand_arg_reduce, \
        .variant = (fn)                                                                \
  }

const trm_op_def trm_reduction_ops[] = {
    REDUCE("ReduceSum", 0, expand_reduce, TRM_ADD),
    REDUCE("ReduceProd", 0, expand_reduce, TRM_MUL),
    EXTREME("ReduceMax", TRM_MAXIMUM),
    EXTREME("ReduceMin", TRM_MINIMUM),
    REDUCE("ReduceMean", TRM_OP_WIDENS, expand_formula, MEAN),
    REDUCE("ReduceL1", TRM_OP_WIDENS, expand_formula, L1),
    REDUCE("ReduceSumSquare", TRM_OP_WIDENS, expand_formula, SUM_SQUARE),
    REDUCE("ReduceL2", TRM_OP_WIDENS, expand_formula, L2, .gradient = differentiate_norm),
    REDUCE("ReduceLogSum", TRM_OP_WIDENS | TRM_OP_POLE_UP_TO_ZERO, expand_formula, LOG_SUM),
    REDUCE("ReduceLogSumExp", TRM_OP_WIDENS, expand_formula, LOG_SUM_EXP),
    REDUCE("ReduceMedian", TRM_OP_UNCHECKED, expand_median, 0),
    ARG("ArgMax", TRM_MAXIMUM),
    ARG("ArgMin", TRM_MINIMUM),
    {"CumSum", 2, 2, "exclusive reverse", TRM_OP_SYMBOLIC, expand_running_total,
     .variant = TRM_ADD},
    {"CumProd", 2, 2, "exclusive reverse", TRM_OP_SYMBOLIC, expand_running_total,
     .variant = TRM_MUL},
    {"CumMax", 1, 1, "axis", TRM_OP_UNCHECKED | TRM_OP_SYMBOLIC, expand_running_extreme,
     .variant = TRM_MAXIMUM},
    {"CumMin", 1, 1, "axis", TRM_OP_UNCHECKED | TRM_OP_SYMBOLIC, expand_running_extreme,
     .variant = TRM_MINIMUM},
    {"LogCumSumExp", 1, 1, "axis", TRM_OP_WIDENS, expand_log_cum_sum_exp},
    {0},
};
