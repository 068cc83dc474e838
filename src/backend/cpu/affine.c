#include "backend/cpu/affine.h"

#include <math.h>

#include "backend/fusion/fusion.h"

enum {
  DEEPEST = 16,      /* Ops behind a value that are looked at. */
  MOST_VISITS = 256, /* The same, in all. */
  MODEST = 1 << 16,  /* Sums and products of such numbers are exact in every type that matters. */
  WIDEST_CODES = 255,
};

static trm_tensor *behind_views(trm_tensor *x) {
  while (trm_made_by(x, &trm_view_def)) x = x->producer->inputs.at[0];
  return x;
}

/* Ranges. */

typedef trm_whole_range range;

static range hull(range a, range b) {
  return (range){TRM_MIN(a.low, b.low), TRM_MAX(a.high, b.high)};
}
static range only(int64_t value) { return (range){value, value}; }
static bool lies_in(range a, range b) { return a.low >= b.low && a.high <= b.high; }

static range modest_values_of(trm_dtype dtype) {
  if (trm_is_narrow(dtype)) return only(0);
  if (trm_is_float(dtype) || trm_dtype_size(dtype) > 2)
    return (range){trm_is_unsigned(dtype) ? 0 : -MODEST, MODEST};
  return (range){trm_lowest(dtype).i, trm_highest(dtype).i};
}

static bool range_of_data(const trm_tensor *x, range *out) {
  for (int64_t i = 0; i < trm_elements(x); i++) {
    double value = trm_convert(trm_load(x->type.dtype, x->data, i), x->type.dtype, TRM_FLOAT64).f;
    if (!(fabs(value) <= MODEST) || value != floor(value)) return false;
    *out = i ? hull(*out, only((int64_t)value)) : only((int64_t)value);
  }
  return trm_elements(x) > 0;
}

static bool range_of(trm_tensor *x, range *out, int *visits);

static bool range_of_map(const trm_op *op, range *out, int *visits) {
  range a, b;
  trm_fn fn = trm_fn_of(op);
  if (fn == TRM_CAST) return range_of(op->inputs.at[0], out, visits);
  if (op->inputs.count != 2 || !range_of(op->inputs.at[1], &b, visits)) return false;
  if (fn == TRM_AND) return *out = (range){0, b.high}, b.low >= 0;
  if (!range_of(op->inputs.at[0], &a, visits)) return false;
  bool are_natural = a.low >= 0 && b.low >= 0, shifts = are_natural && b.high < 8;
  int64_t all_bits = ((int64_t)1 << (64 - __builtin_clzll((uint64_t)(a.high | b.high | 1)))) - 1;
  switch (fn) {
  case TRM_ADD: return *out = (range){a.low + b.low, a.high + b.high}, true;
  case TRM_SUB: return *out = (range){a.low - b.high, a.high - b.low}, true;
  case TRM_MUL: return *out = (range){a.low * b.low, a.high * b.high}, are_natural;
  case TRM_OR:
  case TRM_XOR: return *out = (range){0, all_bits}, are_natural;
  case TRM_SHL: return *out = (range){0, shifts ? a.high << b.high : 0}, shifts;
  case TRM_SHR: return *out = (range){0, shifts ? a.high >> b.low : 0}, shifts;
  default: return false;
  }
}

static bool range_of_result(const trm_op *op, range *out, int *visits) {
  if (op->def == &trm_map_def) return range_of_map(op, out, visits);
  if (op->def != &trm_gather_def && op->def != &trm_concat_def && op->def != &trm_dense_def)
    return false;
  *out = only(0); /* What a gather gives out of range. */
  for (int i = 0; i < (op->def == &trm_gather_def ? 1 : op->inputs.count); i++) {
    range part;
    if (!range_of(op->inputs.at[i], &part, visits)) return false;
    *out = hull(*out, part);
  }
  return true;
}

static bool range_of(trm_tensor *x, range *out, int *visits) {
  x = behind_views(x);
  trm_dtype dtype = x->type.dtype;
  range all = modest_values_of(dtype);
  if (x->data && trm_elements(x) <= TRM_FOLD_ELEMENTS) return range_of_data(x, out);
  if (x->producer && ++*visits < MOST_VISITS && range_of_result(x->producer, out, visits) &&
      lies_in(*out, all))
    return true;
  *out = all;
  return !trm_is_float(dtype) && trm_dtype_size(dtype) <= 2;
}

bool trm_are_whole(trm_tensor *x, trm_whole_range *out) { return range_of(x, out, &(int){0}); }

/* Elementwise expressions. */

/* As trm_take writes it. */
static bool is_look_up(const trm_op *op) {
  if (op->def != &trm_gather_def) return false;
  const trm_tensor *table = op->inputs.at[0];
  return table->data &&
         trm_elements(table) == table->type.dims[((const trm_axis_params *)op->params)->axis];
}

static const trm_op *elementwise_maker(trm_tensor *x) {
  const trm_op *op = behind_views(x)->producer;
  return op && (op->def == &trm_map_def || is_look_up(op)) ? op : NULL;
}

