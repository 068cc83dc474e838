/* Gathers and scatters. An index that is out of range is an error, but in OneHot and with
 * `zero_OOR`. */
#include "ops/common.h"

trm_tensor *trm_signed_indices(trm_builder *b, trm_tensor *indices) {
  trm_dtype dtype = indices->type.dtype;
  TRM_REQUIRE(!trm_is_float(dtype) && dtype != TRM_BOOL, "indices must be integers, but are %s",
              trm_show(&indices->type).text);
  return dtype == TRM_INT32 ? indices : trm_cast(b, indices, TRM_INT64);
}

static int axis_of(const trm_op *op, int64_t fallback) {
  return trm_axis(trm_attr_int(op, "axis", fallback), op->inputs.at[0]->type.rank);
}

/* The slice that known, valid and evenly spaced indices pick, or NULL. */
static trm_tensor *as_slice(trm_builder *b, trm_tensor *x, const trm_tensor *indices, int axis) {
  trm_size length = x->type.dims[axis], start = 0, step = 0;
  if (!trm_is_known(indices) && !indices->sizes) return NULL;
  trm_ints all = trm_known_sizes(indices, "indices");
  for (int i = 0; i < all.count; i++) {
    trm_size index = all.at[i];
    if (trm_size_lt(index, trm_size_neg(length)) || trm_size_le(length, index)) return NULL;
    if (trm_size_lt(index, 0)) index = trm_size_add(index, length);
    if (i == 0) start = index;
    if (i == 1) step = trm_size_sub(index, start);
    if (trm_is_symbolic(step) || index != trm_size_add(start, i * step)) return NULL;
  }
  return trm_slice(b, x, axis, start, all.count, step);
}

/* The shape of `x`, with the axes [first, end) replaced by these. */
static trm_type spliced(const trm_type *x, int first, int end, int count, const int64_t *sizes) {
  int64_t dims[2 * TRM_MAX_RANK];
  int rank = 0;
  for (int i = 0; i < first; i++) dims[rank++] = x->dims[i];
  for (int i = 0; i < count; i++) dims[rank++] = sizes[i];
  for (int i = end; i < x->rank; i++) dims[rank++] = x->dims[i];
  return trm_type_of(x->dtype, rank, dims);
}

static trm_size product(const trm_type *type, int first, int end) {
  return trm_size_product(type->dims + first, end - first);
}

/* With `zero_OOR`, an index past the end gives zeros, and so does a negative one. */
static trm_tensor *gather_indices(trm_builder *b, const trm_op *op, int axis) {
  trm_tensor *x = op->inputs.at[0], *indices = trm_signed_indices(b, op->inputs.at[1]);
  if (trm_attr_int(op, "zero_OOR", 0))
    return trm_select(b, trm_with(b, TRM_LT, indices, 0),
                      trm_size_scalar(b, indices->type.dtype, x->type.dims[axis]), indices);
  trm_check_indices(b, op->inputs.at[1], x, axis);
  return indices;
}

static void expand_gather(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0], *given = op->inputs.at[1];
  int axis = axis_of(op, 0);
  trm_tensor *indices = gather_indices(b, op, axis);
  trm_tensor *slice = trm_attr_int(op, "zero_OOR", 0) ? NULL : as_slice(b, x, given, axis);
  trm_type result = spliced(&x->type, axis, axis + 1, given->type.rank, given->type.dims);
  out[0] = slice ? trm_reshape_as(b, slice, &result) : trm_take(b, x, indices, axis);
}

/* A Gather for each entry of the first axis, which both operands share if there are several. */
static void expand_grouped_gather(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0], *indices = op->inputs.at[1];
  int64_t groups = trm_attr_int(op, "group_size", 1);
  int axis = axis_of(op, 0);
  if (groups == 1) {
    expand_gather(b, op, out);
    return;
  }
  TRM_REQUIRE(
      axis && indices->type.rank && x->type.dims[0] == groups && indices->type.dims[0] == groups,
      "the first axes of %s and %s must count the %" PRId64 " groups, and not be 'axis'",
      trm_show(&x->type).text, trm_show(&indices->type).text, groups);
  trm_type result =
      spliced(&x->type, axis, axis + 1, indices->type.rank - 1, indices->type.dims + 1);
  trm_tensor *table = trm_reshape(b, x,
                                  TRM_DIMS(groups, product(&x->type, 1, axis), x->type.dims[axis],
                                           product(&x->type, axis + 1, x->type.rank)));
  indices = trm_reshape(b, gather_indices(b, op, axis), TRM_DIMS(groups, 1, -1, 1));
  out[0] = trm_reshape_as(b, trm_gather(b, table, indices, 2), &result);
}

