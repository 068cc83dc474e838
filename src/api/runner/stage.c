/* Compiling and running the nodes that can follow a stage as one session. */
#include <string.h>

#include "api/runner/flow.h"
#include "base/machine.h"
#include "ir/sizes.h"
#include "runtime/variables.h"

/* The stage's values as a trm_call. A tensor gives its dimensions, and then its elements if the
 * compiler is to know them. */
typedef struct {
  trm_call call;
  int *first_slots; /* By name. */
} description;

typedef struct {
  int name;
  bool is_known;
  uint64_t varying; /* As in trm_datum. */
} result;

/* What a variant's session takes and gives. */
typedef struct {
  trm_indices inputs;
  TRM_VEC(result) results;
  trm_stage *next;
} wiring;

typedef struct {
  trm_flow *flow;
  const trm_stage *stage;
  const trm_data *values;
  description described;
  const bool *varies; /* By slot. NULL if there are to be no symbols. */
  trm_module *module;
  trm_import import;
  trm_scope scope;
  trm_indices inputs, weights;
  trm_table taken_names; /* Of symbols. */
  bool *is_done;
  bool has_learned; /* Something that makes this import the wrong one. */

} builder;

static bool is_known(const trm_flow *flow, const trm_data *values, int name) {
  /* A loop's first state may be a constant, but the later ones would each take a variant. */
  bool is_input = flow->names.at[name].maker == TRM_NONE && flow->names.at[name].outer == TRM_NONE;
  return (values->at[name]->is_known && !is_input) || flow->names.at[name].decides_sizes;
}

static bool is_tensor(const trm_datum *datum) {
  return datum && datum->value.kind == TRM_VALUE_TENSOR;
}

static description describe(const trm_flow *flow, const trm_stage *stage, const trm_data *values) {
  typedef struct {
    uint8_t value_kind; /* Zero if it was left out. */
    uint8_t dtype, rank, is_known;
  } kind;
  kind *kinds = TRM_NEW(trm_scratch(), kind, stage->live.count);
  int *first_slots = TRM_NEW(trm_scratch(), int, flow->names.count);
  TRM_VEC(int64_t) given = {0};
  for (int i = 0; i < stage->live.count; i++) {
    int name = stage->live.at[i];
    const trm_datum *datum = values->at[name];
    if (!datum) continue;
    kinds[i].value_kind = (uint8_t)(1 + datum->value.kind);
    if (datum->value.kind != TRM_VALUE_TENSOR) continue;
    const trm_type *type = &datum->value.type;
    kinds[i].dtype = (uint8_t)type->dtype;
    kinds[i].rank = (uint8_t)type->rank;
    kinds[i].is_known = is_known(flow, values, name);
    first_slots[name] = given.count;
    for (int axis = 0; axis < type->rank; axis++) TRM_PUSH(trm_scratch(), given, type->dims[axis]);
    if (kinds[i].is_known)
      for (int64_t j = 0; j < trm_type_elements(type); j++)
        TRM_PUSH(trm_scratch(), given, trm_load(type->dtype, datum->value.data, j).i);
  }
  /* Slots move if a known tensor changes its length, so that is part of the kind. */
  trm_text bytes = {.arena = trm_scratch()};
  trm_append_bytes(&bytes, kinds, (size_t)stage->live.count * sizeof *kinds);
  for (int i = 0; i < stage->live.count; i++)
    if (kinds[i].is_known) trm_append_bytes(&bytes, &first_slots[stage->live.at[i]], sizeof(int));
  return (description){{bytes.chars, bytes.length, given.at, given.count}, first_slots};
}

static trm_size give(const builder *s, int slot, bool varies, const char *label) {
  return trm_size_given(slot, s->described.call.given[slot],
                        s->varies && (varies || s->varies[slot]), label);
}

/* The name that the model declares, for the first dimension to have it. */
static const char *label_of(builder *s, const trm_name *name, int axis) {
  const char *declared = name->declared ? name->declared->dim_names[axis] : NULL;
  if (declared && !trm_table_find(&s->taken_names, declared, strlen(declared))) {
    *trm_table_slot(&s->taken_names, declared, strlen(declared)) = s;
    return declared;
  }
  return trm_format(trm_scratch(), "%s.shape[%d]", name->text, axis);
}

