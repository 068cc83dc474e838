/* Attention with BERT's masks, with or without the projections before it, and rotary embeddings. */
#include "onnx/microsoft/words.h"

trm_tensor *trm_emit_heads(trm_node *n, trm_tensor *x, int64_t heads) {
  const trm_size *dims = x->type.dims;
  TRM_REQUIRE(x->type.rank == 3 && trm_size_fix(dims[2]) % heads == 0,
              "cannot split %s into %" PRId64 " heads", trm_show(&x->type).text, heads);
  return TRANSPOSE(RESHAPE(x, dims[0], dims[1], heads, trm_hint(dims[2]) / heads), 0, 2, 1, 3);
}

trm_tensor *trm_emit_joined_heads(trm_node *n, trm_tensor *x) {
  const trm_size *dims = x->type.dims;
  return RESHAPE(TRANSPOSE(x, 0, 2, 1, 3), dims[0], dims[2], trm_size_mul(dims[1], dims[3]));
}

/* Which keys count. A vector has the length of each sequence, and then perhaps the start of each.
 * Otherwise the mask has a number for each key, or for each query and key. */
static trm_tensor *kept_keys(trm_node *n, trm_tensor *mask, trm_size batch, trm_size keys) {
  const trm_size *dims = mask->type.dims;
  mask = trm_emit_cast(n->b, mask, TRM_INT32);
  if (mask->type.rank == 2 || mask->type.rank == 3) {
    mask = RESHAPE(mask, dims[0], 1, mask->type.rank == 3 ? dims[1] : 1, dims[mask->type.rank - 1]);
    return OP("Greater", mask, trm_number(n->b, TRM_INT32, 0));
  }
  bool has_starts = mask->type.rank == 1 && !trm_size_eq(dims[0], batch);
  if (mask->type.rank != 1 || (has_starts && !trm_size_eq(dims[0], trm_size_mul(2, batch))))
    trm_raise(TRM_UNSUPPORTED, "a mask of %s is not implemented", trm_show(&mask->type).text);
  mask = RESHAPE(mask, dims[0], 1, 1, 1);
  trm_tensor *positions = trm_emit_count(n->b, keys);
  trm_tensor *kept = OP("Less", positions, trm_emit_slice(n->b, mask, 0, 0, batch));
  return has_starts
             ? OP("And", kept,
                  OP("GreaterOrEqual", positions, trm_emit_slice(n->b, mask, 0, batch, dims[0])))
             : kept;
}

typedef struct {
  trm_tensor *query, *key, *value, *past_key, *past_value; /* In heads. */
  trm_tensor *mask, *bias;
} operands;

/* Gives the result, and then all keys and all values. */
static trm_tensors attend(trm_node *n, operands x) {
  trm_dtype dtype = x.query->type.dtype;
  TRM_REQUIRE(!x.past_key || x.past_key->type.rank == 4, "the past keys must have rank 4");
  trm_size keys = trm_size_add(x.key->type.dims[2], x.past_key ? x.past_key->type.dims[2] : 0);
  double filter = trm_take_float(n, "mask_filter_value", -10000),
         scale = trm_take_float(n, "scale", 0);
  trm_tensor *term = x.bias;
  if (x.mask)
    term = trm_emit_sum(n->b, term,
                        OP("Where", kept_keys(n, x.mask, x.query->type.dims[0], keys),
                           trm_number(n->b, dtype, 0), trm_number(n->b, dtype, filter)));
  if (term) term = trm_emit_expand(n->b, term, 1, &keys);
  bool is_causal = trm_take_int(n, "unidirectional", 0) && x.query->type.dims[2] != 1;
  const trm_attr attrs[] = {TRM_INT("is_causal", is_causal), TRM_FLOAT("scale", scale)};
  trm_tensors results = trm_emit_many(
      n->b, "Attention", TRM_LIST(x.query, x.key, x.value, term, x.past_key, x.past_value),
      (trm_attrs){attrs, 1 + (scale != 0)}, 3);
  results = trm_join(results, TRM_NO_TENSORS);
  results.at[0] = trm_emit_joined_heads(n, results.at[0]);
  return results;
}

/* `projected` has the queries, keys and values side by side, and `past` stacks keys and values. */
static void attend_to_projection(trm_node *n, trm_tensor *projected, trm_tensor *past, operands x) {
  int64_t heads = trm_take_count(n, "num_heads"), all = trm_size_fix(projected->type.dims[2]),
          start = 0;
  trm_ints widths = trm_take_ints(n, "qkv_hidden_sizes");
  trm_refuse_setting(n, "do_rotary", 0);
  trm_refuse_setting(n, "past_present_share_buffer", 0);
  trm_take_attr(n, "rotary_embedding_dim");
  TRM_REQUIRE(!widths.count || widths.count == 3,
              "attribute 'qkv_hidden_sizes' must have three values");
  trm_tensor **parts[] = {&x.query, &x.key, &x.value};
  for (int i = 0; i < TRM_COUNT(parts); i++) {
    int64_t width = widths.count ? widths.at[i] : all / 3;
    TRM_REQUIRE(width > 0 && width <= all - start && (i < 2 || width == all - start),
                "%" PRId64 " columns of weights do not make queries, keys and values", all);
    *parts[i] = trm_emit_heads(n, trm_emit_slice(n->b, projected, 2, start, start + width), heads);
    start += width;
  }
  if (past) {
    x.past_key = OP("Gather", past, trm_number(n->b, TRM_INT64, 0));
    x.past_value = OP("Gather", past, trm_number(n->b, TRM_INT64, 1));
  }
  trm_tensors results = attend(n, x);
  if (n->output_count > 1)
    results.at[1] = trm_emit_stack(n->b, TRM_LIST(results.at[1], results.at[2]));
  results.count = 2;
  trm_finish_node(n, results);
}

