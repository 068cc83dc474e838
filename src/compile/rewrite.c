#include "compile/rewrite.h"

#include <string.h>

trm_tensors trm_only(trm_tensor *x) {
  trm_tensors list = trm_tensors_new(1);
  list.at[0] = x;
  return list;
}

/* Large constants last as long as the session. */
trm_tensor *trm_rewritten(trm_rewriter *r, const trm_tensor *x) {
  if (r->values[x->id]) return r->values[x->id];
  TRM_ASSERT(x->kind == TRM_TENSOR_CONSTANT);
  return r->values[x->id] = trm_elements(x) <= TRM_FOLD_ELEMENTS
                                ? trm_constant(&r->b, &x->type, x->data)
                                : trm_tensor_new(r->b.graph, x->kind, NULL, &x->type, x->data);
}

trm_tensors trm_rewritten_all(trm_rewriter *r, trm_tensors tensors) {
  trm_tensors values = trm_tensors_new(tensors.count);
  for (int i = 0; i < tensors.count; i++) values.at[i] = trm_rewritten(r, tensors.at[i]);
  return values;
}

trm_tensors trm_rewrite_inline(trm_rewriter *r, const trm_graph *body, trm_tensors arguments) {
  for (int i = 0; i < body->inputs.count; i++) r->values[body->inputs.at[i]->id] = arguments.at[i];
  if (r->walk) r->walk(r, body);
  for (int i = 0; !r->walk && i < body->ops.count; i++) {
    const trm_op *op = body->ops.at[i];
    r->b.source = op->source;
    trm_tensors results = r->rule(r, op, trm_rewritten_all(r, op->inputs));
    for (int j = 0; j < op->outputs.count; j++) r->values[op->outputs.at[j]->id] = results.at[j];
  }
  return trm_rewritten_all(r, body->outputs);
}

static trm_graph *rewrite_into(trm_rewriter *r, const trm_graph *old, trm_graph *graph) {
  trm_builder outer = r->b;
  r->b.graph = graph;
  for (int i = 0; i < old->inputs.count; i++)
    trm_tensor_new(graph, TRM_TENSOR_INPUT, old->inputs.at[i]->name, &old->inputs.at[i]->type,
                   NULL);
  trm_tensors outputs = trm_rewrite_inline(r, old, graph->inputs);
  for (int i = 0; i < outputs.count; i++) trm_graph_add_output(graph, outputs.at[i]);
  r->b = outer;
  return graph;
}

trm_tensors trm_add_region_op(trm_builder *b, const trm_op *op, trm_tensors inputs,
                              trm_graph *const bodies[2]) {
  trm_op *added = trm_add_primitive(b, op->def, inputs, NULL, 0, NULL);
  trm_attr *attrs = TRM_NEW(trm_builder_arena(b), trm_attr, op->attr_count);
  for (int i = 0; i < op->attr_count; i++) {
    trm_attr attr = op->attrs[i];
    int64_t id = 0;
    if (attr.kind == TRM_ATTR_GRAPH) {
      id = bodies[trm_word_index(op->def->attributes, attr.name)]->id;
      attr.ints = &id;
    }
    attrs[i] = trm_attr_copy(trm_builder_arena(b), &attr);
  }
  added->attrs = attrs;
  added->attr_count = op->attr_count;
  memcpy(added->bodies, bodies, sizeof added->bodies);
  for (int i = 0; i < bodies[0]->outputs.count; i++)
    trm_op_add_output(added, &bodies[0]->outputs.at[i]->type);
  return added->outputs;
}

trm_tensors trm_rewrite_copy(trm_rewriter *r, const trm_op *op, trm_tensors inputs) {
  if (op->def == &trm_view_def)
    return trm_only(trm_strided(&r->b, inputs.at[0], op->params, &op->outputs.at[0]->type));
  if (!op->bodies[0]) return trm_emit_like(&r->b, op, inputs);
  trm_graph *bodies[2] = {NULL, NULL};
  for (int i = 0; i < TRM_COUNT(bodies) && op->bodies[i]; i++)
    bodies[i] =
        rewrite_into(r, op->bodies[i], trm_graph_new(r->b.graph->module, op->bodies[i]->name));
  return trm_add_region_op(&r->b, op, inputs, bodies);
}

void trm_rewrite(trm_program *program, trm_rewriter *r) {
  trm_arena *owner = trm_arena_child(program->arena);
  trm_module *module = trm_program_module(program, owner);
  r->values = TRM_NEW(trm_scratch(), trm_tensor *, program->module->tensors.count);
  r->b = (trm_builder){NULL, NULL, true};
  rewrite_into(r, trm_program_main(program), module->graphs.at[TRM_MAIN_GRAPH]);
  trm_arena_free(program->owner);
  program->owner = owner;
  program->module = module;
}

static void count_in(const trm_graph *graph, int *uses) {
  for (int i = 0; i < graph->ops.count; i++) {
    const trm_op *op = graph->ops.at[i];
    for (int j = 0; j < op->inputs.count; j++) uses[op->inputs.at[j]->id]++;
    for (int j = 0; j < TRM_COUNT(op->bodies) && op->bodies[j]; j++) count_in(op->bodies[j], uses);
  }
  for (int i = 0; i < graph->outputs.count; i++) uses[graph->outputs.at[i]->id]++;
}

int *trm_count_uses(const trm_module *module) {
  int *uses = TRM_NEW(trm_scratch(), int, module->tensors.count);
  count_in(module->graphs.at[TRM_MAIN_GRAPH], uses);
  return uses;
}

bool trm_is_uniform(trm_tensor *x, trm_scalar *out_value) {
  while (trm_made_by(x, &trm_view_def)) x = x->producer->inputs.at[0];
  if (!x->data || !trm_elements(x) || trm_elements(x) > TRM_FOLD_ELEMENTS) return false;
  size_t size = trm_dtype_size(x->type.dtype);
  *out_value = trm_load(x->type.dtype, x->data, 0);
  return !memcmp(x->data, (const char *)x->data + size, trm_type_bytes(&x->type) - size);
}

trm_tensor *trm_axis_view(trm_tensor *x, trm_view *out_view) {
  trm_view view;
  trm_tensor *base = trm_view_base(x, &view);
  *out_view = (trm_view){view.offset, x->type.rank, {{0, 0}}};
  for (int axis = x->type.rank; axis--;) {
    int64_t size = x->type.dims[axis];
    out_view->run[axis] = (struct trm_run){size, 0};
    if (size == 1) continue;
    struct trm_run *last = view.rank ? &view.run[view.rank - 1] : NULL;
    trm_size rest;
    if (!last || !trm_size_divides(size, last->size, &rest)) {
      *out_view = trm_view_dense(&x->type);
      return x;
    }
    out_view->run[axis].stride = last->stride;
    *last = (struct trm_run){rest, trm_size_mul(last->stride, size)};
    view.rank -= last->size == 1;
  }
  return base;
}
