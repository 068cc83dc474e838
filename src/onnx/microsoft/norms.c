/* Layer norms that are fused with the sum before them. */
#include <string.h>

#include "onnx/microsoft/words.h"

static trm_tensor *wide_operand(trm_node *n, int index) {
  return trm_emit_widened(n->b, trm_optional_operand(n, index));
}

static trm_tensor *normalise(trm_node *n, const char *type, trm_tensor *x, trm_tensor *scale,
                             trm_tensor *shift) {
  double epsilon = trm_take_float(n, "epsilon", 1e-12F);
  TRM_REQUIRE(scale, "input 'gamma' is missing");
  return trm_emit(n->b, type, shift ? TRM_LIST(x, scale, shift) : TRM_LIST(x, scale),
                  TRM_ATTRS(TRM_FLOAT("epsilon", epsilon)));
}

void trm_import_skip_norm(trm_node *n) {
  bool is_simplified = strcmp(n->type, "SkipLayerNormalization") != 0;
  int bias = is_simplified ? 3 : 4;
  trm_dtype dtype = trm_operand(n, 0)->type.dtype;
  trm_refuse_inputs(n, bias + 1, "");
  trm_refuse_output(n, 1, "mean");
  trm_refuse_output(n, 2, "inv_std_var");
  trm_tensor *sum = OP("Add", wide_operand(n, 0), trm_emit_widened(n->b, trm_operand(n, 1)));
  sum = trm_emit_sum(n->b, sum, wide_operand(n, bias));
  trm_tensor *y = is_simplified ? normalise(n, "RMSNormalization", sum, wide_operand(n, 2), NULL)
                                : normalise(n, "LayerNormalization", sum, wide_operand(n, 2),
                                            wide_operand(n, 3));
  trm_finish_node(
      n, TRM_LIST(trm_emit_cast(n->b, y, dtype), NULL, NULL, trm_emit_cast(n->b, sum, dtype)));
}

enum { WORDS, SEGMENTS, WORD_TABLE, POSITION_TABLE, SEGMENT_TABLE, GAMMA, BETA, MASK, POSITIONS };

static trm_tensor *embedded(trm_node *n, int table, trm_tensor *ids, const char *role) {
  trm_tensor *rows = trm_ranked_operand(n, table, role, 2, 2);
  /* Unlike an index, an id cannot count from the end. */
  trm_emit_many(n->b, "CheckRange", TRM_LIST(ids),
                TRM_ATTRS(TRM_INT("low", 0), TRM_INT("high", trm_size_fix(rows->type.dims[0]) - 1),
                          TRM_STRING("role", "id")),
                0);
  return trm_emit_widened(n->b, OP("Gather", rows, ids));
}

void trm_import_embed_norm(trm_node *n) {
  trm_tensor *words = trm_ranked_operand(n, WORDS, "input_ids", 2, 2);
  trm_tensor *segments = trm_optional_operand(n, SEGMENTS), *mask = trm_optional_operand(n, MASK),
             *positions = trm_optional_operand(n, POSITIONS);
  trm_refuse_inputs(n, POSITIONS + 1, "");
  trm_take_attr(n, "mask_index_type"); /* It only says whether a mask is given. */
  if (!positions) positions = trm_emit_count(n->b, words->type.dims[1]);
  trm_tensor *sum = embedded(n, WORD_TABLE, words, "word_embedding");
  sum = OP("Add", sum, embedded(n, POSITION_TABLE, positions, "position_embedding"));
  if (segments) sum = OP("Add", sum, embedded(n, SEGMENT_TABLE, segments, "segment_embedding"));
  trm_tensor *y =
      normalise(n, "LayerNormalization", sum, wide_operand(n, GAMMA), wide_operand(n, BETA));
  trm_tensor *lengths = trm_emit_zeros(n->b, &(trm_type){TRM_INT32, 1, {words->type.dims[0]}});
  if (mask) {
    trm_tensor *is_kept =
        trm_emit_cast(n->b, OP("Equal", mask, trm_number(n->b, mask->type.dtype, 1)), TRM_INT32);
    lengths = OP_WITH(TRM_ATTRS(TRM_INT("keepdims", 0)), "ReduceSum", is_kept,
                      trm_int_vector(n->b, TRM_DIMS(1)));
  }
  trm_dtype dtype = n->inputs.at[WORD_TABLE]->type.dtype;
  trm_finish_node(
      n, TRM_LIST(trm_emit_cast(n->b, y, dtype), lengths, trm_emit_cast(n->b, sum, dtype)));
}

/* After the mask come a scale for each table, gamma and beta, and then their zero points. */
void trm_import_quantised_embed_norm(trm_node *n) {
  const int count = MASK - WORD_TABLE, scales = MASK + 1;
  for (int i = 0; i < count; i++)
    if (trm_optional_operand(n, WORD_TABLE + i))
      n->inputs.at[WORD_TABLE + i] =
          trm_emit_dequantised(n, WORD_TABLE + i, scales + i, scales + count + i);
  n->inputs.count = TRM_MIN(n->inputs.count, scales);
  trm_import_embed_norm(n);
}
