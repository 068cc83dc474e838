#include "base/functions.h"

#include <math.h>
#include <string.h>

#include "base/elementary.h"

#define FLOAT(name, result)                    \
  static double name##_f(double a, double b) { \
    (void)a, (void)b;                          \
    return result;                             \
  }
/* In unsigned arithmetic, so that overflow wraps. */
#define WRAPPING(name, result)                             \
  static int64_t name##_i(int64_t first, int64_t second) { \
    uint64_t a = (uint64_t)first, b = (uint64_t)second;    \
    (void)a, (void)b;                                      \
    return (int64_t)(result);                              \
  }
#define SIGNED(name, result)                      \
  static int64_t name##_i(int64_t a, int64_t b) { \
    (void)b;                                      \
    return result;                                \
  }
#define UNSIGNED(name, result)                       \
  static uint64_t name##_u(uint64_t a, uint64_t b) { \
    (void)b;                                         \
    return result;                                   \
  }

/* clang-format off */
FLOAT(set, b) WRAPPING(set, b)
FLOAT(neg, -a) WRAPPING(neg, -a)
FLOAT(abs, fabs(a)) WRAPPING(abs, first < 0 ? -a : a) UNSIGNED(abs, a)
FLOAT(floor, floor(a)) FLOAT(ceil, ceil(a)) FLOAT(round, rint(a)) FLOAT(trunc, trunc(a))
WRAPPING(whole, a)
FLOAT(sqrt, sqrt(a)) FLOAT(exp, exp(a)) FLOAT(expm1, expm1(a)) FLOAT(log, log(a))
FLOAT(log1p, log1p(a)) FLOAT(sin, sin(a)) FLOAT(cos, cos(a)) FLOAT(tan, tan(a))
FLOAT(asin, asin(a)) FLOAT(acos, acos(a)) FLOAT(atan, atan(a)) FLOAT(sinh, sinh(a))
FLOAT(cosh, cosh(a)) FLOAT(tanh, tanh(a)) FLOAT(asinh, asinh(a)) FLOAT(acosh, acosh(a))
FLOAT(atanh, atanh(a)) FLOAT(erf, erf(a)) FLOAT(erfc, erfc(a)) FLOAT(sigmoid, 1 / (1 + exp(-a)))
FLOAT(exp2, exp2(a)) FLOAT(log2, log2(a)) FLOAT(erfinv, trm_erfinv(a))
FLOAT(lgamma, lgamma_r(a, &(int){0}))
FLOAT(add, a + b) WRAPPING(add, a + b)
FLOAT(sub, a - b) WRAPPING(sub, a - b)
FLOAT(mul, (a) * (b)) WRAPPING(mul, (a) * (b))
FLOAT(div, a / b) SIGNED(div, b == -1 ? neg_i(a, 0) : b ? a / b : 0) UNSIGNED(div, b ? a / b : 0)
FLOAT(rem, fmod(a, b)) SIGNED(rem, b && b != -1 ? a % b : 0) UNSIGNED(rem, b ? a % b : 0)
FLOAT(pow, pow(a, b)) SIGNED(pow, trm_integer_power(a, b))
FLOAT(atan2, atan2(a, b))
FLOAT(max, a > b || isnan(a) ? a : b) SIGNED(max, a > b ? a : b) UNSIGNED(max, a > b ? a : b)
FLOAT(min, a < b || isnan(a) ? a : b) SIGNED(min, a < b ? a : b) UNSIGNED(min, a < b ? a : b)
FLOAT(eq, a == b) WRAPPING(eq, a == b)
FLOAT(ne, a != b) WRAPPING(ne, a != b)
FLOAT(lt, a < b) SIGNED(lt, a < b) UNSIGNED(lt, a < b)
FLOAT(le, a <= b) SIGNED(le, a <= b) UNSIGNED(le, a <= b)
WRAPPING(not, ~a) WRAPPING(and, (a) & (b)) WRAPPING(or, a | b) WRAPPING(xor, a ^ b)
WRAPPING(shl, b < 64 ? a << b : 0)
SIGNED(shr, a >> ((uint64_t)b < 64 ? b : 63)) UNSIGNED(shr, b < 64 ? a >> b : 0)

