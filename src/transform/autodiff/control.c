/* The gradients of If and Repeat. Each runs the forward body again, inside its own. */
#include "transform/autodiff/backward.h"
#include "transform/functionalise.h"

static trm_builder new_body(const trm_builder *b, const char *name) {
  return (trm_builder){trm_graph_new(b->graph->module, name), b->source, false};
}

static trm_tensor *new_input(trm_builder *body, const trm_type *type) {
  return trm_tensor_new(body->graph, TRM_TENSOR_INPUT, NULL, type, NULL);
}

/* The body's input for a further argument, or NULL for none. */
static trm_tensor *pass_in(trm_builder *body, trm_tensors *arguments, trm_tensor *x) {
  if (!x) return NULL;
  TRM_PUSH(trm_scratch(), *arguments, x);
  return new_input(body, &x->type);
}

/* If. */

static int first_use(const trm_gradient *g, int index) {
  int first = 0;
  while (g->x[first] != g->x[index] || !g->wanted[first]) first++;
  return first;
}

/* Both branches give a gradient for each distinct argument of either. */
static trm_graph *gradient_branch(trm_backward *pass, const trm_op *op, const trm_gradient *g,
                                  int side, trm_tensors *arguments) {
  const trm_graph *forward = op->bodies[side];
  int first = 1 + (side ? op->bodies[0]->inputs.count : 0), count = forward->inputs.count;
  trm_builder b = new_body(&pass->b, "gradient branch");
  trm_gradient inner = {trm_tensors_new(count).at, NULL, trm_tensors_new(op->outputs.count).at,
                        g->wanted + first, trm_tensors_new(count).at};
  for (int i = 0; i < count; i++) inner.x[i] = pass_in(&b, arguments, g->x[first + i]);
  for (int i = 0; i < op->outputs.count; i++) inner.dy[i] = pass_in(&b, arguments, g->dy[i]);
  trm_backward_through(pass, &b, forward, &inner);
  trm_sum *sums = TRM_NEW(trm_scratch(), trm_sum, op->inputs.count);
  for (int i = 0; i < count; i++)
    if (inner.dx[i]) trm_sum_add(&b, &sums[first_use(g, first + i)], inner.dx[i]);
  for (int i = 0; i < op->inputs.count; i++)
    if (g->wanted[i] && first_use(g, i) == i)
      trm_graph_add_output(b.graph, trm_or_zeros(&b, trm_sum_total(&b, &sums[i]), g->x[i]));
  return b.graph;
}

void trm_differentiate_if(trm_backward *pass, const trm_op *op, const trm_gradient *g) {
  trm_tensors arguments = trm_tensors_new(1);
  arguments.at[0] = g->x[0];
  const trm_graph *yes = gradient_branch(pass, op, g, 0, &arguments);
  const trm_graph *no = gradient_branch(pass, op, g, 1, &arguments);
  trm_tensors results = trm_emit_many(
      &pass->b, "If", arguments,
      TRM_ATTRS(TRM_GRAPH("then_branch", yes), TRM_GRAPH("else_branch", no)), yes->outputs.count);
  for (int i = 0, next = 0; i < op->inputs.count; i++)
    if (g->wanted[i] && first_use(g, i) == i) g->dx[i] = results.at[next++];
}

/* Repeat. The backward loop needs what each forward iteration started from. With a count, a second
 * forward loop records that; with a condition there is no bound on the record's size, so each
 * backward iteration runs the forward loop up to its own place. */

enum { UNCOUNTED = -1 };

static trm_tensors close_loop(trm_builder *b, const trm_builder *body, trm_tensors arguments,
                              int64_t count) {
  trm_attrs attrs = TRM_ATTRS(TRM_GRAPH("body", body->graph), TRM_INT("count", count));
  attrs.count -= count == UNCOUNTED;
  return trm_emit_many(b, "Repeat", arguments, attrs, body->graph->outputs.count);
}

