/* View, and the other primitives that only produce or move elements in order. */
#include <inttypes.h>

#include "ops/primitive/gradients.h"

static void print_view(trm_text *text, const trm_op *op) { trm_view_print(text, op->params); }

static void differentiate_view(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  g->dx[0] = trm_spread(b, g->dy[0], op->params, &g->x[0]->type);
}

const trm_op_def trm_view_def = {"View", .routine = &trm_view_routine, .fold_sizes = trm_move_sizes,
                                 .print = print_view, .gradient = differentiate_view};

trm_tensor *trm_view_base(trm_tensor *x, trm_view *out_view) {
  if (!trm_made_by(x, &trm_view_def)) {
    *out_view = trm_view_flat(trm_elements(x));
    return x;
  }
  *out_view = *(const trm_view *)x->producer->params;
  return x->producer->inputs.at[0];
}

void trm_take_over_result(trm_builder *b, trm_op *old, trm_tensor *x, const trm_view *view) {
  trm_tensor *y = old->outputs.at[0];
  trm_op *new = trm_add_primitive(b, &trm_view_def, TRM_LIST(x), view, sizeof *view, &y->type);
  old->outputs.at[0] = new->outputs.at[0];
  old->outputs.at[0]->producer = old;
  new->outputs.at[0] = y;
  y->producer = new;
}

trm_tensor *trm_strided(trm_builder *b, trm_tensor *x, const trm_view *view,
                        const trm_type *shape) {
  trm_type result = trm_type_of(x->type.dtype, shape->rank, shape->dims);
  if (!trm_type_elements(&result)) return trm_constant(b, &result, NULL);
  TRM_ASSERT(trm_size_eq(trm_view_count(view), trm_type_elements(&result)));
  TRM_REQUIRE(trm_view_fits(view, trm_elements(x)), "the view reaches outside %s",
              trm_show(&x->type).text);
  trm_view simple = trm_view_canonical(view), inner;
  /* Only among immutable values may a view be read from the base of its operand. */
  while (b->expands && trm_made_by(x, &trm_view_def)) {
    trm_tensor *base = trm_view_base(x, &inner);
    if (!trm_view_compose(&simple, &inner, &simple)) break;
    x = base;
  }
  if (trm_same_shape(&result, &x->type) && trm_view_is_identity(&simple, trm_elements(x))) return x;
  return trm_emit_primitive(b, &trm_view_def, TRM_LIST(x), &simple, sizeof simple, &result);
}

/* A view with a run per axis of its result. */
static trm_tensor *by_axis(trm_builder *b, trm_tensor *x, const trm_view *view) {
  int64_t dims[TRM_MAX_VIEW_RANK];
  for (int i = 0; i < view->rank; i++) dims[i] = view->run[i].size;
  trm_type shape = trm_type_of(x->type.dtype, (int)view->rank, dims);
  return trm_strided(b, x, view, &shape);
}

trm_tensor *trm_reshape(trm_builder *b, trm_tensor *x, int rank, const trm_size *dims) {
  TRM_REQUIRE(rank <= TRM_MAX_RANK, "rank %d is over the limit of %d", rank, TRM_MAX_RANK);
  trm_type wanted = {x->type.dtype, rank, {0}}, shape = wanted;
  int inferred = -1;
  for (int i = 0; i < rank; i++) {
    wanted.dims[i] = dims[i];
    if (inferred < 0 && trm_size_eq(dims[i], -1)) inferred = i;
    shape.dims[i] = i == inferred ? 1 : dims[i];
  }
  shape = trm_type_of(shape.dtype, rank, shape.dims);
  if (inferred >= 0 && trm_type_elements(&shape))
    shape.dims[inferred] = trm_size_div(trm_elements(x), trm_type_elements(&shape));
  TRM_REQUIRE(trm_size_eq(trm_type_elements(&shape), trm_elements(x)), "cannot reshape %s to %s",
              trm_show(&x->type).text, trm_show(&wanted).text);
  trm_view flat = trm_view_flat(trm_type_elements(&shape));
  return trm_strided(b, x, &flat, &shape);
}

trm_tensor *trm_reshape_as(trm_builder *b, trm_tensor *x, const trm_type *shape) {
  return trm_reshape(b, x, shape->rank, shape->dims);
}

