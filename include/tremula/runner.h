/* Running an ONNX model on inputs of any sizes.
 *
 * A runner compiles as it meets new sizes, and sizes the outputs itself. Where a size depends on
 * data, the run stops there, and the rest is compiled apart. Any thread may call it. As many calls
 * run at once as there are cores for their threads, and the others wait. */
#ifndef TREMULA_RUNNER_H
#define TREMULA_RUNNER_H

#include <tremula/onnx.h>
#include <tremula/session.h>

typedef struct trm_runner trm_runner;

typedef enum trm_value_kind {
  TRM_VALUE_TENSOR = 0,
  TRM_VALUE_SEQUENCE = 1,
  TRM_VALUE_NONE = 2, /* An optional value that is absent. One that is present is just itself. */
} trm_value_kind;

typedef struct trm_value {
  trm_value_kind kind;
  trm_type type; /* Of a tensor. */
  void *data;
  int count; /* Of a sequence's tensors. */
  const struct trm_value *const *items;
} trm_value;

/* The runner keeps the model alive, and copies `options`, which may be NULL. It has one replica. */
TRM_API trm_status trm_runner_create(trm_onnx_model *model, const trm_session_options *options,
                                     trm_runner **out_runner);
/* Accepts NULL. */
TRM_API void trm_runner_free(trm_runner *runner);

/* Takes a value for each of the model's inputs, and never writes those. Gives a new one for each
 * output, which the caller frees. After a failure the runner works as before. */
TRM_API trm_status trm_runner_run(trm_runner *runner, const trm_value *inputs, int input_count,
                                  trm_value **out_outputs, int output_count);
/* For outputs alone. Accepts NULL. */
TRM_API void trm_value_free(trm_value *value);

typedef struct trm_runner_info {
  const char *device; /* NULL until something is compiled. */
  int threads;
  int64_t compilations;
  double import_seconds, compile_seconds;
  /* Of the last run. */
  int64_t stages, launches;
  size_t working_bytes; /* The most that a stage needed. */
} trm_runner_info;

/* This and the functions below leave out the calls that ran beside another. */
TRM_API trm_status trm_runner_describe(trm_runner *runner, trm_runner_info *out_info);

/* Prints each variant that the runner holds: why it was needed, its symbols and its guards. */
TRM_API trm_status trm_runner_explain(trm_runner *runner, trm_text_fn *receive, void *context);
/* Prints the same for the first stage, with a symbol for each size that the model leaves open, and
 * says where sizes depend on data. Nothing is compiled or run. `types` has one for each input. */
TRM_API trm_status trm_runner_predict(trm_runner *runner, const trm_type *types, int count,
                                      trm_text_fn *receive, void *context);

/* trm_session_save_profile, for each variant that has run. */
TRM_API trm_status trm_runner_save_profiles(trm_runner *runner, trm_text_fn *on_path,
                                            void *context);

#endif
