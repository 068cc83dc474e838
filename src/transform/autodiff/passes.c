/* A forward pass and its backward pass as one program, with a pause between them. */
#include <stdio.h>
#include <tremula/autodiff.h>

#include "transform/attention.h"
#include "transform/autodiff/backward.h"
#include "transform/functionalise.h"
#include "transform/narrow.h"

typedef struct {
  char text[32];
} stream_name;

static stream_name name_of(const char *role, int position) {
  stream_name name;
  snprintf(name.text, sizeof name.text, "%s/%d", role, position);
  return name;
}

static trm_tensor *listed(trm_tensors ends, int position, const char *role) {
  TRM_REQUIRE(position >= 0 && position < ends.count, "the graph has no %s %d", role, position);
  TRM_REQUIRE(trm_is_float(ends.at[position]->type.dtype), "%s %d is %s, so it has no gradient",
              role, position, trm_show(&ends.at[position]->type).text);
  return ends.at[position];
}

/* The context is a flag for each input, which says that its gradient is still to be stored. */
static void store_gradient(trm_backward *pass, trm_tensor *x) {
  bool *is_due = pass->context;
  trm_tensor *gradient = is_due[x->index] ? trm_backward_gradient(pass, x) : NULL;
  is_due[x->index] = false;
  if (gradient) trm_host_store(&pass->b, name_of("gradient", x->index).text, gradient);
}

/* Gives its outputs. The inputs are the graph's first tensors, so their indices are positions. */
static trm_tensors add_forward_pass(trm_builder *b, const trm_module *forward,
                                    const int32_t *required, int required_count) {
  const trm_graph *main = forward->graphs.at[TRM_MAIN_GRAPH];
  TRM_REQUIRE(!forward->variables.count, "'%s' must be an input, not a variable",
              forward->variables.at[0]->name);
  trm_inlining io = {.inputs = trm_tensors_new(main->inputs.count)};
  for (int i = 0; i < io.inputs.count; i++) {
    const trm_tensor *x = main->inputs.at[i];
    io.inputs.at[i] = trm_tensor_new(b->graph, TRM_TENSOR_INPUT, x->name, &x->type, NULL);
  }
  trm_tensors trained = trm_tensors_new(required_count);
  for (int i = 0; i < required_count; i++) trained.at[i] = listed(io.inputs, required[i], "input");
  trm_functionalise(b, main, &io);
  trm_recognise_attention(b->graph, 0, io.outputs, trained);
  trm_narrow(b->graph, 0, io.outputs, true);
  return io.outputs;
}

trm_status trm_passes_create(trm_module *forward, const int32_t *provided, int provided_count,
                             const int32_t *required, int required_count, trm_module **out_module) {
  TRM_ENTER();
  static const trm_source output = {.type = "output"},
                          gradient = {.type = "output", .is_gradient = true};
  trm_module *module = trm_module_new(trm_scratch());
  trm_module_share(forward, &module->arena);
  trm_use_symbols(module->symbols = forward->symbols);
  trm_graph *graph = module->graphs.at[TRM_MAIN_GRAPH];
  trm_builder b = {graph, &output, false};
  trm_tensors results = add_forward_pass(&b, forward, required, required_count);
  bool *is_due = TRM_NEW(trm_scratch(), bool, graph->inputs.count);
  trm_backward pass = {.b = {graph, &gradient, false},
                       .ops = trm_ops_since(b.graph, 0),
                       .custom_graphs = forward,
                       .on_complete = store_gradient,
                       .context = is_due};
  for (int i = 0; i < pass.ops.count; i++) trm_pass_seeds_in(pass.ops.at[i]);
  for (int i = 0; i < results.count; i++)
    trm_host_store(&b, name_of("result", i).text, results.at[i]);
  trm_add_primitive(&b, &trm_pause_def, TRM_NO_TENSORS, NULL, 0, NULL);

  for (int i = 0; i < provided_count; i++) {
    trm_tensor *y = listed(results, provided[i], "output");
    trm_backward_seed(&pass, y,
                      trm_host_load(&pass.b, name_of("cotangent", provided[i]).text, &y->type));
  }
  for (int i = 0; i < required_count; i++) {
    trm_tensor *x = graph->inputs.at[required[i]];
    is_due[required[i]] = true;
    trm_backward_want(&pass, x);
    trm_backward_watch(&pass, x);
  }
  trm_backward_run(&pass);
  for (int i = 0; i < graph->inputs.count; i++) store_gradient(&pass, graph->inputs.at[i]);
  atomic_fetch_add(&module->owners, 1);
  *out_module = module;
  return TRM_LEAVE();
}
