/* tremula/autodiff.h. */
#include <tremula/autodiff.h>

#include "ir/sizes.h"
#include "transform/autodiff/backward.h"
#include "transform/functionalise.h"

typedef struct {
  trm_module *module;
  const trm_gradient_graph *known;
  int known_count, depth;
  TRM_VEC(trm_gradient_graph) made;
} job;

typedef struct {
  job *job;
  trm_graph *forward;
  trm_table values; /* From a forward tensor's id to its value in the gradient graph. */
} differentiator;

static trm_gradient_graph differentiate(job *r, trm_graph *forward, trm_tensors provided,
                                        trm_tensors required);

static int position_of(trm_tensors tensors, trm_tensor_id id) {
  for (int i = 0; i < tensors.count; i++)
    if (tensors.at[i]->id == id) return i;
  return -1;
}

static trm_tensors among(const trm_graph *graph, trm_tensors tensors, const char *kind,
                         const trm_tensor_id *ids, int count) {
  trm_tensors found = {0};
  for (int i = 0; i < count; i++) {
    trm_tensor *x = trm_tensor_at(graph->module, ids[i]);
    TRM_REQUIRE(position_of(tensors, x->id) >= 0, "tensor '%s' is not an %s of graph '%s'", x->name,
                kind, graph->name);
    TRM_PUSH(trm_scratch(), found, x);
  }
  return found;
}

/* Every tensor that a rule is shown becomes an input; those that none read are dropped later. */
static trm_tensor *saved_value(trm_backward *pass, trm_tensor *x) {
  differentiator *d = pass->context;
  trm_tensor **value = (trm_tensor **)trm_table_slot(&d->values, &x->id, sizeof x->id);
  trm_tensor_kind kind = x->data ? TRM_TENSOR_CONSTANT : TRM_TENSOR_INPUT;
  if (!*value && x->sizes) *value = trm_size_tensor(&pass->b, &x->type, x->sizes);
  if (!*value) *value = trm_tensor_new(pass->b.graph, kind, x->name, &x->type, x->data);
  return *value;
}

/* Calls. */

static trm_tensors floats_of(trm_tensors tensors) {
  trm_tensors floats = {0};
  for (int i = 0; i < tensors.count; i++)
    if (trm_is_float(tensors.at[i]->type.dtype) && position_of(floats, tensors.at[i]->id) < 0)
      TRM_PUSH(trm_scratch(), floats, tensors.at[i]);
  return floats;
}

static trm_gradient_graph gradient_of_callee(job *r, trm_graph *callee) {
  for (int i = 0; i < r->known_count; i++)
    if (r->known[i].forward == callee->id) return r->known[i];
  for (int i = 0; i < r->made.count; i++)
    if (r->made.at[i].forward == callee->id) return r->made.at[i];
  return differentiate(r, callee, floats_of(callee->outputs), floats_of(callee->inputs));
}

static trm_tensor *at_call_site(const trm_op *call, trm_tensor_id id) {
  const trm_graph *callee = call->bodies[0];
  int input = position_of(callee->inputs, id), output = position_of(callee->outputs, id);
  TRM_REQUIRE(input >= 0 || output >= 0, "tensor %d is no input or output of graph '%s'", id,
              callee->name);
  return input >= 0 ? call->inputs.at[input] : call->outputs.at[output];
}

static void differentiate_call(trm_backward *pass, const trm_op *op, const trm_gradient *g) {
  job *r = ((differentiator *)pass->context)->job;
  trm_graph *callee = op->bodies[0];
  int outputs = op->outputs.count;
  trm_gradient_graph info = gradient_of_callee(r, callee);
  trm_tensors provided =
      among(callee, callee->outputs, "output", info.provided, info.provided_count);
  among(callee, callee->inputs, "input", info.required, info.required_count);
  trm_sum *sums = TRM_NEW(trm_scratch(), trm_sum, provided.count);
  for (int i = 0; i < outputs; i++) {
    int at = position_of(provided, callee->outputs.at[i]->id);
    TRM_REQUIRE(!g->dy[i] || at >= 0, "the gradient graph of '%s' takes no gradient for output %d",
                callee->name, i);
    if (g->dy[i]) trm_sum_add(&pass->b, &sums[at], g->dy[i]);
  }
  trm_tensors arguments = {0};
  for (int i = 0; i < provided.count; i++)
    TRM_PUSH(trm_scratch(), arguments,
             trm_or_zeros(&pass->b, trm_sum_total(&pass->b, &sums[i]), provided.at[i]));
  for (int i = 0; i < info.saved_count; i++)
    TRM_PUSH(trm_scratch(), arguments, saved_value(pass, at_call_site(op, info.saved[i])));
  trm_tensors results = trm_emit_many(
      &pass->b, "Call", arguments,
      TRM_ATTRS(TRM_GRAPH("body", trm_graph_at(r->module, info.gradient))), info.required_count);
  for (int i = 0; i < results.count; i++)
    g->dx[position_of(callee->inputs, info.required[i])] = results.at[i];
}

