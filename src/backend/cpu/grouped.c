/* A convolution in narrow groups as one product. See runtime/cpu/tiles/groups.h. */
#include "backend/cpu/cpu.h"

enum { MOST_DEPTH = 256 }; /* The tiles take it all at once, and so shallow a sum is not divided. */

trm_tensor *trm_convolve_in_groups(trm_builder *b, const trm_program *program, trm_tensor *image,
                                   trm_tensor *w, const trm_conv_params *p,
                                   bool has_static_weights) {
  const trm_isa *isa = trm_target_of(b)->isa;
  int rank = w->type.rank - 3;
  if (image->type.dtype != TRM_FLOAT32 || trm_is_symbolic_type(&w->type)) return NULL;
  int64_t members = w->type.dims[rank + 1], channels = p->groups * members;
  int64_t depth = trm_size_product(w->type.dims + 1, rank + 1);
  if (members == 1 || members != w->type.dims[rank + 2] || isa->lanes % members ||
      members == isa->lanes || channels < isa->lanes || depth > MOST_DEPTH)
    return NULL;
  trm_tensor *windows = trm_convolution_windows(b, image, w->type.dims + 1, p);
  trm_view view;
  trm_tensor *base = trm_axis_view(windows, &view);
  struct trm_run *of_groups = &view.run[view.rank - 2];
  if (trm_made_by(base, &trm_view_def) || of_groups->stride != members || of_groups[1].stride != 1)
    return NULL;
  of_groups->size = 1;
  trm_type result = trm_convolved_type(&image->type, w->type.dims + 1, members, p);
  trm_type rows = {TRM_FLOAT32, 3, {1, trm_size_product(result.dims, rank + 1), depth}};
  trm_product_types types = {
      .tiles = &isa->grouped, .a_bytes = sizeof(float), .steps_a_row = 1, .group_width = members};
  w = trm_reshape(b, trm_move_axis(b, w, 0, -2), TRM_DIMS(1, depth, channels));
  trm_tensor *y = trm_typed_product(b, program, &types, trm_strided(b, base, &view, &rows), w,
                                    has_static_weights, TRM_NO_TENSORS);
  return trm_reshape_as(b, y, &result);
}
