#include "backend/fusion/fusion.h"
#include "backend/fusion/kernel.h"

enum { LONG_REDUCTION = 32768 }; /* Elements in all. */
enum {
  SEARCHED_MAPS = 4,
  FEW_VECTORS = 4,   /* In a loop whose last, partly filled one takes much of its time. */
  MANY_REPEATS = 16, /* Of such a loop, to pay for a launch that makes it longer. */
};

typedef struct {
  const bool *is_static;
  const trm_program *program;
  const trm_rules *rules;
} legaliser;

int64_t trm_divisor(int64_t count, int64_t most) {
  while (count % most) most--;
  return most;
}

static bool is_static(const trm_rewriter *r, const trm_tensor *old) {
  return ((const legaliser *)r->state)->is_static[old->id];
}

/* The operand, as [rows, parts, length / parts, later axes...], reduced within each part and then
 * across them. `later` says which of those axes are reduced too. */
static trm_tensor *reduce_in_parts(trm_builder *b, trm_fn fn, trm_tensor *x, unsigned later,
                                   int64_t parts) {
  trm_type split = trm_unsqueeze(b, x, 1U << 1)->type;
  split.dims[1] = parts;
  split.dims[2] = trm_size_div(split.dims[2], parts);
  trm_tensor *partial = trm_reduce(b, fn, trm_reshape_as(b, x, &split), (later << 1 | 1) << 2);
  return trm_squeeze(b, trm_reduce(b, fn, partial, 1U << 1), 1U << 1);
}

/* Whether a run ends every `unit` elements, in `x` and in the operands that its kernel is likely to
 * compute it from. If not, the kernel would have to divide to find each element. */
static bool splits_at(trm_tensor *x, trm_size unit, int depth) {
  trm_view view;
  const trm_tensor *base = trm_view_base(x, &view);
  bool is_computed =
      trm_made_by(base, &trm_map_def) && trm_view_is_identity(&view, trm_elements(base));
  for (int i = 0; depth && is_computed && i < base->producer->inputs.count; i++)
    if (!splits_at(base->producer->inputs.at[i], unit, depth - 1)) return false;
  return trm_view_split(&view, unit);
}

/* Reduces the outermost reduced axes in two stages, if too few results could be made at once. That
 * also keeps the rounding errors of a long sum small. */
static trm_tensor *reduce_in_stages(trm_rewriter *r, trm_fn fn, trm_tensor *x, unsigned axes) {
  const trm_type *type = &x->type;
  trm_type result = *type;
  for (int i = 0; i < result.rank; i++)
    if (axes >> i & 1) result.dims[i] = 1;
  int axis = __builtin_ctz(axes), end = axis;
  while (end < type->rank && result.dims[end] == 1) end++;
  trm_size rows = trm_size_product(type->dims, axis);
  trm_size length = trm_size_product(type->dims + axis, end - axis);
  int64_t count = trm_hint(trm_elements(x)), kept = trm_hint(trm_type_elements(&result));
  int64_t enough = ((const legaliser *)r->state)->rules->enough_rows;
  int64_t most = TRM_MIN(TRM_MIN(count / kept / 32, count / 4096), 2 * enough / trm_hint(rows));
  if (type->rank - (end - axis) + 3 >= TRM_MAX_RANK || trm_bounds_of(rows).low >= enough)
    return NULL;
  if (trm_is_symbolic(length) && trm_size_le(LONG_REDUCTION, length))
    most = 2 * enough;
  else if (count < LONG_REDUCTION || trm_hint(rows) >= enough || most < 2)
    return NULL;

  trm_size each = trm_size_product(type->dims + axis, type->rank - axis);
  int64_t factor = trm_size_factor(length), parts = trm_divisor(factor, most);
  while (parts > 1 && !splits_at(x, trm_size_div(each, parts), SEARCHED_MAPS))
    parts = trm_divisor(factor, parts - 1);
  bool has_no_divisor =
      trm_is_symbolic(length) ? parts < most / 4 : trm_divisor(factor, most) < most / 4;
  bool leaves_rest = has_no_divisor && trm_hint(length) >= LONG_REDUCTION;
  if (parts == 1 && !leaves_rest) return NULL;

  trm_builder *b = &r->b;
  trm_type merged = {type->dtype, 2, {rows, length}};
  for (int i = end; i < type->rank; i++) merged.dims[merged.rank++] = type->dims[i];
  x = trm_reshape_as(b, x, &merged);
  if (!leaves_rest)
    return trm_reshape_as(b, reduce_in_parts(b, fn, x, axes >> end, parts), &result);

  /* No divisor of the length is known, so equal parts leave a few elements over. Were those fewer
   * than a symbolic size can be, that would take a variant. */
  trm_size even = trm_size_mul(trm_size_div(trm_size_sub(length, TRM_LEAST_SYMBOL), most), most);
  trm_tensor *y = reduce_in_parts(b, fn, trm_slice(b, x, 1, 0, even, 1), axes >> end, most);
  trm_tensor *rest = trm_slice(b, x, 1, even, trm_size_sub(length, even), 1);
  rest = trm_reduce(b, fn, rest, (axes >> end << 1 | 1) << 1);
  return trm_reshape_as(b, trm_binary(b, fn, y, rest), &result);
}

