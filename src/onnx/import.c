/* Scopes, and the walk over a graph's nodes. */
#include "onnx/import.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "ir/sizes.h"

struct trm_onnx_scope {
  trm_arena arena;
  trm_scope top;
};

/* Stands for an argument that a function's caller left out. */
static trm_tensor omitted;

/* A `describe` for a kind of thing and its name. */
static void describe_named(const void *subject, char *out, size_t capacity) {
  const char *const *words = subject;
  snprintf(out, capacity, "%s '%s'", words[0], words[1]);
}

#define NAMED(kind, name) \
  { describe_named, (const char *[]){kind, name}, NULL }

trm_tensor *trm_scope_find(const trm_scope *scope, const char *name) {
  return trm_table_find(&scope->names, name, strlen(name));
}

void trm_scope_bind(trm_scope *scope, const char *name, trm_tensor *x) {
  *trm_table_slot(&scope->names, name, strlen(name)) = x ? x : &omitted;
}

/* Known values stay known inside a subgraph, since they may decide shapes there. */
static trm_tensor *find(trm_scope *scope, const char *name) {
  trm_tensor *x = trm_scope_find(scope, name);
  if (x || !scope->parent) return x;
  trm_tensor *outer = find(scope->parent, name);
  if (!outer || outer == &omitted || outer->graph == scope->graph) return outer;
  if (trm_is_known(outer)) {
    x = trm_tensor_new(scope->graph, TRM_TENSOR_CONSTANT, name, &outer->type, outer->data);
  } else if (outer->sizes) {
    x = trm_size_tensor(&(trm_builder){.graph = scope->graph}, &outer->type, outer->sizes);
  } else {
    x = trm_tensor_new(scope->graph, TRM_TENSOR_INPUT, name, &outer->type, NULL);
    TRM_PUSH(scope->names.arena, scope->captured, outer);
  }
  trm_scope_bind(scope, name, x);
  return x;
}

static trm_tensor *require(trm_scope *scope, const char *name) {
  trm_tensor *x = find(scope, name);
  TRM_REQUIRE(x, "'%s' is no input, no initializer and no output of a node", name);
  TRM_REQUIRE(!x->erased, "the op that made '%s' was erased", name);
  return x;
}

static trm_scope *new_scope(trm_import *import, trm_scope scope) {
  scope.names.arena = import->arena;
  return trm_copy(import->arena, &scope, sizeof scope);
}

trm_scope *trm_scope_below(const trm_node *n, trm_graph *graph) {
  return new_scope(n->import, (trm_scope){.graph = graph,
                                          .parent = n->scope,
                                          .opset = n->scope->opset,
                                          .arguments = n->scope->arguments});
}

const trm_rule *trm_rules_of(const char *domain) {
  if (!strcmp(domain, "com.microsoft")) return trm_microsoft_rules;
  return !*domain ? trm_onnx_rules : !strcmp(domain, "ai.graphcore") ? trm_graphcore_rules : NULL;
}

/* Takes the next word off the front of a list, or gives NULL. */
static const char *next_word(const char **words) {
  if (!*words || !**words) return NULL;
  size_t length = strcspn(*words, " ");
  const char *word = trm_format(trm_scratch(), "%.*s", (int)length, *words);
  *words += length + ((*words)[length] == ' ');
  return word;
}

static void apply(const trm_rule *rule, trm_node *n) {
  if (rule->before && n->scope->opset >= rule->before) return;
  if (trm_word_index(rule->types, n->stored->type) < 0) return;
  const char *name, *dropped = rule->drop, *moved = rule->to_inputs;
  while ((name = next_word(&dropped))) trm_take_attr(n, name);
  for (int index = 1; (name = next_word(&moved)); index++) {
    trm_tensor *x = trm_take_constant(n, name, trm_operand(n, 0)->type.dtype);
    if (x) trm_give_input(n, index, x);
  }
  if (rule->rename) n->type = rule->rename;
  if (rule->adapt) rule->adapt(n);
}

