/* Going through a flow, stage by stage. */
#include "api/runner/interpret.h"

#include <string.h>

trm_datum *trm_input_of_kind(const trm_task *task, int index, trm_value_kind kind) {
  trm_datum *x = trm_task_input(task, index);
  TRM_REQUIRE(x, "input %d is missing", index);
  TRM_REQUIRE(x->value.kind == kind, "input %d must be a %s", index,
              kind == TRM_VALUE_TENSOR ? "tensor" : "sequence");
  return x;
}

trm_scalar trm_only_element(const trm_datum *x, trm_dtype dtype, const char *role,
                            trm_scalar fallback) {
  if (!x) return fallback;
  const trm_type *type = &x->value.type;
  TRM_REQUIRE(x->value.kind == TRM_VALUE_TENSOR, "the %s must be a tensor", role);
  TRM_REQUIRE(trm_type_elements(type) == 1, "the %s must have one element, but is %s", role,
              trm_show(type).text);
  return trm_convert(trm_load(type->dtype, x->value.data, 0), type->dtype, dtype);
}

static void dispatch(trm_task *task) {
  static const trm_interpreter *const families[] = {
      trm_control_interpreters, trm_sequence_interpreters, trm_selection_interpreters};
  const trm_onnx_node *node = task->node->stored;
  if (trm_onnx_callee(task->flow->runner->model, node)) {
    trm_interpret_call(task);
    return;
  }
  for (int i = 0; !*node->domain && i < TRM_COUNT(families); i++)
    for (const trm_interpreter *each = families[i]; each->type; each++) {
      if (strcmp(each->type, node->type) != 0) continue;
      each->run(task);
      trm_finish_node(&task->attrs, TRM_NO_TENSORS);
      return;
    }
  trm_raise(TRM_INVALID, "takes tensors, but is given a sequence or an absent value");
}

static void interpret(trm_flow *flow, trm_flow_node *node, trm_data *values) {
  const trm_onnx_node *stored = node->stored;
  trm_context context = {trm_describe_source, &(trm_source){stored->origin, stored->type}, NULL};
  trm_context_push(&context);
  trm_task task = {.flow = flow,
                   .node = node,
                   .values = values,
                   .attrs.attrs = trm_resolve_attrs(stored, flow->arguments),
                   .inputs = trm_data_new(stored->inputs.count),
                   .outputs = trm_data_new(TRM_MAX(stored->outputs.count, TRM_SPARE_OUTPUTS))};
  for (int i = 0; i < stored->inputs.count; i++)
    if (*stored->inputs.at[i])
      trm_hold(&task.inputs->at[i],
               trm_value_of(flow, values, trm_require_name(flow, stored->inputs.at[i])));
  dispatch(&task);
  for (int i = 0; i < stored->outputs.count; i++) {
    if (!*stored->outputs.at[i]) continue;
    TRM_REQUIRE(task.outputs->at[i], "has %d outputs, but %d are asked for", i,
                stored->outputs.count);
    trm_hold(&values->at[trm_name_index(flow, stored->outputs.at[i])], task.outputs->at[i]);
  }
  trm_context_pop(&context);
}

static bool needs_interpreting(const trm_flow_node *node, const trm_data *values) {
  for (int i = 0; i < node->reads.count; i++) {
    const trm_datum *operand = values->at[node->reads.at[i]];
    if (operand && operand->value.kind != TRM_VALUE_TENSOR) return true;
  }
  return node->is_interpreted;
}

/* The runner's own nodes go first, so that the next session can hold as many others as possible. */
static trm_stage *step(trm_flow *flow, trm_stage *stage, trm_data *values) {
  for (int i = 0; i < stage->ready.count; i++) {
    int node = stage->ready.at[i];
    if (!needs_interpreting(&flow->nodes[node], values)) continue;
    interpret(flow, &flow->nodes[node], values);
    if (stage->after_ready[i]) return stage->after_ready[i];
    bool *is_done = trm_copy(trm_scratch(), stage->is_done, (size_t)flow->graph->nodes.count);
    is_done[node] = true;
    return stage->after_ready[i] = trm_stage_for(flow, is_done);
  }
  return trm_run_stage(flow, stage, values);
}

void trm_run_flow(trm_flow *flow, const trm_data *outer, const trm_data *inputs,
                  trm_data *outputs) {
  trm_arena start = *trm_scratch();
  trm_data *values = trm_data_new(flow->names.count);
  for (int i = 0; i < flow->names.count; i++) {
    const trm_name *name = &flow->names.at[i];
    if (name->maker != TRM_NONE || name->constant) continue;
    trm_hold(&values->at[i], name->outer != TRM_NONE ? outer->at[name->outer]
                             : i < inputs->count     ? inputs->at[i]
                                                     : NULL);
  }
  for (trm_stage *stage = flow->first; !stage->is_last;) {
    trm_arena mark = *trm_scratch();
    stage = step(flow, stage, values);
    trm_arena_rewind(trm_scratch(), mark);
    for (int i = 0; i < stage->dead.count; i++) trm_hold(&values->at[stage->dead.at[i]], NULL);
  }
  for (int i = 0; i < flow->graph->outputs.count; i++) {
    const char *text = flow->graph->outputs.at[i].value.name;
    trm_datum *y = trm_value_of(flow, values, trm_name_index(flow, text));
    TRM_REQUIRE(y, "output '%s' is an input that was left out", text);
    trm_hold(&outputs->at[i], y);
  }
  trm_arena_rewind(trm_scratch(), start);
}
