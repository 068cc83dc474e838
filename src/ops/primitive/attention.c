#include "ops/primitive/attention.h"

#include <math.h>

#include "base/bits.h"

enum { LEAST_QUERIES = 8, MOST_WIDTH = 512 };

static void print(trm_text *text, const trm_op *op) {
  const trm_attention *a = op->params;
  trm_append(text, " %s by %s%s%s%s", trm_show_size(a->queries), trm_show_size(a->keys),
             a->is_causal ? ", causal" : "", a->has_bias ? ", biased" : "",
             a->least_draw ? ", dropout" : "");
}

const trm_op_def trm_attention_def = {"Attention", .print = print};
const trm_op_def trm_attention_gradient_def = {"AttentionGradient", .print = print};

bool trm_has_attention(const trm_module *module) {
  for (int i = 0; i < module->ops.count; i++)
    if (trm_is_attention(module->ops.at[i])) return true;
  return false;
}

/* Taking the primitives' vectors apart. */

static trm_tensor *part(trm_builder *b, trm_tensor *vector, trm_size *offset, int rank,
                        const trm_size *dims) {
  trm_size count = trm_size_product(dims, rank), first = *offset;
  *offset = trm_size_add(first, count);
  return trm_reshape(b, trm_slice(b, vector, 0, first, count, 1), rank, dims);
}

static trm_tensor *heads_part(trm_builder *b, trm_tensor *vector, trm_size *offset,
                              const trm_size *dims) {
  return trm_swap_axes(b, part(b, vector, offset, TRM_DIMS(dims[0], dims[2], dims[1], dims[3])), 1,
                       2);
}

static trm_tensor *flat(trm_builder *b, trm_tensor *x) {
  return trm_reshape(b, x, TRM_DIMS(trm_elements(x)));
}

static trm_tensor *result_in(trm_builder *b, const trm_attention *a, trm_tensor *vector,
                             trm_size *offset) {
  return heads_part(b, vector, offset,
                    (trm_size[]){a->batch, a->heads, a->queries, a->value_width});
}

/* With products. */

/* Some of the queries, and the keys that they can see. */
typedef struct {
  trm_builder *b;
  trm_attention a;
  trm_size first, all_keys;
  trm_tensor *x[TRM_RESULT];
} block;

/* Along the scores' axis of queries, -2, or of keys, -1. */
static trm_tensor *slice_bias(trm_builder *b, trm_tensor *bias, int axis, trm_size first,
                              trm_size count) {
  axis += bias->type.rank;
  return axis < 0 || bias->type.dims[axis] == 1 ? bias : trm_slice(b, bias, axis, first, count, 1);
}

static trm_tensor *own_rows(const block *s, trm_tensor *x) {
  return trm_slice(s->b, x, 2, s->first, s->a.queries, 1);
}

static block block_of(trm_builder *b, const trm_attention *a, trm_tensor *const *x, int64_t first,
                      int64_t most) {
  block s = {b,
             *a,
             first,
             a->keys,
             {x[TRM_QUERY], x[TRM_KEY], x[TRM_VALUE], x[TRM_BIAS], x[TRM_DROPOUT_SEED]}};
  if (!most) return s;
  s.a.queries = TRM_MIN(most, a->queries - first);
  s.a.start += first;
  if (a->is_causal) s.a.keys = TRM_MAX(TRM_MIN(a->keys, s.a.start + s.a.queries), 1);
  s.x[TRM_QUERY] = own_rows(&s, x[TRM_QUERY]);
  for (int i = TRM_KEY; i <= TRM_VALUE; i++) s.x[i] = trm_slice(b, x[i], 2, 0, s.a.keys, 1);
  s.x[TRM_BIAS] =
      slice_bias(b, slice_bias(b, x[TRM_BIAS], -2, first, s.a.queries), -1, 0, s.a.keys);
  return s;
}

static trm_tensor *times(const block *s, trm_tensor *x, trm_tensor *y) {
  trm_dtype dtype = s->x[TRM_QUERY]->type.dtype;
  return trm_matmul(s->b, trm_widen(s->b, trm_cast(s->b, x, dtype)),
                    trm_widen(s->b, trm_cast(s->b, y, dtype)));
}

/* The heads that share a key head, as rows of one matrix. */
static trm_tensor *grouped(const block *s, trm_tensor *x) {
  trm_size rows = trm_size_mul(s->a.queries, s->a.heads / s->a.key_heads);
  return trm_reshape(s->b, x, TRM_DIMS(s->a.batch, s->a.key_heads, rows, x->type.dims[3]));
}

static trm_tensor *by_keys(const block *s, trm_tensor *x, trm_tensor *y) {
  return trm_reshape(s->b, times(s, grouped(s, x), y),
                     TRM_DIMS(s->a.batch, s->a.heads, s->a.queries, y->type.dims[3]));
}

