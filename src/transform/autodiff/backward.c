#include "transform/autodiff/backward.h"

#include "transform/functionalise.h"

typedef struct {
  trm_sum gradient;
  bool is_watched;
  bool is_active;             /* It varies smoothly with a wanted tensor. */
  const trm_op *first_reader; /* The last op that the backward pass reaches. */
  const trm_op *obstacle;     /* Why it is not active, though it depends on an active tensor. */
  trm_tensor *known;          /* In an expansion: the forward op's own result. */
} node;

static node *node_of(trm_backward *pass, const trm_tensor *x) {
  pass->nodes.arena = trm_scratch();
  node **slot = (node **)trm_table_slot(&pass->nodes, &x->id, sizeof x->id);
  if (!*slot) *slot = TRM_NEW(trm_scratch(), node, 1);
  return *slot;
}

void trm_backward_want(trm_backward *pass, trm_tensor *x) {
  node_of(pass, x)->is_active = trm_is_float(x->type.dtype);
}

void trm_backward_watch(trm_backward *pass, trm_tensor *x) { node_of(pass, x)->is_watched = true; }

void trm_backward_seed(trm_backward *pass, trm_tensor *y, trm_tensor *gradient) {
  TRM_ASSERT(trm_types_agree(&y->type, &gradient->type));
  trm_sum_add(&pass->b, &node_of(pass, y)->gradient, gradient);
}

trm_tensor *trm_backward_gradient(trm_backward *pass, trm_tensor *x) {
  return trm_sum_total(&pass->b, &node_of(pass, x)->gradient);
}

trm_tensor *trm_or_zeros(trm_builder *b, trm_tensor *gradient, const trm_tensor *x) {
  return gradient ? gradient : trm_full(b, &x->type, 0);
}

static void mark_active(trm_backward *pass, const trm_op *op) {
  bool varies = false, stops = op->def->flags & TRM_OP_STOPS_GRADIENT;
  const trm_op *obstacle = NULL;
  for (int i = 0; i < op->inputs.count; i++) {
    if (!op->inputs.at[i]) continue;
    node *input = node_of(pass, op->inputs.at[i]);
    if (!input->first_reader) input->first_reader = op;
    varies |= input->is_active;
    if (input->obstacle) obstacle = input->obstacle;
  }
  for (int i = 0; i < op->outputs.count; i++) {
    node *output = node_of(pass, op->outputs.at[i]);
    bool is_float = trm_is_float(op->outputs.at[i]->type.dtype);
    output->is_active |= varies && is_float && !stops;
    if (!output->is_active) output->obstacle = varies && !is_float ? op : obstacle;
  }
}

void trm_backward_require_path(trm_backward *pass, trm_tensor *y) {
  const trm_op *obstacle = node_of(pass, y)->obstacle;
  if (!obstacle) return;
  trm_context_push(&(trm_context){trm_describe_source, obstacle->source, NULL});
  trm_raise(TRM_INVALID, "is not differentiable, so no gradient reaches a weight from the loss");
}

static trm_tensor *known_value(trm_backward *pass, trm_tensor *x) {
  trm_tensor *known = node_of(pass, x)->known;
  return known ? known : x;
}

/* Differentiates the ops since `first`, which made `results` from `operands`. */
static void through_replay(const trm_backward *outer, trm_builder *b, int first, int operands,
                           trm_tensors results, const trm_gradient *g) {
  trm_backward pass = {*b, trm_ops_since(b->graph, first), outer->custom_graphs, known_value};
  int replayed = b->graph->ops.count;
  for (int i = 0; i < operands; i++) {
    if (!g->wanted[i]) continue;
    trm_backward_want(&pass, g->x[i]);
    if (g->dx[i]) trm_backward_seed(&pass, g->x[i], g->dx[i]);
  }
  for (int i = 0; i < results.count; i++) {
    const trm_op *producer = results.at[i]->producer;
    if (g->y && producer && pass.ops.count && producer->id >= pass.ops.at[0]->id)
      node_of(&pass, results.at[i])->known = g->y[i];
    if (g->dy[i]) trm_backward_seed(&pass, results.at[i], g->dy[i]);
  }
  trm_backward_run(&pass);
  for (int i = 0; i < operands; i++) {
    if (!g->wanted[i]) continue;
    g->dx[i] = trm_backward_gradient(&pass, g->x[i]);
    node_of(&pass, g->x[i])->gradient = (trm_sum){0}; /* An operand may come twice. */
  }
  trm_erase_unused(b->graph, first, replayed, (trm_tensors){g->dx, operands, 0});
}

