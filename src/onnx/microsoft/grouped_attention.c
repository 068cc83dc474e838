/* GroupQueryAttention: one step of a decoder, with its cache of keys and values.
 *
 * Each sequence of the batch has its own length so far, and its new keys go after that. The cache
 * is either as long as the longest sequence, and grows, or has room to spare. */
#include "ir/sizes.h"
#include "onnx/microsoft/words.h"

enum {
  QUERY,
  KEY,
  VALUE,
  PAST_KEY,
  PAST_VALUE,
  LAST_POSITIONS, /* `seqlens_k`: each sequence's length with the new tokens, less one. */
  TOTAL_LENGTH,
  COSINES,
  SINES,
  POSITIONS,
  ATTENTION_BIAS,
  HEAD_SINK,
  KEY_SCALE,
  VALUE_SCALE,
  QUERY_NORM,
  KEY_NORM,
  OTHERS,
};

typedef struct {
  trm_tensor *query, *key, *value; /* In heads. */
  trm_size batch, tokens, capacity;
  trm_tensor *starts, *ends; /* [batch, 1]: of the new tokens. */
  trm_tensor *positions;     /* [batch, tokens] */
} step;

static void take_heads(trm_node *n, step *s) {
  int64_t heads = trm_take_count(n, "num_heads"), shared = trm_take_count(n, "kv_num_heads");
  trm_tensor *query = trm_ranked_operand(n, QUERY, "query", 3, 3);
  s->batch = query->type.dims[0];
  s->tokens = query->type.dims[1];
  if (trm_optional_operand(n, KEY)) {
    s->query = trm_emit_heads(n, query, heads);
    s->key = trm_emit_heads(n, trm_operand(n, KEY), shared);
    s->value = trm_emit_heads(n, trm_operand(n, VALUE), shared);
    return;
  }
  trm_tensor *all = trm_emit_heads(n, query, heads + 2 * shared);
  s->query = trm_emit_slice(n->b, all, 1, 0, heads);
  s->key = trm_emit_slice(n->b, all, 1, heads, heads + shared);
  s->value = trm_emit_slice(n->b, all, 1, heads + shared, heads + 2 * shared);
}

/* Prompts all start at zero, and a short one has padding after it. */
static void find_positions(trm_node *n, step *s) {
  trm_ints total = trm_known_sizes(trm_operand(n, TOTAL_LENGTH), "total_sequence_length");
  TRM_REQUIRE(total.count == 1 && trm_size_le(s->tokens, total.at[0]),
              "'total_sequence_length' must be one number, and at least the number of queries");
  trm_tensor *past =
      trm_optional_operand(n, PAST_KEY) ? trm_ranked_operand(n, PAST_KEY, "past_key", 4, 4) : NULL;
  s->capacity = past ? trm_size_max(past->type.dims[2], total.at[0]) : total.at[0];
  trm_tensor *last =
      RESHAPE(trm_emit_cast(n->b, trm_operand(n, LAST_POSITIONS), TRM_INT32), s->batch, 1);
  s->ends = OP("Add", last, trm_number(n->b, TRM_INT32, 1));
  s->starts = trm_size_eq(s->tokens, total.at[0])
                  ? trm_emit_zeros(n->b, &s->ends->type)
                  : OP("Sub", s->ends, trm_size_scalar(n->b, TRM_INT32, s->tokens));
  s->positions = OP("Add", s->starts, trm_emit_count(n->b, s->tokens));
}

static void normalise_heads(trm_node *n, step *s) {
  double epsilon = trm_take_float(n, "qk_norm_epsilon", 1e-6F);
  trm_tensor **heads[] = {&s->query, &s->key};
  for (int i = 0; i < TRM_COUNT(heads); i++) {
    trm_tensor *weight = trm_optional_operand(n, QUERY_NORM + i);
    double own = trm_take_float(n, i ? "k_norm_epsilon" : "q_norm_epsilon", epsilon);
    if (weight)
      *heads[i] =
          OP_WITH(TRM_ATTRS(TRM_FLOAT("epsilon", own)), "RMSNormalization", *heads[i], weight);
  }
}

static void rotate(trm_node *n, step *s) {
  bool is_interleaved = trm_take_int(n, "rotary_interleaved", 0);
  if (!trm_take_int(n, "do_rotary", 0)) return;
  trm_tensor *cosines = trm_ranked_operand(n, COSINES, "cos_cache", 2, 2),
             *sines = trm_operand(n, SINES);
  trm_tensor *positions = trm_optional_operand(n, POSITIONS);
  if (!positions)
    positions = OP("Where", OP("Less", s->positions, s->ends), s->positions,
                   trm_number(n->b, TRM_INT32, 1));
  trm_attrs attrs =
      TRM_ATTRS(TRM_INT("interleaved", is_interleaved),
                TRM_INT("rotary_embedding_dim", 2 * trm_size_fix(cosines->type.dims[1])));
  s->query = OP_WITH(attrs, "RotaryEmbedding", s->query, cosines, sines, positions);
  s->key = OP_WITH(attrs, "RotaryEmbedding", s->key, cosines, sines, positions);
}

