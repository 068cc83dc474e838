/* Attention and rotary embeddings. What the primitive does not take is written with products. */
#include <inttypes.h>
#include <math.h>

#include "ops/neural/common.h"
#include "ops/neural/selection.h"
#include "ops/primitive/attention.h"

/* `x @ y`, where consecutive heads of `x`, on the third axis from the end, may share one of `y`. */
static trm_tensor *multiply_heads(trm_builder *b, trm_tensor *x, trm_tensor *y) {
  if (x->type.rank < 3 || y->type.rank < 3) return trm_matmul(b, x, y);
  int axis = x->type.rank - 3;
  int64_t heads = x->type.dims[axis], shared = y->type.dims[y->type.rank - 3];
  if (trm_size_eq(heads, shared)) return trm_matmul(b, x, y);
  heads = trm_size_fix(heads);
  shared = trm_size_fix(shared);
  if (heads <= shared || !shared) return trm_matmul(b, x, y);
  TRM_REQUIRE(heads % shared == 0, "%" PRId64 " query heads cannot share %" PRId64 " heads", heads,
              shared);
  trm_type shape = x->type;
  shape.dims[axis] = shared;
  shape.dims[axis + 1] = trm_size_mul(shape.dims[axis + 1], heads / shared);
  trm_tensor *product = trm_matmul(b, trm_reshape_as(b, x, &shape), y);
  shape = product->type;
  shape.dims[shape.rank - 3] = heads;
  shape.dims[shape.rank - 2] = x->type.dims[axis + 1];
  return trm_reshape_as(b, product, &shape);
}

static trm_attending attending(const trm_op *op, trm_tensor *q, trm_tensor *k, trm_tensor *v) {
  trm_require_float(q, "the query");
  double width = (double)trm_size_fix(q->type.dims[q->type.rank - 1]);
  return (trm_attending){q, k, v, .scale = trm_attr_float(op, "scale", 1 / sqrt(TRM_MAX(width, 1))),
                         .is_causal = trm_attr_int(op, "is_causal", 0)};
}

static trm_type type_of_scores(const trm_attending *a) {
  trm_type type = a->query->type;
  type.dims[3] = a->key->type.dims[2];
  return type;
}

static trm_tensor *scores_of(trm_builder *b, const trm_attending *a) {
  /* A gradient computes them again, from a copy, so that no step keeps the probabilities. */
  trm_tensor *q = b->expands ? a->query : trm_materialise(b, a->query);
  return trm_scaled(b, multiply_heads(b, q, trm_swap_axes(b, a->key, -1, -2)), a->scale);
}

/* `x` is the scores, or a bias for them, which stays as small as it can. */
static trm_tensor *mask_with(trm_builder *b, trm_tensor *x, const trm_type *scores,
                             trm_tensor *mask, double hidden) {
  if (!mask) return x;
  trm_broadcast(b, mask, scores); /* Raises if it does not fit. */
  if (mask->type.dtype == TRM_BOOL) return trm_only_where(b, mask, x, hidden);
  return trm_add(b, x, trm_cast_like(b, mask, x));
}

static trm_tensor *apply_mask(trm_builder *b, trm_tensor *x, const trm_type *scores,
                              trm_tensor *mask) {
  return mask_with(b, x, scores, mask, -INFINITY);
}

/* It adds nothing to any number, so `simplify` can drop the addition. */
static trm_tensor *no_bias(trm_builder *b) { return trm_number(b, TRM_FLOAT32, -0.0); }

/* Each key's position minus each query's, the first of which stands at `start` if that is given. */
static trm_tensor *distances(trm_builder *b, const trm_type *scores, trm_tensor *start) {
  const int64_t *dims = &scores->dims[scores->rank - 2];
  trm_tensor *queries = trm_plus(b, trm_counting_along(b, TRM_INT32, dims[0], 0, 2), start);
  return trm_sub(b, trm_iota(b, TRM_INT32, dims[1]), queries);
}

static trm_tensor *probabilities_of(trm_builder *b, trm_tensor *scores, bool may_be_empty) {
  return trm_emit(b, may_be_empty ? "SafeSoftmax" : "Softmax", TRM_LIST(scores), TRM_NO_ATTRS);
}

/* ScaledDotProductAttention(query, key, value, mask, seed). Dropout needs the seed. A `fill` other
 * than 0 takes the place of each score that a mask of bools hides. */
