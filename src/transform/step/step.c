/* The step's outline: its variables, its loops and its forward pass. */
#include <string.h>

#include "base/table.h"
#include "transform/attention.h"
#include "transform/functionalise.h"
#include "transform/narrow.h"
#include "transform/step/stepper.h"

trm_tensor *trm_forward_tensor(const trm_stepper *s, trm_tensor_id id) {
  trm_tensor *x = trm_tensor_at(s->forward, id);
  TRM_REQUIRE(x->graph->id == TRM_MAIN_GRAPH, "tensor '%s' is in graph '%s', not in the main graph",
              x->name, x->graph->name);
  return x;
}

void trm_add_forward_pass(trm_stepper *s, trm_tensors watched, trm_tensors trained) {
  const trm_graph *main = s->forward->graphs.at[TRM_MAIN_GRAPH];
  trm_inlining io = {.inputs = trm_tensors_new(main->inputs.count),
                     .variables = {s->slots.at, s->forward->variables.count, 0},
                     .watched = watched};
  for (int i = 0; i < io.inputs.count; i++) {
    const trm_tensor *x = main->inputs.at[i];
    io.inputs.at[i] =
        trm_emit(&s->b, "HostLoad", TRM_NO_TENSORS,
                 TRM_ATTRS(TRM_STRING("stream", x->name), TRM_INT("dtype", x->type.dtype),
                           TRM_INTS("shape", x->type.rank, x->type.dims)));
  }
  int first = s->b.graph->ops.count;
  trm_functionalise(&s->b, main, &io);
  if (!s->options.optimizer) return;
  trm_tensors kept = {0};
  for (int i = 0; i < watched.count; i++) TRM_PUSH(trm_scratch(), kept, watched.at[i]);
  for (int i = 0; i < io.variables.count; i++) TRM_PUSH(trm_scratch(), kept, io.variables.at[i]);
  trm_recognise_attention(s->b.graph, first, kept, trained);
  trm_narrow(s->b.graph, first, kept, true);
}

static void add_inference_batch(trm_stepper *s) {
  trm_tensors values = trm_tensors_new(s->options.anchor_count);
  for (int i = 0; i < values.count; i++)
    values.at[i] = trm_forward_tensor(s, s->options.anchors[i].tensor);
  trm_add_forward_pass(s, values, TRM_NO_TENSORS);
  for (int i = 0; i < values.count; i++) trm_record_anchor(s, i, values.at[i]);
}

static void add_inference_round(trm_stepper *s) {
  trm_repeat(s, "micro-batch", s->options.accumulation, &s->micro_batch, add_inference_batch);
}

static void check_inputs(const trm_graph *main) {
  trm_table names = {.arena = trm_scratch()};
  for (int i = 0; i < main->inputs.count; i++) {
    const char *name = main->inputs.at[i]->name;
    void **seen = trm_table_slot(&names, name, strlen(name));
    TRM_REQUIRE(!*seen, "two inputs are named '%s', but each stream needs its own name", name);
    *seen = &names;
  }
}

static trm_step *new_step(trm_module *module, const trm_module *forward) {
  trm_step *step = TRM_NEW(&module->arena, trm_step, 1);
  size_t rows = (size_t)forward->tensors.count + 1;
  int(*slots)[TRM_ROLES] = trm_alloc(&module->arena, rows, sizeof *slots);
  memset(slots, TRM_NO_SLOT, rows * sizeof *slots);
  *step = (trm_step){module, forward->tensors.count, slots + 1, .settings = TRM_NONE};
  return step;
}

static void write_variables(trm_stepper *s) {
  trm_tensors variables = s->step->module->variables;
  /* One variable's new value may be another's old one, which must be read before any is written. */
  for (int i = 0; i < variables.count; i++)
    if (s->slots.at[i] != variables.at[i] && s->slots.at[i]->kind == TRM_TENSOR_VARIABLE)
      s->slots.at[i] = trm_emit(&s->b, "Identity", TRM_LIST(s->slots.at[i]), TRM_NO_ATTRS);
  for (int i = 0; i < variables.count; i++)
    if (s->slots.at[i] != variables.at[i])
      trm_add_op(&s->b, trm_op_def_find("Assign"), TRM_LIST(variables.at[i], s->slots.at[i]),
                 TRM_NO_ATTRS, 1, true);
}

static void build(trm_stepper *s) {
  trm_step_options *options = &s->options;
  TRM_REQUIRE(options->iterations >= 0 && options->accumulation >= 0 && options->replicas >= 0 &&
                  options->anchor_count >= 0,
              "the counts of iterations, micro-batches, replicas and anchors cannot be negative");
  options->iterations += !options->iterations;
  options->accumulation += !options->accumulation;
  options->replicas += !options->replicas;
  check_inputs(s->forward->graphs.at[TRM_MAIN_GRAPH]);
  for (int i = 0; i < s->forward->variables.count; i++) {
    const trm_tensor *x = s->forward->variables.at[i];
    s->step->slots[x->id][TRM_ROLE_VALUE] = trm_add_variable(s, x->name, &x->type, x->data);
  }
  if (options->optimizer) trm_begin_training(s);
  trm_begin_anchors(s);
  trm_repeat(s, "round", options->iterations, &s->round,
             options->optimizer ? trm_add_training_round : add_inference_round);
  trm_end_anchors(s);
  write_variables(s);
}

trm_status trm_step_create(trm_module *forward, const trm_step_options *options,
                           trm_module **out_module, const trm_step **out_step) {
  TRM_ENTER();
  static const trm_source source = {.type = "step"};
  trm_module *module = trm_module_new(trm_scratch());
  trm_module_share(forward, &module->arena);
  trm_stepper s = {.options = *options,
                   .forward = forward,
                   .step = new_step(module, forward),
                   .b = {module->graphs.at[TRM_MAIN_GRAPH], &source, false},
                   .round = TRM_NO_SLOT,
                   .micro_batch = TRM_NO_SLOT};
  build(&s);
  atomic_fetch_add(&module->owners, 1);
  *out_module = module;
  *out_step = s.step;
  return TRM_LEAVE();
}

trm_tensor_id trm_step_variable(const trm_step *step, trm_tensor_id tensor, trm_role role) {
  if (role >= TRM_ROLE_LOSS_SCALE) tensor = TRM_NONE;
  if (tensor < TRM_NONE || tensor >= step->tensor_count || (unsigned)role >= TRM_ROLES)
    return TRM_NONE;
  int slot = step->slots[tensor][role];
  const trm_tensors *variables = &step->module->variables;
  return slot == TRM_NO_SLOT || slot >= variables->count ? TRM_NONE : variables->at[slot]->id;
}
