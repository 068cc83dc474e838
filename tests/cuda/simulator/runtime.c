/* Memory, streams, events and graphs. */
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
};

struct CUevent_st {
  cudaStream_t stream;
  uint64_t position;
};

/* For the tests to read. */
__attribute__((visibility("default"))) long simulated_replays, simulated_allocations;

void *on_host(const void *address) {
  MUST((uintptr_t)address & GPU_BIT);
  return (void *)((uintptr_t)address ^ GPU_BIT);
}

void enqueue(cudaStream_t stream, void (*run)(const void *data), const void *data, size_t bytes) {
  struct CUgraph_st *list = stream->recording ? stream->recording : &stream->queue;
  work *added = calloc(1, sizeof *added + bytes);
  added->run = run;
  memcpy(added->data, data, bytes);
  *(list->first ? &list->last->next : &list->first) = added;
  list->last = added;
  stream->queued += !stream->recording;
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
cudaError_t cudaSetDevice(int device) { return device ? cudaErrorInvalidDevice : 0; }
cudaError_t cudaGetDeviceCount(int *count) { return *count = 1, 0; }

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
  *value = attribute == cudaDevAttrComputeCapabilityMajor ? 9 : 0;
  return cudaSetDevice(device);
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
  return *available = *total = TOTAL_BYTES, 0;
}

cudaError_t cudaMallocHost(void **out, size_t bytes) {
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
  enqueue(stream, run_move, &m, sizeof m);
  return 0;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
  MUST(flags == cudaStreamNonBlocking);
  return *stream = calloc(1, sizeof **stream), 0;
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
  *graph = stream->recording;
  return stream->recording = NULL, 0;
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
