#include "transform/functionalise.h"

#include "ops/primitive/primitives.h"

/* What a tensor of the source graph stands for: storage of its own, or a view of other storage. */
typedef struct cell {
  trm_tensor *value;
  const trm_op *view; /* The op in place whose output this is, or NULL. */
  int output, depth;
  int changed, checked; /* When, counted in writes, the value last changed and was last current. */
} cell;

typedef struct {
  trm_builder *b;
  cell **cells; /* By the index of the source tensor. */
  int writes, depth;
} inliner;

static void inline_graph(trm_builder *b, const trm_graph *source, trm_inlining *io, int depth);

static cell *bind_one(inliner *in, const trm_tensor *x, trm_tensor *value) {
  cell *fresh = TRM_NEW(trm_scratch(), cell, 1);
  *fresh = (cell){.value = value, .changed = in->writes, .checked = in->writes};
  return in->cells[x->index] = fresh;
}

static cell *cell_of(inliner *in, const trm_tensor *x) {
  if (in->cells[x->index]) return in->cells[x->index];
  TRM_REQUIRE(x->kind == TRM_TENSOR_CONSTANT, "tensor '%s' is used, but nothing makes it", x->name);
  return bind_one(in, x, trm_tensor_new(in->b->graph, x->kind, x->name, &x->type, x->data));
}

static trm_tensors read_all(inliner *in, trm_tensors tensors);

static trm_tensor *read(inliner *in, const trm_tensor *x) {
  cell *own = cell_of(in, x);
  if (!own->view || own->checked == in->writes) return own->value;
  trm_tensors operands = read_all(in, own->view->inputs);
  bool stale = false;
  for (int i = 0; i < operands.count; i++)
    stale |= operands.at[i] && cell_of(in, own->view->inputs.at[i])->changed > own->checked;
  if (stale) {
    trm_builder b = {in->b->graph, own->view->source, false};
    own->value = trm_emit_like(&b, own->view, operands).at[own->output];
    own->changed = in->writes;
  }
  own->checked = in->writes;
  return own->value;
}

static trm_tensors read_all(inliner *in, trm_tensors tensors) {
  trm_tensors values = trm_tensors_new(tensors.count);
  for (int i = 0; i < tensors.count; i++)
    if (tensors.at[i]) values.at[i] = read(in, tensors.at[i]);
  return values;
}

/* The steps that a write has come back through, the latest first. */
typedef struct route {
  const struct route *before;
  const trm_op *op;
  int operand;
} route;

static void write_on(inliner *in, const trm_tensor *x, trm_tensor *value, const route *came);

trm_tensors trm_view_steps(const trm_op *view, trm_tensors operands) {
  trm_builder dry = {trm_module_new(trm_scratch())->graphs.at[0], view->source, true};
  trm_tensors stand_ins = trm_tensors_new(operands.count);
  for (int i = 0; i < operands.count; i++) {
    const trm_tensor *operand = operands.at[i];
    if (!operand) continue;
    bool is_viewed = !i || view->def->max_inputs == TRM_VARIADIC;
    stand_ins.at[i] = trm_tensor_new(dry.graph, TRM_TENSOR_INPUT, NULL, &operand->type,
                                     is_viewed ? NULL : operand->data);
    if (!is_viewed) stand_ins.at[i]->sizes = operand->sizes;
  }
  return trm_expand(&dry, view, stand_ins);
}

const trm_tensor *trm_operand_behind(const trm_op *view, const trm_tensor *stand_in) {
  int index = 0;
  while (stand_in->graph->inputs.at[index] != stand_in) index++;
  for (int i = 0;; i++)
    if (view->inputs.at[i] && !index--) return view->inputs.at[i];
}

static trm_tensor *read_step(inliner *in, const trm_op *view, const trm_tensor *step) {
  if (step->kind == TRM_TENSOR_INPUT) return read(in, trm_operand_behind(view, step));
  if (!step->producer) return trm_constant(in->b, &step->type, step->data);
  trm_tensors operands = trm_tensors_new(step->producer->inputs.count);
  for (int i = 0; i < operands.count; i++)
    operands.at[i] = read_step(in, view, step->producer->inputs.at[i]);
  return trm_emit_like(in->b, step->producer, operands).at[0];
}

