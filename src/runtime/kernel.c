#include "runtime/kernel.h"

void trm_kernel_arguments(const trm_operation *op, const trm_buffers *io, trm_copy_fn *copy,
                          void *context, void **out_arguments) {
  const trm_kernel_params *kernel = op->params;
  for (int i = 0; i < kernel->access_count; i++) {
    trm_access access = kernel->accesses[i];
    int output = access.operand - op->input_count;
    char *memory = output < 0 ? (char *)io->in[access.operand] : io->out[output];
    if (access.base && memory != io->in[access.base - 1])
      copy(context, memory, io->in[access.base - 1], trm_type_bytes(op->outputs[output]));
    out_arguments[i] = memory + access.offset * access.element_bytes;
  }
  out_arguments[kernel->access_count] = kernel->sizes;
  if (kernel->interpretation) out_arguments[TRM_MAX_ARGUMENTS - 1] = (void *)kernel->interpretation;
}

void trm_measure_kernel(const trm_operation *op, trm_work *work) {
  const trm_kernel_params *kernel = op->params;
  *work = (trm_work){.flops = (double)kernel->count * kernel->arithmetic};
  if (kernel->head) work->flops += kernel->head->flops;
  for (int i = 0; i < kernel->head_inputs; i++)
    work->bytes += (int64_t)trm_type_bytes(op->inputs[i]);
  for (int i = 0; i < kernel->access_count; i++) {
    int64_t elements = trm_type_elements(trm_operand_type(op, kernel->accesses[i].operand));
    work->bytes += TRM_MIN(elements, kernel->count) * kernel->accesses[i].element_bytes;
  }
}

const trm_routine trm_kernel_routine = {"Kernel", .measure = trm_measure_kernel};
