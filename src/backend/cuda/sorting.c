/* Sorting by merges, and scatters that need no atomic operations since their indices are sorted. */
#include "backend/cuda/cuda.h"

enum { CHUNK = 64 }; /* The longest run of indices that one thread combines. */

static const trm_routine merge_routine = {"Merge"};
const trm_op_def trm_merge_def = {"Merge", .routine = &merge_routine};

/* The indices that sort the last axis stably. */
static trm_tensor *merge_sort(trm_builder *b, trm_tensor *keys, bool is_descending) {
  keys = trm_widen(b, keys);
  if (trm_dtype_size(keys->type.dtype) < sizeof(int32_t)) keys = trm_cast(b, keys, TRM_INT32);
  int last = keys->type.rank - 1;
  trm_type type = trm_type_of(TRM_INT64, keys->type.rank, keys->type.dims);
  trm_tensor *order = trm_iota_along(b, &type, last);
  for (trm_merge_params p = {1, is_descending}; p.run_length < type.dims[last];
       p.run_length *= TRM_MERGED_RUNS)
    order = trm_emit_primitive(b, &trm_merge_def, TRM_LIST(keys, order), &p, sizeof p, &type);
  return order;
}

static trm_tensor *sort(trm_builder *b, const trm_op *op, trm_tensor *x) {
  const trm_sort_params *params = op->params;
  int last = x->type.rank - 1;
  return trm_slice(b, merge_sort(b, x, params->is_descending), last, params->first_rank,
                   op->outputs.at[0]->type.dims[last], 1);
}

typedef struct {
  trm_builder *b;
  trm_fn fn;
  int axis;
  trm_tensor *nowhere; /* An index that is out of range. */
} scattering;

static trm_tensor *count_along(const scattering *s, int rank, int64_t count) {
  trm_type type = {TRM_INT64, rank};
  for (int i = 0; i < rank; i++) type.dims[i] = i == s->axis ? count : 1;
  return trm_iota_along(s->b, &type, s->axis);
}

/* The indices at these positions, or `nowhere` beyond either end. */
static trm_tensor *indices_at(const scattering *s, trm_tensor *indices, trm_tensor *at) {
  trm_builder *b = s->b;
  trm_tensor *is_inside = trm_binary(b, TRM_AND, trm_binary(b, TRM_LE, trm_like(b, at, 0), at),
                                     trm_with_size(b, TRM_LT, at, indices->type.dims[s->axis]));
  return trm_select(b, is_inside, trm_gather(b, indices, at, s->axis), s->nowhere);
}

/* A long run would keep one thread busy. So the part of each chunk that continues a run is combined
 * apart, and those totals, one for each chunk, are scattered in turn. */
static trm_tensor *combine_runs(const scattering *s, trm_tensor *base, trm_tensor *indices,
                                trm_tensor *updates) {
  trm_builder *b = s->b;
  int axis = s->axis, rank = indices->type.rank;
  int64_t length = indices->type.dims[axis], chunks = trm_ceil_div(length, CHUNK);
  if (chunks == 1 || base->type.dtype == TRM_BOOL)
    return trm_scatter(b, base, indices, updates, axis, s->fn);
  trm_tensor *at = count_along(s, rank, chunks * CHUNK);
  indices = indices_at(s, indices, at);
  if (length % CHUNK) updates = trm_gather(b, updates, at, axis);
  trm_tensor *before =
      indices_at(s, indices, trm_with(b, TRM_SUB, trm_with(b, TRM_AND, at, -CHUNK), 1));
  trm_tensor *continues = trm_binary(b, TRM_EQ, indices, before);
  base = trm_scatter(b, base, trm_select(b, continues, s->nowhere, indices), updates, axis, s->fn);

  trm_type totals = updates->type;
  totals.dims[axis] = chunks;
  trm_lines lines = trm_lines_along(&totals, axis);
  trm_tensor *terms =
      trm_select(b, continues, updates,
                 trm_scalar_constant(b, totals.dtype, trm_identity(s->fn, totals.dtype)));
  terms = trm_reshape(b, terms, TRM_DIMS(lines.outer, chunks, CHUNK, lines.inner));
  trm_tensor *owners =
      trm_slice(b, trm_select(b, continues, indices, s->nowhere), axis, 0, chunks, CHUNK);
  return combine_runs(s, base, owners,
                      trm_reshape_as(b, trm_reduce(b, s->fn, terms, 1U << 2), &totals));
}

/* Without the axes that they are only broadcast along, and none negative. */
static trm_tensor *plain_indices(const scattering *s, trm_tensor *indices) {
  trm_builder *b = s->b;
  trm_view view;
  trm_axis_view(indices, &view);
  for (int i = 0; i < indices->type.rank; i++)
    if (i != s->axis && !view.run[i].stride) indices = trm_slice(b, indices, i, 0, 1, 1);
  indices = trm_cast(b, indices, TRM_INT64);
  indices =
      trm_select(b, trm_with(b, TRM_LT, indices, 0), trm_add(b, indices, s->nowhere), indices);
  return trm_select(b, trm_with(b, TRM_LT, indices, 0), s->nowhere, indices);
}

static trm_tensor *scatter(trm_builder *b, const trm_op *op, trm_tensors inputs) {
  const trm_axis_params *params = op->params;
  trm_tensor *base = inputs.at[0], *updates = inputs.at[2];
  int axis = (int)params->axis;
  int64_t length = updates->type.dims[axis];
  if (!trm_scatters_by_runs(trm_elements(updates) / length, length)) return NULL;
  scattering s = {b, (trm_fn)params->fn, axis,
                  trm_number(b, TRM_INT64, (double)base->type.dims[axis])};
  trm_tensor *indices = plain_indices(&s, inputs.at[1]);
  trm_tensor *order =
      trm_swap_axes(b, merge_sort(b, trm_swap_axes(b, indices, axis, -1), false), axis, -1);
  indices = trm_gather(b, indices, order, axis);
  updates = trm_gather(b, updates, order, axis);
  if (s.fn != TRM_SET) return combine_runs(&s, base, indices, updates);
  /* Only the last of a run counts. */
  trm_tensor *next =
      indices_at(&s, indices, trm_with(b, TRM_ADD, count_along(&s, base->type.rank, length), 1));
  return trm_scatter(b, base,
                     trm_select(b, trm_binary(b, TRM_EQ, indices, next), s.nowhere, indices),
                     updates, axis, TRM_SET);
}

static trm_tensors rule(trm_rewriter *r, const trm_op *op, trm_tensors inputs) {
  trm_tensor *y = op->def == &trm_sort_def      ? sort(&r->b, op, inputs.at[0])
                  : op->def == &trm_scatter_def ? scatter(&r->b, op, inputs)
                                                : NULL;
  return y ? trm_only(y) : trm_rewrite_copy(r, op, inputs);
}

void trm_sort_by_merging(trm_program *program) {
  trm_rewrite(program, &(trm_rewriter){.rule = rule});
  trm_prune(program);
}
