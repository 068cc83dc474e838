/* The scalar functions that Map applies and that Reduce, Scan, Scatter and Place combine with. */
#ifndef TRM_BASE_FUNCTIONS_H
#define TRM_BASE_FUNCTIONS_H

#include "base/type.h"

typedef enum trm_fn {
  TRM_SET, /* The second operand: as a combiner, "overwrite". */
  TRM_CAST,
  TRM_BITCAST,
  TRM_SELECT,
  TRM_HASH, /* Threefry of two key words and a counter, all uint32. */
  TRM_NEG,
  TRM_ABS,
  TRM_FLOOR,
  TRM_CEIL,
  TRM_ROUND, /* Ties to even. */
  TRM_TRUNC,
  TRM_SQRT,
  TRM_EXP,
  TRM_EXP2,
  TRM_EXPM1,
  TRM_LOG,
  TRM_LOG2,
  TRM_LOG1P,
  TRM_SIN,
  TRM_COS,
  TRM_TAN,
  TRM_ASIN,
  TRM_ACOS,
  TRM_ATAN,
  TRM_SINH,
  TRM_COSH,
  TRM_TANH,
  TRM_ASINH,
  TRM_ACOSH,
  TRM_ATANH,
  TRM_ERF,
  TRM_ERFC,
  TRM_ERFINV,
  TRM_LGAMMA,
  TRM_SIGMOID,
  TRM_ADD,
  TRM_SUB,
  TRM_MUL,
  TRM_DIV, /* Integers: toward zero, and 0 for a zero divisor. */
  TRM_REM, /* With the dividend's sign, as fmod. */
  TRM_POW,
  TRM_ATAN2,
  TRM_MAXIMUM, /* Both keep NaN. */
  TRM_MINIMUM,
  TRM_EQ,
  TRM_NE,
  TRM_LT,
  TRM_LE,
  TRM_NOT, /* These four are bitwise on integers and logical on bool. */
  TRM_AND,
  TRM_OR,
  TRM_XOR,
  TRM_SHL,
  TRM_SHR,
} trm_fn;

typedef struct trm_function {
  const char *name;
  int arity;
  bool gives_bool;
  int cost; /* Roughly, vector instructions. */
  /* C expressions for generated code, NULL where the function does not apply. $0 to $2 are the
   * operands, $f is "f" for float32 and $b the number of bits. */
  const char *float_code, *integer_code;
  /* The reference results. Bool and the unsigned types below 64 bits count as signed. */
  double (*on_floats)(double a, double b);
  int64_t (*on_signed)(int64_t a, int64_t b);
  uint64_t (*on_unsigned)(uint64_t a, uint64_t b); /* NULL if it agrees with `on_signed`. */
} trm_function;

const trm_function *trm_function_of(trm_fn fn);
/* A function of one or two operands of `dtype`, before its result is rounded or wrapped. */
trm_scalar trm_apply(trm_fn fn, trm_dtype dtype, trm_scalar a, trm_scalar b);
/* out[at] = fn(out[at], in[from]). */
void trm_combine(trm_fn fn, trm_dtype dtype, void *out, int64_t at, const void *in, int64_t from);
/* What reducing no elements gives. */
trm_scalar trm_identity(trm_fn fn, trm_dtype dtype);

#endif
