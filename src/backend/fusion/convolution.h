/* What the ways to lower a convolution share. Images and weights are laid out as trm_rules says. */
#ifndef TRM_BACKEND_FUSION_CONVOLUTION_H
#define TRM_BACKEND_FUSION_CONVOLUTION_H

#include "backend/fusion/fusion.h"

typedef struct {
  trm_builder *b;
  const trm_program *program;
  const trm_rules *rules;
  int rank; /* Of the spatial axes. */
  bool has_static_weights;
} trm_conv_lowering;

/* Splits `axis` into groups and their members. */
trm_tensor *trm_split_axis(trm_builder *b, trm_tensor *x, int axis, int64_t groups);
/* Of the result, along spatial axis `i`. */
trm_size trm_convolved_length(trm_size length, trm_size taps, const trm_conv_params *p, int i);

/* In the best way that applies. */
trm_tensor *trm_convolve(const trm_conv_lowering *c, trm_tensor *image, trm_tensor *w,
                         const trm_conv_params *p);
/* Two of those ways. Each gives NULL where it would not pay. */
trm_tensor *trm_convolve_lone_pixel(const trm_conv_lowering *c, trm_tensor *image, trm_tensor *w,
                                    const trm_conv_params *p);
trm_tensor *trm_convolve_by_taps(const trm_conv_lowering *c, trm_tensor *image, trm_tensor *w,
                                 const trm_conv_params *p);

#endif
