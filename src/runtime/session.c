/* Making a session, and the host's access to its state. */
#include "runtime/session.h"

#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cuda/cuda.h"
#include "base/bits.h"
#include "base/mapped.h"
#include "base/pages.h"
#include "base/pool.h"
#include "compile/range_checks.h"
#include "runtime/gpu.h"
#include "runtime/profile.h"
#include "transform/ambiguity.h"

enum { MAX_REPLICAS = 4096, MAX_PROCESSES = 65536 };

/* N for "cuda:N", 0 for "cuda", and otherwise -1. */
static int gpu_named(const char *name) {
  if (!strcmp(name, "cuda")) return 0;
  size_t digits = strncmp(name, "cuda:", 5) ? 0 : strspn(name + 5, "0123456789");
  return digits && digits < 6 && !name[5 + digits] ? (int)strtol(name + 5, NULL, 10) : -1;
}

static const trm_backend *choose_backend(trm_program *program) {
  const char *asked = program->options->device;
  const char *forced = getenv("TREMULA_DEVICE");
  const char *name = forced && *forced ? forced : asked ? asked : "cpu";
  if (!strcmp(name, "reference")) return &trm_reference_backend;
  if (gpu_named(name) >= 0) {
    trm_open_gpu(program, gpu_named(name));
    return &trm_cuda_backend;
  }
  if (strcmp(name, "cpu") != 0)
    trm_raise(TRM_UNSUPPORTED,
              "there is no device '%s'%s: the devices are cpu, cuda, cuda:N and reference", name,
              name == forced ? ", which TREMULA_DEVICE names" : "");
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

static int by_id(const void *first, const void *second) {
  return *(const trm_tensor_id *)first - *(const trm_tensor_id *)second;
}

static ptrdiff_t variable_index(const trm_session *session, trm_tensor_id id) {
  const trm_tensor_id *found =
      session->variables.count && id >= 0
          ? bsearch(&id, session->variables.at, (size_t)session->variables.count, sizeof id, by_id)
          : NULL;
  TRM_REQUIRE(found, "tensor %d is not a variable of this session", id);
  return found - session->variables.at;
}

static void *find_variable(trm_host *host, trm_tensor_id id, const trm_type **out_type) {
  const trm_replica *replica = (trm_replica *)host;
  ptrdiff_t index = variable_index(replica->session, id);
  *out_type = &trm_program_main(&replica->session->program)->inputs.at[index]->type;
  return (void *)replica->bases[TRM_BASE_VARIABLES + index];
}

static void make_replica(trm_session *session, int index) {
  trm_arena *arena = &session->arena;
  const trm_plan *plan = &session->plan;
  uintptr_t *bases = TRM_NEW(arena, uintptr_t, plan->base_count);
  int number = session->options.transport.process * session->replica_count + index;
  session->replicas[index] = (trm_replica){{number, trm_transfer, next_seed, find_variable},
                                           session,
                                           index,
                                           bases,
                                           TRM_NEW(arena, void *, plan->most_refs),
                                           TRM_NEW(arena, int64_t, plan->counter_count),
                                           TRM_NEW(arena, int64_t, session->program.streams.count)};
}

uintptr_t trm_host_variable(trm_session *session, const trm_tensor *x) {
  void *storage = trm_alloc_pages(&session->arena, trm_type_bytes(&x->type));
  if (x->data) trm_copy_releasing(storage, x->data, trm_type_bytes(&x->type));
  return (uintptr_t)storage;
}

static void place_on_host(trm_session *session, uintptr_t *bases, const trm_module *source) {
  trm_arena *arena = &session->arena;
  const trm_plan *plan = &session->plan;
  bases[TRM_BASE_WORK] = (uintptr_t)trm_alloc_pages(arena, plan->working_bytes);
  bases[TRM_BASE_PREPARED] = (uintptr_t)trm_alloc_pages(arena, plan->prepared_bytes);
  for (int i = 0; i < source->variables.count; i++)
    bases[TRM_BASE_VARIABLES + i] = trm_host_variable(session, source->variables.at[i]);
  for (int i = 0; i < plan->shadows.count; i++) {
    const trm_tensor *x = source->variables.at[plan->shadows.at[i].variable];
    bases[plan->shadows.at[i].base] = (uintptr_t)trm_alloc_pages(arena, trm_type_bytes(&x->type));
  }
}

static void compile(trm_session *session, trm_module *module) {
  static const trm_pass shared[] = {{"lower", trm_prune, true},
                                    {"simplify", trm_simplify},
                                    {"advance", trm_advance_slopes},
                                    {"checks", trm_place_checks, true},
                                    {0}};
  trm_program *program = &session->program;
  *program = (trm_program){.arena = &session->arena, .options = &session->options};
  session->backend = choose_backend(program);
  program->threads = session->backend->uses_threads ? trm_thread_count() : 1;
  const char *check = getenv("TREMULA_CHECK_MEMORY");
  program->checks_memory = check && *check && strcmp(check, "0") != 0 && !program->device;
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
  trm_arena_rewind(trm_scratch(), mark);
  malloc_trim(0); /* The passes' memory would otherwise stay with the process. */
}

static trm_status start(trm_session *session, trm_module *module) {
  TRM_ENTER();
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
  compile(session, module);
  trm_prepare_collectives(session);
  for (int i = 0; i < module->variables.count; i++)
    TRM_PUSH(&session->arena, session->variables, module->variables.at[i]->id);
  session->replicas = TRM_NEW(&session->arena, trm_replica, session->replica_count);
  for (int i = 0; i < session->replica_count; i++) make_replica(session, i);
  if (session->program.device) trm_place_on_gpu(session, module);
  for (int i = 0; !session->gpu && i < session->replica_count; i++)
    place_on_host(session, session->replicas[i].bases, module);
  trm_start_profile(session);
  if (!session->plan.prepares_from_variables) trm_prepare(session);
  trm_report_progress(&session->program, 100);
  return TRM_LEAVE();
}

trm_status trm_session_create(trm_module *module, const trm_session_options *options,
                              trm_session **out_session) {
  TRM_ENTER();
  trm_arena arena = {0};
  trm_session *session = TRM_NEW(&arena, trm_session, 1);
  session->arena = arena;
  session->turn = (pthread_mutex_t)PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
  if (options) session->options = *options;
  trm_status status = start(session, module);
  if (status) trm_session_free(session);
  trm_propagate(status);
  *out_session = session;
  return TRM_LEAVE();
}

void trm_session_free(trm_session *session) {
  if (!session) return;
  trm_save_unsaved_profile(session);
  trm_arena arena = session->arena; /* The session lives in its own arena. */
  trm_arena_free(&arena);
}

void trm_session_describe(const trm_session *session, trm_session_info *out_info) {
  *out_info =
      (trm_session_info){.device = session->backend->name,
                         .replicas = session->replica_count,
                         .threads = session->program.threads,
                         .stream_count = session->program.streams.count,
                         .launch_count = session->plan.launches.count - session->plan.prepare_count,
                         .working_bytes = session->plan.working_bytes};
}

const trm_stream_info *trm_session_stream(const trm_session *session, int index) {
  const trm_program *program = &session->program;
  return index >= 0 && index < program->streams.count ? &program->streams.at[index] : NULL;
}

static void end_turn(void *session) { pthread_mutex_unlock(&((trm_session *)session)->turn); }

void trm_session_take_turn(trm_session *session) {
  TRM_REQUIRE(!pthread_mutex_lock(&session->turn),
              "a session cannot be used from one of its own callbacks");
  trm_on_leave(end_turn, session);
}

static void *storage_of(trm_session *session, trm_tensor_id id, int replica, size_t bytes) {
  ptrdiff_t index = variable_index(session, id);
  TRM_REQUIRE(replica >= 0 && replica < session->replica_count, "there is no replica %d of %d",
              replica, session->replica_count);
  const trm_tensor *x = trm_program_main(&session->program)->inputs.at[index];
  TRM_REQUIRE(bytes == trm_type_bytes(&x->type), "variable '%s' is %s, of %zu bytes, not %zu",
              x->name, trm_show(&x->type).text, trm_type_bytes(&x->type), bytes);
  return (void *)session->replicas[replica].bases[TRM_BASE_VARIABLES + index];
}

trm_status trm_session_write_variable(trm_session *session, trm_tensor_id variable, int replica,
                                      const void *data, size_t bytes) {
  TRM_ENTER();
  trm_session_take_turn(session);
  bool all = replica == TRM_ALL_REPLICAS;
  for (int i = 0; i < (all ? session->replica_count : 1); i++) {
    void *storage = storage_of(session, variable, all ? i : replica, bytes);
    if (bytes &&
        !trm_write_gpu_variable(session, variable_index(session, variable), storage, data, bytes))
      memcpy(storage, data, bytes);
  }
  session->is_prepared &= !session->plan.prepares_from_variables;
  return TRM_LEAVE();
}

trm_status trm_session_read_variable(trm_session *session, trm_tensor_id variable, int replica,
                                     void *out_data, size_t bytes) {
  TRM_ENTER();
  trm_session_take_turn(session);
  const void *storage = storage_of(session, variable, replica, bytes);
  if (bytes &&
      !trm_read_gpu_variable(session, variable_index(session, variable), out_data, storage, bytes))
    memcpy(out_data, storage, bytes);
  return TRM_LEAVE();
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
