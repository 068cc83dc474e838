/* Place, Pad and Concat: the primitives that write their operands through views. */
#include <inttypes.h>

#include "ops/primitive/gradients.h"

static void print_place(trm_text *text, const trm_op *op) {
  const trm_place_params *params = op->params;
  trm_append(text, " %s", trm_function_of((trm_fn)params->fn)->name);
  trm_view_print(text, &params->view);
}

bool trm_overwrites_base(const trm_op *op, int output, int input) {
  (void)op;
  return !output && !input;
}

static trm_tensor *read_placed(trm_builder *b, const trm_merge *merge, trm_tensor *x) {
  const trm_place_params *params = merge->op->params;
  return trm_strided(b, x, &params->view, &merge->updates->type);
}

static trm_tensor *write_placed(trm_builder *b, const trm_merge *merge, trm_tensor *base,
                                trm_tensor *updates, trm_fn fn) {
  return trm_place(b, base, updates, &((const trm_place_params *)merge->op->params)->view, fn);
}

static void differentiate_place(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  trm_fn fn = (trm_fn)((const trm_place_params *)op->params)->fn;
  trm_merge merge = {op, fn, g->x[0], g->x[1], NULL, read_placed, write_placed};
  trm_differentiate_merge(b, &merge, g, &g->dx[0], &g->dx[1]);
}

const trm_op_def trm_place_def = {"Place",
                                  .flags = TRM_OP_UPDATES,
                                  .may_overwrite = trm_overwrites_base,
                                  .routine = &trm_place_routine,
                                  .print = print_place,
                                  .gradient = differentiate_place};

trm_tensor *trm_place(trm_builder *b, trm_tensor *base, trm_tensor *updates, const trm_view *view,
                      trm_fn fn) {
  trm_dtype dtype = base->type.dtype;
  TRM_ASSERT(updates->type.dtype == dtype &&
             trm_size_eq(trm_view_count(view), trm_elements(updates)));
  TRM_REQUIRE(trm_view_fits(view, trm_elements(base)), "the view reaches outside %s",
              trm_show(&base->type).text);
  if (!trm_elements(updates)) return base;
  trm_view inverse;
  if (trm_view_invert(view, trm_elements(base), &inverse)) {
    trm_tensor *whole = trm_strided(b, updates, &inverse, &base->type);
    return fn == TRM_SET ? whole : trm_binary(b, fn, base, whole);
  }
  if (fn != TRM_SET && trm_is_narrow(dtype))
    return trm_cast(b, trm_place(b, trm_widen(b, base), trm_widen(b, updates), view, fn), dtype);
  trm_place_params params = {fn, trm_view_canonical(view)};
  return trm_emit_primitive(b, &trm_place_def, TRM_LIST(base, updates), &params, sizeof params,
                            &base->type);
}

trm_view trm_part_view(const trm_op *op, int operand) {
  return trm_placed_view(trm_as_operation(op), operand);
}

static void print_pad(trm_text *text, const trm_op *op) {
  const trm_pad_params *params = op->params;
  for (int i = 0; i < op->outputs.at[0]->type.rank; i++)
    trm_append(text, "%s%s", i ? "," : " before=", trm_show_size(params->before[i]));
}

static trm_tensor *part_of(trm_builder *b, const trm_op *op, trm_tensor *whole, int operand) {
  trm_view part = trm_part_view(op, operand);
  return trm_strided(b, whole, &part, &op->inputs.at[operand]->type);
}

static void differentiate_pad(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  g->dx[0] = part_of(b, op, g->dy[0], 0);
  if (!g->wanted[1]) return;
  trm_view inside = trm_part_view(op, 0);
  trm_tensor *border = trm_place(b, g->dy[0], trm_full(b, &g->x[0]->type, 0), &inside, TRM_SET);
  g->dx[1] = trm_sum_to(b, border, &g->x[1]->type);
}

const trm_op_def trm_pad_def = {"Pad", .routine = &trm_pad_routine, .fold_sizes = trm_move_sizes,
                                .print = print_pad, .gradient = differentiate_pad};

trm_tensor *trm_pad(trm_builder *b, trm_tensor *x, const trm_size *before, const trm_size *after,
                    trm_tensor *value) {
  if (!value) value = trm_like(b, x, 0);
  TRM_REQUIRE(trm_elements(value) == 1 && value->type.dtype == x->type.dtype,
              "cannot pad %s with %s", trm_show(&x->type).text, trm_show(&value->type).text);
  trm_type result = x->type;
  trm_pad_params params = {0};
  for (int i = 0; i < result.rank; i++) {
    trm_size length = result.dims[i];
    int64_t front = trm_hint(before[i]), back = trm_hint(after[i]);
    TRM_REQUIRE(TRM_MAX(front, back) < TRM_MAX_ELEMENTS &&
                    TRM_MIN(front, back) > -TRM_MAX_ELEMENTS &&
                    trm_hint(length) + front + back >= 0,
                "cannot pad axis %d, of size %" PRId64 ", by %" PRId64 " and %" PRId64, i,
                trm_hint(length), front, back);
    result.dims[i] = trm_size_add(length, trm_size_add(before[i], after[i]));
    params.before[i] = trm_size_max(0, before[i]);
    trm_size start = trm_size_sub(params.before[i], before[i]);
    trm_size cropped = trm_size_sub(start, trm_size_min(0, after[i]));
    if (cropped) x = trm_slice(b, x, i, start, trm_size_max(0, trm_size_sub(length, cropped)), 1);
  }
  if (trm_same_shape(&result, &x->type)) return x;
  value = trm_reshape(b, value, 0, NULL);
  if (!trm_elements(x)) return trm_broadcast(b, value, &result);
  return trm_emit_primitive(b, &trm_pad_def, TRM_LIST(x, value), &params, sizeof params, &result);
}

void trm_print_axis_params(trm_text *text, const trm_op *op) {
  const trm_axis_params *params = op->params;
  trm_append(text, " axis=%" PRId64, params->axis);
  if (params->fn != TRM_SET) trm_append(text, " %s", trm_function_of((trm_fn)params->fn)->name);
}

static void differentiate_concat(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  for (int i = 0; i < op->inputs.count; i++)
    if (g->wanted[i]) g->dx[i] = part_of(b, op, g->dy[0], i);
}

const trm_op_def trm_concat_def = {"Concat", .routine = &trm_concat_routine,
                                   .fold_sizes = trm_move_sizes, .print = trm_print_axis_params,
                                   .gradient = differentiate_concat};

trm_tensor *trm_concat(trm_builder *b, trm_tensors parts, int axis) {
  TRM_REQUIRE(parts.count, "there is nothing to join");
  trm_type result = parts.at[0]->type;
  axis = trm_axis(axis, result.rank);
  trm_tensors filled = {0};
  trm_size length = 0;
  for (int i = 0; i < parts.count; i++) {
    const trm_type *part = &parts.at[i]->type;
    result.dims[axis] = part->dims[axis];
    TRM_REQUIRE(trm_types_agree(&result, part), "cannot join %s and %s along axis %d",
                trm_show(&parts.at[0]->type).text, trm_show(part).text, axis);
    if (trm_hint(length) <= TRM_MAX_ELEMENTS) length = trm_size_add(length, part->dims[axis]);
    if (part->dims[axis]) TRM_PUSH(trm_scratch(), filled, trm_broadcast(b, parts.at[i], &result));
  }
  if (filled.count == 1) return filled.at[0];
  result.dims[axis] = length;
  trm_axis_params params = {axis, TRM_SET};
  return trm_emit_primitive(b, &trm_concat_def, filled, &params, sizeof params, &result);
}