static trm_tensors inline_graph(trm_builder *b, const trm_graph *body, trm_tensor *const *inputs) {
  trm_inlining io = {.inputs = trm_tensors_new(body->inputs.count)};
  for (int i = 0; i < io.inputs.count; i++) io.inputs.at[i] = inputs[i];
  trm_functionalise(b, body, &io);
  return io.outputs;
}

void trm_backward_through(const trm_backward *outer, trm_builder *b, const trm_graph *body,
                          const trm_gradient *g) {
  int first = b->graph->ops.count;
  trm_tensors results =
      inline_graph(&(trm_builder){b->graph, b->source, .replays = true}, body, g->x);
  through_replay(outer, b, first, body->inputs.count, results, g);
}

static void differentiate_expansion(trm_backward *pass, const trm_op *op, const trm_gradient *g) {
  int first = pass->b.graph->ops.count;
  trm_tensors results = trm_expand(&pass->b, op, (trm_tensors){g->x, op->inputs.count, 0});
  through_replay(pass, &pass->b, first, op->inputs.count, results, g);
}

static void differentiate_call(trm_backward *pass, const trm_op *op, const trm_gradient *g) {
  trm_backward_through(pass, &pass->b, op->bodies[0], g);
}

static void differentiate_custom(trm_backward *pass, const trm_op *op, const trm_gradient *g) {
  const trm_graph *body =
      trm_graph_at(pass->custom_graphs, (trm_graph_id)trm_attr_int(op, "graph", TRM_NONE));
  int results = op->outputs.count, operands = body->outputs.count;
  TRM_REQUIRE(body->inputs.count >= results && body->inputs.count + operands == op->inputs.count,
              "the inputs and outputs of graph '%s' do not match the op's", body->name);
  trm_tensors arguments = trm_tensors_new(body->inputs.count);
  for (int i = 0; i < arguments.count; i++) {
    arguments.at[i] = i < results ? trm_or_zeros(&pass->b, g->dy[i], g->y[i]) : g->x[operands + i];
    TRM_REQUIRE(trm_types_agree(&arguments.at[i]->type, &body->inputs.at[i]->type),
                "input %d of graph '%s' must be %s", i, body->name,
                trm_show(&arguments.at[i]->type).text);
  }
  trm_tensors gradients = inline_graph(&pass->b, body, arguments.at);
  for (int i = 0; i < operands; i++) g->dx[results + i] = gradients.at[i];
}

static void apply_rule(trm_backward *pass, const trm_op *op, const trm_gradient *g) {
  const trm_op_def *def = op->def;
  /* The forward op has fixed the sizes that it takes no symbols for. */
  for (int i = 0; def->gradient && !trm_takes_symbols(def) && i < op->inputs.count; i++)
    if (g->x[i]) g->x[i] = trm_fix_axes(&pass->b, g->x[i], ~0U);
  if (def->gradient)
    def->gradient(&pass->b, op, g);
  else if (def == TRM_CALL_DEF)
    (pass->call_rule ? pass->call_rule : differentiate_call)(pass, op, g);
  else if (def == TRM_IF_DEF)
    trm_differentiate_if(pass, op, g);
  else if (def == TRM_REPEAT_DEF)
    trm_differentiate_repeat(pass, op, g);
  else if (def == trm_op_def_find("WithGradient"))
    differentiate_custom(pass, op, g);
  else if (def->expand)
    differentiate_expansion(pass, op, g);
  else
    trm_raise(TRM_UNSUPPORTED, "%s is not differentiable", def->name);
}

