/* Going through the launch list. While replicas are at the same launch, they compute side by side.
 * Otherwise they take turns: each runs until it meets a collective. */
#include "base/machine.h"
#include "base/pool.h"
#include "runtime/guards.h"
#include "runtime/profile.h"
#include "runtime/routines/routines.h"
#include "runtime/variables.h"

static void point_at_host(trm_replica *replica, const trm_launch *launch) {
  int stream = trm_stream_of(launch->op);
  void *memory = trm_host_memory(replica, stream);
  if (memory && launch->kind == TRM_LAUNCH_LEND)
    trm_prefer_huge_pages(memory, trm_type_bytes(launch->op->inputs[0]));
  if (!memory) memory = replica->arguments[0];
  replica->bases[launch->slot] = (uintptr_t)memory;
  if (launch->kind == TRM_LAUNCH_LOAD) trm_transfer(&replica->host, stream, memory);
}

static void find_arguments(trm_replica *replica, const trm_launch *launch) {
  for (int i = 0; i < launch->ref_count; i++)
    replica->arguments[i] = trm_address(replica, launch->refs[i]);
}

static bool is_meeting(const trm_launch *launch) {
  return launch->kind == TRM_LAUNCH_COLLECTIVE || launch->kind == TRM_LAUNCH_MEET;
}

/* Takes the replica through its next launch, and gives that. A meeting is left to the caller. */
static const trm_launch *step(trm_replica *replica, int end) {
  trm_session *session = replica->session;
  const trm_device_calls *device = session->device->calls;
  int index = replica->next++;
  const trm_launch *launch = &session->executable.launches.at[index];
  if (session->executable.checks_memory) trm_move_guards(replica, launch);
  find_arguments(replica, launch);
  if (session->options.should_stop)
    trm_poll(session, launch->kind == TRM_LAUNCH_JUMP && launch->target < replica->next);
  session->interrupt.has_written |= launch->writes_variable;
  int64_t start = session->profile ? trm_nanoseconds() : 0;
  switch (launch->kind) {
  case TRM_LAUNCH_EVALUATE:
  case TRM_LAUNCH_COPY:
    device->launch(replica, launch, end);
    if (start) trm_record_launch(session->profile, index, replica->index, start);
    break;
  case TRM_LAUNCH_COLLECTIVE:
  case TRM_LAUNCH_MEET: break;
  case TRM_LAUNCH_LOAD:
  case TRM_LAUNCH_LEND:
    if (launch->slot) point_at_host(replica, launch);
    break;
  case TRM_LAUNCH_JUMP: replica->next = launch->target; break;
  case TRM_LAUNCH_JUMP_UNLESS:
    if (!device->condition(replica)) replica->next = launch->target;
    break;
  case TRM_LAUNCH_START_COUNT: replica->counters[launch->slot] = launch->amount; break;
  case TRM_LAUNCH_COUNT_DOWN:
    if (!replica->counters[launch->slot]--) replica->next = launch->target;
    break;
  }
  return launch;
}

/* Gives the launch that the replica waits at, or NULL once it reaches `end`. */
static const trm_launch *advance(trm_replica *replica, int end) {
  while (replica->next < end) {
    const trm_launch *launch = step(replica, end);
    if (is_meeting(launch)) return launch;
  }
  return NULL;
}

/* How many replicas compute at once: as many as leave few threads idle. */
static int count_teams(const trm_session *session) {
  enum { MOST_IDLE = 8 }; /* One thread in so many. */
  int threads = session->executable.threads, teams = TRM_MIN(session->replica_count, threads);
  if (session->profile || session->executable.checks_memory) return 1;
  while (session->replica_count % teams || threads % teams * MOST_IDLE > threads) teams--;
  return teams;
}

/* Pure launches, for all replicas. */
typedef struct {
  trm_session *session;
  int end, teams;
} stretch;

static void run_team(const void *context, int64_t team, int thread) {
  (void)thread;
  const stretch *s = context;
  trm_session *session = s->session;
  for (int64_t i = team; i < session->replica_count; i += s->teams) {
    trm_replica *replica = &session->replicas[i];
    while (replica->next < s->end) {
      const trm_launch *launch = &session->executable.launches.at[replica->next++];
      find_arguments(replica, launch);
      session->device->calls->launch(replica, launch, s->end);
    }
  }
}

