/* From the user's Graph to a Program. */
#include <string.h>

#include "base/table.h"
#include "compile/rewrite.h"
#include "transform/attention.h"
#include "transform/functionalise.h"
#include "transform/narrow.h"

typedef struct {
  trm_program *program;
  trm_builder b;
  trm_tensor **values; /* By the id of the functional tensor. */
  int *last_reader;    /* Likewise: the id of an op, or INT32_MAX for a graph's output. */
  trm_table streams[2];
} lowering;

static int add_stream(trm_program *program, const char *name, const trm_type *type,
                      bool is_output) {
  TRM_PUSH(program->arena, program->streams,
           (trm_stream_info){trm_copy_string(program->arena, name), *type, is_output});
  return program->streams.count - 1;
}

static trm_stream_params *stream_params(const trm_op *op) {
  return (trm_stream_params *)op->params;
}

static void number_stream(lowering *l, const trm_op *op) {
  bool is_output = op->def == &trm_host_store_def;
  trm_stream_params *params = stream_params(op);
  if (params->stream >= 0) return;
  const trm_type *type = &(is_output ? op->inputs : op->outputs).at[0]->type;
  int **known = (int **)trm_table_slot(&l->streams[is_output], params->name, strlen(params->name));
  if (!*known) {
    int added = add_stream(l->program, params->name, type, is_output);
    *known = trm_copy(trm_scratch(), &added, sizeof added);
  }
  const trm_type *first = &l->program->streams.at[**known].type;
  TRM_REQUIRE(trm_types_agree(first, type), "stream '%s' carries both %s and %s", params->name,
              trm_show(first).text, trm_show(type).text);
  params->stream = **known;
}

static trm_tensor *value_of(lowering *l, const trm_tensor *x) {
  if (!x) return NULL;
  if (!l->values[x->id]) {
    TRM_ASSERT(x->kind == TRM_TENSOR_CONSTANT);
    l->values[x->id] = trm_tensor_new(l->b.graph, x->kind, NULL, &x->type, x->data);
  }
  return l->values[x->id];
}

static trm_tensors values_of(lowering *l, trm_tensors tensors) {
  trm_tensors values = trm_tensors_new(tensors.count);
  for (int i = 0; i < tensors.count; i++) values.at[i] = value_of(l, tensors.at[i]);
  return values;
}

static void lower_graph(lowering *l, const trm_graph *source, trm_graph *graph, int parameters,
                        trm_tensor *const *arguments);

static trm_tensors lower_region_op(lowering *l, const trm_op *op, trm_tensors inputs) {
  bool is_loop = op->def == TRM_REPEAT_DEF;
  trm_graph *bodies[2] = {NULL, NULL};
  for (int i = 0, first = !is_loop; i < TRM_COUNT(bodies) && op->bodies[i]; i++) {
    bodies[i] = trm_graph_new(l->b.graph->module, op->bodies[i]->name);
    lower_graph(l, op->bodies[i], bodies[i], is_loop ? op->outputs.count : 0, inputs.at + first);
    first += op->bodies[i]->inputs.count;
  }
  inputs.count = is_loop ? op->outputs.count : 1;
  return trm_add_region_op(&l->b, op, inputs, bodies);
}

static void lower_op(lowering *l, const trm_op *op) {
  trm_context context = {trm_describe_source, op->source, NULL};
  trm_context_push(&context);
  l->b.source = op->source;
  const trm_ops *ops = &l->b.graph->ops;
  int first = ops->count;
  trm_tensors inputs = values_of(l, op->inputs);
  trm_tensors results =
      op->bodies[0] ? lower_region_op(l, op, inputs) : trm_emit_like(&l->b, op, inputs);
  for (int i = 0; i < op->outputs.count; i++) l->values[op->outputs.at[i]->id] = results.at[i];
  for (int i = first; i < ops->count; i++)
    if (ops->at[i]->def == &trm_host_load_def || ops->at[i]->def == &trm_host_store_def)
      number_stream(l, ops->at[i]);
  trm_context_pop(&context);
}

static bool only_moves(const trm_op *op) {
  return op->def->flags & (TRM_OP_VIEW | TRM_OP_UNCHECKED) || op->def == &trm_view_def ||
         op->def == &trm_materialise_def || op->def == &trm_host_load_def;
}

/* A user's loop or branch does. The loop in the gradient of a recurrent layer does not. */
static bool runs_other_ops(const trm_op *op) {
  for (int i = 0; i < TRM_COUNT(op->bodies) && op->bodies[i]; i++)
    for (int j = 0; j < op->bodies[i]->ops.count; j++)
      if (op->bodies[i]->ops.at[j]->source != op->source) return true;
  return false;
}

/* Neighbours with one source are the steps of one user-level op, which is checked as a whole. Its
 * primitives start at `first_step`. */
