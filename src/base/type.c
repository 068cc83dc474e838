#include "base/type.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/bits.h"
#include "base/error.h"

typedef struct {
  const char *name;
  size_t size;
  char kind;
} dtype_facts;

static const dtype_facts *facts(trm_dtype dtype) {
  static const dtype_facts table[] = {
      [TRM_FLOAT32] = {"float32", 4, 'f'},
      [TRM_UINT8] = {"uint8", 1, 'u'},
      [TRM_INT8] = {"int8", 1, 'i'},
      [TRM_UINT16] = {"uint16", 2, 'u'},
      [TRM_INT16] = {"int16", 2, 'i'},
      [TRM_INT32] = {"int32", 4, 'i'},
      [TRM_INT64] = {"int64", 8, 'i'},
      [TRM_BOOL] = {"bool", 1, 'u'},
      [TRM_FLOAT16] = {"float16", 2, 'f'},
      [TRM_FLOAT64] = {"float64", 8, 'f'},
      [TRM_UINT32] = {"uint32", 4, 'u'},
      [TRM_UINT64] = {"uint64", 8, 'u'},
      [TRM_BFLOAT16] = {"bfloat16", 2, 'f'},
      [TRM_FLOAT8_E4M3FNUZ] = {"float8_e4m3fnuz", 1, 'f'},
      [TRM_FLOAT8_E5M2FNUZ] = {"float8_e5m2fnuz", 1, 'f'},
      [TRM_FLOAT8_E4M3FN] = {"float8_e4m3fn", 1, 'f'},
      [TRM_FLOAT8_E5M2] = {"float8_e5m2", 1, 'f'},
      [TRM_UINT4] = {"uint4", 1, 'u'},
      [TRM_INT4] = {"int4", 1, 'i'},
  };
  return &table[(unsigned)dtype < (unsigned)TRM_COUNT(table) ? dtype : 0];
}

const char *trm_dtype_name(trm_dtype dtype) { return facts(dtype)->name; }
size_t trm_dtype_size(trm_dtype dtype) { return facts(dtype)->size; }
bool trm_is_float(trm_dtype dtype) { return facts(dtype)->kind == 'f'; }
bool trm_is_narrow(trm_dtype dtype) { return trm_is_float(dtype) && facts(dtype)->size < 4; }
bool trm_is_unsigned(trm_dtype dtype) { return facts(dtype)->kind == 'u'; }

int64_t trm_type_elements(const trm_type *type) { return trm_size_product(type->dims, type->rank); }

trm_size trm_size_in_bytes(const trm_type *type) {
  return trm_size_mul(trm_type_elements(type), (int64_t)trm_dtype_size(type->dtype));
}

size_t trm_type_bytes(const trm_type *type) {
  trm_size bytes = trm_size_in_bytes(type);
  return (size_t)(trm_is_symbolic(bytes) ? trm_size_fix(bytes) : bytes);
}

static trm_size as_dimension(trm_size size) {
  if (!trm_is_symbolic(size)) return size;
  size = trm_size_settled(size);
  if (trm_hint(size) >= TRM_LEAST_SYMBOL)
    trm_size_le(TRM_LEAST_SYMBOL, size);
  else if (trm_size_eq(size, trm_hint(size)))
    return trm_hint(size);
  return size;
}

trm_type trm_type_of(trm_dtype dtype, int rank, const int64_t *dims) {
  if (!trm_dtype_name(dtype)) trm_raise(TRM_UNSUPPORTED, "element type %d is not supported", dtype);
  TRM_REQUIRE(rank >= 0 && rank <= TRM_MAX_RANK, "rank %d is outside the limit of 0 to %d", rank,
              TRM_MAX_RANK);
  trm_type type = {.dtype = dtype, .rank = rank};
  for (int i = 0; i < rank; i++) type.dims[i] = as_dimension(dims[i]);
  int64_t count = 1;
  for (int i = 0; i < rank; i++) {
    int64_t size = trm_hint(type.dims[i]);
    TRM_REQUIRE(size >= 0, "%s has a negative size", trm_show(&type).text);
    TRM_REQUIRE(size <= TRM_MAX_ELEMENTS / count, "%s is over the limit of 2^44 elements",
                trm_show(&type).text);
    count *= TRM_MAX(size, 1);
  }
  return type;
}

bool trm_same_shape(const trm_type *a, const trm_type *b) {
  for (int i = 0; i < a->rank && i < b->rank; i++)
    if (a->dims[i] != b->dims[i] && trm_size_settled(a->dims[i]) != trm_size_settled(b->dims[i]))
      return false;
  return a->rank == b->rank;
}

bool trm_shapes_agree(const trm_type *a, const trm_type *b) {
  for (int i = 0; i < a->rank && i < b->rank; i++)
    if (!trm_size_eq(a->dims[i], b->dims[i])) return false;
  return a->rank == b->rank;
}

bool trm_types_agree(const trm_type *a, const trm_type *b) {
  return a->dtype == b->dtype && trm_shapes_agree(a, b);
}

bool trm_same_type(const trm_type *a, const trm_type *b) {
  return a->dtype == b->dtype && trm_same_shape(a, b);
}

trm_shown trm_show(const trm_type *type) {
  trm_shown shown;
  size_t room = sizeof shown.text - 1; /* Long names of symbols are cut off. */
  size_t used = (size_t)snprintf(shown.text, room, "%s[", trm_dtype_name(type->dtype));
  for (int i = 0; i < type->rank; i++) {
    char *at = shown.text + used;
    if (trm_is_symbolic(type->dims[i]))
      snprintf(at, room - used, "%s%s", i ? "," : "", trm_show_size(type->dims[i]));
    else
      snprintf(at, room - used, "%s%" PRId64, i ? "," : "", type->dims[i]);
    used += strlen(at);
  }
  memcpy(shown.text + used, "]", sizeof "]");
  return shown;
}

