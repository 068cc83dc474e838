/* A kernel would read a transposed operand one element at a time, each from another cache line. */
#include "runtime/cpu/transpose.h"
#include "backend/cpu/cpu.h"

enum { SHORTEST_SIDE = 16, FEWEST_ELEMENTS = 16384 };

trm_tensor *trm_transposed(trm_builder *b, trm_tensor *x) {
  trm_view view;
  trm_tensor *base = trm_view_base(x, &view);
  trm_view hint = trm_view_hint(&view);
  if (x->type.dtype != TRM_FLOAT32 || view.rank < 2 || trm_view_count(&hint) < FEWEST_ELEMENTS ||
      trm_view_count(&hint) > trm_hint(trm_elements(base)))
    return x;
  struct trm_run down = hint.run[view.rank - 2], across = hint.run[view.rank - 1];
  if (down.stride != 1 || TRM_MIN(TRM_MIN(down.size, across.size), across.stride) < SHORTEST_SIDE)
    return x;
  across = view.run[--view.rank];
  trm_transpose_head t = {
      {&trm_transpose_kind, across.size}, trm_target_of(b)->isa, .column_stride = across.stride};
  t.rows.offset = view.offset;
  for (int i = 0; i < view.rank; i++) trm_view_add(&t.rows, view.run[i].size, view.run[i].stride);
  return trm_emit_primitive(b, &trm_head_def, TRM_LIST(base), &t, sizeof t, &x->type);
}
