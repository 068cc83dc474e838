#include "backend/cache.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/environment.h"
#include "base/error.h"
#include "base/folders.h"
#include "base/table.h"

#define FORMAT(...) trm_format(trm_scratch(), __VA_ARGS__)

enum { LARGEST_FILE = 1 << 28 };

/* NULL unless it exists or can be made, and no other user can put code in it. */
static const char *cache_folder(const char *chosen) {
  const char *home = trm_environment("HOME", NULL),
             *caches = home ? FORMAT("%s/.cache", home) : NULL;
  caches = trm_environment("XDG_CACHE_HOME", caches);
  if (!chosen)
    chosen = trm_environment("TREMULA_CACHE_DIR", caches ? FORMAT("%s/tremula", caches) : NULL);
  if (!chosen) return NULL;
  char *folder = FORMAT("%s/kernels-1/", chosen);
  trm_make_folders(folder, 0700);
  struct stat status;
  return !stat(folder, &status) && (status.st_uid == geteuid() || !status.st_uid) &&
                 !(status.st_mode & (S_IWGRP | S_IWOTH))
             ? folder
             : NULL;
}

static void close_file(void *file) { fclose(file); }

trm_text trm_read_file(const char *path) {
  trm_text text = {0};
  struct stat status;
  FILE *file = fopen(path, "rbe");
  if (!file) return text;
  trm_arena_defer(trm_scratch(), close_file, file);
  if (fstat(fileno(file), &status) || status.st_size > LARGEST_FILE) return text;
  text.chars = TRM_NEW(trm_scratch(), char, status.st_size + 1);
  text.length = fread(text.chars, 1, (size_t)status.st_size, file);
  return text;
}

bool trm_append_to_file(const char *path, const void *data, size_t bytes) {
  FILE *file = fopen(path, "abe");
  if (!file) return false;
  bool is_written = fwrite(data, 1, bytes, file) == bytes;
  return !fclose(file) && is_written;
}

trm_cache_entry trm_cache_entry_for(const char *folder, const char *recipe) {
  folder = cache_folder(folder);
  uint64_t key = trm_hash(recipe, strlen(recipe));
  return (trm_cache_entry){recipe, folder ? FORMAT("%s%016" PRIx64 ".so", folder, key) : NULL};
}

trm_text trm_cache_read(const trm_cache_entry *entry) {
  trm_text file = entry->path ? trm_read_file(entry->path) : (trm_text){0};
  uint64_t sum;
  size_t length = strlen(entry->recipe), end = file.length - sizeof sum;
  if (file.length <= length + sizeof sum) return (trm_text){0};
  sum = trm_hash(file.chars, end);
  bool is_whole = !memcmp(file.chars + end, &sum, sizeof sum) &&
                  !memcmp(file.chars + end - length, entry->recipe, length);
  file.length = is_whole ? end - length : 0;
  return file;
}

void trm_cache_write(const trm_cache_entry *entry, const void *code, size_t bytes) {
  if (!entry->path || !bytes) return;
  uint64_t sum;
  size_t end = bytes + strlen(entry->recipe);
  char *file = TRM_NEW(trm_scratch(), char, end + sizeof sum),
       *partial = FORMAT("%s.XXXXXX", entry->path);
  memcpy(mempcpy(file, code, bytes), entry->recipe, end - bytes);
  sum = trm_hash(file, end);
  memcpy(file + end, &sum, sizeof sum);
  int descriptor = mkostemp(partial, O_CLOEXEC);
  if (descriptor < 0) return;
  close(descriptor);
  if (!trm_append_to_file(partial, file, end + sizeof sum) || rename(partial, entry->path))
    unlink(partial);
}
