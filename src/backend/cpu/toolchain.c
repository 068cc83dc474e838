/* A cache entry is a shared library, followed by what it was made from (the command and the source)
 * and a checksum of both. So neither a damaged file nor a colliding name is ever loaded. */
#include "backend/cpu/toolchain.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <inttypes.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

#include "backend/cpu/isa.h"
#include "base/error.h"
#include "base/folders.h"
#include "base/table.h"
#include "base/text.h"

#define FORMAT(...) trm_format(trm_scratch(), __VA_ARGS__)

enum { LARGEST_FILE = 1 << 28 };

typedef struct {
  const char *recipe, *entry; /* The entry is NULL if there is no cache. */
  const char *library, *log;
  pid_t compiler;
} unit;

static const char *setting(const char *name, const char *fallback) {
  const char *value = getenv(name);
  return value && *value ? value : fallback;
}

const char *trm_compiler_obstacle(void) {
  const char *command = setting("CC", "cc");
  const char *program = FORMAT("%.*s", (int)strcspn(command, " "), command);
  if (strchr(program, '/') && !access(program, X_OK)) return NULL;
  char *path = FORMAT("%s", setting("PATH", "/bin:/usr/bin"));
  for (const char *folder; (folder = strsep(&path, ":"));)
    if (!access(FORMAT("%s/%s", *folder ? folder : ".", program), X_OK)) return NULL;
  return FORMAT("there is no C compiler '%s' (install one, or set CC)", program);
}