static void apply_rules(trm_node *n, const trm_onnx_node *node) {
  int64_t opset = n->scope->opset;
  if (trm_onnx_needs_runner(node->domain, node->type)) {
    n->import->must_defer = true;
    trm_raise(TRM_UNSUPPORTED, "%s", trm_onnx_needs_runner(node->domain, node->type));
  }
  if (!*node->domain) {
    TRM_REQUIRE(opset, "the model names no ONNX opset; is it truncated?");
    if (opset < 1 || opset > TRM_ONNX_NEWEST_OPSET)
      trm_raise(TRM_UNSUPPORTED, "opset %" PRId64 " is not supported, only 1 to %d", opset,
                TRM_ONNX_NEWEST_OPSET);
  }
  for (const trm_rule *rule = trm_rules_of(node->domain); rule->types && !n->is_done; rule++)
    apply(rule, n);
  for (const trm_rule *rule = trm_popart_rules; rule->types && n->is_from_popart && !*node->domain;
       rule++)
    apply(rule, n);
  trm_emit_node(n);
}

static void inline_function(trm_node *n, const trm_onnx_function *function) {
  const trm_onnx_graph *body = &function->body;
  trm_scope *scope = new_scope(
      n->import,
      (trm_scope){.graph = n->scope->graph, .opset = function->opset, .arguments = n->attrs});
  if (!scope->opset) scope->opset = n->scope->opset;
  for (int i = 0; i < function->defaults.count; i++)
    TRM_PUSH(trm_scratch(), scope->arguments, function->defaults.at[i]);
  TRM_REQUIRE(n->inputs.count <= body->inputs.count, "takes at most %d inputs, but has %d",
              body->inputs.count, n->inputs.count);
  trm_tensors inputs = trm_join(n->inputs, trm_tensors_new(body->inputs.count - n->inputs.count));
  n->outputs = trm_import_body(n->import, scope, body, inputs);
}

trm_onnx_attrs trm_resolve_attrs(const trm_onnx_node *node, trm_onnx_attrs arguments) {
  trm_onnx_attrs attrs = {0};
  for (int i = 0; i < node->attrs.count; i++) {
    const trm_onnx_attr *attr = &node->attrs.at[i], *value = attr->reference ? NULL : attr;
    for (int j = 0; !value && j < arguments.count; j++)
      if (!strcmp(arguments.at[j].plain.name, attr->reference)) value = &arguments.at[j];
    if (!value) continue;
    TRM_PUSH(trm_scratch(), attrs, *value);
    attrs.at[attrs.count - 1].plain.name = attr->plain.name;
  }
  return attrs;
}

static void gather_operands(trm_node *n, const trm_onnx_node *node) {
  n->inputs = trm_tensors_new(node->inputs.count);
  for (int i = 0; i < node->inputs.count; i++) {
    trm_tensor *x = *node->inputs.at[i] ? require(n->scope, node->inputs.at[i]) : NULL;
    n->inputs.at[i] = x == &omitted ? NULL : x;
  }
  n->attrs = trm_resolve_attrs(node, n->scope->arguments);
  /* Only for Split does the number of outputs matter when the last ones are unused. */
  n->output_count = node->outputs.count;
  while (n->output_count && !*node->outputs.at[n->output_count - 1] &&
         strcmp(node->type, "Split") != 0)
    n->output_count--;
}

/* Every name gets a tensor of its own, since streams and anchors go by name. */
static void name_results(trm_node *n, const trm_onnx_node *node, int first_new_id) {
  TRM_REQUIRE(n->outputs.count >= n->output_count, "has %d outputs, but %d are asked for",
              n->outputs.count, n->output_count);
  for (int i = 0; i < n->output_count; i++) {
    const char *name = node->outputs.at[i];
    if (!*name) continue;
    trm_tensor *y = n->outputs.at[i];
    if (y->id < first_new_id || *y->name) y = trm_emit(n->b, "Identity", TRM_LIST(y), TRM_NO_ATTRS);
    y->name = trm_copy_string(trm_builder_arena(n->b), name);
    trm_scope_bind(n->scope, name, y);
  }
}

static void spend(trm_import *import, int nodes) {
  import->nodes += nodes;
  if (import->nodes <= TRM_ONNX_MAX_NODES) return;
  import->can_defer = false;
  trm_raise(TRM_UNSUPPORTED, "the model is over the limit of %d nodes", TRM_ONNX_MAX_NODES);
}

