/* Element types, tensor types, and single elements of any type. */
#ifndef TRM_BASE_TYPE_H
#define TRM_BASE_TYPE_H

#include "base/size.h"

/* No tensor has more elements than this, so sizes and offsets cannot overflow. */
#define TRM_MAX_ELEMENTS ((int64_t)1 << 44)
/* The largest float16, and the least number that rounds to its infinity. */
#define TRM_FLOAT16_MAX 65504.0
#define TRM_FLOAT16_OVERFLOW 65520.0

bool trm_is_float(trm_dtype dtype);
/* Floats below 32 bits: stored as they are, computed on as float32. */
bool trm_is_narrow(trm_dtype dtype);
/* 4-bit integers: they are moved, and cast to and from int32, but nothing computes on them. */
static inline bool trm_is_nibble(trm_dtype dtype) {
  return dtype == TRM_INT4 || dtype == TRM_UINT4;
}
/* Bool counts as unsigned. */
bool trm_is_unsigned(trm_dtype dtype);

/* Checks rank, sizes and dtype, and zeroes the unused dims. A symbolic size that it leaves is never
 * 0 or 1, so `==` tells those. */
trm_type trm_type_of(trm_dtype dtype, int rank, const int64_t *dims);
/* Whether they are alike for all values of the symbols. */
bool trm_same_shape(const trm_type *a, const trm_type *b);
bool trm_same_type(const trm_type *a, const trm_type *b);
/* For operands that must be alike: whether they are for these values, with guards. */
bool trm_shapes_agree(const trm_type *a, const trm_type *b);
bool trm_types_agree(const trm_type *a, const trm_type *b);
static inline bool trm_is_symbolic_type(const trm_type *type) {
  return trm_holds_symbols(type->dims, (size_t)type->rank * sizeof *type->dims);
}
/* Unlike trm_type_bytes, which gives a number, it adds no guard. */
trm_size trm_size_in_bytes(const trm_type *type);

/* For messages: `trm_show(&type).text` is "float32[2,3]". */
typedef struct trm_shown {
  char text[288];
} trm_shown;
trm_shown trm_show(const trm_type *type);

/* One element: `f` for floats, `i` (or `u`) for integers and bool. */
typedef union trm_scalar {
  double f;
  int64_t i;
  uint64_t u;
} trm_scalar;

/* `data` need not be aligned. A store rounds or wraps to the type. */
trm_scalar trm_load(trm_dtype dtype, const void *data, int64_t index);
void trm_store(trm_dtype dtype, void *data, int64_t index, trm_scalar value);
trm_scalar trm_convert(trm_scalar value, trm_dtype from, trm_dtype to);
/* The ends of the type's range; infinite for floats. */
trm_scalar trm_lowest(trm_dtype dtype);
trm_scalar trm_highest(trm_dtype dtype);

#endif