trm_tensor *trm_fix_axes(trm_builder *b, trm_tensor *x, unsigned axes) {
  if (!trm_is_symbolic_type(&x->type)) return x;
  trm_type shape = x->type;
  for (int i = 0; i < shape.rank; i++)
    if (axes >> i & 1) shape.dims[i] = trm_size_fix(shape.dims[i]);
  x->type = trm_type_of(x->type.dtype, x->type.rank, x->type.dims);
  return trm_reshape_as(b, x, &shape);
}

trm_tensor *trm_squeeze(trm_builder *b, trm_tensor *x, unsigned axes) {
  trm_type shape = {0};
  for (int i = 0; i < x->type.rank; i++) {
    if (!(axes >> i & 1))
      shape.dims[shape.rank++] = x->type.dims[i];
    else
      TRM_REQUIRE(x->type.dims[i] == 1, "cannot squeeze axis %d of %s", i, trm_show(&x->type).text);
  }
  return trm_reshape_as(b, x, &shape);
}

trm_tensor *trm_unsqueeze(trm_builder *b, trm_tensor *x, unsigned axes) {
  int64_t dims[TRM_MAX_RANK + 32];
  int rank = x->type.rank + __builtin_popcount(axes);
  TRM_REQUIRE(rank <= TRM_MAX_RANK, "rank %d is over the limit of %d", rank, TRM_MAX_RANK);
  TRM_ASSERT(!(axes >> rank));
  for (int i = 0, from = 0; i < rank; i++) dims[i] = axes >> i & 1 ? 1 : x->type.dims[from++];
  return trm_reshape(b, x, rank, dims);
}

trm_tensor *trm_transpose(trm_builder *b, trm_tensor *x, int rank, const int64_t *permutation) {
  TRM_REQUIRE(rank == x->type.rank, "a permutation of %d axes does not fit %s", rank,
              trm_show(&x->type).text);
  trm_axis_mask((trm_ints){permutation, rank}, rank);
  trm_view dense = trm_view_dense(&x->type), view = dense;
  for (int i = 0; i < rank; i++) view.run[i] = dense.run[trm_axis(permutation[i], rank)];
  return by_axis(b, x, &view);
}

trm_tensor *trm_swap_axes(trm_builder *b, trm_tensor *x, int first, int second) {
  trm_view dense = trm_view_dense(&x->type), view = dense;
  first = trm_axis(first, x->type.rank);
  second = trm_axis(second, x->type.rank);
  view.run[first] = dense.run[second];
  view.run[second] = dense.run[first];
  return by_axis(b, x, &view);
}

trm_tensor *trm_move_axis(trm_builder *b, trm_tensor *x, int from, int to) {
  int rank = x->type.rank;
  from = trm_axis(from, rank);
  to = trm_axis(to, rank);
  int64_t permutation[TRM_MAX_RANK];
  for (int i = 0, next = 0; i < rank; i++) {
    next += next == from;
    permutation[i] = i == to ? from : next++;
  }
  return trm_transpose(b, x, rank, permutation);
}

trm_type trm_broadcast_type(const trm_type *x, const trm_type *y) {
  trm_type out = {x->dtype, TRM_MAX(x->rank, y->rank), {0}};
  for (int i = 1; i <= out.rank; i++) {
    int64_t m = i <= x->rank ? x->dims[x->rank - i] : 1,
            n = i <= y->rank ? y->dims[y->rank - i] : 1;
    TRM_REQUIRE(m == 1 || n == 1 || trm_size_eq(m, n), "%s and %s do not broadcast together",
                trm_show(x).text, trm_show(y).text);
    out.dims[out.rank - i] = m == 1 ? n : m;
  }
  return trm_type_of(out.dtype, out.rank, out.dims);
}

trm_tensor *trm_broadcast(trm_builder *b, trm_tensor *x, const trm_type *shape) {
  if (trm_same_shape(&x->type, shape)) return x;
  trm_type wanted = trm_type_of(x->type.dtype, shape->rank, shape->dims);
  trm_view dense = trm_view_dense(&x->type), view = {0};
  int added = wanted.rank - x->type.rank;
  bool fits = added >= 0;
  for (int i = 0; fits && i < wanted.rank; i++) {
    bool repeats = i < added || x->type.dims[i - added] == 1;
    fits = repeats || trm_size_eq(x->type.dims[i - added], wanted.dims[i]);
    trm_view_add(&view, wanted.dims[i], repeats ? 0 : dense.run[i - added].stride);
  }
  TRM_REQUIRE(fits, "cannot broadcast %s to %s", trm_show(&x->type).text, trm_show(&wanted).text);
  return by_axis(b, x, &view);
}

