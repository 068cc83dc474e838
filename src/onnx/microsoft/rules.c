/* The table of com.microsoft's ops, and the fused float ops that take a few lines each. */
#include <string.h>

#include "onnx/microsoft/words.h"

static void gelu(trm_node *n) {
  trm_refuse_inputs(n, 2, "");
  trm_tensor *x = trm_emit_sum(n->b, trm_emit_widened(n->b, trm_operand(n, 0)),
                               trm_emit_widened(n->b, trm_optional_operand(n, 1)));
  x = OP_WITH(TRM_ATTRS(TRM_STRING("approximate", strcmp(n->type, "FastGelu") ? "none" : "tanh")),
              "Gelu", x);
  trm_finish_node(n, TRM_LIST(trm_emit_cast(n->b, x, trm_operand(n, 0)->type.dtype)));
}

static void quick_gelu(trm_node *n) { trm_give_attr(n, (trm_attr)TRM_FLOAT("alpha", 1.702F)); }

/* With `moves_batch`, the first axis is that of the rows, and those after it are the batch. */
static trm_tensor *as_matrices(trm_node *n, trm_tensor *x, bool transposes, bool moves_batch) {
  int rank = x->type.rank;
  int64_t order[TRM_MAX_RANK];
  if (rank < 2) return x;
  for (int i = 0; i < rank - 2; i++) order[i] = i + moves_batch;
  order[rank - 2 + transposes] = moves_batch ? 0 : rank - 2;
  order[rank - 1 - transposes] = rank - 1;
  return trm_emit_transpose(n->b, x, rank, order);
}

static void fused_matmul(trm_node *n) {
  trm_refuse_inputs(n, 2, "");
  bool transposes_a = trm_take_int(n, "transA", 0), transposes_b = trm_take_int(n, "transB", 0);
  trm_tensor *x =
      as_matrices(n, trm_operand(n, 0), transposes_a, trm_take_int(n, "transBatchA", 0));
  trm_tensor *w =
      as_matrices(n, trm_operand(n, 1), transposes_b, trm_take_int(n, "transBatchB", 0));
  trm_tensor *y = OP("MatMul", trm_emit_widened(n->b, x), trm_emit_widened(n->b, w));
  y = trm_emit_scaled(n->b, y, trm_take_float(n, "alpha", 1));
  trm_finish_node(n, TRM_LIST(trm_emit_cast(n->b, y, x->type.dtype)));
}

static trm_tensor *activated(trm_node *n, trm_tensor *x, const char *activation, trm_attrs attrs) {
  if (!activation) return x;
  if (trm_word_index("Elu HardSigmoid HardSwish LeakyRelu Relu Selu Sigmoid Softplus Softsign Tanh "
                     "ThresholdedRelu",
                     activation) < 0)
    trm_raise(TRM_UNSUPPORTED, "activation '%s' is not implemented", activation);
  return OP_WITH(attrs, activation, x);
}

static void fused_gemm(trm_node *n) {
  static const char *const names[] = {"activation_alpha", "activation_beta", "activation_gamma"};
  const char *activation = trm_take_string(n, "activation", NULL);
  trm_attr given[TRM_COUNT(names)];
  int count = 0;
  for (int i = 0; i < TRM_COUNT(names); i++) {
    const trm_onnx_attr *attr = trm_take_attr(n, names[i]);
    if (!attr) continue;
    given[count] = attr->plain;
    given[count++].name = strchr(names[i], '_') + 1;
  }
  n->type = "Gemm";
  trm_emit_node(n);
  if (n->outputs.count)
    n->outputs.at[0] = activated(n, n->outputs.at[0], activation, (trm_attrs){given, count});
}

static void fused_conv(trm_node *n) {
  const char *activation = trm_take_string(n, "activation", NULL);
  trm_tensor *given = trm_take_constant(n, "activation_params", TRM_FLOAT64),
             *term = trm_optional_operand(n, 3);
  int count = given ? (int)trm_elements(given) : 0;
  double values[2] = {0};
  TRM_REQUIRE(count <= TRM_COUNT(values), "attribute 'activation_params' has too many values");
  for (int i = 0; i < count; i++)
    values[i] =
        trm_convert(trm_load(given->type.dtype, given->data, i), given->type.dtype, TRM_FLOAT64).f;
  trm_give_input(n, 3, NULL);
  n->type = "Conv";
  trm_emit_node(n);
  if (!n->outputs.count) return;
  trm_tensor *y = trm_emit_sum(n->b, n->outputs.at[0], term);
  const trm_attr attrs[] = {TRM_FLOAT("alpha", values[0]), TRM_FLOAT("beta", values[1])};
  n->outputs.at[0] = activation && !strcmp(activation, "Clip") && count == 2
                         ? OP("Clip", y, trm_number(n->b, y->type.dtype, values[0]),
                              trm_number(n->b, y->type.dtype, values[1]))
                         : activated(n, y, activation, (trm_attrs){attrs, count});
}

#define ADAPTER(types, function) \
  { types, .adapt = (function), .stands_alone = true }

const trm_rule trm_microsoft_rules[] = {
    ADAPTER("Gelu BiasGelu FastGelu", gelu),
    {"QuickGelu", .rename = "Swish", .adapt = quick_gelu},
    ADAPTER("FusedMatMul TransposeMatMul", fused_matmul),
    ADAPTER("FusedGemm", fused_gemm),
    ADAPTER("FusedConv", fused_conv),
    ADAPTER("SkipLayerNormalization SkipSimplifiedLayerNormalization", trm_import_skip_norm),
    ADAPTER("EmbedLayerNormalization", trm_import_embed_norm),
    ADAPTER("QEmbedLayerNormalization", trm_import_quantised_embed_norm),
    ADAPTER("Attention", trm_import_fused_attention),
    ADAPTER("QAttention", trm_import_quantised_attention),
    ADAPTER("MultiHeadAttention", trm_import_multi_head_attention),
    ADAPTER("GroupQueryAttention", trm_import_group_query_attention),
    ADAPTER("RotaryEmbedding", trm_import_rotary_embedding),
    ADAPTER("MatMulNBits", trm_import_block_product),
    ADAPTER("GatherBlockQuantized", trm_import_block_gather),
    ADAPTER("MatMulIntegerToFloat", trm_import_integer_product),
    ADAPTER("DynamicQuantizeMatMul", trm_import_dynamic_product),
    ADAPTER("DynamicQuantizeLSTM", trm_import_dynamic_lstm),
    ADAPTER("QGemm", trm_import_quantised_gemm),
    ADAPTER("QLinearAdd QLinearAveragePool QLinearConcat QLinearGlobalAveragePool QLinearLeakyRelu "
            "QLinearMul QLinearReduceMean QLinearSigmoid QLinearSoftmax QLinearWhere",
            trm_import_qlinear),
    ADAPTER("QLinearConv", trm_import_qlinear_conv),
    ADAPTER("NhwcMaxPool", trm_import_nhwc_max_pool),
    {"QuantizeLinear DequantizeLinear", .stands_alone = true},
    {0},
};
