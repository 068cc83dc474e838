#include "ir/builder.h"

#include <string.h>

#include "ir/sizes.h"

static trm_arena *lasting_arena(trm_module *module) {
  return module->lasting ? module->lasting : &module->arena;
}

const trm_source *trm_source_new(trm_module *module, const char *type, const trm_origin *origin) {
  trm_source *source = TRM_NEW(lasting_arena(module), trm_source, 1);
  source->type = trm_copy_string(lasting_arena(module), type);
  if (origin) {
    source->origin = *origin;
    source->origin.name = trm_copy_string(lasting_arena(module), origin->name);
    source->origin.file = trm_copy_string(lasting_arena(module), origin->file);
  }
  return source;
}

trm_tensor *trm_constant(trm_builder *b, const trm_type *type, const void *data) {
  trm_tensor *x = trm_tensor_new(b->graph, TRM_TENSOR_CONSTANT, NULL, type, NULL);
  bool is_large = trm_elements(x) > TRM_FOLD_ELEMENTS;
  x->data = trm_copy(is_large ? lasting_arena(b->graph->module) : trm_builder_arena(b), data,
                     trm_type_bytes(type));
  return x;
}

trm_tensor *trm_scalar_constant(trm_builder *b, trm_dtype dtype, trm_scalar value) {
  int64_t stored = 0;
  trm_store(dtype, &stored, 0, value);
  return trm_constant(b, &(trm_type){.dtype = dtype}, &stored);
}

trm_tensor *trm_number(trm_builder *b, trm_dtype dtype, double value) {
  return trm_scalar_constant(b, dtype, trm_convert((trm_scalar){.f = value}, TRM_FLOAT64, dtype));
}

trm_tensor *trm_int_vector(trm_builder *b, int count, const int64_t *values) {
  return trm_size_tensor(b, &(trm_type){TRM_INT64, 1, {count}}, values);
}

static trm_op *new_op(trm_builder *b, const trm_op_def *def, trm_tensors inputs) {
  trm_module *module = b->graph->module;
  trm_op *op = TRM_NEW(&module->arena, trm_op, 1);
  op->def = def;
  op->graph = b->graph;
  op->is_replay = b->replays;
  op->source = b->source ? b->source : trm_source_new(module, def->name, NULL);
  op->inputs.at = trm_copy(&module->arena, inputs.at, (size_t)inputs.count * sizeof(trm_tensor *));
  op->inputs.count = op->inputs.capacity = inputs.count;
  return op;
}

static trm_op *append(trm_op *op) {
  trm_module *module = op->graph->module;
  op->id = module->ops.count;
  TRM_PUSH(&module->arena, module->ops, op);
  TRM_PUSH(&module->arena, op->graph->ops, op);
  return op;
}

static void fold(trm_op *op) {
  trm_tensor *result = op->outputs.at[0];
  if (op->def->flags & (TRM_OP_EFFECT | TRM_OP_OPAQUE) || !op->def->routine ||
      !op->def->routine->run || op->def->routine->needs_scratch)
    return;
  if (trm_elements(result) > TRM_FOLD_ELEMENTS) return;
  trm_fold_sizes(op);
  if (result->data || trm_holds_symbols(op->params, op->params_bytes)) return;
  for (int i = 0; i < op->inputs.count; i++) {
    const trm_tensor *x = op->inputs.at[i];
    if (!x->data || x->kind == TRM_TENSOR_VARIABLE) return;
  }
  const void **in = TRM_NEW(trm_scratch(), const void *, op->inputs.count);
  for (int i = 0; i < op->inputs.count; i++) in[i] = op->inputs.at[i]->data;
  void *out = trm_alloc(&op->graph->module->arena, trm_type_bytes(&result->type), 1);
  trm_evaluate(op, &(trm_buffers){in, &out, NULL});
  result->data = out;
}

trm_op *trm_add_primitive(trm_builder *b, const trm_op_def *def, trm_tensors inputs,
                          const void *params, size_t params_bytes, const trm_type *result) {
  trm_op *op = new_op(b, def, inputs);
  op->params = trm_copy(trm_builder_arena(b), params, params_bytes);
  op->params_bytes = params_bytes;
  if (result) {
    trm_op_add_output(op, result);
    fold(op);
  }
  return append(op);
}

trm_tensor *trm_emit_primitive(trm_builder *b, const trm_op_def *def, trm_tensors inputs,
                               const void *params, size_t params_bytes, const trm_type *result) {
  trm_type checked = trm_type_of(result->dtype, result->rank, result->dims);
  if (!trm_type_elements(&checked)) return trm_constant(b, &checked, NULL);
  return trm_add_primitive(b, def, inputs, params, params_bytes, &checked)->outputs.at[0];
}