/* The corner of `x` that has, off the axis, the sizes of `shape`. */
static trm_view corner_view(const trm_tensor *x, const trm_type *shape, int axis, trm_type *type) {
  trm_view view = trm_view_dense(&x->type);
  bool fits = shape->rank == x->type.rank;
  *type = x->type;
  for (int i = 0; fits && i < shape->rank; i++) {
    if (i != axis) view.run[i].size = type->dims[i] = shape->dims[i];
    fits = trm_size_le(type->dims[i], x->type.dims[i]);
  }
  TRM_REQUIRE(fits, "indices %s do not fit %s along axis %d", trm_show(shape).text,
              trm_show(&x->type).text, axis);
  return view;
}

static trm_tensor *corner(trm_builder *b, trm_tensor *x, const trm_type *shape, int axis) {
  trm_type type;
  trm_view view = corner_view(x, shape, axis, &type);
  return trm_strided(b, x, &view, &type);
}

static void expand_gather_elements(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0], *indices = op->inputs.at[1];
  int axis = axis_of(op, 0);
  out[0] = trm_gather(b, corner(b, x, &indices->type, axis), indices, axis);
  trm_check_indices(b, indices, x, axis);
}

/* Turns each tuple in the last axis of `indices`, which addresses the axes of `x` from `first`,
 * into one position among those axes. */
static trm_tensor *flat_indices(trm_builder *b, trm_tensor *indices, const trm_tensor *x,
                                int first) {
  int last = indices->type.rank - 1;
  TRM_REQUIRE(
      first >= 0 && first <= last && trm_size_fix(indices->type.dims[last]) <= x->type.rank - first,
      "indices %s do not address %s from axis %d", trm_show(&indices->type).text,
      trm_show(&x->type).text, first);
  int count = (int)trm_hint(indices->type.dims[last]);
  trm_type shape = indices->type;
  shape.dims[last] = 1;
  shape.dtype = TRM_INT64;
  trm_tensor *flat = trm_full(b, &shape, 0);
  for (int i = 0; i < count; i++) {
    trm_size length = x->type.dims[first + i];
    trm_tensor *given = trm_slice(b, indices, last, i, 1, 1), *part = trm_signed_indices(b, given);
    trm_check_indices(b, given, x, first + i);
    if (count == 1) return part;
    part = trm_cast(b, part, TRM_INT64);
    part =
        trm_select(b, trm_with(b, TRM_LT, part, 0), trm_with_size(b, TRM_ADD, part, length), part);
    flat = trm_add(b, trm_with_size(b, TRM_MUL, flat, length), part);
  }
  return flat;
}

static void expand_gather_nd(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  const trm_type *type = &x->type, *tuples = &op->inputs.at[1]->type;
  int first = trm_axis(trm_attr_int(op, "batch_dims", 0), type->rank), last = tuples->rank - 1;
  trm_tensor *indices = flat_indices(b, op->inputs.at[1], x, first);
  int end = first + (int)trm_hint(tuples->dims[last]);
  for (int i = 0; i < first; i++)
    TRM_REQUIRE(trm_size_eq(type->dims[i], tuples->dims[i]), "%s and %s differ in batch axis %d",
                trm_show(type).text, trm_show(tuples).text, i);
  int64_t batch = product(type, 0, first);
  trm_tensor *table =
      trm_reshape(b, x, TRM_DIMS(batch, product(type, first, end), product(type, end, type->rank)));
  indices = trm_reshape(b, indices, TRM_DIMS(batch, product(tuples, first, last), 1));
  trm_type result = spliced(type, 0, end, last, tuples->dims);
  out[0] = trm_reshape_as(b, trm_gather(b, table, indices, 1), &result);
}