/* `x`, which is shaped like what `viewer` is a view of, through the same views. */
static trm_tensor *seen_like(trm_builder *b, trm_tensor *x, const trm_tensor *viewer) {
  if (!x || !trm_made_by(viewer, &trm_view_def)) return x;
  const trm_op *view = viewer->producer;
  return trm_strided(b, seen_like(b, x, view->inputs.at[0]), view->params, &viewer->type);
}

const trm_op *trm_elementwise_behind(trm_builder *b, trm_tensor *x, trm_tensors *out_operands) {
  const trm_op *op = elementwise_maker(x);
  if (!op) return NULL;
  int first = is_look_up(op);
  *out_operands = trm_tensors_new(op->inputs.count - first);
  for (int i = first; i < op->inputs.count; i++)
    out_operands->at[i - first] = seen_like(b, op->inputs.at[i], x);
  return op;
}

trm_tensor *trm_repeat_elementwise(trm_builder *b, const trm_op *op, trm_tensors operands) {
  if (is_look_up(op))
    return trm_take(b, trm_reshape(b, op->inputs.at[0], TRM_DIMS(-1)), operands.at[0], 0);
  trm_type result = operands.at[0]->type;
  result.dtype = op->outputs.at[0]->type.dtype;
  return trm_emit_primitive(b, op->def, operands, op->params, op->params_bytes, &result);
}

/* A value that is repeated is best computed before that. */
static bool is_inner(trm_tensor *x) {
  return elementwise_maker(x) &&
         trm_hint(trm_elements(behind_views(x))) >= trm_hint(trm_elements(x)) &&
         !behind_views(x)->data;
}

static trm_tensor *without_inner_views(trm_builder *b, trm_tensor *x, int *visits) {
  trm_tensors operands;
  const trm_op *op =
      is_inner(x) && ++*visits < MOST_VISITS ? trm_elementwise_behind(b, x, &operands) : NULL;
  if (!op) return x;
  for (int i = 0; i < operands.count; i++)
    operands.at[i] = without_inner_views(b, operands.at[i], visits);
  return trm_repeat_elementwise(b, op, operands);
}

trm_tensor *trm_without_inner_views(trm_builder *b, trm_tensor *x) {
  return without_inner_views(b, x, &(int){0});
}

static int64_t stored_bytes(trm_tensor *x) {
  return trm_hint(trm_size_in_bytes(&behind_views(x)->type));
}

static void list_leaves(trm_tensor *x, trm_tensors *leaves, int *visits) {
  const trm_op *op = ++*visits < MOST_VISITS ? elementwise_maker(x) : NULL;
  for (int i = op && is_look_up(op); op && i < op->inputs.count; i++)
    list_leaves(op->inputs.at[i], leaves, visits);
  for (int i = 0; !op && i < leaves->count; i++)
    if (behind_views(leaves->at[i]) == behind_views(x)) return;
  if (!op) TRM_PUSH(trm_scratch(), *leaves, x);
}

trm_tensor *trm_largest_leaf(trm_tensor *x, int64_t *out_total_bytes) {
  trm_tensors leaves = {0};
  list_leaves(x, &leaves, &(int){0});
  *out_total_bytes = 0;
  for (int i = 0; i < leaves.count; i++) {
    *out_total_bytes += stored_bytes(leaves.at[i]);
    if (!i || stored_bytes(leaves.at[i]) > stored_bytes(x)) x = leaves.at[i];
  }
  return x;
}

/* Blocks. */

/* How often the view that `x` is gives each element along the axis, one after another. */
static trm_size repeats_along(trm_tensor *x, int axis) {
  trm_view view;
  trm_scalar value;
  trm_lines lines = trm_lines_along(&x->type, axis);
  if (trm_is_uniform(x, &value)) return lines.length;
  trm_view_base(x, &view);
  if (lines.length == 1 || !trm_view_split(&view, lines.inner) ||
      !trm_view_split(&view, trm_size_mul(lines.inner, lines.length)))
    return 1;
  for (trm_size inner = 1; inner != lines.inner;)
    inner = trm_size_mul(inner, view.run[--view.rank].size);
  return view.run[view.rank - 1].stride ? 1 : view.run[view.rank - 1].size;
}

static trm_size common_block(trm_size a, trm_size b) {
  if (trm_is_symbolic(a) || trm_is_symbolic(b)) return a == b ? a : 1;
  return b ? common_block(b, a % b) : a;
}

static trm_size block_along(trm_builder *b, trm_tensor *x, int axis, int depth) {
  trm_tensors operands;
  trm_size block = repeats_along(x, axis);
  if (block != 1 || depth == DEEPEST || !trm_elementwise_behind(b, x, &operands)) return block;
  block = x->type.dims[axis];
  for (int i = 0; block != 1 && i < operands.count; i++)
    block = common_block(block, block_along(b, operands.at[i], axis, depth + 1));
  return block;
}

trm_size trm_block_along(trm_builder *b, trm_tensor *x, int axis, trm_size length) {
  return x ? common_block(length, block_along(b, x, axis, 0)) : length;
}