/* Passes the forward loop's arguments in, as the body's last inputs, and runs one iteration. Gives
 * the inputs for them. */
static trm_tensors iterate(trm_builder *body, const trm_op *op, trm_tensor *const *x,
                           trm_tensors *arguments, trm_tensors *out_results) {
  trm_tensors inputs = trm_tensors_new(op->inputs.count);
  trm_inlining io = {.inputs = trm_tensors_new(inputs.count)};
  for (int i = 0; i < inputs.count; i++)
    io.inputs.at[i] = inputs.at[i] = pass_in(body, arguments, x[i]);
  trm_functionalise(&(trm_builder){body->graph, body->source, .replays = true}, op->bodies[0], &io);
  trm_erase_unused(body->graph, 0, body->graph->ops.count, io.outputs);
  *out_results = io.outputs;
  return inputs;
}

static void add_outputs(trm_builder *body, trm_tensors tensors) {
  for (int i = 0; i < tensors.count; i++) trm_graph_add_output(body->graph, tensors.at[i]);
}

static trm_tensor *is_positive(trm_builder *b, trm_tensor *x) {
  return trm_binary(b, TRM_LT, trm_like(b, x, 0), x);
}

static trm_tensor *count_iterations(trm_builder *b, const trm_op *op, trm_tensor *const *x) {
  trm_builder body = new_body(b, "count iterations");
  trm_tensors arguments = {0}, results;
  pass_in(&body, &arguments, x[0]);
  trm_tensor *count = pass_in(&body, &arguments, trm_number(b, TRM_INT64, 0));
  iterate(&body, op, x, &arguments, &results);
  add_outputs(&body, TRM_LIST(results.at[0], trm_with(&body, TRM_ADD, count, 1)));
  add_outputs(&body, results);
  return close_loop(b, &body, arguments, UNCOUNTED).at[1];
}

/* The carried values after `count` iterations. */
static trm_tensor **advance(trm_builder *b, const trm_op *op, trm_tensor *const *x,
                            trm_tensor *count) {
  trm_builder body = new_body(b, "advance");
  trm_tensors arguments = {0}, results;
  pass_in(&body, &arguments, is_positive(b, count));
  trm_tensor *left = pass_in(&body, &arguments, count);
  iterate(&body, op, x, &arguments, &results);
  left = trm_with(&body, TRM_SUB, left, 1);
  add_outputs(&body, TRM_LIST(is_positive(&body, left), left));
  add_outputs(&body, results);
  return close_loop(b, &body, arguments, UNCOUNTED).at + 2;
}

static trm_type record_type(const trm_tensor *x, int64_t count) {
  return trm_type_of(x->type.dtype, TRM_DIMS(count, trm_elements(x)));
}

/* Replaces each of `records` that is `needed` with a row for each iteration's carried value. */
static void record(trm_builder *b, const trm_op *op, trm_tensor *const *x, int64_t count,
                   const bool *needed, trm_tensor **records) {
  trm_builder body = new_body(b, "record");
  trm_tensors arguments = {0}, results, rows = trm_tensors_new(op->outputs.count);
  trm_tensor *index = pass_in(&body, &arguments, trm_number(b, TRM_INT64, 0));
  for (int i = 0; i < rows.count; i++)
    if (needed[i]) rows.at[i] = pass_in(&body, &arguments, records[i]);
  trm_tensors inputs = iterate(&body, op, x, &arguments, &results);
  trm_graph_add_output(body.graph, trm_with(&body, TRM_ADD, index, 1));
  for (int i = 0; i < rows.count; i++) {
    if (!needed[i]) continue;
    trm_tensor *row = trm_reshape(&body, inputs.at[i], TRM_DIMS(1, trm_elements(inputs.at[i])));
    trm_graph_add_output(body.graph, trm_scatter(&body, rows.at[i], index, row, 0, TRM_SET));
  }
  add_outputs(&body, results);
  results = close_loop(b, &body, arguments, count);
  for (int i = 0, next = 1; i < rows.count; i++)
    if (needed[i]) records[i] = results.at[next++];
}

