/* If and Call. */
#include "onnx/import.h"

static void note_written(trm_import *import, trm_tensor *x) {
  *trm_table_slot(&import->written, &x->id, sizeof x->id) = x;
}

trm_tensor *trm_emit_assign(trm_node *n, trm_tensor *target, trm_tensor *value) {
  note_written(n->import, target);
  return trm_add_op(n->b, trm_op_def_find("Assign"), TRM_LIST(target, value), TRM_NO_ATTRS, 1, true)
      ->outputs.at[0];
}

trm_tensors trm_emit_control(trm_node *n, const char *type, trm_tensors operands,
                             trm_tensors parameters, trm_attrs attrs, int output_count) {
  TRM_VEC(int64_t) modifies = {0};
  for (int i = 0; i < parameters.count; i++) {
    const trm_tensor *x = parameters.at[i];
    if (!x || !trm_table_find(&n->import->written, &x->id, sizeof x->id)) continue;
    if (trm_is_known(operands.at[i])) continue;
    TRM_PUSH(trm_scratch(), modifies, i);
    note_written(n->import, operands.at[i]);
  }
  trm_attr *all = TRM_NEW(trm_scratch(), trm_attr, attrs.count + 1);
  for (int i = 0; i < attrs.count; i++) all[i] = attrs.at[i];
  all[attrs.count] = (trm_attr)TRM_INTS("modifies", modifies.count, modifies.at);
  return trm_emit_many(n->b, type, operands, (trm_attrs){all, attrs.count + (modifies.count > 0)},
                       output_count);
}

/* Imports `body` as a graph of its own, and gives its scope. */
static trm_scope *import_apart(trm_node *n, const trm_onnx_graph *body) {
  trm_scope *scope = trm_scope_below(n, trm_graph_new(n->b->graph->module, body->name));
  trm_tensors outputs = trm_import_body(n->import, scope, body, TRM_NO_TENSORS);
  for (int i = 0; i < outputs.count; i++) trm_graph_add_output(scope->graph, outputs.at[i]);
  return scope;
}

static void import_inline(trm_node *n, const trm_onnx_graph *body, trm_tensors inputs) {
  trm_finish_node(n, trm_import_body(n->import, trm_scope_below(n, n->b->graph), body, inputs));
}

/* ONNX gives a branch no inputs. PopART lists there the outer tensors that it reads. */
static const trm_onnx_graph *take_branch(trm_node *n, const char *name) {
  trm_onnx_graph *body = trm_copy(trm_scratch(), trm_take_graph(n, name), sizeof *body);
  body->inputs.count = 0;
  return body;
}

/* When shapes decide the condition, the other branch is often not even valid for them. */
void trm_import_if(trm_node *n) {
  trm_tensor *condition = trm_operand(n, 0);
  const trm_onnx_graph *then_body = take_branch(n, "then_branch");
  const trm_onnx_graph *else_body = take_branch(n, "else_branch");
  if (trm_is_known(condition) && condition->type.dtype == TRM_BOOL &&
      trm_elements(condition) == 1) {
    import_inline(n, trm_load(TRM_BOOL, condition->data, 0).i ? then_body : else_body,
                  TRM_NO_TENSORS);
    return;
  }
  /* A branch that fails here may be one that these inputs do not take. */
  bool was_deferred = n->import->must_defer;
  n->import->must_defer = true;
  trm_scope *yes = import_apart(n, then_body), *no = import_apart(n, else_body);
  trm_tensors operands = trm_join(TRM_LIST(condition), trm_join(yes->captured, no->captured));
  trm_tensors parameters =
      trm_join(TRM_LIST(NULL), trm_join(yes->graph->inputs, no->graph->inputs));
  trm_attrs attrs =
      TRM_ATTRS(TRM_GRAPH("then_branch", yes->graph), TRM_GRAPH("else_branch", no->graph));
  trm_finish_node(n,
                  trm_emit_control(n, "If", operands, parameters, attrs, then_body->outputs.count));
  n->import->must_defer = was_deferred;
}

/* The compiler inlines every call, and here that lets known arguments decide shapes. */
void trm_import_call(trm_node *n) { import_inline(n, trm_take_graph(n, "callee"), n->inputs); }