static trm_tensor *transposed(trm_builder *b, trm_tensor *x) { return trm_swap_axes(b, x, 2, 3); }

/* Sums over the queries. */
static trm_tensor *for_keys(const block *s, trm_tensor *x, trm_tensor *y) {
  return times(s, transposed(s->b, grouped(s, x)), grouped(s, y));
}

static trm_tensor *scaled(const block *s, trm_tensor *x) {
  return trm_with(s->b, TRM_MUL, x, trm_bits_float((unsigned)s->a.scale_bits));
}

static trm_tensor *places(const block *s, trm_dtype dtype, int axis) {
  return trm_iota_along(s->b, &(trm_type){dtype, 2, {s->a.queries, s->a.keys}}, axis);
}

/* `x` where the bias leaves a score in its place. */
static trm_tensor *unless_filled(const block *s, trm_tensor *x, trm_tensor *otherwise) {
  return trm_select(s->b, trm_with(s->b, TRM_EQ, s->x[TRM_BIAS], 0), x, otherwise);
}

static trm_tensor *scores_of(const block *s, trm_tensor *query) {
  trm_builder *b = s->b;
  trm_tensor *scores = scaled(s, by_keys(s, query, transposed(b, s->x[TRM_KEY])));
  if (s->a.bias_fills)
    scores = unless_filled(s, scores, s->x[TRM_BIAS]);
  else if (s->a.has_bias)
    scores = trm_add(b, scores, s->x[TRM_BIAS]);
  if (!s->a.is_causal) return scores;
  trm_tensor *last = trm_with_size(b, TRM_ADD, places(s, TRM_INT32, 0), s->a.start);
  return trm_select(b, trm_binary(b, TRM_LE, places(s, TRM_INT32, 1), last), scores,
                    trm_like(b, scores, -INFINITY));
}

static trm_tensor *dropped(const block *s, trm_tensor *x) {
  trm_builder *b = s->b;
  const trm_attention *a = &s->a;
  if (!a->least_draw) return x;
  trm_tensor *seed = s->x[TRM_DROPOUT_SEED];
  trm_tensor *heads = trm_reshape(b, trm_iota(b, TRM_UINT32, trm_size_mul(a->batch, a->heads)),
                                  TRM_DIMS(a->batch, a->heads, 1, 1));
  trm_tensor *high =
      trm_add(b, trm_slice(b, seed, 0, 1, 1, 1), trm_with(b, TRM_MUL, heads, TRM_HEAD_MIXER));
  trm_tensor *queries = trm_with_size(b, TRM_ADD, places(s, TRM_UINT32, 0), s->first);
  trm_tensor *counters =
      trm_add(b, trm_with_size(b, TRM_MUL, queries, s->all_keys), places(s, TRM_UINT32, 1));
  trm_tensor *draws =
      trm_map(b, TRM_HASH, TRM_LIST(trm_slice(b, seed, 0, 0, 1, 1), high, counters));
  return trm_select(b, trm_with(b, TRM_LT, draws, (double)a->least_draw), trm_like(b, x, 0),
                    trm_with(b, TRM_MUL, x, trm_dropout_factor(a)));
}

trm_tensor *trm_without_nans(trm_builder *b, trm_tensor *p) {
  return trm_select(b, trm_binary(b, TRM_EQ, p, p), p, trm_like(b, p, 0));
}

static trm_tensor *probabilities(const block *s, trm_tensor *powers, trm_tensor *inverse_sums) {
  trm_tensor *p = trm_mul(s->b, powers, inverse_sums);
  return s->a.undefined_rows == TRM_ZERO_IF_NAN ? trm_without_nans(s->b, p) : p;
}

/* Sets the three parts of the forward vector. */
static void open_forward(const block *s, trm_tensor **out) {
  trm_builder *b = s->b;
  trm_tensor *scores = scores_of(s, s->x[TRM_QUERY]),
             *top = trm_reduce(b, TRM_MAXIMUM, scores, 1U << 3);
  top = trm_select(b, trm_with(b, TRM_EQ, top, -INFINITY), trm_like(b, top, 0), top);
  trm_tensor *powers = trm_unary(b, TRM_EXP, trm_sub(b, scores, top));
  trm_tensor *sum = trm_reduce(b, TRM_ADD, powers, 1U << 3);
  if (s->a.undefined_rows != TRM_STAY_NAN) sum = trm_with(b, TRM_MAXIMUM, sum, 1);
  out[1] = top;
  out[2] = trm_div(b, trm_like(b, sum, 1), sum);
  out[0] = by_keys(s, dropped(s, probabilities(s, powers, out[2])), s->x[TRM_VALUE]);
}

