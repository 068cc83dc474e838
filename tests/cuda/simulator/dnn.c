/* cuDNN's convolutions in two dimensions. */
#include <cudnn.h>

#include "elements.h"

struct cudnnContext {
  cudaStream_t stream;
};

/* Also serves as a filter. */
struct cudnnTensorStruct {
  cudaDataType type;
  int sizes[4], strides[4];
};

struct cudnnConvolutionStruct {
  int padding[2], strides[2], dilations[2], groups;
};

enum { X, W, Y };

typedef struct {
  struct cudnnConvolutionStruct how;
  struct cudnnTensorStruct shapes[3];
  void *data[3];
  int written;
} convolution;

#define OBJECT(Name, type)                                                                   \
  cudnnStatus_t cudnnCreate##Name(cudnn##type##_t *out) { return *out = calloc(1, 128), 0; } \
  cudnnStatus_t cudnnDestroy##Name(cudnn##type##_t own) { return free(own), 0; }
OBJECT(, Handle)
OBJECT(TensorDescriptor, TensorDescriptor)
OBJECT(FilterDescriptor, FilterDescriptor)
OBJECT(ConvolutionDescriptor, ConvolutionDescriptor)

const char *cudnnGetErrorString(cudnnStatus_t status) {
  return status ? "a simulated error" : "no error";
}
cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  return handle->stream = stream, 0;
}
cudnnStatus_t cudnnSetConvolutionGroupCount(cudnnConvolutionDescriptor_t how, int groups) {
  return how->groups = groups, 0;
}
cudnnStatus_t cudnnSetConvolutionMathType(cudnnConvolutionDescriptor_t how, cudnnMathType_t math) {
  return MUST(how && math <= CUDNN_FMA_MATH), 0;
}

cudnnStatus_t cudnnSetTensorNdDescriptor(cudnnTensorDescriptor_t own, cudnnDataType_t type,
                                         int axes, const int sizes[], const int strides[]) {
  MUST(axes == 4);
  own->type = type == CUDNN_DATA_FLOAT  ? CUDA_R_32F
              : type == CUDNN_DATA_HALF ? CUDA_R_16F
                                        : CUDA_R_16BF;
  memcpy(own->sizes, sizes, sizeof own->sizes);
  memcpy(own->strides, strides, sizeof own->strides);
  return 0;
}

cudnnStatus_t cudnnSetFilterNdDescriptor(cudnnFilterDescriptor_t own, cudnnDataType_t type,
                                         cudnnTensorFormat_t format, int axes, const int n[]) {
  MUST(format == CUDNN_TENSOR_NHWC);
  return cudnnSetTensorNdDescriptor((cudnnTensorDescriptor_t)own, type, axes, n,
                                    (int[]){n[2] * n[3] * n[1], 1, n[3] * n[1], n[1]});
}

cudnnStatus_t cudnnSetConvolutionNdDescriptor(cudnnConvolutionDescriptor_t how, int rank,
                                              const int padding[], const int strides[],
                                              const int dilations[], cudnnConvolutionMode_t mode,
                                              cudnnDataType_t compute) {
  MUST(rank == 2 && mode == CUDNN_CROSS_CORRELATION && compute == CUDNN_DATA_FLOAT);
  for (int i = 0; i < 2; i++) MUST(padding[i] >= 0 && strides[i] > 0 && dilations[i] > 0);
  *how = (struct cudnnConvolutionStruct){
      {padding[0], padding[1]}, {strides[0], strides[1]}, {dilations[0], dilations[1]}, 1};
  return 0;
}

static int64_t place(const struct cudnnTensorStruct *t, int64_t n, int64_t c, int64_t y,
                     int64_t x) {
  return n * t->strides[0] + c * t->strides[1] + y * t->strides[2] + x * t->strides[3];
}

static int64_t count_of(const int *sizes) {
  return (int64_t)sizes[0] * sizes[1] * sizes[2] * sizes[3];
}

