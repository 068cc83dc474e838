/* NVRTC really compiles each file, for sm_80 and sm_90, but the "cubin" is the source. Loading
 * builds that for the host. A block's threads are coroutines, which take turns at barriers. */
#include <dlfcn.h>
#include <nvrtc.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#include "simulator.h"

enum { THREADS = 256, STACK_BYTES = 64 << 10, MOST_POINTERS = 128 };

static _Thread_local const char *source;

static void *real(const char *name) {
  return dlsym(dlopen("libnvrtc.so.13", RTLD_NOW | RTLD_NOLOAD), name);
}
#define REAL(name) ((__typeof__(name) *)real(#name))

nvrtcResult nvrtcVersion(int *major, int *minor) { return *major = *minor = 0; }

nvrtcResult nvrtcCreateProgram(nvrtcProgram *program, const char *text, const char *name, int count,
                               const char *const *headers, const char *const *names) {
  return REAL(nvrtcCreateProgram)(program, source = text, name, count, headers, names);
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char *const *options) {
  const char *older[16] = {"--gpu-architecture=sm_80"};
  MUST(count <= 16 && !strcmp(options[0], "--gpu-architecture=sm_90"));
  memcpy(older + 1, options + 1, (size_t)(count - 1) * sizeof *options);
  if (getenv("SIMULATOR_SKIPS_NVRTC")) return 0;
  nvrtcResult result = REAL(nvrtcCompileProgram)(program, count, options);
  return result ? result : REAL(nvrtcCompileProgram)(program, count, older);
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t *bytes) {
  return MUST(program), *bytes = strlen(source) + 1, 0;
}
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char *code) {
  return MUST(program), memcpy(code, source, strlen(source) + 1), 0;
}

struct CUkern_st {
  void (*run)(void *const *pointers);
  size_t pointers;
  cudaKernel_t older;
};

struct CUlib_st {
  void *handle;
  const char *source;
  cudaKernel_t kernels;
};

cudaError_t cudaLibraryLoadData(cudaLibrary_t *library, const void *code,
                                enum cudaJitOption *options, void **values, unsigned count,
                                enum cudaLibraryOption *others, void **other_values,
                                unsigned other_count) {
  MUST(!options && !values && !count && !others && !other_values && !other_count);
  char folder[] = "/tmp/simulator-XXXXXX", input[64], output[64];
  MUST(mkdtemp(folder));
  snprintf(input, sizeof input, "%s/kernels.cc", folder);
  snprintf(output, sizeof output, "%s/kernels.so", folder);
  FILE *file = fopen(input, "w");
  MUST(file && fputs(code, file) >= 0 && !fclose(file));
  char *command[] = {"c++",
                     "-std=c++20",
                     "-O0",
                     "-w",
                     "-fwrapv",
                     "-fsanitize=alignment",
                     "-fsanitize-undefined-trap-on-error",
                     "-ffp-contract=off",
                     "-fno-gnu-unique",
                     "-shared",
                     "-fPIC",
                     "-include",
                     THREAD_HEADER,
                     input,
                     "-o",
                     output,
                     NULL};
  pid_t compiler;
  int status;
  MUST(!posix_spawnp(&compiler, command[0], NULL, NULL, command, environ) &&
       waitpid(compiler, &status, 0) > 0 && !status);
  *library = calloc(1, sizeof **library);
  **library = (struct CUlib_st){dlopen(output, RTLD_NOW), code};
  MUST((*library)->handle && !unlink(input) && !unlink(output) && !rmdir(folder));
  return 0;
}

static _Thread_local struct {
  ucontext_t scheduler, threads[THREADS];
  char *stacks;
  const struct launch *launch;
  unsigned block, thread, finished;
} now;

static void barrier(void) { swapcontext(&now.threads[now.thread], &now.scheduler); }
static unsigned position(int of_block) { return of_block ? now.block : now.thread; }

cudaError_t cudaLibraryGetKernel(cudaKernel_t *kernel, cudaLibrary_t library, const char *name) {
  char opening[64];
  snprintf(opening, sizeof opening, "TRM_KERNEL(%s,", name);
  const char *found = strstr(library->source, opening);
  if (!found) return cudaErrorSymbolNotFound;
  *(void **)dlsym(library->handle, "simulated_barrier") = (void *)barrier;
  *(void **)dlsym(library->handle, "simulated_position") = (void *)position;
  *kernel = calloc(1, sizeof **kernel);
  **kernel = (struct CUkern_st){dlsym(library->handle, name),
                                strtoul(found + strlen(opening), NULL, 10), library->kernels};
  library->kernels = *kernel;
  return 0;
}

cudaError_t cudaLibraryUnload(cudaLibrary_t library) {
  for (cudaKernel_t each; (each = library->kernels); free(each)) library->kernels = each->older;
  dlclose(library->handle);
  return free(library), 0;
}

typedef struct launch {
  const struct CUkern_st *kernel;
  unsigned blocks;
  void *pointers[MOST_POINTERS];
} launch;

static void run_thread(void) {
  now.launch->kernel->run(now.launch->pointers);
  now.finished++;
}

static void start_thread(void) {
  ucontext_t *context = &now.threads[now.thread];
  getcontext(context);
  context->uc_stack = (stack_t){now.stacks + (size_t)now.thread * STACK_BYTES, 0, STACK_BYTES};
  context->uc_link = &now.scheduler;
  makecontext(context, run_thread, 0);
  swapcontext(&now.scheduler, context);
}

/* Blocks run backwards, since no order is promised. If one thread meets no barrier, none may. */
static void run_launch(const void *data) {
  now.launch = data;
  if (!now.stacks)
    now.stacks = mmap(NULL, (size_t)THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  for (now.block = now.launch->blocks; now.block--;) {
    now.finished = 0;
    for (now.thread = 0; now.thread < THREADS; now.thread++)
      (now.finished ? run_thread : start_thread)();
    while (!now.finished)
      for (now.thread = 0; now.thread < THREADS; now.thread++)
        swapcontext(&now.scheduler, &now.threads[now.thread]);
    MUST(now.finished == THREADS);
  }
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **parameters,
                             size_t shared, cudaStream_t stream) {
  launch call = {kernel, grid.x};
  MUST(grid.x && grid.y * grid.z * block.y * block.z == 1 && block.x == THREADS && !shared);
  for (size_t i = 0; i < call.kernel->pointers; i++)
    call.pointers[i] = on_host(((void **)parameters[0])[i]);
  return enqueue(stream, run_launch, &call, sizeof call) ? 0 : cudaErrorStreamCaptureInvalidated;
}
