/* Every buffer is row-major, so a layout is a transposing view. An op whose operand is one works in
 * the operand's order instead, and hands the view on to its own users. */
#include <stdlib.h>

#include "backend/fusion/fusion.h"

typedef struct {
  const trm_program *program;
  const trm_rules *rules;
  const bool *is_static;
  const bool *is_read_across; /* By tensor id: a product whose user walks down its columns. */
  bool reorders;
} chooser;

trm_tensor *trm_dense(trm_builder *b, trm_tensor *x) {
  if (!trm_made_by(x, &trm_view_def) || trm_view_is_contiguous(x->producer->params)) return x;
  return trm_emit_primitive(b, &trm_dense_def, TRM_LIST(x), NULL, 0, &x->type);
}

const trm_op_def trm_dense_def = {"Dense", .routine = &trm_copy_routine};

/* Sorts the runs from the longest step to the shortest. One that does not step stays behind the run
 * before it, as the pixels of a block do in upsampling. Gives whether any moved. */
static bool storage_order(const trm_view *view, int64_t *order) {
  int64_t steps[TRM_MAX_VIEW_RANK];
  bool moved = false;
  for (int i = 0; i < view->rank; i++) {
    int64_t step = llabs(trm_hint(view->run[i].stride));
    steps[i] = step ? step : i ? steps[i - 1] : INT64_MAX;
    int j = i;
    for (; j && steps[order[j - 1]] < steps[i]; j--) order[j] = order[j - 1];
    order[j] = i;
    moved |= j != i;
  }
  return moved;
}

static int64_t distinct_elements(trm_tensor *x) {
  trm_view view;
  trm_view_base(x, &view);
  int64_t count = 1;
  for (int i = 0; i < view.rank; i++) count *= view.run[i].stride ? trm_hint(view.run[i].size) : 1;
  return count;
}

/* The largest operand; among equals, the newest, whose kernel the op is likely to join. */
static trm_tensor *leader_of(trm_tensors operands) {
  trm_tensor *leader = operands.at[0];
  for (int i = 1; i < operands.count; i++) {
    trm_view view;
    trm_tensor *x = operands.at[i];
    int64_t lead = distinct_elements(x) - distinct_elements(leader);
    if (lead > 0 || (!lead && trm_view_base(x, &view)->id > trm_view_base(leader, &view)->id))
      leader = x;
  }
  return leader;
}

static trm_type shape_of(const trm_view *view) {
  trm_type shape = {TRM_FLOAT32, (int)view->rank, {0}};
  for (int i = 0; i < shape.rank; i++) shape.dims[i] = view->run[i].size;
  return shape;
}

static trm_tensor *reordered(trm_builder *b, trm_tensor *x, const trm_type *shape,
                             const int64_t *order) {
  return trm_transpose(b, trm_reshape_as(b, x, shape), shape->rank, order);
}

static trm_tensor *restored(trm_builder *b, trm_tensor *y, const int64_t *order,
                            const trm_type *result) {
  int64_t inverse[TRM_MAX_RANK];
  for (int i = 0; i < y->type.rank; i++) inverse[order[i]] = i;
  return trm_reshape_as(b, trm_transpose(b, y, y->type.rank, inverse), result);
}

static trm_tensor *reorder_map(trm_builder *b, const trm_op *op, trm_tensors inputs) {
  trm_view view;
  int64_t order[TRM_MAX_VIEW_RANK];
  trm_view_base(leader_of(inputs), &view);
  if (view.rank > TRM_MAX_RANK || !storage_order(&view, order)) return NULL;
  trm_type shape = shape_of(&view);
  for (int i = 0; i < inputs.count; i++) inputs.at[i] = reordered(b, inputs.at[i], &shape, order);
  shape = inputs.at[0]->type;
  shape.dtype = op->outputs.at[0]->type.dtype;
  trm_tensor *y = trm_emit_primitive(b, op->def, inputs, op->params, op->params_bytes, &shape);
  return restored(b, y, order, &op->outputs.at[0]->type);
}

static trm_tensor *reorder_reduce(trm_builder *b, const trm_op *op, trm_tensor *x) {
  const trm_reduce_params *params = op->params;
  trm_view view;
  int64_t order[TRM_MAX_VIEW_RANK];
  trm_view_base(x, &view);
  /* Splits the runs where reduced and kept axes meet, and finds which are reduced. */
  trm_view dense = trm_view_dense(&x->type);
  for (int i = 0; i + 1 < x->type.rank; i++)
    if ((params->axes >> i ^ params->axes >> (i + 1)) & 1 &&
        !trm_view_split(&view, dense.run[i].stride))
      return NULL;
  if (view.rank > TRM_MAX_RANK || !storage_order(&view, order)) return NULL;
  trm_type shape = shape_of(&view);
  trm_view runs = trm_view_dense(&shape);
  unsigned axes = 0;
  for (int i = 0; i < shape.rank; i++) {
    int axis = 0;
    while (!trm_size_divides(dense.run[axis].stride, runs.run[order[i]].stride, NULL)) axis++;
    axes |= (unsigned)(params->axes >> axis & 1) << i;
  }
  trm_tensor *y = trm_reduce(b, (trm_fn)params->fn, reordered(b, x, &shape, order), axes);
  return restored(b, y, order, &op->outputs.at[0]->type);
}

