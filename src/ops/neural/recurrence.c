#include "ops/neural/recurrence.h"

#include "ops/primitive/gradients.h"
#include "ops/primitive/sum.h"

/* A Repeat being built. A Program's body reads outer tensors, and a Graph's is given them. */
typedef struct {
  trm_builder *outer, body;
  int64_t count;
  trm_tensor *time; /* An int32 scalar. */
  trm_tensors firsts, carried, nexts, collected, arguments, parameters;
  trm_tensors sequences, items; /* Those that the body reads, and a step's part of each. */
} loop;

static trm_tensor *parameter_like(loop *l, const trm_tensor *x) {
  return trm_tensor_new(l->body.graph, TRM_TENSOR_INPUT, NULL, &x->type, NULL);
}

/* Gives the place of a new carried value in `carried` and `nexts`, and among the loop's results. */
static int carry(loop *l, trm_tensor *first) {
  TRM_PUSH(trm_scratch(), l->firsts, first);
  TRM_PUSH(trm_scratch(), l->carried, parameter_like(l, first));
  TRM_PUSH(trm_scratch(), l->nexts, l->carried.at[l->carried.count - 1]);
  TRM_PUSH(trm_scratch(), l->collected, NULL);
  return l->carried.count - 1;
}

static trm_tensor *share(loop *l, trm_tensor *x) {
  if (!x || l->outer->expands) return x;
  TRM_PUSH(trm_scratch(), l->arguments, x);
  TRM_PUSH(trm_scratch(), l->parameters, parameter_like(l, x));
  return l->parameters.at[l->parameters.count - 1];
}

static trm_tensor *now(loop *l, int rank) { return trm_laid_along(&l->body, l->time, 0, rank); }

/* The current step's part of a sequence. */
static trm_tensor *item(loop *l, trm_tensor *x) {
  if (!x) return NULL;
  TRM_PUSH(trm_scratch(), l->sequences, x);
  TRM_PUSH(trm_scratch(), l->items, trm_gather(&l->body, share(l, x), now(l, x->type.rank), 0));
  return l->items.at[l->items.count - 1];
}

/* The sequence that `x` is the current part of, if there is one. */
static trm_tensor *sequence_behind(const loop *l, const trm_tensor *x) {
  for (int i = 0; i < l->items.count; i++)
    if (l->items.at[i] == x) return l->sequences.at[i];
  return NULL;
}

/* Gives the place of the sequence of the values that `x` takes. */
static int collect(loop *l, trm_tensor *x) {
  for (int i = 0; i < l->collected.count; i++)
    if (l->collected.at[i] == x) return i;
  trm_type all = x->type;
  all.dims[0] = l->count;
  int place = carry(l, trm_full(l->outer, &all, 0));
  l->collected.at[place] = x;
  l->nexts.at[place] = trm_scatter(&l->body, l->carried.at[place], now(l, all.rank), x, 0, TRM_SET);
  return place;
}

static loop loop_begin(trm_builder *b, const trm_op *op, int64_t count, bool backwards) {
  TRM_REQUIRE(trm_size_lt(count, INT32_MAX), "the sequence is too long");
  loop l = {b, {trm_graph_new(b->graph->module, op->def->name), b->source, true}, count};
  carry(&l, trm_size_scalar(b, TRM_INT32, backwards ? trm_size_sub(count, 1) : 0));
  l.time = l.carried.at[0];
  l.nexts.at[0] = trm_with(&l.body, TRM_ADD, l.time, backwards ? -1 : 1);
  return l;
}

static trm_tensors loop_end(loop *l) {
  trm_builder *b = l->outer;
  trm_graph *body = l->body.graph;
  if (!l->count) return l->firsts;
  trm_tensors operands = {0};
  for (int i = 0; i < body->inputs.count; i++) {
    int shared = i - l->carried.count;
    body->inputs.at[i] = shared < 0 ? l->carried.at[i] : l->parameters.at[shared];
    TRM_PUSH(trm_scratch(), operands, shared < 0 ? l->firsts.at[i] : l->arguments.at[shared]);
    if (shared < 0) trm_graph_add_output(body, l->nexts.at[i]);
  }
  trm_attrs attrs = TRM_ATTRS(TRM_GRAPH("body", body), TRM_INT("count", l->count));
  if (!b->expands)
    return trm_add_op(b, TRM_REPEAT_DEF, operands, attrs, l->nexts.count, false)->outputs;
  trm_op *op = trm_add_primitive(b, TRM_REPEAT_DEF, operands, NULL, 0, NULL);
  trm_attr *kept = TRM_NEW(trm_builder_arena(b), trm_attr, attrs.count);
  for (int i = 0; i < attrs.count; i++) kept[i] = trm_attr_copy(trm_builder_arena(b), &attrs.at[i]);
  op->attrs = kept;
  op->attr_count = attrs.count;
  op->bodies[0] = body;
  for (int i = 0; i < l->nexts.count; i++) trm_op_add_output(op, &l->nexts.at[i]->type);
  return op->outputs;
}