static void expand_dot_product_attention(trm_builder *b, const trm_op *op, trm_tensor **out) {
  enum { RANK = 4 };
  trm_tensor *x[3], *mask = trm_input(op, 3);
  int rank = 0;
  for (int i = 0; i < TRM_COUNT(x); i++) {
    trm_require_rank(x[i] = op->inputs.at[i], "each operand", 2, TRM_MAX_RANK);
    rank = TRM_MAX(rank, x[i]->type.rank);
    while (x[i]->type.rank < RANK) x[i] = trm_unsqueeze(b, x[i], 1U << 0);
  }
  if (mask) trm_require_rank(mask, "the mask", 0, rank);
  trm_attending a = attending(op, x[0], x[1], x[2]);
  a.dropout = trm_attr_float(op, "dropout", 0);
  TRM_REQUIRE(a.dropout >= 0 && a.dropout <= 1, "'dropout' must be from 0 to 1, not %g", a.dropout);
  TRM_REQUIRE(!a.dropout || trm_input(op, 4), "dropout needs a seed");
  if (a.dropout) a.seed = trm_seed(b, op);
  double fill = trm_attr_float(op, "fill", 0);
  a.bias_fills = fill != 0;
  TRM_REQUIRE(!a.bias_fills || (mask && mask->type.dtype == TRM_BOOL),
              "'fill' needs a mask of bools");
  int64_t undefined_rows = trm_attr_int(op, "undefined_rows", TRM_ZERO_IF_HIDDEN);
  TRM_REQUIRE(!a.is_causal || !(a.bias_fills || undefined_rows),
              "'is_causal' goes with neither 'fill' nor 'undefined_rows'");
  TRM_REQUIRE(undefined_rows >= 0 && undefined_rows <= TRM_ZERO_IF_NAN,
              "'undefined_rows' must be from 0 to %d", TRM_ZERO_IF_NAN);
  a.undefined_rows = (trm_undefined_rows)undefined_rows;
  if (!a.bias_fills) fill = -INFINITY;
  trm_tensor *y;
  if (trm_can_attend(&a)) {
    trm_type scores = type_of_scores(&a);
    if (mask) a.bias = mask_with(b, no_bias(b), &scores, mask, fill);
    y = trm_attend(b, &a);
  } else {
    trm_tensor *scores = scores_of(b, &a);
    const trm_type *type = &scores->type;
    scores = mask_with(b, scores, type, mask, fill);
    if (a.is_causal)
      scores = apply_mask(b, scores, type, trm_with(b, TRM_LE, distances(b, type, NULL), 0));
    trm_tensor *p = probabilities_of(b, scores, mask && a.undefined_rows != TRM_STAY_NAN);
    if (a.undefined_rows == TRM_ZERO_IF_NAN) p = trm_without_nans(b, p);
    if (a.dropout)
      p = trm_emit(
          b, "Dropout",
          TRM_LIST(p, trm_number(b, TRM_FLOAT32, a.dropout), trm_number(b, TRM_BOOL, 1), a.seed),
          TRM_NO_ATTRS);
    y = multiply_heads(b, p, a.value);
  }
  out[0] = trm_squeeze(b, y, trm_axes_from(0, y->type.rank - rank));
}

/* Queries are apart, unless there is dropout: fewer of them would get other draws. */
static int query_axis(const trm_op *op, int axis, int operand) {
  if (axis != op->outputs.at[0]->type.rank - 2 || trm_attr_float(op, "dropout", 0))
    return TRM_MIXED;
  return operand == TRM_QUERY || operand == TRM_BIAS ? trm_broadcast_axis(op, axis, operand)
                                                     : TRM_SAME_FOR_ALL;
}

/* A causal query still sees the keys up to its old position, which takes a mask. */
static trm_tensor *attend_rows(trm_builder *b, const trm_op *op, trm_tensors operands,
                               trm_rows rows) {
  if (!trm_attr_int(op, "is_causal", 0)) return trm_emit_like(b, op, operands).at[0];
  const trm_type *result = &op->outputs.at[0]->type, *key = &operands.at[TRM_KEY]->type;
  trm_type queries = {
      TRM_INT32, 2, {result->dims[result->rank - 2], result->dims[result->rank - 1]}};
  trm_tensor *last =
      trm_slice(b, trm_take_rows(b, trm_iota_along(b, &queries, 0), rows), 1, 0, 1, 1);
  trm_tensor *mask = trm_binary(b, TRM_LE, trm_iota(b, TRM_INT32, key->dims[key->rank - 2]), last);
  trm_tensor *given = operands.count > TRM_BIAS ? operands.at[TRM_BIAS] : NULL;
  if (given) mask = trm_only_where(b, mask, given, given->type.dtype == TRM_BOOL ? 0 : -INFINITY);
  const trm_attr *scale = trm_attr_find(op, "scale");
  return trm_emit(
      b, op->def->name,
      TRM_LIST(operands.at[TRM_QUERY], operands.at[TRM_KEY], operands.at[TRM_VALUE], mask),
      (trm_attrs){scale, scale != NULL});
}

static const trm_row_rule attention_rows = {query_axis, attend_rows, .multiplies_matrices = true};

