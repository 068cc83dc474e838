#include "onnx/wire.h"

#include <string.h>

#include "base/error.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "ONNX data is used as it is stored");

static void require_sound(bool holds) {
  TRM_REQUIRE(holds, "this is not an ONNX model, or it is truncated or corrupt");
}

static trm_bytes take_bytes(trm_bytes *from, uint64_t size) {
  require_sound(size <= from->size);
  trm_bytes front = {from->at, (size_t)size};
  from->at += size;
  from->size -= (size_t)size;
  return front;
}

uint64_t trm_wire_take(trm_bytes *numbers, trm_wire_type type) {
  uint64_t bits = 0;
  if (type != TRM_WIRE_VARINT) {
    trm_bytes fixed = take_bytes(numbers, type == TRM_WIRE_FIXED64 ? 8 : 4);
    memcpy(&bits, fixed.at, fixed.size);
    return bits;
  }
  for (int shift = 0;; shift += 7) {
    require_sound(shift < 64);
    uint8_t byte = *take_bytes(numbers, 1).at;
    bits |= (uint64_t)(byte & 0x7f) << shift;
    if (byte < 0x80) return bits;
  }
}

bool trm_wire_next(trm_bytes *message, trm_field *out_field) {
  if (!message->size) return false;
  uint64_t key = trm_wire_take(message, TRM_WIRE_VARINT);
  trm_field field = {key >> 3, (trm_wire_type)(key & 7), *message};
  require_sound(field.number != 0);
  if (field.type == TRM_WIRE_BYTES) {
    field.payload = take_bytes(message, trm_wire_take(message, TRM_WIRE_VARINT));
  } else {
    require_sound(field.type <= TRM_WIRE_FIXED64 || field.type == TRM_WIRE_FIXED32);
    trm_wire_take(message, field.type);
    field.payload.size -= message->size;
  }
  *out_field = field;
  return true;
}

int64_t trm_wire_int(const trm_field *field) {
  require_sound(field->type == TRM_WIRE_VARINT);
  trm_bytes payload = field->payload;
  return (int64_t)trm_wire_take(&payload, TRM_WIRE_VARINT);
}

trm_bytes trm_wire_bytes(const trm_field *field) {
  require_sound(field->type == TRM_WIRE_BYTES);
  return field->payload;
}

trm_bytes trm_wire_numbers(const trm_field *field, trm_wire_type type) {
  require_sound(field->type == type || field->type == TRM_WIRE_BYTES);
  return field->payload;
}
