/* The public functions of tremula/runner.h. */

#include "api/runner/flow.h"
#include "api/session.h"
#include "base/cores.h"
#include "runtime/profile.h"

enum { MOST_INPUTS_SHOWN = 12 };

static trm_session_options copy_options(trm_arena *arena, const trm_session_options *given) {
  trm_session_options options = given ? *given : (trm_session_options){0};
  TRM_REQUIRE(options.replicas <= 1 && options.transport.processes <= 1 && !options.volatile_count,
              "a runner has one replica, and no variables");
  TRM_REQUIRE(options.threads >= 0, "a runner cannot have %d threads", options.threads);
  options.device = trm_copy_string(arena, options.device);
  options.disabled_passes = trm_copy_string(arena, options.disabled_passes);
  options.cache_dir = trm_copy_string(arena, options.cache_dir);
  options.profile_dir = trm_copy_string(arena, options.profile_dir);
  return options;
}

static trm_status start(trm_runner *runner, trm_onnx_model *model,
                        const trm_session_options *options) {
  TRM_ENTER();
  trm_onnx_push_path(model, &(trm_context){0});
  trm_onnx_require_supported(model, true);
  trm_onnx_share(model, &runner->arena);
  runner->model = model;
  runner->options = copy_options(&runner->arena, options);
  runner->takes_symbols = trm_device_takes_symbols(&runner->options);
  /* A GPU would need its own weights for each. */
  runner->copies_left =
      runner->takes_symbols ? trm_usable_cores() / trm_threads_for(&runner->options) - 1 : 0;
  runner->workspace = trm_workspace_new(&runner->arena);
  runner->constants = trm_module_new(&runner->arena);
  runner->main = trm_main_flow(runner);
  return TRM_LEAVE();
}

static trm_runner *new_runner(trm_onnx_model *model, const trm_session_options *options,
                              const trm_runner *original) {
  trm_arena arena = {0};
  trm_runner *runner = TRM_NEW(&arena, trm_runner, 1);
  runner->arena = arena;
  runner->turn = (pthread_mutex_t)PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
  runner->original = original;
  trm_status status = start(runner, model, options);
  if (status) trm_runner_free(runner);
  trm_propagate(status);
  return runner;
}

trm_status trm_runner_create(trm_onnx_model *model, const trm_session_options *options,
                             trm_runner **out_runner) {
  TRM_ENTER();
  *out_runner = new_runner(model, options, NULL);
  return TRM_LEAVE();
}

void trm_runner_free(trm_runner *runner) {
  if (!runner) return;
  trm_runner_free(runner->next_copy);
  trm_arena arena = runner->arena; /* The runner lives in its own arena. */
  trm_arena_free(&arena);
}

static void end_turn(void *runner) { pthread_mutex_unlock(&((trm_runner *)runner)->turn); }

static void take_turn(trm_runner *runner) {
  TRM_REQUIRE(!pthread_mutex_lock(&runner->turn),
              "a runner cannot be used from one of its own callbacks");
  trm_on_leave(end_turn, runner);
}

static trm_runner *copy_after(trm_runner *runner) {
  trm_runner *next = runner->next_copy;
  if (next) return next;
  trm_runner *made =
      new_runner(runner->model, &runner->options, runner->original ? runner->original : runner);
  made->copies_left = runner->copies_left - 1;
  made->random.seed = (uint64_t)runner->copies_left; /* Its own random numbers. */
  if (atomic_compare_exchange_strong(&runner->next_copy, &next, made)) return made;
  trm_runner_free(made);
  return next;
}

/* Gives the first copy that is free. If none is, calls wait at each in rotation. */
static trm_runner *take_any_turn(trm_runner *first) {
  static atomic_uint waits;
  for (trm_runner *runner = first; first->copies_left > 0; runner = copy_after(runner)) {
    if (!pthread_mutex_trylock(&runner->turn)) {
      trm_on_leave(end_turn, runner);
      return runner;
    }
    if (runner->copies_left) continue;
    for (unsigned steps = waits++ % (unsigned)(first->copies_left + 1); steps--;)
      first = first->next_copy;
    break;
  }
  take_turn(first);
  return first;
}

static void require_counts(const trm_onnx_graph *graph, int inputs, int outputs) {
  TRM_REQUIRE(inputs == graph->inputs.count && outputs == graph->outputs.count,
              "the model has %d inputs and %d outputs, not %d and %d", graph->inputs.count,
              graph->outputs.count, inputs, outputs);
}

static void take_input(const trm_onnx_model *model, int index, const trm_value *given,
                       trm_datum **place) {
  const trm_onnx_declaration *input = &model->graph.inputs.at[index];
  trm_value value = *given;
  bool is_declared = input->value.type.dtype || input->is_sequence;
  if (!input->is_optional && is_declared)
    TRM_REQUIRE(value.kind == (input->is_sequence ? TRM_VALUE_SEQUENCE : TRM_VALUE_TENSOR),
                "input '%s' must be a %s", input->value.name,
                input->is_sequence ? "sequence" : "tensor");
  if (!input->is_optional && value.kind == TRM_VALUE_TENSOR)
    value.type = trm_onnx_input_type(model, index, &value.type);
  trm_borrow(place, &value);
}

