/* Matrix products and determinants. */
#include "ops/neural/common.h"
#include "ops/neural/selection.h"

static void expand_matmul(trm_builder *b, const trm_op *op, trm_tensor **out) {
  out[0] = trm_matmul(b, op->inputs.at[0], op->inputs.at[1]);
}

static void expand_gemm(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0], *w = op->inputs.at[1], *c = trm_input(op, 2);
  trm_require_rank(w, "the second operand", 2, 2);
  if (trm_attr_int(op, "transA", 0) && x->type.rank > 1) x = trm_swap_axes(b, x, -1, -2);
  if (trm_attr_int(op, "transB", 0)) w = trm_swap_axes(b, w, 0, 1);
  double alpha = trm_attr_float(op, "alpha", 1), beta = trm_attr_float(op, "beta", 1);
  trm_tensor *y = trm_matmul(b, x, w);
  if (!trm_is_float(x->type.dtype) && (alpha != 1 || beta != 1)) {
    y = trm_cast(b, y, TRM_FLOAT64);
    c = trm_cast_like(b, c, y);
  }
  y = trm_scaled(b, y, alpha);
  if (c && beta != 0) y = trm_add(b, y, trm_broadcast(b, trm_scaled(b, c, beta), &y->type));
  out[0] = trm_cast_like(b, y, x);
}

/* The rows of the first operand are apart, as are the matrices of a stack. */
static int product_axis(const trm_op *op, int axis, int operand) {
  int rank = op->outputs.at[0]->type.rank;
  if (axis == rank - 1 || op->inputs.at[0]->type.rank < 2 || op->inputs.at[1]->type.rank < 2 ||
      trm_attr_int(op, "transA", 0))
    return TRM_MIXED;
  return operand == 1 && axis == rank - 2 ? TRM_SAME_FOR_ALL
                                          : trm_broadcast_axis(op, axis, operand);
}

static const trm_row_rule product_rows = {product_axis, .multiplies_matrices = true};

/* With few rows, each fetches its matrices; with many, all meet every matrix and results are
 * picked. */
static void expand_grouped_matmul(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0], *w = op->inputs.at[1], *groups = op->inputs.at[2],
             *bias = trm_input(op, 3);
  trm_require_rank(x, "the input", 2, 2);
  trm_require_rank(w, "the weight tensor", 3, 3);
  trm_require_shape(groups, "the index tensor", TRM_DIMS(x->type.dims[0], groups->type.dims[1]));
  trm_check_positions(b, groups, "group", w, 0);
  if (trm_attr_int(op, "transB", 0)) w = trm_swap_axes(b, w, 1, 2);
  if (trm_elements(groups) < w->type.dims[0]) {
    out[0] = trm_squeeze(b, trm_matmul(b, trm_unsqueeze(b, x, 3U << 1), trm_take(b, w, groups, 0)),
                         1U << 2);
  } else {
    trm_tensor *all = trm_swap_axes(b, trm_matmul(b, x, w), 0, 1);
    out[0] = trm_gather(b, all, trm_unsqueeze(b, groups, 1U << 2), 1);
  }
  if (!bias) return;
  trm_require_shape(bias, "the bias", TRM_DIMS(w->type.dims[0], w->type.dims[2]));
  out[0] = trm_add(b, out[0], trm_take(b, bias, groups, 0));
}

/* Gaussian elimination with partial pivoting; each step leaves a matrix one smaller. */
static void expand_det(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  trm_require_float(x, "the input");
  trm_require_rank(x, "the input", 2, TRM_MAX_RANK);
  int rank = x->type.rank, rows = rank - 2, columns = rank - 1;
  TRM_REQUIRE(x->type.dims[rows] == x->type.dims[columns], "%s does not hold square matrices",
              trm_show(&x->type).text);
  trm_type shape = x->type;
  shape.dims[rows] = shape.dims[columns] = 1;
  trm_tensor *det = trm_full(b, &shape, 1);
  for (int64_t rest = x->type.dims[rows] - 1; rest >= 0; rest--) {
    trm_tensor *sizes = trm_unary(b, TRM_ABS, trm_slice(b, x, columns, 0, 1, 1));
    trm_tensor *best = trm_arg_reduce(b, TRM_MAXIMUM, sizes, rows, false);
    trm_tensor *lead = trm_gather(b, x, best, rows), *pivot = trm_slice(b, lead, columns, 0, 1, 1);
    trm_tensor *stays = trm_with(b, TRM_EQ, best, 0);
    det = trm_mul(b, det, trm_select(b, stays, pivot, trm_unary(b, TRM_NEG, pivot)));
    trm_tensor *is_lead =
        trm_binary(b, TRM_EQ, trm_counting_along(b, TRM_INT64, rest + 1, rows, rank), best);
    x = trm_slice(b, trm_select(b, is_lead, trm_slice(b, x, rows, 0, 1, 1), x), rows, 1, rest, 1);
    trm_tensor *ratios = trm_div(b, trm_slice(b, x, columns, 0, 1, 1),
                                 trm_only_where(b, trm_with(b, TRM_NE, pivot, 0), pivot, 1));
    x = trm_sub(b, trm_slice(b, x, columns, 1, rest, 1),
                trm_mul(b, ratios, trm_slice(b, lead, columns, 1, rest, 1)));
  }
  out[0] = trm_squeeze(b, det, trm_axes_from(rows, rank));
}

const trm_op_def trm_algebra_ops[] = {
    {"MatMul", 2, 2, NULL, TRM_OP_SYMBOLIC, expand_matmul, .rows = &product_rows},
    {"Gemm", 2, 3, "alpha beta transA transB", TRM_OP_WIDENS | TRM_OP_SYMBOLIC, expand_gemm,
     .rows = &product_rows},
    {"GroupedMatMul", 3, 4, "transB", TRM_OP_WIDENS, expand_grouped_matmul},
    {"Det", 1, 1, NULL, TRM_OP_WIDENS, expand_det},
    {0},
};
