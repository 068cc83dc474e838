/* Loop, and the iterations of other ops. Each becomes a Repeat if it can. Where shapes change from
 * one iteration to the next, or depend on its number, it is unrolled instead. */
#include <inttypes.h>

#include "ir/sizes.h"
#include "onnx/import.h"

enum { UNBOUNDED = -1, MAX_UNROLLED = 4096, MOST_WORTH_UNROLLING = 8 };

typedef struct {
  trm_node *node;
  const trm_onnx_graph *body;
  bool is_loop; /* The body takes the iteration's number, and takes and gives a condition. */
  trm_tensor *limit, *condition; /* Scalars; either may be NULL. */
  trm_tensors states;
  trm_tensors scanned; /* Cut along their first axes. */
  int stack_count;
} loop;

/* What one iteration gives. */
typedef struct {
  trm_tensor *condition;
  trm_tensors states, slices;
} step;

static trm_tensors part(trm_tensors list, int from, int to) {
  return (trm_tensors){list.at + from, to - from, 0};
}

static trm_tensor *integer(trm_builder *b, int64_t value) {
  return trm_size_scalar(b, TRM_INT64, value);
}

static trm_tensor *scalar(trm_builder *b, trm_tensor *x, trm_dtype dtype, const char *role) {
  if (!x) return NULL;
  TRM_REQUIRE(trm_elements(x) == 1, "the %s must have one element, but is %s", role,
              trm_show(&x->type).text);
  return trm_emit_cast(b, trm_emit_reshape(b, x, 0, NULL), dtype);
}

static bool is_known_as(const trm_tensor *flag, bool value) {
  return trm_is_known(flag) && trm_load(TRM_BOOL, flag->data, 0).i == value;
}

static trm_size known_limit(const loop *l) {
  if (l->limit && l->limit->sizes) return trm_size_max(l->limit->sizes[0], 0);
  if (!l->limit || !trm_is_known(l->limit)) return UNBOUNDED;
  return TRM_MAX(trm_known_sizes(l->limit, "").at[0], 0);
}

/* Bodies declare these scalars in several ways. */
static trm_tensor *as_declared(trm_builder *b, trm_tensor *x, const trm_onnx_graph *body,
                               int index) {
  const trm_type *declared = &body->inputs.at[index].value.type;
  if (declared->rank == 1) x = trm_emit_reshape(b, x, TRM_DIMS(1));
  return declared->dtype == TRM_INT32 ? trm_emit_cast(b, x, TRM_INT32) : x;
}

static step import_step(const loop *l, trm_scope *scope, trm_tensor *index, trm_tensors states,
                        trm_tensors scanned) {
  trm_builder b = {scope->graph, l->node->b->source, false};
  trm_tensors inputs = trm_join(states, scanned);
  for (int i = states.count; i < inputs.count; i++)
    inputs.at[i] = trm_emit_binary(&b, "Gather", inputs.at[i], index);
  if (l->is_loop) {
    /* The body runs only while the condition holds. */
    trm_tensor *holds = as_declared(&b, trm_number(&b, TRM_BOOL, 1), l->body, 1);
    inputs = trm_join(TRM_LIST(as_declared(&b, index, l->body, 0), holds), inputs);
  }
  trm_tensors outputs = trm_import_body(l->node->import, scope, l->body, inputs);
  int first = l->is_loop, last = first + states.count;
  return (step){l->condition ? scalar(&b, outputs.at[0], TRM_BOOL, "condition") : NULL,
                part(outputs, first, last), part(outputs, last, outputs.count)};
}

static trm_tensor *with_first_axis(trm_builder *b, trm_tensor *x) {
  return trm_emit_binary(b, "Unsqueeze", x, trm_int_vector(b, TRM_DIMS(0)));
}

trm_tensor *trm_emit_stack(trm_builder *b, trm_tensors slices) {
  trm_tensors rows = trm_tensors_new(slices.count);
  for (int i = 0; i < rows.count; i++) rows.at[i] = with_first_axis(b, slices.at[i]);
  return trm_emit(b, "Concat", rows, TRM_ATTRS(TRM_INT("axis", 0)));
}

static trm_tensors parameters_for(trm_graph *graph, trm_tensors arguments) {
  trm_tensors parameters = trm_tensors_new(arguments.count);
  for (int i = 0; i < arguments.count; i++)
    parameters.at[i] = trm_tensor_new(graph, TRM_TENSOR_INPUT, NULL, &arguments.at[i]->type, NULL);
  return parameters;
}

