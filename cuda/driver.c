/* The device, its memory, kernels and graphs. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gpu.h"

typedef struct gpu_resource {
  struct gpu_resource *older;
  void (*release)(void *);
  max_align_t data[];
} resource;

const char *gpu_failure(const char *format, ...) {
  static _Thread_local char message[1024];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  return message;
}

const char *gpu_own(trm_gpu *gpu, size_t bytes, void (*release)(void *), void **out) {
  resource *added = calloc(1, sizeof *added + bytes);
  if (!added) return "out of memory on the host";
  added->older = gpu->resources;
  added->release = release;
  gpu->resources = added;
  *out = added->data;
  return NULL;
}

static const char *start(trm_gpu *gpu) {
  size_t available;
  CUDA(cudaMemGetInfo(&available, &gpu->memory_bytes));
  CUDA(cudaStreamCreateWithFlags(&gpu->stream, cudaStreamNonBlocking));
  CUDA(cudaStreamCreateWithFlags(&gpu->uploads, cudaStreamNonBlocking));
  return NULL;
}

static const char *open_gpu(int ordinal, bool wraps, trm_gpu **out_gpu, trm_gpu_facts *out_facts) {
  trm_gpu *gpu = *out_gpu = calloc(1, sizeof *gpu);
  if (!gpu) return "out of memory on the host";
  TRY(gpu_choose(gpu, ordinal, wraps, &out_facts->architecture));
  TRY(gpu_enter(gpu));
  const char *failure = start(gpu);
  gpu_leave(gpu);
  return failure ? failure : gpu_describe_compiler(out_facts);
}

static void close_gpu(trm_gpu *gpu) {
  if (gpu->context) gpu_enter(gpu);
  if (gpu->stream) gpu_wait(gpu);
  for (resource *each; (each = gpu->resources); free(each)) {
    gpu->resources = each->older;
    if (each->release) each->release(each->data);
  }
  gpu_free_slots(gpu);
  if (gpu->blas) cublasLtDestroy(gpu->blas);
  if (gpu->dnn) cudnnDestroy(gpu->dnn);
  if (gpu->uploads) cudaStreamDestroy(gpu->uploads);
  if (gpu->stream) cudaStreamDestroy(gpu->stream);
  gpu_leave(gpu);
  free(gpu);
}

const char *gpu_malloc(size_t bytes, void **out) {
  size_t available, total;
  cudaError_t status = cudaMalloc(out, bytes);
  if (!status) return NULL;
  *out = NULL;
  cudaGetLastError(); /* So that another user of the runtime does not find it. */
  if (status != cudaErrorMemoryAllocation)
    return gpu_failure("cudaMalloc failed: %s", cudaGetErrorString(status));
  CUDA(cudaMemGetInfo(&available, &total));
  return gpu_failure("out of memory on the GPU: %zu bytes are needed, and %zu of %zu are free",
                     bytes, available, total);
}

static void release_memory(void *memory) { cudaFree(*(void **)memory); }

static const char *allocate(trm_gpu *gpu, size_t bytes, void **out) {
  void **memory;
  TRY(gpu_own(gpu, sizeof *memory, release_memory, (void **)&memory));
  TRY(gpu_malloc(bytes ? bytes : 1, memory));
  CUDA(cudaMemsetAsync(*out = *memory, 0, bytes, gpu->stream));
  return NULL;
}

gpu_plan *gpu_find_plan(const trm_gpu *gpu, const void *key, size_t key_bytes) {
  gpu_plan *plan = gpu->plans;
  while (plan && (plan->key_bytes != key_bytes || memcmp(&plan->key, key, key_bytes) != 0))
    plan = plan->older;
  return plan;
}

const char *gpu_add_plan(trm_gpu *gpu, const void *key, size_t key_bytes, size_t plan_bytes,
                         void (*release)(void *), void **out_plan) {
  TRY(gpu_own(gpu, plan_bytes, release, out_plan));
  gpu_plan *plan = *out_plan;
  *plan = (gpu_plan){.older = gpu->plans, .key_bytes = key_bytes};
  memcpy(&plan->key, key, key_bytes);
  gpu->plans = plan;
  return NULL;
}

