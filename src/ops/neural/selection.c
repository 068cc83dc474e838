#include "ops/neural/selection.h"

static trm_size elements_from(const trm_type *type, int axis) {
  return trm_size_product(type->dims + axis, type->rank - axis);
}

trm_axis_range trm_axes_of_rows(const trm_type *type, trm_rows rows) {
  trm_size span = trm_size_mul(rows.selection->length, rows.inner);
  trm_axis_range axes = {type->rank - 1, 0};
  while (axes.first && !trm_size_divides(span, elements_from(type, axes.first), NULL)) axes.first--;
  while (!trm_size_divides(elements_from(type, axes.last + 1), rows.inner, NULL)) axes.last++;
  return axes;
}

trm_type trm_type_of_rows(const trm_type *type, trm_rows rows) {
  trm_axis_range axes = trm_axes_of_rows(type, rows);
  trm_type result = *type;
  trm_size all = trm_size_product(type->dims + axes.first, axes.last + 1 - axes.first), others;
  TRM_ASSERT(trm_size_divides(rows.selection->length, all, &others));
  for (int i = axes.first; i <= axes.last; i++) result.dims[i] = 1;
  result.dims[axes.first] = trm_size_mul(others, rows.selection->count);
  return trm_type_of(result.dtype, result.rank, result.dims);
}

trm_view trm_view_of_rows(const trm_type *type, trm_rows rows) {
  const trm_selection *s = rows.selection;
  trm_size span = trm_size_mul(s->length, rows.inner), outer = 0;
  trm_size_divides(span, trm_type_elements(type), &outer);
  return (trm_view){trm_size_mul(s->start, rows.inner),
                    3,
                    {{outer, span}, {s->count, rows.inner}, {rows.inner, 1}}};
}

trm_tensor *trm_take_rows(trm_builder *b, trm_tensor *x, trm_rows rows) {
  const trm_selection *s = rows.selection;
  trm_type result = trm_type_of_rows(&x->type, rows);
  trm_view view = trm_view_of_rows(&x->type, rows);
  if (!s->indices) return trm_strided(b, x, &view, &result);
  x = trm_reshape(b, x, TRM_DIMS(view.run[0].size, s->length, rows.inner));
  return trm_reshape_as(b, trm_take(b, x, s->indices, 1), &result);
}

int trm_broadcast_axis(const trm_op *op, int axis, int operand) {
  const trm_type *type = &op->inputs.at[operand]->type;
  axis -= op->outputs.at[0]->type.rank - type->rank;
  return axis < 0 || type->dims[axis] == 1 ? TRM_SAME_FOR_ALL : axis;
}