void trm_import_node(trm_import *import, trm_scope *scope, const trm_onnx_node *node) {
  trm_module *module = scope->graph->module;
  trm_builder b = {scope->graph, trm_source_new(module, node->type, &node->origin), false};
  trm_context context = {trm_describe_source, b.source, NULL};
  trm_context_push(&context);
  /* A very wide node counts as several, so that inlining it many times is bounded too. */
  spend(
      import,
      1 + (node->inputs.count + node->outputs.count + node->attrs.count + node->hints.count) / 16);
  trm_node n = {.import = import, .scope = scope, .b = &b, .stored = node, .type = node->type};
  n.is_from_popart = trm_onnx_hint(node, "__debug_info_id").count > 0;
  gather_operands(&n, node);
  int first_new_id = module->tensors.count;
  const trm_onnx_function *function = trm_onnx_callee(import->model, node);
  if (function)
    inline_function(&n, function);
  else
    apply_rules(&n, node);
  name_results(&n, node, first_new_id);
  trm_context_pop(&context);
}

trm_tensor *trm_load_initializer(trm_onnx_model *model, const trm_onnx_tensor *stored,
                                 trm_graph *graph, trm_tensor_kind kind) {
  trm_context context = NAMED("initializer", stored->value.name);
  trm_context_push(&context);
  trm_tensor *x = trm_onnx_load(model, stored, graph, kind);
  x->name = trm_copy_string(&graph->module->arena, stored->value.name);
  trm_context_pop(&context);
  return x;
}

static void import_contents(trm_import *import, trm_scope *scope, const trm_onnx_graph *graph) {
  for (int i = 0; i < graph->initializers.count; i++) {
    const trm_onnx_tensor *stored = &graph->initializers.at[i];
    if (!trm_scope_find(scope, stored->value.name))
      trm_scope_bind(
          scope, stored->value.name,
          trm_load_initializer(import->model, stored, scope->graph, TRM_TENSOR_CONSTANT));
  }
  for (int i = 0; i < graph->nodes.count; i++) trm_import_node(import, scope, &graph->nodes.at[i]);
}

static trm_tensors find_outputs(trm_scope *scope, const trm_onnx_graph *graph) {
  trm_tensors outputs = trm_tensors_new(graph->outputs.count);
  for (int i = 0; i < outputs.count; i++) {
    const char *name = graph->outputs.at[i].value.name;
    outputs.at[i] = require(scope, name);
    TRM_REQUIRE(outputs.at[i] != &omitted, "output '%s' is an input that was left out", name);
  }
  return outputs;
}

trm_tensors trm_import_body(trm_import *import, trm_scope *scope, const trm_onnx_graph *body,
                            trm_tensors inputs) {
  if (++import->depth > TRM_ONNX_MAX_DEPTH) {
    import->can_defer = false;
    trm_raise(TRM_UNSUPPORTED, "subgraphs and functions nest deeper than the limit of %d",
              TRM_ONNX_MAX_DEPTH);
  }
  TRM_REQUIRE(inputs.count == body->inputs.count, "graph '%s' has %d inputs, but is given %d",
              body->name, body->inputs.count, inputs.count);
  spend(import, 1 + (inputs.count + body->initializers.count + body->outputs.count) / 4);
  for (int i = 0; i < inputs.count; i++)
    trm_scope_bind(scope, body->inputs.at[i].value.name, inputs.at[i]);
  import_contents(import, scope, body);
  import->depth--;
  return find_outputs(scope, body);
}

static void add_input(trm_onnx_model *model, trm_scope *scope, int index) {
  const trm_onnx_value *input = &model->inputs[index];
  const char *refused = model->graph.inputs.at[index].refused;
  if (trm_scope_find(scope, input->name)) return;
  trm_context context = NAMED("input", input->name);
  trm_context_push(&context);
  if (refused) trm_raise(TRM_UNSUPPORTED, "is %s, which is not supported", refused);
  trm_type type = trm_onnx_type(input);
  trm_scope_bind(scope, input->name,
                 trm_tensor_new(scope->graph, TRM_TENSOR_INPUT, input->name, &type, NULL));
  trm_context_pop(&context);
}