static void check_signature(const trm_op *op) {
  const trm_op_def *def = op->def;
  TRM_REQUIRE(op->inputs.count >= def->min_inputs, "needs at least %d inputs, but has %d",
              def->min_inputs, op->inputs.count);
  TRM_REQUIRE(op->inputs.count <= def->max_inputs, "takes at most %d inputs, but has %d",
              def->max_inputs, op->inputs.count);
  int required = def->max_inputs == TRM_VARIADIC ? op->inputs.count : def->min_inputs;
  for (int i = 0; i < required; i++) TRM_REQUIRE(op->inputs.at[i], "input %d is missing", i);
  TRM_REQUIRE(op->outputs.count >= 0 && op->outputs.count <= TRM_VARIADIC, "cannot have %d outputs",
              op->outputs.count);
  for (int i = 0; i < op->attr_count; i++)
    if (trm_word_index(def->attributes, op->attrs[i].name) < 0)
      trm_raise(TRM_UNSUPPORTED, "has no attribute '%s' (it takes: %s)", op->attrs[i].name,
                def->attributes ? def->attributes : "none");
}

static void find_bodies(trm_op *op) {
  for (int i = 0; i < op->attr_count; i++) {
    const trm_attr *attr = &op->attrs[i];
    if (attr->kind != TRM_ATTR_GRAPH) continue;
    int position = trm_word_index(op->def->attributes, attr->name);
    TRM_REQUIRE(op->def->infer && position < TRM_COUNT(op->bodies) && attr->count == 1,
                "attribute '%s' cannot be a graph", attr->name);
    op->bodies[position] = trm_graph_at(op->graph->module, (trm_graph_id)attr->ints[0]);
  }
}

static trm_tensor *cast(trm_builder *b, trm_tensor *x, trm_dtype dtype) {
  return trm_emit(b, "Cast", TRM_LIST(x), TRM_ATTRS(TRM_INT("to", dtype)));
}

/* Gives the type to round the outputs to, or 0. */
static trm_dtype widen_inputs(trm_builder *b, trm_tensors inputs) {
  trm_dtype first = 0;
  for (int i = 0; i < inputs.count; i++) {
    trm_tensor *x = inputs.at[i];
    if (!x || !trm_is_float(x->type.dtype)) continue;
    if (!first) first = x->type.dtype;
    if (trm_is_narrow(x->type.dtype)) inputs.at[i] = cast(b, x, TRM_FLOAT32);
  }
  return trm_is_narrow(first) ? first : 0;
}

/* A variable's first value is no constant. */
static trm_tensor *without_first_value(trm_tensor *x) {
  if (!x || x->kind != TRM_TENSOR_VARIABLE) return x;
  trm_tensor *unknown = trm_copy(trm_scratch(), x, sizeof *x);
  unknown->data = NULL;
  return unknown;
}

/* `x` with its sizes in their present form, or else fixed, if the op takes no symbols. */
static trm_tensor *as_operand(trm_builder *b, const trm_op_def *def, trm_tensor *x) {
  if (!x || !trm_is_symbolic_type(&x->type)) return x;
  trm_type wanted = x->type;
  for (int i = 0; !trm_takes_symbols(def) && i < wanted.rank; i++)
    wanted.dims[i] = trm_size_fix(wanted.dims[i]);
  x->type = trm_type_of(x->type.dtype, x->type.rank, x->type.dims);
  if (trm_same_shape(&wanted, &x->type)) return x;
  return trm_emit(b, "Reshape", TRM_LIST(x, trm_int_vector(b, wanted.rank, wanted.dims)),
                  TRM_ATTRS(TRM_INT("allowzero", 1)));
}

trm_tensors trm_expand(trm_builder *b, const trm_op *op, trm_tensors inputs) {
  TRM_ASSERT(op->def->expand);
  trm_op call = *op;
  call.inputs = trm_tensors_new(inputs.count);
  for (int i = 0; i < inputs.count; i++) call.inputs.at[i] = as_operand(b, op->def, inputs.at[i]);
  trm_dtype narrow = op->def->flags & TRM_OP_WIDENS ? widen_inputs(b, call.inputs) : 0;
  trm_tensors out = trm_tensors_new(TRM_MAX(op->outputs.count, TRM_SPARE_OUTPUTS));
  op->def->expand(b, &call, out.at);
  out.count = op->outputs.count;
  for (int i = 0; i < out.count; i++) {
    TRM_REQUIRE(out.at[i], "has %d outputs, but %d are asked for", i, out.count);
    if (narrow && out.at[i]->type.dtype == TRM_FLOAT32) out.at[i] = cast(b, out.at[i], narrow);
  }
  return out;
}

/* A subgraph may never run, so its checks wait. Gives whether any is left. */
static bool run_known_checks(const trm_graph *expansion, bool surely_runs) {
  bool is_left = false;
  for (int i = 0; i < expansion->ops.count; i++) {
    const trm_op *op = expansion->ops.at[i];
    if (!(op->def->flags & TRM_OP_CHECKS)) continue;
    const void *found = op->inputs.at[0]->data;
    if (found && surely_runs)
      trm_evaluate(op, &(trm_buffers){.in = &found});
    else
      is_left = true;
  }
  return is_left;
}

