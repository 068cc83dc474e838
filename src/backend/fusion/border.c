/* The memory into which a Pad or a Concat places its operands. */
#include "backend/fusion/fusion.h"

const trm_op_def trm_border_def = {"Border", .flags = TRM_OP_OPAQUE,
                                   .routine = &trm_border_routine};

trm_tensor *trm_border(trm_builder *b, const trm_type *type, trm_tensor *value,
                       const int64_t *before, const int64_t *inside) {
  trm_border_params params = {0};
  for (int i = 0; value && i < type->rank; i++) {
    params.before[i] = before[i];
    params.inside[i] = inside[i];
    if (inside[i] != type->dims[i]) params.depth = i + 1;
  }
  return trm_emit_primitive(b, &trm_border_def, value ? TRM_LIST(value) : TRM_NO_TENSORS, &params,
                            sizeof params, type);
}
