/* Opening a model, describing it and giving its inputs their sizes. */
#include "onnx/model.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static void release(void *resource) {
  trm_onnx_model *model = resource;
  if (atomic_fetch_sub(&model->owners, 1) > 1) return;
  trm_arena arena = model->arena; /* The model lives in its own arena. */
  trm_arena_free(&arena);
}

void trm_onnx_share(trm_onnx_model *model, trm_arena *owner) {
  atomic_fetch_add(&model->owners, 1);
  trm_arena_defer(owner, release, model);
}

void trm_onnx_free(trm_onnx_model *model) {
  if (model) release(model);
}

void trm_onnx_push_path(const trm_onnx_model *model, trm_context *context) {
  *context = (trm_context){trm_describe_string, model->path, NULL};
  if (model->path) trm_context_push(context);
}

/* Freed with scratch memory, unless `finish` takes it. */
static trm_onnx_model *new_model(void) {
  trm_arena arena = {0};
  trm_onnx_model *model = TRM_NEW(&arena, trm_onnx_model, 1);
  model->arena = arena;
  model->functions.arena = model->files.arena = &model->arena;
  trm_onnx_share(model, trm_scratch());
  return model;
}

static trm_onnx_value *values_of(trm_arena *arena, trm_onnx_declarations list) {
  trm_onnx_value *values = TRM_NEW(arena, trm_onnx_value, list.count);
  for (int i = 0; i < list.count; i++) values[i] = list.at[i].value;
  return values;
}

/* Fills in all that follows from the graph's inputs, initializers and outputs. */
static void list_values(trm_onnx_model *model) {
  trm_arena *arena = &model->arena;
  const trm_onnx_graph *graph = &model->graph;
  trm_onnx_value *initializers = TRM_NEW(arena, trm_onnx_value, graph->initializers.count);
  model->initializers = (trm_table){.arena = arena};
  for (int i = 0; i < graph->initializers.count; i++) {
    initializers[i] = graph->initializers.at[i].value;
    *trm_table_slot(&model->initializers, initializers[i].name, strlen(initializers[i].name)) =
        &graph->initializers.at[i];
  }
  model->inputs = values_of(arena, graph->inputs);
  model->is_given = TRM_NEW(arena, bool, graph->inputs.count);
  trm_onnx_info *info = &model->info;
  info->inputs = model->inputs;
  info->input_count = graph->inputs.count;
  info->optional_inputs = values_of(arena, graph->optional_inputs);
  info->optional_input_count = graph->optional_inputs.count;
  info->initializers = initializers;
  info->initializer_count = graph->initializers.count;
  info->outputs = values_of(arena, graph->outputs);
  info->output_count = graph->outputs.count;
}

static trm_onnx_model *finish(trm_onnx_model *model, trm_bytes bytes) {
  model->content = bytes;
  trm_onnx_read(model, bytes);
  trm_onnx_map_external(model);
  list_values(model);
  trm_onnx_info *info = &model->info;
  info->opset = (int)model->opset;
  info->properties = model->properties.at;
  info->property_count = model->properties.count;
  info->graph_name = model->graph.name;
  info->graph_description = model->graph.description;
  trm_onnx_survey(model);
  atomic_fetch_add(&model->owners, 1);
  return model;
}

trm_status trm_onnx_open(const char *path, trm_onnx_model **out_model) {
  TRM_ENTER();
  trm_onnx_model *model = new_model();
  model->path = trm_copy_string(&model->arena, path);
  trm_onnx_push_path(model, &(trm_context){0});
  *out_model = finish(model, trm_onnx_map_model(model));
  return TRM_LEAVE();
}

trm_status trm_onnx_parse(const void *data, size_t bytes, const char *folder,
                          trm_onnx_model **out_model) {
  TRM_ENTER();
  trm_onnx_model *model = new_model();
  if (folder) {
    trm_context context = {trm_describe_string, folder, NULL};
    trm_context_push(&context);
    model->folder = trm_onnx_real_path(&model->arena, folder);
    trm_context_pop(&context);
  }
  *out_model = finish(model, (trm_bytes){trm_copy(&model->arena, data, bytes), bytes});
  return TRM_LEAVE();
}

/* Takes a value off a list that may be shared with another model. */
#define WITHOUT(arena, list, unwanted)                                                           \
  do {                                                                                           \
    __typeof__(list) rest = {0};                                                                 \
    for (int at = 0; at < (list).count; at++)                                                    \
      if (strcmp((list).at[at].value.name, unwanted) != 0) TRM_PUSH(arena, rest, (list).at[at]); \
    (list) = rest;                                                                               \
  } while (0)

static void override(trm_onnx_model *model, const char *name) {
  trm_onnx_graph *graph = &model->graph;
  int index = 0;
  while (index < graph->optional_inputs.count &&
         strcmp(graph->optional_inputs.at[index].value.name, name) != 0)
    index++;
  TRM_REQUIRE(index < graph->optional_inputs.count, "'%s' is no input with an initializer", name);
  graph->inputs.capacity = graph->inputs.count; /* So that it is copied before it grows. */
  TRM_PUSH(&model->arena, graph->inputs, graph->optional_inputs.at[index]);
  WITHOUT(&model->arena, graph->optional_inputs, name);
  WITHOUT(&model->arena, graph->initializers, name);
}

