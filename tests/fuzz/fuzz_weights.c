/* A weights file is either refused, or is byte for byte what would be saved for its tensors. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"
#include "base/text.h"
#include "runtime/standalone/weights_file.h"

static const char header[] = TRM_WEIGHTS_FORMAT TRM_WEIGHTS_VERSION TRM_WEIGHTS_MODEL
    "0123456789abcdef" TRM_WEIGHTS_CHECKSUM
    "0000000000000000\"},"
    "\"a\":{\"dtype\":\"U8\",\"shape\":[3],\"data_offsets\":[0,3]},"
    "\"b\":{\"dtype\":\"U8\",\"shape\":[40],\"data_offsets\":[3,43]}}";
static char a[3], b[40];
static void *const tensors[] = {a, b};
static const trm_weights_layout layout = {header, (const size_t[]){sizeof a, sizeof b}, 2};

static trm_status read_and_compare(const char *path, const uint8_t *data, size_t size) {
  TRM_ENTER();
  trm_read_weights_file(&layout, path, tensors);
  trm_write_weights_file(&layout, "build/fuzz/corpus/weights/saved", tensors);
  FILE *file = fopen("build/fuzz/corpus/weights/saved", "rb");
  char *saved = TRM_NEW(trm_scratch(), char, size + 1);
  if (!file || fread(saved, 1, size + 1, file) != size || memcmp(saved, data, size) != 0 ||
      fclose(file))
    abort();
  return TRM_LEAVE();
}

static trm_status write_seed(void) {
  TRM_ENTER();
  trm_make_folders("build/fuzz/corpus/weights", 0777);
  trm_write_weights_file(&layout, "build/fuzz/corpus/weights/seed", tensors);
  return TRM_LEAVE();
}

int LLVMFuzzerInitialize(int *count, char ***arguments) {
  (void)count, (void)arguments;
  if (write_seed()) abort();
  return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  char path[32];
  int file = memfd_create("weights", 0);
  if (write(file, data, size) != (ssize_t)size) abort();
  snprintf(path, sizeof path, "/proc/self/fd/%d", file);
  trm_status status = read_and_compare(path, data, size);
  if (status && trm_status_code(status) != TRM_INVALID) abort();
  trm_status_free(status);
  close(file);
  return 0;
}
