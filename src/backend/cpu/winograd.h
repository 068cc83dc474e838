/* 3x3 convolutions of stride 1 by Winograd's minimal filtering (Lavin and Gray, 2016). Tiles of the
 * image and the weights are transformed so that a tile of 4x4 results takes 36 multiplications, not
 * 144, or one of 2x2 takes 16. Those are a stack of ordinary products. A volume's
 * taps along its depth count as further channels.
 *
 * The transforms mix a tile's pixels, so a NaN or a huge value would spoil results that do not
 * depend on it. Sums show when that may have happened, and such a part is then computed directly.
 *
 * Both functions are trm_rules, and give NULL where it would not pay. */
#ifndef TRM_BACKEND_CPU_WINOGRAD_H
#define TRM_BACKEND_CPU_WINOGRAD_H

#include "compile/program.h"

trm_tensor *trm_winograd_convolve(trm_builder *b, const trm_program *program, trm_tensor *image,
                                  trm_tensor *w, const trm_conv_params *p, bool has_static_weights);
trm_tensor *trm_winograd_weight_gradient(trm_builder *b, const trm_program *program,
                                         trm_tensor *image, trm_tensor *dy, const trm_type *w,
                                         const trm_conv_params *p);

#endif
