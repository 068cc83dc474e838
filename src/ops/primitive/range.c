#include "ops/primitive/range.h"

#include <stdarg.h>
#include <stdio.h>

enum {

  SHORTEST_PART = 4096,
  MOST_PARTS = TRM_FOLD_ELEMENTS / TRM_FOUND_COLUMNS,
};

static void print_find(trm_text *text, const trm_op *op) {
  trm_append(text, " unless ");
  trm_print_range(text, op->params, op->inputs.at[0]->type.dtype);
}

const trm_op_def trm_find_outside_def = {"FindOutside", .routine = &trm_find_outside_routine,
                                         .print = print_find};

const trm_op_def trm_check_range_def = {"CheckRange", .flags = TRM_OP_EFFECT | TRM_OP_CHECKS,
                                        .routine = &trm_check_range_routine};

static bool allows_every(trm_range range, trm_dtype dtype) {
  return !trm_is_float(dtype) && dtype != TRM_UINT64 && !range.is_banned &&
         trm_bounds_of(range.low.i).high <= trm_lowest(dtype).i &&
         trm_bounds_of(range.high.i).low >= trm_highest(dtype).i;
}

static bool keeps_elements(const trm_op *op) {
  if (op->def == &trm_view_def)
    return trm_view_is_identity(op->params, trm_elements(op->inputs.at[0]));
  if (op->def != &trm_map_def || trm_fn_of(op) != TRM_CAST) return false;
  trm_dtype to = op->outputs.at[0]->type.dtype;
  return !trm_is_float(to) && to != TRM_UINT64 &&
         allows_every(trm_int_range(trm_lowest(to).i, trm_highest(to).i),
                      op->inputs.at[0]->type.dtype);
}

static trm_tensor *before_reshapes_and_casts(trm_tensor *x) {
  while (x->producer && keeps_elements(x->producer)) x = x->producer->inputs.at[0];
  return x;
}

/* What a check reads in place of `x`, so that no reshape, broadcast or wider copy is made for it.
 */
static trm_tensor *underlying(trm_builder *b, trm_tensor *x, trm_view *out_positions) {
  trm_view view, once = {0};
  trm_tensor *base = trm_view_base(before_reshapes_and_casts(x), &view);
  *out_positions = once;
  once.offset = view.offset;
  for (int64_t i = 0, unit = trm_view_count(&view); i < view.rank; i++) {
    unit = trm_size_div(unit, view.run[i].size);
    if (!view.run[i].stride) continue;
    trm_view_add(&once, view.run[i].size, view.run[i].stride);
    trm_view_add(out_positions, view.run[i].size, unit);
  }
  trm_type flat = {base->type.dtype, 1, {trm_view_count(&once)}};
  return before_reshapes_and_casts(trm_strided(b, base, &once, &flat));
}

/* With symbolic limits, that is a guard. */
static bool is_known_to_fit(const trm_tensor *x, trm_range range) {
  if (!x->sizes && (!x->data || x->kind == TRM_TENSOR_VARIABLE)) return false;
  if (!x->sizes && !trm_holds_symbols(&range, sizeof range))
    return trm_first_outside(range, x->type.dtype, x->data, 0, trm_elements(x)) == TRM_NOWHERE;
  trm_ints values = trm_known_sizes(x, "");
  trm_size least = values.at[0], most = least;
  for (int i = 1; i < values.count; i++) {
    least = trm_size_min(least, values.at[i]);
    most = trm_size_max(most, values.at[i]);
  }
  if (range.is_banned) return trm_size_lt(range.high.i, least) || trm_size_lt(most, range.low.i);
  return trm_size_le(range.low.i, least) && trm_size_le(most, range.high.i);
}

void trm_check_range(trm_builder *b, trm_tensor *x, trm_range range, const char *role,
                     const char *scope_format, ...) {
  if (!trm_elements(x) || b->replays || (b->source && b->source->is_gradient)) return;
  trm_check_params params = {.type = x->type};
  /* Elements are compared as int64, where the upper half of uint64 is negative. */
  if (trm_is_unsigned(x->type.dtype) && !range.is_banned)
    range.low.i = trm_size_max(range.low.i, 0);
  params.range = range;
  if (is_known_to_fit(x, range)) return;
  x = trm_widen(b, underlying(b, x, &params.positions));
  if (allows_every(range, x->type.dtype)) return;
  snprintf(params.role, sizeof params.role, "%s", role);
  va_list arguments;
  va_start(arguments, scope_format);
  vsnprintf(params.scope, sizeof params.scope, scope_format, arguments);
  va_end(arguments);
  int64_t parts = trm_is_symbolic(trm_elements(x))
                      ? 1
                      : TRM_MIN(trm_ceil_div(trm_elements(x), SHORTEST_PART), MOST_PARTS);
  trm_tensor *found =
      trm_emit_primitive(b, &trm_find_outside_def, TRM_LIST(x), &range, sizeof range,
                         &(trm_type){TRM_INT64, 2, {parts, TRM_FOUND_COLUMNS}});
  trm_add_primitive(b, &trm_check_range_def, TRM_LIST(found), &params, sizeof params, NULL);
}

static void check_along(trm_builder *b, trm_tensor *values, trm_range range, const char *role,
                        const trm_tensor *x, int axis) {
  trm_check_range(b, trm_is_float(values->type.dtype) ? trm_cast(b, values, TRM_INT64) : values,
                  range, role, "for axis %d of %s", axis, trm_show(&x->type).text);
}

void trm_check_indices(trm_builder *b, trm_tensor *indices, const trm_tensor *x, int axis) {
  int64_t size = x->type.dims[axis];
  check_along(b, indices, trm_int_range(trm_size_neg(size), trm_size_sub(size, 1)), "index", x,
              axis);
}

void trm_check_positions(trm_builder *b, trm_tensor *positions, const char *role,
                         const trm_tensor *x, int axis) {
  check_along(b, positions, trm_int_range(0, trm_size_sub(x->type.dims[axis], 1)), role, x, axis);
}

void trm_check_starts(trm_builder *b, trm_tensor *starts, trm_size length, const trm_tensor *x,
                      int axis) {
  trm_check_range(b, starts, trm_int_range(0, trm_size_sub(x->type.dims[axis], length)), "offset",
                  "for %s elements along axis %d of %s", trm_show_size(length), axis,
                  trm_show(&x->type).text);
}

void trm_check_lengths(trm_builder *b, trm_tensor *lengths, const char *role, const trm_tensor *x,
                       int axis) {
  check_along(b, lengths, trm_int_range(0, x->type.dims[axis]), role, x, axis);
}