static bool leaves_lanes_idle(const trm_rewriter *r, trm_size loop) {
  int64_t lanes = ((const legaliser *)r->state)->rules->lanes;
  return !trm_is_symbolic(loop) && loop > 1 && loop < FEW_VECTORS * lanes && loop % lanes;
}

/* A group norm on channels-last data sums over the pixels, and over a group's few channels. Those
 * wait until last, so that the long sums take whole vectors of channels. */
static trm_tensor *legalise_reduce(trm_rewriter *r, const trm_op *op, trm_tensor *x) {
  const trm_reduce_params *params = op->params;
  const trm_type *type = &x->type, *result = &op->outputs.at[0]->type;
  trm_fn fn = (trm_fn)params->fn;
  int last = type->rank;
  while (last && result->dims[last - 1] == 1) last--;
  unsigned axes = (unsigned)params->axes, outer = axes & ((1U << last) - 1);
  trm_size inner = trm_size_product(type->dims + last, type->rank - last);
  int64_t count = trm_hint(trm_elements(x)), kept = trm_hint(trm_type_elements(result));
  if (!leaves_lanes_idle(r, inner) || count < LONG_REDUCTION || count / kept / inner < MANY_REPEATS)
    return reduce_in_stages(r, fn, x, axes);
  trm_tensor *y = reduce_in_stages(r, fn, x, outer);
  return trm_reduce(&r->b, fn, y ? y : trm_reduce(&r->b, fn, x, outer), axes & ~outer);
}

/* Likewise, a value for each such group would end the innermost loop every few elements. It is
 * repeated for each channel beforehand. */
static trm_tensor *spread_over_groups(trm_rewriter *r, trm_tensor *x) {
  trm_view view;
  trm_tensor *base = trm_view_base(x, &view);
  if (view.rank < 3 || view.rank > TRM_MAX_RANK || view.run[view.rank - 1].stride ||
      !leaves_lanes_idle(r, view.run[view.rank - 1].size))
    return x;
  trm_type all = {x->type.dtype, (int)view.rank}, once = all;
  for (int i = 0; i < all.rank; i++) {
    all.dims[i] = view.run[i].size;
    if (!view.run[i].stride && i + 1 < all.rank) view.run[i].size = 1;
    once.dims[i] = view.run[i].size;
  }
  int64_t count = trm_hint(trm_elements(x));
  if (count < LONG_REDUCTION || count / trm_hint(trm_type_elements(&once)) < MANY_REPEATS) return x;
  trm_tensor *spread = trm_dense(&r->b, trm_strided(&r->b, base, &view, &once));
  return trm_reshape_as(&r->b, trm_broadcast(&r->b, spread, &all), &x->type);
}

/* A product that has no tiles. A few steps along the depth are added up first, so that a sum in
 * memory is not loaded and stored for each. */
static trm_tensor *sum_of_products(trm_builder *b, trm_tensor *x, trm_tensor *y) {
  enum { MOST_STEPS = 4 };
  trm_size depth = x->type.dims[2];
  int64_t steps = trm_divisor(trm_size_factor(depth), MOST_STEPS);
  trm_size count = trm_size_div(depth, steps);
  trm_tensor *terms = NULL;
  x = trm_unsqueeze(b, x, 1U << 3);
  y = trm_unsqueeze(b, trm_dense(b, y), 1U << 1);
  for (int64_t i = 0; i < steps; i++) {
    trm_tensor *term =
        trm_mul(b, trm_slice(b, x, 2, i, count, steps), trm_slice(b, y, 2, i, count, steps));
    terms = terms ? trm_add(b, terms, term) : term;
  }
  if (count == 1) terms = trm_with(b, TRM_ADD, terms, 0); /* A sum is never -0. */
  return trm_reduce(b, TRM_ADD, terms, 1U << 2);
}

static trm_tensor *legalise_matmul(trm_rewriter *r, const trm_op *op, trm_tensor *x,
                                   trm_tensor *y) {
  trm_builder *b = &r->b;
  if (x->type.dtype != TRM_FLOAT32 || x->type.dims[2] == 1)
    return trm_reshape_as(b, sum_of_products(b, x, y), &op->outputs.at[0]->type);
  const legaliser *state = r->state;
  return state->rules->multiply(b, state->program, x, y, is_static(r, op->inputs.at[1]));
}