static bool is_read(const trm_graph *graph, const trm_tensor *x) {
  for (int i = 0; i < graph->ops.count; i++)
    for (int j = 0; j < graph->ops.at[i]->inputs.count; j++)
      if (graph->ops.at[i]->inputs.at[j] == x) return true;
  return false;
}

/* The backward loop's arguments: its condition, the iterations left, a gradient for each `wanted`
 * input of the forward loop, and then those inputs, or records of them. */
static void fill_backward_body(trm_backward *pass, trm_builder *body, const trm_op *op,
                               const bool *wanted, bool is_recorded) {
  int count = op->inputs.count, carried = op->outputs.count;
  trm_tensor **inputs = body->graph->inputs.at, **x = inputs + body->graph->inputs.count - count;
  trm_tensor *index = trm_with(body, TRM_SUB, inputs[1], 1);
  add_outputs(body, TRM_LIST(is_positive(body, index), index));
  trm_tensor **starts = is_recorded ? NULL : advance(body, op, x, index);
  trm_gradient g = {trm_tensors_new(count).at, NULL, trm_tensors_new(carried).at, wanted,
                    trm_tensors_new(count).at};
  for (int i = 0, next = 2; i < count; i++) {
    if (wanted[i]) (i < carried ? g.dy : g.dx)[i] = inputs[next++];
    g.x[i] = i >= carried ? x[i]
             : starts
                 ? starts[i]
                 : trm_reshape_as(body, trm_take(body, x[i], index, 0), &op->inputs.at[i]->type);
  }
  trm_backward_through(pass, body, op->bodies[0], &g);
  for (int i = 0; i < count; i++)
    if (wanted[i]) trm_graph_add_output(body->graph, trm_or_zeros(body, g.dx[i], g.x[i]));
  trm_erase_unused(body->graph, 0, 0, body->graph->outputs);
}

void trm_differentiate_repeat(trm_backward *pass, const trm_op *op, const trm_gradient *g) {
  trm_builder *b = &pass->b, body = new_body(b, "gradient loop");
  int64_t count = trm_attr_int(op, "count", UNCOUNTED);
  int carried = op->outputs.count;
  trm_tensor *left =
      count == UNCOUNTED ? count_iterations(b, op, g->x) : trm_number(b, TRM_INT64, (double)count);
  trm_tensors arguments = {0};
  pass_in(&body, &arguments, is_positive(b, left));
  pass_in(&body, &arguments, left);
  bool *wanted = TRM_NEW(trm_scratch(), bool, op->inputs.count);
  for (int i = 0; i < op->inputs.count; i++) {
    wanted[i] = i < carried ? trm_is_float(g->x[i]->type.dtype) : g->wanted[i];
    if (wanted[i])
      pass_in(&body, &arguments, trm_or_zeros(b, i < carried ? g->dy[i] : NULL, g->x[i]));
  }
  int first = arguments.count;
  for (int i = 0; i < op->inputs.count; i++) {
    trm_type type = record_type(g->x[i], TRM_MAX(count, 1));
    pass_in(&body, &arguments, i < carried && count != UNCOUNTED ? trm_full(b, &type, 0) : g->x[i]);
  }
  fill_backward_body(pass, &body, op, wanted, count != UNCOUNTED);
  bool *needed = TRM_NEW(trm_scratch(), bool, carried);
  for (int i = 0; i < carried; i++)
    needed[i] = is_read(body.graph, body.graph->inputs.at[first + i]);
  if (count != UNCOUNTED) record(b, op, g->x, count, needed, arguments.at + first);
  trm_tensors results = close_loop(b, &body, arguments, count);
  for (int i = 0, next = 2; i < op->inputs.count; i++)
    if (wanted[i]) g->dx[i] = results.at[next++];
}
