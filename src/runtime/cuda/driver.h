/* The interface of libtremula_cuda, which alone links NVIDIA's libraries. The core loads it on
 * demand.
 *
 * Each function gives NULL, or a message that lasts until the thread's next call. Work is queued in
 * order, and only `wait` waits for it. */
#ifndef TRM_RUNTIME_CUDA_DRIVER_H
#define TRM_RUNTIME_CUDA_DRIVER_H

#include <tremula/base.h>

enum { TRM_GPU_BLOCK = 256, TRM_GPU_MOST_AXES = 5 };

typedef struct trm_gpu trm_gpu;

/* A stack of row-major matrices or, if `is_transposed`, of column-major ones. In elements. */
typedef struct trm_gpu_matrix {
  int64_t offset, leading, batch_stride, is_transposed;
} trm_gpu_matrix;

/* Float32 [batch,m,n] from x [batch,m,k], y [batch,k,n] and perhaps a bias [n]. */
typedef struct trm_gpu_product {
  int64_t dtype, allows_tf32, has_bias;
  int64_t batch, m, n, k;
  trm_gpu_matrix x, y;
} trm_gpu_product;

typedef enum { TRM_GPU_IMAGE, TRM_GPU_WEIGHTS, TRM_GPU_RESULT } trm_gpu_role;

/* It reads the tensors of two roles, in order, and writes the third: the result, or a gradient. All
 * are dense, with the channels last. Sizes are listed with the channels second. */
typedef struct trm_gpu_convolution {
  int dtype, allows_tf32, written, rank, groups;
  int sizes[3][TRM_GPU_MOST_AXES];
  int padding[3], strides[3], dilations[3];
} trm_gpu_convolution;

typedef struct trm_gpu_driver {
  const char *release; /* It must be the core's. */
  /* Architecture 90 is sm_90. If it fails, `*out_gpu` must still be closed. */
  const char *(*open)(int ordinal, trm_gpu **out_gpu, int *out_architecture, int *out_compiler);
  /* Frees all that the other functions made for it. */
  void (*close)(trm_gpu *gpu);
  /* Needs no GPU, and any thread may call it. The caller frees the code. */
  const char *(*compile)(const char *source, int architecture, char **out_code, size_t *out_bytes);
  /* It keeps a copy of the code. */
  const char *(*load)(trm_gpu *gpu, const char *code, size_t bytes, void **out_library);
  const char *(*find_kernel)(void *library, const char *name, void **out_kernel);

  /* Makes it the calling thread's device. */
  const char *(*enter)(trm_gpu *gpu);
  /* Zeroed. Its message starts with "out of memory" if that is why it failed. */
  const char *(*allocate)(trm_gpu *gpu, size_t bytes, void **out);
  const char *(*copy)(trm_gpu *gpu, void *to, const void *from, size_t bytes);
  /* The host may change `from` at once. */
  const char *(*upload)(trm_gpu *gpu, void *to, const void *from, size_t bytes);
  /* `to` is filled by the end of the next `wait`, and never later. */
  const char *(*download)(trm_gpu *gpu, void *to, const void *from, size_t bytes);
  /* Also drops a recording that has not ended. */
  const char *(*wait)(trm_gpu *gpu);

  /* The kernel's one parameter is a struct of pointers. */
  const char *(*launch)(trm_gpu *gpu, void *kernel, unsigned blocks, void *const *pointers);
  /* `*plan` starts as NULL, and keeps what the first call chose. That call is not recorded. */
  const char *(*multiply)(trm_gpu *gpu, const trm_gpu_product *product, void **plan,
                          void *const *buffers);
  const char *(*convolve)(trm_gpu *gpu, const trm_gpu_convolution *convolution, void **plan,
                          void *const *buffers);

  /* In between, `copy` and the three calls above are recorded and not run. */
  const char *(*begin_recording)(trm_gpu *gpu);
  const char *(*end_recording)(trm_gpu *gpu, void **out_graph);
  const char *(*replay)(trm_gpu *gpu, void *graph);
} trm_gpu_driver;

#endif