static trm_tensor *all(trm_builder *b, const trm_tensor *like, bool truth) {
  trm_type type = like->type;
  type.dtype = TRM_BOOL;
  return trm_full(b, &type, truth);
}

static trm_tensor *operand_part(trm_builder *b, const trm_op *op, int operand, trm_tensor *whole) {
  trm_view part = trm_part_view(op, operand);
  return trm_strided(b, whole, &part, &op->inputs.at[operand]->type);
}

/* Which elements at the end of a route the write changes. Where a view holds an element twice, the
 * copy that was not written must not undo the one that was. */
static trm_tensor *written(trm_builder *b, const route *came) {
  const trm_op *op = came->op;
  trm_tensor *mask = came->before ? written(b, came->before) : all(b, op->outputs.at[0], true);
  if (op->def != &trm_view_def) return operand_part(b, op, came->operand, mask);
  return trm_place(b, all(b, op->inputs.at[0], false), mask, op->params, TRM_OR);
}

static trm_tensor *place_written(trm_builder *b, trm_tensor *base, trm_tensor *value,
                                 const trm_view *view, const route *came) {
  if (!came || trm_view_is_injective(view)) return trm_place(b, base, value, view, TRM_SET);
  int64_t count = trm_elements(base);
  trm_type flat = {value->type.dtype, 1, {trm_elements(value)}};
  trm_tensor *positions = trm_strided(b, trm_iota(b, TRM_INT64, count), view, &flat);
  positions = trm_select(b, trm_reshape_as(b, written(b, came), &flat), positions,
                         trm_size_scalar(b, TRM_INT64, count));
  trm_tensor *result = trm_scatter(b, trm_reshape(b, base, TRM_DIMS(count)), positions,
                                   trm_reshape_as(b, value, &flat), 0, TRM_SET);
  return trm_reshape_as(b, result, &base->type);
}

static void write_step(inliner *in, const trm_op *view, const trm_tensor *step, trm_tensor *value,
                       const route *came) {
  const trm_op *op = step->producer;
  if (step->kind == TRM_TENSOR_INPUT) {
    write_on(in, trm_operand_behind(view, step), value, came);
  } else if (trm_made_by(step, &trm_view_def)) {
    trm_tensor *base = read_step(in, view, op->inputs.at[0]);
    write_step(in, view, op->inputs.at[0], place_written(in->b, base, value, op->params, came),
               &(route){came, op, 0});
  } else if (trm_made_by(step, &trm_concat_def) || trm_made_by(step, &trm_pad_def)) {
    for (int i = 0; i < (op->def == &trm_pad_def ? 1 : op->inputs.count); i++) {
      const route onward = {came, op, i};
      trm_tensor *part = operand_part(in->b, op, i, value);
      if (came && i)
        part =
            trm_select(in->b, written(in->b, &onward), part, read_step(in, view, op->inputs.at[i]));
      write_step(in, view, op->inputs.at[i], part, &onward);
    }
  } else if (op) {
    trm_raise(TRM_UNSUPPORTED, "cannot write through this %s", view->def->name);
  }
}

static void write_on(inliner *in, const trm_tensor *x, trm_tensor *value, const route *came) {
  cell *own = cell_of(in, x);
  if (!own->view) {
    own->value = value;
    own->changed = ++in->writes;
    return;
  }
  const trm_op *view = own->view;
  trm_tensors steps = trm_view_steps(view, read_all(in, view->inputs));
  write_step(in, view, steps.at[own->output], value, came);
}

static void write(inliner *in, const trm_tensor *x, trm_tensor *value) {
  write_on(in, x, value, NULL);
}

static void bind_all(inliner *in, trm_tensors tensors, trm_tensors values) {
  for (int i = 0; i < tensors.count; i++) bind_one(in, tensors.at[i], values.at[i]);
}

static trm_tensors part_of(trm_tensors tensors, int first, int count) {
  size_t bytes = (size_t)count * sizeof(trm_tensor *);
  return (trm_tensors){trm_copy(trm_scratch(), count ? tensors.at + first : NULL, bytes), count,
                       count};
}

