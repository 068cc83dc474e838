/* Going through the launch list. Replicas take turns: each runs until it meets a collective. */
#include <string.h>

#include "base/mapped.h"
#include "runtime/gpu.h"
#include "runtime/guards.h"
#include "runtime/prepare.h"
#include "runtime/profile.h"
#include "runtime/variables.h"

static void point_at_host(trm_replica *replica, const trm_launch *launch) {
  void *memory = trm_host_memory(replica, launch->op);
  if (!memory) memory = replica->arguments[0];
  replica->bases[launch->slot] = (uintptr_t)memory;
  if (launch->kind == TRM_LAUNCH_LOAD) trm_transfer(&replica->host, launch->op, memory);
}

static void compute(trm_replica *replica, const trm_launch *launch) {
  const trm_op *op = launch->op;
  void **arguments = replica->arguments;
  if (launch->kind == TRM_LAUNCH_COPY) {
    memcpy(arguments[1], arguments[0], (size_t)launch->amount);
    return;
  }
  op->def->evaluate(op, &(trm_buffers){(const void *const *)arguments, arguments + op->inputs.count,
                                       &replica->host});
  for (int i = 0; op->prepares && i < op->inputs.count; i++)
    trm_release_mapped(arguments[i], trm_type_bytes(&op->inputs.at[i]->type));
}

/* Gives the launch that the replica waits at, or NULL once it reaches `end`. */
static const trm_launch *advance(trm_replica *replica, int end) {
  trm_session *session = replica->session;
  const trm_launch *launches = session->plan.launches.at;
  void **arguments = replica->arguments;
  while (replica->next < end) {
    const trm_launch *launch = &launches[replica->next++];
    if (session->program.checks_memory) trm_move_guards(replica, launch);
    for (int i = 0; i < launch->ref_count; i++)
      arguments[i] = trm_address(replica, launch->refs[i]);
    if (session->options.should_stop)
      trm_poll(session, launch->kind == TRM_LAUNCH_JUMP && launch->target < replica->next);
    session->interrupt.has_written |= launch->writes_variable;
    int64_t start = session->profile ? trm_nanoseconds() : 0;
    switch (launch->kind) {
    case TRM_LAUNCH_EVALUATE:
    case TRM_LAUNCH_COPY:
      if (session->gpu)
        trm_advance_on_gpu(replica, end);
      else
        compute(replica, launch);
      break;
    case TRM_LAUNCH_COLLECTIVE:
    case TRM_LAUNCH_MEET: return launch;
    case TRM_LAUNCH_LOAD:
    case TRM_LAUNCH_LEND:
      if (launch->slot) point_at_host(replica, launch);
      break;
    case TRM_LAUNCH_JUMP: replica->next = launch->target; break;
    case TRM_LAUNCH_JUMP_UNLESS:
      if (!(session->gpu ? trm_gpu_condition(replica) : *(const uint8_t *)arguments[0]))
        replica->next = launch->target;
      break;
    case TRM_LAUNCH_START_COUNT: replica->counters[launch->slot] = launch->amount; break;
    case TRM_LAUNCH_COUNT_DOWN:
      if (!replica->counters[launch->slot]--) replica->next = launch->target;
      break;
    }
    if (start && (launch->kind == TRM_LAUNCH_EVALUATE || launch->kind == TRM_LAUNCH_COPY))
      trm_record_launch(session->profile, (int)(launch - launches), replica->index, start);
  }
  return NULL;
}

static void run_launches(trm_session *session, int first, int end) {
  for (int i = 0; i < session->replica_count; i++) session->replicas[i].next = first;
  for (;;) {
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
    if (session->gpu)
      trm_run_gpu_collective(session, waiting);
    else
      trm_run_collective(session, waiting->op);
    if (start)
      trm_record_launch(session->profile, (int)(waiting - session->plan.launches.at), 0, start);
  }
}

void trm_run_preparation(trm_replica *replica, const trm_preparation *preparation) {
  bool is_guarded = replica->session->program.checks_memory;
  if (is_guarded) trm_poison_working_memory(replica);
  replica->next = preparation->first;
  advance(replica, preparation->end);
  if (is_guarded) trm_move_guards(replica, NULL);
}

trm_status trm_session_run(trm_session *session, const trm_binding *bindings, int count) {
  TRM_ENTER();
  const trm_plan *plan = &session->plan;
  int guarded = session->program.checks_memory ? session->replica_count : 0;
  trm_session_take_turn(session);
  trm_bind_streams(session, bindings, count);
  trm_refuse_overlaps(session, bindings, count);
  trm_take_working_memory(session);
  trm_start_polling(session);
  if (session->gpu) trm_use_gpu(session);
  trm_pin_forms(session);
  session->is_running = true;
  for (int i = 0; i < guarded; i++) trm_poison_working_memory(&session->replicas[i]);
  run_launches(session, plan->prepare_count, plan->launches.count);
  if (session->gpu) trm_wait_for_gpu(session);
  for (int i = 0; i < guarded; i++) trm_move_guards(&session->replicas[i], NULL);
  trm_adopt_shadows(session);
  if (session->profile) trm_record_run(session);
  return TRM_LEAVE();
}
