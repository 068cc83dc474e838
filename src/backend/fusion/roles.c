#include "backend/fusion/roles.h"

#include "backend/fusion/fusion.h"
#include "backend/fusion/kernel.h"

enum {
  INTERPRETED_ELEMENTS = 4096, /* Work done once on so few costs less than compiling it. */
  MOST_FLOATING_STEPS = 24,
  CHEAP_COST = 5,
  NEAR_OPS = 96,
};

static bool is_small(trm_tensors tensors) {
  for (int i = 0; i < tensors.count; i++)
    if (trm_elements(tensors.at[i]) > INTERPRETED_ELEMENTS) return false;
  return true;
}

bool trm_is_fusable(const trm_role *roles, const trm_op *op) {
  const trm_op_def *def = op->def;
  if (def == &trm_head_def) return true;
  if (op->outputs.count != 1) return false;
  if (roles[op->outputs.at[0]->id].is_static && is_small(op->inputs) && is_small(op->outputs))
    return false;
  if (def == &trm_view_def) return !trm_view_is_contiguous(op->params);
  return def == &trm_map_def || def == &trm_iota_def || def == &trm_reduce_def ||
         def == &trm_gather_def || def == &trm_scatter_def || def == &trm_place_def ||
         def == &trm_materialise_def || def == &trm_dense_def;
}

static void note_read(trm_role *roles, const trm_op *op, trm_tensor *x) {
  trm_view view;
  trm_scalar value;
  if (trm_is_uniform(x, &value)) return;
  trm_tensor *base = trm_view_base(x, &view);
  trm_role *role = &roles[base->id];
  if (trm_made_by(base, &trm_iota_def)) return;
  role->is_stored |= base->graph != op->graph || trm_made_by(base, &trm_view_def) ||
                     role->is_static != roles[op->outputs.at[0]->id].is_static;
  role->is_pinned |= !trm_view_is_identity(&view, trm_elements(base));
  role->users += role->last_user != op;
  role->last_user = op;
}

static void note_op(trm_role *roles, const trm_op *op) {
  trm_view view;
  bool is_leaf = op->def == &trm_view_def || op->def == &trm_iota_def;
  if (is_leaf && !roles[op->outputs.at[0]->id].is_stored) return;
  bool is_plain = !trm_is_fusable(roles, op) || op->def == &trm_head_def;
  for (int i = 0; i < op->inputs.count; i++) {
    trm_tensor *x = op->inputs.at[i];
    if (is_plain || (!i && op->def->flags & TRM_OP_UPDATES))
      roles[x->id].is_stored = true;
    else if (!i && op->def == &trm_gather_def)
      roles[trm_axis_view(x, &view)->id].is_stored = true;
    else
      note_read(roles, op, op->def == &trm_view_def ? op->outputs.at[0] : x);
  }
}

static void find_needs(trm_role *roles, const trm_graph *graph) {
  for (int i = 0; i < graph->outputs.count; i++) roles[graph->outputs.at[i]->id].is_stored = true;
  for (int i = graph->ops.count; i--;) {
    const trm_op *op = graph->ops.at[i];
    for (int j = 0; j < TRM_COUNT(op->bodies) && op->bodies[j]; j++)
      find_needs(roles, op->bodies[j]);
    note_op(roles, op);
  }
}

static bool repeats(const trm_view *view) {
  for (int i = 0; i < view->rank; i++)
    if (!view->run[i].stride) return true;
  return false;
}

/* A value floats to its only user, unless that would keep several tensors for long. It floats to
 * several if computing it from one large tensor is as cheap as loading it. */
static void decide(trm_role *roles, const trm_op *op) {
  const trm_tensor *y = op->outputs.at[0];
  trm_role *role = &roles[y->id];
  role->size = 1;
  role->cost = op->def == &trm_map_def ? trm_function_of(trm_fn_of(op))->cost : CHEAP_COST + 1;
  for (int i = 0; i < op->inputs.count; i++) {
    trm_view view;
    const trm_tensor *base = trm_view_base(op->inputs.at[i], &view);
    const trm_role *operand = &roles[base->id];
    role->size += operand->floats ? operand->size : 1;
    role->cost += operand->floats ? operand->cost : 0;
    role->loads += operand->floats ? operand->loads : !repeats(&view);
  }
  bool is_cheap = role->cost <= CHEAP_COST && role->loads <= 1;
  bool is_far = role->loads > 1 && role->last_user && role->last_user->id > op->id + NEAR_OPS;
  role->floats = !role->is_stored && !role->is_pinned && role->size <= MOST_FLOATING_STEPS &&
                 ((role->users == 1 && !is_far) || is_cheap);
}

static void find_floating(trm_role *roles, const trm_graph *graph) {
  for (int i = 0; i < graph->ops.count; i++) {
    const trm_op *op = graph->ops.at[i];
    for (int j = 0; j < TRM_COUNT(op->bodies) && op->bodies[j]; j++)
      find_floating(roles, op->bodies[j]);
    if ((op->def == &trm_map_def || op->def == &trm_gather_def) && trm_is_fusable(roles, op))
      decide(roles, op);
  }
}

trm_role *trm_find_roles(const trm_module *module, bool fuses) {
  trm_role *roles = TRM_NEW(trm_scratch(), trm_role, module->tensors.count);
  const bool *is_static = trm_find_static(module);
  for (int i = 0; i < module->tensors.count; i++) roles[i].is_static = is_static[i];
  find_needs(roles, module->graphs.at[TRM_MAIN_GRAPH]);
  if (fuses) find_floating(roles, module->graphs.at[TRM_MAIN_GRAPH]);
  return roles;
}