trm_tensor *trm_one_per_block(trm_builder *b, trm_tensor *x, int axis, trm_size block) {
  if (!x || block == 1) return x;
  trm_tensors operands;
  const trm_op *op = repeats_along(x, axis) == 1 ? trm_elementwise_behind(b, x, &operands) : NULL;
  if (!op && block == x->type.dims[axis]) return trm_slice(b, x, axis, 0, 1, 1);
  if (!op) return trm_slice(b, x, axis, 0, x->type.dims[axis] / block, block);
  for (int i = 0; i < operands.count; i++)
    operands.at[i] = trm_one_per_block(b, operands.at[i], axis, block);
  return trm_repeat_elementwise(b, op, operands);
}

/* The affine form. */

static bool read_affine(trm_builder *b, trm_tensor *x, trm_affine *out, int depth);

static bool read_map(trm_builder *b, const trm_op *op, trm_affine *out, int depth) {
  trm_fn fn = trm_fn_of(op);
  trm_dtype dtype = op->outputs.at[0]->type.dtype;
  trm_tensor *x = op->inputs.at[0], *y = op->inputs.at[op->inputs.count - 1];
  range limits;
  if (dtype != TRM_FLOAT32 && dtype != TRM_INT32) return false;
  if (fn == TRM_CAST) return !trm_is_float(x->type.dtype) && read_affine(b, x, out, depth);
  if (fn != TRM_SUB && ((fn != TRM_MUL && fn != TRM_ADD) || dtype != TRM_FLOAT32)) return false;
  if (fn != TRM_SUB &&
      trm_hint(trm_elements(behind_views(x))) < trm_hint(trm_elements(behind_views(y)))) {
    y = x;
    x = op->inputs.at[1];
  }
  if (!read_affine(b, x, out, depth) || out->bias) return false;
  if (fn == TRM_MUL)
    out->scale = out->scale ? trm_mul(b, out->scale, y) : y;
  else if (out->scale)
    out->bias = fn == TRM_ADD ? y : trm_unary(b, TRM_NEG, y);
  else if (fn == TRM_SUB && !out->zero && (dtype == TRM_FLOAT32 || trm_are_whole(y, &limits)))
    out->zero = y;
  else
    return false;
  return true;
}

/* NULL unless one value fills `x`. */
static trm_tensor *as_scalar(trm_builder *b, trm_tensor *x) {
  x = trm_reshape(b, x, TRM_DIMS(trm_elements(x)));
  trm_size count = x->type.dims[0];
  return trm_block_along(b, x, 0, count) == count
             ? trm_reshape(b, trm_one_per_block(b, x, 0, count), 0, NULL)
             : NULL;
}

/* Padding with zero is padding the codes with their zero point. */
static bool read_padded(trm_builder *b, const trm_op *op, trm_affine *out, int depth) {
  range value, zero = only(0);
  const trm_type *result = &op->outputs.at[0]->type;
  if (!trm_are_whole(op->inputs.at[1], &value) || value.low || value.high ||
      !read_affine(b, op->inputs.at[0], out, depth) || out->bias || out->scale ||
      (out->zero && !(trm_are_whole(out->zero, &zero) && (out->zero = as_scalar(b, out->zero)))))
    return false;
  trm_dtype dtype = out->codes->type.dtype;
  out->range = hull(out->range, zero);
  if (!lies_in(out->range, modest_values_of(dtype)) ||
      out->range.high - out->range.low > WIDEST_CODES)
    return false;
  trm_type padded = *result;
  padded.dtype = dtype;
  trm_tensor *filler = out->zero ? trm_cast(b, out->zero, dtype) : trm_number(b, dtype, 0);
  out->codes = trm_emit_primitive(b, op->def, TRM_LIST(out->codes, filler), op->params,
                                  op->params_bytes, &padded);
  if (out->zero) out->zero = trm_broadcast(b, out->zero, result);
  return true;
}

static bool read_result(trm_builder *b, const trm_op *op, trm_affine *out, int depth) {
  if (op->def == &trm_map_def) return read_map(b, op, out, depth);
  if (op->def == &trm_pad_def) return read_padded(b, op, out, depth);
  if (op->def != &trm_dense_def || !read_affine(b, op->inputs.at[0], out, depth)) return false;
  out->codes = trm_dense(b, out->codes);
  return true;
}

static bool read_affine(trm_builder *b, trm_tensor *x, trm_affine *out, int depth) {
  trm_tensor *base = behind_views(x);
  if (depth < DEEPEST && base->producer && read_result(b, base->producer, out, depth + 1)) {
    trm_tensor **parts[] = {&out->codes, &out->zero, &out->scale, &out->bias};
    for (int i = 0; i < TRM_COUNT(parts); i++) *parts[i] = seen_like(b, *parts[i], x);
    return true;
  }
  *out = (trm_affine){.codes = x};
  bool may_be_codes = trm_is_float(x->type.dtype) ? base->producer && is_look_up(base->producer)
                                                  : x->type.dtype != TRM_BOOL;
  return may_be_codes && trm_are_whole(x, &out->range) &&
         out->range.high - out->range.low <= WIDEST_CODES;
}

bool trm_read_affine(trm_builder *b, trm_tensor *x, trm_affine *out) {
  return read_affine(b, x, out, 0);
}
