/* A GPU as a device. The host still walks the launch list, but replays each stretch of the GPU's
 * launches as one CUDA graph, and waits only where it needs a value. An operation with no
 * `device_call` runs on the host, on copies of its operands. */
#ifndef TRM_RUNTIME_CUDA_DEVICE_H
#define TRM_RUNTIME_CUDA_DEVICE_H

#include "runtime/cuda/driver.h"
#include "runtime/device.h"

typedef struct trm_gpu_device {
  trm_device device;
  const trm_gpu_driver *driver;
  trm_gpu *gpu;
  trm_gpu_facts facts;
  bool allows_tf32, must_repeat, uses_graphs;
  struct trm_gpu_state *state; /* Of its session. */
} trm_gpu_device;

/* A trm_gpu_device, which lasts as long as the arena. driver.h describes `wraps`. */
trm_device *trm_open_gpu(trm_arena *arena, int ordinal, bool wraps);
/* Makes it the thread's device until the nearest TRM_ENTER ends. */
void trm_enter_gpu(trm_gpu_device *device);
extern const trm_device_calls trm_gpu_calls;

/* Raises unless the driver's message is NULL. */
void trm_gpu_check(const char *message);
#define TRM_GPU(device, call, ...) \
  trm_gpu_check((device)->driver->call((device)->gpu __VA_OPT__(, ) __VA_ARGS__))

/* An operation's `device_call`. */
typedef struct trm_gpu_call {
  void *kernel;
  unsigned blocks; /* Zero if it has no kernel. */
} trm_gpu_call;

/* cuBLASLt's and cuDNN's, whose parameters are a trm_gpu_product and a trm_gpu_convolution. */
extern const trm_routine trm_gpu_product_routine, trm_gpu_convolution_routine;

/* `buffers` are its inputs, then its outputs. */
void trm_queue_operation(trm_gpu_device *device, const trm_operation *op, void *const *buffers);

#endif