static const trm_cell *cell_of(const trm_op *op) { return (const trm_cell *)op->def; }

/* The step's operands, but for its states. */
static trm_tensor **step_operands(loop *l, const trm_op *op, trm_tensor **inputs) {
  const trm_cell *cell = cell_of(op);
  trm_tensors x = trm_tensors_new(op->def->max_inputs);
  for (int i = cell->states; i < op->inputs.count; i++)
    x.at[i] = i < cell->states + cell->sequences ? item(l, inputs[i]) : share(l, inputs[i]);
  return x.at;
}

/* The one op of the body that reads `x`, or NULL. */
static const trm_op *only_reader(const loop *l, const trm_tensor *x) {
  const trm_op *reader = NULL;
  for (int i = 0; i < l->body.graph->ops.count; i++) {
    const trm_op *op = l->body.graph->ops.at[i];
    for (int j = 0; j < op->inputs.count; j++) {
      if (op->inputs.at[j] != x) continue;
      if (reader) return NULL;
      reader = op;
    }
  }
  return reader;
}

/* The result of the first product among the body's ops from `first` on, if it can be collected. If
 * that is only added to, it is the sum, so that the other term need not be kept. */
static trm_tensor *first_product(const loop *l, int first) {
  for (int i = first; i < l->body.graph->ops.count; i++) {
    const trm_op *op = l->body.graph->ops.at[i];
    if (op->def != &trm_matmul_def) continue;
    const trm_op *reader = only_reader(l, op->outputs.at[0]);
    if (reader && reader->def == &trm_map_def && trm_fn_of(reader) == TRM_ADD) op = reader;
    return op->outputs.at[0]->type.dims[0] == 1 ? op->outputs.at[0] : NULL;
  }
  return NULL;
}

/* Any further outputs are for the gradient: the states that each step started from, and then its
 * first product, which is most of its work. They are collected even if they are not asked for, so
 * that `simplify` finds the forward pass's loop equal to the gradient's. It drops what nothing
 * reads. */
void trm_expand_cell(trm_builder *b, const trm_op *op, trm_tensor **out) {
  const trm_cell *cell = cell_of(op);
  int64_t count = op->inputs.at[cell->states]->type.dims[0];
  loop l = loop_begin(b, op, count, trm_attr_int(op, "backwards", 0));
  trm_tensor **x = step_operands(&l, op, op->inputs.at);
  for (int i = 0; i < cell->states; i++) {
    int place = carry(&l, op->inputs.at[i]);
    x[i] = l.carried.at[place];
  }
  cell->step(&l.body, op, x, out);
  trm_tensor *product = first_product(&l, 0);
  int own = cell->states + cell->results, all = own + cell->states + 1,
      *places = TRM_NEW(trm_scratch(), int, all);
  for (int i = 0; i < all; i++) {
    if (i < cell->states)
      l.nexts.at[1 + i] = out[i];
    else
      places[i] = collect(&l, i < own                  ? out[i]
                              : i < own + cell->states ? x[i - own]
                              : product                ? product
                                                       : x[0]);
  }
  trm_tensors results = loop_end(&l);
  for (int i = 0; i < op->outputs.count; i++)
    out[i] = results.at[i < cell->states ? 1 + i : places[i]];
}

/* A product with shared weights. Their gradient is one product over all steps, after the loop. */
typedef struct {
  int operand;
  trm_view view;
  trm_tensor *known_rows; /* Their sequence, if the loop has been given it. */
  int rows, gradients;    /* Places of the sequences that it collects. */
} postponed;

typedef TRM_VEC(postponed) postponements;

static bool postpone(loop *l, const trm_op *op, trm_tensor *dy, trm_tensors shared,
                     postponements *later) {
  if (op->def != &trm_matmul_def || dy->type.dims[0] != 1) return false;
  postponed p = {0};
  const trm_tensor *weights = trm_view_base(op->inputs.at[1], &p.view);
  for (p.operand = 0; p.operand < shared.count; p.operand++) {
    if (shared.at[p.operand] != weights) continue;
    p.known_rows = sequence_behind(l, op->inputs.at[0]);
    if (!p.known_rows) p.rows = collect(l, op->inputs.at[0]);
    p.gradients = collect(l, dy);
    TRM_PUSH(trm_scratch(), *later, p);
    return true;
  }
  return false;
}

static trm_tensor *as_rows(trm_builder *b, trm_tensor *x) {
  return trm_reshape(b, x,
                     TRM_DIMS(trm_size_mul(x->type.dims[0], x->type.dims[1]), x->type.dims[2]));
}

static void catch_up(trm_builder *b, const postponed *p, trm_tensors results,
                     const trm_gradient *g) {
  trm_tensor *rows =
      trm_swap_axes(b, as_rows(b, p->known_rows ? p->known_rows : results.at[p->rows]), 0, 1);
  trm_tensor *product = trm_matmul(b, rows, as_rows(b, results.at[p->gradients]));
  product = trm_spread(b, product, &p->view, &g->x[p->operand]->type);
  g->dx[p->operand] = trm_plus(b, g->dx[p->operand], product);
}

