/* What several op families share. Each is defined in the family that it belongs to. */
#ifndef TRM_OPS_COMMON_H
#define TRM_OPS_COMMON_H

#include <inttypes.h>

#include "ops/primitive/range.h"

/* Whether the value of `x` is known while compiling. */
static inline bool trm_is_known(const trm_tensor *x) {
  return x->data && x->kind != TRM_TENSOR_VARIABLE;
}

static inline void trm_require_float(const trm_tensor *x) {
  TRM_REQUIRE(trm_is_float(x->type.dtype), "needs floating-point numbers, but has %s",
              trm_show(&x->type).text);
}

/* `x`, which must have one element, at rank 0. */
static inline trm_tensor *trm_single(trm_builder *b, trm_tensor *x, const char *role) {
  TRM_REQUIRE(trm_elements(x) == 1, "'%s' must have one element, but is %s", role,
              trm_show(&x->type).text);
  return trm_reshape(b, x, 0, NULL);
}

/* The one element of a tensor that must be known while compiling; `fallback` if it is NULL. */
static inline int64_t trm_known_int(trm_builder *b, trm_tensor *x, const char *role,
                                    int64_t fallback) {
  return x ? trm_known_ints(trm_single(b, x, role), role).at[0] : fallback;
}

static inline trm_size trm_known_size(trm_builder *b, trm_tensor *x, const char *role) {
  return trm_known_sizes(trm_single(b, x, role), role).at[0];
}

static inline int64_t trm_required_int(const trm_op *op, const char *name) {
  trm_attr_require(op, name);
  return trm_attr_int(op, name, 0);
}

static inline trm_ints trm_required_ints(const trm_op *op, const char *name) {
  trm_attr_require(op, name);
  return trm_attr_ints(op, name);
}

static inline trm_dtype trm_attr_dtype(const trm_op *op, const char *name, trm_dtype fallback) {
  int64_t code = trm_attr_int(op, name, fallback);
  if (code < 0 || code > INT16_MAX || !trm_dtype_size((trm_dtype)code))
    trm_raise(TRM_UNSUPPORTED, "element type %" PRId64 " ('%s') is not supported", code, name);
  return (trm_dtype)code;
}

/* `x` as a value that passes no gradient. */
static inline trm_tensor *trm_detach(trm_builder *b, trm_tensor *x) {
  return trm_emit(b, "Detach", TRM_LIST(x), TRM_NO_ATTRS);
}

/* `x` where the condition holds, else zero. */
static inline trm_tensor *trm_masked(trm_builder *b, trm_tensor *condition, trm_tensor *x) {
  return trm_select(b, condition, x, trm_like(b, x, 0));
}

static inline trm_tensor *trm_exceeds(trm_builder *b, trm_tensor *x, double limit) {
  return trm_binary(b, TRM_LT, trm_like(b, x, limit), x);
}

static inline trm_tensor *trm_is_finite(trm_builder *b, trm_tensor *x) {
  return trm_with(b, TRM_LT, trm_unary(b, TRM_ABS, trm_widen(b, x)), __builtin_inf());
}

/* Keeps NaN, and passes the gradient at both limits. */
static inline trm_tensor *trm_clamp(trm_builder *b, trm_tensor *x, double low, double high) {
  x = trm_select(b, trm_with(b, TRM_LT, x, low), trm_like(b, x, low), x);
  return trm_select(b, trm_exceeds(b, x, high), trm_like(b, x, high), x);
}

/* The remainder with the divisor's sign. */
trm_tensor *trm_floor_mod(trm_builder *b, trm_tensor *x, trm_tensor *y);
/* Like trm_cast, but what is too large for an 8-bit float becomes its largest value, not NaN. */
trm_tensor *trm_saturating_cast(trm_builder *b, trm_tensor *x, trm_dtype dtype);
trm_tensor *trm_reverse(trm_builder *b, trm_tensor *x, unsigned axes);
/* Indices of any integer type, as int32 or int64. */
trm_tensor *trm_signed_indices(trm_builder *b, trm_tensor *indices);
/* The vector `x` along `axis` of a tensor of this rank, ready to broadcast. */
trm_tensor *trm_along(trm_builder *b, trm_tensor *x, int axis, int rank);

#endif
