#include "npy.h"

#include <inttypes.h>
#include <string.h>

static const char magic[] = "\x93NUMPY";
enum { MAGIC_BYTES = sizeof magic - 1, ALIGNMENT = 64 };
static const int64_t max_elements = (int64_t)1 << 44;

static const struct {
  char kind;
  trm_dtype dtype;
} kinds[] = {{'f', TRM_FLOAT16}, {'f', TRM_FLOAT32}, {'f', TRM_FLOAT64}, {'i', TRM_INT8},
             {'i', TRM_INT16},   {'i', TRM_INT32},   {'i', TRM_INT64},   {'u', TRM_UINT8},
             {'u', TRM_UINT16},  {'u', TRM_UINT32},  {'u', TRM_UINT64},  {'b', TRM_BOOL}};
enum { KIND_COUNT = sizeof kinds / sizeof *kinds };

static char kind_of(trm_dtype dtype) {
  for (int i = 0; i < KIND_COUNT; i++)
    if (kinds[i].dtype == dtype) return kinds[i].kind;
  return 'V';
}

bool npy_is_void(trm_dtype dtype) { return kind_of(dtype) == 'V'; }

/* The header is a Python literal: {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }. */
typedef struct {
  const char *at, *end;
} cursor;

static const char bad_header[] = "has a header that cannot be read";

static bool accept(cursor *c, const char *word) {
  while (c->at < c->end && (*c->at == ' ' || *c->at == '\n')) c->at++;
  size_t length = strlen(word);
  if ((size_t)(c->end - c->at) < length || memcmp(c->at, word, length) != 0) return false;
  c->at += length;
  return true;
}

static bool accept_quote(cursor *c) { return accept(c, "'") || accept(c, "\""); }

static bool accept_key(cursor *c, const char *key) {
  cursor trial = *c;
  if (!accept_quote(&trial) || !accept(&trial, key) || !accept_quote(&trial) ||
      !accept(&trial, ":"))
    return false;
  *c = trial;
  return true;
}

/* A number over the limit comes out over the limit, whatever its length. */
static bool accept_number(cursor *c, int64_t *out) {
  accept(c, "");
  const char *start = c->at;
  for (*out = 0; c->at < c->end && *c->at >= '0' && *c->at <= '9'; c->at++)
    if (*out <= max_elements) *out = *out * 10 + (*c->at - '0');
  return c->at > start;
}

static const char *parse_descr(cursor *c, npy_array *out) {
  static const char unsupported[] = "holds something other than real numbers or bools";
  if (!accept_quote(c)) return unsupported;
  out->is_big_endian = accept(c, ">");
  if (!out->is_big_endian && !accept(c, "<") && !accept(c, "|")) accept(c, "=");
  if (c->at == c->end) return bad_header;
  char kind = *c->at++;
  int64_t size;
  if (!accept_number(c, &size) || !accept_quote(c)) return unsupported;
  out->element_size = (size_t)size;
  out->type.dtype = 0;
  for (int i = 0; i < KIND_COUNT; i++)
    if (kinds[i].kind == kind && trm_dtype_size(kinds[i].dtype) == out->element_size)
      out->type.dtype = kinds[i].dtype;
  /* Of the types of ml_dtypes, only this one is not saved as void. NumPy cannot read that back. */
  if (kind == 'f' && size == 1) out->type.dtype = TRM_FLOAT8_E5M2;
  return out->type.dtype || (kind == 'V' && (size == 1 || size == 2)) ? NULL : unsupported;
}

static const char *parse_shape(cursor *c, trm_type *type) {
  if (!accept(c, "(")) return bad_header;
  int64_t count = 1;
  for (type->rank = 0; !accept(c, ")"); type->rank++) {
    int64_t size;
    if (!accept_number(c, &size)) return bad_header;
    if (type->rank == TRM_MAX_RANK) return "has too many axes";
    if (size > max_elements / count) return "is over the limit of 2^44 elements";
    count *= size ? size : 1;
    type->dims[type->rank] = size;
    accept(c, "L"); /* Python 2 wrote this. */
    accept(c, ",");
  }
  return NULL;
}