static void check_ops(lowering *l, trm_op *const *ops, int count, int first_step) {
  trm_tensors operands = {0}, results = {0};
  unsigned flags = 0;
  int computing = 0;
  for (int i = 0; i < count; i++) {
    const trm_op *op = ops[i];
    if (runs_other_ops(op)) return;
    computing += !only_moves(op);
    flags |= op->def->flags;
    for (int j = 0; j < op->inputs.count; j++) {
      const trm_tensor *x = op->inputs.at[j];
      if (x && (!x->producer || x->producer->id < ops[0]->id))
        TRM_PUSH(trm_scratch(), operands, value_of(l, x));
    }
    for (int j = 0; j < op->outputs.count; j++)
      if (l->last_reader[op->outputs.at[j]->id] > ops[count - 1]->id)
        TRM_PUSH(trm_scratch(), results, value_of(l, op->outputs.at[j]));
  }
  if (count > 1) flags &= TRM_OP_POLE_AT_ZERO | TRM_OP_POLE_AT_ONE | TRM_OP_POLE_UP_TO_ZERO;
  bool may_fault = flags & TRM_OP_COMPARES;
  for (int i = first_step; i < l->b.graph->ops.count; i++) {
    const trm_op *step = l->b.graph->ops.at[i];
    may_fault |= trm_may_fault(step);
    /* A slope has poles of its own, as that of Sqrt does. */
    if (step->source->is_gradient && step->def == &trm_map_def && trm_fn_of(step) == TRM_DIV)
      flags |= TRM_OP_POLE_AT_ZERO;
  }
  if (computing && may_fault) trm_add_checks(&l->b, flags, operands, results);
}

/* The first `parameters` inputs stay inputs; the rest are read from the enclosing graph. */
static void lower_graph(lowering *l, const trm_graph *source, trm_graph *graph, int parameters,
                        trm_tensor *const *arguments) {
  trm_builder outer = l->b;
  l->b.graph = graph;
  for (int i = 0; i < source->inputs.count; i++) {
    const trm_tensor *x = source->inputs.at[i];
    l->values[x->id] = i < parameters
                           ? trm_tensor_new(graph, TRM_TENSOR_INPUT, x->name, &x->type, NULL)
                           : arguments[i];
  }
  for (int i = 0; i < source->ops.count; i++)
    for (int j = 0; j < source->ops.at[i]->inputs.count; j++)
      if (source->ops.at[i]->inputs.at[j])
        l->last_reader[source->ops.at[i]->inputs.at[j]->id] = source->ops.at[i]->id;
  for (int i = 0; i < source->outputs.count; i++)
    l->last_reader[source->outputs.at[i]->id] = INT32_MAX;
  for (int first = 0, steps = 0, i = 0; i < source->ops.count; i++) {
    trm_op *const *ops = source->ops.at;
    if (i == first) steps = graph->ops.count;
    l->b.replays = outer.replays || ops[i]->is_replay;
    lower_op(l, ops[i]);
    if (i + 1 < source->ops.count && ops[i + 1]->source == ops[i]->source) continue;
    if (l->program->options->check_floating_point) check_ops(l, ops + first, i + 1 - first, steps);
    first = i + 1;
  }
  for (int i = 0; i < source->outputs.count; i++)
    trm_graph_add_output(graph, value_of(l, source->outputs.at[i]));
  l->b = outer;
}

static const trm_op *last_op(const trm_builder *b) {
  return b->graph->ops.at[b->graph->ops.count - 1];
}

/* The main graph without mutation, with streams for its ends and its variables as its ends. */
static trm_module *functional_module(trm_program *program, trm_module *source) {
  static const trm_source input = {.type = "input"}, output = {.type = "output"};
  const trm_graph *main = source->graphs.at[TRM_MAIN_GRAPH];
  trm_module *module = trm_program_module(program, program->owner);
  trm_builder b = {module->graphs.at[TRM_MAIN_GRAPH], &input, false};
  trm_inlining io = {trm_tensors_new(main->inputs.count), trm_tensors_new(source->variables.count)};
  for (int i = 0; i < io.variables.count; i++) {
    const trm_tensor *x = source->variables.at[i];
    io.variables.at[i] = trm_tensor_new(b.graph, TRM_TENSOR_INPUT, x->name, &x->type, NULL);
  }
  for (int i = 0; i < io.inputs.count; i++) {
    const trm_tensor *x = main->inputs.at[i];
    io.inputs.at[i] = trm_host_load(&b, x->name, &x->type);
    stream_params(last_op(&b))->stream = add_stream(program, x->name, &x->type, false);
  }
  trm_functionalise(&b, main, &io);
  b.source = &output;
  for (int i = 0; i < io.outputs.count; i++) {
    const trm_tensor *x = main->outputs.at[i];
    trm_host_store(&b, x->name, io.outputs.at[i]);
    stream_params(last_op(&b))->stream = add_stream(program, x->name, &x->type, true);
  }
  for (int i = 0; i < io.variables.count; i++) trm_graph_add_output(b.graph, io.variables.at[i]);
  if (program->options->check_floating_point) return module; /* They read every score and row. */
  if (!trm_is_disabled(program, "attend"))
    trm_recognise_attention(b.graph, 0, TRM_NO_TENSORS, TRM_NO_TENSORS);
  if (!trm_is_disabled(program, "narrow")) trm_narrow(b.graph, 0, TRM_NO_TENSORS, false);
  return module;
}

void trm_lower(trm_program *program, trm_module *source) {
  trm_module_share(source, program->arena);
  program->owner = trm_arena_child(program->arena);
  const trm_module *functional = functional_module(program, source);
  const trm_graph *main = functional->graphs.at[TRM_MAIN_GRAPH];
  trm_freeze_symbols();
  trm_arena *scratch = trm_scratch();
  lowering l = {program,
                {.expands = true},
                TRM_NEW(scratch, trm_tensor *, functional->tensors.count),
                TRM_NEW(scratch, int, functional->tensors.count),
                {{.arena = scratch}, {.arena = scratch}}};
  program->module = trm_program_module(program, program->owner);
  lower_graph(&l, main, trm_program_main(program), main->inputs.count, NULL);
}
