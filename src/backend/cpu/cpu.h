/* The passes of the CPU back end, in the order they run. */
#ifndef TRM_BACKEND_CPU_CPU_H
#define TRM_BACKEND_CPU_CPU_H

#include "backend/backend.h"
#include "compile/rewrite.h"

/* Writes convolutions as products on channels-last data, and computes each op in the order in which
 * its operands lie in memory, so that transposes cancel. */
void trm_choose_layouts(trm_program *program);
/* Leaves only what kernels are made of: products become heads, Pad and Concat become Place, and a
 * long reduction is divided so that threads can share it. */
void trm_legalise(trm_program *program);
/* Groups primitives into kernels. With "fuse" disabled, each has its own. */
void trm_form_kernels(trm_program *program);
/* Gives each kernel its code. */
void trm_generate_code(trm_program *program);

/* Joins neighbouring kernels that can run part by part. */
void trm_form_chains(trm_program *program);

/* The back end's `describe`. */
void trm_describe_work(const trm_op *op, trm_work *work);

/* Any of the three convolution primitives, as other ops. */
trm_tensor *trm_lower_convolution(trm_builder *b, const trm_program *program, const trm_op *op,
                                  trm_tensors inputs, bool has_static_weights);

/* `x` in memory of its own, if it is a view that is not contiguous. */
extern const trm_op_def trm_dense_def;
trm_tensor *trm_dense(trm_builder *b, trm_tensor *x);

/* Border(value): a tensor that holds the value outside a box, and anything inside it. With no
 * operand it holds anything anywhere. A Place then fills it. */
extern const trm_op_def trm_border_def;
trm_tensor *trm_border(trm_builder *b, const trm_type *type, trm_tensor *value,
                       const int64_t *before, const int64_t *inside, int threads);

#endif
