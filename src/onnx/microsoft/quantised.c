/* Ops on 8-bit tensors with scales and zero points. */
#include <string.h>

#include "onnx/microsoft/words.h"

trm_tensor *trm_emit_dequantised(trm_node *n, int index, int scale, int zero) {
  return OP("DequantizeLinear", trm_operand(n, index), trm_operand(n, scale),
            trm_optional_operand(n, zero));
}

static trm_tensor *quantised(trm_node *n, trm_tensor *x, trm_tensor *scale, trm_tensor *zero,
                             trm_dtype dtype) {
  return OP_WITH(TRM_ATTRS(TRM_INT("output_dtype", zero ? zero->type.dtype : dtype)),
                 "QuantizeLinear", x, scale, zero);
}

/* Products. */

trm_tensor *trm_emit_integer_product(trm_node *n, trm_tensor *const x[3], trm_tensor *const w[3],
                                     trm_tensor *bias) {
  trm_tensor *sums = trm_emit_cast(n->b, OP("MatMulInteger", x[0], w[0], x[1], w[1]), TRM_FLOAT32);
  trm_tensor *scale = OP("Mul", trm_emit_widened(n->b, x[2]), trm_emit_widened(n->b, w[2]));
  return trm_emit_sum(n->b, OP("Mul", sums, scale), trm_emit_widened(n->b, bias));
}

void trm_import_integer_product(trm_node *n) {
  enum { A, B, A_SCALE, B_SCALE, A_ZERO, B_ZERO, BIAS };
  trm_refuse_inputs(n, BIAS + 1, "");
  trm_tensor *x[] = {trm_operand(n, A), trm_optional_operand(n, A_ZERO), trm_operand(n, A_SCALE)};
  trm_tensor *w[] = {trm_operand(n, B), trm_optional_operand(n, B_ZERO), trm_operand(n, B_SCALE)};
  trm_tensor *y = trm_emit_integer_product(n, x, w, trm_optional_operand(n, BIAS));
  trm_finish_node(n, TRM_LIST(trm_emit_cast(n->b, y, x[2]->type.dtype)));
}

void trm_import_dynamic_product(trm_node *n) {
  enum { A, B, B_SCALE, B_ZERO, BIAS };
  trm_refuse_inputs(n, BIAS + 1, "");
  trm_tensors a =
      trm_emit_many(n->b, "DynamicQuantizeLinear", TRM_LIST(trm_operand(n, A)), TRM_NO_ATTRS, 3);
  trm_tensor *x[] = {a.at[0], a.at[2], a.at[1]};
  trm_tensor *w[] = {trm_operand(n, B), trm_optional_operand(n, B_ZERO), trm_operand(n, B_SCALE)};
  trm_finish_node(n, TRM_LIST(trm_emit_integer_product(n, x, w, trm_optional_operand(n, BIAS))));
}

/* The bias is in the units of the integer sums. With no scale for it, the result is float. */
void trm_import_quantised_gemm(trm_node *n) {
  enum { A, A_SCALE, A_ZERO, B, B_SCALE, B_ZERO, BIAS, Y_SCALE, Y_ZERO };
  trm_refuse_inputs(n, Y_ZERO + 1, "");
  trm_tensor *x = trm_ranked_operand(n, A, "A", 2, 2), *w = trm_ranked_operand(n, B, "B", 2, 2);
  if (trm_take_int(n, "transA", 0)) x = TRANSPOSE(x, 1, 0);
  if (trm_take_int(n, "transB", 0)) w = TRANSPOSE(w, 1, 0);
  trm_tensor *sums =
      OP("MatMulInteger", x, w, trm_optional_operand(n, A_ZERO), trm_optional_operand(n, B_ZERO));
  sums = trm_emit_cast(n->b, trm_emit_sum(n->b, sums, trm_optional_operand(n, BIAS)), TRM_FLOAT32);
  trm_tensor *scale = trm_emit_scaled(n->b, trm_operand(n, A_SCALE), trm_take_float(n, "alpha", 1));
  trm_tensor *y = OP("Mul", sums, OP("Mul", scale, trm_operand(n, B_SCALE)));
  if (trm_optional_operand(n, Y_SCALE))
    y = quantised(n, y, trm_operand(n, Y_SCALE), trm_optional_operand(n, Y_ZERO), x->type.dtype);
  trm_finish_node(n, TRM_LIST(y));
}

