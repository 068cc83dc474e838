#include "ops/primitive/range.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum {
  ROLE_BYTES = 64,
  SCOPE_BYTES = 400,
  SHORTEST_PART = 4096,
  MOST_PARTS = TRM_FOLD_ELEMENTS / TRM_FOUND_COLUMNS,
};

typedef struct {
  trm_type type;      /* Of the tensor that is checked. */
  trm_view positions; /* From what FindOutside reads to that tensor. */
  trm_range range;
  char role[ROLE_BYTES], scope[SCOPE_BYTES];
} check_params;

/* These two have no branch, so that the loops below become vector code. */
static bool allows_integer(trm_range range, int64_t x) {
  return (((x >= range.low.i) & (x <= range.high.i)) ^ range.is_banned) |
         (range.spares & (x == range.spared.i));
}

static bool allows_float(trm_range range, double x) {
  return ((x >= range.low.f) & (x <= range.high.f)) | (range.spares & (x == range.spared.f));
}

static bool allows(trm_range range, trm_dtype dtype, trm_scalar x) {
  return trm_is_float(dtype) ? allows_float(range, x.f) : allows_integer(range, x.i);
}

/* A quick test for the common types. `data` need not be aligned. */
static bool surely_allows(trm_range range, trm_dtype dtype, const char *data, int64_t count) {
  int all = true;
#define TEST_EACH(type, test)                                        \
  for (int64_t i = 0; i < count; i++) {                              \
    type element;                                                    \
    memcpy(&element, data + (size_t)i * sizeof(type), sizeof(type)); \
    all &= test(range, element);                                     \
  }
  switch (dtype) {
  case TRM_INT32: TEST_EACH(int32_t, allows_integer) return all;
  case TRM_INT64: TEST_EACH(int64_t, allows_integer) return all;
  case TRM_FLOAT32: TEST_EACH(float, allows_float) return all;
  default: return false;
  }
#undef TEST_EACH
}

static int64_t first_outside(trm_range range, trm_dtype dtype, const char *data, int64_t first,
                             int64_t end) {
  if (surely_allows(range, dtype, data + (size_t)first * trm_dtype_size(dtype), end - first))
    return TRM_NOWHERE;
  for (int64_t i = first; i < end; i++)
    if (!allows(range, dtype, trm_load(dtype, data, i))) return i;
  return TRM_NOWHERE;
}

static void evaluate_find(const trm_op *op, const trm_buffers *io) {
  trm_dtype dtype = op->inputs.at[0]->type.dtype;
  int64_t count = trm_elements(op->inputs.at[0]), length = trm_part_length(op);
  for (int64_t part = 0; part < op->outputs.at[0]->type.dims[0]; part++) {
    int64_t at = first_outside(*(const trm_range *)op->params, dtype, io->in[0], part * length,
                               TRM_MIN((part + 1) * length, count));
    int64_t row[TRM_FOUND_COLUMNS] = {
        [TRM_FOUND_POSITION] = at,
        [TRM_FOUND_VALUE] = at == TRM_NOWHERE ? 0 : trm_load(dtype, io->in[0], at).i};
    memcpy((char *)io->out[0] + (size_t)part * sizeof row, row, sizeof row);
  }
}

static void print_value(trm_text *text, trm_dtype dtype, trm_scalar x) {
  if (trm_is_float(dtype))
    trm_append(text, "%.*g", dtype == TRM_FLOAT64 ? 17 : 9, x.f);
  else if (trm_is_symbolic(x.i))
    trm_print_size(text, x.i);
  else if (dtype == TRM_UINT64)
    trm_append(text, "%" PRIu64, x.u);
  else
    trm_append(text, "%" PRId64, x.i);
}

static void print_range(trm_text *text, const trm_range *range, trm_dtype dtype) {
  bool is_float = trm_is_float(dtype);
  if (!is_float && trm_hint(range->low.i) > trm_hint(range->high.i) && !range->spares) {
    trm_append(text, "no value is allowed");
    return;
  }
  bool is_one = range->low.u == range->high.u;
  bool is_open =
      is_float ? isinf(range->high.f) : dtype != TRM_UINT64 && range->high.i == INT64_MAX;
  trm_append(text, "it %s be %s", range->is_banned ? "cannot" : "must",
             is_one    ? ""
             : is_open ? "at least "
                       : "from ");
  print_value(text, dtype, range->low);
  if (!is_one && !is_open) {
    trm_append(text, " to ");
    print_value(text, dtype, range->high);
  }
  if (!range->spares) return;
  trm_append(text, ", or ");
  print_value(text, dtype, range->spared);
}

static void print_find(trm_text *text, const trm_op *op) {
  trm_append(text, " unless ");
  print_range(text, op->params, op->inputs.at[0]->type.dtype);
}

const trm_op_def trm_find_outside_def = {"FindOutside", .evaluate = evaluate_find,
                                         .print = print_find};

static _Noreturn void report(const check_params *params, int64_t at, trm_scalar value) {
  const trm_type *type = &params->type;
  trm_text text = {.arena = trm_scratch()};
  trm_append(&text, "%s ", params->role);
  print_value(&text, type->dtype, value);
  trm_append(&text, " is out of range%s%s: ", *params->scope ? " " : "", params->scope);
  print_range(&text, &params->range, type->dtype);
  if (trm_type_elements(type) > 1) {
    trm_view dense = trm_view_dense(type);
    at = trm_view_position(&params->positions, at);
    for (int i = 0; i < type->rank; i++)
      trm_append(&text, "%s%" PRId64, i ? "," : " (element [",
                 at / dense.run[i].stride % type->dims[i]);
    trm_append(&text, "] of %s)", trm_show(type).text);
  }
  trm_raise(TRM_INVALID, "%s", trm_text_chars(&text));
}

/* While compiling, there is no host, and the caller has named the op. */
static void evaluate_check(const trm_op *op, const trm_buffers *io) {
  for (int64_t row = 0; row < trm_elements(op->inputs.at[0]); row += TRM_FOUND_COLUMNS) {
    int64_t at = trm_load(TRM_INT64, io->in[0], row + TRM_FOUND_POSITION).i;
    if (at == TRM_NOWHERE) continue;
    trm_context context = {trm_describe_source, op->source, NULL};
    if (io->host) trm_context_push(&context);
    report(op->params, at, trm_load(TRM_INT64, io->in[0], row + TRM_FOUND_VALUE));
  }
}

const trm_op_def trm_check_range_def = {"CheckRange", .flags = TRM_OP_EFFECT | TRM_OP_CHECKS,
                                        .evaluate = evaluate_check};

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
    return first_outside(range, x->type.dtype, x->data, 0, trm_elements(x)) == TRM_NOWHERE;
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
  check_params params = {.type = x->type};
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
