#include "runtime/standalone/weights_file.h"

#include <errno.h>

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <tremula/export.h>
#include <unistd.h>

#include "base/error.h"
#include "base/table.h"
#include "base/text.h"

enum {
  VERSION_AT = sizeof TRM_WEIGHTS_FORMAT - 1,
  MODEL_AT = VERSION_AT + sizeof TRM_WEIGHTS_VERSION - 1,
  CHECKSUM_AT =
      MODEL_AT + sizeof TRM_WEIGHTS_MODEL - 1 + TRM_HASH_DIGITS + sizeof TRM_WEIGHTS_CHECKSUM - 1,
};

uint64_t trm_weights_checksum(uint64_t so_far, const void *data, size_t bytes) {
  return trm_hash((uint64_t[]){so_far, trm_hash(data, bytes)}, sizeof(uint64_t[2]));
}

static char *header_for(const trm_weights_layout *layout, void *const *tensors) {
  uint64_t sum = trm_weights_checksum(0, layout->header, strlen(layout->header));
  for (int i = 0; i < layout->count; i++)
    sum = trm_weights_checksum(sum, tensors[i], layout->bytes[i]);
  return trm_format(trm_scratch(), "%.*s%016" PRIx64 "%s", CHECKSUM_AT, layout->header, sum,
                    layout->header + CHECKSUM_AT + TRM_HASH_DIGITS);
}

static void close_file(void *file) { fclose(file); }

static _Noreturn void refuse(const char *path, const char *why) {
  trm_raise(TRM_INVALID, "'%s' %s", path, why);
}

void trm_read_weights_file(const trm_weights_layout *layout, const char *path,
                           void *const *tensors) {
  FILE *file = fopen(path, "rbe");
  if (!file) trm_raise(TRM_SYSTEM, "cannot open '%s': %s", path, strerror(errno));
  trm_arena_defer(trm_scratch(), close_file, file);
  uint64_t stored_length = 0, length = strlen(layout->header);
  char *header = TRM_NEW(trm_scratch(), char, length + 1);
  size_t found =
      fread(&stored_length, sizeof stored_length, 1, file) ? fread(header, 1, length, file) : 0;
  if (ferror(file)) trm_raise(TRM_SYSTEM, "cannot read '%s': %s", path, strerror(errno));
  if (memcmp(header, layout->header, VERSION_AT) != 0)
    refuse(path, "is no weights file of Tremula's");
  if (found >= MODEL_AT && memcmp(header, layout->header, MODEL_AT) != 0)
    refuse(path, "has a format version that this library does not know");
  if (found >= CHECKSUM_AT && memcmp(header, layout->header, CHECKSUM_AT) != 0)
    refuse(path, "belongs to another model");
  bool is_whole = stored_length == length && found == length;
  for (int i = 0; is_whole && i < layout->count; i++)
    is_whole = fread(tensors[i], 1, layout->bytes[i], file) == layout->bytes[i];
  if (!is_whole || fgetc(file) != EOF || memcmp(header, header_for(layout, tensors), length) != 0)
    refuse(path, "is damaged");
}

static void remove_file(void *path) { unlink(path); }

void trm_write_weights_file(const trm_weights_layout *layout, const char *path,
                            void *const *tensors) {
  static atomic_uint saves;
  const char *header = header_for(layout, tensors);
  char *partial = trm_format(trm_scratch(), "%s.%d-%u.partial", path, getpid(), saves++);
  uint64_t length = strlen(header);
  trm_arena_defer(trm_scratch(), remove_file, partial);
  FILE *file = fopen(partial, "wbe");
  struct stat old;
  bool is_written = file && (stat(path, &old) || !fchmod(fileno(file), old.st_mode & 0777)) &&
                    fwrite(&length, sizeof length, 1, file) && fwrite(header, length, 1, file);
  for (int i = 0; is_written && i < layout->count; i++)
    is_written = fwrite(tensors[i], 1, layout->bytes[i], file) == layout->bytes[i];
  is_written = is_written && !fflush(file) && !fsync(fileno(file));
  if (!file || fclose(file) || !is_written || rename(partial, path))
    trm_raise(TRM_SYSTEM, "cannot write '%s': %s", path, strerror(errno));
}
