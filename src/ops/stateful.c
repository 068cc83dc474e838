/* Sequence layers that take the state that an earlier call left, and give the next. */
#include <inttypes.h>
#include <math.h>

#include "ops/neural/recurrence.h"

/* All are [time, batch, heads, ...]: the state ends in [keys, values], the query in [sharers,
 * keys], the key and the decay in [keys, 1], the value in [1, values] and the rate in [1, 1]. */
enum { STATE, QUERY, KEY, VALUE, DECAY, RATE, OPERANDS };

static void step_linear_attention(trm_builder *b, const trm_op *op, trm_tensor **x,
                                  trm_tensor **out) {
  (void)op;
  trm_tensor *state = trm_times(b, x[STATE], x[DECAY]), *update = x[VALUE];
  if (x[RATE]) {
    trm_tensor *recalled = trm_reduce(b, TRM_ADD, trm_mul(b, state, x[KEY]), 1U << 3);
    update = trm_mul(b, x[RATE], trm_sub(b, update, recalled));
  }
  out[0] = out[2] = trm_add(b, state, trm_mul(b, x[KEY], update));
  out[1] = trm_matmul(b, x[QUERY], out[0]);
}

/* The second also gives every state on the way. */
static const trm_cell linear_attention[] = {
    {TRM_CELL_DEF("LinearAttentionSteps", OPERANDS, ""), 1, OPERANDS - 1, 1, step_linear_attention},
    {TRM_CELL_DEF("LinearAttentionTrajectory", OPERANDS, ""), 1, OPERANDS - 1, 2,
     step_linear_attention},
};

/* From [batch, time, heads * rows * width] to [time, batch, heads * copies, rows, width]. */
static trm_tensor *unpack(trm_builder *b, const trm_op *op, int input, int64_t heads,
                          int64_t copies, int64_t rows) {
  trm_tensor *x = op->inputs.at[input];
  const int64_t *dims = op->inputs.at[0]->type.dims;
  TRM_REQUIRE(x->type.rank == 3 && x->type.dims[0] == dims[0] && x->type.dims[1] == dims[1] &&
                  x->type.dims[2] && x->type.dims[2] % (heads * rows) == 0,
              "input %d, which is %s, does not hold %" PRId64 " heads for each query position",
              input, trm_show(&x->type).text, heads * rows);
  int64_t width = x->type.dims[2] / (heads * rows);
  x = trm_reshape(b, trm_swap_axes(b, trm_cast(b, x, TRM_FLOAT32), 0, 1),
                  TRM_DIMS(dims[1], dims[0], heads, 1, rows, width));
  x = trm_broadcast(b, x, &(trm_type){0, 6, {dims[1], dims[0], heads, copies, rows, width}});
  return trm_reshape(b, x, TRM_DIMS(dims[1], dims[0], heads * copies, rows, width));
}