trm_status trm_onnx_override(trm_onnx_model *model, const char *name, trm_onnx_model **out_model) {
  TRM_ENTER();
  trm_onnx_push_path(model, &(trm_context){0});
  trm_onnx_model *made = new_model();
  trm_onnx_share(model, &made->arena);
  size_t shared = offsetof(trm_onnx_model, path);
  memcpy((char *)made + shared, (const char *)model + shared, sizeof *made - shared);
  override(made, name);
  list_values(made);
  atomic_fetch_add(&made->owners, 1);
  *out_model = made;
  return TRM_LEAVE();
}

void trm_onnx_describe(const trm_onnx_model *model, trm_onnx_info *out_info) {
  *out_info = model->info;
}

trm_status trm_onnx_content(trm_onnx_model *model, const char *location, const void **out_data,
                            size_t *out_bytes) {
  TRM_ENTER();
  trm_context context = {trm_describe_string, location, NULL};
  if (location) trm_context_push(&context);
  trm_bytes content = location ? trm_onnx_external_file(model, location) : model->content;
  *out_data = content.at;
  *out_bytes = content.size;
  return TRM_LEAVE();
}

/* Gives how many dimensions have the name. */
static int bind_dimension(trm_onnx_model *model, const char *name, int64_t size) {
  int found = 0;
  for (int i = 0; i < model->info.input_count; i++) {
    trm_onnx_value *input = &model->inputs[i];
    for (int axis = 0; axis < input->type.rank; axis++) {
      if (!input->dim_names[axis] || strcmp(input->dim_names[axis], name) != 0) continue;
      if (!model->is_given[i]) input->type.dims[axis] = size;
      found++;
    }
  }
  return found;
}

trm_status trm_onnx_set_dimension(trm_onnx_model *model, const char *name, int64_t size) {
  TRM_ENTER();
  trm_onnx_push_path(model, &(trm_context){0});
  TRM_REQUIRE(size >= 0, "dimension '%s' cannot have size %" PRId64, name, size);
  TRM_REQUIRE(bind_dimension(model, name, size), "no input has a dimension named '%s'", name);
  return TRM_LEAVE();
}

static int find_input(const trm_onnx_model *model, const char *name) {
  for (int i = 0; i < model->info.input_count; i++)
    if (!strcmp(model->inputs[i].name, name)) return i;
  trm_text known = {.arena = trm_scratch()};
  for (int i = 0; i < model->info.input_count; i++)
    trm_append(&known, "%s'%s'", i ? ", " : "", model->inputs[i].name);
  trm_raise(TRM_INVALID, "there is no input '%s' (the inputs are: %s)", name,
            known.length ? known.chars : "none");
}

static const char *show_declared(const trm_onnx_value *value) {
  trm_text text = {.arena = trm_scratch()};
  const char *dtype = trm_dtype_name(value->type.dtype);
  trm_append(&text, "%s[%s", dtype ? dtype : "", value->type.rank < 0 ? "..." : "");
  for (int i = 0; i < value->type.rank; i++) {
    if (i) trm_append(&text, ",");
    if (value->type.dims[i] >= 0)
      trm_append(&text, "%" PRId64, value->type.dims[i]);
    else
      trm_append(&text, "%s", value->dim_names[i] ? value->dim_names[i] : "?");
  }
  trm_append(&text, "]");
  return text.chars;
}

static bool fits(const trm_type *given, const trm_type *declared) {
  if (declared->dtype && declared->dtype != given->dtype) return false;
  for (int i = 0; i < declared->rank; i++)
    if (declared->dims[i] >= 0 && declared->dims[i] != given->dims[i]) return false;
  return declared->rank < 0 || declared->rank == given->rank;
}

static void describe_input(const void *name, char *out, size_t capacity) {
  snprintf(out, capacity, "input '%s'", (const char *)name);
}

trm_type trm_onnx_input_type(const trm_onnx_model *model, int index, const trm_type *type) {
  const trm_onnx_declaration *input = &model->graph.inputs.at[index];
  const trm_onnx_value *declared = &input->value;
  trm_context context = {describe_input, declared->name, NULL};
  trm_context_push(&context);
  if (input->refused) trm_raise(TRM_UNSUPPORTED, "is %s, which is not supported", input->refused);
  trm_dtype dtype = type->dtype ? type->dtype : declared->type.dtype;
  trm_onnx_type(
      &(trm_onnx_value){.type.dtype = declared->type.dtype ? declared->type.dtype : dtype});
  trm_type given = trm_type_of(dtype, type->rank, type->dims);
  TRM_REQUIRE(fits(&given, &declared->type), "must be %s, but is given %s", show_declared(declared),
              trm_show(&given).text);
  trm_context_pop(&context);
  return given;
}

static void set_input_type(trm_onnx_model *model, const char *name, const trm_type *type) {
  int index = find_input(model, name);
  const trm_onnx_value *declared = &model->graph.inputs.at[index].value;
  trm_type given = model->inputs[index].type = trm_onnx_input_type(model, index, type);
  model->is_given[index] = true;
  for (int i = 0; i < declared->type.rank; i++)
    if (declared->dim_names[i]) bind_dimension(model, declared->dim_names[i], given.dims[i]);
}

trm_status trm_onnx_set_input_type(trm_onnx_model *model, const char *input, const trm_type *type) {
  TRM_ENTER();
  trm_onnx_push_path(model, &(trm_context){0});
  set_input_type(model, input, type);
  return TRM_LEAVE();
}