#define LOAD(type)                                                                       \
  (*(const type *)memcpy(&(type){0}, (const char *)data + index * (int64_t)sizeof(type), \
                         sizeof(type)))
#define STORE(type, x) \
  memcpy((char *)data + index * (int64_t)sizeof(type), &(type){(type)(x)}, sizeof(type))

trm_scalar trm_load(trm_dtype dtype, const void *data, int64_t index) {
  switch (dtype) {
  case TRM_FLOAT32: return (trm_scalar){.f = LOAD(float)};
  case TRM_FLOAT64: return (trm_scalar){.f = LOAD(double)};
  case TRM_FLOAT16: return (trm_scalar){.f = trm_from_float16(LOAD(uint16_t))};
  case TRM_BFLOAT16: return (trm_scalar){.f = trm_from_bfloat16(LOAD(uint16_t))};
  case TRM_FLOAT8_E4M3FNUZ: return (trm_scalar){.f = trm_from_float8_e4m3fnuz(LOAD(uint8_t))};
  case TRM_FLOAT8_E5M2FNUZ: return (trm_scalar){.f = trm_from_float8_e5m2fnuz(LOAD(uint8_t))};
  case TRM_FLOAT8_E4M3FN: return (trm_scalar){.f = trm_from_float8_e4m3fn(LOAD(uint8_t))};
  case TRM_FLOAT8_E5M2: return (trm_scalar){.f = trm_from_float8_e5m2(LOAD(uint8_t))};
  case TRM_UINT4: return (trm_scalar){.i = trm_from_uint4(LOAD(uint8_t))};
  case TRM_INT4: return (trm_scalar){.i = trm_from_int4(LOAD(uint8_t))};
  case TRM_BOOL: return (trm_scalar){.i = LOAD(uint8_t) != 0};
  case TRM_UINT8: return (trm_scalar){.i = LOAD(uint8_t)};
  case TRM_INT8: return (trm_scalar){.i = LOAD(int8_t)};
  case TRM_UINT16: return (trm_scalar){.i = LOAD(uint16_t)};
  case TRM_INT16: return (trm_scalar){.i = LOAD(int16_t)};
  case TRM_UINT32: return (trm_scalar){.i = LOAD(uint32_t)};
  case TRM_INT32: return (trm_scalar){.i = LOAD(int32_t)};
  default: return (trm_scalar){.i = LOAD(int64_t)};
  }
}

void trm_store(trm_dtype dtype, void *data, int64_t index, trm_scalar value) {
  switch (dtype) {
  case TRM_FLOAT32: STORE(float, value.f); break;
  case TRM_FLOAT16: STORE(uint16_t, trm_to_float16((float)value.f)); break;
  case TRM_BFLOAT16: STORE(uint16_t, trm_to_bfloat16((float)value.f)); break;
  case TRM_FLOAT8_E4M3FNUZ: STORE(uint8_t, trm_to_float8_e4m3fnuz((float)value.f)); break;
  case TRM_FLOAT8_E5M2FNUZ: STORE(uint8_t, trm_to_float8_e5m2fnuz((float)value.f)); break;
  case TRM_FLOAT8_E4M3FN: STORE(uint8_t, trm_to_float8_e4m3fn((float)value.f)); break;
  case TRM_FLOAT8_E5M2: STORE(uint8_t, trm_to_float8_e5m2((float)value.f)); break;
  case TRM_UINT4:
  case TRM_INT4: STORE(uint8_t, value.u & 15); break;
  case TRM_BOOL: STORE(uint8_t, value.u != 0); break;
  case TRM_UINT8:
  case TRM_INT8: STORE(uint8_t, value.u); break;
  case TRM_UINT16:
  case TRM_INT16: STORE(uint16_t, value.u); break;
  case TRM_UINT32:
  case TRM_INT32: STORE(uint32_t, value.u); break;
  default: STORE(uint64_t, value.u);
  }
}

trm_scalar trm_convert(trm_scalar value, trm_dtype from, trm_dtype to) {
  if (trm_is_float(from) == trm_is_float(to)) return value;
  if (to == TRM_FLOAT64)
    return (trm_scalar){.f = from == TRM_UINT64 ? (double)value.u : (double)value.i};
  if (trm_is_float(to))
    return (trm_scalar){.f = from == TRM_UINT64 ? (float)value.u : (float)value.i};
  if (to == TRM_BOOL) return (trm_scalar){.i = value.f != 0};
  if (to == TRM_UINT64) return (trm_scalar){.u = trm_saturate_unsigned64(value.f)};
  if (to == TRM_INT64 || to == TRM_UINT32) return (trm_scalar){.i = trm_saturate64(value.f)};
  return (trm_scalar){.i = trm_saturate32(value.f)};
}

trm_scalar trm_highest(trm_dtype dtype) {
  if (trm_is_float(dtype)) return (trm_scalar){.f = INFINITY};
  if (dtype == TRM_BOOL) return (trm_scalar){.i = 1};
  size_t bits = trm_is_nibble(dtype) ? 4 : 8 * trm_dtype_size(dtype);
  return (trm_scalar){.u = UINT64_MAX >> (64 - bits + !trm_is_unsigned(dtype))};
}

trm_scalar trm_lowest(trm_dtype dtype) {
  if (trm_is_float(dtype)) return (trm_scalar){.f = -INFINITY};
  return (trm_scalar){.i = trm_is_unsigned(dtype) ? 0 : -trm_highest(dtype).i - 1};
}
