#include <math.h>

#include "base/bits.h"
#include "ops/primitive/gradients.h"

static void print(trm_text *text, const trm_op *op) {
  trm_append(text, " %s", trm_function_of(trm_fn_of(op))->name);
}

static bool may_overwrite(const trm_op *op, int output, int input) {
  (void)op, (void)output, (void)input;
  return true;
}

/* Integer division rounds towards zero. */
static trm_size quotient(trm_size x, trm_size y) {
  trm_size magnitude = trm_size_div(trm_size_abs(x), trm_size_abs(y));
  return trm_size_lt(x, 0) == trm_size_lt(y, 0) ? magnitude : trm_size_neg(magnitude);
}

bool trm_apply_to_sizes(trm_fn fn, trm_size x, trm_size y, trm_size *out) {
  switch (fn) {
  case TRM_EQ: *out = trm_size_eq(x, y); return true;
  case TRM_NE: *out = !trm_size_eq(x, y); return true;
  case TRM_LT: *out = trm_size_lt(x, y); return true;
  case TRM_LE: *out = trm_size_le(x, y); return true;
  case TRM_MINIMUM: *out = trm_size_min(x, y); return true;
  case TRM_MAXIMUM: *out = trm_size_max(x, y); return true;
  default: break;
  }
  /* Arithmetic that may wrap round is left to the run. */
  double left = fabs((double)trm_hint(x)), right = fabs((double)trm_hint(y));
  if (fmax(fmax(left, right), fn == TRM_MUL ? left * right : 0) > (double)TRM_MAX_ELEMENTS)
    return false;
  if ((fn == TRM_DIV || fn == TRM_REM) && trm_size_eq(y, 0)) return false;
  switch (fn) {
  case TRM_NEG: *out = trm_size_neg(x); return true;
  case TRM_ABS: *out = trm_size_abs(x); return true;
  case TRM_ADD: *out = trm_size_add(x, y); return true;
  case TRM_SUB: *out = trm_size_sub(x, y); return true;
  case TRM_MUL: *out = trm_size_mul(x, y); return true;
  case TRM_DIV: *out = quotient(x, y); return true;
  case TRM_REM: *out = trm_size_sub(x, trm_size_mul(quotient(x, y), y)); return true;
  default: return false;
  }
}

static bool fold_sizes(const trm_op *op, const trm_size *const *in, trm_size *out) {
  trm_fn fn = trm_fn_of(op);
  const trm_type *result = &op->outputs.at[0]->type;
  if (fn != TRM_CAST && trm_is_float(op->inputs.at[0]->type.dtype)) return false;
  /* Each comparison may be a guard. That suits a shape, but not a mask over positions. */
  if (trm_type_elements(result) > 2 * (int64_t)TRM_MAX_RANK) return false;
  for (int64_t i = 0; i < trm_type_elements(result); i++) {
    if (fn == TRM_SELECT)
      out[i] = in[in[0][i] ? 1 : 2][i];
    else if (fn == TRM_CAST)
      out[i] = result->dtype == TRM_BOOL ? !trm_size_eq(in[0][i], 0) : in[0][i];
    else if (!trm_apply_to_sizes(fn, in[0][i], in[op->inputs.count - 1][i], &out[i]))
      return false;
  }
  return true;
}

const trm_op_def trm_map_def = {"Map",
                                .fold_sizes = fold_sizes,
                                .may_overwrite = may_overwrite,
                                .flags = TRM_OP_ELEMENTWISE,
                                .routine = &trm_map_routine,
                                .print = print,
                                .gradient = trm_differentiate_map};

static trm_tensor *emit(trm_builder *b, trm_fn fn, trm_tensors operands, trm_dtype dtype) {
  trm_type result = operands.at[0]->type;
  for (int i = 1; i < operands.count; i++)
    result = trm_broadcast_type(&result, &operands.at[i]->type);
  result.dtype = dtype;
  trm_tensor *full[3];
  for (int i = 0; i < operands.count; i++) full[i] = trm_broadcast(b, operands.at[i], &result);
  return trm_emit_primitive(b, &trm_map_def, (trm_tensors){full, operands.count, 0},
                            &(trm_map_params){fn}, sizeof(trm_map_params), &result);
}

static void require_same_dtype(const trm_tensor *x, const trm_tensor *y) {
  TRM_REQUIRE(x->type.dtype == y->type.dtype, "operands %s and %s must have one element type",
              trm_show(&x->type).text, trm_show(&y->type).text);
}

trm_tensor *trm_select(trm_builder *b, trm_tensor *condition, trm_tensor *x, trm_tensor *y) {
  TRM_REQUIRE(condition->type.dtype == TRM_BOOL, "the condition must be bool, but is %s",
              trm_show(&condition->type).text);
  require_same_dtype(x, y);
  return emit(b, TRM_SELECT, TRM_LIST(condition, x, y), x->type.dtype);
}

trm_tensor *trm_cast(trm_builder *b, trm_tensor *x, trm_dtype dtype) {
  if (x->type.dtype == dtype) return x;
  if (x->type.dtype != TRM_INT32 && dtype != TRM_INT32 &&
      (trm_is_nibble(x->type.dtype) || trm_is_nibble(dtype)))
    return trm_cast(b, trm_cast(b, x, TRM_INT32), dtype);
  /* Narrow floats convert only to and from float32. */
  if (x->type.dtype != TRM_FLOAT32 && dtype != TRM_FLOAT32 &&
      (trm_is_narrow(x->type.dtype) || trm_is_narrow(dtype)))
    x = trm_cast(b, x, TRM_FLOAT32);
  return emit(b, TRM_CAST, TRM_LIST(x), dtype);
}

