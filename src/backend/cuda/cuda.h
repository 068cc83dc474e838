/* The CUDA back end: its passes, and what the runtime asks of it. */
#ifndef TRM_BACKEND_CUDA_CUDA_H
#define TRM_BACKEND_CUDA_CUDA_H

#include "backend/cuda/driver.h"
#include "backend/fusion/fusion.h"

/* How the GPU runs one op. */
typedef struct trm_gpu_call {
  void *handle; /* A kernel, or a library's plan. */
  unsigned blocks;
} trm_gpu_call;

typedef struct trm_device {
  const trm_gpu_driver *driver;
  trm_gpu *gpu;
  int architecture, compiler;
  bool allows_tf32;
  trm_gpu_call *calls; /* By op id. */
} trm_device;

/* Sets the program's `device`, which lasts as long as its arena. */
void trm_open_gpu(trm_program *program, int ordinal);
/* Raises unless the driver's message is NULL. */
void trm_gpu_check(const char *message);
#define TRM_GPU(device, call, ...) \
  trm_gpu_check((device)->driver->call((device)->gpu __VA_OPT__(, ) __VA_ARGS__))

/* If not, the host runs it, on copies of its operands. */
bool trm_runs_on_gpu(const trm_device *device, const trm_op *op);
/* Queues the op. `buffers` are its inputs, then its outputs. */
void trm_queue_op(trm_device *device, const trm_op *op, void *const *buffers);

/* Ops for cuBLASLt and cuDNN, whose parameters are a trm_gpu_product and a trm_gpu_convolution. */
extern const trm_op_def trm_gpu_product_def, trm_gpu_convolution_def;
extern const trm_rules trm_gpu_rules;
/* Makes the addition of a bias part of its product. */
void trm_absorb_biases(trm_program *program);

/* Appends the function's body and gives its number of threads; or 0, if the op is not generated. */
int64_t trm_print_gpu_kernel(trm_text *text, const trm_op *op);
/* Compiles and loads every generated kernel. */
void trm_generate_gpu_code(trm_program *program);

#endif