/* Each term joins one element of each of the three tensors. */
static void convolve(const void *data) {
  const convolution *c = data;
  const int *x = c->shapes[X].sizes, *w = c->shapes[W].sizes, *y = c->shapes[Y].sizes;
  int first = (c->written + 1) % 3, second = (c->written + 2) % 3;
  MUST(x[0] == y[0] && x[1] == w[1] * c->how.groups && y[1] == w[0]);
  for (int i = 0; i < 2; i++)
    MUST(y[i + 2] ==
         1 + (x[i + 2] + 2 * c->how.padding[i] - (w[i + 2] - 1) * c->how.dilations[i] - 1) /
                 c->how.strides[i]);
  int64_t count = count_of(c->shapes[c->written].sizes), taps = (int64_t)w[2] * w[3];
  double *sums = calloc((size_t)count, sizeof *sums);
  for (int64_t i = 0; i < count_of(y) * taps; i++) {
    int64_t tap = i % taps, column = i / taps % y[3], row = i / taps / y[3] % y[2];
    int64_t out = i / taps / y[3] / y[2] % y[1], n = i / taps / y[3] / y[2] / y[1];
    int64_t top = row * c->how.strides[0] - c->how.padding[0] + tap / w[3] * c->how.dilations[0];
    int64_t left =
        column * c->how.strides[1] - c->how.padding[1] + tap % w[3] * c->how.dilations[1];
    for (int64_t in = 0; in < w[1] && top >= 0 && top < x[2] && left >= 0 && left < x[3]; in++) {
      int64_t at[] = {place(&c->shapes[X], n, out / (w[0] / c->how.groups) * w[1] + in, top, left),
                      place(&c->shapes[W], out, in, tap / w[3], tap % w[3]),
                      place(&c->shapes[Y], n, out, row, column)};
      sums[at[c->written]] += (double)element(c->shapes[first].type, c->data[first], at[first]) *
                              element(c->shapes[second].type, c->data[second], at[second]);
    }
  }
  for (int64_t i = 0; i < count; i++)
    set_element(c->shapes[c->written].type, c->data[c->written], i, (float)sums[i]);
  free(sums);
}

/* The best algorithm does not repeat, so the second must be chosen. */
#define DIRECTION(Name, Short, First, Second, Third, first_role, second_role, third_role)         \
  cudnnStatus_t cudnnGetConvolution##Name##Algorithm_v7(                                          \
      cudnnHandle_t handle, cudnn##First##Descriptor_t first, cudnn##Second##Descriptor_t second, \
      cudnnConvolutionDescriptor_t how, cudnn##Third##Descriptor_t third, int wanted, int *count, \
      cudnnConvolution##Short##AlgoPerf_t *ranked) {                                              \
    MUST(handle &&first &&second &&how &&third &&wanted >= 2);                                    \
    ranked[0] = (cudnnConvolution##Short##AlgoPerf_t){.algo = 0};                                 \
    ranked[1] =                                                                                   \
        (cudnnConvolution##Short##AlgoPerf_t){.algo = 1, .determinism = CUDNN_DETERMINISTIC};     \
    return *count = 2, 0;                                                                         \
  }                                                                                               \
  cudnnStatus_t cudnnGetConvolution##Name##WorkspaceSize(                                         \
      cudnnHandle_t handle, cudnn##First##Descriptor_t first, cudnn##Second##Descriptor_t second, \
      cudnnConvolutionDescriptor_t how, cudnn##Third##Descriptor_t third,                         \
      cudnnConvolution##Short##Algo_t algorithm, size_t *bytes) {                                 \
    return MUST(handle && first && second && how && third && algorithm <= 1), *bytes = 1024, 0;   \
  }                                                                                               \
  cudnnStatus_t cudnnConvolution##Name(                                                           \
      cudnnHandle_t handle, const void *alpha, cudnn##First##Descriptor_t first,                  \
      const void *first_data, cudnn##Second##Descriptor_t second, const void *second_data,        \
      cudnnConvolutionDescriptor_t how, cudnnConvolution##Short##Algo_t algorithm,                \
      void *workspace, size_t bytes, const void *beta, cudnn##Third##Descriptor_t third,          \
      void *third_data) {                                                                         \
    MUST(*(const float *)alpha == 1 && !*(const float *)beta && algorithm == 1 &&                 \
         on_host(workspace) && bytes >= 1024);                                                    \
    MUST(((uintptr_t)first_data | (uintptr_t)second_data | (uintptr_t)third_data) % 16 == 0);     \
    convolution c = {*how,                                                                        \
                     {[first_role] = *(cudnnTensorDescriptor_t)first,                             \
                      [second_role] = *(cudnnTensorDescriptor_t)second,                           \
                      [third_role] = *(cudnnTensorDescriptor_t)third},                            \
                     {[first_role] = on_host(first_data),                                         \
                      [second_role] = on_host(second_data),                                       \
                      [third_role] = on_host(third_data)},                                        \
                     third_role};                                                                 \
    MUST(c.shapes[X].type == c.shapes[W].type && c.shapes[X].type == c.shapes[Y].type);           \
    return enqueue(handle->stream, convolve, &c, sizeof c), 0;                                    \
  }

DIRECTION(Forward, Fwd, Tensor, Filter, Tensor, X, W, Y)
DIRECTION(BackwardData, BwdData, Filter, Tensor, Tensor, W, Y, X)
DIRECTION(BackwardFilter, BwdFilter, Tensor, Tensor, Filter, X, Y, W)