/* Graphs that are run again as a whole. */

static bool writes_in_place(const trm_graph *graph, int depth) {
  for (int i = 0; depth < TRM_MAX_NESTING && i < graph->ops.count; i++) {
    const trm_op *op = graph->ops.at[i];
    if (op->erased) continue;
    if (op->in_place && !(op->def->flags & TRM_OP_VIEW)) return true;
    if (op->bodies[0] && trm_attr_ints(op, "modifies").count) return true;
    if (op->def == TRM_REPEAT_DEF && writes_in_place(op->bodies[0], depth + 1)) return true;
  }
  return false;
}

/* A branch or a loop body cannot gain outputs. */
static bool has_fixed_outputs(const trm_graph *graph) {
  const trm_ops *ops = &graph->module->ops;
  for (int i = 0; i < ops->count; i++) {
    const trm_op *op = ops->at[i];
    if (!op->erased && op->def != TRM_CALL_DEF &&
        (op->bodies[0] == graph || op->bodies[1] == graph))
      return true;
  }
  return false;
}

static bool is_handwritten(const trm_graph *gradient) {
  for (int i = 0; i < gradient->ops.count; i++)
    if (!gradient->ops.at[i]->source->is_gradient) return true;
  return false;
}

/* A graph that is run again is inlined, and would lose a gradient that its user wrote. */
static void refuse_lost_gradients(const job *r, const trm_graph *graph, bool is_replayed,
                                  int depth) {
  for (int i = 0; depth < TRM_MAX_NESTING && i < graph->ops.count; i++) {
    const trm_op *op = graph->ops.at[i];
    if (op->erased || (op->def == TRM_CALL_DEF && !is_replayed)) continue;
    for (int j = 0; j < TRM_COUNT(op->bodies) && op->bodies[j]; j++) {
      for (int k = 0; k < r->known_count; k++)
        if (r->known[k].forward == op->bodies[j]->id &&
            is_handwritten(trm_graph_at(r->module, r->known[k].gradient)))
          trm_raise(TRM_UNSUPPORTED,
                    "the given gradient of graph '%s' cannot be used in a branch, a loop or a "
                    "graph that writes in place",
                    op->bodies[j]->name);
      refuse_lost_gradients(r, op->bodies[j], true, depth + 1);
    }
  }
}

/* Adds the forward ops to the gradient graph. Gives the inputs that they change, and turns the
 * lists of forward tensors into their copies. */
static trm_tensors replay(trm_backward *pass, trm_tensors provided, trm_tensors required) {
  const trm_graph *forward = ((differentiator *)pass->context)->forward;
  trm_inlining io = {.inputs = trm_tensors_new(forward->inputs.count), .watched = provided};
  for (int i = 0; i < io.inputs.count; i++)
    io.inputs.at[i] = saved_value(pass, forward->inputs.at[i]);
  for (int i = 0; i < required.count; i++) required.at[i] = saved_value(pass, required.at[i]);
  trm_functionalise(&pass->b, forward, &io);
  trm_tensors changed = {0};
  for (int i = 0; i < io.inputs.count; i++)
    if (io.inputs.at[i] != saved_value(pass, forward->inputs.at[i]))
      TRM_PUSH(trm_scratch(), changed, forward->inputs.at[i]);
  pass->ops = trm_ops_since(pass->b.graph, 0);
  pass->value = NULL;
  return changed;
}

/* Saving tensors. */

/* The caller's argument may be changed too, so the value is copied before any op runs. */
static trm_tensor *first_value(trm_graph *forward, trm_tensor *input) {
  trm_builder b = {forward, NULL, false};
  trm_tensor *copy = trm_emit(&b, "Identity", TRM_LIST(input), TRM_NO_ATTRS);
  copy->name = input->name;
  for (int i = 0; i < forward->ops.count - 1; i++)
    TRM_PUSH(&forward->module->arena, forward->ops.at[i]->after, copy->producer);
  return copy;
}

static void expose(trm_graph *forward, trm_tensor *x) {
  if (x->kind == TRM_TENSOR_INPUT || position_of(forward->outputs, x->id) >= 0) return;
  trm_graph_add_output(forward, x);
  for (int i = 0; i < forward->module->ops.count; i++) {
    trm_op *call = forward->module->ops.at[i];
    if (!call->erased && call->bodies[0] == forward) trm_op_add_output(call, &x->type);
  }
}

static void mark(bool *is_read, trm_tensors tensors) {
  for (int i = 0; i < tensors.count; i++)
    if (tensors.at[i]) is_read[tensors.at[i]->index] = true;
}

