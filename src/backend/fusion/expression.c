#include "backend/fusion/expression.h"

#include <inttypes.h>

#include "base/error.h"
#include "base/text.h"

#define FORMAT(...) trm_format(trm_scratch(), __VA_ARGS__)

const char *trm_c_stored_type(trm_dtype dtype) {
  bool is_signed = !trm_is_float(dtype) && !trm_is_unsigned(dtype);
  return FORMAT("%c%zu",
                is_signed                                      ? 'i'
                : trm_is_float(dtype) && !trm_is_narrow(dtype) ? 'f'
                                                               : 'u',
                8 * trm_dtype_size(dtype));
}

/* A bool as wide as a float keeps all lanes of a vector busy. */
const char *trm_c_type(trm_dtype dtype) {
  return dtype == TRM_BOOL ? "i32" : trm_c_stored_type(dtype);
}

const char *trm_c_literal(trm_dtype dtype, trm_scalar value) {
  uint64_t bits = 0;
  trm_store(dtype, &bits, 0, value);
  if (dtype == TRM_FLOAT32) return FORMAT("trm_bits_float(0x%" PRIx64 "U)", bits);
  if (dtype == TRM_FLOAT64) return FORMAT("TRM_PUN(u64, f64, 0x%" PRIx64 "U)", bits);
  return FORMAT("(%s)0x%" PRIx64 "U", trm_c_type(dtype), bits);
}

static const char *cast(trm_dtype from, trm_dtype to, const char *x) {
  if (trm_is_narrow(from) || trm_is_nibble(from))
    return FORMAT("trm_from_%s(%s)", trm_dtype_name(from), x);
  if (trm_is_narrow(to) || trm_is_nibble(to)) return FORMAT("trm_to_%s(%s)", trm_dtype_name(to), x);
  if (!trm_is_float(from) || trm_is_float(to) || to == TRM_BOOL) return x;
  const char *range = to == TRM_UINT64                      ? "_unsigned64"
                      : to == TRM_INT64 || to == TRM_UINT32 ? "64"
                                                            : "32";
  return FORMAT("trm_saturate%s(%s)", range, x);
}

static const char *substitute(const char *pattern, trm_dtype dtype, const char *const *operands) {
  trm_text text = {.arena = trm_scratch()};
  for (const char *at = pattern; *at; at++) {
    if (*at != '$')
      trm_append(&text, "%c", *at);
    else if (*++at == 'f')
      trm_append(&text, "%s", dtype == TRM_FLOAT32 ? "f" : "");
    else if (*at == 'b')
      trm_append(&text, "%zu", 8 * trm_dtype_size(dtype));
    else
      trm_append(&text, "%s", operands[*at - '0']);
  }
  return trm_text_chars(&text);
}

const char *trm_c_apply(trm_fn fn, trm_dtype from, trm_dtype to, const char *const *operands) {
  const trm_function *function = trm_function_of(fn);
  if (fn == TRM_BITCAST)
    return FORMAT("TRM_PUN(%s, %s, %s)", trm_c_stored_type(from), trm_c_stored_type(to),
                  operands[0]);
  const char *code = fn == TRM_CAST ? cast(from, to, operands[0])
                                    : substitute(trm_is_float(from) ? function->float_code
                                                                    : function->integer_code,
                                                 from, operands);
  bool stays_bool = function->gives_bool || fn == TRM_AND || fn == TRM_OR || fn == TRM_XOR ||
                    fn == TRM_SELECT || fn == TRM_SET;
  return to == TRM_BOOL && !stays_bool ? FORMAT("(%s) != 0", code) : code;
}