static const char *parse_header(cursor c, npy_array *out) {
  if (!accept(&c, "{")) return bad_header;
  const char *problem = NULL;
  while (!problem && !accept(&c, "}")) {
    if (accept_key(&c, "descr")) {
      problem = parse_descr(&c, out);
    } else if (accept_key(&c, "shape")) {
      problem = parse_shape(&c, &out->type);
    } else if (accept_key(&c, "fortran_order")) {
      out->is_column_major = accept(&c, "True");
      if (!out->is_column_major && !accept(&c, "False")) problem = bad_header;
    } else {
      problem = bad_header;
    }
    accept(&c, ",");
  }
  return problem ? problem : out->element_size && out->type.rank >= 0 ? NULL : bad_header;
}

const char *npy_parse(const void *file, size_t size, npy_array *out) {
  static const char truncated[] = "is truncated";
  const unsigned char *bytes = file;
  if (size >= 2 && !memcmp(bytes, "PK", 2)) return "is a .npz archive; save one array with np.save";
  if (size < MAGIC_BYTES + 2 || memcmp(bytes, magic, MAGIC_BYTES) != 0) return "is not a .npy file";
  int version = bytes[MAGIC_BYTES];
  if (version < 1 || version > 3) return "has an unknown version of the .npy format";
  size_t start = MAGIC_BYTES + 2 + (version == 1 ? 2 : 4), length = 0;
  if (size < start) return truncated;
  for (size_t i = start; i-- > MAGIC_BYTES + 2;) length = length << 8 | bytes[i];
  if (length > size - start) return truncated;
  *out = (npy_array){.type.rank = -1, .data = bytes + start + length};
  const char *header = (const char *)bytes + start;
  const char *problem = parse_header((cursor){header, header + length}, out);
  if (problem) return problem;
  out->bytes = (size_t)trm_type_elements(&out->type) * out->element_size;
  return out->bytes > size - start - length ? truncated : NULL;
}

/* Where a column-major file keeps the element that has this row-major position. */
static size_t column_major_position(const trm_type *type, size_t index) {
  size_t position = 0;
  for (int axis = type->rank; axis--;) {
    size_t size = (size_t)type->dims[axis];
    position = position * size + index % size;
    index /= size;
  }
  return position;
}

void npy_unpack(const npy_array *array, void *out) {
  unsigned char *to = out;
  size_t size = array->element_size;
  bool is_bool = array->type.dtype == TRM_BOOL;
  if (!array->is_big_endian && !array->is_column_major && !is_bool) {
    memcpy(to, array->data, array->bytes);
    return;
  }
  for (size_t i = 0; i < array->bytes / size; i++) {
    const unsigned char *from =
        array->data + size * (array->is_column_major ? column_major_position(&array->type, i) : i);
    for (size_t j = 0; j < size; j++)
      *to++ = is_bool ? *from != 0 : from[array->is_big_endian ? size - 1 - j : j];
  }
}

bool npy_write(FILE *file, const trm_type *type, const void *data) {
  char header[ALIGNMENT * 8];
  size_t size = trm_dtype_size(type->dtype), bytes = trm_type_bytes(type);
  int length = sprintf(header, "{'descr': '%c%c%zu', 'fortran_order': False, 'shape': (",
                       size == 1 ? '|' : '<', kind_of(type->dtype), size);
  for (int i = 0; i < type->rank; i++)
    length += sprintf(header + length, "%" PRId64 ", ", type->dims[i]);
  length += sprintf(header + length, "), }");
  int start = MAGIC_BYTES + 4,
      padded = (start + length + ALIGNMENT) / ALIGNMENT * ALIGNMENT - start;
  return fprintf(file, "%s%c%c%c%c%-*s\n", magic, 1, 0, padded & 0xff, padded >> 8, padded - 1,
                 header) > 0 &&
         fwrite(data, 1, bytes, file) == bytes;
}
