/* cuDNN's graphs of one convolution in two dimensions. */
#include <cudnn_graph.h>

#include "elements.h"

struct cudnnContext {
  cudaStream_t stream;
};

enum { X, W, Y, ROLES };
enum { MOST_ATTRIBUTES = 8, MOST_VALUES = 4 };

/* A descriptor is just its attributes, until it is executed. */
typedef struct descriptor {
  cudnnBackendDescriptorType_t kind;
  bool is_final;
  int engine, count; /* The first is an index in `engines`. */
  struct attribute {
    cudnnBackendAttributeName_t name;
    cudnnBackendAttributeType_t type;
    int64_t count;
    union {
      int64_t numbers[MOST_VALUES];
      void *pointers[MOST_VALUES];
      int choice;
      float real;
    };
  } attributes[MOST_ATTRIBUTES];
} descriptor;

/* As the heuristic ranks them. Only the last two must ever run, and one before them if results need
 * not repeat. Only the fallback heuristic knows the very last. */
static const struct engine {
  cudnnBackendNumericalNote_t note;
  int64_t workspace;
  bool fails_to_build;
} engines[] = {
    {CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS},
    {CUDNN_NUMERICAL_NOTE_WINOGRAD, .fails_to_build = true},
    {CUDNN_NUMERICAL_NOTE_FFT, (int64_t)4 << 30},
    {CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC},
    {CUDNN_NUMERICAL_NOTE_TENSOR_CORE, 1 << 20},
    {CUDNN_NUMERICAL_NOTE_STRICT_NAN_PROP, 1 << 10},
};
enum { FIRST_USABLE = 3, ENGINES = sizeof engines / sizeof *engines };

COUNTER simulated_engine_note = -1; /* Of the last to run. */

typedef struct {
  cudaDataType type;
  int64_t sizes[4], strides[4];
} tensor;

typedef struct {
  struct {
    int64_t padding[2], strides[2], dilations[2], groups;
  } how;
  tensor shapes[ROLES];
  void *data[ROLES];
  int written;
} convolution;

const char *cudnnGetErrorString(cudnnStatus_t status) {
  return status ? "a simulated error" : "no error";
}
cudnnStatus_t cudnnCreate(cudnnHandle_t *out) { return *out = calloc(1, sizeof **out), 0; }
cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) { return free(handle), 0; }
cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  return handle->stream = stream, 0;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t kind,
                                           cudnnBackendDescriptor_t *out) {
  descriptor *made = *out = calloc(1, sizeof *made);
  return made->kind = kind, 0;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t own) { return free(own), 0; }

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t own,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void *values) {
  descriptor *d = own;
  MUST(!d->is_final && d->count < MOST_ATTRIBUTES && count <= MOST_VALUES);
  struct attribute *added = &d->attributes[d->count++];
  bool is_wide = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_HANDLE ||
                 type == CUDNN_TYPE_VOID_PTR || type == CUDNN_TYPE_BACKEND_DESCRIPTOR;
  *added = (struct attribute){name, type, count};
  memcpy(added->numbers, values, (size_t)count * (is_wide ? sizeof(int64_t) : sizeof(int)));
  MUST(type != CUDNN_TYPE_BACKEND_DESCRIPTOR || ((descriptor *)added->pointers[0])->is_final);
  return 0;
}

static const struct attribute *find(const descriptor *d, int name, cudnnBackendAttributeType_t type,
                                    int64_t count) {
  const struct attribute *each = d->attributes;
  while ((int)each->name != name) MUST(++each < d->attributes + d->count);
  MUST(each->type == type && each->count == count);
  return each;
}
#define GET(d, name, type, count) find(d, CUDNN_ATTR_##name, CUDNN_TYPE_##type, count)