/* [batch, heads, positions, width], from that or from [batch, positions, heads * width]. */
static trm_tensor *split_heads(trm_builder *b, const trm_op *op, trm_tensor *x, const char *name) {
  trm_require_rank(x, "each operand", 3, 4);
  if (x->type.rank == 4) return x;
  x = trm_fix_axes(b, x, 1U << 2);
  const int64_t *dims = x->type.dims;
  int64_t heads = trm_attr_size(op, name, 0);
  TRM_REQUIRE(dims[2] % heads == 0, "cannot split %s into %" PRId64 " heads",
              trm_show(&x->type).text, heads);
  return trm_swap_axes(b, trm_reshape(b, x, TRM_DIMS(dims[0], dims[1], heads, dims[2] / heads)), 1,
                       2);
}

static trm_tensor *join_heads(trm_builder *b, trm_tensor *x, int rank) {
  if (rank == 4) return x;
  const int64_t *dims = x->type.dims;
  return trm_reshape(b, trm_swap_axes(b, x, 1, 2),
                     TRM_DIMS(dims[0], dims[2], trm_size_mul(dims[1], dims[3])));
}

static int64_t window_size(const trm_op *op, const char *name) {
  int64_t size = trm_attr_int(op, name, -1);
  TRM_REQUIRE(size >= -1, "attribute '%s' must be -1 or more, but is %" PRId64, name, size);
  return TRM_MIN(size, INT32_MAX);
}

/* Queries see the keys up to `right` positions after their own, or all of them if that is -1. */
static trm_tensor *apply_all_masks(trm_builder *b, const trm_op *op, trm_tensor *x,
                                   const trm_type *scores, int64_t right) {
  trm_tensor *mask = trm_input(op, 3), *past = trm_input(op, 4), *lengths = trm_input(op, 6);
  int64_t keys = scores->dims[3];
  if (mask && mask->type.rank) {
    trm_size length = mask->type.dims[mask->type.rank - 1];
    trm_size missing = trm_size_eq(keys, length) ? 0 : trm_size_max(0, trm_size_sub(keys, length));
    mask = trm_pad_axis(b, mask, -1, 0, missing, trm_is_float(mask->type.dtype) ? -INFINITY : 0);
  }
  x = apply_mask(b, x, scores, mask);
  trm_tensor *start = past ? trm_size_scalar(b, TRM_INT32, past->type.dims[2]) : NULL;
  if (lengths) {
    TRM_REQUIRE(!past, "'nonpad_kv_seqlen' cannot be used together with a past");
    trm_require_integer(lengths, "'nonpad_kv_seqlen'");
    trm_check_range(b, lengths, trm_int_range(0, keys), "length", "for %s keys",
                    trm_show_size(keys));
    lengths = trm_laid_along(b, trm_cast(b, lengths, TRM_INT32), 0, 4);
    x = apply_mask(b, x, scores, trm_binary(b, TRM_LT, trm_iota(b, TRM_INT32, keys), lengths));
    start = trm_with_size(b, TRM_SUB, lengths, scores->dims[2]);
  }
  int64_t left = window_size(op, "left_window_size");
  if (right >= 0)
    x = apply_mask(b, x, scores, trm_with(b, TRM_LE, distances(b, scores, start), (double)right));
  if (left >= 0)
    x = apply_mask(b, x, scores,
                   trm_binary(b, TRM_LE, trm_number(b, TRM_INT32, (double)-left),
                              distances(b, scores, start)));
  return x;
}

static trm_tensor *attend_whole(trm_builder *b, const trm_op *op, trm_attending a, int64_t right) {
  const trm_tensor *past = trm_input(op, 4);
  a.is_causal = right == 0 && !trm_input(op, 6); /* With lengths, each sample has its own start. */
  a.start = past ? past->type.dims[2] : 0;
  trm_type scores = type_of_scores(&a);
  trm_tensor *none = no_bias(b),
             *bias = apply_all_masks(b, op, none, &scores, a.is_causal ? -1 : right);
  a.bias = bias == none ? NULL : bias;
  return trm_attend(b, &a);
}

