/* Products and convolutions of integers, of quantised tensors and of 8-bit floats. */
#include "ops/neural/common.h"

enum { MATRICES, CONVOLUTION };

static trm_tensor *multiply(trm_builder *b, const trm_op *op, trm_tensor *x, trm_tensor *w,
                            trm_tensor *bias) {
  if (op->def->variant == MATRICES) return trm_matmul(b, x, w);
  return trm_emit(b, "Conv", TRM_LIST(x, w, bias), (trm_attrs){op->attrs, op->attr_count});
}

/* A scale or a zero point for a tensor of `rank`: one value, or a vector along `axis`. */
static trm_tensor *parameter(trm_builder *b, trm_tensor *x, trm_dtype dtype, int axis, int rank) {
  x = trm_cast(b, x, dtype);
  if (trm_elements(x) == 1) return trm_reshape(b, x, 0, NULL);
  return x->type.rank == 1 ? trm_laid_along(b, x, trm_axis(axis, rank), rank) : x;
}

static trm_tensor *centred(trm_builder *b, trm_tensor *x, trm_tensor *zero, int axis) {
  x = trm_cast(b, x, trm_is_float(x->type.dtype) ? TRM_FLOAT32 : TRM_INT32);
  return zero ? trm_sub(b, x, parameter(b, zero, x->type.dtype, axis, x->type.rank)) : x;
}

static trm_tensor *multiply_centred(trm_builder *b, const trm_op *op, trm_tensor *const x[2],
                                    trm_tensor *const w[2], trm_tensor *bias) {
  bool convolves = op->def->variant == CONVOLUTION;
  return multiply(b, op, centred(b, x[0], x[1], convolves ? 1 : -2),
                  centred(b, w[0], w[1], convolves ? 0 : -1), bias);
}

static void expand_integer(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x[] = {op->inputs.at[0], trm_input(op, 2)},
             *w[] = {op->inputs.at[1], trm_input(op, 3)};
  trm_require_integer(x[0], "the first operand");
  out[0] = multiply_centred(b, op, x, w, NULL);
}

static void expand_quantised(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor **in = op->inputs.at, *x[] = {in[0], in[2]}, *w[] = {in[3], in[5]};
  trm_tensor *y = trm_cast(b, multiply_centred(b, op, x, w, trm_input(op, 8)), TRM_FLOAT32);
  int rank = y->type.rank;
  trm_tensor *scale =
      trm_mul(b, parameter(b, in[1], TRM_FLOAT32, -2, rank),
              parameter(b, in[4], TRM_FLOAT32, op->def->variant == CONVOLUTION ? 1 : -1, rank));
  y = trm_mul(b, y, trm_div(b, scale, parameter(b, in[6], TRM_FLOAT32, -2, rank)));
  trm_dtype dtype = in[7]->type.dtype;
  trm_tensor *zero = parameter(b, in[7], TRM_FLOAT32, -2, rank);
  out[0] = trm_is_float(dtype) ? trm_cast(b, trm_add(b, y, zero), dtype)
                               : trm_round_into(b, y, zero, dtype);
}

static void expand_pow2_scaled(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor **in = op->inputs.at;
  for (int i = 0; i < 2; i++)
    TRM_REQUIRE(trm_is_float(in[i]->type.dtype) && trm_dtype_size(in[i]->type.dtype) == 1,
                "input %d must hold 8-bit floats, but is %s", i, trm_show(&in[i]->type).text);
  trm_require_integer(in[2], "the scale");
  trm_require_rank(in[2], "the scale", 0, 0);
  trm_tensor *y = multiply(b, op, trm_widen(b, in[0]), trm_widen(b, in[1]), NULL);
  trm_tensor *scale = trm_binary(b, TRM_POW, trm_like(b, y, 2), trm_cast_like(b, in[2], y));
  out[0] = trm_cast(b, trm_mul(b, y, scale), TRM_FLOAT16);
}

#define WINDOW "auto_pad dilations group kernel_shape pads strides"

const trm_op_def trm_scaled_products_ops[] = {
    {"MatMulInteger", 2, 4, NULL, TRM_OP_STOPS_GRADIENT | TRM_OP_SYMBOLIC, expand_integer,
     .variant = MATRICES},
    {"ConvInteger", 2, 4, WINDOW, TRM_OP_STOPS_GRADIENT | TRM_OP_SYMBOLIC, expand_integer,
     .variant = CONVOLUTION},
    {"QLinearMatMul", 8, 8, NULL, TRM_OP_STOPS_GRADIENT | TRM_OP_SYMBOLIC, expand_quantised,
     .variant = MATRICES},
    {"QLinearConv", 8, 9, WINDOW, TRM_OP_STOPS_GRADIENT | TRM_OP_SYMBOLIC, expand_quantised,
     .variant = CONVOLUTION},
    {"MatMulPow2Scaled", 3, 3, NULL, 0, expand_pow2_scaled, .variant = MATRICES},
    {"ConvPow2Scaled", 3, 3, WINDOW, 0, expand_pow2_scaled, .variant = CONVOLUTION},
    {0},
};