/* Sets the gradients of q, k, v and the scores. `a` and `x` are those of all the queries. */
static void open_backward(const block *s, const trm_attention *a, trm_tensor *const *x,
                          trm_tensor **out) {
  trm_builder *b = s->b;
  trm_size offset = 0, row[] = {a->batch, a->heads, a->queries, 1};
  trm_tensor *y = own_rows(s, result_in(b, a, x[TRM_RESULT], &offset)),
             *dy = own_rows(s, x[TRM_RESULT_GRADIENT]);
  trm_tensor *top = own_rows(s, part(b, x[TRM_RESULT], &offset, TRM_COUNT(row), row));
  trm_tensor *inverse = own_rows(s, part(b, x[TRM_RESULT], &offset, TRM_COUNT(row), row));
  /* The copy keeps these scores apart from the forward pass's, which would have to be kept. */
  trm_tensor *scores = scores_of(s, trm_materialise(b, s->x[TRM_QUERY]));
  trm_tensor *p = probabilities(s, trm_unary(b, TRM_EXP, trm_sub(b, scores, top)), inverse);
  trm_tensor *dp = dropped(s, by_keys(s, dy, transposed(b, s->x[TRM_VALUE])));
  out[TRM_BIAS] = trm_mul(b, p, trm_sub(b, dp, trm_reduce(b, TRM_ADD, trm_mul(b, y, dy), 1U << 3)));
  trm_tensor *ds = scaled(s, out[TRM_BIAS]);
  if (s->a.bias_fills) ds = unless_filled(s, ds, trm_like(b, ds, 0));
  p = dropped(s, p);
  out[TRM_QUERY] = by_keys(s, ds, s->x[TRM_KEY]);
  out[TRM_KEY] = for_keys(s, ds, s->x[TRM_QUERY]);
  out[TRM_VALUE] = for_keys(s, p, dy);
}

/* Later blocks see at least the keys of earlier ones. */
static trm_tensor *add_for_keys(trm_builder *b, trm_tensor *earlier, trm_tensor *x) {
  trm_size before[4] = {0}, after[4] = {[2] = x->type.dims[2] - earlier->type.dims[2]};
  return trm_add(b, trm_pad(b, earlier, before, after, NULL), x);
}

trm_tensor *trm_open_attention(trm_builder *b, const trm_op *op, trm_tensors operands,
                               int64_t most) {
  enum { PARTS = 3 };
  const trm_attention *a = op->params;
  bool is_forward = op->def == &trm_attention_def;
  trm_tensors pieces[PARTS] = {0};
  for (int64_t first = 0; !first || (most && first < a->queries); first += TRM_MAX(most, 1)) {
    block s = block_of(b, a, operands.at, first, most);
    trm_tensor *out[TRM_BIAS + 1];
    if (is_forward)
      open_forward(&s, out);
    else
      open_backward(&s, a, operands.at, out);
    for (int i = 0; i < PARTS; i++) {
      if (first && !is_forward && i != TRM_QUERY)
        pieces[i].at[0] = add_for_keys(b, pieces[i].at[0], out[i]);
      else
        TRM_PUSH(trm_scratch(), pieces[i], out[i]);
    }
  }
  trm_tensor *parts[PARTS];
  for (int i = 0; i < PARTS; i++) {
    if (is_forward && i) {
      parts[i] = flat(b, trm_concat(b, pieces[i], 2));
      continue;
    }
    /* The vector has positions before heads. No query may have seen the last keys. */
    for (int j = 0; j < pieces[i].count; j++)
      pieces[i].at[j] = trm_swap_axes(b, pieces[i].at[j], 1, 2);
    parts[i] = trm_concat(b, pieces[i], 1);
    trm_size before[4] = {0},
             after[4] = {[1] = i ? trm_size_sub(a->keys, parts[i]->type.dims[1]) : 0};
    parts[i] = flat(b, trm_pad(b, parts[i], before, after, NULL));
  }
  return trm_concat(b, (trm_tensors){parts, PARTS, 0}, 0);
}

/* The op that autodiff sees. Its gradient makes the forward vector again, and `simplify` then
 * merges the two. */

static trm_attention settings_of(const trm_op *op, trm_tensor *const *x) {
  const trm_size *q = x[TRM_QUERY]->type.dims, *v = x[TRM_VALUE]->type.dims;
  return (trm_attention){.batch = q[0],
                         .heads = trm_size_fix(q[1]),
                         .key_heads = trm_size_fix(v[1]),
                         .queries = q[2],
                         .keys = v[2],
                         .width = trm_size_fix(q[3]),
                         .value_width = trm_size_fix(v[3]),
                         .has_bias = trm_attr_int(op, "has_bias", 0),
                         .is_causal = trm_attr_int(op, "is_causal", 0),
                         .undefined_rows = trm_attr_int(op, "undefined_rows", 0),
                         .bias_fills = trm_attr_int(op, "bias_fills", 0),
                         .start = trm_attr_symbolic(op, "start", 0),
                         .scale_bits = trm_float_bits((float)trm_attr_float(op, "scale", 1)),
                         .least_draw = (int64_t)(trm_attr_float(op, "dropout", 0) * 0x1p32)};
}

