/* A graph's names, what each node reads, and its stages. */
#include "api/runner/flow.h"

#include <string.h>

#include "ir/sizes.h"

int trm_name_index(const trm_flow *flow, const char *text) {
  return (int)(intptr_t)trm_table_find(&flow->indices, text, strlen(text)) - 1;
}

int trm_require_name(const trm_flow *flow, const char *text) {
  int index = trm_name_index(flow, text);
  TRM_REQUIRE(index != TRM_NONE, "'%s' is no input, no initializer and no output of a node", text);
  return index;
}

/* It hides any earlier one with the same text. Valid until the next is added. */
static trm_name *add_name(trm_flow *flow, const char *text, int maker) {
  TRM_PUSH(&flow->runner->arena, flow->names,
           (trm_name){.text = text, .maker = maker, .outer = TRM_NONE});
  *trm_table_slot(&flow->indices, text, strlen(text)) = (void *)(intptr_t)flow->names.count;
  return &flow->names.at[flow->names.count - 1];
}

static void free_value(void *value) { trm_value_free(value); }

static void free_weight(void *weight) { trm_weight_free(weight); }

/* `shared` is the weight that another runner has for it, or NULL. */
static void add_constant(trm_flow *flow, const char *text, const trm_tensor *x,
                         trm_weight *shared) {
  trm_arena *arena = &flow->runner->arena;
  trm_name *name = add_name(flow, text, TRM_NONE);
  trm_borrow(&name->constant, &(trm_value){.type = x->type, .data = (void *)x->data});
  trm_arena_defer(arena, free_value, name->constant);
  name->constant->is_known = trm_elements(x) <= TRM_MOST_SIZES;
  /* Indices stay constants: the compiler checks them once, and may see a slice in them. */
  if (trm_elements(x) <= TRM_FOLD_ELEMENTS || x->type.dtype == TRM_INT64 ||
      x->type.dtype == TRM_INT32)
    return;
  if (shared)
    name->weight = trm_weight_share(shared);
  else
    trm_propagate(trm_weight_borrow((void *)x->data, trm_type_bytes(&x->type), &name->weight));
  trm_arena_defer(arena, free_weight, name->weight);
}

static bool is_constant(const trm_flow *flow, const trm_onnx_node *node) {
  return !*node->domain && !strcmp(node->type, "Constant") && !node->inputs.count &&
         node->outputs.count == 1 && *node->outputs.at[0] &&
         !trm_onnx_callee(flow->runner->model, node);
}

static void add_constant_node(trm_flow *flow, const trm_onnx_node *node) {
  trm_arena mark = *trm_scratch();
  trm_import import = {.model = flow->runner->model, .arena = trm_scratch()};
  trm_scope scope = {.names.arena = trm_scratch(),
                     .graph = flow->runner->constants->graphs.at[TRM_MAIN_GRAPH],
                     .opset = flow->opset,
                     .arguments = flow->arguments};
  trm_import_node(&import, &scope, node);
  add_constant(flow, node->outputs.at[0], trm_scope_find(&scope, node->outputs.at[0]), NULL);
  trm_arena_rewind(trm_scratch(), mark);
}

static void note_read(const trm_flow *flow, trm_flow_node *reader, const char *text) {
  int index = *text ? trm_name_index(flow, text) : TRM_NONE;
  if (index != TRM_NONE) TRM_PUSH(&flow->runner->arena, reader->reads, index);
}

/* A subgraph's own name may hide one of this flow. Waiting for that too does no harm. */
static void note_reads(const trm_flow *flow, trm_flow_node *reader, const trm_onnx_node *node,
                       int depth) {
  for (int i = 0; i < node->inputs.count; i++) note_read(flow, reader, node->inputs.at[i]);
  trm_onnx_attrs attrs = trm_resolve_attrs(node, flow->arguments);
  for (int i = 0; i < attrs.count && depth < TRM_ONNX_MAX_DEPTH; i++) {
    const trm_onnx_graph *graph = attrs.at[i].graph;
    if (!graph) continue;
    for (int j = 0; j < graph->nodes.count; j++)
      note_reads(flow, reader, &graph->nodes.at[j], depth + 1);
    for (int j = 0; j < graph->outputs.count; j++)
      note_read(flow, reader, graph->outputs.at[j].value.name);
  }
}

static trm_flow *start_flow(trm_runner *runner, const trm_onnx_graph *graph, int input_count) {
  trm_flow *flow = TRM_NEW(&runner->arena, trm_flow, 1);
  *flow = (trm_flow){.runner = runner,
                     .graph = graph,
                     .indices.arena = &runner->arena,
                     .nodes = TRM_NEW(&runner->arena, trm_flow_node, graph->nodes.count),
                     .stages.arena = &runner->arena};
  for (int i = 0; i < input_count; i++) add_name(flow, graph->inputs.at[i].value.name, TRM_NONE);
  return flow;
}

static void add_initializer(trm_flow *flow, const trm_onnx_tensor *stored) {
  trm_runner *runner = flow->runner;
  const char *text = stored->value.name;
  if (!runner->original || flow->depth) {
    add_constant(
        flow, text,
        trm_load_initializer(runner->model, stored, runner->constants->graphs.at[TRM_MAIN_GRAPH],
                             TRM_TENSOR_CONSTANT),
        NULL);
    return;
  }
  const trm_flow *first = runner->original->main;
  const trm_name *name = &first->names.at[trm_require_name(first, text)];
  const trm_value *value = &name->constant->value;
  add_constant(flow, text, &(trm_tensor){.type = value->type, .data = value->data}, name->weight);
}

