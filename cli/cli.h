/* The tremula command. It uses the public C API alone. A failure prints its cause and exits. */
#ifndef TREMULA_CLI_CLI_H
#define TREMULA_CLI_CLI_H

#include <stdio.h>
#include <tremula/tremula.h>

enum { EXIT_FAILED = 1, EXIT_USAGE = 2, EXIT_UNSUPPORTED = 3 };

typedef struct cli_list {
  const char **at;
  int count;
} cli_list;

/* The command line. Each option of main.c's table sets one field. */
typedef struct cli_arguments {
  const char *model;
  cli_list inputs, outputs, shapes, dims, disabled_passes;
  const char *output_dir, *device, *threads, *runs, *seconds, *name;
  bool check_floating_point, graph, passes, source;
} cli_arguments;

/* The subcommands. Each gives the exit status. */
int cli_run(const cli_arguments *arguments);
int cli_bench(const cli_arguments *arguments);
int cli_inspect(const cli_arguments *arguments);
int cli_profile(const cli_arguments *arguments);
int cli_export(const cli_arguments *arguments);

/* A model on its way to running. All of it lives until the command ends. */
typedef struct cli_job {
  const cli_arguments *arguments;
  trm_onnx_model *model;
  trm_onnx_info info;
  trm_value *inputs;     /* For each of the model's. `data` is NULL until a file gives it. */
  const char **typed_by; /* For each: the argument that gave it a shape, or NULL. */
  trm_runner *runner;
  trm_value **outputs; /* Of the last run. */
} cli_job;

/* The steps, in order. Opening reads the input files, and gives the inputs their shapes. */
cli_job *cli_open(const cli_arguments *arguments);
/* Takes cli_options of these. An input that has no file is made up. */
void cli_start(cli_job *job, trm_session_options options);
/* The first run compiles. */
void cli_step(const cli_job *job);

/* Adds what the command line says to `options`. */
trm_session_options cli_options(const cli_arguments *arguments, trm_session_options options);

/* Splits NAME=VALUE after the longest name among `values`. Gives its index, or -1. */
int cli_split(const char *argument, const trm_onnx_value *values, int count,
              const char **out_value);

/* For messages: "'a', 'b'". */
const char *cli_names(const trm_onnx_value *values, int count);

_Noreturn void cli_fail(int status, const char *format, ...) __attribute__((format(printf, 2, 3)));
void cli_check(trm_status status);
/* A whole number, at least `least`, that is the value of an option. */
int64_t cli_number(const char *option, const char *text, int64_t least);

/* Zeroed and aligned for tensors. */
void *cli_alloc(size_t bytes);
char *cli_format(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Calls `release(resource)` when the command ends. */
void cli_keep(void (*release)(void *), void *resource);
/* Text from a model, with control characters escaped so that it cannot drive a terminal. */
const char *cli_printable(const char *text);
/* Prints such text, keeping its line breaks. */
void cli_print_text(const char *text);
/* "float32[batch,3,?]". */
const char *cli_show(const trm_onnx_value *value);
const char *cli_show_type(const trm_type *type);
double cli_seconds(void);

/* Writes a file whole or not at all. `write` returns false, with errno set, on failure. */
void cli_save(const char *path, bool (*write)(FILE *file, const void *context),
              const void *context);

#endif
