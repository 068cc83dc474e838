/* Weights of a few bits, in blocks that each have a scale. The adapters only spell out the
 * decoding: the compiler recognises it, and leaves the weights packed. */
#include "onnx/microsoft/words.h"

static int64_t take_bits(trm_node *n) {
  int64_t bits = trm_take_int(n, "bits", 4);
  if (bits != 2 && bits != 4 && bits != 8)
    trm_raise(TRM_UNSUPPORTED,
              "attribute 'bits' is %" PRId64 ", but only 2, 4 and 8 are implemented", bits);
  return bits;
}

static trm_tensor *middle_code(trm_node *n, trm_dtype dtype, int64_t bits) {
  return trm_number(n->b, dtype, 1 << (bits - 1));
}

/* `x`, rounded to 8 bits in blocks along its last axis, each by its own largest magnitude. */
static trm_tensor *round_to_bytes(trm_node *n, trm_tensor *x, int64_t block) {
  const trm_type *type = &x->type;
  trm_tensor *blocks = RESHAPE(x, trm_size_product(type->dims, type->rank - 1),
                               trm_hint(type->dims[type->rank - 1]) / block, block);
  trm_tensor *largest = OP("ReduceMax", OP("Abs", blocks), trm_int_vector(n->b, TRM_DIMS(2)));
  trm_tensor *top = trm_number(n->b, TRM_FLOAT32, INT8_MAX),
             *zero = trm_number(n->b, TRM_FLOAT32, 0);
  trm_tensor *factor = OP("Div", top, OP("Where", OP("Equal", largest, zero), top, largest));
  trm_tensor *codes = OP_WITH(TRM_ATTRS(TRM_INT("output_dtype", TRM_INT8)), "QuantizeLinear",
                              OP("Mul", blocks, factor), trm_number(n->b, TRM_FLOAT32, 1));
  trm_tensor *y = OP("Mul", trm_emit_cast(n->b, codes, TRM_FLOAT32), OP("Div", largest, top));
  return trm_emit_reshape(n->b, y, type->rank, type->dims);
}

void trm_import_block_product(trm_node *n) {
  enum { A, B, SCALES, ZEROS, GROUPS, BIAS, BYTE_ACCURACY = 4 };
  trm_refuse_inputs(n, BIAS + 1, "");
  trm_refuse_setting(n, "weight_prepacked", 0);
  int64_t depth = trm_take_count(n, "K"), columns = trm_take_count(n, "N"),
          block = trm_take_count(n, "block_size");
  int64_t bits = take_bits(n), blocks = trm_ceil_div(depth, block), padded = blocks * block;
  trm_tensor *x = trm_ranked_operand(n, A, "A", 1, TRM_MAX_RANK),
             *groups = trm_optional_operand(n, GROUPS);
  trm_dtype dtype = x->type.dtype;
  TRM_REQUIRE(trm_size_eq(x->type.dims[x->type.rank - 1], depth), "%s does not fit K = %" PRId64,
              trm_show(&x->type).text, depth);

  trm_tensor *bytes = RESHAPE(trm_operand(n, B), columns, blocks, trm_ceil_div(block * bits, 8));
  trm_tensor *codes = trm_emit_cast(n->b, trm_emit_unpack(n->b, bytes, bits, block), TRM_FLOAT32);
  trm_tensor *zeros = trm_optional_operand(n, ZEROS);
  if (zeros && zeros->type.dtype == TRM_UINT8)
    zeros = trm_emit_unpack(n->b, RESHAPE(zeros, columns, trm_ceil_div(blocks * bits, 8)), bits,
                            blocks);
  trm_tensor *parameters[] = {trm_operand(n, SCALES), zeros};
  for (int i = 0; i < TRM_COUNT(parameters) && parameters[i]; i++) {
    parameters[i] = RESHAPE(trm_emit_cast(n->b, parameters[i], TRM_FLOAT32), columns, blocks, 1);
    if (!groups) continue; /* Otherwise each row of the weights says which block it belongs to. */
    trm_tensor *indices = trm_emit_pad(n->b, RESHAPE(groups, trm_elements(groups)), 0, padded);
    parameters[i] =
        RESHAPE(OP_WITH(TRM_ATTRS(TRM_INT("axis", 1)), "Gather", parameters[i], indices), columns,
                blocks, block);
  }
  trm_tensor *w =
      OP("Mul", OP("Sub", codes, zeros ? parameters[1] : middle_code(n, TRM_FLOAT32, bits)),
         parameters[0]);

  x = trm_emit_pad(n->b, trm_emit_widened(n->b, x), x->type.rank - 1, padded);
  /* The level is the least accuracy that will do. Bytes pay only beside 4-bit weights. */
  if (trm_take_int(n, "accuracy_level", 0) == BYTE_ACCURACY && bits <= 4 && !groups &&
      !n->import->options.training)
    x = round_to_bytes(n, x, block);
  trm_tensor *y = OP("MatMul", x, TRANSPOSE(RESHAPE(w, columns, padded), 1, 0));
  y = trm_emit_sum(n->b, y, trm_emit_widened(n->b, trm_optional_operand(n, BIAS)));
  trm_finish_node(n, TRM_LIST(trm_emit_cast(n->b, y, dtype)));
}

/* Codes in uint8 are packed along the last axis, as are their zero points. */
void trm_import_block_gather(trm_node *n) {
  enum { DATA, INDICES, SCALES, ZEROS };
  trm_refuse_inputs(n, ZEROS + 1, "");
  trm_tensor *codes = trm_ranked_operand(n, DATA, "data", 1, TRM_MAX_RANK),
             *zeros = trm_optional_operand(n, ZEROS);
  int rank = codes->type.rank;
  trm_tensor *scales = trm_ranked_operand(n, SCALES, "scales", rank, rank);
  int64_t bits = take_bits(n), block = trm_take_int(n, "block_size", 128);
  if (codes->type.dtype == TRM_UINT8) {
    codes =
        trm_emit_unpack(n->b, codes, bits, trm_size_fix(codes->type.dims[rank - 1]) * (8 / bits));
    zeros = zeros ? trm_emit_unpack(n->b, zeros, bits, trm_size_fix(scales->type.dims[rank - 1]))
                  : middle_code(n, TRM_UINT8, bits);
  }
  int64_t quantised_axis = trm_take_int(n, "quantize_axis", 1),
          gathered_axis = trm_take_int(n, "gather_axis", 0);
  trm_tensor *table =
      OP_WITH(TRM_ATTRS(TRM_INT("axis", quantised_axis), TRM_INT("block_size", block)),
              "DequantizeLinear", codes, scales, zeros);
  trm_finish_node(n, TRM_LIST(OP_WITH(TRM_ATTRS(TRM_INT("axis", gathered_axis)), "Gather", table,
                                      trm_operand(n, INDICES))));
}