static bool axis_order(trm_tensor *x, int64_t *order) {
  trm_view view;
  trm_axis_view(x, &view);
  return storage_order(&view, order);
}

static trm_tensor *reorder_pad(trm_builder *b, const trm_op *op, trm_tensor *x, trm_tensor *value) {
  const trm_pad_params *params = op->params;
  const trm_type *result = &op->outputs.at[0]->type;
  int64_t order[TRM_MAX_RANK], before[TRM_MAX_RANK], after[TRM_MAX_RANK];
  if (!axis_order(x, order)) return NULL;
  for (int i = 0; i < result->rank; i++) {
    before[i] = params->before[order[i]];
    after[i] =
        trm_size_sub(result->dims[order[i]], trm_size_add(x->type.dims[order[i]], before[i]));
  }
  return restored(b, trm_pad(b, reordered(b, x, &x->type, order), before, after, value), order,
                  result);
}

static trm_tensor *reorder_concat(trm_builder *b, const trm_op *op, trm_tensors parts) {
  int64_t order[TRM_MAX_RANK];
  if (!axis_order(leader_of(parts), order)) return NULL;
  int axis = 0;
  while (order[axis] != ((const trm_axis_params *)op->params)->axis) axis++;
  for (int i = 0; i < parts.count; i++)
    parts.at[i] = reordered(b, parts.at[i], &parts.at[i]->type, order);
  return restored(b, trm_concat(b, parts, axis), order, &op->outputs.at[0]->type);
}

/* The order of the base's axes in which they move as fast as the updates' memory does. */
static bool order_for_updates(const trm_type *base, const trm_view *placed, trm_tensor *updates,
                              int64_t *order) {
  trm_view view, dense = trm_view_dense(base), speeds = {.rank = base->rank};
  trm_view hint = trm_view_hint(placed), *place = &hint;
  trm_view_base(updates, &view);
  view = trm_view_hint(&view);
  dense = trm_view_hint(&dense);
  for (int axis = 0; axis < base->rank; axis++) {
    for (int64_t i = place->rank, unit = 1; i--; unit *= place->run[i].size) {
      /* One run may cover several axes. */
      int64_t stride = llabs(place->run[i].stride),
              steps = stride ? TRM_MAX(dense.run[axis].stride / stride, 1) : 0;
      if (!steps || steps >= place->run[i].size ||
          steps * stride >= dense.run[axis].stride * dense.run[axis].size)
        continue;
      int64_t speed = llabs(trm_view_position(&view, unit * steps) - view.offset);
      if (!speeds.run[axis].stride || speed < speeds.run[axis].stride)
        speeds.run[axis].stride = speed;
    }
  }
  return storage_order(&speeds, order);
}

static trm_tensor *reorder_place(trm_builder *b, const trm_op *op, trm_tensor *base,
                                 trm_tensor *updates) {
  const trm_place_params *params = op->params;
  int64_t order[TRM_MAX_VIEW_RANK], walk[TRM_MAX_VIEW_RANK];
  trm_scalar value;
  bool moves = trm_is_uniform(base, &value)
                   ? order_for_updates(&base->type, &params->view, updates, order)
                   : axis_order(base, order);
  if (!moves) return NULL;
  trm_tensor *moved = reordered(b, base, &base->type, order);
  trm_view dense = trm_view_dense(&moved->type), back = dense, view, own;
  for (int i = 0; i < back.rank; i++) back.run[order[i]] = dense.run[i];
  if (!trm_view_compose(&params->view, &back, &view)) return NULL;
  /* Updates that overwrite each other must keep their order. */
  trm_view_base(updates, &own);
  if (own.rank <= TRM_MAX_RANK && (params->fn != TRM_SET || trm_view_is_injective(&view)) &&
      storage_order(&own, walk)) {
    trm_type shape = shape_of(&own);
    trm_view natural = trm_view_dense(&shape), walked = natural;
    for (int i = 0; i < shape.rank; i++) walked.run[i] = natural.run[walk[i]];
    if (trm_view_compose(&walked, &view, &view)) updates = reordered(b, updates, &shape, walk);
  }
  return restored(b, trm_place(b, moved, updates, &view, (trm_fn)params->fn), order, &base->type);
}

