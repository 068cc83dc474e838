/* The types and data of stored tensors. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "onnx/model.h"

/* The fields of TensorProto. */
enum {
  SEGMENT = 3,
  FLOAT_DATA = 4,
  INT32_DATA = 5,
  INT64_DATA = 7,
  RAW_DATA = 9,
  DOUBLE_DATA = 10,
  UINT64_DATA = 11,
  EXTERNAL_DATA = 13,
  DATA_LOCATION = 14,
};

/* Smaller tensors are copied, so that they do not keep the whole model alive. */
enum { BORROWED_BYTES = 4096 };

const char *trm_onnx_dtype_name(trm_dtype dtype) {
  static const char *const names[] = {
      "undefined",      "float",    "uint8",        "int8",           "uint16",
      "int16",          "int32",    "int64",        "string",         "bool",
      "float16",        "double",   "uint32",       "uint64",         "complex64",
      "complex128",     "bfloat16", "float8e4m3fn", "float8e4m3fnuz", "float8e5m2",
      "float8e5m2fnuz", "uint4",    "int4",         "float4e2m1",     "float8e8m0",
      "uint2",          "int2"};
  return (unsigned)dtype < (unsigned)TRM_COUNT(names) ? names[dtype]
                                                      : trm_format(trm_scratch(), "%d", dtype);
}

static void require_supported(trm_dtype dtype) {
  TRM_REQUIRE(dtype, "has no element type");
  if (!trm_dtype_name(dtype))
    trm_raise(TRM_UNSUPPORTED, "element type %s is not supported", trm_onnx_dtype_name(dtype));
}

trm_type trm_onnx_type(const trm_onnx_value *value) {
  const trm_type *type = &value->type;
  require_supported(type->dtype);
  TRM_REQUIRE(type->rank >= 0, "has no shape in the model; give it one");
  for (int i = 0; i < type->rank; i++) {
    const char *symbol = value->dim_names[i];
    TRM_REQUIRE(type->dims[i] >= 0 || !symbol,
                "dimension %d ('%s') has no size; give the input's shape", i, symbol);
    TRM_REQUIRE(type->dims[i] >= 0, "dimension %d has no size; give the input's shape", i);
  }
  return trm_type_of(type->dtype, type->rank, type->dims);
}

const char *trm_onnx_external_entry(trm_bytes tensor, const char *key) {
  enum { KEY = 1, VALUE = 2 };
  for (trm_field f, part; trm_wire_next(&tensor, &f);) {
    if (f.number != EXTERNAL_DATA) continue;
    trm_bytes name = {0}, value = {(const uint8_t *)"", 0};
    for (trm_bytes entry = trm_wire_bytes(&f); trm_wire_next(&entry, &part);) {
      if (part.number == KEY) name = trm_wire_bytes(&part);
      if (part.number == VALUE) value = trm_wire_bytes(&part);
    }
    if (name.at && name.size == strlen(key) && !memcmp(name.at, key, name.size))
      return memcpy(TRM_NEW(trm_scratch(), char, value.size + 1), value.at, value.size);
  }
  return NULL;
}

static uint64_t external_number(trm_bytes tensor, const char *key, uint64_t fallback) {
  const char *text = trm_onnx_external_entry(tensor, key);
  if (!text) return fallback;
  char *end;
  errno = 0;
  long long number = strtoll(text, &end, 10);
  TRM_REQUIRE(end != text && !*end && !errno && number >= 0, "its %s, '%s', is not a size", key,
              text);
  return (uint64_t)number;
}

static trm_bytes external_data(trm_onnx_model *model, trm_bytes tensor, size_t bytes) {
  const char *location = trm_onnx_external_entry(tensor, "location");
  TRM_REQUIRE(location && *location, "has external data with no location");
  trm_context context = {trm_describe_string,
                         trm_format(trm_scratch(), "external data '%s'", location), NULL};
  trm_context_push(&context);
  trm_bytes file = trm_onnx_external_file(model, location);
  uint64_t offset = external_number(tensor, "offset", 0);
  uint64_t length = external_number(tensor, "length", bytes);
  TRM_REQUIRE(offset <= file.size && length <= file.size - offset,
              "has %zu bytes, too few for %" PRIu64 " at offset %" PRIu64 "; is it truncated?",
              file.size, length, offset);
  trm_context_pop(&context);
  return (trm_bytes){file.at + offset, (size_t)length};
}

typedef struct {
  uint64_t number;
  trm_wire_type wire;
} typed_field;