static trm_tensor *known_tensor(builder *s, int index) {
  const trm_datum *datum = s->values->at[index];
  const trm_type *type = &datum->value.type;
  const char *text = s->flow->names.at[index].text;
  int slot = s->described.first_slots[index], count = (int)trm_type_elements(type);
  trm_builder b = {.graph = s->scope.graph};
  bool holds_sizes =
      (type->dtype == TRM_INT64 || type->dtype == TRM_INT32) && count <= TRM_MOST_SIZES;
  /* One number that a stage has worked out from data, such as a length, is sure to change. */
  uint64_t varying =
      datum->is_known ? datum->varying : count == 1 && s->flow->names.at[index].maker != TRM_NONE;
  for (int axis = 0; axis < type->rank; axis++)
    trm_size_given(slot++, type->dims[axis], false, text);
  trm_size *sizes = TRM_NEW(trm_scratch(), trm_size, count);
  for (int i = 0; i < count; i++, slot++) {
    const char *label = type->rank ? trm_format(trm_scratch(), "%s[%d]", text, i) : text;
    sizes[i] = holds_sizes ? give(s, slot, varying >> i & 1, label)
                           : trm_size_given(slot, s->described.call.given[slot], false, label);
  }
  return holds_sizes ? trm_size_tensor(&b, type, sizes) : trm_constant(&b, type, datum->value.data);
}

static bool is_open(const trm_name *name, int axis) {
  return name->declared && (name->declared->type.rank < 0 || name->declared->type.dims[axis] < 0);
}

static trm_tensor *input_tensor(builder *s, int index) {
  const trm_datum *datum = s->values->at[index];
  const trm_name *name = &s->flow->names.at[index];
  trm_type type = datum->value.type;
  for (int axis = 0; axis < type.rank; axis++)
    type.dims[axis] = give(s, s->described.first_slots[index] + axis,
                           (!datum->is_known && datum->varying >> axis & 1) ||
                               (s->flow->runner->starts_symbolic && is_open(name, axis)),
                           label_of(s, name, axis));
  TRM_PUSH(trm_scratch(), s->inputs, index);
  return trm_tensor_new(s->scope.graph, TRM_TENSOR_INPUT, name->text, &type, NULL);
}

static bool is_repeated_byte(const trm_value *value) {
  return !memcmp(value->data, (const char *)value->data + 1, trm_type_bytes(&value->type) - 1);
}

static trm_tensor *constant_tensor(builder *s, int index) {
  const trm_name *name = &s->flow->names.at[index];
  const trm_value *value = &name->constant->value;
  if (!name->weight || name->decides_sizes)
    return trm_tensor_new(s->scope.graph, TRM_TENSOR_CONSTANT, name->text, &value->type,
                          value->data);
  /* Zero points are mostly all alike, and a product that knows it does less. */
  if (value->type.rank == 1 && trm_dtype_size(value->type.dtype) == 1 && is_repeated_byte(value)) {
    trm_builder b = {.graph = s->scope.graph};
    trm_tensor *first = trm_constant(&b, &(trm_type){.dtype = value->type.dtype}, value->data);
    return trm_emit(&b, "Expand", TRM_LIST(first, trm_int_vector(&b, 1, value->type.dims)),
                    TRM_NO_ATTRS);
  }
  TRM_PUSH(trm_scratch(), s->weights, index);
  return trm_tensor_new(s->scope.graph, TRM_TENSOR_VARIABLE, name->text, &value->type, NULL);
}

