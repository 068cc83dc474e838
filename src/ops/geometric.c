/* Graphcore's ops for graph networks: B-spline kernels, and nearest points. */
#include <inttypes.h>
#include <math.h>

#include "ops/neural/common.h"

/* By degree and then by power, from the highest: the coefficient of each basis function. */
static const double splines[3][16] = {
    {-1, 1, 1, 0},
    {0.5, -1, 0.5, -1, 1, 0, 0.5, 0.5, 0},
    {-1. / 6, 0.5, -0.5, 1. / 6, 0.5, -1, 0.5, 0, -0.5, 0, 0.5, 0, 1. / 6, 4. / 6, 1. / 6, 0},
};

/* Every pair from [edges,j] and [edges,k], as [edges,j*k]. */
static trm_tensor *pairs(trm_builder *b, trm_fn fn, trm_tensor *slow, trm_tensor *fast) {
  trm_tensor *all =
      trm_binary(b, fn, trm_unsqueeze(b, slow, 1U << 2), trm_unsqueeze(b, fast, 1U << 1));
  return trm_reshape(b, all, TRM_DIMS(all->type.dims[0], all->type.dims[1] * all->type.dims[2]));
}

static void expand_spline_basis(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *pseudo = op->inputs.at[0];
  trm_require_float(pseudo, "'pseudo'");
  trm_require_rank(pseudo, "'pseudo'", 2, 2);
  int64_t axes = pseudo->type.dims[1], degree = trm_attr_size(op, "degree", 1), taps = degree + 1;
  TRM_REQUIRE(degree <= 3, "attribute 'degree' must be 1, 2 or 3, but is %" PRId64, degree);
  trm_require_shape(op->inputs.at[1], "'kernel_size'", TRM_DIMS(axes));
  trm_require_shape(op->inputs.at[2], "'is_open_spline'", TRM_DIMS(axes));
  trm_tensor *sizes = trm_cast(b, op->inputs.at[1], TRM_INT32), *unit = trm_like(b, sizes, 1);
  trm_check_range(b, sizes, trm_int_range(1, INT64_MAX), "kernel size", "for a spline");
  trm_tensor *spans =
      trm_sub(b, sizes, trm_scaled(b, trm_cast(b, op->inputs.at[2], TRM_INT32), (double)degree));
  trm_tensor *positions = trm_mul(b, pseudo, trm_cast_like(b, spans, pseudo));
  out[0] = trm_full(b, &(trm_type){pseudo->type.dtype, 2, {pseudo->type.dims[0], 1}}, 1);
  out[1] = trm_full(b, &(trm_type){TRM_INT32, 2, {pseudo->type.dims[0], 1}}, 0);
  for (int64_t i = 0; i < axes; i++) {
    trm_tensor *at = trm_slice(b, positions, 1, i, 1, 1), *size = trm_pick(b, sizes, 0, i);
    trm_tensor *knot = trm_unary(b, TRM_FLOOR, at), *past = trm_sub(b, at, knot), *basis = NULL;
    for (int64_t k = 0; k < taps; k++)
      basis = trm_plus(
          b, basis ? trm_mul(b, basis, past) : NULL,
          trm_table_of(b, &(trm_type){at->type.dtype, 1, {taps}}, splines[degree - 1] + k * taps));
    knot = trm_add(b, trm_cast(b, knot, TRM_INT32), trm_iota(b, TRM_INT32, taps));
    out[0] = pairs(b, TRM_MUL, basis, out[0]);
    out[1] = pairs(b, TRM_ADD, trm_mul(b, trm_binary(b, TRM_REM, knot, size), unit), out[1]);
    unit = trm_mul(b, unit, size);
  }
}

static void expand_spline_weighting(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor **in = op->inputs.at;
  trm_tensor *each = trm_emit(b, "GroupedMatMul", TRM_LIST(in[0], in[1], in[3]), TRM_NO_ATTRS);
  trm_require_shape(in[2], "'basis'", 2, in[3]->type.dims);
  each = trm_mul(b, each, trm_unsqueeze(b, in[2], 1U << 2));
  out[0] = trm_squeeze(b, trm_reduce(b, TRM_ADD, each, 1U << 1), 1U << 1);
}

static trm_tensor *points_of(trm_builder *b, trm_tensor *x) {
  trm_require_float(x, "each set of points");
  trm_require_rank(x, "each set of points", 1, 2);
  return x->type.rank == 1 ? trm_unsqueeze(b, x, 1U << 1) : x;
}

static trm_tensor *batches_of(trm_builder *b, trm_tensor *batch, const trm_tensor *points,
                              int axis) {
  if (!batch) return trm_number(b, TRM_INT32, 0);
  trm_require_shape(batch, "a batch vector", 1, points->type.dims);
  return trm_laid_along(b, trm_cast(b, batch, TRM_INT32), axis, 3);
}

static void expand_nearest(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = points_of(b, op->inputs.at[0]), *y = points_of(b, op->inputs.at[1]);
  trm_require_shape(y, "the second set of points", TRM_DIMS(y->type.dims[0], x->type.dims[1]));
  trm_tensor *gaps = trm_sub(b, trm_unsqueeze(b, x, 1U << 1), y);
  trm_tensor *is_peer = trm_binary(b, TRM_EQ, batches_of(b, trm_input(op, 2), x, 0),
                                   batches_of(b, trm_input(op, 3), y, 1));
  trm_tensor *distances =
      trm_only_where(b, is_peer, trm_reduce(b, TRM_ADD, trm_mul(b, gaps, gaps), 1U << 2), INFINITY);
  out[0] = trm_cast(b, trm_squeeze(b, trm_arg_reduce(b, TRM_MINIMUM, distances, 1, false), 3U << 1),
                    TRM_INT32);
}

const trm_op_def trm_geometric_ops[] = {
    {"SplineBasis", 3, 3, "degree", TRM_OP_WIDENS, expand_spline_basis},
    {"SplineWeighting", 4, 4, NULL, TRM_OP_WIDENS, expand_spline_weighting},
    {"Nearest", 2, 4, NULL, TRM_OP_WIDENS | TRM_OP_STOPS_GRADIENT, expand_nearest},
    {0},
};