/* Rules may look at the optional inputs and outputs that an op omits. */
static int with_omitted(trm_tensors tensors) { return tensors.count + TRM_SPARE_OUTPUTS; }

static trm_tensor **values_of(trm_backward *pass, trm_tensors tensors) {
  trm_tensors values = trm_tensors_new(with_omitted(tensors));
  for (int i = 0; i < tensors.count; i++)
    if (tensors.at[i])
      values.at[i] = pass->value ? pass->value(pass, tensors.at[i]) : tensors.at[i];
  return values.at;
}

static bool needs_gradient(trm_backward *pass, const trm_op *op, bool *wanted) {
  bool is_wanted = false, is_reached = false;
  for (int i = 0; i < op->inputs.count; i++) {
    wanted[i] = op->inputs.at[i] && node_of(pass, op->inputs.at[i])->is_active;
    is_wanted |= wanted[i];
  }
  for (int i = 0; i < op->outputs.count; i++) {
    const node *output = node_of(pass, op->outputs.at[i]);
    is_reached |= output->is_active && (output->gradient.total || output->gradient.parts.count);
  }
  return is_wanted && is_reached && !(op->def->flags & TRM_OP_STOPS_GRADIENT);
}

static const trm_source *gradient_source(trm_module *module, const trm_source *forward) {
  if (forward->is_gradient) return forward;
  trm_source *source = trm_copy(&module->arena, forward, sizeof *forward);
  source->is_gradient = true;
  return source;
}

static void differentiate(trm_backward *pass, const trm_op *op) {
  bool *wanted = TRM_NEW(trm_scratch(), bool, with_omitted(op->inputs));
  if (!needs_gradient(pass, op, wanted)) return;
  const trm_source *outer = pass->b.source;
  pass->b.source = gradient_source(pass->b.graph->module, op->source);
  trm_context context = {trm_describe_source, pass->b.source, NULL};
  if (pass->b.source != outer) trm_context_push(&context);
  trm_gradient g = {values_of(pass, op->inputs), values_of(pass, op->outputs),
                    trm_tensors_new(with_omitted(op->outputs)).at, wanted,
                    trm_tensors_new(with_omitted(op->inputs)).at};
  for (int i = 0; i < op->outputs.count; i++)
    if (node_of(pass, op->outputs.at[i])->is_active)
      g.dy[i] = trm_backward_gradient(pass, op->outputs.at[i]);
  apply_rule(pass, op, &g);
  for (int i = 0; i < op->inputs.count; i++) {
    if (!wanted[i] || !g.dx[i]) continue;
    TRM_REQUIRE(trm_types_agree(&g.dx[i]->type, &g.x[i]->type),
                "gives %s for input %d, which is %s", trm_show(&g.dx[i]->type).text, i,
                trm_show(&g.x[i]->type).text);
    trm_backward_seed(pass, op->inputs.at[i], g.dx[i]);
  }
  if (pass->b.source != outer) trm_context_pop(&context);
  pass->b.source = outer;
}

void trm_backward_run(trm_backward *pass) {
  for (int i = 0; i < pass->ops.count; i++) mark_active(pass, pass->ops.at[i]);
  for (int i = pass->ops.count; i--;) {
    const trm_op *op = pass->ops.at[i];
    differentiate(pass, op);
    for (int j = 0; pass->on_complete && j < op->inputs.count; j++) {
      node *input = op->inputs.at[j] ? node_of(pass, op->inputs.at[j]) : NULL;
      if (!input || !input->is_watched || input->first_reader != op) continue;
      input->first_reader = NULL;
      pass->on_complete(pass, op->inputs.at[j]);
    }
  }
}
