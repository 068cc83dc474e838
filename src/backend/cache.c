#include "backend/cache.h"

#include <dirent.h>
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

enum { LARGEST_FILE = 1 << 28, BLOCK_BYTES = 512, TRIMMED_BYTES = 8 << 20 };

/* NULL unless it exists or can be made, and no other user can put code in it. */
static const char *cache_folder(const char *chosen) {
  const char *home = trm_environment("HOME", NULL),
             *caches = home ? FORMAT("%s/.cache", home) : NULL;
  caches = trm_environment("XDG_CACHE_HOME", caches);
  if (!chosen)
    chosen = trm_environment("TREMULA_CACHE_DIR", caches ? FORMAT("%s/tremula", caches) : NULL);
  if (!chosen) return NULL;
  char *folder = FORMAT("%s/kernels-2/", chosen);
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
  trm_arena *open = trm_arena_child(trm_scratch()); /* A program may have thousands of kernels. */
  FILE *file = fopen(path, "rbe");
  if (!file) return text;
  trm_arena_defer(open, close_file, file);
  if (!fstat(fileno(file), &status) && status.st_size <= LARGEST_FILE) {
    text.chars = TRM_NEW(trm_scratch(), char, status.st_size + 1);
    text.length = fread(text.chars, 1, (size_t)status.st_size, file);
  }
  trm_arena_free(open);
  return text;
}

bool trm_append_to_file(const char *path, const void *data, size_t bytes) {
  FILE *file = fopen(path, "abe");
  if (!file) return false;
  bool is_written = fwrite(data, 1, bytes, file) == bytes;
  return !fclose(file) && is_written;
}

static const char *hash_name(const void *data, size_t bytes) {
  return FORMAT("%016" PRIx64, trm_hash(data, bytes));
}

static const char *path_for(const char *folder, const char *recipe, const char *ending) {
  return FORMAT("%s%s.%s", folder, hash_name(recipe, strlen(recipe)), ending);
}

/* Empty unless the entry is whole. Its time of change becomes that of this use. */
static trm_text read_entry(const char *path, const char *recipe) {
  trm_text file = trm_read_file(path);
  uint64_t sum;
  size_t length = strlen(recipe), end = file.length - sizeof sum;
  if (file.length <= length + sizeof sum) return (trm_text){0};
  sum = trm_hash(file.chars, end);
  if (memcmp(file.chars + end, &sum, sizeof sum) != 0 ||
      memcmp(file.chars + end - length, recipe, length) != 0)
    return (trm_text){0};
  file.length = end - length;
  file.chars[file.length] = 0;
  utimensat(AT_FDCWD, path, NULL, 0);
  return file;
}

static bool write_entry(const char *path, const char *recipe, const void *contents, size_t bytes) {
  uint64_t sum;
  size_t end = bytes + strlen(recipe);
  char *file = TRM_NEW(trm_scratch(), char, end + sizeof sum), *partial = FORMAT("%s.XXXXXX", path);
  memcpy(mempcpy(file, contents, bytes), recipe, end - bytes);
  sum = trm_hash(file, end);
  memcpy(file + end, &sum, sizeof sum);
  int descriptor = mkostemp(partial, O_CLOEXEC);
  if (descriptor < 0) return false;
  close(descriptor);
  bool is_written = trm_append_to_file(partial, file, end + sizeof sum) && !rename(partial, path);
  if (!is_written) unlink(partial);
  return is_written;
}

static const char *common_recipe(const trm_build *build) {
  return FORMAT("%s\n%s\n", build->compiler, hash_name(build->prelude, strlen(build->prelude)));
}

void trm_add_kernel(trm_build *build, const char *arguments, const char *body) {
  const char *text = FORMAT("%s) %s", arguments, body);
  TRM_PUSH(trm_scratch(), build->kernels,
           (trm_kernel_source){FORMAT("kernel_%s", hash_name(text, strlen(text))), text});
}

static void append_kernel(trm_text *text, const trm_kernel_source *kernel) {
  trm_append(text, "\nTRM_KERNEL(%s%s", kernel->name, kernel->text);
}

const char *trm_whole_source(const trm_build *build) {
  trm_text text = {.arena = trm_scratch()};
  trm_append(&text, "%s", build->prelude);
  for (int i = 0; i < build->kernels.count; i++) append_kernel(&text, &build->kernels.at[i]);
  return text.chars;
}

/* Its index among the build's libraries, or -1. `known` has those that have been read. */
static int cached_library(trm_build *build, const char *folder, const char *recipe,
                          trm_table *known) {
  trm_text name = read_entry(path_for(folder, recipe, "kernel"), recipe);
  if (!name.length) return -1;
  void **index = trm_table_slot(known, name.chars, name.length);
  if (!*index) {
    trm_text code = read_entry(path_for(folder, name.chars, "so"), name.chars);
    if (!code.length) return -1;
    TRM_PUSH(trm_scratch(), build->libraries, (trm_library){.code = code});
    *index = (void *)(intptr_t)build->libraries.count;
  }
  return (int)(intptr_t)*index - 1;
}

