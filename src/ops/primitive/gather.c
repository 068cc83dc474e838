/* Gather and Scatter. Their indices are int32 or int64, with the shape of the elements moved. */

#include "ops/primitive/gradients.h"

static int axis_of(const trm_op *op) { return (int)((const trm_axis_params *)op->params)->axis; }

static void differentiate_gather(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  g->dx[0] =
      trm_scatter(b, trm_full(b, &g->x[0]->type, 0), g->x[1], g->dy[0], axis_of(op), TRM_ADD);
}

static bool fold_moves(const trm_op *op, const trm_size *const *in, trm_size *out) {
  bool sets = ((const trm_axis_params *)op->params)->fn == TRM_SET;
  return sets && !op->inputs.at[1]->sizes && trm_move_sizes(op, in, out);
}

const trm_op_def trm_gather_def = {"Gather", .routine = &trm_gather_routine,
                                   .fold_sizes = fold_moves, .print = trm_print_axis_params,
                                   .gradient = differentiate_gather};

static trm_tensor *as_indices(trm_builder *b, trm_tensor *indices) {
  trm_dtype dtype = indices->type.dtype;
  TRM_REQUIRE(!trm_is_float(dtype) && dtype != TRM_BOOL, "indices must be integers, but are %s",
              trm_show(&indices->type).text);
  return dtype == TRM_INT32 ? indices : trm_cast(b, indices, TRM_INT64);
}

trm_tensor *trm_gather(trm_builder *b, trm_tensor *x, trm_tensor *indices, int axis) {
  TRM_REQUIRE(indices->type.rank == x->type.rank, "indices %s and data %s must have one rank",
              trm_show(&indices->type).text, trm_show(&x->type).text);
  axis = trm_axis(axis, x->type.rank);
  trm_type table = x->type;
  table.dims[axis] = 1;
  trm_type result = trm_broadcast_type(&table, &indices->type);
  indices = trm_broadcast(b, as_indices(b, indices), &result);
  if (!trm_elements(x)) return trm_full(b, &result, 0);
  table = result;
  table.dims[axis] = x->type.dims[axis];
  trm_axis_params params = {axis, TRM_SET};
  x = trm_broadcast(b, x, &table);
  return trm_emit_primitive(b, &trm_gather_def, TRM_LIST(x, indices), &params, sizeof params,
                            &result);
}

trm_tensor *trm_take(trm_builder *b, trm_tensor *x, trm_tensor *indices, int axis) {
  axis = trm_axis(axis, x->type.rank);
  if (indices->type.rank == 1) { /* The other axes stay apart, so any layout of them can be kept. */
    unsigned others = ((1U << x->type.rank) - 1) & ~(1U << axis);
    return trm_gather(b, x, trm_unsqueeze(b, indices, others), axis);
  }
  trm_lines lines = trm_lines_along(&x->type, axis);
  int64_t dims[2 * TRM_MAX_RANK];
  int rank = 0;
  for (int i = 0; i < x->type.rank; i++) {
    if (i != axis) dims[rank++] = x->type.dims[i];
    for (int j = 0; i == axis && j < indices->type.rank; j++) dims[rank++] = indices->type.dims[j];
  }
  trm_tensor *table = trm_reshape(b, x, TRM_DIMS(lines.outer, lines.length, lines.inner));
  trm_tensor *column = trm_reshape(b, indices, TRM_DIMS(1, trm_elements(indices), 1));
  return trm_reshape(b, trm_gather(b, table, column, 1), rank, dims);
}

static trm_tensor *read_scattered(trm_builder *b, const trm_merge *merge, trm_tensor *x) {
  return trm_gather(b, x, merge->indices, axis_of(merge->op));
}

static trm_tensor *write_scattered(trm_builder *b, const trm_merge *merge, trm_tensor *base,
                                   trm_tensor *updates, trm_fn fn) {
  return trm_scatter(b, base, merge->indices, updates, axis_of(merge->op), fn);
}

static void differentiate_scatter(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  trm_fn fn = (trm_fn)((const trm_axis_params *)op->params)->fn;
  trm_merge merge = {op, fn, g->x[0], g->x[2], g->x[1], read_scattered, write_scattered};
  trm_differentiate_merge(b, &merge, g, &g->dx[0], &g->dx[2]);
}

const trm_op_def trm_scatter_def = {"Scatter",
                                    .flags = TRM_OP_UPDATES,
                                    .may_overwrite = trm_overwrites_base,
                                    .routine = &trm_scatter_routine,
                                    .fold_sizes = fold_moves,
                                    .print = trm_print_axis_params,
                                    .gradient = differentiate_scatter};

trm_tensor *trm_scatter(trm_builder *b, trm_tensor *base, trm_tensor *indices, trm_tensor *updates,
                        int axis, trm_fn fn) {
  axis = trm_axis(axis, base->type.rank);
  trm_type expected = base->type;
  expected.dims[axis] = updates->type.dims[axis];
  TRM_REQUIRE(trm_types_agree(&expected, &updates->type), "cannot scatter %s into %s along axis %d",
              trm_show(&updates->type).text, trm_show(&base->type).text, axis);
  indices = trm_broadcast(b, as_indices(b, indices), &expected);
  updates = trm_broadcast(b, updates, &expected);
  if (!trm_elements(updates) || !trm_elements(base)) return base;
  if (fn != TRM_SET && trm_is_narrow(expected.dtype)) {
    trm_tensor *wide = trm_widen(b, base);
    return trm_cast(b, trm_scatter(b, wide, indices, trm_widen(b, updates), axis, fn),
                    expected.dtype);
  }
  trm_axis_params params = {axis, fn};
  return trm_emit_primitive(b, &trm_scatter_def, TRM_LIST(base, indices, updates), &params,
                            sizeof params, &base->type);
}
