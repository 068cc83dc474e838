/* Convolutions and their gradients, each as a cuDNN graph of one operation. */
#include "gpu.h"

#define DNN(call) GPU_CHECK(cudnnStatus_t, cudnnGetErrorString, call)
#define SET(object, name, type, count, values) \
  DNN(cudnnBackendSetAttribute(object, name, CUDNN_TYPE_##type, count, (const void *)(values)))
#define LINK(object, name, other) SET(object, name, BACKEND_DESCRIPTOR, 1, &(other))

enum {
  ROLES = 3,
  MOST_ENGINES = 64,
  ALIGNMENT = 16,
  WORKSPACE_SHARE = 16, /* A plan may take one part in so many of the GPU's memory. */
};

typedef cudnnBackendDescriptor_t descriptor;

typedef struct {
  gpu_plan base;
  descriptor execution;
} plan;

/* What an operation calls its attributes, by the role that it writes. */
#define ATTRIBUTE(direction, name) CUDNN_ATTR_OPERATION_CONVOLUTION_##direction##_##name
#define NAMES(kind, direction, image, weights, result)                                           \
  {                                                                                              \
    CUDNN_BACKEND_OPERATION_CONVOLUTION_##kind##_DESCRIPTOR,                                     \
        {ATTRIBUTE(direction, image), ATTRIBUTE(direction, weights),                             \
         ATTRIBUTE(direction, result)},                                                          \
        ATTRIBUTE(direction, CONV_DESC), ATTRIBUTE(direction, ALPHA), ATTRIBUTE(direction, BETA) \
  }
static const struct names {
  cudnnBackendDescriptorType_t kind;
  cudnnBackendAttributeName_t tensors[ROLES], window, alpha, beta;
} names[ROLES] = {[TRM_GPU_IMAGE] = NAMES(BACKWARD_DATA, BWD_DATA, DX, W, DY),
                  [TRM_GPU_WEIGHTS] = NAMES(BACKWARD_FILTER, BWD_FILTER, X, DW, DY),
                  [TRM_GPU_RESULT] = NAMES(FORWARD, FORWARD, X, W, Y)};
static const int64_t tensor_ids[ROLES] = {'x', 'w', 'y'};

static void destroy(void *own) {
  if (*(descriptor *)own) cudnnBackendDestroyDescriptor(*(descriptor *)own);
}

/* It lasts as long as the GPU, since later ones refer to it. */
static const char *create(trm_gpu *gpu, cudnnBackendDescriptorType_t kind, descriptor *out) {
  descriptor *own;
  TRY(gpu_own(gpu, sizeof *own, destroy, (void **)&own));
  DNN(cudnnBackendCreateDescriptor(kind, own));
  *out = *own;
  return NULL;
}

static const char *describe_tensor(trm_gpu *gpu, const trm_gpu_convolution *c, int role,
                                   descriptor *out) {
  const cudnnDataType_t type = c->dtype == TRM_FLOAT32   ? CUDNN_DATA_FLOAT
                               : c->dtype == TRM_FLOAT16 ? CUDNN_DATA_HALF
                                                         : CUDNN_DATA_BFLOAT16;
  const int64_t *sizes = c->sizes[role], axes = c->rank + 2, alignment = ALIGNMENT;
  int64_t strides[TRM_GPU_MOST_AXES] = {[1] = 1}, unit = sizes[1];
  for (int64_t i = axes - 1; i > 1; unit *= sizes[i--]) strides[i] = unit;
  strides[0] = unit;
  TRY(create(gpu, CUDNN_BACKEND_TENSOR_DESCRIPTOR, out));
  SET(*out, CUDNN_ATTR_TENSOR_DATA_TYPE, DATA_TYPE, 1, &type);
  SET(*out, CUDNN_ATTR_TENSOR_DIMENSIONS, INT64, axes, sizes);
  SET(*out, CUDNN_ATTR_TENSOR_STRIDES, INT64, axes, strides);
  SET(*out, CUDNN_ATTR_TENSOR_UNIQUE_ID, INT64, 1, &tensor_ids[role]);
  SET(*out, CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, INT64, 1, &alignment);
  DNN(cudnnBackendFinalize(*out));
  return NULL;
}

static const char *describe_window(trm_gpu *gpu, const trm_gpu_convolution *c, descriptor *out) {
  const cudnnDataType_t sums = CUDNN_DATA_FLOAT;
  const cudnnConvolutionMode_t mode = CUDNN_CROSS_CORRELATION;
  TRY(create(gpu, CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR, out));
  SET(*out, CUDNN_ATTR_CONVOLUTION_COMP_TYPE, DATA_TYPE, 1, &sums);
  SET(*out, CUDNN_ATTR_CONVOLUTION_CONV_MODE, CONVOLUTION_MODE, 1, &mode);
  SET(*out, CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, INT64, 1, &c->rank);
  SET(*out, CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, INT64, c->rank, c->padding);
  SET(*out, CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, INT64, c->rank, c->padding);
  SET(*out, CUDNN_ATTR_CONVOLUTION_DILATIONS, INT64, c->rank, c->dilations);
  SET(*out, CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, INT64, c->rank, c->strides);
  DNN(cudnnBackendFinalize(*out));
  return NULL;
}

/* The graph is not yet finalised. */
static const char *describe_graph(trm_gpu *gpu, const trm_gpu_convolution *c, descriptor *out) {
  static const float one = 1, zero = 0;
  const struct names *name = &names[c->written];
  descriptor tensors[ROLES], window, operation;
  for (int role = 0; role < ROLES; role++) TRY(describe_tensor(gpu, c, role, &tensors[role]));
  TRY(describe_window(gpu, c, &window));
  TRY(create(gpu, name->kind, &operation));
  for (int role = 0; role < ROLES; role++) LINK(operation, name->tensors[role], tensors[role]);
  LINK(operation, name->window, window);
  SET(operation, name->alpha, FLOAT, 1, &one);
  SET(operation, name->beta, FLOAT, 1, &zero);
  DNN(cudnnBackendFinalize(operation));
  TRY(create(gpu, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR, out));
  LINK(*out, CUDNN_ATTR_OPERATIONGRAPH_OPS, operation);
  SET(*out, CUDNN_ATTR_OPERATIONGRAPH_HANDLE, HANDLE, 1, &gpu->dnn);
  return NULL;
}

/* Float32 on tensor cores is TF32. */
static bool rules_out(const trm_gpu_convolution *c, cudnnBackendNumericalNote_t note) {
  return note == CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS ||
         note == CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION ||
         (note == CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC && c->must_repeat) ||
         (note == CUDNN_NUMERICAL_NOTE_TENSOR_CORE && c->dtype == TRM_FLOAT32 && !c->allows_tf32);
}

/* Takes the configuration for the plan, unless it does not suit or does not build. */
static const char *try_engine(trm_gpu *gpu, plan *p, descriptor configuration) {
  cudnnBackendNumericalNote_t notes[CUDNN_NUMERICAL_NOTE_TYPE_COUNT];
  descriptor engine;
  int64_t count, workspace;
  TRY(create(gpu, CUDNN_BACKEND_ENGINE_DESCRIPTOR, &engine));
  DNN(cudnnBackendGetAttribute(configuration, CUDNN_ATTR_ENGINECFG_ENGINE,
                               CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &count, (void *)&engine));
  DNN(cudnnBackendGetAttribute(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE,
                               CUDNN_NUMERICAL_NOTE_TYPE_COUNT, &count, notes));
  for (int64_t i = 0; i < count; i++)
    if (rules_out(&p->base.key.convolution, notes[i])) return NULL;
  TRY(create(gpu, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, &p->execution));
  SET(p->execution, CUDNN_ATTR_EXECUTION_PLAN_HANDLE, HANDLE, 1, &gpu->dnn);
  LINK(p->execution, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configuration);
  if (cudnnBackendFinalize(p->execution)) return NULL;
  DNN(cudnnBackendGetAttribute(p->execution, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE,
                               CUDNN_TYPE_INT64, 1, &count, &workspace));
  if ((size_t)workspace <= gpu->memory_bytes / WORKSPACE_SHARE)
    gpu_accept_plan(gpu, &p->base, (size_t)workspace);
  return NULL;
}

/* Goes through the engines as one heuristic ranks them. */
static const char *search(trm_gpu *gpu, plan *p, descriptor graph, cudnnBackendHeurMode_t mode) {
  descriptor heuristic, ranked[MOST_ENGINES];
  int64_t count;
  TRY(create(gpu, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, &heuristic));
  LINK(heuristic, CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph);
  SET(heuristic, CUDNN_ATTR_ENGINEHEUR_MODE, HEUR_MODE, 1, &mode);
  if (cudnnBackendFinalize(heuristic) ||
      cudnnBackendGetAttribute(heuristic, CUDNN_ATTR_ENGINEHEUR_RESULTS,
                               CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, &count, NULL) ||
      !count)
    return NULL;
  int64_t wanted = count < MOST_ENGINES ? count : MOST_ENGINES;
  for (int64_t i = 0; i < wanted; i++)
    TRY(create(gpu, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, &ranked[i]));
  DNN(cudnnBackendGetAttribute(heuristic, CUDNN_ATTR_ENGINEHEUR_RESULTS,
                               CUDNN_TYPE_BACKEND_DESCRIPTOR, wanted, &count, (void *)ranked));
  for (int64_t i = 0; i < count && i < wanted && !p->base.is_found; i++)
    TRY(try_engine(gpu, p, ranked[i]));
  return NULL;
}

static const char *make_plan(trm_gpu *gpu, const trm_gpu_convolution *c) {
  plan *p;
  descriptor graph;
  if (!gpu->dnn) DNN(cudnnCreate(&gpu->dnn));
  DNN(cudnnSetStream(gpu->dnn, gpu->stream));
  TRY(gpu_add_plan(gpu, c, sizeof *c, sizeof *p, NULL, (void **)&p));
  TRY(describe_graph(gpu, c, &graph));
  if (cudnnBackendFinalize(graph)) return NULL;
  TRY(search(gpu, p, graph, CUDNN_HEUR_MODE_A));
  return p->base.is_found ? NULL : search(gpu, p, graph, CUDNN_HEUR_MODE_FALLBACK);
}

const char *gpu_plan_convolution(trm_gpu *gpu, const trm_gpu_convolution *c, bool *out_found) {
  if (!gpu_find_plan(gpu, c, sizeof *c)) TRY(make_plan(gpu, c));
  *out_found = gpu_find_plan(gpu, c, sizeof *c)->is_found;
  return NULL;
}

static const char *execute(trm_gpu *gpu, const trm_gpu_convolution *c, descriptor pack,
                           void *const *buffers) {
  void *by_role[ROLES];
  for (int role = 0, read = 0; role < ROLES; role++)
    by_role[role] = buffers[role == c->written ? ROLES - 1 : read++];
  SET(pack, CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, VOID_PTR, ROLES, by_role);
  SET(pack, CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, INT64, ROLES, tensor_ids);
  SET(pack, CUDNN_ATTR_VARIANT_PACK_WORKSPACE, VOID_PTR, 1, &gpu->workspace);
  DNN(cudnnBackendFinalize(pack));
  DNN(cudnnBackendExecute(gpu->dnn, ((const plan *)gpu_find_plan(gpu, c, sizeof *c))->execution,
                          pack));
  return NULL;
}

const char *gpu_convolve(trm_gpu *gpu, const trm_gpu_convolution *c, void *const *buffers) {
  descriptor pack;
  TRY(gpu_need_workspace(gpu));
  DNN(cudnnBackendCreateDescriptor(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, &pack));
  const char *failure = execute(gpu, c, pack, buffers);
  destroy((void *)&pack);
  return failure;
}