static void expand_attention(trm_builder *b, const trm_op *op, trm_tensor **out) {
  TRM_REQUIRE(!trm_input(op, 4) == !trm_input(op, 5), "needs both past keys and past values");
  for (int i = 1; i <= 2; i++) {
    trm_tensor *past = trm_input(op, 3 + i);
    out[i] = split_heads(b, op, op->inputs.at[i], "kv_num_heads");
    if (past) out[i] = trm_concat(b, TRM_LIST(past, out[i]), 2);
  }
  int rank = op->inputs.at[0]->type.rank;
  trm_attending a =
      attending(op, split_heads(b, op, op->inputs.at[0], "q_num_heads"), out[1], out[2]);
  int64_t right = window_size(op, "right_window_size"),
          mode = trm_attr_int(op, "qk_matmul_output_mode", 0);
  TRM_REQUIRE(mode >= 0 && mode < 4, "attribute 'qk_matmul_output_mode' must be from 0 to 3");
  if (a.is_causal) right = 0;
  double cap = trm_attr_float(op, "softcap", 0);
  bool is_double = trm_attr_int(op, "softmax_precision", 0) == TRM_FLOAT64;
  if (op->outputs.count <= 3 && cap <= 0 && !is_double && trm_can_attend(&a)) {
    out[0] = join_heads(b, attend_whole(b, op, a, right), rank);
    return;
  }
  trm_tensor *stages[4];
  stages[0] = stages[1] = scores_of(b, &a);
  if (cap > 0)
    stages[1] = trm_scaled(b, trm_unary(b, TRM_TANH, trm_scaled(b, stages[0], 1 / cap)), cap);
  stages[2] = apply_all_masks(b, op, stages[1], &stages[1]->type, right);
  stages[3] = probabilities_of(b, is_double ? trm_cast(b, stages[2], TRM_FLOAT64) : stages[2],
                               stages[2] != stages[1]);
  stages[3] = trm_cast_like(b, stages[3], stages[2]);
  trm_tensor *y = multiply_heads(b, stages[3], trm_cast_like(b, out[2], stages[3]));
  out[0] = join_heads(b, y, rank);
  out[3] = stages[mode];
}

static trm_tensor *angles_of(trm_builder *b, trm_tensor *cache, trm_tensor *positions,
                             int64_t half) {
  if (positions) {
    trm_check_positions(b, positions, "position", cache, 0);
    cache = trm_take(b, cache, positions, 0);
  }
  TRM_REQUIRE(cache->type.rank == 3 && trm_size_eq(cache->type.dims[2], half),
              "the cache must give [batch,positions,%" PRId64 "], but gives %s", half,
              trm_show(&cache->type).text);
  return trm_unsqueeze(b, cache, 1U << 1);
}

static void expand_rotary_embedding(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = split_heads(b, op, op->inputs.at[0], "num_heads");
  int64_t width = trm_size_fix(x->type.dims[3]),
          turned = trm_attr_int(op, "rotary_embedding_dim", 0);
  if (!turned) turned = width;
  TRM_REQUIRE(turned > 0 && turned <= width && turned % 2 == 0,
              "cannot rotate %" PRId64 " of a head's %" PRId64 " elements in pairs", turned, width);
  bool interleaved = trm_attr_int(op, "interleaved", 0);
  int64_t half = turned / 2;
  /* With the two elements of each pair along an axis, y = x cos + reversed(x) [-sin, sin]. */
  int axis = interleaved ? 4 : 3;
  trm_tensor *cosines =
      trm_unsqueeze(b, angles_of(b, op->inputs.at[1], trm_input(op, 3), half), 1U << axis);
  trm_tensor *sines =
      trm_unsqueeze(b, angles_of(b, op->inputs.at[2], trm_input(op, 3), half), 1U << axis);
  trm_tensor *signs = trm_table_of(b, &(trm_type){x->type.dtype, 1, {2}}, (double[]){-1, 1});
  const trm_size *dims = x->type.dims;
  trm_tensor *pairs = trm_reshape(
      b, trm_slice(b, x, 3, 0, turned, 1),
      TRM_DIMS(dims[0], dims[1], dims[2], interleaved ? half : 2, interleaved ? 2 : half));
  trm_tensor *across = trm_mul(b, trm_slice(b, pairs, axis, 1, 2, -1), sines);
  trm_tensor *y =
      trm_add(b, trm_mul(b, pairs, cosines), trm_mul(b, across, trm_laid_along(b, signs, axis, 5)));
  trm_type shape = x->type;
  shape.dims[3] = turned;
  y = trm_concat(
      b, TRM_LIST(trm_reshape_as(b, y, &shape), trm_slice(b, x, 3, turned, width - turned, 1)), 3);
  out[0] = join_heads(b, y, op->inputs.at[0]->type.rank);
}

const trm_op_def trm_attention_ops[] = {
    {"Attention", 3, 7,
     "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode right_window_size "
     "scale softcap softmax_precision",
     TRM_OP_WIDENS | TRM_OP_SYMBOLIC, expand_attention},
    {"ScaledDotProductAttention", 3, 5, "dropout fill is_causal scale undefined_rows",
     TRM_OP_WIDENS | TRM_OP_SYMBOLIC, expand_dot_product_attention, .rows = &attention_rows},
    {"RotaryEmbedding", 3, 4, "interleaved num_heads rotary_embedding_dim",
     TRM_OP_WIDENS | TRM_OP_SYMBOLIC, expand_rotary_embedding},
    {0},
};
