/* The inside of libtremula_cuda. runtime/cuda/driver.h says what each function does. */
#ifndef TRM_CUDA_GPU_H
#define TRM_CUDA_GPU_H

#include <cublasLt.h>
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <cudnn_graph.h>

#include "runtime/cuda/driver.h"

enum { GPU_SLOTS = 32 };

/* One transfer's way through pinned memory. */
typedef struct gpu_slot {
  void *pinned, *staged; /* On the host, and on the GPU. */
  size_t capacity;
  cudaEvent_t done;
  void *target; /* Of a download that has yet to be delivered. */
  size_t bytes;
} gpu_slot;

/* A library's way to do one product or convolution. Each kind has a struct that starts with this.
 */
typedef struct gpu_plan {
  struct gpu_plan *older;
  bool is_found;
  size_t key_bytes;
  union {
    trm_gpu_product product;
    trm_gpu_convolution convolution;
  } key;
} gpu_plan;

struct trm_gpu {
  CUcontext context, callers_context;
  bool has_entered;
  size_t memory_bytes;
  cudaStream_t stream, uploads;
  cublasLtHandle_t blas;
  cudnnHandle_t dnn;
  gpu_plan *plans;
  void *workspace; /* Of both libraries, as large as any plan needs. */
  size_t workspace_bytes;
  gpu_slot slots[GPU_SLOTS];
  unsigned next_slot;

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

/* Gives zeroed memory on the host. On closing, `release`, unless NULL, is called on it and it is
 * freed. */
const char *gpu_own(trm_gpu *gpu, size_t bytes, void (*release)(void *), void **out);
const char *gpu_malloc(size_t bytes, void **out);
void gpu_free_slots(trm_gpu *gpu);
const char *gpu_describe_compiler(trm_gpu_facts *facts);

/* NULL if there is none for these parameters. */
gpu_plan *gpu_find_plan(const trm_gpu *gpu, const void *key, size_t key_bytes);
const char *gpu_add_plan(trm_gpu *gpu, const void *key, size_t key_bytes, size_t plan_bytes,
                         void (*release)(void *), void **out_plan);
void gpu_accept_plan(trm_gpu *gpu, gpu_plan *plan, size_t workspace_bytes);
const char *gpu_need_workspace(trm_gpu *gpu);

/* Sets `context`. Fails if there is no such GPU. */
const char *gpu_choose(trm_gpu *gpu, int ordinal, bool wraps, int *out_architecture);
const char *gpu_enter(trm_gpu *gpu);
void gpu_leave(trm_gpu *gpu);

const char *gpu_compile(const char *source, int architecture, char **out_code, size_t *out_bytes);
const char *gpu_upload(trm_gpu *gpu, void *to, const void *from, size_t bytes);
const char *gpu_download(trm_gpu *gpu, void *to, const void *from, size_t bytes);
const char *gpu_wait(trm_gpu *gpu);
const char *gpu_plan_product(trm_gpu *gpu, const trm_gpu_product *product, bool *out_found);
const char *gpu_multiply(trm_gpu *gpu, const trm_gpu_product *product, void *const *buffers);
const char *gpu_plan_convolution(trm_gpu *gpu, const trm_gpu_convolution *convolution,
                                 bool *out_found);
const char *gpu_convolve(trm_gpu *gpu, const trm_gpu_convolution *convolution,
                         void *const *buffers);

#endif
