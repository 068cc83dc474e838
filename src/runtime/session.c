/* Making a session, and taking turns with it. */
#include "runtime/session.h"

#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cuda/cuda.h"
#include "base/bits.h"
#include "base/environment.h"

#include "base/pool.h"
#include "compile/range_checks.h"
#include "runtime/gpu.h"
#include "runtime/prepare.h"
#include "runtime/profile.h"
#include "runtime/resize.h"
#include "runtime/variables.h"
#include "transform/ambiguity.h"

enum { MAX_REPLICAS = 4096, MAX_PROCESSES = 65536 };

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

static const trm_backend *choose_backend(trm_program *program) {
  const char *name = device_name(program->options);
  if (!strcmp(name, "reference")) return &trm_reference_backend;
  if (gpu_named(name) >= 0) {
    trm_open_gpu(program, gpu_named(name));
    return &trm_cuda_backend;
  }
  if (strcmp(name, "cpu") != 0)
    trm_raise(TRM_UNSUPPORTED,
              "there is no device '%s'%s: the devices are cpu, cuda, cuda:N and reference", name,
              name != program->options->device ? ", which TREMULA_DEVICE names" : "");
  const char *obstacle = trm_cpu_backend.obstacle();
  if (!obstacle) return &trm_cpu_backend;
  fprintf(stderr, "tremula: warning: %s, so the slow reference back end runs instead\n", obstacle);
  return &trm_reference_backend;
}

static void next_seed(trm_host *host, uint32_t out_seed[2]) {
  trm_replica *replica = (trm_replica *)host;
  uint64_t key = replica->session->seed + replica->draws++ * TRM_SEED_STEP;
  for (unsigned i = 0; i < 2; i++)
    out_seed[i] =
        trm_threefry((unsigned)key, (unsigned)(key >> 32), 2 * (unsigned)host->replica + i);
}

static void make_replica(trm_session *session, int index) {
  trm_arena *arena = &session->arena;
  const trm_plan *plan = &session->plan;
  int number = session->options.transport.process * session->replica_count + index;
  trm_replica *replica = &session->replicas[index];
  *replica = (trm_replica){.host = {number, trm_transfer, next_seed, trm_find_variable},
                           .session = session,
                           .index = index,
                           .bases = TRM_NEW(arena, uintptr_t, plan->base_count),
                           .arguments = TRM_NEW(arena, void *, plan->most_refs),
                           .counters = TRM_NEW(arena, int64_t, plan->counter_count),
                           .transfers = TRM_NEW(arena, int64_t, session->program.streams.count)};
}

static const bool *list_volatile(trm_session *session) {
  bool *is_volatile = TRM_NEW(&session->arena, bool, session->variables.count);
  for (int i = 0; i < session->options.volatile_count; i++)
    is_volatile[trm_variable_index(session, session->options.volatile_variables[i])] = true;
  return is_volatile;
}

static void compile(trm_session *session, trm_module *module) {
  static const trm_pass shared[] = {{"lower", trm_prune, true},
                                    {"simplify", trm_simplify},
                                    {"advance", trm_advance_slopes},
                                    {"checks", trm_place_checks, true},
                                    {0}};
  trm_program *program = &session->program;
  *program = (trm_program){.arena = &session->arena,
                           .options = &session->options,
                           .is_volatile = list_volatile(session)};
  trm_check_disabled(&session->options);
  session->backend = choose_backend(program);
  program->threads = session->backend->uses_threads ? trm_thread_count() : 1;
  const char *check = getenv("TREMULA_CHECK_MEMORY");
  program->checks_memory = check && *check && strcmp(check, "0") != 0 && !program->device;
  trm_use_symbols(module->symbols);
  if (!session->backend->takes_symbols) trm_fix_symbols();
  trm_report_progress(program, 0);
  if (session->options.refuse_ambiguous_writes) trm_refuse_ambiguous_writes(module);
  trm_arena mark = *trm_scratch();
  trm_lower(program, module);
  trm_arena_rewind(trm_scratch(), mark);
  trm_report_progress(program, 10);
  trm_run_passes(program, shared);
  if (session->options.stochastic_rounding)
    trm_run_passes(program, (trm_pass[]){{"round", trm_round_stochastically, true}, {0}});
  trm_report_progress(program, 20);
  trm_run_passes(program, session->backend->passes);
  trm_make_plan(program, &session->plan);
  trm_bind_session_sizes(session);
  trm_arena_rewind(trm_scratch(), mark);
  malloc_trim(0); /* The passes' memory would otherwise stay with the process. */
}