/* NULL unless it exists or can be made, and no other user can put code in it. */
static const char *cache_folder(const char *chosen) {
  const char *home = setting("HOME", NULL), *caches = home ? FORMAT("%s/.cache", home) : NULL;
  caches = setting("XDG_CACHE_HOME", caches);
  if (!chosen) chosen = setting("TREMULA_CACHE_DIR", caches ? FORMAT("%s/tremula", caches) : NULL);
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

/* Empty if it cannot be read. */
static trm_text read_file(const char *path) {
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

static bool append_to(const char *path, const void *data, size_t bytes) {
  FILE *file = fopen(path, "abe");
  if (!file) return false;
  bool is_written = fwrite(data, 1, bytes, file) == bytes;
  return !fclose(file) && is_written;
}

static void *load_entry(const unit *u) {
  if (!u->entry) return NULL;
  trm_text file = read_file(u->entry);
  uint64_t sum;
  size_t length = strlen(u->recipe), end = file.length - sizeof sum;
  if (file.length <= length + sizeof sum) return NULL;
  sum = trm_hash(file.chars, end);
  if (memcmp(file.chars + end, &sum, sizeof sum) != 0 ||
      memcmp(file.chars + end - length, u->recipe, length) != 0)
    return NULL;
  return dlopen(u->entry, RTLD_NOW);
}

/* A cache that is full or read-only just stays as it is. */
static void save_entry(const unit *u) {
  if (!u->entry || !append_to(u->library, u->recipe, strlen(u->recipe))) return;
  trm_text file = read_file(u->library);
  uint64_t sum = trm_hash(file.chars, file.length);
  char *partial = FORMAT("%s.XXXXXX", u->entry);
  int descriptor = mkostemp(partial, O_CLOEXEC);
  if (descriptor < 0) return;
  close(descriptor);
  if (!append_to(partial, file.chars, file.length) || !append_to(partial, &sum, sizeof sum) ||
      rename(partial, u->entry))
    unlink(partial);
}

static int remove_path(const char *path, const struct stat *status, int kind, struct FTW *walk) {
  (void)status, (void)kind, (void)walk;
  return remove(path);
}

static void remove_folder(void *path) { nftw(path, remove_path, 4, FTW_DEPTH | FTW_PHYS); }

static const char *make_work_folder(void) {
  char *path = FORMAT("%s/tremula-XXXXXX", setting("TMPDIR", "/tmp"));
  if (!mkdtemp(path))
    trm_raise(TRM_SYSTEM, "cannot make a folder like '%s' to compile in: %s", path,
              strerror(errno));
  trm_arena_defer(trm_scratch(), remove_folder, path);
  return path;
}

/* If the host program ignores SIGCHLD, there is no status to be had: the library tells. */
static bool wait_for(unit *u) {
  int status = 0;
  while (u->compiler && waitpid(u->compiler, &status, 0) < 0 && errno == EINTR) continue;
  u->compiler = 0;
  return !status;
}

static void reap(void *u) { wait_for(u); }

static void start_compiler(unit *u, const char *command, const char *source, const char *stem) {
  const char *path = FORMAT("%s.c", stem);
  u->library = FORMAT("%s.so", stem);
  u->log = FORMAT("%s.log", stem);
  if (!append_to(path, source, strlen(source)))
    trm_raise(TRM_SYSTEM, "cannot write '%s': %s", path, strerror(errno));
  TRM_VEC(const char *) words = {0};
  char *rest = FORMAT("%s", command);
  for (const char *word; (word = strsep(&rest, " "));)
    if (*word) TRM_PUSH(trm_scratch(), words, word);
  const char *const files[] = {path, "-o", u->library, "-lm", "-lc", NULL};
  for (int i = 0; i < TRM_COUNT(files); i++) TRM_PUSH(trm_scratch(), words, files[i]);
  trm_arena_defer(trm_scratch(), reap, u);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, u->log, O_WRONLY | O_CREAT, 0600);
  int error = posix_spawnp(&u->compiler, words.at[0], &actions, NULL, (char **)words.at, environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error)
    trm_raise(TRM_SYSTEM, "cannot run the C compiler '%s': %s", words.at[0], strerror(error));
}

static void *finish_compiler(unit *u) {
  bool succeeded = wait_for(u);
  void *handle = succeeded ? dlopen(u->library, RTLD_NOW) : NULL;
  if (handle) return handle;
  const char *why = succeeded ? dlerror() : "";
  trm_text log = read_file(u->log);
  trm_raise(TRM_SYSTEM,
            "the C compiler '%s' did not build the kernels (set CC to gcc or clang): %s%.1500s",
            setting("CC", "cc"), why, trm_text_chars(&log));
}

static void unload(void *handle) { dlclose(handle); }

void trm_load_sources(trm_arena *owner, const char *cache_dir, const char *const *sources,
                      int count, void **out_handles) {
  const char *command = FORMAT(
      "%s -O2 %s -fopenmp-simd -ffp-contract=off -fno-trapping-math -fno-math-errno -fwrapv "
      "-fno-strict-aliasing -fno-stack-protector -fno-asynchronous-unwind-tables -w -pipe "
      "-fPIC -shared -nostdlib",
      setting("CC", "cc"), trm_host_target()->flags);
  const char *cache = cache_folder(cache_dir), *work = NULL;
  struct utsname host;
  uname(&host);
  unit *units = TRM_NEW(trm_scratch(), unit, count);
  for (int i = 0; i < count; i++) {
    unit *u = &units[i];
    u->recipe = FORMAT("%s %s\n%s", host.machine, command, sources[i]);
    uint64_t key = trm_hash(u->recipe, strlen(u->recipe));
    u->entry = cache ? FORMAT("%s%016" PRIx64 ".so", cache, key) : NULL;
    out_handles[i] = load_entry(u);
    if (out_handles[i]) {
      trm_arena_defer(owner, unload, out_handles[i]);
      continue;
    }
    if (!work) work = make_work_folder();
    start_compiler(u, command, sources[i], FORMAT("%s/%016" PRIx64, work, key));
  }
  for (int i = 0; i < count; i++) {
    if (out_handles[i]) continue;
    out_handles[i] = finish_compiler(&units[i]);
    trm_arena_defer(owner, unload, out_handles[i]);
    save_entry(&units[i]);
  }
}
