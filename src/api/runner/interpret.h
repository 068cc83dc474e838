/* The nodes that a runner does itself, on values in the host's memory. */
#ifndef TRM_API_RUNNER_INTERPRET_H
#define TRM_API_RUNNER_INTERPRET_H

#include "api/runner/flow.h"

typedef struct trm_task {
  trm_flow *flow;
  trm_flow_node *node;
  const trm_data *values;     /* Of the flow, by name. */
  trm_node attrs;             /* For trm_take_int and its like. */
  trm_data *inputs, *outputs; /* There is room for TRM_SPARE_OUTPUTS, however few are asked for. */
} trm_task;

typedef struct trm_interpreter {
  const char *type;
  void (*run)(trm_task *task);
} trm_interpreter;

/* Each list ends in {0}. */
extern const trm_interpreter trm_control_interpreters[], trm_sequence_interpreters[],
    trm_selection_interpreters[];

void trm_interpret_call(trm_task *task);
void trm_suppress_boxes(trm_task *task);

/* NULL if it is left out. */
static inline trm_datum *trm_task_input(const trm_task *task, int index) {
  return index < task->inputs->count ? task->inputs->at[index] : NULL;
}

/* These raise unless the input is there, and is of that kind. */
trm_datum *trm_input_of_kind(const trm_task *task, int index, trm_value_kind kind);
static inline const trm_value *trm_tensor_input(const trm_task *task, int index) {
  return &trm_input_of_kind(task, index, TRM_VALUE_TENSOR)->value;
}

/* The one element of a tensor, as `dtype`; `fallback` for NULL. */
trm_scalar trm_only_element(const trm_datum *x, trm_dtype dtype, const char *role,
                            trm_scalar fallback);

#endif
