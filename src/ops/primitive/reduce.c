/* Reduce, Scan and Sort: the primitives that work along whole axes. */

#include "ops/primitive/gradients.h"

static void print_reduce(trm_text *text, const trm_op *op) {
  trm_append(text, " %s",
             trm_function_of((trm_fn)((const trm_reduce_params *)op->params)->fn)->name);
}

static trm_tensor *read_reduced(trm_builder *b, const trm_merge *merge, trm_tensor *x) {
  return trm_broadcast(b, x, &merge->updates->type);
}

static trm_tensor *write_reduced(trm_builder *b, const trm_merge *merge, trm_tensor *base,
                                 trm_tensor *updates, trm_fn fn) {
  (void)base;
  return trm_reduce(b, fn, updates, (unsigned)((const trm_reduce_params *)merge->op->params)->axes);
}

static void differentiate_reduce(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  trm_fn fn = (trm_fn)((const trm_reduce_params *)op->params)->fn;
  trm_merge merge = {op, fn, NULL, g->x[0], NULL, read_reduced, write_reduced};
  trm_differentiate_merge(b, &merge, g, NULL, &g->dx[0]);
}

/* As in the product of a shape. */
static bool fold_reduce(const trm_op *op, const trm_size *const *in, trm_size *out) {
  const trm_tensor *x = op->inputs.at[0];
  trm_fn fn = (trm_fn)((const trm_reduce_params *)op->params)->fn;
  if (trm_elements(op->outputs.at[0]) != 1) return false;
  out[0] = in[0][0];
  for (int64_t i = 1; i < trm_elements(x); i++)
    if (!trm_apply_to_sizes(fn, out[0], in[0][i], out)) return false;
  return true;
}

const trm_op_def trm_reduce_def = {"Reduce", .routine = &trm_reduce_routine,
                                   .fold_sizes = fold_reduce, .print = print_reduce,
                                   .gradient = differentiate_reduce};

trm_tensor *trm_reduce(trm_builder *b, trm_fn fn, trm_tensor *x, unsigned axes) {
  trm_require_defined(fn, x);
  trm_dtype dtype = x->type.dtype;
  trm_reduce_params params = {0, fn};
  trm_type result = x->type;
  for (int i = 0; i < result.rank; i++) {
    if (!(axes >> i & 1) || result.dims[i] == 1) continue;
    params.axes |= 1 << i;
    result.dims[i] = 1;
  }
  if (!params.axes) return x;
  if (!trm_elements(x))
    return trm_broadcast(b, trm_scalar_constant(b, dtype, trm_identity(fn, dtype)), &result);
  x = trm_widen(b, x);
  result.dtype = x->type.dtype;
  return trm_cast(
      b, trm_emit_primitive(b, &trm_reduce_def, TRM_LIST(x), &params, sizeof params, &result),
      dtype);
}

trm_size trm_count_along(const trm_type *type, unsigned axes) {
  trm_size count = 1;
  for (int i = 0; i < type->rank; i++)
    if (axes >> i & 1) count = trm_size_mul(count, type->dims[i]);
  return count;
}

trm_tensor *trm_mean(trm_builder *b, trm_tensor *x, unsigned axes) {
  trm_tensor *sum = trm_reduce(b, TRM_ADD, trm_widen(b, x), axes);
  return trm_cast(b, trm_with_size(b, TRM_DIV, sum, trm_count_along(&x->type, axes)),
                  x->type.dtype);
}

trm_tensor *trm_sum_to(trm_builder *b, trm_tensor *x, const trm_type *shape) {
  unsigned axes = 0;
  for (int i = 0, added = x->type.rank - shape->rank; i < x->type.rank; i++)
    if (i < added || shape->dims[i - added] == 1) axes |= 1U << i;
  return trm_reshape_as(b, trm_reduce(b, TRM_ADD, x, axes), shape);
}

trm_tensor *trm_arg_reduce(trm_builder *b, trm_fn fn, trm_tensor *x, int axis, bool last) {
  axis = trm_axis(axis, x->type.rank);
  int64_t length = x->type.dims[axis];
  TRM_REQUIRE(length, "axis %d of %s is empty", axis, trm_show(&x->type).text);
  x = trm_widen(b, x);
  trm_tensor *wins = trm_binary(b, TRM_EQ, x, trm_reduce(b, fn, x, 1U << axis));
  if (trm_is_float(x->type.dtype)) wins = trm_binary(b, TRM_OR, wins, trm_binary(b, TRM_NE, x, x));
  trm_type type = x->type;
  type.dtype = trm_size_le(length, INT32_MAX) ? TRM_INT32 : TRM_INT64;
  trm_tensor *loser = trm_size_scalar(b, type.dtype, last ? 0 : trm_size_sub(length, 1));
  trm_tensor *indices = trm_select(b, wins, trm_iota_along(b, &type, axis), loser);
  return trm_cast(b, trm_reduce(b, last ? TRM_MAXIMUM : TRM_MINIMUM, indices, 1U << axis),
                  TRM_INT64);
}

