/* The inside of libtremula_cuda. runtime/cuda/driver.h says what each function does. */
#ifndef TRM_CUDA_GPU_H
#define TRM_CUDA_GPU_H

#include <cublasLt.h>
#include <cuda_runtime_api.h>
#include <cudnn.h>

#include "runtime/cuda/driver.h"

enum { GPU_SLOTS = 32, GPU_WORKSPACE_BYTES = 256 << 20 };

/* One transfer's way through pinned memory. */
typedef struct gpu_slot {
  void *pinned, *staged; /* On the host, and on the GPU. */
  size_t capacity;
  cudaEvent_t done;
  void *target; /* Of a download that has yet to be delivered. */
  size_t bytes;
} gpu_slot;

struct trm_gpu {
  int ordinal;
  cudaStream_t stream, uploads;
  cublasLtHandle_t blas;
  cudnnHandle_t dnn;
  void *workspace; /* Of both libraries, once one needs it. */
  gpu_slot slots[GPU_SLOTS];
  unsigned next_slot;
  bool is_recording;
  struct gpu_resource *resources;
};

/* Formats the thread's message. */
const char *gpu_failure(const char *format, ...) __attribute__((format(printf, 1, 2)));

#define GPU_CHECK(type, describe, call)                                         \
  do {                                                                          \
    type status_ = (call);                                                      \
    if (status_) return gpu_failure("%s failed: %s", #call, describe(status_)); \
  } while (0)
#define CUDA(call) GPU_CHECK(cudaError_t, cudaGetErrorString, call)
#define TRY(call)                  \
  do {                             \
    const char *failure_ = (call); \
    if (failure_) return failure_; \
  } while (0)

/* Gives zeroed memory on the host. On closing, `release` is called on it and it is freed. */
const char *gpu_own(trm_gpu *gpu, size_t bytes, void (*release)(void *), void **out);
const char *gpu_malloc(size_t bytes, void **out);
const char *gpu_need_workspace(trm_gpu *gpu);
void gpu_free_slots(trm_gpu *gpu);
const char *gpu_compiler_version(int *out_version);

const char *gpu_compile(const char *source, int architecture, char **out_code, size_t *out_bytes);
const char *gpu_upload(trm_gpu *gpu, void *to, const void *from, size_t bytes);
const char *gpu_download(trm_gpu *gpu, void *to, const void *from, size_t bytes);
const char *gpu_wait(trm_gpu *gpu);
const char *gpu_multiply(trm_gpu *gpu, const trm_gpu_product *product, void **plan,
                         void *const *buffers);
const char *gpu_convolve(trm_gpu *gpu, const trm_gpu_convolution *convolution, void **plan,
                         void *const *buffers);

#endif