static void expand_linear_attention(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *query = op->inputs.at[0], *past = trm_input(op, 3), *x[OPERANDS] = {0};
  int64_t queries = trm_attr_size(op, "q_num_heads", 0),
          keys = trm_attr_size(op, "kv_num_heads", 0);
  int64_t heads = trm_attr_int(op, "v_num_heads", 0) ? trm_attr_size(op, "v_num_heads", 0) : keys;
  TRM_REQUIRE(queries % keys == 0 && heads % keys == 0 && (heads == keys || queries == keys),
              "%" PRId64 " query, %" PRId64 " key and %" PRId64 " value heads do not fit together",
              queries, keys, heads);
  int rule = trm_attr_choice(op, "update_rule", "gated_delta gated delta linear");
  bool decays = rule <= 1, corrects = rule % 2 == 0;
  TRM_REQUIRE(
      decays == !!trm_input(op, 4) && corrects == !!trm_input(op, 5),
      "a gated rule, and no other, takes 'decay'; a delta rule, and no other, takes 'beta'");
  x[QUERY] = unpack(b, op, 0, keys, heads / keys, queries / keys);
  x[KEY] = trm_swap_axes(b, unpack(b, op, 1, keys, heads / keys, 1), 3, 4);
  x[VALUE] = unpack(b, op, 2, heads, 1, 1);
  if (decays)
    x[DECAY] = trm_unary(b, TRM_EXP, trm_swap_axes(b, unpack(b, op, 4, heads, 1, 1), 3, 4));
  if (corrects) x[RATE] = unpack(b, op, 5, op->inputs.at[5]->type.dims[2] == 1 ? 1 : heads, 1, 1);
  const int64_t *dims = query->type.dims;
  trm_type state = {
      TRM_FLOAT32, 5, {1, dims[0], heads, x[KEY]->type.dims[3], x[VALUE]->type.dims[4]}};
  TRM_REQUIRE(!corrects || x[RATE]->type.dims[4] == 1,
              "'beta' must have one rate, or one per head");
  if (decays) trm_broadcast(b, x[DECAY], &x[KEY]->type);
  if (past) trm_require_shape(past, "'past_state'", 4, state.dims + 1);
  x[STATE] =
      past ? trm_reshape_as(b, trm_cast(b, past, TRM_FLOAT32), &state) : trm_full(b, &state, 0);
  bool keeps_all = op->outputs.count > 2;
  trm_tensors y =
      trm_recur(b, &linear_attention[keeps_all], (trm_tensors){x, OPERANDS, 0}, TRM_NO_ATTRS);
  double scale = trm_attr_float(op, "scale", 0);
  trm_tensor *read = trm_scaled(b, trm_swap_axes(b, y.at[1], 0, 1),
                                scale != 0 ? scale : 1 / sqrt((double)state.dims[3]));
  read = trm_reshape(b, read, TRM_DIMS(dims[0], dims[1], TRM_MAX(heads, queries) * state.dims[4]));
  out[0] = trm_cast_like(b, read, query);
  out[1] = trm_cast_like(b, trm_pick(b, y.at[0], 0, 0), past ? past : query);
  if (keeps_all) out[2] = trm_cast_like(b, trm_swap_axes(b, y.at[2], 0, 1), out[1]);
}

static void expand_causal_conv(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0], *w = op->inputs.at[1], *past = trm_input(op, 3);
  trm_require_rank(x, "the input", 3, 3);
  const int64_t *dims = x->type.dims;
  int64_t taps = TRM_MIN(TRM_MAX(w->type.dims[2], 1), INT32_MAX),
          dilation = trm_attr_size(op, "dilation", 1);
  int64_t history = (taps - 1) * dilation;
  trm_require_shape(w, "the weight tensor", TRM_DIMS(dims[1], 1, taps));
  if (past) trm_require_shape(past, "'past_state'", TRM_DIMS(dims[0], dims[1], history));
  trm_tensor *all =
      past ? trm_concat(b, TRM_LIST(past, x), 2) : trm_pad_axis(b, x, 2, history, 0, 0);
  out[0] = x;
  if (trm_elements(x))
    out[0] = trm_emit(b, "Conv", TRM_LIST(all, w, trm_input(op, 2)),
                      TRM_ATTRS(TRM_INT("group", dims[1]), TRM_INT("dilations", dilation)));
  if (trm_attr_choice(op, "activation", "none silu swish"))
    out[0] = trm_mul(b, out[0], trm_unary(b, TRM_SIGMOID, out[0]));
  out[1] = trm_slice(b, all, 2, dims[2], history, 1);
}

const trm_op_def trm_stateful_ops[] = {
    {"LinearAttention", 3, 6, "chunk_size kv_num_heads q_num_heads scale update_rule v_num_heads",
     0, expand_linear_attention},
    {"CausalConvWithState", 2, 4, "activation dilation", TRM_OP_WIDENS, expand_causal_conv},
    {0},
};
