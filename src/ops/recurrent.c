/* RNN, GRU and LSTM. The inputs of all steps are projected at once, before the loop. */
#include <strings.h>

#include "ops/neural/recurrence.h"

typedef struct {
  const char *name;
  int parameters;
  double alpha, beta;
} activation;

enum { SIGMOID, TANH, AFFINE, SCALED_TANH };
static const activation activations[] = {
    {"Sigmoid"},
    {"Tanh"},
    {"Affine", 2, 1, 0},
    {"ScaledTanh", 2, 1, 1},
    {"Relu"},
    {"LeakyRelu", 1, 0.01F},
    {"ThresholdedRelu", 1, 1},
    {"HardSigmoid", 2, 0.2F, 0.5},
    {"Elu", 1, 1},
    {"Softsign"},
    {"Softplus"},
};

static int find_activation(const char *name) {
  for (int i = 0; i < TRM_COUNT(activations); i++)
    if (!strcasecmp(activations[i].name, name)) return i;
  trm_raise(TRM_UNSUPPORTED, "there is no activation '%s'", name);
}

/* Applies the cell's activation number `which`. Each takes the next alpha and beta that it needs.
 */
static trm_tensor *activate(trm_builder *b, const trm_op *op, int which, int kind, trm_tensor *x) {
  const trm_attr *names = trm_attr_find(op, "activations");
  trm_floats alphas = trm_attr_floats(op, "activation_alpha");
  trm_floats betas = trm_attr_floats(op, "activation_beta");
  activation a = activations[kind];
  int last = which + (int)trm_attr_int(op, "first_activation", 0), used[2] = {0, 0};
  for (int i = 0; names && names->count && i <= last; i++) {
    a = activations[kind = find_activation(names->strings[i])];
    if (a.parameters > 0 && used[0] < alphas.count) a.alpha = alphas.at[used[0]++];
    if (a.parameters > 1 && used[1] < betas.count) a.beta = betas.at[used[1]++];
  }
  if (kind <= TANH) return trm_unary(b, kind == TANH ? TRM_TANH : TRM_SIGMOID, x);
  if (kind == AFFINE) return trm_with(b, TRM_ADD, trm_scaled(b, x, a.alpha), a.beta);
  if (kind == SCALED_TANH)
    return trm_scaled(b, trm_unary(b, TRM_TANH, trm_scaled(b, x, a.beta)), a.alpha);
  trm_attr attrs[] = {TRM_FLOAT("alpha", a.alpha), TRM_FLOAT("beta", a.beta)};
  return trm_emit(b, a.name, TRM_LIST(x), (trm_attrs){attrs, a.parameters});
}

static trm_tensor *gate(trm_builder *b, const trm_op *op, int which, int kind, trm_tensor *x) {
  double limit = trm_attr_float(op, "clip", 0);
  return activate(b, op, which, kind, limit > 0 ? trm_clamped(b, x, -limit, limit) : x);
}

/* `count` blocks of `size` on the last axis, from block `first`. NULL stays NULL. */
static trm_tensor *blocks(trm_builder *b, trm_tensor *x, int64_t size, int first, int count) {
  return x ? trm_slice(b, x, -1, first * size, count * size, 1) : NULL;
}

/* Past its length, a sequence keeps its state. */
static trm_tensor *advance(trm_builder *b, trm_tensor *is_live, trm_tensor *next, trm_tensor *old) {
  return is_live ? trm_select(b, is_live, next, old) : next;
}

/* The operands of a cell, after its states. EXTRA is GRU's inner bias, or LSTM's peepholes. */
enum { PROJECTED, IS_LIVE, WEIGHTS, EXTRA, OPERANDS };

static void step_rnn(trm_builder *b, const trm_op *op, trm_tensor **states, trm_tensor **out) {
  trm_tensor *h = states[0], **x = states + 1;
  trm_tensor *next = gate(b, op, 0, TANH, trm_add(b, x[PROJECTED], trm_matmul(b, h, x[WEIGHTS])));
  out[0] = advance(b, x[IS_LIVE], next, h);
  out[1] = trm_only_where(b, x[IS_LIVE], next, 0);
}