/* Binds what the node reads from before the stage. False if it must wait for a later one. */
static bool bind_operands(builder *s, const trm_flow_node *node) {
  const trm_flow *flow = s->flow;
  for (int i = 0; i < node->reads.count; i++) {
    const trm_name *name = &flow->names.at[node->reads.at[i]];
    const trm_datum *datum = s->values->at[node->reads.at[i]];
    if ((name->maker != TRM_NONE && !s->is_done[name->maker]) || (datum && !is_tensor(datum)))
      return false;
  }
  for (int i = 0; i < node->reads.count; i++) {
    int index = node->reads.at[i];
    const trm_name *name = &flow->names.at[index];
    if (trm_scope_find(&s->scope, name->text)) continue;
    trm_scope_bind(&s->scope, name->text,
                   name->constant                     ? constant_tensor(s, index)
                   : !s->values->at[index]            ? NULL
                   : is_known(flow, s->values, index) ? known_tensor(s, index)
                                                      : input_tensor(s, index));
  }
  return true;
}

static trm_status try_to_import(builder *s, const trm_flow_node *node) {
  TRM_ENTER();
  trm_import_node(&s->import, &s->scope, node->stored);
  return TRM_LEAVE();
}

/* The name, among those that the node reads, that `x` is a view or a cast of. */
static int name_behind(const builder *s, const trm_flow_node *node, const trm_tensor *x) {
  for (; x; x = x->producer && x->producer->inputs.count ? x->producer->inputs.at[0] : NULL)
    for (int i = 0; i < node->reads.count; i++)
      if (!strcmp(s->flow->names.at[node->reads.at[i]].text, x->name)) return node->reads.at[i];
  return TRM_NONE;
}

static bool can_interpret(const trm_flow *flow, const trm_onnx_node *node) {
  return trm_onnx_callee(flow->runner->model, node) ||
         (!*node->domain && trm_word_index("If Loop", node->type) >= 0);
}

/* An op finds that it needs the elements of an operand only as it expands, at any depth, and it
 * leaves by an error. Gives whether this failure is such a one, and notes what to do about it. */
static bool defers(builder *s, int index, trm_code code, const trm_tensor *needed) {
  trm_flow *flow = s->flow;
  trm_flow_node *node = &flow->nodes[index];
  if ((code != TRM_INVALID && code != TRM_UNSUPPORTED) || !s->import.can_defer) return false;
  if (can_interpret(flow, node->stored))
    return node->is_interpreted = needed || s->import.must_defer;
  int name = code == TRM_UNSUPPORTED ? name_behind(s, node, needed) : TRM_NONE;
  if (name == TRM_NONE) return false;
  trm_name *awaited = &flow->names.at[name];
  bool is_at_hand = awaited->maker == TRM_NONE || s->stage->is_done[awaited->maker];
  if (is_at_hand && awaited->decides_sizes) return false;
  awaited->decides_sizes = true;
  s->has_learned |= is_at_hand;
  return true;
}

static void import_nodes(builder *s) {
  trm_flow *flow = s->flow;
  trm_graph *graph = s->scope.graph;
  const trm_tensor **needed = s->module->needed = TRM_NEW(&s->module->arena, const trm_tensor *, 1);
  bool has_any = false;
  for (int i = 0; i < flow->graph->nodes.count; i++) {
    if (s->is_done[i] || flow->nodes[i].is_interpreted || !bind_operands(s, &flow->nodes[i]))
      continue;
    int op_count = graph->ops.count;
    *needed = NULL;
    s->import.must_defer = false;
    s->import.depth = flow->depth;
    trm_status failure = try_to_import(s, &flow->nodes[i]);
    has_any |= s->is_done[i] = !failure;
    if (!failure) continue;
    if (!defers(s, i, trm_status_code(failure), *needed)) trm_propagate(failure);
    trm_status_free(failure);
    graph->ops.count = op_count;
  }
  s->has_learned |= !has_any;
  /* Where sizes depend on data, no two runs are alike, and fixed variants would go to waste. */
  if (!flow->runner->starts_symbolic && memchr(s->is_done, false, (size_t)flow->graph->nodes.count))
    s->has_learned = flow->runner->starts_symbolic = true;
  s->module->needed = NULL;
}