static int longest_first(const void *first, const void *second) {
  const trm_kernel_source *a = *(trm_kernel_source *const *)first,
                          *b = *(trm_kernel_source *const *)second;
  size_t left = strlen(a->text), right = strlen(b->text);
  return left != right ? (left < right) - (left > right) : strcmp(a->name, b->name);
}

/* The files are compiled side by side, so each kernel goes to the one that is shortest so far. */
static void share_out(trm_build *build, trm_kernel_source **missing, int count) {
  int files = (int)TRM_MIN(trm_ceil_div(count, build->kernels_per_file), build->most_files);
  trm_text *texts = TRM_NEW(trm_scratch(), trm_text, files);
  for (int i = 0; i < files; i++) {
    texts[i].arena = trm_scratch();
    trm_append(&texts[i], "%s", build->prelude);
  }
  qsort(missing, (size_t)count, sizeof(trm_kernel_source *), longest_first);
  for (int i = 0; i < count; i++) {
    int shortest = 0;
    for (int j = 1; j < files; j++)
      if (texts[j].length < texts[shortest].length) shortest = j;
    append_kernel(&texts[shortest], missing[i]);
    missing[i]->library = build->libraries.count + shortest;
  }
  for (int i = 0; i < files; i++)
    TRM_PUSH(trm_scratch(), build->libraries, (trm_library){.source = texts[i].chars});
}

void trm_find_libraries(trm_build *build, bool uses_cache) {
  const char *folder = uses_cache ? cache_folder(build->cache_dir) : NULL,
             *common = common_recipe(build);
  trm_table known = {.arena = trm_scratch()};
  TRM_VEC(trm_kernel_source *) missing = {0};
  build->libraries.count = 0;
  for (int i = 0; i < build->kernels.count; i++) {
    trm_kernel_source *kernel = &build->kernels.at[i];

    kernel->library =
        folder ? cached_library(build, folder, FORMAT("%s%s", common, kernel->text), &known) : -1;
    if (kernel->library < 0) TRM_PUSH(trm_scratch(), missing, kernel);
  }
  if (missing.count) share_out(build, missing.at, missing.count);
}

typedef struct {
  const char *name;
  int64_t bytes;
  double used_at;
} entry;

static int oldest_first(const void *first, const void *second) {
  double a = ((const entry *)first)->used_at, b = ((const entry *)second)->used_at;
  return (a > b) - (a < b);
}

static void close_folder(void *folder) { closedir(folder); }

static int64_t size_limit(void) {
  const char *text = trm_environment("TREMULA_CACHE_MIB", "256");
  char *end;
  double limit = strtod(text, &end);
  TRM_REQUIRE(!*end && limit >= 0, "TREMULA_CACHE_MIB is '%s', but must be a number of MiB", text);
  return (int64_t)TRM_MIN(limit * 0x1p20, 0x1p60);
}

/* It leaves a quarter free, so that the next compilations need remove nothing. */
static void keep_to_limit(const char *path) {
  int64_t limit = size_limit(), total = 0;
  DIR *folder = opendir(path);
  if (!folder) return;
  trm_arena_defer(trm_scratch(), close_folder, folder);
  TRM_VEC(entry) entries = {0};
  struct stat facts;
  for (const struct dirent *each; (each = readdir(folder));) {
    if (fstatat(dirfd(folder), each->d_name, &facts, AT_SYMLINK_NOFOLLOW) ||
        !S_ISREG(facts.st_mode))
      continue;
    TRM_PUSH(
        trm_scratch(), entries,
        (entry){FORMAT("%s", each->d_name), TRM_MAX(facts.st_blocks * BLOCK_BYTES, facts.st_size),
                (double)facts.st_mtim.tv_sec + (double)facts.st_mtim.tv_nsec * 1e-9});
    total += entries.at[entries.count - 1].bytes;
  }
  if (total <= limit || !entries.count) return;
  qsort(entries.at, (size_t)entries.count, sizeof *entries.at, oldest_first);
  for (int i = 0; i < entries.count && total > limit - limit / 4; total -= entries.at[i++].bytes)
    unlinkat(dirfd(folder), entries.at[i].name, 0);
}

void trm_save_libraries(const trm_build *build) {
  const char *folder = cache_folder(build->cache_dir), *common = common_recipe(build);
  bool may_trim = false;
  for (int i = 0; folder && i < build->libraries.count; i++) {
    const trm_library *library = &build->libraries.at[i];
    if (!library->source) continue;
    const char *name = FORMAT("%s%s", common, hash_name(library->source, strlen(library->source)));
    if (!write_entry(path_for(folder, name, "so"), name, library->code.chars, library->code.length))
      continue;
    /* Listing a large folder takes longer than compiling, so not every library does it. */
    may_trim |= trm_hash(name, strlen(name)) % (uint64_t)(size_limit() / TRIMMED_BYTES + 1) == 0;
    for (int j = 0; j < build->kernels.count; j++) {
      if (build->kernels.at[j].library != i) continue;
      const char *recipe = FORMAT("%s%s", common, build->kernels.at[j].text);
      write_entry(path_for(folder, recipe, "kernel"), recipe, name, strlen(name));
    }
  }
  if (may_trim) keep_to_limit(folder);
}
