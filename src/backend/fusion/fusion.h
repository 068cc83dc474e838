/* The passes that turn primitives into kernels, in the order they run. Every back end that
 * generates code uses them. */
#ifndef TRM_BACKEND_FUSION_FUSION_H
#define TRM_BACKEND_FUSION_FUSION_H

#include "backend/backend.h"
#include "compile/rewrite.h"

/* What a back end does in its own way. An image is [n, pixels..., groups, channels], and weights
 * are [groups, taps..., in, out]. A rule for convolutions may give NULL, and leave the work to
 * products. */
typedef struct trm_rules {
  trm_tensor *(*convolve)(trm_builder *b, const trm_program *program, trm_tensor *image,
                          trm_tensor *w, const trm_conv_params *p, bool has_static_weights);
  /* Optional. */
  trm_tensor *(*input_gradient)(trm_builder *b, const trm_program *program, trm_tensor *dy,
                                trm_tensor *w, const trm_type *image, const trm_conv_params *p);
  /* Its result has the primitive's shape, `w`. */
  trm_tensor *(*weight_gradient)(trm_builder *b, const trm_program *program, trm_tensor *image,
                                 trm_tensor *dy, const trm_type *w, const trm_conv_params *p);
  /* A float32 MatMul. */
  trm_tensor *(*multiply)(trm_builder *b, const trm_program *program, trm_tensor *x, trm_tensor *y,
                          bool y_is_static);
  /* For threads to share a reduction, whatever their number: sums do not depend on it. */
  int64_t enough_rows;
  /* Of the vectors that a kernel's innermost loop should fill, or 0 if it has no such loop. */
  int64_t lanes;
  /* Optional. Gives `x`, or a copy in order if it is a transposing view that kernels read slowly.
   */
  trm_tensor *(*transpose)(trm_builder *b, trm_tensor *x);
} trm_rules;

/* Puts the channels of convolutions last, and computes each op in the order in which its operands
 * lie in memory, so that transposes cancel. */
void trm_choose_layouts(trm_program *program, const trm_rules *rules);
/* Leaves only what kernels are made of: products follow the rules, Pad and Concat become Place, and
 * a long reduction is divided so that threads can share it. */
void trm_legalise(trm_program *program, const trm_rules *rules);
/* Groups primitives into kernels. With "fuse" disabled, each has its own. */
void trm_form_kernels(trm_program *program);

/* Any of the three convolution primitives, as other ops. */
trm_tensor *trm_lower_convolution(trm_builder *b, const trm_program *program,
                                  const trm_rules *rules, const trm_op *op, trm_tensors inputs,
                                  bool has_static_weights);

/* The type of a convolution's result, with so many channels in each group. */
trm_type trm_convolved_type(const trm_type *image, const trm_size *taps, trm_size outputs,
                            const trm_conv_params *p);
/* Of an image, padded: [n, pixels..., taps..., groups, channels]. */
trm_tensor *trm_convolution_windows(trm_builder *b, trm_tensor *image, const int64_t *taps,
                                    const trm_conv_params *p);

/* The largest divisor of `count` that is at most `most`. */
int64_t trm_divisor(int64_t count, int64_t most);

/* `x` in memory of its own, if it is a view that is not contiguous. */
extern const trm_op_def trm_dense_def;
trm_tensor *trm_dense(trm_builder *b, trm_tensor *x);

/* Border(value): a tensor that holds the value outside a box, and anything inside it. With no
 * operand it holds anything anywhere. A Place then fills it. */
extern const trm_op_def trm_border_def;
trm_tensor *trm_border(trm_builder *b, const trm_type *type, trm_tensor *value,
                       const int64_t *before, const int64_t *inside);

#endif