/* How many updates each element of `base` gets, plus `start`. */
static trm_tensor *hits(trm_builder *b, const trm_tensor *base, trm_tensor *indices,
                        const trm_tensor *updates, int axis, double start) {
  trm_type counts = base->type, ones = updates->type;
  counts.dtype = ones.dtype = TRM_INT32;
  return trm_scatter(b, trm_full(b, &counts, start), indices, trm_full(b, &ones, 1), axis, TRM_ADD);
}

/* The scatter that ONNX's attribute `reduction` asks for. */
static trm_tensor *scatter(trm_builder *b, const trm_op *op, trm_tensor *base, trm_tensor *indices,
                           trm_tensor *updates, int axis) {
  static const trm_fn combiners[] = {TRM_SET, TRM_ADD, TRM_MUL, TRM_MAXIMUM, TRM_MINIMUM};
  int choice = trm_attr_choice(op, "reduction", "none add mul max min mean");
  if (choice < TRM_COUNT(combiners))
    return trm_scatter(b, base, indices, updates, axis, combiners[choice]);
  trm_dtype dtype = base->type.dtype;
  bool is_float = trm_is_float(dtype);
  trm_dtype wide = is_float ? TRM_FLOAT64 : dtype == TRM_UINT64 ? dtype : TRM_INT64;
  trm_tensor *sum =
      trm_scatter(b, trm_cast(b, base, wide), indices, trm_cast(b, updates, wide), axis, TRM_ADD);
  trm_tensor *count = trm_cast(b, hits(b, base, indices, updates, axis, 1), wide);
  return trm_cast(b, trm_emit(b, is_float ? "Div" : "FloorDiv", TRM_LIST(sum, count), TRM_NO_ATTRS),
                  dtype);
}

static void expand_scatter_elements(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0], *indices = op->inputs.at[1];
  int axis = axis_of(op, 0);
  trm_type type;
  trm_view view = corner_view(x, &indices->type, axis, &type);
  trm_tensor *updates = corner(b, op->inputs.at[2], &indices->type, -1);
  trm_tensor *part = scatter(b, op, trm_strided(b, x, &view, &type), indices, updates, axis);
  trm_check_indices(b, indices, x, axis);
  out[0] = trm_place(b, x, part, &view, TRM_SET);
}

static void expand_scatter_nd(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0], *updates = op->inputs.at[2];
  const trm_type *type = &x->type, *tuples = &op->inputs.at[1]->type;
  trm_tensor *indices = flat_indices(b, op->inputs.at[1], x, 0);
  int last = tuples->rank - 1, end = (int)trm_hint(tuples->dims[last]);
  trm_type expected = spliced(type, 0, end, last, tuples->dims);
  TRM_REQUIRE(trm_types_agree(&expected, &updates->type), "the updates must be %s, but are %s",
              trm_show(&expected).text, trm_show(&updates->type).text);
  int64_t count = trm_elements(indices), width = product(type, end, type->rank);
  trm_tensor *table = trm_reshape(b, x, TRM_DIMS(product(type, 0, end), width));
  table = scatter(b, op, table, trm_reshape(b, indices, TRM_DIMS(count, 1)),
                  trm_reshape(b, updates, TRM_DIMS(count, width)), 0);
  out[0] = trm_reshape_as(b, table, type);
}

/* Indices of a lower rank lie along the axis if they are a vector (one for each group), and
 * otherwise line up with the first axes. */
static trm_tensor *aligned(trm_builder *b, trm_tensor *indices, int rank, int axis, bool grouped) {
  int given = indices->type.rank;
  if (given >= rank) return indices;
  unsigned all = (1U << rank) - 1, taken = (1U << given) - 1;
  if (given == 1 + grouped && axis >= grouped) taken = 1U << axis | grouped;
  return trm_unsqueeze(b, indices, all & ~taken);
}

/* ScatterReduce(source, indices, initial?). Without `initial`, an element that no index reaches
 * is zero, or one in a product. */
