/* Exporting an ONNX model. No compiler is there when the library runs, so every variant that it is
 * likely to need is compiled now: one for each trial of sizes that no earlier variant serves. */
#include "export/export.h"

enum { MOST_VARIANTS = 8, MOST_UNIT_SIZES = 3, SPREAD = 32 };

/* For a first axis, and for any other. Each later one gets SPREAD more, so that none seem equal. */
static const int64_t trials[][2] = {{4, 128}, {3, 37}, {2, 2}, {64, 448}, {2, 4000}};

typedef struct {
  trm_export *e;
  trm_onnx_model *model;
  trm_onnx_info info;
  int (*slots)[TRM_MAX_RANK];  /* By input and axis, where its size is open. */
  TRM_VEC(bool) is_first_axis; /* By slot. */
} exporter;

static int slot_named(exporter *x, const char *name, bool is_first_axis) {
  trm_export *e = x->e;
  for (int i = 0; i < e->size_names.count; i++)
    if (!strcmp(e->size_names.at[i], name)) return i;
  TRM_PUSH(e->arena, e->size_names, name);
  TRM_PUSH(e->arena, x->is_first_axis, is_first_axis);
  return e->size_names.count - 1;
}

static void find_open_sizes(exporter *x) {
  x->slots = trm_alloc(x->e->arena, (size_t)x->info.input_count, sizeof *x->slots);
  for (int i = 0; i < x->info.input_count; i++) {
    const trm_onnx_value *input = &x->info.inputs[i];
    if (input->type.rank < 0 || !trm_dtype_size(input->type.dtype))
      trm_raise(TRM_UNSUPPORTED, "input '%s' is no tensor of a known type and rank", input->name);
    for (int axis = 0; axis < input->type.rank; axis++) {
      const char *name = input->dim_names[axis];
      if (input->type.dims[axis] < 0)
        x->slots[i][axis] =
            slot_named(x, name ? name : trm_format(x->e->arena, "%s_%d", input->name, axis), !axis);
    }
  }
}

static void free_scope(void *scope) { trm_onnx_scope_free(scope); }

/* As a variable, it shares its packed forms among variants. Indices and zero points stay constants,
 * since the compiler makes use of their values. */
static bool is_weight(const trm_type *type) {
  return trm_type_elements(type) > TRM_FOLD_ELEMENTS &&
         (trm_is_float(type->dtype) || (trm_dtype_size(type->dtype) == 1 && type->rank > 1));
}

static void bind_operands(const exporter *x, trm_onnx_scope *scope, trm_module *module,
                          const trm_size *sizes) {
  for (int i = 0; i < x->info.input_count; i++) {
    const trm_onnx_value *input = &x->info.inputs[i];
    trm_type type = input->type;
    for (int axis = 0; axis < type.rank; axis++)
      if (type.dims[axis] < 0) type.dims[axis] = sizes[x->slots[i][axis]];
    const trm_tensor *tensor = trm_tensor_new(module->graphs.at[TRM_MAIN_GRAPH], TRM_TENSOR_INPUT,
                                              input->name, &type, NULL);
    trm_propagate(trm_onnx_scope_bind(scope, input->name, tensor->id));
  }
  for (const trm_onnx_value *each = x->info.initializers;
       each < x->info.initializers + x->info.initializer_count; each++) {
    if (!trm_dtype_size(each->type.dtype) || !is_weight(&each->type) ||
        trm_is_nibble(each->type.dtype))
      continue;
    trm_tensor_id id;
    trm_propagate(trm_onnx_add_initializer(x->model, each->name, module, TRM_MAIN_GRAPH,
                                           TRM_TENSOR_VARIABLE, &id));
    trm_propagate(trm_onnx_scope_bind(scope, each->name, id));
  }
}

static const char *shape_of(trm_arena *arena, const trm_tensor *x) {
  trm_type type = trm_type_of(x->type.dtype, x->type.rank, x->type.dims);
  return trm_copy_string(arena, trm_show(&type).text);
}

