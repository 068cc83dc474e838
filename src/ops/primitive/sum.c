#include "ops/primitive/sum.h"

#include <stdlib.h>

static bool is_zero(trm_tensor *x) {
  while (trm_made_by(x, &trm_view_def)) x = x->producer->inputs.at[0];
  return x->kind == TRM_TENSOR_CONSTANT && trm_elements(x) == 1 &&
         trm_load(x->type.dtype, x->data, 0).f == 0;
}

/* The op that makes `x`, or what `x` is a reshape of. */
static const trm_op *maker_of(trm_tensor *x) {
  while (trm_made_by(x, &trm_view_def) &&
         trm_view_is_identity(x->producer->params, trm_elements(x->producer->inputs.at[0])))
    x = x->producer->inputs.at[0];
  return x->producer;
}

static bool pads_with_zeros(const trm_op *op) {
  return op && op->def == &trm_pad_def && is_zero(op->inputs.at[1]);
}

static bool adds_to_zeros(const trm_op *op) {
  if (!op || (op->def != &trm_scatter_def && op->def != &trm_place_def)) return false;
  int64_t fn = op->def == &trm_place_def ? ((const trm_place_params *)op->params)->fn
                                         : ((const trm_axis_params *)op->params)->fn;
  return fn == TRM_ADD && is_zero(op->inputs.at[0]);
}

static bool is_sparse(trm_tensor *x) {
  return pads_with_zeros(maker_of(x)) || adds_to_zeros(maker_of(x));
}

trm_tensor *trm_add_sparsely(trm_builder *b, trm_tensor *total, trm_tensor *term) {
  if (!is_sparse(term)) return trm_add(b, total, term);
  const trm_op *op = maker_of(term);
  if (op->def == &trm_pad_def) {
    trm_view inside = trm_part_view(op, 0);
    return trm_place(b, total, op->inputs.at[0], &inside, TRM_ADD);
  }
  trm_tensor *operands[] = {trm_reshape_as(b, total, &op->inputs.at[0]->type), op->inputs.at[1],
                            trm_input(op, 2)};
  trm_tensor *sum = trm_emit_like(b, op, (trm_tensors){operands, op->inputs.count, 0}).at[0];
  return trm_reshape_as(b, sum, &total->type);
}

static void add_now(trm_builder *b, trm_sum *sum, trm_tensor *term) {
  if (!sum->total)
    sum->total = term;
  else if (is_sparse(sum->total) && !is_sparse(term))
    sum->total = trm_add_sparsely(b, term, sum->total);
  else
    sum->total = trm_add_sparsely(b, sum->total, term);
}

void trm_sum_add(trm_builder *b, trm_sum *sum, trm_tensor *term) {
  if (pads_with_zeros(maker_of(term)))
    TRM_PUSH(trm_scratch(), sum->parts, term);
  else
    add_now(b, sum, term);
}

/* A part that is the same columns of every row, for some number of rows. */
typedef struct {
  trm_tensor *values;
  int64_t rows, first, width;
} strip;

static int by_first_column(const void *a, const void *b) {
  int64_t first = trm_hint(((const strip *)a)->first), second = trm_hint(((const strip *)b)->first);
  return (first > second) - (first < second);
}

static strip strip_of(trm_tensor *part) {
  const trm_op *pad = maker_of(part);
  trm_view view = trm_part_view(pad, 0);
  strip result = {pad->inputs.at[0], 1, view.offset, 1};
  if (view.rank && view.run[view.rank - 1].stride == 1) result.width = view.run[--view.rank].size;
  if (view.rank)
    result.rows =
        view.rank == 1 && trm_size_mul(view.run[0].size, view.run[0].stride) == trm_elements(part)
            ? view.run[0].size
            : 0;
  return result;
}

/* NULL unless the parts lie side by side and leave no gap. */
static trm_tensor *joined(trm_builder *b, trm_tensors parts) {
  strip *strips = TRM_NEW(trm_scratch(), strip, parts.count);
  for (int i = 0; i < parts.count; i++) strips[i] = strip_of(parts.at[i]);
  qsort(strips, (size_t)parts.count, sizeof *strips, by_first_column);
  int64_t rows = strips[0].rows, end = 0;
  for (int i = 0; i < parts.count; end = trm_size_add(end, strips[i++].width))
    if (strips[i].rows != rows || strips[i].first != end) return NULL;
  if (trm_size_mul(rows, end) != trm_elements(parts.at[0])) return NULL;
  trm_tensors columns = trm_tensors_new(parts.count);
  for (int i = 0; i < parts.count; i++)
    columns.at[i] = trm_reshape(b, strips[i].values, TRM_DIMS(rows, strips[i].width));
  return trm_reshape_as(b, trm_concat(b, columns, 1), &parts.at[0]->type);
}

trm_tensor *trm_sum_total(trm_builder *b, trm_sum *sum) {
  trm_tensor *whole = sum->parts.count > 1 ? joined(b, sum->parts) : NULL;
  if (whole) add_now(b, sum, whole);
  for (int i = 0; !whole && i < sum->parts.count; i++) add_now(b, sum, sum->parts.at[i]);
  sum->parts.count = 0;
  return sum->total;
}
