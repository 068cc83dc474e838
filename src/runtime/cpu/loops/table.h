/* Defines the list named LOOPS. Each loop computes what generated code does: see base/functions.c.
 */
#include "base/elementary.h"
#include "runtime/cpu/loops.h"

typedef float FLOAT32_lane;
typedef double FLOAT64_lane;
typedef int32_t INT32_lane, BOOL_lane, INT8_lane, UINT8_lane;
typedef uint32_t UINT32_lane, FLOAT16_lane, BFLOAT16_lane;
typedef int64_t INT64_lane;

/* clang-format off */
#define ORDER(X, T) \
  X(MAXIMUM, T, T, (b >= a) | (b != b) ? b : a) X(MINIMUM, T, T, (b <= a) | (b != b) ? b : a) \
  X(EQ, T, BOOL, a == b) X(NE, T, BOOL, a != b) X(LT, T, BOOL, a < b) X(LE, T, BOOL, a <= b)
#define NUMBERS(X, T) \
  X(NEG, T, T, -a) X(ADD, T, T, a + b) X(SUB, T, T, a - b) X(MUL, T, T, (a) * (b)) ORDER(X, T) \
  X(CAST, T, BOOL, a != 0)
#define INTEGERS(X, T, bits) \
  NUMBERS(X, T) X(AND, T, T, (a) & (b)) X(OR, T, T, a | b) X(XOR, T, T, a ^ b) \
  X(SHL, T, T, (uint64_t)b < (bits) ? (T##_lane)((uint##bits##_t)a << b) : 0) \
  X(CAST, T, FLOAT32, (float)a) X(CAST, T, FLOAT64, (double)a)
#define FLOATS(X, T, f) \
  NUMBERS(X, T) X(DIV, T, T, a / b) X(ABS, T, T, __builtin_fabs##f(a)) \
  X(SQRT, T, T, __builtin_sqrt##f(a)) X(EXP, T, T, trm_exp##f(a)) X(LOG, T, T, trm_log##f(a)) \
  X(SIGMOID, T, T, trm_sigmoid##f(a)) X(CAST, T, INT32, trm_saturate32(a))
#define SINGLE(X, fn, expression) X(fn, FLOAT32, FLOAT32, expression)

#define EACH_LOOP(X) \
  FLOATS(X, FLOAT32, f) FLOATS(X, FLOAT64, ) \
  INTEGERS(X, INT32, 32) INTEGERS(X, UINT32, 32) INTEGERS(X, INT64, 64) \
  SINGLE(X, FLOOR, __builtin_floorf(a)) SINGLE(X, CEIL, __builtin_ceilf(a)) \
  SINGLE(X, ROUND, __builtin_rintf(a)) SINGLE(X, TRUNC, __builtin_truncf(a)) \
  SINGLE(X, EXPM1, trm_expm1f(a)) SINGLE(X, LOG1P, trm_log1pf(a)) SINGLE(X, TANH, trm_tanhf(a)) \
  SINGLE(X, SIN, trm_sinf(a)) SINGLE(X, COS, trm_cosf(a)) SINGLE(X, TAN, trm_tanf(a)) \
  SINGLE(X, ASIN, trm_asinf(a)) SINGLE(X, ACOS, trm_acosf(a)) SINGLE(X, ATAN, trm_atanf(a)) \
  SINGLE(X, SINH, trm_sinhf(a)) SINGLE(X, COSH, trm_coshf(a)) SINGLE(X, ASINH, trm_asinhf(a)) \
  SINGLE(X, ACOSH, trm_acoshf(a)) SINGLE(X, ATANH, trm_atanhf(a)) SINGLE(X, ERF, trm_erff(a)) \
  SINGLE(X, ERFC, trm_erfcf(a)) SINGLE(X, REM, trm_fmodf(a, b)) SINGLE(X, POW, trm_powf(a, b)) \
  SINGLE(X, EXP2, trm_exp2f(a)) SINGLE(X, LOG2, trm_log2f(a)) SINGLE(X, ERFINV, trm_erfinvf(a)) \
  SINGLE(X, ATAN2, trm_atan2f(a, b)) SINGLE(X, LGAMMA, trm_lgammaf(a)) \
  X(SELECT, INT32, INT32, condition ? b : c) X(SELECT, INT64, INT64, condition ? b : c) \
  X(HASH, UINT32, UINT32, trm_threefry(a, b, c)) X(SHR, UINT32, UINT32, b < 32 ? a >> b : 0) \
  X(SHR, INT32, INT32, a >> ((uint32_t)b < 32 ? b : 31)) \
  X(CAST, FLOAT32, FLOAT64, a) X(CAST, FLOAT64, FLOAT32, (float)a) \
  X(CAST, INT32, INT64, a) X(CAST, UINT32, INT64, a) X(CAST, INT64, INT32, (int32_t)a) \
  X(CAST, INT32, INT8, (int8_t)a) X(CAST, INT32, UINT8, (uint8_t)a) \
  X(CAST, FLOAT16, FLOAT32, trm_from_float16(a)) X(CAST, FLOAT32, FLOAT16, trm_to_float16(a)) \
  X(CAST, BFLOAT16, FLOAT32, trm_from_bfloat16(a)) X(CAST, FLOAT32, BFLOAT16, trm_to_bfloat16(a))
/* clang-format on */

#define DEFINE(fn, from, to, expression)                                                       \
  static void fn##_##from##_##to(const trm_lanes *lanes, int64_t rows, int64_t groups) {       \
    typedef from##_lane operand __attribute__((aligned(1), may_alias));                        \
    typedef to##_lane result __attribute__((aligned(1), may_alias));                           \
    const trm_lanes y = lanes[0], u = lanes[1], v = lanes[2], w = lanes[3];                    \
    for (int64_t row = 0; row < rows; row++) {                                                 \
      char *out = y.at + row * y.row_step, *first = u.at + row * u.row_step,                   \
           *second = v.at + row * v.row_step, *third = w.at + row * w.row_step;                \
      for (int64_t left = groups; left--; out += y.group_step, first += u.group_step,          \
                   second += v.group_step, third += w.group_step) {                            \
        _Pragma("omp simd") for (int i = 0; i < TRM_GROUP; i++) {                              \
          __attribute__((unused)) const int32_t condition = ((const loose_word *)first)[i];    \
          __attribute__((unused))                                                              \
          const from##_lane a = TRM_##fn == TRM_SELECT ? 0 : ((const operand *)first)[i],      \
                            b = ((const operand *)second)[i], c = ((const operand *)third)[i]; \
          ((result *)out)[i] = (expression);                                                   \
        }                                                                                      \
      }                                                                                        \
    }                                                                                          \
  }
#define LIST(fn, from, to, expression) {TRM_##fn, TRM_##from, TRM_##to, fn##_##from##_##to},

typedef int32_t loose_word __attribute__((aligned(1), may_alias));

/* NaN differs from itself, and small integers are extended by their sign. */
EACH_LOOP(DEFINE) /* NOLINT(misc-redundant-expression,bugprone-signed-char-misuse) */

const trm_loop LOOPS[] = {EACH_LOOP(LIST){0}};