static const descriptor *linked(const descriptor *d, int name) {
  return find(d, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1)->pointers[0];
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t own) {
  descriptor *d = own;
  if (d->kind == CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
    MUST(GET(d, OPERATIONGRAPH_HANDLE, HANDLE, 1)->pointers[0]);
  if (d->kind == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) {
    MUST(GET(d, EXECUTION_PLAN_HANDLE, HANDLE, 1)->pointers[0]);
    d->engine = linked(d, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG)->engine;
    if (engines[d->engine].fails_to_build || has_fault("engines"))
      return CUDNN_STATUS_NOT_SUPPORTED;
  }
  return d->is_final = true, 0;
}

/* A configuration is a copy of its heuristic, with an engine. */
static int64_t rank_engines(const descriptor *heuristic, int64_t wanted, descriptor *const *out) {
  bool falls_back =
      GET(heuristic, ENGINEHEUR_MODE, HEUR_MODE, 1)->choice == CUDNN_HEUR_MODE_FALLBACK;
  int count = falls_back ? 1 : ENGINES - 1;
  for (int i = 0; i < count && i < wanted; i++) {
    MUST(out[i]->kind == CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
    *out[i] = *heuristic;
    out[i]->engine = falls_back ? ENGINES - 1 : i;
  }
  return count;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t own,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t wanted,
                                       int64_t *count, void *values) {
  const descriptor *d = own;
  MUST(d->is_final);
  *count = 1;
  if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS) {
    *count = rank_engines(d, wanted, (descriptor *const *)values);
  } else if (name == CUDNN_ATTR_ENGINECFG_ENGINE) {
    MUST((*(descriptor **)values)->kind == CUDNN_BACKEND_ENGINE_DESCRIPTOR);
    **(descriptor **)values = *d;
  } else if (name == CUDNN_ATTR_ENGINE_NUMERICAL_NOTE) {
    *(cudnnBackendNumericalNote_t *)values = engines[d->engine].note;
  } else {
    MUST(name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE && type == CUDNN_TYPE_INT64);
    *(int64_t *)values = engines[d->engine].workspace;
  }
  return 0;
}

static int64_t place(const tensor *t, int64_t n, int64_t c, int64_t y, int64_t x) {
  return n * t->strides[0] + c * t->strides[1] + y * t->strides[2] + x * t->strides[3];
}

static int64_t count_of(const int64_t *sizes) { return sizes[0] * sizes[1] * sizes[2] * sizes[3]; }

/* Each term joins one element of each of the three tensors. */
static void convolve(const void *data) {
  const convolution *c = data;
  const int64_t *x = c->shapes[X].sizes, *w = c->shapes[W].sizes, *y = c->shapes[Y].sizes;
  int first = (c->written + 1) % 3, second = (c->written + 2) % 3;
  MUST(x[0] == y[0] && x[1] == w[1] * c->how.groups && y[1] == w[0]);
  for (int i = 0; i < 2; i++)
    MUST(y[i + 2] ==
         1 + (x[i + 2] + 2 * c->how.padding[i] - (w[i + 2] - 1) * c->how.dilations[i] - 1) /
                 c->how.strides[i]);
  int64_t count = count_of(c->shapes[c->written].sizes), taps = w[2] * w[3];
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

static void read_tensor(convolution *c, int role, const descriptor *d, const descriptor *pack) {
  tensor *t = &c->shapes[role];
  int type = GET(d, TENSOR_DATA_TYPE, DATA_TYPE, 1)->choice;
  t->type = type == CUDNN_DATA_FLOAT  ? CUDA_R_32F
            : type == CUDNN_DATA_HALF ? CUDA_R_16F
                                      : CUDA_R_16BF;
  memcpy(t->sizes, GET(d, TENSOR_DIMENSIONS, INT64, 4)->numbers, sizeof t->sizes);
  memcpy(t->strides, GET(d, TENSOR_STRIDES, INT64, 4)->numbers, sizeof t->strides);
  for (int i = 0; i < ROLES; i++)
    if (GET(pack, VARIANT_PACK_UNIQUE_IDS, INT64, ROLES)->numbers[i] ==
        GET(d, TENSOR_UNIQUE_ID, INT64, 1)->numbers[0])
      c->data[role] = on_host(GET(pack, VARIANT_PACK_DATA_POINTERS, VOID_PTR, ROLES)->pointers[i]);
  MUST(c->data[role] &&
       (intptr_t)c->data[role] % GET(d, TENSOR_BYTE_ALIGNMENT, INT64, 1)->numbers[0] == 0);
}

static void read_window(convolution *c, const descriptor *d) {
  MUST(GET(d, CONVOLUTION_COMP_TYPE, DATA_TYPE, 1)->choice == CUDNN_DATA_FLOAT &&
       GET(d, CONVOLUTION_SPATIAL_DIMS, INT64, 1)->numbers[0] == 2);
  MUST(GET(d, CONVOLUTION_CONV_MODE, CONVOLUTION_MODE, 1)->choice == CUDNN_CROSS_CORRELATION);
  for (int i = 0; i < 2; i++) {
    c->how.padding[i] = GET(d, CONVOLUTION_PRE_PADDINGS, INT64, 2)->numbers[i];
    c->how.strides[i] = GET(d, CONVOLUTION_FILTER_STRIDES, INT64, 2)->numbers[i];
    c->how.dilations[i] = GET(d, CONVOLUTION_DILATIONS, INT64, 2)->numbers[i];
    MUST(c->how.padding[i] >= 0 &&
         c->how.padding[i] == GET(d, CONVOLUTION_POST_PADDINGS, INT64, 2)->numbers[i]);
  }
  c->how.groups = c->shapes[X].sizes[1] / c->shapes[W].sizes[1];
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t execution,
                                  cudnnBackendDescriptor_t pack) {
  /* Each operation's attributes are numbered alike: alpha, beta, the window, and then its tensors.
   */
  enum { ALPHA, BETA, WINDOW };
  static const int names[ROLES][1 + ROLES] = {
#define NAME(name) CUDNN_ATTR_OPERATION_CONVOLUTION_##name
      [X] = {NAME(BWD_DATA_ALPHA), NAME(BWD_DATA_DX), NAME(BWD_DATA_W), NAME(BWD_DATA_DY)},
      [W] = {NAME(BWD_FILTER_ALPHA), NAME(BWD_FILTER_X), NAME(BWD_FILTER_DW), NAME(BWD_FILTER_DY)},
      [Y] = {NAME(FORWARD_ALPHA), NAME(FORWARD_X), NAME(FORWARD_W), NAME(FORWARD_Y)}};
  const descriptor *plan = execution,
                   *configuration = linked(plan, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
  const descriptor *operation = linked(linked(configuration, CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH),
                                       CUDNN_ATTR_OPERATIONGRAPH_OPS);
  convolution c = {
      .written = operation->kind == CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR ? Y
                 : operation->kind == CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR
                     ? X
                     : W};
  const int *name = names[c.written];
  MUST(plan->is_final && ((descriptor *)pack)->is_final && plan->engine >= FIRST_USABLE);
  MUST(bytes_at(GET(pack, VARIANT_PACK_WORKSPACE, VOID_PTR, 1)->pointers[0]) >=
       (size_t)engines[plan->engine].workspace);
  MUST(find(operation, *name + ALPHA, CUDNN_TYPE_FLOAT, 1)->real == 1 &&
       !find(operation, *name + BETA, CUDNN_TYPE_FLOAT, 1)->real);
  for (int role = 0; role < ROLES; role++)
    read_tensor(&c, role, linked(operation, name[1 + role]), pack);
  read_window(&c, linked(operation, *name + WINDOW));
  MUST(c.shapes[X].type == c.shapes[W].type && c.shapes[X].type == c.shapes[Y].type);
  simulated_engine_note = engines[plan->engine].note;
  return enqueue(handle->stream, convolve, &c, sizeof c) ? 0 : CUDNN_STATUS_EXECUTION_FAILED;
}