/* Keeps the gradient graph's inputs that are read, in the order of the forward graph's tensors. */
static trm_tensors save(differentiator *d, trm_graph *gradient, int provided, trm_tensors changed) {
  bool *is_read = TRM_NEW(trm_scratch(), bool, gradient->tensors.count);
  for (int i = 0; i < gradient->ops.count; i++) mark(is_read, gradient->ops.at[i]->inputs);
  mark(is_read, gradient->outputs);
  gradient->inputs.count = provided;
  trm_tensors saved = {0};
  for (int i = 0, count = d->forward->tensors.count; i < count; i++) {
    trm_tensor *x = d->forward->tensors.at[i];
    trm_tensor *value = trm_table_find(&d->values, &x->id, sizeof x->id);
    if (!value) continue;
    value->erased = !is_read[value->index];
    if (value->erased || value->kind != TRM_TENSOR_INPUT) continue;
    if (position_of(changed, x->id) >= 0 && !has_fixed_outputs(d->forward))
      x = first_value(d->forward, x);
    gradient->inputs.at[gradient->inputs.count++] = value;
    expose(d->forward, x);
    TRM_PUSH(trm_scratch(), saved, x);
  }
  return saved;
}

static const trm_tensor_id *ids_of(trm_module *module, trm_tensors tensors) {
  trm_tensor_id *ids = TRM_NEW(&module->arena, trm_tensor_id, tensors.count);
  for (int i = 0; i < tensors.count; i++) ids[i] = tensors.at[i]->id;
  return ids;
}

static trm_gradient_graph differentiate(job *r, trm_graph *forward, trm_tensors provided,
                                        trm_tensors required) {
  static const trm_source source = {.type = "a graph", .is_gradient = true};
  TRM_REQUIRE(r->depth++ < TRM_MAX_NESTING, "subgraphs nest over %d deep, or one calls itself",
              TRM_MAX_NESTING);
  trm_graph *graph = trm_graph_new(r->module, trm_format(trm_scratch(), "%s_bwd", forward->name));
  trm_gradient_graph result = {forward->id,
                               graph->id,
                               ids_of(r->module, provided),
                               provided.count,
                               .required = ids_of(r->module, required),
                               required.count};
  differentiator d = {r, forward, {.arena = trm_scratch()}};
  trm_backward pass = {{graph, &source, false},
                       trm_graph_order(forward),
                       r->module,
                       saved_value,
                       .call_rule = differentiate_call,
                       .context = &d};
  for (int i = 0; i < provided.count; i++)
    trm_tensor_new(graph, TRM_TENSOR_INPUT, NULL, &provided.at[i]->type, NULL);
  bool is_replayed = writes_in_place(forward, 0) || has_fixed_outputs(forward);
  refuse_lost_gradients(r, forward, is_replayed, 0);
  trm_tensors changed = is_replayed ? replay(&pass, provided, required) : TRM_NO_TENSORS;
  int replayed = graph->ops.count;
  for (int i = 0; i < required.count; i++) trm_backward_want(&pass, required.at[i]);
  for (int i = 0; i < provided.count; i++)
    if (trm_is_float(provided.at[i]->type.dtype))
      trm_backward_seed(&pass, provided.at[i], graph->inputs.at[i]);
  trm_backward_run(&pass);
  for (int i = 0; i < required.count; i++) {
    trm_tensor *x = required.at[i], *dx = trm_or_zeros(&pass.b, trm_backward_gradient(&pass, x), x);
    if (!dx->producer || position_of(graph->outputs, dx->id) >= 0)
      dx = trm_emit(&pass.b, "Identity", TRM_LIST(dx), TRM_NO_ATTRS);
    trm_graph_add_output(graph, dx);
  }
  trm_erase_unused(graph, 0, replayed, graph->outputs);
  for (int i = 0; i < graph->ops.count; i++)
    if (!graph->ops.at[i]->source->is_gradient) graph->ops.at[i]->source = &source;
  trm_tensors saved = save(&d, graph, provided.count, changed);
  result.saved = ids_of(r->module, saved);
  result.saved_count = saved.count;
  TRM_PUSH(&r->module->arena, r->made, result);
  r->depth--;
  return result;
}

trm_status trm_graph_differentiate(trm_module *module, const trm_gradient_graph *request,
                                   const trm_gradient_graph *known, int known_count,
                                   const trm_gradient_graph **out_results, int *out_count) {
  TRM_ENTER();
  trm_use_symbols(module->symbols);
  job r = {module, known, known_count};
  trm_graph *graph = trm_graph_at(module, request->forward);
  TRM_REQUIRE(graph->id != TRM_MAIN_GRAPH, "only a subgraph can be differentiated");
  differentiate(&r, graph,
                among(graph, graph->outputs, "output", request->provided, request->provided_count),
                among(graph, graph->inputs, "input", request->required, request->required_count));
  *out_results = r.made.at;
  *out_count = r.made.count;
  return TRM_LEAVE();
}