static void import_model(trm_scope *scope, trm_onnx_model *model, const trm_onnx_options *options) {
  trm_import import = {.model = model, .arena = trm_arena_child(trm_scratch())};
  import.written.arena = import.arena;
  if (options) import.options = *options;
  trm_onnx_require_supported(model, false);
  scope->opset = model->opset;
  for (int i = 0; i < model->info.input_count; i++) add_input(model, scope, i);
  import_contents(&import, scope, &model->graph);
}

trm_status trm_onnx_import(trm_onnx_scope *scope, trm_onnx_model *model,
                           const trm_onnx_options *options) {
  TRM_ENTER();
  trm_onnx_push_path(model, &(trm_context){0});
  import_model(&scope->top, model, options);
  return TRM_LEAVE();
}

trm_status trm_onnx_to_module(trm_onnx_model *model, trm_module **out_module) {
  TRM_ENTER();
  trm_onnx_push_path(model, &(trm_context){0});
  trm_module *module = trm_module_new(trm_scratch());
  trm_scope scope = {.names.arena = trm_arena_child(trm_scratch()),
                     .graph = module->graphs.at[TRM_MAIN_GRAPH]};
  import_model(&scope, model, NULL);
  trm_tensors outputs = find_outputs(&scope, &model->graph);
  for (int i = 0; i < outputs.count; i++) trm_graph_add_output(scope.graph, outputs.at[i]);
  atomic_fetch_add(&module->owners, 1);
  *out_module = module;
  return TRM_LEAVE();
}

trm_status trm_onnx_add_initializer(trm_onnx_model *model, const char *name, trm_module *module,
                                    trm_graph_id graph, trm_tensor_kind kind,
                                    trm_tensor_id *out_tensor) {
  TRM_ENTER();
  trm_onnx_push_path(model, &(trm_context){0});
  const trm_onnx_tensor *stored = trm_table_find(&model->initializers, name, strlen(name));
  TRM_REQUIRE(stored, "there is no initializer '%s'", name);
  TRM_REQUIRE(
      kind == TRM_TENSOR_CONSTANT || (kind == TRM_TENSOR_VARIABLE && graph == TRM_MAIN_GRAPH),
      "initializer '%s' can only be a constant, or a variable of the main graph", name);
  *out_tensor = trm_load_initializer(model, stored, trm_graph_at(module, graph), kind)->id;
  return TRM_LEAVE();
}

trm_status trm_onnx_scope_create(trm_module *module, trm_graph_id graph,
                                 trm_onnx_scope **out_scope) {
  TRM_ENTER();
  trm_graph *target = trm_graph_at(module, graph);
  /* Built in scratch memory, so that a failure frees it, and then taken from there. */
  trm_arena *arena = trm_arena_child(trm_scratch());
  trm_onnx_scope *scope = TRM_NEW(arena, trm_onnx_scope, 1);
  trm_module_share(module, arena);
  *scope = (trm_onnx_scope){*arena, {.names.arena = &scope->arena, .graph = target}};
  *arena = (trm_arena){0};
  *out_scope = scope;
  return TRM_LEAVE();
}

void trm_onnx_scope_free(trm_onnx_scope *scope) {
  if (!scope) return;
  trm_arena arena = scope->arena; /* The scope lives in its own arena. */
  trm_arena_free(&arena);
}

trm_status trm_onnx_scope_bind(trm_onnx_scope *scope, const char *name, trm_tensor_id tensor) {
  TRM_ENTER();
  const trm_graph *graph = scope->top.graph;
  trm_tensor *x = trm_tensor_at(graph->module, tensor);
  TRM_REQUIRE(x->graph == graph, "'%s' cannot be bound to a tensor of graph '%s' in graph '%s'",
              name, x->graph->name, graph->name);
  trm_scope_bind(&scope->top, name, x);
  return TRM_LEAVE();
}

trm_tensor_id trm_onnx_scope_find(const trm_onnx_scope *scope, const char *name) {
  const trm_tensor *x = trm_scope_find(&scope->top, name);
  return x ? x->id : TRM_NONE;
}