/* Gathers from, or scatters to, an axis that is not the last, with the channels still last. */
static trm_tensor *reorder_gather(trm_builder *b, const trm_op *op, trm_tensors inputs) {
  int64_t order[TRM_MAX_RANK];
  trm_scalar value;
  bool follows_updates = op->def == &trm_scatter_def && trm_is_uniform(inputs.at[0], &value);
  if (!axis_order(inputs.at[follows_updates ? 2 : 0], order)) return NULL;
  const trm_axis_params *params = op->params;
  int axis = 0;
  while (order[axis] != params->axis) axis++;
  for (int i = 0; i < inputs.count; i++)
    inputs.at[i] = reordered(b, inputs.at[i], &inputs.at[i]->type, order);
  trm_tensor *y = op->def == &trm_gather_def ? trm_gather(b, inputs.at[0], inputs.at[1], axis)
                                             : trm_scatter(b, inputs.at[0], inputs.at[1],
                                                           inputs.at[2], axis, (trm_fn)params->fn);
  return restored(b, y, order, &op->outputs.at[0]->type);
}

static trm_tensor *transposed_product(trm_builder *b, trm_tensor *x, trm_tensor *y) {
  return trm_swap_axes(b, trm_matmul(b, trm_swap_axes(b, y, 1, 2), trm_swap_axes(b, x, 1, 2)), 1,
                       2);
}

/* One column would fill one lane of each vector. One row is the back ends' thin product. */
static bool is_matrix_by_vector(trm_tensors operands) {
  enum { SHORTEST_SIDE = 128 };
  const trm_type *x = &operands.at[0]->type;
  trm_view view;
  return x->dtype == TRM_FLOAT32 && x->dims[0] == 1 && operands.at[1]->type.dims[2] == 1 &&
         !trm_is_symbolic_type(x) && TRM_MIN(x->dims[1], x->dims[2]) >= SHORTEST_SIDE &&
         trm_view_base(operands.at[0], &view) && view.rank <= 2;
}

static trm_tensor *reorder(const chooser *c, trm_builder *b, const trm_op *op, trm_tensors inputs) {
  const trm_op_def *def = op->def;
  if (def == &trm_map_def) return reorder_map(b, op, inputs);
  if (def == &trm_reduce_def) return reorder_reduce(b, op, inputs.at[0]);
  if (def == &trm_pad_def) return reorder_pad(b, op, inputs.at[0], inputs.at[1]);
  if (def == &trm_concat_def) return reorder_concat(b, op, inputs);
  if (def == &trm_place_def) return reorder_place(b, op, inputs.at[0], inputs.at[1]);
  if (def == &trm_scatter_def || (def == &trm_gather_def && !c->is_static[op->inputs.at[0]->id]))
    return reorder_gather(b, op, inputs);
  if (def == &trm_matmul_def &&
      (is_matrix_by_vector(inputs) ||
       (c->is_read_across[op->outputs.at[0]->id] && !c->is_static[op->inputs.at[1]->id])))
    return transposed_product(b, inputs.at[0], inputs.at[1]);
  return NULL;
}

static trm_tensors rule(trm_rewriter *r, const trm_op *op, trm_tensors inputs) {
  const chooser *c = r->state;
  const trm_op_def *def = op->def;
  trm_tensor *y = NULL;
  if (trm_rewrite_check(&r->b, op, inputs)) return TRM_NO_TENSORS;
  if (def == &trm_conv_def || def == &trm_conv_input_gradient_def ||
      def == &trm_conv_weight_gradient_def)
    y = trm_lower_convolution(&r->b, c->program, c->rules, op, inputs,
                              c->is_static[op->inputs.at[1]->id]);
  else if (c->reorders)
    y = reorder(c, &r->b, op, inputs);
  return y ? trm_only(y) : trm_rewrite_copy(r, op, inputs);
}

static const bool *find_read_across(const trm_module *module) {
  bool *across = TRM_NEW(trm_scratch(), bool, module->tensors.count);
  const int *uses = trm_count_uses(module);
  for (int i = 0; i < module->ops.count; i++) {
    const trm_op *op = module->ops.at[i];
    if (op->def != &trm_view_def || !uses[op->outputs.at[0]->id]) continue;
    const trm_tensor *x = op->inputs.at[0];
    const trm_view *view = op->params;
    across[x->id] = trm_made_by(x, &trm_matmul_def) && uses[x->id] == 1 && view->rank > 1 &&
                    x->type.dims[2] > 1 && view->run[view->rank - 1].stride == x->type.dims[2];
  }
  return across;
}

void trm_choose_layouts(trm_program *program, const trm_rules *rules) {
  chooser c = {program, rules, trm_find_static(program->module), find_read_across(program->module),
               !trm_is_disabled(program, "layout")};
  trm_rewrite(program, &(trm_rewriter){.rule = rule, .state = &c});
  trm_prune(program);
}