static trm_flow *finish_flow(trm_flow *flow) {
  trm_runner *runner = flow->runner;
  const trm_onnx_graph *graph = flow->graph;
  for (int i = 0; i < graph->initializers.count; i++)
    add_initializer(flow, &graph->initializers.at[i]);
  bool *is_done = TRM_NEW(trm_scratch(), bool, graph->nodes.count);
  for (int i = 0; i < graph->nodes.count; i++) {
    const trm_onnx_node *node = flow->nodes[i].stored = &graph->nodes.at[i];
    is_done[i] = is_constant(flow, node);
    if (is_done[i]) {
      add_constant_node(flow, node);
      continue;
    }
    flow->nodes[i].is_interpreted =
        trm_onnx_needs_runner(node->domain, node->type) && !trm_onnx_callee(runner->model, node);
    note_reads(flow, &flow->nodes[i], node, 0);
    for (int j = 0; j < node->outputs.count; j++)
      if (*node->outputs.at[j]) add_name(flow, node->outputs.at[j], i);
  }
  for (int i = 0; i < graph->outputs.count; i++)
    flow->names.at[trm_require_name(flow, graph->outputs.at[i].value.name)].is_output = true;
  flow->first = trm_stage_for(flow, is_done);
  return flow;
}

trm_flow *trm_main_flow(trm_runner *runner) {
  const trm_onnx_graph *graph = &runner->model->graph;
  trm_flow *flow = start_flow(runner, graph, graph->inputs.count);
  flow->opset = runner->model->opset;
  for (int i = 0; i < graph->inputs.count; i++)
    flow->names.at[i].declared = &graph->inputs.at[i].value;
  return finish_flow(flow);
}

static trm_flow *function_flow(const trm_flow *parent, const trm_onnx_node *node) {
  trm_runner *runner = parent->runner;
  const trm_onnx_function *function = trm_onnx_callee(runner->model, node);
  trm_flow *flow = start_flow(runner, &function->body, function->body.inputs.count);
  trm_onnx_attrs given = trm_resolve_attrs(node, parent->arguments);
  flow->opset = function->opset ? function->opset : parent->opset;
  for (int i = 0; i < given.count; i++) TRM_PUSH(&runner->arena, flow->arguments, given.at[i]);
  for (int i = 0; i < function->defaults.count; i++)
    TRM_PUSH(&runner->arena, flow->arguments, function->defaults.at[i]);
  return flow;
}

static trm_flow *subgraph_flow(const trm_flow *parent, const trm_flow_node *node,
                               const trm_onnx_graph *subgraph) {
  /* PopART lists as the inputs of a branch the outer tensors that it reads. */
  bool is_branch = !strcmp(node->stored->type, "If");
  trm_flow *flow = start_flow(parent->runner, subgraph, is_branch ? 0 : subgraph->inputs.count);
  flow->opset = parent->opset;
  flow->arguments = parent->arguments;
  for (int i = 0; i < node->reads.count; i++) {
    const trm_name *outer = &parent->names.at[node->reads.at[i]];
    if (trm_name_index(flow, outer->text) != TRM_NONE) continue;
    trm_name *own = add_name(flow, outer->text, TRM_NONE);
    own->outer = node->reads.at[i];
    own->constant = outer->constant;
    own->weight = outer->weight;
  }
  return flow;
}

trm_flow *trm_body_flow(trm_flow *parent, const trm_flow_node *node,
                        const trm_onnx_graph *subgraph) {
  if (parent->depth == TRM_ONNX_MAX_DEPTH)
    trm_raise(TRM_UNSUPPORTED, "subgraphs and functions nest deeper than the limit of %d",
              TRM_ONNX_MAX_DEPTH);
  trm_flow *flow =
      subgraph ? subgraph_flow(parent, node, subgraph) : function_flow(parent, node->stored);
  flow->depth = parent->depth + 1;
  return finish_flow(flow);
}

static bool exists(const trm_flow *flow, const bool *is_done, int name) {
  int maker = flow->names.at[name].maker;
  return maker == TRM_NONE || is_done[maker];
}

trm_stage *trm_stage_for(trm_flow *flow, const bool *is_done) {
  trm_runner *runner = flow->runner;
  trm_arena *arena = &runner->arena;
  size_t node_count = (size_t)flow->graph->nodes.count;
  trm_stage *stage = trm_table_find(&flow->stages, is_done, node_count);
  if (stage) return stage;

  stage = TRM_NEW(arena, trm_stage, 1);
  stage->is_done = trm_copy(arena, is_done, node_count);
  stage->is_last = true;
  bool *is_read = TRM_NEW(trm_scratch(), bool, flow->names.count);
  for (int i = 0; i < flow->graph->nodes.count; i++) {
    if (is_done[i]) continue;
    trm_indices reads = flow->nodes[i].reads;
    bool is_ready = true;
    for (int j = 0; j < reads.count; j++) {
      is_read[reads.at[j]] = true;
      is_ready &= exists(flow, is_done, reads.at[j]);
    }
    if (is_ready) TRM_PUSH(arena, stage->ready, i);
    stage->is_last = false;
  }
  for (int i = 0; i < flow->names.count; i++) {
    const trm_name *name = &flow->names.at[i];
    if (name->constant || !exists(flow, is_done, i)) continue;
    if (is_read[i]) TRM_PUSH(arena, stage->live, i);
    if (!is_read[i] && !name->is_output) TRM_PUSH(arena, stage->dead, i);
  }
  stage->after_ready = TRM_NEW(arena, trm_stage *, stage->ready.count);
  stage->variants = trm_variants_new(arena, runner->workspace);
  TRM_PUSH(arena, runner->stages, stage);
  return *trm_table_slot(&flow->stages, is_done, node_count) = stage;
}
