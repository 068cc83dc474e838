/* The CUDA back end's own passes. */
#ifndef TRM_BACKEND_CUDA_CUDA_H
#define TRM_BACKEND_CUDA_CUDA_H

#include "backend/fusion/fusion.h"
#include "runtime/cuda/device.h"

static inline trm_gpu_device *trm_gpu_of(const trm_program *program) {
  return (trm_gpu_device *)program->device;
}

/* Ops for cuBLASLt and cuDNN, whose parameters are a trm_gpu_product and a trm_gpu_convolution. */
extern const trm_op_def trm_gpu_product_def, trm_gpu_convolution_def;
extern const trm_rules trm_gpu_rules;
/* Makes the addition of a bias part of its product. */
void trm_absorb_biases(trm_program *program);

/* Appends the function's body and gives its number of threads; or 0, if the op is not generated. */
int64_t trm_print_gpu_kernel(trm_text *text, const trm_op *op);
/* Compiles and loads every generated kernel, and sets the program's `device_calls`. */
void trm_generate_gpu_code(trm_program *program);

#endif