/* The inputs of a Repeat whose values its body gives anew. */
typedef struct {
  trm_tensors arguments, parameters, results;
} carries;

static void carry(carries *c, trm_tensor *argument, trm_tensor *parameter, trm_tensor *result) {
  TRM_PUSH(trm_scratch(), c->arguments, argument);
  TRM_PUSH(trm_scratch(), c->parameters, parameter);
  TRM_PUSH(trm_scratch(), c->results, result);
}

static trm_tensor *goes_on(trm_builder *b, trm_tensor *condition, trm_tensor *index,
                           trm_tensor *limit) {
  trm_tensor *is_early = limit ? trm_emit_binary(b, "Less", index, limit) : NULL;
  return is_early && condition ? trm_emit_binary(b, "And", is_early, condition)
                               : (is_early ? is_early : condition);
}

static void carry_states(const loop *l, carries *c, trm_tensors parameters, trm_tensors results) {
  for (int i = 0; i < parameters.count; i++) {
    const trm_type *before = &parameters.at[i]->type, *after = &results.at[i]->type;
    if (!trm_types_agree(before, after))
      trm_raise(TRM_UNSUPPORTED, "carried value %d changes from %s to %s in one iteration", i,
                trm_show(before).text, trm_show(after).text);
    carry(c, l->states.at[i], parameters.at[i], results.at[i]);
  }
}

/* Each iteration writes its slice into a tensor of the final size. */
static void carry_stack(const loop *l, carries *c, trm_builder *inner, trm_tensor *index,
                        trm_tensor *slice) {
  trm_tensor *row = with_first_axis(inner, slice);
  trm_type type = row->type;
  type.dims[0] = known_limit(l);
  trm_tensor *zeros = trm_emit_zeros(l->node->b, &type);
  trm_tensor *before = parameters_for(inner->graph, TRM_LIST(zeros)).at[0];
  trm_tensor *at = trm_emit_reshape(inner, index, TRM_DIMS(1, 1));
  carry(c, zeros, before, trm_emit(inner, "ScatterND", TRM_LIST(before, at, row), TRM_NO_ATTRS));
}

static trm_tensors roll(const loop *l) {
  trm_node *n = l->node;
  trm_graph *graph = trm_graph_new(n->b->graph->module, l->body->name);
  trm_builder inner = {graph, n->b->source, false};
  trm_scope *scope = trm_scope_below(n, graph);
  trm_tensor *zero = integer(n->b, 0), *index = parameters_for(graph, TRM_LIST(zero)).at[0];
  trm_tensors states = parameters_for(graph, l->states), fixed = l->scanned;
  trm_tensors fixed_inside = parameters_for(graph, fixed);
  int first_capture = graph->inputs.count;
  step s = import_step(l, scope, index, states, fixed_inside);
  fixed = trm_join(fixed, scope->captured);
  fixed_inside = trm_join(fixed_inside, part(graph->inputs, first_capture, graph->inputs.count));

  int64_t count = known_limit(l);
  if (l->condition && !(is_known_as(l->condition, true) && is_known_as(s.condition, true)) && count)
    count = UNBOUNDED;
  if (count == UNBOUNDED && l->stack_count)
    trm_raise(TRM_UNSUPPORTED, "stacks outputs over a number of iterations that depends on data");
  carries c = {0};
  trm_tensor *next = trm_emit_binary(&inner, "Add", index, integer(&inner, 1));
  if (count == UNBOUNDED) {
    trm_tensor *limit = l->limit ? parameters_for(graph, TRM_LIST(l->limit)).at[0] : NULL;
    fixed = trm_join(fixed, (trm_tensors){(trm_tensor *[]){l->limit}, limit != NULL, 0});
    fixed_inside = trm_join(fixed_inside, (trm_tensors){&limit, limit != NULL, 0});
    trm_tensor *starts = goes_on(n->b, l->condition, zero, l->limit);
    carry(&c, starts, parameters_for(graph, TRM_LIST(starts)).at[0],
          goes_on(&inner, s.condition, next, limit));
  }
  carry(&c, zero, index, next);
  int first_result = c.results.count;
  carry_states(l, &c, states, s.states);
  for (int i = 0; i < l->stack_count; i++) carry_stack(l, &c, &inner, index, s.slices.at[i]);

  trm_tensors parameters = trm_join(c.parameters, fixed_inside);
  for (int i = 0; i < parameters.count; i++) graph->inputs.at[i] = parameters.at[i];
  for (int i = 0; i < c.results.count; i++) trm_graph_add_output(graph, c.results.at[i]);
  trm_attrs attrs = TRM_ATTRS(TRM_GRAPH("body", graph), TRM_INT("count", count));
  attrs.count -= count == UNBOUNDED;
  trm_tensors outputs = trm_emit_control(n, "Repeat", trm_join(c.arguments, fixed), parameters,
                                         attrs, c.results.count);
  return part(outputs, first_result, outputs.count);
}

