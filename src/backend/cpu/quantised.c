/* Keeping quantised values as codes, ahead of the choice of layouts. A product of two dequantised
 * operands is taken in integers and scaled afterwards, quantising its result takes no division, and
 * rows of a table are picked before they are decoded. */
#include "backend/cpu/affine.h"
#include "backend/cpu/cpu.h"

enum { DEEPEST_DECODING = 16 };

/* Products. */

typedef struct {
  trm_tensor *centred; /* int32 */
  trm_tensor *scale;   /* With size 1 along the axes that are summed over, or NULL. */
  int64_t largest;     /* Magnitude. */
} factor;

/* The scale and the zero point must not change along `axes`. */
static bool read_factor(trm_builder *b, trm_tensor *x, unsigned axes, factor *out) {
  trm_affine form;
  trm_whole_range zeros = {0};
  if (!trm_read_affine(b, x, &form) || form.bias ||
      (form.zero && !trm_are_whole(form.zero, &zeros)))
    return false;
  for (int axis = 0; axis < x->type.rank; axis++) {
    trm_size length = x->type.dims[axis];
    if (!(axes >> axis & 1)) continue;
    if (trm_block_along(b, form.zero, axis, trm_block_along(b, form.scale, axis, length)) != length)
      return false;
    form.zero = trm_one_per_block(b, form.zero, axis, length);
    form.scale = trm_one_per_block(b, form.scale, axis, length);
  }
  trm_tensor *codes = trm_cast(b, form.codes, TRM_INT32);
  *out = (factor){form.zero ? trm_sub(b, codes, trm_cast(b, form.zero, TRM_INT32)) : codes,
                  form.scale, TRM_MAX(form.range.high - zeros.low, zeros.high - form.range.low)};
  return true;
}

static trm_tensor *multiply_codes(trm_builder *b, const trm_op *op, trm_tensors inputs) {
  bool convolves = op->def == &trm_conv_def;
  const trm_type *w = &inputs.at[1]->type, *result = &op->outputs.at[0]->type;
  trm_size depth = convolves ? trm_size_product(w->dims + 1, w->rank - 1) : w->dims[1];
  factor left, right;
  if (result->dtype != TRM_FLOAT32 ||
      !read_factor(b, inputs.at[0], convolves ? ~0U : 1U << 2, &left) ||
      !read_factor(b, inputs.at[1], convolves ? ~1U : 1U << 1, &right) ||
      !trm_size_le(depth, INT32_MAX / TRM_MAX(left.largest * right.largest, 1)))
    return NULL;
  trm_tensor *y = convolves ? trm_conv(b, left.centred, right.centred, op->params)
                            : trm_matmul(b, left.centred, right.centred);
  if (convolves && right.scale) right.scale = trm_swap_axes(b, right.scale, 0, 1);
  trm_tensor *scale = left.scale && right.scale ? trm_mul(b, left.scale, right.scale)
                      : left.scale              ? left.scale
                                                : right.scale;
  y = trm_cast(b, y, TRM_FLOAT32);
  return scale ? trm_mul(b, y, scale) : y;
}

/* Requantising. */

static bool is_map(const trm_tensor *x, trm_fn fn) {
  return trm_made_by(x, &trm_map_def) && trm_fn_of(x->producer) == fn;
}

static bool is_broadcast(trm_tensor *x) {
  trm_view view;
  return trm_hint(trm_elements(trm_view_base(x, &view))) < trm_hint(trm_elements(x));
}

/* `x / divisor`, where `x` is a sum of scaled integers and biases: the division goes into each
 * scale and bias, as in every integer runtime. NULL for any other `x`. */
static trm_tensor *rescaled(trm_builder *b, trm_tensor *x, trm_tensor *divisor, int depth) {
  if (is_broadcast(x)) return trm_div(b, x, divisor);
  if (!is_map(x, TRM_ADD) && !is_map(x, TRM_MUL)) return NULL;
  trm_tensor *left = x->producer->inputs.at[0], *right = x->producer->inputs.at[1];
  if (is_map(x, TRM_ADD)) {
    if (!depth || !(left = rescaled(b, left, divisor, depth - 1)) ||
        !(right = rescaled(b, right, divisor, depth - 1)))
      return NULL;
    return trm_add(b, left, right);
  }
  const trm_tensor *cast = is_map(left, TRM_SUB) ? left->producer->inputs.at[0] : left;
  bool is_integer =
      is_map(cast, TRM_CAST) && !trm_is_float(cast->producer->inputs.at[0]->type.dtype);
  return is_integer && is_broadcast(right) ? trm_mul(b, left, trm_div(b, right, divisor)) : NULL;
}

/* For the sum with which trm_round_into starts. */
static trm_tensor *requantise(trm_builder *b, trm_tensor *quotient, trm_tensor *shifter) {
  enum { MOST_SUMS = 2 };
  trm_scalar value;
  if (quotient->type.dtype != TRM_FLOAT32 || !is_map(quotient, TRM_DIV) ||
      !trm_is_uniform(shifter, &value) || value.f != TRM_ROUNDING_SHIFTER)
    return NULL;
  trm_tensor *const *parts = quotient->producer->inputs.at;
  trm_tensor *y = is_broadcast(parts[1]) ? rescaled(b, parts[0], parts[1], MOST_SUMS) : NULL;
  return y ? trm_add(b, y, shifter) : NULL;
}