trm_tensor *trm_bitcast(trm_builder *b, trm_tensor *x, trm_dtype dtype) {
  if (x->type.dtype == dtype) return x;
  TRM_REQUIRE(trm_dtype_size(dtype) == trm_dtype_size(x->type.dtype) &&
                  trm_is_nibble(dtype) == trm_is_nibble(x->type.dtype),
              "cannot read the bits of %s as a type of another size", trm_show(&x->type).text);
  if (dtype == TRM_BOOL) return trm_cast(b, trm_bitcast(b, x, TRM_UINT8), TRM_BOOL);
  return emit(b, TRM_BITCAST, TRM_LIST(x), dtype);
}

trm_tensor *trm_widen(trm_builder *b, trm_tensor *x) {
  return trm_is_narrow(x->type.dtype) ? trm_cast(b, x, TRM_FLOAT32) : x;
}

void trm_require_defined(trm_fn fn, const trm_tensor *x) {
  const trm_function *function = trm_function_of(fn);
  TRM_REQUIRE(!trm_is_nibble(x->type.dtype) &&
                  (trm_is_float(x->type.dtype) ? function->float_code : function->integer_code),
              "%s is not defined on %s", function->name, trm_show(&x->type).text);
}

trm_tensor *trm_map(trm_builder *b, trm_fn fn, trm_tensors operands) {
  const trm_function *function = trm_function_of(fn);
  TRM_ASSERT(operands.count == function->arity && fn != TRM_CAST && fn != TRM_BITCAST);
  trm_tensor *x = operands.at[0], *wide[3];
  if (fn == TRM_SELECT) return trm_select(b, x, operands.at[1], operands.at[2]);
  trm_dtype dtype = x->type.dtype;
  trm_require_defined(fn, x);
  if (fn == TRM_NOT && dtype == TRM_BOOL) return trm_with(b, TRM_XOR, x, 1);
  TRM_ASSERT(operands.count > 0);
  for (int i = 0; i < operands.count; i++) {
    require_same_dtype(x, operands.at[i]);
    wide[i] = trm_widen(b, operands.at[i]);
  }
  trm_tensor *y = emit(b, fn, (trm_tensors){wide, operands.count, 0},
                       function->gives_bool ? TRM_BOOL : wide[0]->type.dtype);
  return function->gives_bool ? y : trm_cast(b, y, dtype);
}

trm_tensor *trm_unary(trm_builder *b, trm_fn fn, trm_tensor *x) {
  return trm_map(b, fn, TRM_LIST(x));
}

trm_tensor *trm_binary(trm_builder *b, trm_fn fn, trm_tensor *x, trm_tensor *y) {
  return trm_map(b, fn, TRM_LIST(x, y));
}

trm_tensor *trm_add(trm_builder *b, trm_tensor *x, trm_tensor *y) {
  return trm_binary(b, TRM_ADD, x, y);
}
trm_tensor *trm_sub(trm_builder *b, trm_tensor *x, trm_tensor *y) {
  return trm_binary(b, TRM_SUB, x, y);
}
trm_tensor *trm_mul(trm_builder *b, trm_tensor *x, trm_tensor *y) {
  return trm_binary(b, TRM_MUL, x, y);
}
trm_tensor *trm_div(trm_builder *b, trm_tensor *x, trm_tensor *y) {
  return trm_binary(b, TRM_DIV, x, y);
}

trm_tensor *trm_like(trm_builder *b, const trm_tensor *x, double value) {
  return trm_number(b, x->type.dtype, value);
}

trm_tensor *trm_with(trm_builder *b, trm_fn fn, trm_tensor *x, double y) {
  return trm_binary(b, fn, x, trm_like(b, x, y));
}

trm_tensor *trm_with_size(trm_builder *b, trm_fn fn, trm_tensor *x, trm_size y) {
  return trm_binary(b, fn, x, trm_size_scalar(b, x->type.dtype, y));
}

/* Read as integers, positive floats keep their order, so all after the sum is integer arithmetic.
 */
static trm_tensor *round_to_int32(trm_builder *b, trm_tensor *x, trm_tensor *zero) {
  trm_tensor *bits = trm_bitcast(b, trm_with(b, TRM_ADD, x, TRM_ROUNDING_SHIFTER), TRM_INT32);
  trm_tensor *origin = trm_like(b, bits, trm_float_bits(TRM_ROUNDING_SHIFTER));
  if (zero) origin = trm_sub(b, origin, trm_cast(b, zero, TRM_INT32));
  return trm_sub(b, trm_with(b, TRM_MAXIMUM, bits, 0), origin);
}

trm_tensor *trm_round_into(trm_builder *b, trm_tensor *x, trm_tensor *zero, trm_dtype dtype) {
  x = trm_widen(b, x);
  if (x->type.dtype == TRM_FLOAT32 && trm_dtype_size(dtype) < sizeof(int32_t)) {
    x = round_to_int32(b, x, zero);
  } else {
    x = trm_unary(b, TRM_ROUND, x);
    if (zero) x = trm_add(b, x, trm_cast(b, zero, x->type.dtype));
  }
  x = trm_with(b, TRM_MAXIMUM, x, trm_convert(trm_lowest(dtype), dtype, TRM_FLOAT64).f);
  return trm_cast(
      b, trm_with(b, TRM_MINIMUM, x, trm_convert(trm_highest(dtype), dtype, TRM_FLOAT64).f), dtype);
}