static builder *import_stage(trm_flow *flow, const trm_stage *stage, const trm_data *values,
                             description described, const bool *varies) {
  trm_runner *runner = flow->runner;
  trm_arena *arena = trm_arena_child(trm_scratch());
  trm_module *module = trm_module_new(trm_scratch());
  trm_module_share(runner->constants, &module->arena);
  trm_use_symbols(module->symbols = trm_symbols_new(&module->arena));
  builder *s = TRM_NEW(trm_scratch(), builder, 1);
  *s = (builder){
      .flow = flow,
      .stage = stage,
      .values = values,
      .described = described,
      .varies = varies,
      .module = module,
      .import = {.model = runner->model, .arena = arena, .written.arena = arena, .can_defer = true},
      .scope = {.names.arena = arena,
                .graph = module->graphs.at[TRM_MAIN_GRAPH],
                .opset = flow->opset,
                .arguments = flow->arguments},
      .taken_names.arena = arena,
      .is_done = trm_copy(arena, stage->is_done, (size_t)flow->graph->nodes.count)};
  import_nodes(s);
  return s;
}

/* The results are the new values that the next stage, or the graph's caller, needs. */
static wiring wire(builder *s) {
  const trm_flow *flow = s->flow;
  wiring wired = {.inputs = s->inputs, .next = trm_stage_for(s->flow, s->is_done)};
  bool *is_live = TRM_NEW(trm_scratch(), bool, flow->names.count);
  for (int i = 0; i < wired.next->live.count; i++) is_live[wired.next->live.at[i]] = true;
  for (int i = 0; i < flow->names.count; i++) {
    const trm_name *name = &flow->names.at[i];
    bool is_new =
        name->maker != TRM_NONE && s->is_done[name->maker] && !s->stage->is_done[name->maker];
    if (!is_new || !(is_live[i] || name->is_output)) continue;
    trm_tensor *y = trm_scope_find(&s->scope, name->text);
    /* A float that is known cannot be a symbol, so each value would take a variant. */
    bool is_known = !trm_is_float(y->type.dtype) && (y->sizes || trm_is_known(y));
    result made = {i, is_known && trm_elements(y) <= TRM_MOST_SIZES};
    const trm_size *sizes = made.is_known ? y->sizes : y->type.dims;
    int count = !made.is_known ? y->type.rank : sizes ? (int)trm_elements(y) : 0;
    for (int j = 0; j < count; j++)
      made.varying |= (uint64_t)trm_is_symbolic(trm_size_settled(sizes[j])) << j;
    trm_graph_add_output(s->scope.graph, y);
    TRM_PUSH(trm_scratch(), wired.results, made);
  }
  return wired;
}

static double seconds_since(int64_t start) { return (double)(trm_nanoseconds() - start) * 1e-9; }

/* Gives no variant if the import taught the flow something. */
static trm_status compile(trm_flow *flow, trm_stage *stage, const trm_data *values,
                          description described, const bool *varies, trm_variant **out_variant) {
  TRM_ENTER();
  trm_runner *runner = flow->runner;
  int64_t start = trm_nanoseconds();
  builder *s = import_stage(flow, stage, values, described, varies);
  runner->info.import_seconds += seconds_since(start);
  if (s->has_learned) return TRM_LEAVE();

  start = trm_nanoseconds();
  wiring wired = wire(s);
  trm_variant *variant =
      trm_add_variant(stage->variants, &described.call, s->module, &runner->options, NULL);
  trm_session *session = variant->session;
  for (int i = 0; i < s->weights.count; i++)
    trm_attach_read_only(session, s->module->variables.at[i]->id,
                         flow->names.at[s->weights.at[i]].weight);
  wired.inputs.at =
      trm_copy(&session->arena, wired.inputs.at, (size_t)wired.inputs.count * sizeof(int));
  wired.results.at =
      trm_copy(&session->arena, wired.results.at, (size_t)wired.results.count * sizeof(result));
  variant->payload = trm_copy(&session->arena, &wired, sizeof wired);
  runner->info.compile_seconds += seconds_since(start);
  runner->info.compilations++;
  *out_variant = variant;
  return TRM_LEAVE();
}

