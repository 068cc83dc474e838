/* The pieces from which a program writes its own optimizer. Each computes in float32 or wider, and
 * rounds once to the type of its first input. Factors have one element. */
#include "ops/primitive/range.h"

static trm_tensor *start(trm_builder *b, const trm_op *op) {
  return trm_widen(b, op->inputs.at[0]);
}

static trm_tensor *finish(trm_builder *b, const trm_op *op, trm_tensor *result) {
  return trm_cast(b, result, op->inputs.at[0]->type.dtype);
}

static trm_tensor *operand(trm_builder *b, const trm_op *op, int index, const trm_tensor *like) {
  trm_tensor *x = trm_input(op, index);
  TRM_REQUIRE(x, "input %d is missing", index);
  TRM_REQUIRE(trm_same_shape(&x->type, &like->type), "%s and %s must have one shape",
              trm_show(&like->type).text, trm_show(&x->type).text);
  return trm_cast(b, x, like->type.dtype);
}

static trm_tensor *factor(trm_builder *b, const trm_op *op, int index, const trm_tensor *like) {
  trm_tensor *x = trm_input(op, index);
  TRM_REQUIRE(x, "input %d is missing", index);
  TRM_REQUIRE(trm_elements(x) == 1, "input %d must have one element, but is %s", index,
              trm_show(&x->type).text);
  return trm_cast(b, trm_reshape(b, x, 0, NULL), like->type.dtype);
}

static trm_tensor *times(trm_builder *b, trm_tensor *x, const trm_op *op, int index) {
  return trm_input(op, index) ? trm_mul(b, factor(b, op, index, x), x) : x;
}

static trm_tensor *one_minus(trm_builder *b, trm_tensor *x) {
  return trm_sub(b, trm_like(b, x, 1), x);
}

/* Accumulate(total, x, factor). For a mean, the factor counts the terms so far. */
static void expand_accumulate(trm_builder *b, const trm_op *op, trm_tensor **out) {
  enum { ADD, ADD_SQUARE, MEAN, AVERAGE, AVERAGE_SQUARE, INFINITY_NORM };
  int mode = trm_attr_choice(op, "mode",
                             "add add_square mean moving_average moving_average_square infinity");
  trm_tensor *total = start(b, op), *x = operand(b, op, 1, total);
  if (mode == ADD_SQUARE || mode == AVERAGE_SQUARE) x = trm_mul(b, x, x);
  if (mode == ADD || mode == ADD_SQUARE) {
    total = trm_add(b, total, times(b, x, op, 2));
  } else if (mode == INFINITY_NORM) {
    total = trm_binary(b, TRM_MAXIMUM, times(b, total, op, 2), trm_unary(b, TRM_ABS, x));
  } else {
    trm_tensor *kept = factor(b, op, 2, total), *added = one_minus(b, kept);
    if (mode == MEAN) {
      added = trm_div(b, trm_like(b, total, 1), trm_with(b, TRM_ADD, kept, 1));
      kept = trm_mul(b, kept, added);
    }
    total = trm_add(b, trm_mul(b, kept, total), trm_mul(b, added, x));
  }
  out[0] = finish(b, op, total);
}

/* SparseAccumulate(total, x, indices, factor): adds `x` where Gather would have taken it from. */
static void expand_sparse_accumulate(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *total = start(b, op), *indices = op->inputs.at[2];
  int axis = trm_axis(trm_attr_int(op, "axis", 0), total->type.rank);
  trm_lines lines = trm_lines_along(&total->type, axis);
  trm_check_indices(b, indices, op->inputs.at[0], axis);
  int64_t count = trm_elements(indices);
  trm_tensor *x = times(b, trm_cast(b, op->inputs.at[1], total->type.dtype), op, 3);
  trm_tensor *table = trm_reshape(b, total, TRM_DIMS(lines.outer, lines.length, lines.inner));
  table = trm_scatter(b, table, trm_reshape(b, indices, TRM_DIMS(1, count, 1)),
                      trm_reshape(b, x, TRM_DIMS(lines.outer, count, lines.inner)), 1, TRM_ADD);
  out[0] = finish(b, op, trm_reshape_as(b, table, &total->type));
}

/* A factor of zero clears infinities and NaNs too. */
static void expand_scale(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *total = start(b, op), *scale = factor(b, op, 1, total);
  out[0] =
      finish(b, op, trm_select(b, trm_with(b, TRM_EQ, scale, 0), scale, trm_mul(b, scale, total)));
}

static trm_tensor *unbiased(trm_builder *b, trm_tensor *moment, trm_tensor *beta,
                            trm_tensor *step) {
  trm_tensor *weight = one_minus(b, trm_binary(b, TRM_POW, beta, step));
  return trm_mul(b, moment, trm_div(b, trm_like(b, weight, 1), weight));
}

static void expand_adam_updater(trm_builder *b, const trm_op *op, trm_tensor **out) {
  enum { SECOND = 1, EPSILON, WEIGHT, DECAY, STEP, BETA1, BETA2 };
  bool adamax = trm_attr_int(op, "adamax", 0);
  trm_tensor *m = start(b, op), *v = operand(b, op, SECOND, m);
  if (trm_input(op, STEP)) {
    trm_tensor *step = factor(b, op, STEP, m);
    m = unbiased(b, m, factor(b, op, BETA1, m), step);
    if (!adamax) v = unbiased(b, v, factor(b, op, BETA2, m), step);
  }
  if (!adamax) v = trm_unary(b, TRM_SQRT, v);
  trm_tensor *x = trm_div(b, m, trm_add(b, v, factor(b, op, EPSILON, m)));
  if (trm_input(op, DECAY)) x = trm_add(b, x, times(b, operand(b, op, WEIGHT, m), op, DECAY));
  out[0] = finish(b, op, x);
}

/* With the two squared norms, the step is scaled by LAMB's trust ratio. */
static void expand_adam_var_update(trm_builder *b, const trm_op *op, trm_tensor **out) {
  enum { UPDATE = 1, RATE, WEIGHT_NORM, UPDATE_NORM, MAX_NORM };
  trm_tensor *w = start(b, op), *rate = times(b, trm_like(b, w, 1), op, RATE);
  if (trm_input(op, WEIGHT_NORM)) {
    trm_tensor *r1 = trm_unary(b, TRM_SQRT, factor(b, op, WEIGHT_NORM, w));
    trm_tensor *r2 = trm_unary(b, TRM_SQRT, factor(b, op, UPDATE_NORM, w));
    if (trm_input(op, MAX_NORM)) r1 = trm_binary(b, TRM_MINIMUM, r1, factor(b, op, MAX_NORM, w));
    trm_tensor *is_idle =
        trm_binary(b, TRM_OR, trm_with(b, TRM_EQ, r1, 0), trm_with(b, TRM_EQ, r2, 0));
    rate = trm_select(b, is_idle, rate, trm_mul(b, rate, trm_div(b, r1, r2)));
  }
  out[0] = finish(b, op, trm_sub(b, w, trm_mul(b, rate, operand(b, op, UPDATE, w))));
}

const trm_op_def trm_update_ops[] = {
    {"Accumulate", 2, 3, "mode", 0, expand_accumulate},
    {"SparseAccumulate", 3, 4, "axis", 0, expand_sparse_accumulate},
    {"AccumulatorScale", 2, 2, NULL, 0, expand_scale},
    {"AdamUpdater", 3, 8, "adamax", TRM_OP_POLE_AT_ZERO, expand_adam_updater},
    {"AdamVarUpdate", 2, 6, NULL, 0, expand_adam_var_update},
    {0},
};