/* Generated code has its own vector form of these, in base/elementary.h. */
#define VECTOR(name, cost) {#name, 1, false, cost, "trm_" #name "$f($0)", NULL, name##_f, NULL, NULL}
#define WHOLE(name, builtin) {#name, 1, false, 1, "__builtin_" #builtin "$f($0)", "$0", name##_f, whole_i, NULL}

static const trm_function functions[] = {
  [TRM_SET] = {"set", 2, false, 0, "$1", "$1", set_f, set_i, NULL},
  [TRM_CAST] = {"cast", 1, false, 1, "", "", NULL, NULL, NULL},
  [TRM_BITCAST] = {"bitcast", 1, false, 0, "", "", NULL, NULL, NULL},
  [TRM_SELECT] = {"select", 3, false, 1, "$0 ? $1 : $2", "$0 ? $1 : $2", NULL, NULL, NULL},
  [TRM_HASH] = {"hash", 3, false, 40, NULL, "trm_threefry($0, $1, $2)", NULL, NULL, NULL},
  [TRM_NEG] = {"neg", 1, false, 1, "-$0", "-$0", neg_f, neg_i, NULL},
  [TRM_ABS] = {"abs", 1, false, 1, "__builtin_fabs$f($0)", "$0 < 0 ? -$0 : $0", abs_f, abs_i, abs_u},
  [TRM_FLOOR] = WHOLE(floor, floor), [TRM_CEIL] = WHOLE(ceil, ceil),
  [TRM_ROUND] = WHOLE(round, rint), [TRM_TRUNC] = WHOLE(trunc, trunc),
  [TRM_SQRT] = {"sqrt", 1, false, 10, "__builtin_sqrt$f($0)", NULL, sqrt_f, NULL, NULL},
  [TRM_EXP] = VECTOR(exp, 16), [TRM_LOG] = VECTOR(log, 24), [TRM_TANH] = VECTOR(tanh, 32),
  [TRM_ERF] = VECTOR(erf, 32), [TRM_SIGMOID] = VECTOR(sigmoid, 24),
  [TRM_EXPM1] = VECTOR(expm1, 20), [TRM_LOG1P] = VECTOR(log1p, 32), [TRM_ERFC] = VECTOR(erfc, 48),
  [TRM_EXP2] = VECTOR(exp2, 20), [TRM_LOG2] = VECTOR(log2, 24), [TRM_ERFINV] = VECTOR(erfinv, 48),
  [TRM_SIN] = VECTOR(sin, 48), [TRM_COS] = VECTOR(cos, 48), [TRM_TAN] = VECTOR(tan, 56),
  [TRM_ASIN] = VECTOR(asin, 24), [TRM_ACOS] = VECTOR(acos, 24), [TRM_ATAN] = VECTOR(atan, 24),
  [TRM_SINH] = VECTOR(sinh, 32), [TRM_COSH] = VECTOR(cosh, 24),
  [TRM_ASINH] = VECTOR(asinh, 56), [TRM_ACOSH] = VECTOR(acosh, 48), [TRM_ATANH] = VECTOR(atanh, 40),
  [TRM_LGAMMA] = VECTOR(lgamma, 200),
  [TRM_ADD] = {"add", 2, false, 1, "$0 + $1", "$0 + $1", add_f, add_i, NULL},
  [TRM_SUB] = {"sub", 2, false, 1, "$0 - $1", "$0 - $1", sub_f, sub_i, NULL},
  [TRM_MUL] = {"mul", 2, false, 1, "$0 * $1", "$0 * $1", mul_f, mul_i, NULL},
  [TRM_DIV] = {"div", 2, false, 6, "$0 / $1", "$1 == 0 ? 0 : $1 < 0 && $1 == -1 ? -$0 : $0 / $1", div_f, div_i, div_u},
  [TRM_REM] = {"rem", 2, false, 40, "trm_fmod$f($0, $1)", "$1 == 0 || ($1 < 0 && $1 == -1) ? 0 : $0 % $1", rem_f, rem_i, rem_u},
  [TRM_POW] = {"pow", 2, false, 100, "trm_pow$f($0, $1)", "trm_integer_power($0, $1)", pow_f, pow_i, NULL},
  [TRM_ATAN2] = {"atan2", 2, false, 32, "trm_atan2$f($0, $1)", NULL, atan2_f, NULL, NULL},
  [TRM_MAXIMUM] = {"max", 2, false, 2, "($1 >= $0) | ($1 != $1) ? $1 : $0", "$0 > $1 ? $0 : $1", max_f, max_i, max_u},
  [TRM_MINIMUM] = {"min", 2, false, 2, "($1 <= $0) | ($1 != $1) ? $1 : $0", "$0 < $1 ? $0 : $1", min_f, min_i, min_u},
  [TRM_EQ] = {"eq", 2, true, 1, "$0 == $1", "$0 == $1", eq_f, eq_i, NULL},
  [TRM_NE] = {"ne", 2, true, 1, "$0 != $1", "$0 != $1", ne_f, ne_i, NULL},
  [TRM_LT] = {"lt", 2, true, 1, "$0 < $1", "$0 < $1", lt_f, lt_i, lt_u},
  [TRM_LE] = {"le", 2, true, 1, "$0 <= $1", "$0 <= $1", le_f, le_i, le_u},
  [TRM_NOT] = {"not", 1, false, 1, NULL, "~$0", NULL, not_i, NULL},
  [TRM_AND] = {"and", 2, false, 1, NULL, "$0 & $1", NULL, and_i, NULL},
  [TRM_OR] = {"or", 2, false, 1, NULL, "$0 | $1", NULL, or_i, NULL},
  [TRM_XOR] = {"xor", 2, false, 1, NULL, "$0 ^ $1", NULL, xor_i, NULL},
  [TRM_SHL] = {"shl", 2, false, 2, NULL, "$1 >= 0 && $1 < $b ? $0 << $1 : 0", NULL, shl_i, NULL},
  [TRM_SHR] = {"shr", 2, false, 2, NULL, "$1 >= 0 && $1 < $b ? $0 >> $1 : -($0 < 0)", NULL, shr_i, shr_u},
};
/* clang-format on */