static trm_variant *find_or_compile(trm_flow *flow, trm_stage *stage, const trm_data *values) {
  description described = describe(flow, stage, values);
  trm_variant *variant = trm_find_variant(stage->variants, &described.call, 0);
  /* One that ran out of memory before it was wired is passed over. */
  while (variant && !variant->payload)
    variant = trm_find_variant(stage->variants, &described.call, variant->number);
  if (variant) return variant;
  const bool *varies =
      flow->runner->takes_symbols ? trm_varying_slots(stage->variants, &described.call) : NULL;
  trm_status failure = compile(flow, stage, values, described, varies, &variant);
  /* If these sizes are wrong for the model, the error should have numbers in it, not symbols. */
  trm_code code = trm_status_code(failure);
  if (varies && (code == TRM_INVALID || code == TRM_UNSUPPORTED)) {
    trm_status_free(failure);
    failure = compile(flow, stage, values, described, NULL, &variant);
  }
  trm_propagate(failure);
  return variant;
}

static void run_session(trm_runner *runner, trm_session *session, const trm_binding *bindings,
                        int count) {
  trm_session_info info;
  trm_session_describe(session, &info);
  if (info.is_random) trm_session_set_random_state(session, &runner->random);
  trm_propagate(trm_session_run(session, bindings, count));
  if (info.is_random) trm_session_get_random_state(session, &runner->random);
  runner->info.device = info.device;
  runner->info.threads = info.threads;
  runner->info.stages++;
  runner->info.launches += info.launch_count;
  runner->info.working_bytes = TRM_MAX(runner->info.working_bytes, info.working_bytes);
}

static trm_binding binding_for(const trm_datum *datum) {
  return (trm_binding){.data = datum->value.data, .bytes = trm_type_bytes(&datum->value.type)};
}

trm_stage *trm_run_stage(trm_flow *flow, trm_stage *stage, trm_data *values) {
  const trm_variant *variant = find_or_compile(flow, stage, values);
  if (!variant) return stage;
  const wiring *wired = variant->payload;
  int count = wired->inputs.count;
  trm_binding *bindings = TRM_NEW(trm_scratch(), trm_binding, count + wired->results.count);
  for (int i = 0; i < count; i++) bindings[i] = binding_for(values->at[wired->inputs.at[i]]);
  for (int i = 0; i < wired->results.count; i++, count++) {
    result made = wired->results.at[i];
    trm_datum *y =
        trm_new_tensor(&values->at[made.name], &trm_session_stream(variant->session, count)->type);
    y->is_known = made.is_known;
    y->varying = made.varying;
    bindings[count] = binding_for(y);
  }
  run_session(flow->runner, variant->session, bindings, count);
  return wired->next;
}

static void describe_waiting(trm_text *text, const trm_flow_node *node) {
  char words[256];
  trm_describe_source(&(trm_source){node->stored->origin, node->stored->type}, words, sizeof words);
  trm_append(text, "a run stops at %s, whose sizes depend on data\n", words);
}

void trm_predict_stage(trm_text *text, trm_flow *flow, const trm_data *values) {
  const trm_stage *stage = flow->first;
  bool started_symbolic = flow->runner->starts_symbolic;
  flow->runner->starts_symbolic = true;
  description described = describe(flow, stage, values);
  const bool *varies = TRM_NEW(trm_scratch(), bool, described.call.given_count);
  builder *s = import_stage(flow, stage, values, described, varies);
  flow->runner->starts_symbolic = started_symbolic;
  trm_formulas *formulas = trm_formulas_new(trm_arena_child(trm_scratch()));
  trm_finish_formulas(formulas);
  trm_append(text, "%s", trm_describe_formulas(formulas));
  for (int i = 0; i < flow->graph->outputs.count; i++) {
    const trm_tensor *y = trm_scope_find(&s->scope, flow->graph->outputs.at[i].value.name);
    trm_type type = y ? trm_type_of(y->type.dtype, y->type.rank, y->type.dims) : (trm_type){0};
    if (y && trm_is_symbolic_type(&type))
      trm_append(text, "output %s: %s\n", y->name, trm_show(&type).text);
  }
  const trm_stage *next = trm_stage_for(flow, s->is_done);
  for (int i = 0; i < next->ready.count; i++)
    describe_waiting(text, &flow->nodes[next->ready.at[i]]);
}