static trm_tensor *sums_to_end(trm_builder *b, trm_tensor *x, int axis) {
  trm_size length = x->type.dims[axis], last = trm_size_sub(length, 1);
  trm_tensor *sums = trm_scan(b, TRM_ADD, trm_slice(b, x, axis, last, length, -1), axis);
  return trm_slice(b, sums, axis, last, length, -1);
}

/* Before a line's first zero, divide the element out; at it, leave it out; after it, nothing. */
static trm_tensor *product_scan_gradient(trm_builder *b, const trm_gradient *g, int axis) {
  trm_tensor *x = g->x[0], *one = trm_like(b, x, 1), *is_zero = trm_with(b, TRM_EQ, x, 0);
  trm_tensor *zeros = trm_scan(b, TRM_ADD, trm_cast(b, is_zero, TRM_INT32), axis);
  trm_tensor *is_first = trm_binary(b, TRM_AND, is_zero, trm_with(b, TRM_EQ, zeros, 1));
  trm_tensor *without = trm_scan(b, TRM_MUL, trm_select(b, is_first, one, x), axis);
  trm_tensor *divided = trm_div(b, sums_to_end(b, trm_mul(b, g->dy[0], g->y[0]), axis),
                                trm_select(b, is_zero, one, x));
  return trm_select(b, is_first, sums_to_end(b, trm_mul(b, g->dy[0], without), axis), divided);
}

static void differentiate_scan(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  const trm_axis_params *params = op->params;
  int axis = (int)params->axis;
  if (params->fn == TRM_ADD) {
    g->dx[0] = sums_to_end(b, g->dy[0], axis);
  } else if (params->fn == TRM_MUL) {
    g->dx[0] = product_scan_gradient(b, g, axis);
  } else {
    trm_type type = trm_type_of(TRM_INT64, g->x[0]->type.rank, g->x[0]->type.dims);
    trm_tensor *records = trm_select(b, trm_binary(b, TRM_EQ, g->x[0], trm_exact_result(b, op, g)),
                                     trm_iota_along(b, &type, axis), trm_number(b, TRM_INT64, 0));
    g->dx[0] = trm_scatter(b, trm_full(b, &g->x[0]->type, 0),
                           trm_scan(b, TRM_MAXIMUM, records, axis), g->dy[0], axis, TRM_ADD);
  }
}

const trm_op_def trm_scan_def = {"Scan", .routine = &trm_scan_routine,
                                 .print = trm_print_axis_params, .gradient = differentiate_scan};

trm_tensor *trm_scan(trm_builder *b, trm_fn fn, trm_tensor *x, int axis) {
  trm_require_defined(fn, x);
  trm_axis_params params = {trm_axis(axis, x->type.rank), fn};
  trm_tensor *wide = trm_widen(b, x);
  return trm_cast(
      b, trm_emit_primitive(b, &trm_scan_def, TRM_LIST(wide), &params, sizeof params, &wide->type),
      x->type.dtype);
}

static void print_sort(trm_text *text, const trm_op *op) {
  const trm_sort_params *params = op->params;
  trm_append(text, " %s from %s", params->is_descending ? "down" : "up",
             trm_show_size(params->first_rank));
}

const trm_op_def trm_sort_def = {"Sort", .flags = TRM_OP_STOPS_GRADIENT,
                                 .routine = &trm_sort_routine, .print = print_sort};

trm_tensor *trm_ranked(trm_builder *b, trm_tensor *x, int axis, bool descending, trm_size first,
                       trm_size count) {
  x = trm_swap_axes(b, x, axis, -1);
  trm_sort_params params = {descending, first};
  trm_type result = x->type;
  result.dims[result.rank - 1] = count;
  result = trm_type_of(TRM_INT64, result.rank, result.dims);
  return trm_swap_axes(
      b, trm_emit_primitive(b, &trm_sort_def, TRM_LIST(x), &params, sizeof params, &result), axis,
      -1);
}

trm_tensor *trm_argsort(trm_builder *b, trm_tensor *x, int axis, bool descending) {
  return trm_ranked(b, x, axis, descending, 0, x->type.dims[trm_axis(axis, x->type.rank)]);
}