/* Tables. */

/* Rows of [outer, rows, inner], where that is any view. What it repeats is fetched once. */
static trm_tensor *take_stored(trm_builder *b, trm_tensor *table, trm_tensor *rows) {
  trm_view view;
  trm_type result = table->type, runs = {table->type.dtype};
  trm_tensor *base = trm_view_base(table, &view);
  trm_size inner = result.dims[2];
  if (!trm_view_split(&view, inner) ||
      !trm_view_split(&view, trm_size_mul(inner, result.dims[1])) || view.rank > TRM_MAX_RANK)
    return trm_take(b, table, rows, 1);
  int axis = (int)view.rank - 1;
  for (trm_size after = 1; after != inner; axis--) after = trm_size_mul(after, view.run[axis].size);
  if (axis < 0 || view.run[axis].size != result.dims[1]) return trm_take(b, table, rows, 1);

  trm_type distinct = runs;
  for (runs.rank = distinct.rank = 0; runs.rank < view.rank; runs.rank++) {
    struct trm_run *run = &view.run[runs.rank];
    runs.dims[runs.rank] = run->size;
    if (!run->stride) run->size = 1;
    distinct.dims[distinct.rank++] = run->size;
  }
  trm_tensor *y = trm_strided(b, base, &view, &distinct);
  if (view.run[axis].stride) {
    trm_type column = distinct;
    for (int i = 0; i < column.rank; i++) column.dims[i] = i == axis ? trm_elements(rows) : 1;
    y = trm_gather(b, y, trm_reshape_as(b, rows, &column), axis);
  }
  runs.dims[axis] = result.dims[1] = trm_elements(rows);
  return trm_reshape_as(b, trm_broadcast(b, y, &runs), &result);
}

static trm_tensor *take_decoded(trm_builder *b, trm_tensor *table, trm_tensor *rows, int depth) {
  trm_tensors operands;
  const trm_op *op = depth < DEEPEST_DECODING ? trm_elementwise_behind(b, table, &operands) : NULL;
  if (!op) return take_stored(b, table, rows);
  for (int i = 0; i < operands.count; i++)
    operands.at[i] = take_decoded(b, operands.at[i], rows, depth + 1);
  return trm_repeat_elementwise(b, op, operands);
}

/* For a Gather of whole slices, from a static table that is larger than what it is made of. */
static trm_tensor *gather_codes(trm_builder *b, const trm_op *op, trm_tensor *table,
                                trm_tensor *indices) {
  int64_t stored;
  trm_largest_leaf(table, &stored);
  if (trm_elements(table) <= TRM_FOLD_ELEMENTS || trm_is_symbolic_type(&table->type) ||
      3 * stored > 2 * (int64_t)trm_type_bytes(&table->type))
    return NULL;
  int64_t along = ((const trm_axis_params *)op->params)->axis;
  trm_lines lines = trm_lines_along(&table->type, along);
  table = trm_reshape(b, table, TRM_DIMS(lines.outer, lines.length, lines.inner));
  indices = trm_reshape(b, indices, TRM_DIMS(lines.outer, indices->type.dims[along], lines.inner));
  for (int axis = 0; axis < 3; axis += 2) {
    trm_size length = indices->type.dims[axis];
    if (trm_block_along(b, indices, axis, length) != length) return NULL;
    indices = trm_one_per_block(b, indices, axis, length);
  }
  trm_tensor *y =
      take_decoded(b, table, trm_reshape(b, indices, TRM_DIMS(trm_elements(indices))), 0);
  trm_tensor *wide = trm_cast(b, indices, TRM_INT64);
  double rows = (double)table->type.dims[1];
  trm_tensor *is_inside = trm_binary(b, TRM_AND, trm_with(b, TRM_LT, wide, rows),
                                     trm_binary(b, TRM_LE, trm_like(b, wide, -rows), wide));
  return trm_reshape_as(b, trm_select(b, is_inside, y, trm_like(b, y, 0)),
                        &op->outputs.at[0]->type);
}

static trm_tensors rule(trm_rewriter *r, const trm_op *op, trm_tensors inputs) {
  const bool *is_static = r->state;
  trm_tensor *y = NULL;
  if (op->def == &trm_matmul_def || op->def == &trm_conv_def)
    y = multiply_codes(&r->b, op, inputs);
  else if (op->def == &trm_gather_def && is_static[op->inputs.at[0]->id])
    y = gather_codes(&r->b, op, inputs.at[0], inputs.at[1]);
  else if (op->def == &trm_map_def && trm_fn_of(op) == TRM_ADD)
    y = requantise(&r->b, inputs.at[0], inputs.at[1]);
  return y ? trm_only(y) : trm_rewrite_copy(r, op, inputs);
}

bool trm_has_small_types(const trm_module *module) {
  for (int i = 0; i < module->tensors.count; i++) {
    trm_dtype dtype = module->tensors.at[i]->type.dtype;
    if (dtype != TRM_BOOL && trm_dtype_size(dtype) < sizeof(float)) return true;
  }
  return false;
}

void trm_keep_codes(trm_program *program) {
  if (!trm_has_small_types(program->module)) return;
  trm_rewrite(program, &(trm_rewriter){.rule = rule, .state = trm_find_static(program->module)});
  trm_simplify(program);
}