const trm_function *trm_function_of(trm_fn fn) { return &functions[fn]; }

trm_scalar trm_apply(trm_fn fn, trm_dtype dtype, trm_scalar a, trm_scalar b) {
  const trm_function *function = &functions[fn];
  if (trm_is_float(dtype)) {
    double result = function->on_floats(a.f, b.f);
    return function->gives_bool ? (trm_scalar){.i = result != 0} : (trm_scalar){.f = result};
  }
  if (dtype == TRM_UINT64 && function->on_unsigned)
    return (trm_scalar){.u = function->on_unsigned(a.u, b.u)};
  return (trm_scalar){.i = function->on_signed(a.i, b.i)};
}

trm_scalar trm_identity(trm_fn fn, trm_dtype dtype) {
  if (fn == TRM_MAXIMUM) return trm_lowest(dtype);
  if (fn == TRM_MINIMUM) return trm_highest(dtype);
  if (fn == TRM_AND) return trm_is_unsigned(dtype) ? trm_highest(dtype) : (trm_scalar){.i = -1};
  return trm_convert((trm_scalar){.i = fn == TRM_MUL}, TRM_INT64, dtype);
}

void trm_combine(trm_fn fn, trm_dtype dtype, void *out, int64_t at, const void *in, int64_t from) {
  int64_t size = (int64_t)trm_dtype_size(dtype);
  if (fn == TRM_SET)
    memcpy((char *)out + at * size, (const char *)in + from * size, (size_t)size);
  else
    trm_store(dtype, out, at,
              trm_apply(fn, dtype, trm_load(dtype, out, at), trm_load(dtype, in, from)));
}