static trm_status start(trm_session *session, trm_module *module, trm_workspace *workspace) {
  TRM_ENTER();
  session->workspace = workspace ? trm_workspace_share(workspace, &session->arena)
                                 : trm_workspace_new(&session->arena);
  const trm_session_options *options = &session->options;
  TRM_REQUIRE(options->replicas >= 0 && options->replicas <= MAX_REPLICAS,
              "%d replicas is outside the limit of 1 to %d", options->replicas, MAX_REPLICAS);
  session->replica_count = TRM_MAX(options->replicas, 1);
  const trm_transport *transport = &options->transport;
  TRM_REQUIRE(transport->process >= 0 && transport->process < TRM_MAX(transport->processes, 1) &&
                  transport->processes <= MAX_PROCESSES,
              "there is no process %d of %d; the limit is %d", transport->process,
              transport->processes, MAX_PROCESSES);
  TRM_REQUIRE(transport->processes <= 1 || transport->gather, "the transport needs `gather`");
  for (int i = 0; i < module->variables.count; i++)
    TRM_PUSH(&session->arena, session->variables, module->variables.at[i]->id);
  compile(session, module);
  trm_prepare_collectives(session);
  session->replicas = TRM_NEW(&session->arena, trm_replica, session->replica_count);
  for (int i = 0; i < session->replica_count; i++) make_replica(session, i);
  if (session->program.device) trm_place_on_gpu(session);
  trm_make_variables(session, module);
  trm_start_profile(session);
  trm_session_take_turn(session);
  trm_take_working_memory(session);
  trm_make_forms(session);
  trm_report_progress(&session->program, 100);
  return TRM_LEAVE();
}

trm_session *trm_compile_session(trm_module *module, const trm_session_options *options,
                                 trm_workspace *workspace) {
  trm_arena arena = {0};
  trm_session *session = TRM_NEW(&arena, trm_session, 1);
  session->arena = arena;
  session->owners = 1;
  session->turn = (pthread_mutex_t)PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
  if (options) session->options = *options;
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

void trm_session_free(trm_session *session) {
  if (!session || --session->owners) return;
  trm_save_unsaved_profile(session);
  trm_free_forms(session);
  trm_free_variables(session);
  trm_arena arena = session->arena; /* The session lives in its own arena. */
  trm_arena_free(&arena);
}

void trm_session_describe(const trm_session *session, trm_session_info *out_info) {
  *out_info = (trm_session_info){
      .device = session->backend->name,
      .replicas = session->replica_count,
      .threads = session->program.threads,
      .stream_count = session->program.streams.count,
      .launch_count = session->plan.launches.count - session->plan.prepare_count,
      .working_bytes = session->plan.working_bytes,
      .is_random = session->plan.is_random,
      .guards = session->formulas ? trm_describe_formulas(session->formulas) : ""};
}

const trm_stream_info *trm_session_stream(const trm_session *session, int index) {
  const trm_program *program = &session->program;
  return index >= 0 && index < program->streams.count ? &program->streams.at[index] : NULL;
}

/* A run ends here, even if it raised. */
static void end_turn(void *resource) {
  trm_session *session = resource;
  trm_unpin_forms(session);
  if (session->is_running) trm_mark_written_variables(session);
  session->is_running = false;
  if (session->has_workspace) trm_workspace_give_back(session->workspace);
  session->has_workspace = false;
  pthread_mutex_unlock(&session->turn);
}

void trm_session_take_turn(trm_session *session) {
  TRM_REQUIRE(!pthread_mutex_lock(&session->turn),
              "a session cannot be used from one of its own callbacks");
  trm_on_leave(end_turn, session);
}

void trm_take_working_memory(trm_session *session) {
  TRM_REQUIRE(session->is_arranged, "the session's last change of sizes failed: give it others");
  if (session->gpu) return;
  size_t each = session->plan.working_bytes, all;
  if (__builtin_mul_overflow(each, (size_t)session->replica_count, &all)) all = SIZE_MAX / 2;
  char *memory = trm_workspace_take(session->workspace, all);
  session->has_workspace = true;
  for (int i = 0; i < session->replica_count; i++)
    session->replicas[i].bases[TRM_BASE_WORK] = (uintptr_t)(memory + (size_t)i * each);
}

/* A callback of the session's own run already has the turn, so locking fails harmlessly. */
void trm_session_get_random_state(trm_session *session, trm_random_state *out_state) {
  bool locked = !pthread_mutex_lock(&session->turn);
  *out_state = (trm_random_state){session->seed, session->replicas[0].draws};
  if (locked) end_turn(session);
}

void trm_session_set_random_state(trm_session *session, const trm_random_state *state) {
  bool locked = !pthread_mutex_lock(&session->turn);
  session->seed = state->seed;
  for (int i = 0; i < session->replica_count; i++) session->replicas[i].draws = state->draws;
  if (locked) end_turn(session);
}
