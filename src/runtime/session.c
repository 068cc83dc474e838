/* Making a session, and taking turns with it. */
#include "runtime/session.h"

#include "base/bits.h"
#include "base/pool.h"
#include "runtime/profile.h"
#include "runtime/variables.h"

enum { MAX_REPLICAS = 4096, MAX_PROCESSES = 65536 };

static void next_seed(trm_host *host, uint32_t out_seed[2]) {
  trm_replica *replica = (trm_replica *)host;
  uint64_t key = replica->session->seed + replica->draws++ * TRM_SEED_STEP;
  for (unsigned i = 0; i < 2; i++)
    out_seed[i] =
        trm_threefry((unsigned)key, (unsigned)(key >> 32), 2 * (unsigned)host->replica + i);
}

static void make_replica(trm_session *session, int index) {
  trm_arena *arena = &session->arena;
  const trm_executable *executable = &session->executable;
  int number = session->options.transport.process * session->replica_count + index;
  trm_replica *replica = &session->replicas[index];
  *replica = (trm_replica){.host = {number, trm_transfer, next_seed, trm_find_variable},
                           .session = session,
                           .index = index,
                           .bases = TRM_NEW(arena, uintptr_t, executable->base_count),
                           .arguments = TRM_NEW(arena, void *, executable->most_refs),
                           .counters = TRM_NEW(arena, int64_t, executable->counter_count),
                           .transfers = TRM_NEW(arena, int64_t, session->executable.streams.count)};
}

static void check_options(const trm_session_options *options) {
  TRM_REQUIRE(options->replicas >= 0 && options->replicas <= MAX_REPLICAS,
              "%d replicas is outside the limit of 1 to %d", options->replicas, MAX_REPLICAS);
  TRM_REQUIRE(options->threads >= 0 && options->threads <= TRM_MAX_THREADS,
              "%d threads is outside the limit of 1 to %d", options->threads, TRM_MAX_THREADS);
  TRM_REQUIRE(options->local_process >= 0, "there is no local process %d", options->local_process);
  const trm_transport *transport = &options->transport;
  TRM_REQUIRE(transport->process >= 0 && transport->process < TRM_MAX(transport->processes, 1) &&
                  transport->processes <= MAX_PROCESSES,
              "there is no process %d of %d; the limit is %d", transport->process,
              transport->processes, MAX_PROCESSES);
  TRM_REQUIRE(transport->processes <= 1 || transport->gather, "the transport needs `gather`");
}

trm_session *trm_session_new(const trm_session_options *options) {
  if (options) check_options(options);
  trm_arena arena = {0};
  trm_session *session = TRM_NEW(&arena, trm_session, 1);
  session->arena = arena;
  session->owners = 1;
  session->turn = (pthread_mutex_t)PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
  if (options) session->options = *options;
  session->replica_count = TRM_MAX(session->options.replicas, 1);
  return session;
}

/* What depends on no variable is made once, and all replicas read the first one's. */
static void prepare_constants(trm_session *session) {
  const trm_executable *executable = &session->executable;
  trm_session_take_turn(session);
  trm_begin_work(session);
  for (int i = 0; i < executable->preparations.count; i++) {
    const trm_preparation *each = &executable->preparations.at[i];
    if (each->sources.count) continue;
    trm_run_preparation(&session->replicas[0], each);
    for (int r = 1; r < session->replica_count; r++)
      session->replicas[r].bases[each->base] = session->replicas[0].bases[each->base];
  }
  session->device->calls->wait(session);
}

void trm_start_session(trm_session *session, trm_workspace *workspace) {
  trm_arena *arena = &session->arena;
  trm_size_pool();
  session->workspace = workspace ? trm_workspace_share(workspace, arena) : trm_workspace_new(arena);
  session->arranged_threads = session->executable.threads;
  trm_arrange(&session->executable, 0, session->arranged_threads);
  session->is_arranged = true;
  trm_prepare_collectives(session);
  session->replicas = TRM_NEW(arena, trm_replica, session->replica_count);
  for (int i = 0; i < session->replica_count; i++) make_replica(session, i);
  session->device->calls->allocate(session);
  trm_make_variables(session);
  trm_start_profile(session);
  prepare_constants(session);
}

void trm_session_free(trm_session *session) {
  if (!session || --session->owners) return;
  trm_save_unsaved_profile(session);
  if (session->replicas) session->device->calls->release(session);
  trm_free_variables(session);
  trm_arena arena = session->arena; /* The session lives in its own arena. */
  trm_arena_free(&arena);
}

void trm_session_describe(const trm_session *session, trm_session_info *out_info) {
  *out_info = (trm_session_info){
      .device = session->executable.backend,
      .replicas = session->replica_count,
      .threads = session->executable.threads,
      .stream_count = session->executable.streams.count,
      .launch_count = session->executable.launches.count - session->executable.prepare_count,
      .working_bytes = session->executable.working_bytes,
      .is_random = session->executable.is_random,
      .guards =
          session->executable.formulas ? trm_describe_formulas(session->executable.formulas) : ""};
}

const trm_stream_info *trm_session_stream(const trm_session *session, int index) {
  const trm_executable *executable = &session->executable;
  return index >= 0 && index < executable->streams.count ? &executable->streams.at[index] : NULL;
}

/* A run ends here, even if it raised. */
static void end_turn(void *resource) {
  trm_session *session = resource;

  if (session->has_begun) session->device->calls->end(session);
  session->has_begun = false;
  session->lent = NULL;
  if (session->is_running) trm_mark_written_variables(session);
  session->is_running = false;
  if (session->profile) trm_rehearse(NULL);

  pthread_mutex_unlock(&session->turn);
}

void trm_session_take_turn(trm_session *session) {
  TRM_REQUIRE(!pthread_mutex_lock(&session->turn),
              "a session cannot be used from one of its own callbacks");
  trm_on_leave(end_turn, session);
}

void trm_arrange_for(trm_session *session, int threads) {
  if (session->is_arranged && session->arranged_threads == threads) return;
  session->is_arranged = false;
  trm_arrange(&session->executable, session->executable.prepare_count, threads);
  session->arranged_threads = threads;
  session->is_arranged = true;
}

void trm_begin_work(trm_session *session) {
  TRM_REQUIRE(session->is_arranged, "the session's last change of sizes failed: give it others");
  session->device->calls->begin(session);
  session->has_begun = true;
  trm_start_polling(session);
}

trm_status trm_session_resize(trm_session *session, const int64_t *given, int count,
                              bool *out_fits) {
  TRM_ENTER();
  trm_session_take_turn(session);
  trm_executable *executable = &session->executable;
  trm_fit fit = executable->formulas ? trm_evaluate_formulas(executable->formulas, given, count)
                                     : TRM_FITS_AS_BEFORE;
  *out_fits = fit != TRM_DOES_NOT_FIT;
  if (fit == TRM_FITS_ANEW) session->is_arranged = false;
  if (*out_fits) trm_arrange_for(session, executable->threads);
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