/* Its weights are those of LSTM, transposed. They stay codes, and the states stay floats. */
void trm_import_dynamic_lstm(trm_node *n) {
  enum { W = 1, R, W_SCALE = 8, W_ZERO, R_SCALE, R_ZERO };
  trm_refuse_inputs(n, R_ZERO + 1, "");
  for (int i = W, first = W_SCALE; i <= R; i++, first = R_SCALE) {
    trm_tensor *codes = trm_ranked_operand(n, i, i == W ? "W" : "R", 3, 3), *parameters[2];
    for (int j = 0; j < TRM_COUNT(parameters); j++) {
      trm_tensor *x = trm_ranked_operand(n, first + j, j ? "zero point" : "scale", 1, 2);
      parameters[j] = trm_emit_cast(
          n->b, RESHAPE(x, x->type.dims[0], 1, x->type.rank > 1 ? x->type.dims[1] : 1),
          TRM_FLOAT32);
    }
    trm_tensor *centred = OP("Sub", trm_emit_cast(n->b, codes, TRM_FLOAT32), parameters[1]);
    n->inputs.at[i] = TRANSPOSE(OP("Mul", centred, parameters[0]), 0, 2, 1);
  }
  n->inputs.count = W_SCALE;
  n->type = "LSTM";
}

/* The QLinear family. */

static trm_tensor *move_channels(trm_node *n, trm_tensor *x, bool to_last) {
  int rank = x->type.rank;
  int64_t order[TRM_MAX_RANK] = {0};
  TRM_REQUIRE(rank > 2, "needs an image, but has %s", trm_show(&x->type).text);
  for (int i = 1; i < rank; i++)
    order[i] = to_last ? i % (rank - 1) + 1 : (i + rank - 3) % (rank - 1) + 1;
  return trm_emit_transpose(n->b, x, rank, order);
}

static void emit_on_image(trm_node *n, bool has_channels_last) {
  if (has_channels_last) n->inputs.at[0] = move_channels(n, trm_operand(n, 0), false);
  trm_emit_node(n);
  if (has_channels_last && n->outputs.count)
    n->outputs.at[0] = move_channels(n, n->outputs.at[0], true);
}

void trm_import_qlinear_conv(trm_node *n) { emit_on_image(n, trm_take_int(n, "channels_last", 0)); }

void trm_import_nhwc_max_pool(trm_node *n) {
  n->type = "MaxPool";
  emit_on_image(n, true);
}

/* Before opset 13, a softmax is over all axes from its own on. */
static void emit_softmax(trm_node *n) {
  trm_tensor *x = trm_operand(n, 0);
  const trm_type *type = &x->type;
  if (trm_take_int(n, "opset", 13) >= 13) return;
  int axis = trm_axis(trm_take_int(n, "axis", -1), type->rank);
  x = RESHAPE(x, trm_size_product(type->dims, axis),
              trm_size_product(type->dims + axis, type->rank - axis));
  trm_finish_node(n, TRM_LIST(trm_emit_reshape(n->b, OP("Softmax", x), type->rank, type->dims)));
}

/* The op that the rest of its name says, between dequantising and quantising. Each operand has a
 * scale and a zero point after it. Those of the result come last, but first for Concat. */
void trm_import_qlinear(trm_node *n) {
  enum { EACH = 3 };
  n->type += strlen("QLinear");
  bool joins = !strcmp(n->type, "Concat"), selects = !strcmp(n->type, "Where");
  int first = joins ? 2 : selects, count = joins ? (n->inputs.count - first + EACH - 1) / EACH
                                           : trm_word_index("Add Mul Where", n->type) >= 0 ? 2
                                                                                           : 1;
  int result = joins ? 0 : first + count * EACH;
  trm_tensor *scale = trm_operand(n, result), *zero = trm_optional_operand(n, result + 1);
  trm_dtype dtype = trm_operand(n, first)->type.dtype;
  if (!joins) trm_refuse_inputs(n, result + 2, "");
  trm_tensors inputs = {0};
  if (selects) TRM_PUSH(trm_scratch(), inputs, trm_operand(n, 0));
  for (int i = 0, at = first; i < count; i++, at += EACH) {
    trm_tensor *x = trm_emit_dequantised(n, at, at + 1, at + 2);
    TRM_PUSH(trm_scratch(), inputs, x);
  }
  n->inputs = inputs;
  if (!strcmp(n->type, "Softmax")) emit_softmax(n);
  if (!strcmp(n->type, "ReduceMean")) trm_give_input(n, 1, trm_take_constant(n, "axes", TRM_INT64));
  emit_on_image(n, trm_take_int(n, "channels_last", 0));
  if (n->outputs.count) n->outputs.at[0] = quantised(n, n->outputs.at[0], scale, zero, dtype);
}