static void step_gru(trm_builder *b, const trm_op *op, trm_tensor **states, trm_tensor **out) {
  trm_tensor *h = states[0], **x = states + 1;
  int64_t size = h->type.dims[2];
  bool resets_late = trm_attr_int(op, "linear_before_reset", 0);
  trm_tensor *own = trm_matmul(b, h, blocks(b, x[WEIGHTS], size, 0, resets_late ? 3 : 2));
  trm_tensor *gates[2];
  for (int i = 0; i < 2; i++)
    gates[i] = gate(b, op, 0, SIGMOID,
                    trm_add(b, blocks(b, x[PROJECTED], size, i, 1), blocks(b, own, size, i, 1)));
  own = resets_late ? blocks(b, own, size, 2, 1)
                    : trm_matmul(b, trm_mul(b, gates[1], h), blocks(b, x[WEIGHTS], size, 2, 1));
  own = trm_times(b, trm_plus(b, own, x[EXTRA]), resets_late ? gates[1] : NULL);
  trm_tensor *fresh = gate(b, op, 1, TANH, trm_add(b, blocks(b, x[PROJECTED], size, 2, 1), own));
  trm_tensor *next = trm_add(b, fresh, trm_mul(b, gates[0], trm_sub(b, h, fresh)));
  out[0] = advance(b, x[IS_LIVE], next, h);
  out[1] = trm_only_where(b, x[IS_LIVE], next, 0);
}

/* The gates are in the order: input, output, forget, cell. */
static trm_tensor *lstm_gate(trm_builder *b, const trm_op *op, trm_tensor *sums,
                             trm_tensor *peepholes, trm_tensor *c, int which) {
  int64_t size = c->type.dims[2];
  trm_tensor *peep = peepholes ? trm_mul(b, blocks(b, peepholes, size, which, 1), c) : NULL;
  return gate(b, op, 0, SIGMOID, trm_plus(b, blocks(b, sums, size, which, 1), peep));
}

static void step_lstm(trm_builder *b, const trm_op *op, trm_tensor **states, trm_tensor **out) {
  trm_tensor *h = states[0], *c = states[1], **x = states + 2;
  trm_tensor *sums = trm_add(b, x[PROJECTED], trm_matmul(b, h, x[WEIGHTS]));
  trm_tensor *admit = lstm_gate(b, op, sums, x[EXTRA], c, 0);
  trm_tensor *keep = trm_attr_int(op, "input_forget", 0) ? trm_sub(b, trm_like(b, c, 1), admit)
                                                         : lstm_gate(b, op, sums, x[EXTRA], c, 2);
  trm_tensor *fresh = gate(b, op, 1, TANH, blocks(b, sums, c->type.dims[2], 3, 1));
  trm_tensor *next_c = trm_add(b, trm_mul(b, keep, c), trm_mul(b, admit, fresh));
  trm_tensor *next_h =
      trm_mul(b, lstm_gate(b, op, sums, x[EXTRA], next_c, 1), activate(b, op, 2, TANH, next_c));
  out[0] = advance(b, x[IS_LIVE], next_h, h);
  out[1] = advance(b, x[IS_LIVE], next_c, c);
  out[2] = trm_only_where(b, x[IS_LIVE], next_h, 0);
}

#define COMMON "activation_alpha activation_beta activations clip direction hidden_size layout"
#define CELL(name, states, attributes, step)                                                      \
  {                                                                                               \
    TRM_CELL_DEF(name, (states) + OPERANDS, COMMON attributes " first_activation"), states, 2, 1, \
        step                                                                                      \
  }

enum { RNN, GRU, LSTM };
typedef struct {
  trm_cell cell;
  int gates, activations;
} network;
static const network networks[] = {
    [RNN] = {CELL("RNNSteps", 1, "", step_rnn), 1, 1},
    [GRU] = {CELL("GRUSteps", 1, " linear_before_reset", step_gru), 3, 2},
    [LSTM] = {CELL("LSTMSteps", 2, " input_forget", step_lstm), 4, 3},
};

enum { IN_X, IN_W, IN_R, IN_BIAS, IN_LENGTHS, IN_STATES, IN_PEEPHOLES = IN_STATES + 2, INPUTS };

