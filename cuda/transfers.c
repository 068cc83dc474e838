/* Transfers go through a ring of pinned slots, so the host waits only when the ring is full. A
 * large upload crosses the bus on a stream of its own, while earlier kernels still run. */
#include <string.h>

#include "gpu.h"

enum { MOST_BYTES = 4 << 20, SMALL_BYTES = 64 << 10 };

static const char *settle(gpu_slot *slot) {
  void *target = slot->target;
  slot->target = NULL;
  if (slot->done) CUDA(cudaEventSynchronize(slot->done));
  if (target) memcpy(target, slot->pinned, slot->bytes);
  return NULL;
}

static void empty(gpu_slot *slot) {
  if (slot->pinned) cudaFreeHost(slot->pinned);
  if (slot->staged) cudaFree(slot->staged);
  *slot = (gpu_slot){.done = slot->done};
}

/* For as many of `bytes` as a slot can take. */
static const char *take_slot(trm_gpu *gpu, size_t bytes, gpu_slot **out) {
  gpu_slot *slot = *out = &gpu->slots[gpu->next_slot++ % GPU_SLOTS];
  TRY(settle(slot));
  if (!slot->done) CUDA(cudaEventCreateWithFlags(&slot->done, cudaEventDisableTiming));
  size_t capacity = bytes > SMALL_BYTES ? MOST_BYTES : SMALL_BYTES;
  if (slot->capacity < capacity) {
    empty(slot);
    CUDA(cudaMallocHost(&slot->pinned, capacity));
    if (capacity > SMALL_BYTES) TRY(gpu_malloc(capacity, &slot->staged));
    slot->capacity = capacity;
  }
  slot->bytes = bytes < capacity ? bytes : capacity;
  return NULL;
}

const char *gpu_upload(trm_gpu *gpu, void *to, const void *from, size_t bytes) {
  gpu_slot *slot;
  for (size_t done = 0; done < bytes; done += slot->bytes) {
    TRY(take_slot(gpu, bytes - done, &slot));
    const void *source = memcpy(slot->pinned, (const char *)from + done, slot->bytes);
    if (slot->bytes > SMALL_BYTES) {
      CUDA(
          cudaMemcpyAsync(slot->staged, source, slot->bytes, cudaMemcpyHostToDevice, gpu->uploads));
      CUDA(cudaEventRecord(slot->done, gpu->uploads));
      CUDA(cudaStreamWaitEvent(gpu->stream, slot->done, 0));
      source = slot->staged;
    }
    CUDA(cudaMemcpyAsync((char *)to + done, source, slot->bytes, cudaMemcpyDefault, gpu->stream));
    CUDA(cudaEventRecord(slot->done, gpu->stream));
  }
  return NULL;
}

const char *gpu_download(trm_gpu *gpu, void *to, const void *from, size_t bytes) {
  gpu_slot *slot;
  for (size_t done = 0; done < bytes; done += slot->bytes) {
    TRY(take_slot(gpu, bytes - done, &slot));
    CUDA(cudaMemcpyAsync(slot->pinned, (const char *)from + done, slot->bytes,
                         cudaMemcpyDeviceToHost, gpu->stream));
    CUDA(cudaEventRecord(slot->done, gpu->stream));
    slot->target = (char *)to + done;
  }
  return NULL;
}

/* The oldest download is delivered first, since a later one may have the same target. */
const char *gpu_wait(trm_gpu *gpu) {
  const char *failure = NULL;
  for (unsigned i = 0; i < GPU_SLOTS; i++) {
    gpu_slot *slot = &gpu->slots[(gpu->next_slot + i) % GPU_SLOTS];
    if (slot->target && !failure) failure = settle(slot);
    slot->target = NULL;
  }
  TRY(failure);
  CUDA(cudaStreamSynchronize(gpu->stream));
  gpu->next_slot = 0;
  return NULL;
}

void gpu_free_slots(trm_gpu *gpu) {
  for (gpu_slot *slot = gpu->slots; slot < gpu->slots + GPU_SLOTS; slot++) {
    empty(slot);
    if (slot->done) cudaEventDestroy(slot->done);
  }
}
