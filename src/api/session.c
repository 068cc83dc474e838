#include "api/session.h"

#include <malloc.h>

#include <stdlib.h>
#include <string.h>

#include "backend/backend.h"
#include "base/environment.h"
#include "base/pool.h"
#include "compile/plan.h"
#include "compile/range_checks.h"
#include "runtime/cuda/device.h"
#include "runtime/profile.h"
#include "runtime/variables.h"
#include "transform/ambiguity.h"

/* N for "cuda:N", 0 for "cuda", and otherwise -1. */
static int gpu_named(const char *name) {
  if (!strcmp(name, "cuda")) return 0;
  size_t digits = strncmp(name, "cuda:", 5) ? 0 : strspn(name + 5, "0123456789");
  return digits && digits < 6 && !name[5 + digits] ? (int)strtol(name + 5, NULL, 10) : -1;
}

static const char *device_name(const trm_session_options *options) {
  return trm_environment("TREMULA_DEVICE", options->device ? options->device : "cpu");
}

bool trm_device_takes_symbols(const trm_session_options *options) {
  return gpu_named(device_name(options)) < 0;
}

int trm_threads_for(const trm_session_options *options) {
  return options->threads ? options->threads : trm_thread_count();
}

/* Also opens the device. */
static const trm_backend *choose_backend(trm_program *program) {
  const char *name = program->target ? "cpu" : device_name(program->options);
  int gpu = gpu_named(name);
  bool is_any = !strcmp(name, "cuda");
  program->device = gpu >= 0 ? trm_open_gpu(program->arena,
                                            is_any ? program->options->local_process : gpu, is_any)
                             : trm_open_host(program->arena);
  if (gpu >= 0) return &trm_cuda_backend;
  if (!strcmp(name, "reference")) return &trm_reference_backend;
  if (strcmp(name, "cpu") != 0)
    trm_raise(TRM_UNSUPPORTED,
              "there is no device '%s'%s: the devices are cpu, cuda, cuda:N and reference", name,
              name != program->options->device ? ", which TREMULA_DEVICE names" : "");
  if (!program->target) program->target = trm_host_target();
  return &trm_cpu_backend;
}

/* Gives which are volatile. */
static const bool *list_variables(trm_session *session, const trm_module *module) {
  trm_executable *executable = &session->executable;
  for (int i = 0; i < module->variables.count; i++) {
    const trm_tensor *x = module->variables.at[i];
    TRM_PUSH(&session->arena, executable->variables,
             (trm_variable){.id = x->id,
                            .name = trm_copy_string(&session->arena, x->name),
                            .type = x->type,
                            .first_value = x->data});
  }
  bool *is_volatile = TRM_NEW(&session->arena, bool, executable->variables.count);
  for (int i = 0; i < session->options.volatile_count; i++) {
    int index = trm_variable_index(session, session->options.volatile_variables[i]);
    is_volatile[index] = executable->variables.at[index].is_volatile = true;
  }
  return is_volatile;
}

static void run_passes(trm_program *program, const trm_backend *backend, trm_module *module) {
  static const trm_pass shared[] = {{"lower", trm_prune, true},
                                    {"simplify", trm_simplify},
                                    {"advance", trm_advance_slopes},
                                    {"checks", trm_place_checks, true},
                                    {0}};
  trm_report_progress(program, 0);
  if (program->options->refuse_ambiguous_writes) trm_refuse_ambiguous_writes(module);
  trm_arena mark = *trm_scratch();
  trm_lower(program, module);
  trm_replace_overflows(program);
  trm_arena_rewind(trm_scratch(), mark);
  trm_report_progress(program, 10);
  trm_run_passes(program, shared);
  if (program->options->stochastic_rounding)
    trm_run_passes(program, (trm_pass[]){{"round", trm_round_stochastically, true}, {0}});
  trm_report_progress(program, 20);
  trm_run_passes(program, backend->passes);
}

trm_status trm_compile_executable(trm_session *session, trm_module *module,
                                  const trm_target *target, trm_kernel_texts *kernels) {
  TRM_ENTER();
  trm_program program = {.arena = &session->arena,
                         .options = &session->options,
                         .is_volatile = list_variables(session, module),
                         .target = target,
                         .exported_kernels = kernels,
                         .is_profiled = !kernels && trm_profile_folder(&session->options)};
  trm_check_disabled(&session->options);
  const trm_backend *backend = choose_backend(&program);
  program.threads = backend->uses_threads ? trm_threads_for(&session->options) : 1;
  trm_use_symbols(module->symbols);
  if (!backend->takes_symbols) trm_fix_symbols();
  run_passes(&program, backend, module);

  trm_executable *executable = &session->executable;
  session->device = program.device;
  executable->backend = backend->name;
  executable->threads = program.threads;
  executable->checks_memory = !kernels && program.device->calls->shares_host_memory &&
                              strcmp(trm_environment("TREMULA_CHECK_MEMORY", "0"), "0") != 0;
  trm_make_plan(&program, executable);
  trm_arena_free(program.owner);
  return TRM_LEAVE();
}

static trm_status start(trm_session *session, trm_module *module, trm_workspace *workspace) {
  TRM_ENTER();
  trm_use_symbols(NULL);
  trm_propagate(trm_compile_executable(session, module, NULL, NULL));
  malloc_trim(0); /* The passes' memory would otherwise stay with the process. */
  trm_start_session(session, workspace);
  if (session->options.on_progress) session->options.on_progress(session->options.context, 100);
  return TRM_LEAVE();
}

trm_session *trm_compile_session(trm_module *module, const trm_session_options *options,
                                 trm_workspace *workspace) {
  trm_session *session = trm_session_new(options);
  trm_status status = start(session, module, workspace);
  if (status) trm_session_free(session);
  trm_propagate(status);
  return session;
}

trm_status trm_session_create(trm_module *module, const trm_session_options *options,
                              trm_session **out_session) {
  TRM_ENTER();
  *out_session = trm_compile_session(module, options, NULL);
  return TRM_LEAVE();
}