/* Checks the operands, and gives them with time before batch and with every state present. */
static void read_operands(trm_builder *b, const trm_op *op, int64_t directions, trm_tensor **in) {
  const network *net = &networks[op->def->variant];
  for (int i = 0; i < INPUTS; i++) {
    in[i] = trm_input(op, i);
    if (in[i] && (i == IN_W || i == IN_R)) in[i] = trm_fix_axes(b, in[i], ~0U);
    bool is_batched = i == IN_X || i == IN_STATES || i == IN_STATES + 1;
    if (in[i] && is_batched && trm_attr_int(op, "layout", 0)) in[i] = trm_swap_axes(b, in[i], 0, 1);
  }
  trm_require_float(in[IN_X], "'X'");
  trm_require_rank(in[IN_X], "'X'", 3, 3);
  trm_require_rank(in[IN_R], "'R'", 3, 3);
  const int64_t *dims = in[IN_X]->type.dims;
  int64_t size = trm_attr_size(op, "hidden_size", in[IN_R]->type.dims[2]), rows = net->gates * size;
  trm_require_shape(in[IN_W], "'W'", TRM_DIMS(directions, rows, dims[2]));
  trm_require_shape(in[IN_R], "'R'", TRM_DIMS(directions, rows, size));
  if (in[IN_BIAS]) trm_require_shape(in[IN_BIAS], "'B'", TRM_DIMS(directions, 2 * rows));
  if (in[IN_LENGTHS]) {
    trm_require_shape(in[IN_LENGTHS], "'sequence_lens'", TRM_DIMS(dims[1]));
    trm_check_lengths(b, in[IN_LENGTHS], "sequence length", in[IN_X], 0);
  }
  if (in[IN_PEEPHOLES]) trm_require_shape(in[IN_PEEPHOLES], "'P'", TRM_DIMS(directions, 3 * size));
  trm_type state = {in[IN_X]->type.dtype, 3, {directions, dims[1], size}};
  for (int i = IN_STATES; i < IN_STATES + net->cell.states; i++) {
    if (in[i]) trm_require_shape(in[i], "an initial state", state.rank, state.dims);
    in[i] = in[i] ? trm_cast_like(b, trm_reshape_as(b, in[i], &state), in[IN_X])
                  : trm_full(b, &state, 0);
  }
  const trm_attr *names = trm_attr_find(op, "activations");
  int needed = (int)directions * net->activations;
  TRM_REQUIRE(
      !names || !names->count || (names->kind == TRM_ATTR_STRINGS && names->count >= needed),
      "attribute 'activations' must hold %d names", needed);
}

static trm_tensors run_direction(trm_builder *b, const trm_op *op, trm_tensor **in, int direction,
                                 bool backwards) {
  const network *net = &networks[op->def->variant];
  trm_tensors operands = trm_tensors_new(net->cell.states + OPERANDS);
  for (int i = 0; i < net->cell.states; i++)
    operands.at[i] = trm_slice(b, in[IN_STATES + i], 0, direction, 1, 1);
  trm_tensor **x = operands.at + net->cell.states;
  x[PROJECTED] =
      trm_matmul(b, in[IN_X], trm_swap_axes(b, trm_pick(b, in[IN_W], 0, direction), 0, 1));
  x[WEIGHTS] = trm_swap_axes(b, trm_pick(b, in[IN_R], 0, direction), 0, 1);
  if (in[IN_BIAS]) {
    int64_t size = in[IN_R]->type.dims[2];
    trm_tensor *both = trm_pick(b, in[IN_BIAS], 0, direction);
    trm_tensor *inner = blocks(b, both, size, net->gates, net->gates);
    if (op->def->variant == GRU) {
      x[EXTRA] = blocks(b, inner, size, 2, 1);
      inner = trm_pad_axis(b, blocks(b, inner, size, 0, 2), 0, 0, size, 0);
    }
    x[PROJECTED] =
        trm_add(b, x[PROJECTED], trm_add(b, blocks(b, both, size, 0, net->gates), inner));
  }
  if (in[IN_PEEPHOLES]) x[EXTRA] = trm_pick(b, in[IN_PEEPHOLES], 0, direction);
  if (in[IN_LENGTHS])
    x[IS_LIVE] =
        trm_binary(b, TRM_LT, trm_counting_along(b, TRM_INT32, in[IN_X]->type.dims[0], 0, 3),
                   trm_laid_along(b, trm_cast(b, in[IN_LENGTHS], TRM_INT32), 1, 3));
  trm_attr own[] = {TRM_INT("backwards", backwards),
                    TRM_INT("first_activation", (int64_t)direction * net->activations)};
  trm_attr *attrs = TRM_NEW(trm_scratch(), trm_attr, op->attr_count + 2);
  for (int i = 0; i < op->attr_count + 2; i++) attrs[i] = i < 2 ? own[i] : op->attrs[i - 2];
  return trm_recur(b, &net->cell, operands, (trm_attrs){attrs, op->attr_count + 2});
}