static void run_stretch(trm_session *session, int first, int end) {
  const trm_launch *launches = session->executable.launches.at;
  stretch s = {session, first, count_teams(session)};
  while (s.end < end && launches[s.end].is_pure) s.end++;
  if (s.teams == 1) {
    for (int i = 0; i < session->replica_count; i++) advance(&session->replicas[i], s.end);
    return;
  }
  if (session->options.should_stop) trm_poll(session, false);
  for (int i = first; i < s.end; i++) session->interrupt.has_written |= launches[i].writes_variable;
  trm_parallel(session->executable.threads, s.teams, run_team, &s);
}

/* Until they part, meet or reach the end. Effects stay on the calling thread. */
static void run_in_step(trm_session *session, int end) {
  for (int next; (next = session->replicas[0].next) < end;) {
    const trm_launch *launch = &session->executable.launches.at[next];
    for (int i = 1; i < session->replica_count; i++)
      if (session->replicas[i].next != next) return;
    if (is_meeting(launch)) return;
    if (launch->is_pure)
      run_stretch(session, next, end);
    else
      for (int i = 0; i < session->replica_count; i++) step(&session->replicas[i], end);
  }
}

static void run_launches(trm_session *session, int first, int end) {
  for (int i = 0; i < session->replica_count; i++) session->replicas[i].next = first;
  for (;;) {
    if (session->replica_count > 1 && session->device->calls->shares_host_memory)
      run_in_step(session, end);
    const trm_launch *waiting = advance(&session->replicas[0], end);
    for (int i = 1; i < session->replica_count; i++) {
      const trm_launch *other = advance(&session->replicas[i], end);
      if (other == waiting) continue;
      trm_context_push(&(trm_context){
          trm_describe_source,
          (other && other->kind == TRM_LAUNCH_COLLECTIVE ? other : waiting)->op->source, NULL});
      trm_raise(TRM_INVALID, "only one of replicas 0 and %d reached this collective", i);
    }
    if (!waiting) return;
    if (waiting->kind == TRM_LAUNCH_MEET) {
      session->interrupt.has_written = false;
      continue;
    }
    int64_t start = session->profile ? trm_nanoseconds() : 0;
    session->device->calls->collective(session, waiting);
    if (start)
      trm_record_launch(session->profile, (int)(waiting - session->executable.launches.at), 0,
                        start);
  }
}

void trm_run_preparation(trm_replica *replica, const trm_preparation *preparation) {
  bool is_guarded = replica->session->executable.checks_memory;
  if (is_guarded) trm_poison_working_memory(replica);
  replica->next = preparation->first;
  advance(replica, preparation->end);
  if (is_guarded) trm_move_guards(replica, NULL);
}

void trm_run_range(trm_session *session, const trm_binding *bindings, int count, int first,
                   int end) {
  const trm_executable *executable = &session->executable;
  int guarded = executable->checks_memory ? session->replica_count : 0;
  trm_bind_streams(session, bindings, count);
  trm_refuse_overlaps(session, bindings, count);
  if (session->profile) trm_plan_rehearsal(session);
  trm_begin_work(session);
  for (int i = 0; i < session->replica_count; i++)
    session->device->calls->refresh(&session->replicas[i]);
  session->is_running = true;
  if (session->profile) trm_warm_rehearsal(session);

  for (int i = 0; first == executable->prepare_count && i < guarded; i++)
    trm_poison_working_memory(&session->replicas[i]);
  run_launches(session, first, end);
  session->device->calls->wait(session);
  bool is_last = end == executable->launches.count;
  for (int i = 0; i < guarded; i++) {
    trm_move_guards(&session->replicas[i],
                    is_last ? NULL : &(trm_launch){.position = executable->pause});
    session->replicas[i].guarded = NULL;
  }
  trm_adopt_shadows(session);
  if (session->profile && is_last) trm_record_run(session);
}

trm_status trm_session_run(trm_session *session, const trm_binding *bindings, int count) {
  TRM_ENTER();
  const trm_executable *executable = &session->executable;
  TRM_REQUIRE(!executable->pause, "this program runs in two passes");
  trm_session_take_turn(session);
  trm_run_range(session, bindings, count, executable->prepare_count, executable->launches.count);
  return TRM_LEAVE();
}