static void expand_scatter_reduce(trm_builder *b, const trm_op *op, trm_tensor **out) {
  static const trm_fn combiners[] = {TRM_ADD, TRM_MAXIMUM, TRM_MINIMUM, TRM_MUL, TRM_SET};
  trm_fn fn = combiners[trm_attr_choice(op, "reduction", "sum max min mul none")];
  trm_tensor *source = op->inputs.at[0], *base = trm_input(op, 2);
  int axis = axis_of(op, -1);
  trm_tensor *indices =
      aligned(b, op->inputs.at[1], source->type.rank, axis, trm_attr_int(op, "group_size", 1) > 1);
  trm_type result = source->type, used = indices->type;
  result.dims[axis] = trm_attr_int(op, "axis_size", base ? base->type.dims[axis] : -1);
  TRM_REQUIRE(result.dims[axis] >= 0, "'axis_size' is required, and cannot be negative");
  TRM_REQUIRE(!base || base->type.dims[axis] == result.dims[axis],
              "the initial values %s do not match 'axis_size'", trm_show(&base->type).text);
  bool fills_gaps = !base && (fn == TRM_MAXIMUM || fn == TRM_MINIMUM);
  if (!base) {
    trm_dtype dtype = trm_is_narrow(result.dtype) ? TRM_FLOAT32 : result.dtype;
    base = trm_broadcast(b, trm_scalar_constant(b, dtype, trm_identity(fn, dtype)), &result);
    source = trm_widen(b, source);
  }
  for (int i = 0; i < used.rank; i++)
    if (used.dims[i] == 1) used.dims[i] = source->type.dims[i];
  source = corner(b, source, &used, -1);
  trm_type type;
  trm_view view = corner_view(base, &used, axis, &type);
  trm_tensor *part = trm_scatter(b, trm_strided(b, base, &view, &type), indices, source, axis, fn);
  trm_check_positions(b, op->inputs.at[1], "index", base, axis);
  if (fills_gaps) {
    part = trm_masked(b, trm_exceeds(b, hits(b, part, indices, source, axis, 0), 0), part);
    base = trm_full(b, &base->type, 0);
  }
  out[0] = trm_cast(b, trm_place(b, base, part, &view, TRM_SET), result.dtype);
}

static void expand_one_hot(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *indices = op->inputs.at[0], *values = op->inputs.at[2];
  trm_size depth = trm_known_size(b, op->inputs.at[1], "depth");
  TRM_REQUIRE(trm_size_le(0, depth), "'depth' cannot be %" PRId64, trm_hint(depth));
  TRM_REQUIRE(trm_elements(values) == 2, "'values' must be the pair [off, on], but is %s",
              trm_show(&values->type).text);
  int axis = trm_axis(trm_attr_int(op, "axis", -1), indices->type.rank + 1);
  indices = trm_unsqueeze(b, trm_cast(b, indices, TRM_INT64), 1U << axis);
  indices = trm_select(b, trm_with(b, TRM_LT, indices, 0),
                       trm_with_size(b, TRM_ADD, indices, depth), indices);
  trm_tensor *classes = trm_along(b, trm_iota(b, TRM_INT64, depth), axis, indices->type.rank);
  values = trm_reshape(b, values, TRM_DIMS(2));
  out[0] = trm_select(b, trm_binary(b, TRM_EQ, indices, classes), trm_slice(b, values, 0, 1, 1, 1),
                      trm_slice(b, values, 0, 0, 1, 1));
}

const trm_op_def trm_index_ops[] = {
    {"Gather", 2, 2, "axis zero_OOR", TRM_OP_UNCHECKED | TRM_OP_SYMBOLIC, expand_gather},
    {"GroupedGather", 2, 2, "axis group_size zero_OOR", TRM_OP_UNCHECKED, expand_grouped_gather},
    {"GatherElements", 2, 2, "axis", TRM_OP_UNCHECKED | TRM_OP_SYMBOLIC, expand_gather_elements},
    {"GatherND", 2, 2, "batch_dims", TRM_OP_UNCHECKED | TRM_OP_SYMBOLIC, expand_gather_nd},
    {"ScatterElements", 3, 3, "axis reduction", TRM_OP_SYMBOLIC, expand_scatter_elements},
    {"ScatterND", 3, 3, "reduction", TRM_OP_SYMBOLIC, expand_scatter_nd},
    {"ScatterReduce", 2, 3, "axis axis_size reduction group_size", 0, expand_scatter_reduce},
    {"OneHot", 3, 3, "axis", TRM_OP_UNCHECKED | TRM_OP_SYMBOLIC, expand_one_hot},
    {0},
};