static trm_status add_variant(const exporter *x, const int64_t *given) {
  TRM_ENTER();
  trm_export *e = x->e;
  trm_module *module = trm_module_new(trm_scratch());
  if (e->size_names.count) trm_use_symbols(module->symbols = trm_symbols_new(&module->arena));
  trm_size *sizes = TRM_NEW(trm_scratch(), trm_size, e->size_names.count);
  for (int i = 0; i < e->size_names.count; i++)
    sizes[i] = trm_size_given(i, given[i], true, e->size_names.at[i]);
  trm_onnx_scope *scope;
  trm_propagate(trm_onnx_scope_create(module, TRM_MAIN_GRAPH, &scope));
  trm_arena_defer(trm_scratch(), free_scope, scope);
  bind_operands(x, scope, module, sizes);
  trm_propagate(trm_onnx_import(scope, x->model, NULL));
  trm_graph *main = module->graphs.at[TRM_MAIN_GRAPH];
  for (int i = 0; i < x->info.output_count; i++) {
    trm_tensor_id id = trm_onnx_scope_find(scope, x->info.outputs[i].name);
    TRM_REQUIRE(id != TRM_NONE, "nothing makes the output '%s'", x->info.outputs[i].name);
    trm_graph_add_output(main, trm_tensor_at(module, id));
  }
  bool is_first = !e->variants.count;
  if (is_first)
    e->shapes = TRM_NEW(e->arena, const char *, main->inputs.count + main->outputs.count);
  for (int i = 0; is_first && i < main->inputs.count + main->outputs.count; i++)
    e->shapes[i] =
        shape_of(e->arena, i < main->inputs.count ? main->inputs.at[i]
                                                  : main->outputs.at[i - main->inputs.count]);
  trm_add_library_variant(e, module);
  trm_executable *executable = &e->variants.at[e->variants.count - 1].session->executable;
  for (int i = 0; i < x->info.output_count; i++)
    executable->streams.at[main->inputs.count + i].name = x->info.outputs[i].name;
  return TRM_LEAVE();
}

static bool is_served(const trm_export *e, const int64_t *given) {
  for (int i = 0; i < e->variants.count; i++) {
    trm_formulas *formulas = e->variants.at[i].session->executable.formulas;
    if (!formulas ||
        trm_evaluate_formulas(formulas, given, e->size_names.count) != TRM_DOES_NOT_FIT)
      return true;
  }
  return false;
}

/* `ones` has a bit for each of the first sizes that is 1, which no symbol can be. */
static const int64_t *trial_sizes(const exporter *x, int trial, unsigned ones) {
  int64_t *given = TRM_NEW(trm_scratch(), int64_t, x->is_first_axis.count), later = 0;
  for (int i = 0; i < x->is_first_axis.count; i++) {
    bool is_first = x->is_first_axis.at[i];
    given[i] = i < MOST_UNIT_SIZES && ones >> i & 1 ? 1
               : is_first                           ? trials[trial][0]
                                                    : trials[trial][1] + SPREAD * later++;
  }
  return given;
}

static void free_status(void *status) { trm_status_free(*(trm_status *)status); }

trm_status trm_onnx_export(trm_onnx_model *model, const trm_export_options *options) {
  TRM_ENTER();
  exporter x = {
      trm_start_library(&(trm_export_options){options->folder, options->name, options->compiling}),
      model};
  trm_onnx_describe(model, &x.info);
  find_open_sizes(&x);
  trm_status *first_failure = TRM_NEW(trm_scratch(), trm_status, 1);
  trm_arena_defer(trm_scratch(), free_status, first_failure);
  /* Sizes that the model does not allow fail, and are passed over. */
  for (int trial = 0; trial < (x.is_first_axis.count ? TRM_COUNT(trials) : 1); trial++)
    for (unsigned ones = 0; ones < 1U << TRM_MIN(x.is_first_axis.count, MOST_UNIT_SIZES); ones++) {
      const int64_t *given = trial_sizes(&x, trial, ones);
      trm_status failure = x.e->variants.count == MOST_VARIANTS || is_served(x.e, given)
                               ? NULL
                               : add_variant(&x, given);
      trm_code code = trm_status_code(failure);
      if (code != TRM_INVALID && code != TRM_UNSUPPORTED) trm_propagate(failure);
      if (*first_failure)
        trm_status_free(failure);
      else
        *first_failure = failure;
    }
  if (!x.e->variants.count)
    trm_raise(trm_status_code(*first_failure), "%s", trm_status_message(*first_failure));
  trm_finish_library(x.e);
  return TRM_LEAVE();
}
