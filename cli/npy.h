/* NumPy's .npy format, versions 1 to 3. */
#ifndef TREMULA_CLI_NPY_H
#define TREMULA_CLI_NPY_H

#include <stdio.h>
#include <tremula/base.h>

typedef struct npy_array {
  /* The dtype is 0 for NumPy's void type, which is how it saves bfloat16 and the 8-bit floats. */
  trm_type type;
  size_t element_size;
  bool is_big_endian, is_column_major;
  const unsigned char *data; /* Inside the file. */
  size_t bytes;
} npy_array;

/* Whether NumPy saves the type as void. */
bool npy_is_void(trm_dtype dtype);
/* Gives NULL, or what is wrong with the file. */
const char *npy_parse(const void *file, size_t size, npy_array *out);
/* Writes `array->bytes` bytes, in row-major order and native byte order. */
void npy_unpack(const npy_array *array, void *out);
/* False, with errno set, on failure. */
bool npy_write(FILE *file, const trm_type *type, const void *data);

#endif