void trm_import_fused_attention(trm_node *n) {
  enum { INPUT, WEIGHTS, BIAS, MASK, PAST, ATTENTION_BIAS, OTHERS };
  trm_refuse_inputs(n, OTHERS, "past_sequence_length");
  trm_tensor *projected = OP("MatMul", trm_ranked_operand(n, INPUT, "input", 3, 3),
                             trm_ranked_operand(n, WEIGHTS, "weights", 2, 2));
  attend_to_projection(n, trm_emit_sum(n->b, projected, trm_optional_operand(n, BIAS)),
                       trm_optional_operand(n, PAST),
                       (operands){.mask = trm_optional_operand(n, MASK),
                                  .bias = trm_optional_operand(n, ATTENTION_BIAS)});
}

void trm_import_quantised_attention(trm_node *n) {
  enum { INPUT, WEIGHT, BIAS, INPUT_SCALE, WEIGHT_SCALE, MASK, INPUT_ZERO, WEIGHT_ZERO, PAST };
  trm_refuse_inputs(n, PAST + 1, "");
  trm_tensor *x[] = {trm_ranked_operand(n, INPUT, "input", 3, 3),
                     trm_optional_operand(n, INPUT_ZERO), trm_operand(n, INPUT_SCALE)};
  trm_tensor *w[] = {trm_ranked_operand(n, WEIGHT, "weight", 2, 2),
                     trm_optional_operand(n, WEIGHT_ZERO), trm_operand(n, WEIGHT_SCALE)};
  trm_tensor *projected = trm_emit_integer_product(n, x, w, trm_operand(n, BIAS));
  attend_to_projection(n, trm_emit_cast(n->b, projected, x[2]->type.dtype),
                       trm_optional_operand(n, PAST),
                       (operands){.mask = trm_optional_operand(n, MASK)});
}

void trm_import_multi_head_attention(trm_node *n) {
  enum { QUERY, KEY, VALUE, BIAS, MASK, ATTENTION_BIAS, PAST_KEY, PAST_VALUE, OTHERS };
  static const char *const roles[] = {"query", "key", "value"};
  trm_refuse_inputs(n, OTHERS, "past_sequence_length cache_indirection");
  trm_refuse_output(n, 3, "qk");
  if (!trm_optional_operand(n, KEY) || !trm_optional_operand(n, VALUE))
    trm_raise(TRM_UNSUPPORTED, "packed queries, keys and values are not implemented");
  int64_t heads = trm_take_count(n, "num_heads");
  trm_tensor *parts[3], *bias = trm_optional_operand(n, BIAS);
  trm_size start = 0;
  for (int i = QUERY; i <= VALUE; i++) {
    /* Keys and values that are in heads already have had their bias. */
    parts[i] = trm_ranked_operand(n, i, roles[i], 3, i == QUERY ? 3 : 4);
    if (parts[i]->type.rank == 4) continue;
    trm_size end = trm_size_add(start, parts[i]->type.dims[2]);
    if (bias) parts[i] = OP("Add", parts[i], trm_emit_slice(n->b, bias, 0, start, end));
    parts[i] = trm_emit_heads(n, parts[i], heads);
    start = end;
  }
  trm_finish_node(n, attend(n, (operands){.query = parts[QUERY],
                                          .key = parts[KEY],
                                          .value = parts[VALUE],
                                          .past_key = trm_optional_operand(n, PAST_KEY),
                                          .past_value = trm_optional_operand(n, PAST_VALUE),
                                          .mask = trm_optional_operand(n, MASK),
                                          .bias = trm_optional_operand(n, ATTENTION_BIAS)}));
}

void trm_import_rotary_embedding(trm_node *n) {
  enum { INPUT, POSITIONS, COSINES, SINES };
  trm_tensor *x = trm_ranked_operand(n, INPUT, "input", 3, 4),
             *positions = trm_ranked_operand(n, POSITIONS, "position_ids", 0, 2);
  trm_tensor *cosines = trm_ranked_operand(n, COSINES, "cos_cache", 2, 2),
             *sines = trm_operand(n, SINES);
  trm_refuse_inputs(n, SINES + 1, "");
  trm_take_attr(n, "is_packed_batching"); /* It only lets sequences be longer than the caches. */
  if (trm_take_float(n, "scale", 1) != 1)
    trm_raise(TRM_UNSUPPORTED, "attribute 'scale' is not implemented");
  trm_size length = x->type.dims[x->type.rank - 2];
  if (positions->type.rank < 2) { /* That of the first. */
    positions = OP("Add", RESHAPE(positions, 1, 1),
                   trm_emit_cast(n->b, trm_emit_count(n->b, length), positions->type.dtype));
  }
  int64_t heads = trm_take_int(n, "num_heads", 0),
          turned = trm_take_int(n, "rotary_embedding_dim", 0);
  int64_t cached = 2 * trm_size_fix(cosines->type.dims[1]);
  if (!heads && x->type.rank == 3) heads = trm_size_fix(x->type.dims[2]) / TRM_MAX(cached, 1);
  if (turned > 0 && turned < cached) {
    cosines = trm_emit_slice(n->b, cosines, 1, 0, turned / 2);
    sines = trm_emit_slice(n->b, sines, 1, 0, turned / 2);
  }
  trm_give_attr(n, (trm_attr)TRM_INT("num_heads", heads));
  trm_give_attr(n, (trm_attr)TRM_INT("rotary_embedding_dim", turned));
  n->inputs = trm_join(TRM_LIST(x, cosines, sines, positions), TRM_NO_TENSORS);
}
