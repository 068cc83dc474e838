#include "backend/cpu/toolchain.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>

#include <limits.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/environment.h"
#include "base/error.h"
#include "runtime/cpu/isa.h"

#include "base/text.h"

#define FORMAT(...) trm_format(trm_scratch(), __VA_ARGS__)

typedef struct {
  const char *library, *log;
  pid_t compiler;
} unit;

/* Generic tuning uses no gather instructions, whose masks gcc 12 can get wrong. */
#define AVX2_FLAGS "-mavx2 -mfma -mf16c -mtune=generic"
#define AVX512_FLAGS                                                               \
  "-mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma -mf16c -mtune=skylake-avx512 " \
  "-mprefer-vector-width=512"

const char *trm_compiler_flags(trm_vector_set vectors) {
  static const char *const sets[] = {
      [TRM_PORTABLE] = "", [TRM_AVX2] = AVX2_FLAGS, [TRM_AVX512] = AVX512_FLAGS};
  return FORMAT(
      "-O2 %s -fopenmp-simd -ffp-contract=off -fno-trapping-math -fno-math-errno -fwrapv "
      "-fno-strict-aliasing -fno-stack-protector -fno-asynchronous-unwind-tables -w",
      sets[vectors]);
}

static bool is_installed(const char *command) {
  const char *program = FORMAT("%.*s", (int)strcspn(command, " "), command);
  if (strchr(program, '/')) return !access(program, X_OK);
  char *path = FORMAT("%s", trm_environment("PATH", "/bin:/usr/bin"));
  for (const char *folder; (folder = strsep(&path, ":"));)
    if (!access(FORMAT("%s/%s", *folder ? folder : ".", program), X_OK)) return true;
  return false;
}

static int remove_path(const char *path, const struct stat *status, int kind, struct FTW *walk) {
  (void)status, (void)kind, (void)walk;
  return remove(path);
}

static void remove_folder(void *path) { nftw(path, remove_path, 4, FTW_DEPTH | FTW_PHYS); }

static const char *make_work_folder(void) {
  char *path = FORMAT("%s/tremula-XXXXXX", trm_environment("TMPDIR", "/tmp"));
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
  if (!trm_append_to_file(path, source, strlen(source)))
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

static void close_file(void *descriptor) { close(*(int *)descriptor); }

/* Loads a library from a file in memory, which nothing else can change and no mount's `noexec`
 * covers. NULL on failure. */
static void *load_from_memory(trm_text library) {
  trm_arena *open = trm_arena_child(trm_scratch());
  int *descriptor = TRM_NEW(open, int, 1);
  *descriptor = memfd_create("tremula-kernels", MFD_CLOEXEC);
  if (*descriptor < 0) return NULL;
  trm_arena_defer(open, close_file, descriptor);
  /* A debugger opens the library by its name too, so that cannot say "self". */
  char process[PATH_MAX];
  struct stat facts;
  if (write(*descriptor, library.chars, library.length) != (ssize_t)library.length ||
      fstat(*descriptor, &facts) || !realpath("/proc/self", process))
    return NULL;
  /* dlopen takes a name that it has seen for the same library, and descriptors are used again.
   * So the path also spells the bits of the inode's number, in steps that lead nowhere. */
  trm_text path = {.arena = trm_scratch()};
  trm_append(&path, "%s/fd", process);
  for (ino_t bits = facts.st_ino; bits; bits >>= 1) trm_append(&path, bits & 1 ? "/." : "/");
  trm_append(&path, "/%d", *descriptor);
  void *handle = dlopen(path.chars, RTLD_NOW);
  trm_arena_free(open);
  return handle;
}

/* The library that the compiler made, or nothing. */
static trm_text finish_compiler(unit *u) {
  return wait_for(u) ? trm_read_file(u->library) : (trm_text){0};
}

/* Where /proc is not mounted, only the compiler's own file can be loaded. */
static void *load_compiled(const unit *u, trm_text library) {
  void *handle = library.length ? load_from_memory(library) : NULL;
  if (!handle && library.length) handle = dlopen(u->library, RTLD_NOW);
  if (handle) return handle;
  const char *why = library.length ? dlerror() : "";
  trm_text log = trm_read_file(u->log);
  trm_raise(TRM_SYSTEM,
            "the C compiler '%s' did not build the kernels (set CC to gcc or clang): %s%.1500s",
            trm_environment("CC", "cc"), why, trm_text_chars(&log));
}

static void unload(void *handle) { dlclose(handle); }

/* False if a library from the cache cannot be loaded. */
static bool load_cached(trm_arena *owner, const trm_build *build, void **handles) {
  for (int i = 0; i < build->libraries.count; i++) {
    if (build->libraries.at[i].source) continue;
    handles[i] = load_from_memory(build->libraries.at[i].code);
    if (!handles[i]) return false;
    trm_arena_defer(owner, unload, handles[i]);
  }
  return true;
}

void **trm_load_libraries(trm_arena *owner, trm_build *build) {
  const char *compiler = trm_environment("CC", "cc");
  bool has_compiler = is_installed(compiler);
  const char *flags =
      FORMAT("%s -pipe -fPIC -shared -nostdlib", trm_compiler_flags(trm_host_target()->vectors));
  const char *command = FORMAT("%s %s", compiler, flags);
  struct utsname host;
  uname(&host);
  /* A cache is mostly filled where the default compiler is, and then used where none is. */
  build->compiler = FORMAT("%s %s %s", host.machine, has_compiler ? compiler : "cc", flags);
  void **handles = TRM_NEW(trm_scratch(), void *, build->kernels.count);
  trm_find_libraries(build, true);
  if (!load_cached(owner, build, handles)) {
    trm_find_libraries(build, false);
    memset(handles, 0, (size_t)build->kernels.count * sizeof *handles);
  }
  if (!has_compiler) return handles;

  trm_library *libraries = build->libraries.at;
  unit *units = TRM_NEW(trm_scratch(), unit, build->libraries.count);
  const char *work = NULL;
  for (int i = 0; i < build->libraries.count; i++) {
    if (!libraries[i].source) continue;

    if (!work) work = make_work_folder();
    start_compiler(&units[i], command, libraries[i].source, FORMAT("%s/%d", work, i));
  }
  for (int i = 0; i < build->libraries.count; i++) {
    if (!libraries[i].source) continue;
    libraries[i].code = finish_compiler(&units[i]);
    handles[i] = load_compiled(&units[i], libraries[i].code);
    trm_arena_defer(owner, unload, handles[i]);
  }
  if (work) trm_save_libraries(build);
  return handles;
}
