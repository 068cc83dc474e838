/* Slots, and the loops that carry them. */
#include "transform/step/stepper.h"

int trm_add_slot(trm_stepper *s, trm_tensor *value) {
  TRM_PUSH(trm_scratch(), s->slots, value);
  return s->slots.count - 1;
}

int trm_add_variable(trm_stepper *s, const char *name, const trm_type *type, const void *data) {
  TRM_ASSERT(s->slots.count == s->step->module->variables.count);
  return trm_add_slot(s, trm_tensor_new(s->b.graph, TRM_TENSOR_VARIABLE, name, type, data));
}

static trm_tensors copy_of(trm_tensors tensors) {
  size_t bytes = (size_t)tensors.count * sizeof(trm_tensor *);
  return (trm_tensors){trm_copy(trm_scratch(), tensors.at, bytes), tensors.count, tensors.count};
}

/* Only the slots that the body changed are carried, so that work on the others can be hoisted. */
static void close_loop(trm_stepper *s, trm_graph *graph, int count, trm_tensors before) {
  trm_tensors parameters = copy_of(graph->inputs), arguments = trm_tensors_new(before.count);
  int *slot_at = TRM_NEW(trm_scratch(), int, before.count), next = 0;
  for (int carrying = 1; carrying >= 0; carrying--) {
    for (int i = 0; i < before.count; i++) {
      if ((s->slots.at[i] != parameters.at[i]) != carrying) continue;
      if (carrying) trm_graph_add_output(graph, s->slots.at[i]);
      graph->inputs.at[next] = parameters.at[i];
      arguments.at[next] = before.at[i];
      slot_at[next++] = i;
    }
  }
  trm_tensors results = trm_emit_many(&s->b, "Repeat", arguments,
                                      TRM_ATTRS(TRM_GRAPH("body", graph), TRM_INT("count", count)),
                                      graph->outputs.count);
  s->slots = before;
  for (int i = 0; i < results.count; i++) s->slots.at[slot_at[i]] = results.at[i];
}

void trm_repeat(trm_stepper *s, const char *name, int count, int *counter,
                void (*body)(trm_stepper *)) {
  if (count == 1) {
    body(s);
    return;
  }
  *counter = trm_add_slot(s, trm_number(&s->b, TRM_INT32, 0));
  trm_builder outer = s->b;
  trm_tensors before = copy_of(s->slots);
  trm_graph *graph = s->b.graph = trm_graph_new(outer.graph->module, name);
  for (int i = 0; i < before.count; i++)
    s->slots.at[i] =
        trm_tensor_new(graph, TRM_TENSOR_INPUT, before.at[i]->name, &before.at[i]->type, NULL);
  body(s);
  s->slots.at[*counter] = trm_with(&s->b, TRM_ADD, s->slots.at[*counter], 1);
  s->b = outer;
  close_loop(s, graph, count, before);
  *counter = TRM_NO_SLOT;
}