static void inline_call(inliner *in, const trm_op *op, trm_tensors arguments) {
  trm_inlining io = {.inputs = part_of(arguments, 0, arguments.count)};
  inline_graph(in->b, op->bodies[0], &io, in->depth + 1);
  trm_ints modifies = trm_attr_ints(op, "modifies");
  for (int i = 0; i < modifies.count; i++) {
    int64_t at = modifies.at[i];
    if (io.inputs.at[at] != arguments.at[at]) write(in, op->inputs.at[at], io.inputs.at[at]);
  }
  bind_all(in, op->outputs, io.outputs);
}

/* A new graph that does what `source` does, with its inputs and outputs. */
static trm_graph *copy_body(inliner *in, const trm_graph *source, trm_inlining *out) {
  trm_builder b = {trm_graph_new(in->b->graph->module, source->name), in->b->source, false};
  *out = (trm_inlining){.inputs = trm_tensors_new(source->inputs.count)};
  for (int i = 0; i < source->inputs.count; i++) {
    const trm_tensor *x = source->inputs.at[i];
    out->inputs.at[i] = trm_tensor_new(b.graph, TRM_TENSOR_INPUT, x->name, &x->type, NULL);
  }
  inline_graph(&b, source, out, in->depth + 1);
  for (int i = 0; i < out->outputs.count; i++) trm_graph_add_output(b.graph, out->outputs.at[i]);
  return b.graph;
}

/* Each branch gains an output for every tensor that either modifies, and an input for those that it
 * leaves alone. */
static void inline_if(inliner *in, const trm_op *op, trm_tensors arguments) {
  trm_ints modifies = trm_attr_ints(op, "modifies");
  trm_tensors operands = part_of(arguments, 0, 1);
  trm_graph *branches[2];
  for (int side = 0, first = 1; side < 2; side++) {
    trm_inlining io;
    branches[side] = copy_body(in, op->bodies[side], &io);
    for (int i = 0; i < io.inputs.count; i++)
      TRM_PUSH(trm_scratch(), operands, arguments.at[first + i]);
    for (int i = 0; i < modifies.count; i++) {
      const trm_tensor *target = op->inputs.at[modifies.at[i]];
      trm_tensor *result = NULL;
      for (int j = 0; j < modifies.count; j++) {
        int64_t at = modifies.at[j] - first;
        if (at >= 0 && at < io.inputs.count &&
            cell_of(in, op->inputs.at[first + at]) == cell_of(in, target))
          result = io.inputs.at[at];
      }
      if (!result) {
        result = trm_tensor_new(branches[side], TRM_TENSOR_INPUT, NULL, &target->type, NULL);
        TRM_PUSH(trm_scratch(), operands, arguments.at[modifies.at[i]]);
      }
      trm_graph_add_output(branches[side], result);
    }
    first += io.inputs.count;
  }
  trm_attrs attrs =
      TRM_ATTRS(TRM_GRAPH("then_branch", branches[0]), TRM_GRAPH("else_branch", branches[1]));
  trm_tensors results =
      trm_add_op(in->b, op->def, operands, attrs, branches[0]->outputs.count, false)->outputs;
  for (int i = 0; i < modifies.count; i++)
    write(in, op->inputs.at[modifies.at[i]], results.at[op->outputs.count + i]);
  bind_all(in, op->outputs, results);
}

/* The inputs that the body changes move up to join those that its outputs feed. */
static void inline_repeat(inliner *in, const trm_op *op, trm_tensors arguments) {
  trm_inlining io;
  trm_graph *body = copy_body(in, op->bodies[0], &io);
  trm_tensors parameters = part_of(body->inputs, 0, arguments.count);
  trm_tensors operands = trm_tensors_new(arguments.count);
  int *moved = TRM_NEW(trm_scratch(), int, arguments.count), next = 0;
  for (int carrying = 1; carrying >= 0; carrying--) {
    for (int i = 0; i < arguments.count; i++) {
      if ((i < op->outputs.count || io.inputs.at[i] != parameters.at[i]) != carrying) continue;
      if (carrying && i >= op->outputs.count) trm_graph_add_output(body, io.inputs.at[i]);
      body->inputs.at[next] = parameters.at[i];
      operands.at[next] = arguments.at[i];
      moved[i] = next++;
    }
  }
  trm_attrs attrs =
      TRM_ATTRS(TRM_GRAPH("body", body), TRM_INT("count", trm_attr_symbolic(op, "count", 0)));
  if (!trm_attr_find(op, "count")) attrs.count--;
  trm_tensors results =
      trm_add_op(in->b, op->def, operands, attrs, body->outputs.count, false)->outputs;
  trm_ints modifies = trm_attr_ints(op, "modifies");
  for (int i = 0; i < modifies.count; i++)
    if (moved[modifies.at[i]] < results.count)
      write(in, op->inputs.at[modifies.at[i]], results.at[moved[modifies.at[i]]]);
  bind_all(in, op->outputs, results);
}

