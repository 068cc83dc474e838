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

/* [batch,m,n] from x [batch,m,k], y [batch,k,n] and perhaps a bias [n] of the result's type. That
 * type is float32 or the operands'. Sums are float32. */
typedef struct trm_gpu_product {
  int64_t dtype, result_dtype, allows_tf32, has_bias;
  int64_t batch, m, n, k;
  trm_gpu_matrix x, y;
} trm_gpu_product;

typedef enum { TRM_GPU_IMAGE, TRM_GPU_WEIGHTS, TRM_GPU_RESULT } trm_gpu_role;

/* It reads the tensors of two roles, in order, and writes the third: the result, or a gradient. All
 * are dense, with the channels last. Sizes are listed with the channels second, and imply the
 * groups. */
typedef struct trm_gpu_convolution {
  int64_t dtype, allows_tf32, must_repeat, written, rank;
  int64_t sizes[3][TRM_GPU_MOST_AXES];
  int64_t padding[3], strides[3], dilations[3];
} trm_gpu_convolution;

typedef struct trm_gpu_facts {
  int architecture;   /* 90 is sm_90. */
  char compiler[192]; /* All that affects a kernel's code, but for its source. */
} trm_gpu_facts;

typedef struct trm_gpu_driver {
  const char *release; /* It must be the core's. */
  /* If it `wraps`, the ordinal counts round the machine's GPUs. If it fails, `*out_gpu` must still
   * be closed. */
  const char *(*open)(int ordinal, bool wraps, trm_gpu **out_gpu, trm_gpu_facts *out_facts);
  /* Frees all that the other functions made for it. */
  void (*close)(trm_gpu *gpu);
  /* Needs no GPU, and any thread may call it. The caller frees the code. */
  const char *(*compile)(const char *source, int architecture, char **out_code, size_t *out_bytes);
  /* It keeps a copy of the code. */
  const char *(*load)(trm_gpu *gpu, const char *code, size_t bytes, void **out_library);
  const char *(*find_kernel)(void *library, const char *name, void **out_kernel);

  /* The calls below come between these, which make it the thread's device and restore the thread's
   * own. Either may be repeated. */
  const char *(*enter)(trm_gpu *gpu);
  void (*leave)(trm_gpu *gpu);
  /* Whether the library has a way to do it. All plans are made before any is used. */
  const char *(*plan_product)(trm_gpu *gpu, const trm_gpu_product *product, bool *out_found);
  const char *(*plan_convolution)(trm_gpu *gpu, const trm_gpu_convolution *convolution,
                                  bool *out_found);
  /* Zeroed. Its message starts with "out of memory" if that is why it failed. */
  const char *(*allocate)(trm_gpu *gpu, size_t bytes, void **out);
  const char *(*copy)(trm_gpu *gpu, void *to, const void *from, size_t bytes);
  /* The host may change `from` at once. */
  const char *(*upload)(trm_gpu *gpu, void *to, const void *from, size_t bytes);
  /* `to` is filled by the end of the next `wait`, and never later. */
  const char *(*download)(trm_gpu *gpu, void *to, const void *from, size_t bytes);

  const char *(*wait)(trm_gpu *gpu);

  /* The kernel's one parameter is a struct of pointers. */
  const char *(*launch)(trm_gpu *gpu, void *kernel, unsigned blocks, void *const *pointers);
  /* The first call of either is not recorded. */
  const char *(*multiply)(trm_gpu *gpu, const trm_gpu_product *product, void *const *buffers);
  const char *(*convolve)(trm_gpu *gpu, const trm_gpu_convolution *convolution,
                          void *const *buffers);

  /* In between, `copy` and the three calls above are recorded and not run. The second gives NULL if
   * the recording was spoilt, and the GPU is then as it was. */
  const char *(*begin_recording)(trm_gpu *gpu);
  void *(*end_recording)(trm_gpu *gpu);
  const char *(*replay)(trm_gpu *gpu, void *graph);
} trm_gpu_driver;

#endif