static trm_tensor *forward_vector(trm_builder *b, const trm_attention *a, trm_tensor **x) {
  trm_size count =
      trm_size_product((trm_size[]){a->batch, a->heads, a->queries, a->value_width + 2}, 4);
  return trm_emit_primitive(b, &trm_attention_def, (trm_tensors){x, TRM_RESULT, 0}, a, sizeof *a,
                            &(trm_type){TRM_FLOAT32, 1, {count}});
}

static void expand(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_attention a = settings_of(op, op->inputs.at);
  out[0] = result_in(b, &a, forward_vector(b, &a, op->inputs.at), &(trm_size){0});
}

static void differentiate(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  trm_attention a = settings_of(op, g->x);
  trm_tensor *x[TRM_ATTENTION_OPERANDS];
  for (int i = 0; i < TRM_RESULT; i++) x[i] = g->x[i];
  x[TRM_RESULT] = forward_vector(b, &a, x);
  x[TRM_RESULT_GRADIENT] = g->dy[0];
  if (g->wanted[TRM_BIAS]) { /* Its gradient is that of all the scores. */
    block all = block_of(b, &a, x, 0, 0);
    open_backward(&all, &a, x, g->dx);
    g->dx[TRM_BIAS] = trm_sum_to(b, g->dx[TRM_BIAS], &x[TRM_BIAS]->type);
    return;
  }
  trm_size count = 0, offset = 0;
  for (int i = TRM_QUERY; i <= TRM_VALUE; i++) count = trm_size_add(count, trm_elements(x[i]));
  trm_tensor *all =
      trm_emit_primitive(b, &trm_attention_gradient_def, (trm_tensors){x, TRM_COUNT(x), 0}, &a,
                         sizeof a, &(trm_type){TRM_FLOAT32, 1, {count}});
  for (int i = TRM_QUERY; i <= TRM_VALUE; i++)
    g->dx[i] = heads_part(b, all, &offset, x[i]->type.dims);
}

bool trm_can_attend(const trm_attending *a) {
  const trm_tensor *operands[] = {a->query, a->key, a->value};
  for (int i = 0; i < TRM_COUNT(operands); i++) {
    const trm_type *type = &operands[i]->type;
    if (type->dtype != TRM_FLOAT32 || type->rank != 4 || !trm_type_elements(type) ||
        trm_hint(type->dims[3]) > MOST_WIDTH)
      return false;
  }
  const trm_size *q = a->query->type.dims, *k = a->key->type.dims, *v = a->value->type.dims;
  return (trm_is_symbolic(q[2]) || q[2] >= LEAST_QUERIES) && a->dropout < 1 &&
         trm_size_eq(q[0], k[0]) && trm_size_eq(q[0], v[0]) && trm_size_eq(k[1], v[1]) &&
         trm_size_eq(k[2], v[2]) && trm_size_eq(q[3], k[3]) &&
         trm_size_fix(q[1]) % trm_size_fix(k[1]) == 0;
}

trm_tensor *trm_attend(trm_builder *b, const trm_attending *a) {
  static const trm_op_def def = {
      "Attend",        TRM_RESULT,
      TRM_RESULT,      "scale dropout has_bias bias_fills is_causal start undefined_rows",
      TRM_OP_SYMBOLIC, expand,
      differentiate};
  const trm_attr attrs[] = {TRM_FLOAT("scale", a->scale),
                            TRM_FLOAT("dropout", a->dropout),
                            TRM_INT("has_bias", a->bias != NULL),
                            TRM_INT("is_causal", a->is_causal),
                            TRM_INT("start", a->start),
                            TRM_INT("bias_fills", a->bias_fills),
                            TRM_INT("undefined_rows", a->undefined_rows)};
  trm_tensor *bias = a->bias ? a->bias : trm_like(b, a->query, 0);
  trm_tensor *seed = a->seed ? a->seed : trm_full(b, &(trm_type){TRM_UINT32, 1, {2}}, 0);
  trm_op op = {&def, .outputs.count = 1, .attrs = attrs, .attr_count = TRM_COUNT(attrs)};
  return trm_emit_like(b, &op, TRM_LIST(a->query, a->key, a->value, bias, seed)).at[0];
}
