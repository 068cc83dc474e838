/* Slices and updates at offsets that are known only at run time. */
#include "ops/common.h"

/* A box with a run-time corner. */
typedef struct {
  trm_ints axes, sizes;
  trm_tensor *corner;
  trm_type type; /* Of what it holds. */
} box;

static box box_of(trm_builder *b, const trm_op *op) {
  const trm_type *whole = &op->inputs.at[0]->type;
  trm_tensor *corner = trm_reshape(b, trm_signed_indices(b, op->inputs.at[1]), TRM_DIMS(-1));
  box region = {trm_required_ints(op, "axes"), trm_required_ints(op, "sizes"),
                trm_cast(b, corner, TRM_INT64), *whole};
  TRM_REQUIRE(region.sizes.count == region.axes.count && trm_elements(corner) == region.axes.count,
              "has %d axes, but %d sizes and %" PRId64 " offsets", region.axes.count,
              region.sizes.count, trm_elements(corner));
  trm_axis_mask(region.axes, whole->rank);
  for (int i = 0; i < region.axes.count; i++) {
    int axis = trm_axis(region.axes.at[i], whole->rank);
    int64_t size = region.type.dims[axis] = region.sizes.at[i];
    TRM_REQUIRE(size >= 0 && size <= whole->dims[axis],
                "%" PRId64 " elements do not fit axis %d of %s", size, axis, trm_show(whole).text);
    trm_tensor *offsets = trm_reshape_as(b, op->inputs.at[1], &corner->type);
    trm_check_starts(b, trm_slice(b, offsets, 0, i, 1, 1), size, op->inputs.at[0], axis);
  }
  return region;
}

/* The indices that the box covers along its `i`th axis, ready to broadcast against `x`. */
static trm_tensor *covered(trm_builder *b, const box *region, int i, const trm_tensor *x) {
  int axis = trm_axis(region->axes.at[i], x->type.rank);
  trm_tensor *start = trm_slice(b, region->corner, 0, i, 1, 1);
  trm_tensor *at = trm_add(b, start, trm_iota(b, TRM_INT64, region->sizes.at[i]));
  return trm_along(b, at, axis, x->type.rank);
}

static void expand_slice(trm_builder *b, const trm_op *op, trm_tensor **out) {
  box region = box_of(b, op);
  out[0] = op->inputs.at[0];
  for (int i = 0; i < region.axes.count; i++)
    out[0] = trm_gather(b, out[0], covered(b, &region, i, out[0]), (int)region.axes.at[i]);
}

/* Along every axis but the last, takes the slab out, changes it and puts it back. */
static trm_tensor *update(trm_builder *b, const box *region, int i, trm_tensor *x, trm_tensor *part,
                          trm_fn fn) {
  if (i == region->axes.count) return fn == TRM_SET ? part : trm_binary(b, fn, x, part);
  int axis = (int)region->axes.at[i];
  trm_tensor *at = covered(b, region, i, x);
  if (i + 1 == region->axes.count) return trm_scatter(b, x, at, part, axis, fn);
  trm_tensor *slab = update(b, region, i + 1, trm_gather(b, x, at, axis), part, fn);
  return trm_scatter(b, x, at, slab, axis, TRM_SET);
}

static void expand_update(trm_builder *b, const trm_op *op, trm_tensor **out) {
  box region = box_of(b, op);
  trm_tensor *part = op->inputs.count > 2 ? op->inputs.at[2] : trm_full(b, &region.type, 0);
  TRM_REQUIRE(part->type.dtype == region.type.dtype &&
                  (part->type.rank == region.type.rank
                       ? trm_same_shape(&part->type, &region.type)
                       : trm_elements(part) == trm_type_elements(&region.type)),
              "the slice must be %s, but is %s", trm_show(&region.type).text,
              trm_show(&part->type).text);
  out[0] = update(b, &region, 0, op->inputs.at[0], trm_reshape_as(b, part, &region.type),
                  (trm_fn)op->def->variant);
}

static trm_tensor *as_row(trm_builder *b, const trm_op *op, int index) {
  trm_tensor *x = op->inputs.at[index];
  TRM_REQUIRE(x->type.rank == 1 && trm_same_shape(&x->type, &op->inputs.at[2]->type),
              "the lengths and the offsets must be vectors of one size");
  return trm_unsqueeze(b, trm_cast(b, trm_signed_indices(b, x), TRM_INT64), 1);
}

/* An empty run may start anywhere. */
static void check_runs(trm_builder *b, trm_tensor *lengths, trm_tensor *starts,
                       const trm_tensor *x) {
  trm_check_lengths(b, lengths, "length", x, 0);
  starts = trm_masked(b, trm_exceeds(b, lengths, 0), starts);
  trm_check_lengths(b, starts, "offset", x, 0);
  trm_check_lengths(b, trm_add(b, starts, lengths), "offset plus length", x, 0);
}

/* SequenceSlice(source, destination, lengths, source offsets, destination offsets) copies runs of
 * rows. Each row of the destination finds the run that covers it. */