trm_tensor *trm_infer(trm_op *op) {
  check_signature(op);
  find_bodies(op);
  trm_tensor *results = TRM_NEW(trm_scratch(), trm_tensor, op->outputs.count);
  if (op->def->infer) {
    trm_type *types = TRM_NEW(trm_scratch(), trm_type, op->outputs.count);
    op->def->infer(op, types);
    for (int i = 0; i < op->outputs.count; i++) results[i].type = types[i];
    return results;
  }
  static const trm_source nowhere = {.type = ""};
  trm_builder dry = {trm_module_new(trm_scratch())->graphs.at[0], &nowhere, true};
  trm_tensors inputs = trm_tensors_new(op->inputs.count);
  for (int i = 0; i < inputs.count; i++) inputs.at[i] = without_first_value(op->inputs.at[i]);
  trm_tensors out = trm_expand(&dry, op, inputs);
  bool may_fail = run_known_checks(dry.graph, op->graph->id == TRM_MAIN_GRAPH);
  for (int i = 0; i < out.count; i++) {
    results[i].type = out.at[i]->type;
    if (may_fail || trm_elements(out.at[i]) > TRM_FOLD_ELEMENTS) continue;
    results[i].data = out.at[i]->data;
    results[i].sizes = out.at[i]->sizes;
  }
  return results;
}

static void check_in_place(const trm_op *op, const trm_tensor *results) {
  TRM_REQUIRE(trm_input(op, 0) && op->outputs.count && !op->def->infer, "cannot work in place");
  if (op->def->flags & TRM_OP_VIEW) return;
  const trm_type *target = &op->inputs.at[0]->type;
  TRM_REQUIRE(trm_types_agree(&results[0].type, target), "cannot write %s in place over %s",
              trm_show(&results[0].type).text, trm_show(target).text);
}

static trm_op prototype(trm_builder *b, const trm_op_def *def, trm_tensors inputs, trm_attrs attrs,
                        int output_count) {
  return (trm_op){.def = def,
                  .graph = b->graph,
                  .inputs = inputs,
                  .outputs.count = output_count,
                  .attrs = attrs.at,
                  .attr_count = attrs.count,
                  .source = b->source};
}

trm_op *trm_add_op(trm_builder *b, const trm_op_def *def, trm_tensors inputs, trm_attrs attrs,
                   int output_count, bool in_place) {
  trm_arena *arena = trm_builder_arena(b), mark = *trm_scratch();
  trm_op checked = prototype(b, def, inputs, attrs, output_count);
  const trm_tensor *results = trm_infer(&checked);
  if (in_place) check_in_place(&checked, results);
  trm_op *op = new_op(b, def, inputs);
  trm_attr *copies = TRM_NEW(arena, trm_attr, attrs.count);
  for (int i = 0; i < attrs.count; i++) copies[i] = trm_attr_copy(arena, &attrs.at[i]);
  op->attrs = copies;
  op->attr_count = attrs.count;
  op->in_place = in_place;
  memcpy(op->bodies, checked.bodies, sizeof op->bodies);
  for (int i = 0; i < output_count; i++) {
    trm_tensor *y = trm_op_add_output(op, &results[i].type);
    if (results[i].data) y->data = trm_copy(arena, results[i].data, trm_type_bytes(&y->type));
    if (results[i].sizes)
      y->sizes = trm_copy(arena, results[i].sizes, (size_t)trm_elements(y) * sizeof(trm_size));
  }
  trm_arena_rewind(trm_scratch(), mark);
  return append(op);
}

static trm_tensors emit(trm_builder *b, const trm_op_def *def, trm_tensors inputs, trm_attrs attrs,
                        int output_count) {
  if (!b->expands) return trm_add_op(b, def, inputs, attrs, output_count, false)->outputs;
  trm_op op = prototype(b, def, inputs, attrs, output_count);
  check_signature(&op);
  return trm_expand(b, &op, inputs);
}

trm_tensors trm_emit_many(trm_builder *b, const char *type, trm_tensors inputs, trm_attrs attrs,
                          int output_count) {
  const trm_op_def *def = trm_op_def_find(type);
  if (!def) trm_raise(TRM_UNSUPPORTED, "there is no op '%s'", type);
  return emit(b, def, inputs, attrs, output_count);
}

trm_tensor *trm_emit(trm_builder *b, const char *type, trm_tensors inputs, trm_attrs attrs) {
  return trm_emit_many(b, type, inputs, attrs, 1).at[0];
}

trm_tensors trm_emit_like(trm_builder *b, const trm_op *op, trm_tensors inputs) {
  if (op->def->expand)
    return emit(b, op->def, inputs, (trm_attrs){op->attrs, op->attr_count}, op->outputs.count);
  const trm_type *result = op->outputs.count ? &op->outputs.at[0]->type : NULL;
  return trm_add_primitive(b, op->def, inputs, op->params, op->params_bytes, result)->outputs;
}
