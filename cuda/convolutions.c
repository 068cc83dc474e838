/* Convolutions and their gradients by cuDNN, with algorithms that repeat bit for bit. */
#include "gpu.h"

#define DNN(call) GPU_CHECK(cudnnStatus_t, cudnnGetErrorString, call)

enum { MOST_ALGORITHMS = 32 };

typedef struct {
  cudnnTensorDescriptor_t image, result;
  cudnnFilterDescriptor_t weights;
  cudnnConvolutionDescriptor_t operation;
  int algorithm;
} plan;

static void release(void *own) {
  const plan *p = own;
  if (p->image) cudnnDestroyTensorDescriptor(p->image);
  if (p->result) cudnnDestroyTensorDescriptor(p->result);
  if (p->weights) cudnnDestroyFilterDescriptor(p->weights);
  if (p->operation) cudnnDestroyConvolutionDescriptor(p->operation);
}

static const char *describe(cudnnTensorDescriptor_t *out, cudnnDataType_t type, int axes,
                            const int *sizes) {
  int strides[TRM_GPU_MOST_AXES] = {[1] = 1}, unit = sizes[1];
  for (int i = axes - 1; i > 1; unit *= sizes[i--]) strides[i] = unit;
  strides[0] = unit;
  DNN(cudnnCreateTensorDescriptor(out));
  DNN(cudnnSetTensorNdDescriptor(*out, type, axes, sizes, strides));
  return NULL;
}

/* The three directions have functions and structs that differ only in their names. */
#define CHOOSE(Direction, Short, first, second, written)                                         \
  do {                                                                                           \
    cudnnConvolution##Short##AlgoPerf_t ranked[MOST_ALGORITHMS];                                 \
    int count;                                                                                   \
    DNN(cudnnGetConvolution##Direction##Algorithm_v7(gpu->dnn, first, second, p->operation,      \
                                                     written, MOST_ALGORITHMS, &count, ranked)); \
    for (int i = 0; i < count; i++) {                                                            \
      size_t bytes;                                                                              \
      p->algorithm = (int)ranked[i].algo;                                                        \
      if (!ranked[i].status && ranked[i].determinism == CUDNN_DETERMINISTIC &&                   \
          !cudnnGetConvolution##Direction##WorkspaceSize(gpu->dnn, first, second, p->operation,  \
                                                         written, ranked[i].algo, &bytes) &&     \
          bytes <= GPU_WORKSPACE_BYTES)                                                          \
        return NULL;                                                                             \
    }                                                                                            \
  } while (0)

static const char *choose(trm_gpu *gpu, plan *p, int written) {
  if (written == TRM_GPU_RESULT) CHOOSE(Forward, Fwd, p->image, p->weights, p->result);
  if (written == TRM_GPU_IMAGE) CHOOSE(BackwardData, BwdData, p->weights, p->result, p->image);
  if (written == TRM_GPU_WEIGHTS)
    CHOOSE(BackwardFilter, BwdFilter, p->image, p->result, p->weights);
  return "cuDNN has no deterministic algorithm for this convolution that fits its workspace";
}

static const char *make_plan(trm_gpu *gpu, const trm_gpu_convolution *c, void **out_plan) {
  cudnnDataType_t type = c->dtype == TRM_FLOAT32   ? CUDNN_DATA_FLOAT
                         : c->dtype == TRM_FLOAT16 ? CUDNN_DATA_HALF
                                                   : CUDNN_DATA_BFLOAT16;
  /* For float32, the default lets tensor cores use TF32. */
  cudnnMathType_t math = c->dtype != TRM_FLOAT32 ? CUDNN_TENSOR_OP_MATH
                         : c->allows_tf32        ? CUDNN_DEFAULT_MATH
                                                 : CUDNN_FMA_MATH;
  plan *p;
  if (!gpu->dnn) DNN(cudnnCreate(&gpu->dnn));
  DNN(cudnnSetStream(gpu->dnn, gpu->stream));
  TRY(gpu_need_workspace(gpu));
  TRY(gpu_own(gpu, sizeof *p, release, (void **)&p));
  TRY(describe(&p->image, type, c->rank + 2, c->sizes[TRM_GPU_IMAGE]));
  TRY(describe(&p->result, type, c->rank + 2, c->sizes[TRM_GPU_RESULT]));
  DNN(cudnnCreateFilterDescriptor(&p->weights));
  DNN(cudnnSetFilterNdDescriptor(p->weights, type, CUDNN_TENSOR_NHWC, c->rank + 2,
                                 c->sizes[TRM_GPU_WEIGHTS]));
  DNN(cudnnCreateConvolutionDescriptor(&p->operation));
  DNN(cudnnSetConvolutionNdDescriptor(p->operation, c->rank, c->padding, c->strides, c->dilations,
                                      CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT));
  DNN(cudnnSetConvolutionGroupCount(p->operation, c->groups));
  DNN(cudnnSetConvolutionMathType(p->operation, math));
  TRY(choose(gpu, p, c->written));
  *out_plan = p;
  return NULL;
}

const char *gpu_convolve(trm_gpu *gpu, const trm_gpu_convolution *c, void **known,
                         void *const *buffers) {
  static const float one = 1, zero = 0;
  if (!*known) TRY(make_plan(gpu, c, known));
  const plan *p = *known;
#define RUN(Direction, first, second, written)                                                     \
  DNN(cudnnConvolution##Direction(gpu->dnn, &one, first, buffers[0], second, buffers[1],           \
                                  p->operation, p->algorithm, gpu->workspace, GPU_WORKSPACE_BYTES, \
                                  &zero, written, buffers[2]))
  if (c->written == TRM_GPU_RESULT) RUN(Forward, p->image, p->weights, p->result);
  if (c->written == TRM_GPU_IMAGE) RUN(BackwardData, p->weights, p->result, p->image);
  if (c->written == TRM_GPU_WEIGHTS) RUN(BackwardFilter, p->image, p->result, p->weights);
  return NULL;
}