static void expand_sequence_slice(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *source = op->inputs.at[0], *target = op->inputs.at[1];
  trm_lines from = trm_lines_along(&source->type, 0), to = trm_lines_along(&target->type, 0);
  TRM_REQUIRE(source->type.rank && target->type.rank && from.inner == to.inner,
              "the rows of %s and %s differ in size", trm_show(&source->type).text,
              trm_show(&target->type).text);
  check_runs(b, as_row(b, op, 2), as_row(b, op, 3), source);
  check_runs(b, as_row(b, op, 2), as_row(b, op, 4), target);
  trm_tensor *rows = trm_along(b, trm_iota(b, TRM_INT64, to.length), 0, 2);
  trm_tensor *within = trm_sub(b, rows, as_row(b, op, 4));
  trm_tensor *covers = trm_binary(b, TRM_AND, trm_exceeds(b, within, -1),
                                  trm_binary(b, TRM_LT, within, as_row(b, op, 2)));
  trm_tensor *at =
      trm_select(b, covers, trm_add(b, within, as_row(b, op, 3)), trm_like(b, rows, -1));
  at = trm_reduce(b, TRM_MAXIMUM, at, 2);
  trm_tensor *copied =
      trm_gather(b, trm_reshape(b, source, TRM_DIMS(from.length, from.inner)), at, 0);
  trm_tensor *rest = trm_attr_int(op, "zeroUnused", 0)
                         ? trm_like(b, target, 0)
                         : trm_reshape(b, target, TRM_DIMS(to.length, to.inner));
  out[0] = trm_reshape_as(b, trm_select(b, trm_exceeds(b, at, -1), copied, rest), &target->type);
}

/* Writes into a cache of keys or values, at an offset for each entry of the batch. */
static void expand_tensor_scatter(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *cache = op->inputs.at[0], *part = op->inputs.at[1], *starts = trm_input(op, 2);
  int rank = cache->type.rank, axis = trm_axis(trm_attr_int(op, "axis", -2), rank);
  TRM_REQUIRE(axis, "'axis' cannot be the batch axis");
  TRM_REQUIRE(trm_size_le(part->type.dims[axis], cache->type.dims[axis]), "%s does not fit into %s",
              trm_show(&part->type).text, trm_show(&cache->type).text);
  trm_tensor *at = trm_along(b, trm_iota(b, TRM_INT64, part->type.dims[axis]), axis, rank);
  if (starts)
    at = trm_add(b, at,
                 trm_along(b, trm_cast(b, trm_signed_indices(b, starts), TRM_INT64), 0, rank));
  if (trm_attr_choice(op, "mode", "linear circular"))
    at = trm_with_size(b, TRM_REM, at, cache->type.dims[axis]);
  else if (starts)
    trm_check_starts(b, starts, part->type.dims[axis], cache, axis);
  out[0] = trm_scatter(b, cache, at, part, axis, TRM_SET);
}

/* Reverses the first `sequence_lens[i]` steps of each entry of the batch. */
static void expand_reverse_sequence(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0], *lengths = trm_signed_indices(b, op->inputs.at[1]);
  int rank = x->type.rank, time = trm_axis(trm_attr_int(op, "time_axis", 0), rank);
  int batch = trm_axis(trm_attr_int(op, "batch_axis", 1), rank);
  TRM_REQUIRE(time != batch && trm_elements(lengths) == x->type.dims[batch],
              "lengths %s do not fit batch axis %d of %s", trm_show(&lengths->type).text, batch,
              trm_show(&x->type).text);
  trm_check_lengths(b, op->inputs.at[1], "sequence length", x, time);
  trm_tensor *steps =
      trm_along(b, trm_iota(b, lengths->type.dtype, x->type.dims[time]), time, rank);
  trm_tensor *mirrored =
      trm_sub(b, trm_with(b, TRM_SUB, trm_along(b, lengths, batch, rank), 1), steps);
  out[0] = trm_gather(b, x, trm_select(b, trm_with(b, TRM_LT, mirrored, 0), steps, mirrored), time);
}

const trm_op_def trm_dynamic_ops[] = {
    {"DynamicSlice", 2, 2, "axes sizes", TRM_OP_UNCHECKED, expand_slice},
    {"DynamicUpdate", 3, 3, "axes sizes", TRM_OP_UNCHECKED, expand_update, .variant = TRM_SET},
    {"DynamicZero", 2, 2, "axes sizes", TRM_OP_UNCHECKED, expand_update, .variant = TRM_SET},
    {"DynamicAdd", 3, 3, "axes sizes", 0, expand_update, .variant = TRM_ADD},
    {"SequenceSlice", 5, 5, "zeroUnused", TRM_OP_UNCHECKED, expand_sequence_slice},
    {"TensorScatter", 2, 3, "axis mode", TRM_OP_UNCHECKED | TRM_OP_SYMBOLIC, expand_tensor_scatter},
    {"ReverseSequence", 2, 2, "batch_axis time_axis", TRM_OP_UNCHECKED, expand_reverse_sequence},
    {0},
};
