/* Memory, streams, events and graphs. */
#include <cuda.h>
#include <malloc.h>

#include "simulator.h"

#define GPU_BIT ((uintptr_t)1 << 62)
#define TOTAL_BYTES ((size_t)8 << 30)

typedef struct work {
  struct work *next;
  void (*run)(const void *data);
  max_align_t data[];
} work;

struct CUgraph_st {
  work *first, *last;
};

struct CUstream_st {
  struct CUgraph_st queue, *recording;
  uint64_t queued, finished;
  CUcontext context;
  bool is_spoilt;
};

struct CUevent_st {
  cudaStream_t stream;
  uint64_t position;
};

enum { GPUS = 2 };

struct CUctx_st {
  int ordinal;
};

static struct CUctx_st contexts[GPUS] = {{0}, {1}};
static _Thread_local CUcontext current;

COUNTER simulated_replays, simulated_allocations, simulated_last_gpu;

/* The GPU that is current on this thread, or -1. */
COUNTER simulated_current_gpu(void) { return current ? current->ordinal : -1; }

bool has_fault(const char *name) {
  const char *faults = getenv("SIMULATOR_FAULTS");
  return faults && strstr(faults, name);
}

void *on_host(const void *address) {
  MUST((uintptr_t)address & GPU_BIT);
  return (void *)((uintptr_t)address ^ GPU_BIT);
}

size_t bytes_at(const void *address) { return malloc_usable_size(on_host(address)); }

bool enqueue(cudaStream_t stream, void (*run)(const void *data), const void *data, size_t bytes) {
  MUST(stream->context == current);
  /* As if another thread had waited for the GPU, after the first launch. */
  stream->is_spoilt = stream->recording && stream->recording->first && has_fault("recording");
  if (stream->is_spoilt) return false;
  struct CUgraph_st *list = stream->recording ? stream->recording : &stream->queue;
  work *added = calloc(1, sizeof *added + bytes);
  added->run = run;
  memcpy(added->data, data, bytes);
  *(list->first ? &list->last->next : &list->first) = added;
  list->last = added;
  stream->queued += !stream->recording;
  return true;
}

static void reach(const void *data) {
  const struct CUevent_st *event = data;
  for (cudaStream_t stream = event->stream; stream && stream->finished < event->position;
       stream->finished++) {
    work *next = stream->queue.first;
    stream->queue.first = next->next;
    next->run(next->data);
    free(next);
  }
}

const char *cudaGetErrorString(cudaError_t error) {
  return error ? "a simulated error" : "no error";
}
cudaError_t cudaGetLastError(void) { return 0; }
cudaError_t cudaGetDeviceCount(int *count) { return *count = GPUS, 0; }
cudaError_t cudaDriverGetVersion(int *version) {
  return *version = has_fault("driver") ? 0 : CUDART_VERSION, 0;
}

static CUresult get_device(CUdevice *device, int ordinal) {
  return MUST(ordinal < GPUS), *device = ordinal, 0;
}
static CUresult retain(CUcontext *context, CUdevice device) {
  return *context = &contexts[simulated_last_gpu = device], 0;
}
static CUresult get_current(CUcontext *context) { return *context = current, 0; }
static CUresult set_current(CUcontext context) { return current = context, 0; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **out, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *result) {
  MUST(version && !flags && !result);
  *out = !strcmp(name, "cuDeviceGet")                ? (void *)get_device
         : !strcmp(name, "cuDevicePrimaryCtxRetain") ? (void *)retain
         : !strcmp(name, "cuCtxGetCurrent")          ? (void *)get_current
         : !strcmp(name, "cuCtxSetCurrent")          ? (void *)set_current
                                                     : NULL;
  return 0;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
  *value = attribute == cudaDevAttrComputeCapabilityMajor ? 9 : 0;
  return MUST(device < GPUS), 0;
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
  return *available = *total = TOTAL_BYTES, 0;
}

cudaError_t cudaMallocHost(void **out, size_t bytes) {
  MUST(current);
  if (bytes > TOTAL_BYTES || posix_memalign(out, 256, bytes)) return cudaErrorMemoryAllocation;
  memset(*out, 0xff, bytes < 4096 ? bytes : 4096);
  simulated_allocations++;
  return 0;
}

cudaError_t cudaMalloc(void **out, size_t bytes) {
  cudaError_t status = cudaMallocHost(out, bytes);
  if (!status) *out = (void *)((uintptr_t)*out | GPU_BIT);
  return status;
}

cudaError_t cudaFreeHost(void *memory) { return free(memory), simulated_allocations--, 0; }
cudaError_t cudaFree(void *memory) { return memory ? cudaFreeHost(on_host(memory)) : 0; }

typedef struct {
  void *to;
  const void *from;
  size_t bytes;
} move;

static void run_move(const void *data) {
  const move *m = data;
  if (m->from)
    memcpy(m->to, m->from, m->bytes);
  else
    memset(m->to, 0, m->bytes);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream) {
  MUST(!value);
  enqueue(stream, run_move, &(move){on_host(to), NULL, bytes}, sizeof(move));
  return 0;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  bool reads_gpu =
      kind == cudaMemcpyDefault ? (uintptr_t)from & GPU_BIT : kind != cudaMemcpyHostToDevice;
  move m = {kind == cudaMemcpyDeviceToHost ? to : on_host(to), reads_gpu ? on_host(from) : from,
            bytes};
  MUST((uintptr_t)m.to + bytes <= (uintptr_t)m.from ||
       (uintptr_t)m.from + bytes <= (uintptr_t)m.to);
  return enqueue(stream, run_move, &m, sizeof m) ? 0 : cudaErrorStreamCaptureInvalidated;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
  MUST(flags == cudaStreamNonBlocking && current);
  *stream = calloc(1, sizeof **stream);
  return (*stream)->context = current, 0;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  MUST(!stream->recording);
  return reach(&(struct CUevent_st){stream, stream->queued}), 0;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  MUST(!stream->queue.first);
  return free(stream), 0;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  (void)flags;
  return *event = calloc(1, sizeof **event), 0;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  MUST(!stream->recording);
  return *event = (struct CUevent_st){stream, stream->queued}, 0;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  MUST(!flags);
  return enqueue(stream, reach, event, sizeof *event), 0;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return reach(event), 0; }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return free(event), 0; }

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  (void)mode;
  MUST(!stream->recording);
  return stream->recording = calloc(1, sizeof *stream->recording), 0;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  MUST(stream->recording);
  *graph = stream->is_spoilt ? NULL : stream->recording;
  if (!*graph) cudaGraphDestroy(stream->recording);
  stream->recording = NULL;
  return *graph ? 0 : cudaErrorStreamCaptureInvalidated;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph,
                                 unsigned long long flags) {
  MUST(!flags);
  return *executable = (cudaGraphExec_t)graph, 0;
}

static void run_graph(const void *data) {
  for (const work *each = (*(const cudaGraph_t *)data)->first; each; each = each->next)
    each->run(each->data);
  simulated_replays++;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return enqueue(stream, run_graph, &executable, sizeof executable), 0;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return MUST(executable), 0; }

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  for (work *each; (each = graph->first); free(each)) graph->first = each->next;
  return free(graph), 0;
}
