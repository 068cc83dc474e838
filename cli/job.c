/* From the command line to a model that is ready to run. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli.h"
#include "npy.h"

int cli_split(const char *argument, const trm_onnx_value *values, int count,
              const char **out_value) {
  int found = -1;
  *out_value = argument;
  for (int i = 0; i < count; i++) {
    size_t length = strlen(values[i].name);
    if (strncmp(argument, values[i].name, length) != 0 || argument[length] != '=') continue;
    if (argument + length < *out_value) continue;
    found = i;
    *out_value = argument + length + 1;
  }
  return found;
}

const char *cli_names(const trm_onnx_value *values, int count) {
  const char *text = count ? "" : "none";
  for (int i = 0; i < count; i++)
    text = cli_format("%s%s'%s'", text, i ? ", " : "", values[i].name);
  return text;
}

static _Noreturn void fail_for_name(const cli_job *job, const char *argument) {
  cli_fail(EXIT_USAGE, "'%s' names no input of the model (its inputs are: %s)", argument,
           cli_names(job->info.inputs, job->info.input_count));
}

/* Splits NAME=SIZE. */
static const char *dimension_of(const char *argument, int64_t *out_size) {
  const char *equals = strrchr(argument, '=');
  if (!equals) cli_fail(EXIT_USAGE, "--dim needs NAME=SIZE, not '%s'", argument);
  *out_size = cli_number("--dim", equals + 1, 0);
  return cli_format("%.*s", (int)(equals - argument), argument);
}

/* A file or a --shape sets an input's sizes, so it must not contradict what else was asked for. */
static void give_type(const cli_job *job, int index, const trm_type *type, const char *source) {
  const trm_onnx_value *input = &job->info.inputs[index];
  trm_type before = input->type;
  cli_check(trm_onnx_set_input_type(job->model, input->name, type));
  const char *other = NULL;
  if (job->typed_by[index] &&
      (before.rank != type->rank ||
       memcmp(before.dims, type->dims, (size_t)type->rank * sizeof *type->dims) != 0))
    other = job->typed_by[index];
  for (int i = 0; i < job->arguments->dims.count; i++) {
    int64_t size;
    const char *name = dimension_of(job->arguments->dims.at[i], &size);
    for (int axis = 0; axis < type->rank; axis++)
      if (input->dim_names[axis] && !strcmp(input->dim_names[axis], name) &&
          type->dims[axis] != size)
        other = job->arguments->dims.at[i];
  }
  if (other)
    cli_fail(EXIT_USAGE, "'%s' and '%s' give input '%s' different shapes", other, source,
             input->name);
  job->typed_by[index] = source;
}

static void set_dimension(const cli_job *job, const char *argument) {
  int64_t size;
  const char *name = dimension_of(argument, &size);
  cli_check(trm_onnx_set_dimension(job->model, name, size));
}

static void set_shape(const cli_job *job, const char *argument) {
  const char *sizes;
  int index = cli_split(argument, job->info.inputs, job->info.input_count, &sizes);
  if (index < 0) fail_for_name(job, argument);
  trm_type type = {0};
  for (char *rest = *sizes ? cli_format("%s", sizes) : NULL; rest; type.rank++) {
    if (type.rank == TRM_MAX_RANK) cli_fail(EXIT_USAGE, "'%s' has too many sizes", argument);
    type.dims[type.rank] = cli_number("--shape", strsep(&rest, ",x"), 0);
  }
  give_type(job, index, &type, argument);
}

static bool has_changed(FILE *file, const struct stat *before) {
  struct stat now;
  return S_ISREG(before->st_mode) && !fstat(fileno(file), &now) &&
         (now.st_size != before->st_size || now.st_mtim.tv_sec != before->st_mtim.tv_sec ||
          now.st_mtim.tv_nsec != before->st_mtim.tv_nsec);
}

/* It may be a pipe. */
static char *read_file(const char *path, size_t *out_size) {
  char *contents = NULL, block[1 << 16];
  struct stat facts;
  FILE *file = fopen(path, "rb");
  FILE *copy = file && !fstat(fileno(file), &facts) ? open_memstream(&contents, out_size) : NULL;
  for (size_t size; copy && (size = fread(block, 1, sizeof block, file));) {
    if (fwrite(block, 1, size, copy) != size) break;
    /* What does not start as it should is not worth reading, and may have no end. */
    if (!fflush(copy) && contents[0] != '\x93') break;
  }
  if (!copy || ferror(file) || ferror(copy) || fclose(copy))
    cli_fail(EXIT_FAILED, "%s: cannot be read: %s", path, strerror(errno));
  cli_keep(free, contents);
  if (has_changed(file, &facts)) cli_fail(EXIT_FAILED, "%s: changed while it was being read", path);
  fclose(file);
  return contents;
}

static void feed(cli_job *job, int index, const char *path) {
  const trm_onnx_value *input = &job->info.inputs[index];
  if (job->inputs[index].data) cli_fail(EXIT_USAGE, "input '%s' is given twice", input->name);
  size_t size;
  const char *contents = read_file(path, &size);
  npy_array array;
  const char *problem = npy_parse(contents, size, &array);
  if (problem) cli_fail(EXIT_FAILED, "%s: %s", path, problem);
  trm_dtype dtype = input->type.dtype;
  if (!array.type.dtype && (!npy_is_void(dtype) || trm_dtype_size(dtype) != array.element_size))
    cli_fail(EXIT_FAILED, "%s: holds raw bytes, but input '%s' is %s", path, input->name,
             cli_show(input));
  give_type(job, index, &array.type, path);
  job->inputs[index].data = cli_alloc(array.bytes);
  npy_unpack(&array, job->inputs[index].data);
}

