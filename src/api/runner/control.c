/* Branches, loops and calls whose sizes are known only as they run. Each body is a flow. */
#include "api/runner/interpret.h"

static trm_flow *body_of(trm_task *task, int which, const trm_onnx_graph *subgraph) {
  trm_flow **body = &task->node->bodies[which];
  if (!*body) *body = trm_body_flow(task->flow, task->node, subgraph);
  return *body;
}

static void run_body(const trm_task *task, trm_flow *body, const trm_data *inputs) {
  int count = body->graph->outputs.count;
  trm_data *outputs = trm_data_new(count);
  trm_run_flow(body, task->values, inputs, outputs);
  for (int i = 0; i < count && i < task->outputs->count; i++)
    trm_hold(&task->outputs->at[i], outputs->at[i]);
}

void trm_interpret_call(trm_task *task) {
  trm_flow *body = body_of(task, 0, NULL);
  TRM_REQUIRE(task->inputs->count <= body->graph->inputs.count,
              "takes at most %d inputs, but has %d", body->graph->inputs.count,
              task->inputs->count);
  run_body(task, body, task->inputs);
}

static bool holds(const trm_datum *condition) {
  return trm_only_element(condition, TRM_BOOL, "condition", (trm_scalar){.i = true}).i;
}

static void run_if(trm_task *task) {
  const trm_onnx_graph *branches[] = {trm_take_graph(&task->attrs, "else_branch"),
                                      trm_take_graph(&task->attrs, "then_branch")};
  bool truth = holds(trm_input_of_kind(task, 0, TRM_VALUE_TENSOR));
  run_body(task, body_of(task, truth, branches[truth]), trm_data_new(0));
}

/* Bodies declare these scalars in several ways. */
static void give_scalar(trm_datum **place, const trm_onnx_declaration *input, trm_dtype dtype,
                        int64_t value) {
  const trm_type *declared = &input->value.type;
  trm_type type = {declared->dtype == TRM_INT32 ? TRM_INT32 : dtype, declared->rank == 1, {1}};
  trm_store(type.dtype, trm_new_tensor(place, &type)->value.data, 0, (trm_scalar){.i = value});
}

static void stack_rows(trm_datum **place, const trm_data *rows, const trm_onnx_value *declared) {
  if (rows->count) {
    trm_join_tensors(place, rows->at, rows->count, 0, true);
    return;
  }
  TRM_REQUIRE(declared->type.dtype, "runs no iteration, and its body declares no type for '%s'",
              declared->name);
  int64_t dims[TRM_MAX_RANK + 1] = {0};
  for (int i = 0; i < declared->type.rank; i++) dims[i + 1] = TRM_MAX(declared->type.dims[i], 0);
  trm_type type = trm_type_of(declared->type.dtype, TRM_MAX(declared->type.rank, 0) + 1, dims);
  trm_new_tensor(place, &type);
}

static void stop_if_asked(const trm_runner *runner) {
  const trm_session_options *options = &runner->options;
  if (options->should_stop && options->should_stop(options->context))
    trm_raise(TRM_CANCELLED, "the run was interrupted");
}

static void run_loop(trm_task *task) {
  enum { NUMBER, CONDITION, FIRST_STATE };
  const trm_onnx_graph *graph = trm_take_graph(&task->attrs, "body");
  const trm_datum *limit = trm_task_input(task, NUMBER),
                  *condition = trm_task_input(task, CONDITION);
  int states = TRM_MAX(task->inputs->count - FIRST_STATE, 0),
      stacks = graph->outputs.count - 1 - states;
  TRM_REQUIRE(limit || condition, "has no trip count and no condition, so it would never end");
  TRM_REQUIRE(graph->inputs.count == FIRST_STATE + states, "its body has %d inputs, but needs %d",
              graph->inputs.count, FIRST_STATE + states);
  TRM_REQUIRE(stacks >= 0, "its body has %d outputs, but needs at least %d", graph->outputs.count,
              1 + states);
  trm_flow *body = body_of(task, 0, graph);
  trm_data *inputs = trm_data_new(FIRST_STATE + states),
           *outputs = trm_data_new(graph->outputs.count);
  trm_data **rows = TRM_NEW(trm_scratch(), trm_data *, stacks);
  for (int i = 0; i < stacks; i++) rows[i] = trm_data_new(0);
  for (int i = FIRST_STATE; i < inputs->count; i++) trm_hold(&inputs->at[i], task->inputs->at[i]);

  int64_t count = trm_only_element(limit, TRM_INT64, "trip count", (trm_scalar){.i = INT64_MAX}).i;
  bool goes_on = holds(condition);
  for (int64_t number = 0; goes_on && number < count; number++) {
    stop_if_asked(task->flow->runner);
    give_scalar(&inputs->at[NUMBER], &graph->inputs.at[NUMBER], TRM_INT64, number);
    give_scalar(&inputs->at[CONDITION], &graph->inputs.at[CONDITION], TRM_BOOL, true);
    trm_run_flow(body, task->values, inputs, outputs);
    goes_on = !condition || holds(outputs->at[0]);
    for (int i = 0; i < states; i++) trm_hold(&inputs->at[FIRST_STATE + i], outputs->at[1 + i]);
    for (int i = 0; i < stacks; i++) trm_data_add(rows[i], outputs->at[1 + states + i]);
  }
  for (int i = 0; i < states + stacks && i < task->outputs->count; i++) {
    if (i < states)
      trm_hold(&task->outputs->at[i], inputs->at[FIRST_STATE + i]);
    else
      stack_rows(&task->outputs->at[i], rows[i - states], &graph->outputs.at[1 + i].value);
  }
}

/* Inputs that are tensors go whole to every call of the body. */
static void run_sequence_map(trm_task *task) {
  const trm_onnx_graph *graph = trm_take_graph(&task->attrs, "body");
  int length = trm_input_of_kind(task, 0, TRM_VALUE_SEQUENCE)->value.count;
  TRM_REQUIRE(graph->inputs.count == task->inputs->count, "its body has %d inputs, but needs %d",
              graph->inputs.count, task->inputs->count);
  trm_flow *body = body_of(task, 0, graph);
  int count = graph->outputs.count;
  trm_data *inputs = trm_data_new(task->inputs->count), *outputs = trm_data_new(count);
  trm_data **mapped = TRM_NEW(trm_scratch(), trm_data *, count);
  for (int i = 0; i < count; i++) mapped[i] = trm_data_new(0);
  for (int item = 0; item < length; item++) {
    for (int i = 0; i < inputs->count; i++) {
      trm_datum *x = task->inputs->at[i];
      bool is_sequence = x && x->value.kind == TRM_VALUE_SEQUENCE;
      TRM_REQUIRE(!is_sequence || x->value.count == length, "maps sequences of lengths %d and %d",
                  length, x->value.count);
      trm_hold(&inputs->at[i], is_sequence ? trm_item(x, item) : x);
    }
    trm_run_flow(body, task->values, inputs, outputs);
    for (int i = 0; i < count; i++) trm_data_add(mapped[i], outputs->at[i]);
  }
  for (int i = 0; i < count && i < task->outputs->count; i++)
    trm_new_sequence(&task->outputs->at[i], mapped[i]->at, length);
}

const trm_interpreter trm_control_interpreters[] = {
    {"If", run_if},
    {"Loop", run_loop},
    {"SequenceMap", run_sequence_map},
    {0},
};