trm_tensor *trm_slice(trm_builder *b, trm_tensor *x, int axis, trm_size start, trm_size count,
                      int64_t step) {
  axis = trm_axis(axis, x->type.rank);
  bool has_steps = trm_size_lt(1, count);
  if (!has_steps) count = trm_size_fix(count);
  trm_view along = {start, 1, {{count, has_steps ? step : 1}}}, view = trm_view_dense(&x->type);
  TRM_REQUIRE(count >= 0 && trm_view_fits(&along, x->type.dims[axis]),
              "%s elements from %s do not fit axis %d of %s", trm_show_size(count),
              trm_show_size(start), axis, trm_show(&x->type).text);
  view.offset = count ? trm_size_mul(start, view.run[axis].stride) : 0;
  view.run[axis] =
      (struct trm_run){count, trm_size_mul(view.run[axis].stride, along.run[0].stride)};
  return by_axis(b, x, &view);
}

trm_tensor *trm_windows(trm_builder *b, trm_tensor *x, int axis, int64_t size, int64_t step,
                        int64_t dilation) {
  axis = trm_axis(axis, x->type.rank);
  int64_t length = x->type.dims[axis];
  TRM_REQUIRE(size > 0 && step > 0 && dilation > 0,
              "window sizes, strides and dilations must be positive");
  TRM_REQUIRE(trm_view_fits(&(trm_view){0, 1, {{size, dilation}}}, length),
              "a window of %" PRId64 " does not fit axis %d of %s", size, axis,
              trm_show(&x->type).text);
  trm_view view = trm_view_dense(&x->type);
  trm_size stride = view.run[axis].stride, room = trm_size_sub(length, 1 + (size - 1) * dilation);
  trm_size count = trm_size_add(trm_size_div(room, step), 1);
  if (trm_size_le(count, 1)) count = trm_size_fix(count);
  view.run[axis] = (struct trm_run){count, count > 1 ? trm_size_mul(stride, step) : stride};
  trm_view_add(&view, size, size > 1 ? trm_size_mul(stride, dilation) : stride);
  return by_axis(b, x, &view);
}

trm_tensor *trm_full(trm_builder *b, const trm_type *type, double value) {
  return trm_broadcast(b, trm_number(b, type->dtype, value), type);
}

const trm_op_def trm_iota_def = {"Iota", .flags = TRM_OP_STOPS_GRADIENT,
                                 .routine = &trm_iota_routine};

trm_tensor *trm_iota(trm_builder *b, trm_dtype dtype, trm_size count) {
  trm_type type = {dtype, 1, {count}};
  if (trm_is_float(dtype) || dtype == TRM_BOOL)
    type.dtype = trm_size_le(count, INT32_MAX) ? TRM_INT32 : TRM_INT64;
  return trm_cast(b, trm_emit_primitive(b, &trm_iota_def, TRM_NO_TENSORS, NULL, 0, &type), dtype);
}

trm_tensor *trm_iota_along(trm_builder *b, const trm_type *type, int axis) {
  axis = trm_axis(axis, type->rank);
  trm_view view = {0};
  for (int i = 0; i < type->rank; i++) trm_view_add(&view, type->dims[i], i == axis);
  return trm_strided(b, trm_iota(b, type->dtype, type->dims[axis]), &view, type);
}

static void differentiate_copy(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  (void)b, (void)op;
  g->dx[0] = g->dy[0];
}

const trm_op_def trm_materialise_def = {"Materialise", .flags = TRM_OP_OPAQUE,
                                        .routine = &trm_copy_routine,
                                        .gradient = differentiate_copy};

trm_tensor *trm_materialise(trm_builder *b, trm_tensor *x) {
  return trm_emit_primitive(b, &trm_materialise_def, TRM_LIST(x), NULL, 0, &x->type);
}