/* Passes the gradients `d`, by tensor index, back through the primitives from `first` on. `shared`
 * has the shared operands whose gradients are wanted, and NULL for the others. */
static postponements pull_back(loop *l, int first, trm_sum *d, trm_tensors shared) {
  trm_builder *b = &l->body;
  postponements later = {0};
  for (int i = b->graph->ops.count - 1; i >= first; i--) {
    const trm_op *op = b->graph->ops.at[i];
    trm_tensor *dy = trm_sum_total(b, &d[op->outputs.at[0]->index]);
    if (!dy || op->def->flags & TRM_OP_STOPS_GRADIENT) continue;
    bool *wanted = TRM_NEW(trm_scratch(), bool, op->inputs.count), any = false;
    for (int j = 0; j < op->inputs.count; j++)
      any |= wanted[j] = trm_is_float(op->inputs.at[j]->type.dtype) && !op->inputs.at[j]->data;
    if (!any) continue;
    if (postpone(l, op, dy, shared, &later)) wanted[1] = false;
    trm_gradient g = {op->inputs.at, op->outputs.at, &dy, wanted,
                      trm_tensors_new(op->inputs.count).at};
    op->def->gradient(b, op, &g);
    for (int j = 0; j < op->inputs.count; j++)
      if (wanted[j] && g.dx[j]) trm_sum_add(b, &d[op->inputs.at[j]->index], g.dx[j]);
  }
  return later;
}

/* A loop in the other direction, which does each step again, but for its first product, and
 * differentiates it. */
void trm_differentiate_cell(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  const trm_cell *cell = cell_of(op);
  int own = cell->states + cell->results;
  loop l = loop_begin(b, op, g->x[cell->states]->type.dims[0], !trm_attr_int(op, "backwards", 0));
  trm_tensor **x = step_operands(&l, op, g->x);
  trm_tensors y = trm_tensors_new(TRM_MAX(own, TRM_SPARE_OUTPUTS)), dy = trm_tensors_new(own);
  for (int i = 0; i < own; i++) {
    if (i >= cell->states) {
      dy.at[i] = item(&l, g->dy[i]);
      continue;
    }
    x[i] = item(&l, g->y[own + i]);
    int place = carry(&l, g->dy[i] ? g->dy[i] : trm_full(b, &g->x[i]->type, 0));
    dy.at[i] = l.carried.at[place];
  }
  trm_tensor *saved = item(&l, g->y[own + cell->states]);
  int first = l.body.graph->ops.count;
  cell->step(&l.body, op, x, y.at);
  const trm_tensor *product = first_product(&l, first);
  trm_sum *d = TRM_NEW(trm_scratch(), trm_sum, l.body.graph->tensors.count);
  for (int i = 0; i < own; i++)
    if (dy.at[i]) trm_sum_add(&l.body, &d[y.at[i]->index], dy.at[i]);
  trm_tensors shared = trm_tensors_new(op->inputs.count);
  for (int i = cell->states + cell->sequences; i < shared.count; i++)
    if (g->wanted[i]) shared.at[i] = x[i];
  postponements later = pull_back(&l, first, d, shared);
  for (int i = first; product && i < l.body.graph->ops.count; i++) {
    trm_tensors read = l.body.graph->ops.at[i]->inputs;
    for (int j = 0; j < read.count; j++)
      if (read.at[j] == product) read.at[j] = saved;
  }

  int *places = TRM_NEW(trm_scratch(), int, op->inputs.count);
  for (int i = 0; i < op->inputs.count; i++) {
    trm_tensor *dx = x[i] ? trm_sum_total(&l.body, &d[x[i]->index]) : NULL;
    if (i < cell->states) {
      places[i] = 1 + i;
      l.nexts.at[1 + i] = dx ? dx : trm_full(&l.body, &x[i]->type, 0);
    } else if (dx && g->wanted[i] && i < cell->states + cell->sequences) {
      places[i] = collect(&l, dx);
    } else if (dx && g->wanted[i]) {
      places[i] = carry(&l, trm_full(b, &dx->type, 0));
      l.nexts.at[places[i]] = trm_add(&l.body, l.carried.at[places[i]], dx);
    }
  }
  trm_tensors results = loop_end(&l);
  for (int i = 0; i < op->inputs.count; i++)
    if (places[i] && g->wanted[i]) g->dx[i] = results.at[places[i]];
  for (int i = 0; i < later.count; i++) catch_up(b, &later.at[i], results, g);
}

trm_tensors trm_recur(trm_builder *b, const trm_cell *cell, trm_tensors operands, trm_attrs attrs) {
  int own = cell->states + cell->results;
  /* An expansion is kept as table ops only in order to be differentiated. */
  if (!b->expands)
    return trm_add_op(b, &cell->def, operands, attrs, own + cell->states + 1, false)->outputs;
  trm_op op = {&cell->def, .inputs = operands, .outputs.count = own, .attrs = attrs.at,
               .attr_count = attrs.count};
  return trm_expand(b, &op, operands);
}