static void expand_network(trm_builder *b, const trm_op *op, trm_tensor **out) {
  int mode = trm_attr_choice(op, "direction", "forward reverse bidirectional");
  int directions = mode == 2 ? 2 : 1, states = networks[op->def->variant].cell.states;
  trm_tensor *in[INPUTS], *parts[3][2];
  read_operands(b, op, directions, in);
  for (int d = 0; d < directions; d++) {
    trm_tensors results = run_direction(b, op, in, d, mode == 1 || d == 1);
    parts[0][d] = trm_unsqueeze(b, results.at[states], 1U << 1);
    for (int i = 0; i < states; i++) parts[1 + i][d] = results.at[i];
  }
  for (int i = 0; i <= states; i++) {
    out[i] = trm_concat(b, (trm_tensors){parts[i], directions, 0}, i ? 0 : 1);
    if (trm_attr_int(op, "layout", 0)) out[i] = trm_move_axis(b, out[i], -2, 0);
  }
}

/* From Graphcore's order of gates on the first axis (forget, input, cell, output) to ONNX's. */
static trm_tensor *in_onnx_order(trm_builder *b, trm_tensor *x) {
  return trm_concat(b, TRM_LIST(trm_slice(b, x, 0, 1, 2, 2), trm_slice(b, x, 0, 0, 2, 2)), 0);
}

static void expand_graphcore_lstm(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0], *w = op->inputs.at[1];
  trm_tensor *bias = trm_input(op, 2), *state = trm_input(op, 3);
  trm_require_rank(x, "the input", 3, 3);
  trm_require_rank(w, "the weight tensor", 3, 3);
  int64_t width = x->type.dims[2], size = w->type.dims[2];
  trm_require_shape(w, "the weight tensor", TRM_DIMS(4, width + size, size));
  w = trm_reshape(b, trm_swap_axes(b, in_onnx_order(b, w), 1, 2),
                  TRM_DIMS(1, 4 * size, width + size));
  if (bias) {
    trm_require_shape(bias, "the bias", TRM_DIMS(4, size));
    bias = trm_pad_axis(b, trm_reshape(b, in_onnx_order(b, bias), TRM_DIMS(1, 4 * size)), 1, 0,
                        4 * size, 0);
  }
  if (state) trm_require_shape(state, "the initial state", TRM_DIMS(2, x->type.dims[1], size));
  trm_tensors y =
      trm_emit_many(b, "LSTM",
                    TRM_LIST(x, trm_slice(b, w, 2, 0, width, 1), trm_slice(b, w, 2, width, size, 1),
                             bias, trm_input(op, 4), state ? trm_slice(b, state, 0, 0, 1, 1) : NULL,
                             state ? trm_slice(b, state, 0, 1, 1, 1) : NULL),
                    TRM_NO_ATTRS, 3);
  out[0] = trm_attr_int(op, "outputFullSequence", 1) ? trm_pick(b, y.at[0], 1, 0)
                                                     : trm_pick(b, y.at[1], 0, 0);
  out[1] = trm_pick(b, y.at[2], 0, 0);
}

const trm_op_def trm_recurrent_ops[] = {
    {"RNN", 3, 6, COMMON, TRM_OP_WIDENS | TRM_OP_SYMBOLIC, expand_network, .variant = RNN},
    {"GRU", 3, 6, COMMON " linear_before_reset", TRM_OP_WIDENS | TRM_OP_SYMBOLIC, expand_network,
     .variant = GRU},
    {"LSTM", 3, 8, COMMON " input_forget", TRM_OP_WIDENS | TRM_OP_SYMBOLIC, expand_network,
     .variant = LSTM},
    {"PopartLSTM", 2, 5, "outputFullSequence", TRM_OP_WIDENS, expand_graphcore_lstm},
    {0},
};
