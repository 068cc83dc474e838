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

static const char *enter(trm_gpu *gpu) {
  CUDA(cudaSetDevice(gpu->ordinal));
  return NULL;
}

static const char *open_gpu(int ordinal, trm_gpu **out_gpu, int *out_architecture,
                            int *out_compiler) {
  int count, major, minor;
  CUDA(cudaGetDeviceCount(&count));
  if (ordinal >= count) return gpu_failure("the machine has %d GPUs", count);
  CUDA(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, ordinal));
  CUDA(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, ordinal));
  if (major < 8)
    return gpu_failure("its compute capability is %d.%d, and must be 8.0 or more", major, minor);
  *out_architecture = 10 * major + minor;
  trm_gpu *gpu = *out_gpu = calloc(1, sizeof *gpu);
  if (!gpu) return "out of memory on the host";
  gpu->ordinal = ordinal;
  TRY(enter(gpu));
  CUDA(cudaStreamCreateWithFlags(&gpu->stream, cudaStreamNonBlocking));
  CUDA(cudaStreamCreateWithFlags(&gpu->uploads, cudaStreamNonBlocking));
  return gpu_compiler_version(out_compiler);
}

static void close_gpu(trm_gpu *gpu) {
  enter(gpu);
  if (gpu->stream) gpu_wait(gpu);
  for (resource *each; (each = gpu->resources); free(each)) {
    gpu->resources = each->older;
    each->release(each->data);
  }
  gpu_free_slots(gpu);
  if (gpu->blas) cublasLtDestroy(gpu->blas);
  if (gpu->dnn) cudnnDestroy(gpu->dnn);
  if (gpu->uploads) cudaStreamDestroy(gpu->uploads);
  if (gpu->stream) cudaStreamDestroy(gpu->stream);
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

const char *gpu_need_workspace(trm_gpu *gpu) {
  return gpu->workspace ? NULL : allocate(gpu, GPU_WORKSPACE_BYTES, &gpu->workspace);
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
  gpu->is_recording = true;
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

static const char *end_recording(trm_gpu *gpu, void **out_graph) {
  recording *r;
  TRY(gpu_own(gpu, sizeof *r, release_recording, (void **)&r));
  gpu->is_recording = false;
  CUDA(cudaStreamEndCapture(gpu->stream, &r->graph));
  CUDA(cudaGraphInstantiate(&r->executable, r->graph, 0));
  *out_graph = r->executable;
  return NULL;
}

static const char *replay(trm_gpu *gpu, void *graph) {
  CUDA(cudaGraphLaunch(graph, gpu->stream));
  return NULL;
}

TRM_API const trm_gpu_driver trm_cuda_driver = {
    TRM_VERSION, open_gpu,     close_gpu,    gpu_compile,     load,          find_kernel,
    enter,       allocate,     copy,         gpu_upload,      gpu_download,  gpu_wait,
    launch,      gpu_multiply, gpu_convolve, begin_recording, end_recording, replay};
