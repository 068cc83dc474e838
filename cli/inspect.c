/* tremula inspect. */
#include <stdlib.h>
#include <string.h>

#include "cli.h"

/* Stands for an open size that the command line does not give. */
enum { EXAMPLE_SIZE = 64 };

static void print_text(void *context, const char *text) {
  (void)context;
  cli_print_text(text);
}

static void print_program(void *context, const char *pass, const char *text) {
  printf("== %s ==\n", pass);
  print_text(context, text);
}

static void print_values(const char *title, const trm_onnx_value *values, int count) {
  printf("%s\n", title);
  for (int i = 0; i < count; i++)
    printf("  %s: %s\n", cli_printable(values[i].name), cli_show(&values[i]));
}

static void print_weights(const trm_onnx_info *info) {
  double elements = 0, bytes = 0;
  for (int i = 0; i < info->initializer_count; i++) {
    const trm_type *type = &info->initializers[i].type;
    double count = 1;
    for (int axis = 0; axis < type->rank; axis++) count *= (double)type->dims[axis];
    elements += count;
    bytes += count * (double)trm_dtype_size(type->dtype);
  }
  printf("weights\n  %d tensors, %.0f elements, %.1f MB\n", info->initializer_count, elements,
         bytes * 1e-6);
}

static int compare_uses(const void *first, const void *second) {
  const trm_onnx_op_use *a = first, *b = second;
  return a->count != b->count ? b->count - a->count : strcmp(a->type, b->type);
}

/* Those that are refused, or those that are not. Gives how many. */
static int print_ops(const trm_onnx_info *info, bool refused) {
  size_t bytes = (size_t)info->op_count * sizeof *info->ops;
  trm_onnx_op_use *uses = cli_alloc(bytes);
  int count = 0;
  for (int i = 0; i < info->op_count; i++)
    if ((info->ops[i].refusal != NULL) == refused) uses[count++] = info->ops[i];
  qsort(uses, (size_t)count, sizeof *uses, compare_uses);
  if (count) printf(refused ? "unsupported ops\n" : "ops\n");
  for (int i = 0; i < count; i++)
    printf("%6d %s%s%s%s%s\n", uses[i].count, cli_printable(uses[i].domain),
           *uses[i].domain ? "." : "", cli_printable(uses[i].type), refused ? " " : "",
           refused ? uses[i].refusal : "");
  return count;
}

static bool has_all_sizes(const trm_onnx_info *info) {
  for (int i = 0; i < info->input_count; i++) {
    const trm_type *type = &info->inputs[i].type;
    if (type->rank < 0) return false;
    for (int axis = 0; axis < type->rank; axis++)
      if (type->dims[axis] < 0) return false;
  }
  return true;
}

/* The types that the outputs really have. */
static const trm_onnx_value *inferred_outputs(const cli_job *job, trm_module *module) {
  int count = job->info.output_count;
  trm_tensor_id *ids = cli_alloc((size_t)count * sizeof *ids);
  trm_onnx_value *outputs = cli_alloc((size_t)count * sizeof *outputs);
  cli_check(trm_module_list(module, TRM_GRAPH_OUTPUTS, TRM_MAIN_GRAPH, ids, count, &count));
  for (int i = 0; i < count; i++) {
    trm_tensor_info y;
    cli_check(trm_tensor_describe(module, ids[i], &y));
    outputs[i] = (trm_onnx_value){.name = y.name, .type = y.type};
  }
  return outputs;
}

static void free_module(void *module) { trm_module_free(module); }

static void free_session(void *session) { trm_session_free(session); }

static void keep_text(void *out_text, const char *text) {
  *(const char **)out_text = cli_format("%s", text);
}

static void print_indented(const char *text) {
  for (char *rest = cli_format("%s", text), *line; (line = strsep(&rest, "\n")) && rest;)
    printf("  %s\n", cli_printable(line));
}

/* The symbols are the sizes that the file leaves open, so the model is opened again without what
 * the command line gave. That supplies the sizes for which each guard is decided. */
static trm_status print_sizes(const cli_job *job) {
  const trm_onnx_info *info = &job->info;
  trm_type *types = cli_alloc((size_t)info->input_count * sizeof *types);
  for (int i = 0; i < info->input_count; i++) {
    types[i] = info->inputs[i].type;
    if (!types[i].dtype || types[i].rank < 0) return NULL;
    for (int axis = 0; axis < types[i].rank; axis++)
      if (types[i].dims[axis] < 0) types[i].dims[axis] = EXAMPLE_SIZE;
  }
  cli_job *open = cli_open(&(cli_arguments){.model = job->arguments->model});
  trm_session_options options = cli_options(job->arguments, (trm_session_options){0});
  cli_check(trm_runner_create(open->model, &options, &open->runner));
  const char *text = NULL;
  trm_status status = trm_runner_predict(open->runner, types, info->input_count, keep_text, &text);
  if (status || !*text) return status;
  printf("sizes\n");
  print_indented(text);
  return NULL;
}

/* Prints what it can even of a model that fails to import. */
static int summarise(const cli_job *job) {
  const trm_onnx_info *info = &job->info;
  trm_module *module = NULL;
  /* If this fails, either sizes depend on data, or print_sizes fails too. */
  if (has_all_sizes(info)) trm_status_free(trm_onnx_to_module(job->model, &module));
  cli_keep(free_module, module);
  printf("opset %d\n", info->opset);
  print_values("inputs", info->inputs, info->input_count);
  print_values("outputs", module ? inferred_outputs(job, module) : info->outputs,
               info->output_count);
  print_weights(info);
  print_ops(info, false);
  if (print_ops(info, true)) return EXIT_UNSUPPORTED;
  trm_status status = print_sizes(job);
  if (status && !has_all_sizes(info)) {
    printf("sizes\n  are unknown: give --dim or --shape, since %d for each does not fit\n",
           EXAMPLE_SIZE);
    print_indented(cli_format("%s\n", trm_status_message(status)));
    trm_status_free(status);
    return 0;
  }
  cli_check(status);
  return 0;
}

int cli_inspect(const cli_arguments *arguments) {
  cli_job *job = cli_open(arguments);
  if (!arguments->graph && !arguments->passes && !arguments->source) return summarise(job);
  trm_module *module;
  cli_check(trm_onnx_to_module(job->model, &module));
  cli_keep(free_module, module);
  if (arguments->graph) cli_check(trm_module_print(module, print_text, NULL));
  if (!arguments->passes && !arguments->source) return 0;
  trm_session_options options = cli_options(
      arguments, (trm_session_options){.on_program = arguments->passes ? print_program : NULL,
                                       .on_source = arguments->source ? print_text : NULL});
  trm_session *session;
  cli_check(trm_session_create(module, &options, &session));
  cli_keep(free_session, session);
  return 0;
}
