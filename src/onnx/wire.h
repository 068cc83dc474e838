/* The protocol buffer wire format, read in place. Malformed input raises. */
#ifndef TRM_ONNX_WIRE_H
#define TRM_ONNX_WIRE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct trm_bytes {
  const uint8_t *at;
  size_t size;
} trm_bytes;

typedef enum trm_wire_type {
  TRM_WIRE_VARINT = 0,
  TRM_WIRE_FIXED64 = 1,
  TRM_WIRE_BYTES = 2,
  TRM_WIRE_FIXED32 = 5,
} trm_wire_type;

typedef struct trm_field {
  uint64_t number;
  trm_wire_type type;
  trm_bytes payload;
} trm_field;

/* Takes the next field off the front of a message. False at its end. */
bool trm_wire_next(trm_bytes *message, trm_field *out_field);
int64_t trm_wire_int(const trm_field *field);
/* A string or a message. */
trm_bytes trm_wire_bytes(const trm_field *field);
/* The numbers in one field of a repeated kind, which may be packed or not. */
trm_bytes trm_wire_numbers(const trm_field *field, trm_wire_type type);
/* Takes the bits of the next number off the front of a list. */
uint64_t trm_wire_take(trm_bytes *numbers, trm_wire_type type);

#endif