static trm_tensor *legalise_pad(trm_rewriter *r, const trm_op *op, trm_tensor *x,
                                trm_tensor *value) {
  const trm_type *result = &op->outputs.at[0]->type;
  const trm_pad_params *params = op->params;
  trm_tensor *base = is_static(r, op->outputs.at[0])
                         ? trm_broadcast(&r->b, value, result)
                         : trm_border(&r->b, result, value, params->before, x->type.dims);
  trm_view inside = trm_part_view(op, 0);
  return trm_place(&r->b, base, x, &inside, TRM_SET);
}

static trm_tensor *legalise_concat(trm_rewriter *r, const trm_op *op, trm_tensors parts) {
  const trm_type *result = &op->outputs.at[0]->type;
  trm_tensor *y = is_static(r, op->outputs.at[0]) ? trm_full(&r->b, result, 0)
                                                  : trm_border(&r->b, result, NULL, NULL, NULL);
  int axis = (int)((const trm_axis_params *)op->params)->axis;
  trm_view view = trm_view_dense(result);
  for (int i = 0; i < parts.count; i++) {
    view.run[axis].size = parts.at[i]->type.dims[axis];
    y = trm_place(&r->b, y, parts.at[i], &view, TRM_SET);
    view.offset = trm_size_mad(view.run[axis].size, view.run[axis].stride, view.offset);
  }
  return y;
}

/* A loop that reads bytes beside floats gets vectors a quarter as long. So a mask that many rows
 * share is stored as wide as they are. */
static void widen_mask(trm_builder *b, trm_tensor **mask) {
  trm_view view;
  trm_tensor *base = trm_view_base(*mask, &view);
  if (!base->data && view.rank && view.run[view.rank - 1].stride &&
      trm_hint(trm_elements(base)) < trm_hint(trm_elements(*mask)))
    *mask = trm_strided(b, trm_cast(b, base, TRM_INT32), &view, &(*mask)->type);
}

/* Filling memory in each run costs less than keeping a filled copy. */
static trm_tensor *refilled(trm_rewriter *r, trm_tensor *x) {
  trm_scalar value;
  if (!trm_is_uniform(x, &value)) return x;
  const int64_t none[TRM_MAX_RANK] = {0};
  trm_tensor *flat = trm_border(&r->b, &(trm_type){x->type.dtype, 1, {trm_elements(x)}},
                                trm_scalar_constant(&r->b, x->type.dtype, value), none, none);
  return trm_reshape_as(&r->b, flat, &x->type);
}

/* Whether the op reads this operand element by element, in its order. */
static bool walks(const trm_op *op, int operand) {
  const trm_op_def *def = op->def;
  return def == &trm_map_def || def == &trm_dense_def || def == &trm_host_store_def ||
         def == &trm_concat_def || (def == &trm_pad_def && !operand) ||
         (def == &trm_place_def && operand);
}

static trm_tensors rule(trm_rewriter *r, const trm_op *op, trm_tensors inputs) {
  const trm_rules *rules = ((const legaliser *)r->state)->rules;
  for (int i = 0; rules->transpose && i < inputs.count; i++)
    if (walks(op, i) && !is_static(r, op->inputs.at[i]))
      inputs.at[i] = rules->transpose(&r->b, inputs.at[i]);
  for (int i = 0; op->def == &trm_map_def && i < inputs.count; i++)
    inputs.at[i] = spread_over_groups(r, inputs.at[i]);
  trm_tensor *y = NULL;
  if (op->def == &trm_dense_def && trm_made_by(inputs.at[0], &trm_head_def))
    y = inputs.at[0];
  else if (op->def == &trm_reduce_def)
    y = legalise_reduce(r, op, inputs.at[0]);
  else if (op->def == &trm_matmul_def)
    y = legalise_matmul(r, op, inputs.at[0], inputs.at[1]);
  else if (op->def == &trm_pad_def)
    y = legalise_pad(r, op, inputs.at[0], inputs.at[1]);
  else if (op->def == &trm_concat_def)
    y = legalise_concat(r, op, inputs);
  else if (op->def == &trm_map_def && trm_fn_of(op) == TRM_SELECT)
    widen_mask(&r->b, &inputs.at[0]);
  else if (op->def->flags & TRM_OP_UPDATES && !is_static(r, op->outputs.at[0]))
    inputs.at[0] = refilled(r, inputs.at[0]);
  for (int i = 0; op->def == TRM_REPEAT_DEF && i < inputs.count; i++)
    if (trm_elements(inputs.at[i]) > TRM_FOLD_ELEMENTS) inputs.at[i] = refilled(r, inputs.at[i]);
  return y ? trm_only(y) : trm_rewrite_copy(r, op, inputs);
}

void trm_legalise(trm_program *program, const trm_rules *rules) {
  legaliser state = {trm_find_static(program->module), program, rules};
  trm_rewrite(program, &(trm_rewriter){.rule = rule, .state = &state});
  trm_prune(program);
}