/* Files with no name go, in order, to the inputs that the named ones leave. */
static void feed_all(cli_job *job, cli_list files) {
  const trm_onnx_info *info = &job->info;
  const char *path;
  for (int i = 0; i < files.count; i++) {
    int index = cli_split(files.at[i], info->inputs, info->input_count, &path);
    if (index >= 0) feed(job, index, path);
  }
  for (int i = 0, next = 0; i < files.count; i++) {
    if (cli_split(files.at[i], info->inputs, info->input_count, &path) >= 0) continue;
    if (strchr(path, '=') && access(path, F_OK)) fail_for_name(job, path);
    while (next < info->input_count && job->inputs[next].data) next++;
    if (next == info->input_count)
      cli_fail(EXIT_USAGE, "'%s' is one file too many (the model's inputs are: %s)", path,
               cli_names(info->inputs, info->input_count));
    feed(job, next, path);
  }
}

static void free_outputs(const cli_job *job) {
  for (int i = 0; i < job->info.output_count; i++) {
    trm_value_free(job->outputs[i]);
    job->outputs[i] = NULL;
  }
}

static void free_job(void *resource) {
  const cli_job *job = resource;
  free_outputs(job);
  trm_runner_free(job->runner);
  trm_onnx_free(job->model);
}

cli_job *cli_open(const cli_arguments *arguments) {
  cli_job *job = cli_alloc(sizeof *job);
  job->arguments = arguments;
  cli_check(trm_onnx_open(arguments->model, &job->model));
  trm_onnx_describe(job->model, &job->info);
  job->outputs = cli_alloc((size_t)job->info.output_count * sizeof(trm_value *));
  cli_keep(free_job, job);
  job->inputs = cli_alloc((size_t)job->info.input_count * sizeof *job->inputs);
  job->typed_by = cli_alloc((size_t)job->info.input_count * sizeof *job->typed_by);
  for (int i = 0; i < arguments->dims.count; i++) set_dimension(job, arguments->dims.at[i]);
  for (int i = 0; i < arguments->shapes.count; i++) set_shape(job, arguments->shapes.at[i]);
  feed_all(job, arguments->inputs);
  return job;
}

trm_session_options cli_options(const cli_arguments *arguments, trm_session_options options) {
  /* Options outrank the environment, and the environment outranks a session's options. */
  if (arguments->device) setenv("TREMULA_DEVICE", arguments->device, 1);
  if (arguments->threads && cli_number("--threads", arguments->threads, 1))
    setenv("TREMULA_NUM_THREADS", arguments->threads, 1);
  options.check_floating_point = arguments->check_floating_point;
  for (int i = 0; i < arguments->disabled_passes.count; i++) {
    const char *more = arguments->disabled_passes.at[i];
    options.disabled_passes = i ? cli_format("%s,%s", options.disabled_passes, more) : more;
  }
  return options;
}

/* Floats spread over [-1, 1) and other numbers are one or near it, so that no run is sped up by
 * zeros or slowed down by subnormals. */
static void make_up(const trm_type *type, unsigned char *data) {
  size_t size = trm_dtype_size(type->dtype);
  uint32_t state = 1;
  for (int64_t i = 0; i < trm_type_elements(type); i++, data += size) {
    state = state * 1664525 + 1013904223;
    double number = state * 0x1p-31 - 1;
    if (type->dtype == TRM_FLOAT32)
      *(float *)data = (float)number;
    else if (type->dtype == TRM_FLOAT64)
      *(double *)data = number;
    else if (type->dtype == TRM_FLOAT16 ||
             (npy_is_void(type->dtype) && type->dtype != TRM_INT4 && type->dtype != TRM_UINT4))
      data[size - 1] = 0x3f;
    else
      data[0] = 1;
  }
}

static void require_sizes(const trm_onnx_value *input) {
  bool has_all = input->type.rank >= 0;
  for (int axis = 0; axis < input->type.rank; axis++) has_all &= input->type.dims[axis] >= 0;
  if (!input->type.dtype)
    cli_fail(EXIT_UNSUPPORTED, "input '%s' is no tensor of numbers", input->name);
  if (!has_all)
    cli_fail(EXIT_USAGE, "input '%s' is %s: give its sizes with a file, --shape or --dim",
             input->name, cli_show(input));
}

void cli_start(cli_job *job, trm_session_options options) {
  options = cli_options(job->arguments, options);
  cli_check(trm_runner_create(job->model, &options, &job->runner));
  for (int i = 0; i < job->info.input_count; i++) {
    trm_value *x = &job->inputs[i];
    require_sizes(&job->info.inputs[i]);
    x->type = job->info.inputs[i].type;
    if (!x->data) make_up(&x->type, x->data = cli_alloc(trm_type_bytes(&x->type)));
  }
}

void cli_step(const cli_job *job) {
  free_outputs(job);
  cli_check(trm_runner_run(job->runner, job->inputs, job->info.input_count, job->outputs,
                           job->info.output_count));
}