static trm_tensors with_seed(trm_builder *b, const trm_op *op, trm_tensors operands) {
  int last = op->def->max_inputs - 1;
  if (!(op->def->flags & TRM_OP_RANDOM) || trm_input(op, last)) return operands;
  while (operands.count <= last) TRM_PUSH(trm_scratch(), operands, NULL);
  operands.at[last] = trm_next_seed(b);
  return operands;
}

static void make_view(inliner *in, cell *own, const trm_op *view, int output) {
  own->view = view;
  own->output = output;
  for (int i = 0; i < view->inputs.count; i++)
    if (view->inputs.at[i])
      own->depth = TRM_MAX(own->depth, cell_of(in, view->inputs.at[i])->depth + 1);
  TRM_REQUIRE(own->depth <= TRM_MAX_VIEW_DEPTH, "views nest over %d deep", TRM_MAX_VIEW_DEPTH);
}

static void inline_plain(inliner *in, const trm_op *op, trm_tensors operands) {
  trm_tensors results = trm_emit_like(in->b, op, with_seed(in->b, op, operands));
  for (int i = 0; i < results.count; i++) {
    const trm_tensor *y = op->outputs.at[i];
    results.at[i]->name = trm_copy_string(trm_builder_arena(in->b), y->name);
    if (op->in_place && !i && !(op->def->flags & TRM_OP_VIEW)) {
      write(in, op->inputs.at[0], results.at[0]);
      in->cells[y->index] = cell_of(in, op->inputs.at[0]);
      continue;
    }
    cell *own = bind_one(in, y, results.at[i]);
    if (op->in_place && op->def->flags & TRM_OP_VIEW) make_view(in, own, op, i);
  }
}

static void inline_op(inliner *in, const trm_op *op) {
  trm_context context = {trm_describe_source, op->source, NULL};
  in->b->source = op->source;
  trm_context_push(&context);
  trm_tensors operands = read_all(in, op->inputs);
  if (op->def->infer) {
    trm_op checked = *op; /* Its bodies may have changed since it was added. */
    trm_infer(&checked);
  }
  if (op->def == TRM_CALL_DEF)
    inline_call(in, op, operands);
  else if (op->def == TRM_IF_DEF)
    inline_if(in, op, operands);
  else if (op->def == TRM_REPEAT_DEF)
    inline_repeat(in, op, operands);
  else
    inline_plain(in, op, operands);
  trm_context_pop(&context);
}

static void finish(inliner *in, trm_tensors tensors, trm_tensors values) {
  for (int i = 0; i < values.count; i++) values.at[i] = read(in, tensors.at[i]);
}

static void inline_graph(trm_builder *b, const trm_graph *source, trm_inlining *io, int depth) {
  TRM_REQUIRE(depth <= TRM_MAX_NESTING, "subgraphs nest over %d deep, or one calls itself",
              TRM_MAX_NESTING);
  TRM_ASSERT(!b->expands && io->inputs.count == source->inputs.count);
  trm_builder own = *b;
  inliner in = {&own, TRM_NEW(trm_scratch(), cell *, source->tensors.count), 0, depth};
  trm_tensors variables = source->module->variables;
  variables.count = io->variables.count;
  bind_all(&in, source->inputs, io->inputs);
  bind_all(&in, variables, io->variables);
  trm_ops order = trm_graph_order(source);
  for (int i = 0; i < order.count; i++) {
    own.replays = b->replays || order.at[i]->is_replay;
    inline_op(&in, order.at[i]);
  }
  io->outputs = read_all(&in, source->outputs);
  finish(&in, source->inputs, io->inputs);
  finish(&in, variables, io->variables);
  finish(&in, io->watched, io->watched);
}

void trm_functionalise(trm_builder *b, const trm_graph *source, trm_inlining *io) {
  inline_graph(b, source, io, 0);
}