void gpu_accept_plan(trm_gpu *gpu, gpu_plan *plan, size_t workspace_bytes) {
  plan->is_found = true;
  if (workspace_bytes > gpu->workspace_bytes) gpu->workspace_bytes = workspace_bytes;
}

const char *gpu_need_workspace(trm_gpu *gpu) {
  return gpu->workspace ? NULL : allocate(gpu, gpu->workspace_bytes, &gpu->workspace);
}

static const char *copy(trm_gpu *gpu, void *to, const void *from, size_t bytes) {
  if (bytes) CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, gpu->stream));
  return NULL;
}

typedef struct {
  cudaLibrary_t handle;
  max_align_t code[];
} library;

static void release_library(void *own) {
  if (((library *)own)->handle) cudaLibraryUnload(((library *)own)->handle);
}

static const char *load(trm_gpu *gpu, const char *code, size_t bytes, void **out_library) {
  library *own;
  TRY(gpu_own(gpu, sizeof *own + bytes, release_library, (void **)&own));
  memcpy(own->code, code, bytes);
  CUDA(cudaLibraryLoadData(&own->handle, own->code, NULL, NULL, 0, NULL, NULL, 0));
  *out_library = own->handle;
  return NULL;
}

static const char *find_kernel(void *handle, const char *name, void **out_kernel) {
  CUDA(cudaLibraryGetKernel((cudaKernel_t *)out_kernel, handle, name));
  return NULL;
}

static const char *launch(trm_gpu *gpu, void *kernel, unsigned blocks, void *const *pointers) {
  void *parameters[] = {(void *)pointers};
  dim3 grid = {blocks, 1, 1}, block = {TRM_GPU_BLOCK, 1, 1};
  CUDA(cudaLaunchKernel(kernel, grid, block, parameters, 0, gpu->stream));
  return NULL;
}

/* Other threads may go on using CUDA meanwhile. */
static const char *begin_recording(trm_gpu *gpu) {
  CUDA(cudaStreamBeginCapture(gpu->stream, cudaStreamCaptureModeThreadLocal));

  return NULL;
}

typedef struct {
  cudaGraph_t graph;
  cudaGraphExec_t executable;
} recording;

static void release_recording(void *own) {
  const recording *r = own;
  if (r->executable) cudaGraphExecDestroy(r->executable);
  if (r->graph) cudaGraphDestroy(r->graph);
}

static void *end_recording(trm_gpu *gpu) {
  recording made = {0}, *kept;
  if (cudaStreamEndCapture(gpu->stream, &made.graph) ||
      cudaGraphInstantiate(&made.executable, made.graph, 0) ||
      gpu_own(gpu, sizeof made, release_recording, (void **)&kept)) {
    release_recording(&made);
    cudaGetLastError();
    return NULL;
  }
  *kept = made;
  return made.executable;
}

static const char *replay(trm_gpu *gpu, void *graph) {
  CUDA(cudaGraphLaunch(graph, gpu->stream));
  return NULL;
}

TRM_API const trm_gpu_driver trm_cuda_driver = {.release = TRM_VERSION,
                                                .open = open_gpu,
                                                .close = close_gpu,
                                                .compile = gpu_compile,
                                                .load = load,
                                                .find_kernel = find_kernel,
                                                .enter = gpu_enter,
                                                .leave = gpu_leave,
                                                .plan_product = gpu_plan_product,
                                                .plan_convolution = gpu_plan_convolution,
                                                .allocate = allocate,
                                                .copy = copy,
                                                .upload = gpu_upload,
                                                .download = gpu_download,
                                                .wait = gpu_wait,
                                                .launch = launch,
                                                .multiply = gpu_multiply,
                                                .convolve = gpu_convolve,
                                                .begin_recording = begin_recording,
                                                .end_recording = end_recording,
                                                .replay = replay};