/* The list lives in the module, so it outlasts this call's scratch memory. */
static trm_status try_to_roll(const loop *l, trm_tensors *out) {
  TRM_ENTER();
  *out = roll(l);
  return TRM_LEAVE();
}

/* False if the number of iterations turns out to be unknown. */
static bool unroll(const loop *l, trm_tensors *out) {
  trm_node *n = l->node;
  int64_t count = known_limit(l);
  if (l->limit && count == UNBOUNDED) return false;
  /* A runner compiles the body once for all iterations. */
  if (n->import->can_defer && l->is_loop && (!l->limit || count > MOST_WORTH_UNROLLING))
    return false;
  count = trm_size_fix(count);

  step s = {l->condition, l->states, TRM_NO_TENSORS};
  trm_tensors *slices = TRM_NEW(trm_scratch(), trm_tensors, l->stack_count);
  for (int64_t i = 0; i != count && !(s.condition && is_known_as(s.condition, false)); i++) {
    if (s.condition && !trm_is_known(s.condition)) return false;
    if (i == MAX_UNROLLED)
      trm_raise(TRM_UNSUPPORTED, "must be unrolled, but is over the limit of %d iterations",
                MAX_UNROLLED);
    s = import_step(l, trm_scope_below(n, n->b->graph), integer(n->b, i), s.states, l->scanned);
    for (int j = 0; j < l->stack_count; j++) TRM_PUSH(trm_scratch(), slices[j], s.slices.at[j]);
  }
  if (l->stack_count && !slices[0].count) return false;
  *out = trm_join(s.states, trm_tensors_new(l->stack_count));
  for (int j = 0; j < l->stack_count; j++)
    out->at[s.states.count + j] = trm_emit_stack(n->b, slices[j]);
  return true;
}

static void free_status(void *holder) { trm_status_free(*(trm_status *)holder); }

/* The final states, then the stacks. */
static trm_tensors import_iterations(loop *l) {
  const trm_onnx_graph *body = l->body;
  int expected = 2 * l->is_loop + l->states.count + l->scanned.count;
  TRM_REQUIRE(body->inputs.count == expected, "its body has %d inputs, but needs %d",
              body->inputs.count, expected);
  l->stack_count = body->outputs.count - l->is_loop - l->states.count;
  TRM_REQUIRE(l->stack_count >= 0, "its body has %d outputs, but needs at least %d",
              body->outputs.count, l->is_loop + l->states.count);
  trm_status *failure = TRM_NEW(trm_scratch(), trm_status, 1);
  trm_arena_defer(trm_scratch(), free_status, failure);
  int depth = l->node->import->depth;
  trm_tensors outputs = {0};
  *failure = try_to_roll(l, &outputs);
  l->node->import->depth = depth;
  if (*failure && !(trm_status_code(*failure) == TRM_UNSUPPORTED && unroll(l, &outputs))) {
    l->node->import->must_defer |= l->is_loop;
    trm_status reason = *failure;
    *failure = NULL;
    trm_propagate(reason);
  }
  return trm_join(outputs, TRM_NO_TENSORS);
}

void trm_import_loop(trm_node *n) {
  loop l = {n, trm_take_graph(n, "body"), .is_loop = true, .states = trm_operands_from(n, 2)};
  l.limit = scalar(n->b, trm_optional_operand(n, 0), TRM_INT64, "trip count");
  l.condition = scalar(n->b, trm_optional_operand(n, 1), TRM_BOOL, "condition");
  TRM_REQUIRE(l.limit || l.condition, "has no trip count and no condition, so it would never end");
  trm_finish_node(n, import_iterations(&l));
}

trm_tensors trm_import_rows(trm_node *n, const trm_onnx_graph *body, trm_tensors states,
                            trm_tensors scanned) {
  trm_tensor *count = integer(n->b, scanned.at[0]->type.dims[0]);
  loop l = {n, body, .limit = count, .states = states, .scanned = scanned};
  return import_iterations(&l);
}