static trm_status run_main(trm_runner *runner, const trm_data *inputs, trm_data *outputs) {
  TRM_ENTER();
  trm_run_flow(runner->main, NULL, inputs, outputs);
  for (int i = 0; i < outputs->count; i++) trm_unshare(&outputs->at[i]);
  return TRM_LEAVE();
}

static void free_status(void *status) { trm_status_free(status); }

/* The op that fails may be far from the input that is wrong. */
static void name_inputs(const trm_onnx_graph *graph, const trm_data *inputs, trm_status failure) {
  trm_code code = trm_status_code(failure);
  if (!inputs->count || (code != TRM_INVALID && code != TRM_OUT_OF_MEMORY)) trm_propagate(failure);
  if (!failure) return;
  trm_arena_defer(trm_scratch(), free_status, failure);
  trm_text list = {.arena = trm_scratch()};
  for (int i = 0; i < inputs->count && i < MOST_INPUTS_SHOWN; i++) {
    const trm_value *x = &inputs->at[i]->value;
    trm_append(&list, "%s'%s' is %s", i ? ", " : "", graph->inputs.at[i].value.name,
               x->kind == TRM_VALUE_TENSOR ? trm_show(&x->type).text
               : x->kind == TRM_VALUE_NONE ? "absent"
                                           : "a sequence");
  }
  trm_raise(code, "%s (input %s%s)", trm_status_message(failure), list.chars,
            inputs->count > MOST_INPUTS_SHOWN ? "..." : "");
}

trm_status trm_runner_run(trm_runner *runner, const trm_value *inputs, int input_count,
                          trm_value **out_outputs, int output_count) {
  TRM_ENTER();
  runner = take_any_turn(runner);
  const trm_onnx_model *model = runner->model;
  trm_context context;
  trm_onnx_push_path(model, &context);
  require_counts(&model->graph, input_count, output_count);
  trm_data *given = trm_data_new(input_count), *outputs = trm_data_new(output_count);
  for (int i = 0; i < input_count; i++) take_input(model, i, &inputs[i], &given->at[i]);
  runner->info.stages = runner->info.launches = 0;
  runner->info.working_bytes = 0;
  trm_status failure = run_main(runner, given, outputs);
  if (model->path) trm_context_pop(&context);
  name_inputs(&model->graph, given, failure);
  for (int i = 0; i < output_count; i++) out_outputs[i] = &outputs->at[i]->value;
  outputs->count = 0; /* The caller has their shares now. */
  return TRM_LEAVE();
}

trm_status trm_runner_describe(trm_runner *runner, trm_runner_info *out_info) {
  TRM_ENTER();
  take_turn(runner);
  *out_info = runner->info;
  return TRM_LEAVE();
}

trm_status trm_runner_explain(trm_runner *runner, trm_text_fn *receive, void *context) {
  TRM_ENTER();
  take_turn(runner);
  trm_text text = {.arena = trm_scratch()};
  for (int i = 0, compiled = 0; i < runner->stages.count; i++) {
    const trm_variants *variants = runner->stages.at[i]->variants;
    compiled += variants->count > 0;
    for (int j = 0; j < variants->count; j++) {
      trm_session_info info;
      trm_session_describe(variants->at[j]->session, &info);
      trm_append(&text, "stage %d, variant %d: %s\n%s", compiled, j + 1, variants->at[j]->reason,
                 info.guards);
    }
  }
  receive(context, trm_text_chars(&text));
  return TRM_LEAVE();
}

trm_status trm_runner_predict(trm_runner *runner, const trm_type *types, int count,
                              trm_text_fn *receive, void *context) {
  TRM_ENTER();
  take_turn(runner);
  const trm_onnx_graph *graph = &runner->model->graph;
  require_counts(graph, count, graph->outputs.count);
  trm_data *values = trm_data_new(runner->main->names.count);
  for (int i = 0; i < count; i++) {
    trm_type type = trm_onnx_input_type(runner->model, i, &types[i]);
    /* Its elements are read only if they decide sizes. */
    TRM_REQUIRE(!runner->main->names.at[i].decides_sizes, "the elements of input '%s' decide sizes",
                graph->inputs.at[i].value.name);
    trm_borrow(&values->at[i], &(trm_value){.type = type, .data = values});
  }
  trm_text text = {.arena = trm_scratch()};
  trm_predict_stage(&text, runner->main, values);
  receive(context, trm_text_chars(&text));
  return TRM_LEAVE();
}

trm_status trm_runner_save_profiles(trm_runner *runner, trm_text_fn *on_path, void *context) {
  TRM_ENTER();
  take_turn(runner);
  for (int i = 0; i < runner->stages.count; i++) {
    const trm_variants *variants = runner->stages.at[i]->variants;
    for (int j = 0; j < variants->count; j++) {
      trm_session *session = variants->at[j]->session;
      if (!session->profile || session->profile->runs)
        trm_propagate(trm_session_save_profile(session, on_path, context));
    }
  }
  return TRM_LEAVE();
}