/* What lies in the past beyond a sequence's length may be anything, even NaN, so it becomes zero.
 */
static trm_tensor *cached(trm_node *n, const step *s, trm_tensor *past, trm_tensor *x) {
  trm_type type = x->type;
  type.dims[2] = s->capacity;
  trm_tensor *cache = trm_emit_zeros(n->b, &type);
  if (past) {
    TRM_REQUIRE(past->type.rank == 4, "the past must have rank 4, but is %s",
                trm_show(&past->type).text);
    trm_size length = past->type.dims[2];
    trm_tensor *is_used = OP("Less", RESHAPE(trm_emit_count(n->b, length), length, 1),
                             RESHAPE(s->starts, s->batch, 1, 1, 1));
    cache = trm_emit_pad(n->b, OP("Where", is_used, past, trm_number(n->b, type.dtype, 0)), 2,
                         s->capacity);
  }
  return OP("TensorScatter", cache, x, RESHAPE(s->starts, s->batch));
}

/* [batch, 1, tokens or 1, capacity] */
static trm_tensor *visible_keys(trm_node *n, const step *s) {
  int64_t window = trm_take_int(n, "local_window_size", -1);
  trm_tensor *keys = trm_emit_count(n->b, s->capacity);
  trm_tensor *queries = RESHAPE(s->positions, s->batch, 1, s->tokens, 1);
  trm_tensor *visible = trm_take_int(n, "causal", 1)
                            ? OP("LessOrEqual", keys, queries)
                            : OP("Less", keys, RESHAPE(s->ends, s->batch, 1, 1, 1));
  if (window < 0) return visible;
  return OP("And", visible,
            OP("Less", OP("Sub", queries, keys),
               trm_number(n->b, TRM_INT32, (double)TRM_MIN(window, INT32_MAX))));
}

void trm_import_group_query_attention(trm_node *n) {
  trm_refuse_inputs(n, OTHERS, "query_seqlens");
  if (trm_optional_operand(n, KEY_SCALE) || trm_optional_operand(n, VALUE_SCALE))
    trm_raise(TRM_UNSUPPORTED, "a quantised cache ('k_scale', 'v_scale') is not implemented");
  trm_refuse_output(n, 3, "output_qk");
  trm_refuse_setting(n, "qk_output", 0);
  trm_refuse_setting(n, "sliding_window_cache", 0);
  step s;
  take_heads(n, &s);
  find_positions(n, &s);
  normalise_heads(n, &s);
  rotate(n, &s);
  trm_tensor *present[] = {cached(n, &s, trm_optional_operand(n, PAST_KEY), s.key),
                           cached(n, &s, trm_optional_operand(n, PAST_VALUE), s.value)};

  trm_dtype dtype = s.query->type.dtype;
  trm_tensor *keys = present[0], *values = present[1], *mask = visible_keys(n, &s);
  trm_tensor *bias = trm_optional_operand(n, ATTENTION_BIAS),
             *sink = trm_optional_operand(n, HEAD_SINK);
  trm_tensor *zero = trm_number(n->b, dtype, 0);
  bool has_sink = trm_take_int(n, "smooth_softmax", 0) == 1 || sink;
  if (bias)
    bias = trm_emit_pad(n->b, trm_ranked_operand(n, ATTENTION_BIAS, "attention_bias", 4, 4), 3,
                        s.capacity);
  if (bias || has_sink)
    mask = OP("Where", mask, bias ? bias : zero, trm_number(n->b, dtype, -__builtin_inf()));
  if (has_sink) { /* One more key, whose score is the sink and whose value is zero. */
    trm_size heads = s.query->type.dims[1];
    sink = trm_emit_expand(n->b, sink ? RESHAPE(sink, heads, 1, 1) : zero,
                           TRM_DIMS(s.batch, heads, s.tokens, 1));
    mask = OP_WITH(TRM_ATTRS(TRM_INT("axis", 3)), "Concat",
                   trm_emit_expand(n->b, mask, 4, sink->type.dims), sink);
    keys = trm_emit_pad(n->b, keys, 2, mask->type.dims[3]);
    values = trm_emit_pad(n->b, values, 2, mask->type.dims[3]);
  }
  double scale = trm_take_float(n, "scale", 0), cap = trm_take_float(n, "softcap", 0);
  const trm_attr attrs[] = {TRM_FLOAT("softcap", cap), TRM_FLOAT("scale", scale)};
  trm_tensor *y =
      OP_WITH(((trm_attrs){attrs, 1 + (scale != 0)}), "Attention", s.query, keys, values, mask);
  /* These describe a quantised cache. */
  trm_take_attr(n, "k_quant_type");
  trm_take_attr(n, "v_quant_type");
  trm_take_attr(n, "kv_cache_bit_width");
  trm_finish_node(n, TRM_LIST(trm_emit_joined_heads(n, y), present[0], present[1]));
}
