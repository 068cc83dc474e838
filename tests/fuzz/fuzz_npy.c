/* Any bytes are either refused, or unpack into an array that survives being saved and read again.
 */
#include <stdlib.h>
#include <string.h>

#include "npy.h"

static void require(bool holds) {
  if (!holds) abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  npy_array array, again;
  if (npy_parse(data, size, &array)) return 0;
  void *elements = malloc(array.bytes + !array.bytes);
  npy_unpack(&array, elements);
  if (array.type.dtype) {
    char *saved;
    FILE *file = open_memstream(&saved, &size);
    require(file && npy_write(file, &array.type, elements) && !fclose(file));
    require(!npy_parse(saved, size, &again) && again.type.dtype == array.type.dtype);
    require(again.bytes == array.bytes && !memcmp(again.data, elements, array.bytes));
    free(saved);
  }
  free(elements);
  return 0;
}