static typed_field field_for(trm_dtype dtype) {
  if (dtype == TRM_FLOAT32) return (typed_field){FLOAT_DATA, TRM_WIRE_FIXED32};
  if (dtype == TRM_FLOAT64) return (typed_field){DOUBLE_DATA, TRM_WIRE_FIXED64};
  if (dtype == TRM_INT64) return (typed_field){INT64_DATA, TRM_WIRE_VARINT};
  if (dtype == TRM_UINT32 || dtype == TRM_UINT64)
    return (typed_field){UINT64_DATA, TRM_WIRE_VARINT};
  return (typed_field){INT32_DATA, TRM_WIRE_VARINT};
}

/* Counts the entries of a typed field, and stores `size` low bytes of each if there is a place. */
static size_t decode(trm_bytes tensor, trm_dtype dtype, size_t size, uint8_t *out) {
  typed_field wanted = field_for(dtype);
  size_t count = 0;
  for (trm_field f; trm_wire_next(&tensor, &f);) {
    if (f.number != wanted.number) continue;
    for (trm_bytes list = trm_wire_numbers(&f, wanted.wire); list.size; count++) {
      uint64_t bits = trm_wire_take(&list, wanted.wire);
      if (dtype == TRM_BOOL) bits = bits != 0;
      if (out) memcpy(out + count * size, &bits, size);
    }
  }
  return count;
}

/* The elements as they lie in a file, or nothing if they must be decoded. */
static trm_bytes dense_data(trm_onnx_model *model, trm_bytes tensor, const trm_type *type) {
  typed_field typed = field_for(type->dtype);
  trm_bytes raw = {0}, packed = {0}, rest = tensor;
  bool has_typed = false;
  for (trm_field f; trm_wire_next(&rest, &f);) {
    if (f.number == SEGMENT) trm_raise(TRM_UNSUPPORTED, "tensors in segments are not supported");
    if (f.number == DATA_LOCATION && trm_wire_int(&f))
      return external_data(model, tensor, trm_type_bytes(type));
    if (f.number == RAW_DATA) raw = trm_wire_bytes(&f);
    if (f.number != typed.number) continue;
    packed = has_typed ? (trm_bytes){0} : trm_wire_numbers(&f, typed.wire);
    has_typed = true;
  }
  return raw.size ? raw : typed.wire == TRM_WIRE_VARINT ? (trm_bytes){0} : packed;
}

static void require_size(const trm_type *type, size_t stored) {
  TRM_REQUIRE(stored == trm_type_bytes(type), "%s needs %zu bytes of data, but has %zu",
              trm_show(type).text, trm_type_bytes(type), stored);
}

static const void *decoded_data(trm_bytes tensor, const trm_type *type, trm_arena *owner) {
  size_t elements = (size_t)trm_type_elements(type), size = trm_dtype_size(type->dtype);
  size_t entries = decode(tensor, type->dtype, size, NULL);
  /* PopART packs two halves into each entry. */
  if (type->dtype == TRM_FLOAT16 && entries == (elements + 1) / 2)
    size *= 2;
  else
    require_size(type, entries * size);
  uint8_t *data = trm_alloc(owner, entries, size);
  decode(tensor, type->dtype, size, data);
  return data;
}

static const void *data_of(trm_onnx_model *model, trm_bytes tensor, const trm_type *type,
                           trm_arena *owner) {
  trm_bytes dense = dense_data(model, tensor, type);
  if (!dense.at) return decoded_data(tensor, type, owner);
  require_size(type, dense.size);
  if (dense.size >= BORROWED_BYTES && type->dtype != TRM_BOOL) {
    trm_onnx_share(model, owner);
    return dense.at;
  }
  uint8_t *data = trm_copy(owner, dense.at, dense.size);
  for (size_t i = 0; type->dtype == TRM_BOOL && i < dense.size; i++) data[i] = data[i] != 0;
  return data;
}

trm_type trm_onnx_packed_type(const trm_type *type) {
  return (trm_type){TRM_UINT8, 1, {trm_ceil_div(trm_type_elements(type), 2)}};
}

static const void *unpacked_data(trm_onnx_model *model, trm_bytes tensor, const trm_type *type,
                                 trm_arena *owner) {
  trm_type packed = trm_onnx_packed_type(type);
  const uint8_t *pairs = data_of(model, tensor, &packed, trm_scratch());
  uint8_t *data = trm_alloc(owner, trm_type_bytes(type), 1);
  for (size_t i = 0; i < trm_type_bytes(type); i++) data[i] = pairs[i / 2] >> i % 2 * 4 & 15;
  return data;
}

trm_tensor *trm_onnx_load(trm_onnx_model *model, const trm_onnx_tensor *stored, trm_graph *graph,
                          trm_tensor_kind kind) {
  trm_type type = trm_onnx_type(&stored->value);
  const void *data = (trm_is_nibble(type.dtype) ? unpacked_data : data_of)(
      model, stored->message, &type, &graph->module->arena);
  return trm_tensor_new(graph, kind, NULL, &type, data);
}
