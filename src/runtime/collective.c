/* Collectives among the replicas of one process, and of several through a transport. */
#include <inttypes.h>
#include <string.h>

#include "base/pages.h"
#include "base/pool.h"
#include "runtime/routines/routines.h"
#include "runtime/session.h"

enum { TASK_BYTES = 64 * 1024 };

static void combine(trm_fn fn, trm_dtype dtype, void *total, const void *part, int64_t count) {
  if (fn == TRM_ADD && dtype == TRM_FLOAT32) {
    typedef float unaligned __attribute__((aligned(1)));
#pragma omp simd
    for (int64_t i = 0; i < count; i++) ((float *)total)[i] += ((const unaligned *)part)[i];
    return;
  }
  for (int64_t i = 0; i < count; i++) trm_combine(fn, dtype, total, i, part, i);
}

/* Whether each process can leave the others out, add its own sum to theirs, or needs all inputs. */
typedef enum { LOCAL, SUM, GATHER } route;

static route route_of(const trm_session *session, const trm_operation *op) {
  const trm_collective_params *params = op->params;
  int local = session->replica_count;
  bool is_local = true, is_whole = true;
  for (int i = local; i < params->replicas; i++)
    for (int j = 0; j < i - i % local && is_local; j++)
      is_local = params->group[i] != params->group[j];
  for (int i = 0; i < params->replicas; i++) is_whole &= params->group[i] == params->group[0];
  if (is_local) return LOCAL;
  bool adds = params->fn == TRM_ADD && op->inputs[0]->dtype == TRM_FLOAT32;
  return is_whole && adds && session->options.transport.add ? SUM : GATHER;
}

void trm_prepare_collectives(trm_session *session) {
  int replicas = session->replica_count * TRM_MAX(session->options.transport.processes, 1);
  size_t most = 0;
  for (int i = 0; i < session->executable.launches.count; i++) {
    const trm_launch *launch = &session->executable.launches.at[i];
    if (launch->kind != TRM_LAUNCH_COLLECTIVE) continue;
    const trm_collective_params *params = launch->op->params;
    TRM_REQUIRE(params->replicas == replicas,
                "a collective is among %" PRId64 " replicas, but the session has %d",
                params->replicas, replicas);
    if (route_of(session, launch->op) == GATHER)
      most = TRM_MAX(most, trm_type_bytes(launch->op->inputs[0]));
  }
  if (most) session->gathered = trm_alloc_pages(&session->arena, most * (size_t)replicas);
}

static void require_delivery(bool succeeded) {
  if (!succeeded) trm_raise(TRM_SYSTEM, "the transport between processes failed");
}

/* A task has one range of bytes of every operand. */
typedef struct {
  const trm_session *session;
  const trm_operation *op;
  route how;
} collection;

/* The first replica of this process in the same group. */
static int leader_of(const collection *c, int replica) {
  const int64_t *group =
      ((const trm_collective_params *)c->op->params)->group + c->session->replicas[0].host.replica;
  int leader = 0;
  while (group[leader] != group[replica]) leader++;
  return leader;
}

/* Makes the reduction or the stack of the replica's group, from this process or from all. */
static void collect(const collection *c, const trm_replica *replica, size_t start, size_t bytes) {
  const trm_session *session = c->session;
  const trm_collective_params *params = c->op->params;
  const trm_type *type = c->op->inputs[0];
  size_t whole = trm_type_bytes(type), members = 0;
  bool from_all = c->how == GATHER;
  int first = from_all ? 0 : session->replicas[0].host.replica;
  char *out = (char *)replica->arguments[1] + start;
  for (int i = 0; i < (from_all ? params->replicas : session->replica_count); i++) {
    if (params->group[first + i] != params->group[replica->host.replica]) continue;
    const char *part =
        from_all ? session->gathered + (size_t)i * whole : session->replicas[i].arguments[0];
    if (params->fn == TRM_SET || !members)
      memcpy(out + members * whole, part + start, bytes);
    else
      combine((trm_fn)params->fn, type->dtype, out, part + start,
              (int64_t)(bytes / trm_dtype_size(type->dtype)));
    members++;
  }
}

static void collect_for_leaders(const void *context, int64_t task, int thread) {
  (void)thread;
  const collection *c = context;
  size_t start = (size_t)task * TASK_BYTES, left = trm_type_bytes(c->op->inputs[0]) - start;
  for (int i = 0; i < c->session->replica_count; i++)
    if (leader_of(c, i) == i)
      collect(c, &c->session->replicas[i], start, TRM_MIN(left, TASK_BYTES));
}

static void copy_from_leaders(const void *context, int64_t task, int thread) {
  (void)thread;
  const collection *c = context;
  const trm_replica *replicas = c->session->replicas;
  size_t start = (size_t)task * TASK_BYTES, left = trm_type_bytes(c->op->outputs[0]) - start;
  for (int i = 0; i < c->session->replica_count; i++) {
    int leader = leader_of(c, i);
    if (leader < i)
      memcpy((char *)replicas[i].arguments[1] + start,
             (char *)replicas[leader].arguments[1] + start, TRM_MIN(left, TASK_BYTES));
  }
}

static void run_ranges(const collection *c, const trm_type *type, trm_task_fn *run) {
  trm_parallel(c->session->arranged_threads,
               trm_ceil_div((int64_t)trm_type_bytes(type), TASK_BYTES), run, c);
}

void trm_run_collective(trm_session *session, const trm_operation *op) {
  const trm_transport *transport = &session->options.transport;
  const trm_replica *replicas = session->replicas;
  size_t bytes = trm_type_bytes(op->inputs[0]);
  if (!bytes) return;
  collection c = {session, op, route_of(session, op)};
  if (c.how == GATHER) {
    for (int i = 0; i < session->replica_count; i++)
      memcpy(session->gathered + (size_t)replicas[i].host.replica * bytes, replicas[i].arguments[0],
             bytes);
    require_delivery(
        transport->gather(transport->context, session->gathered,
                          bytes * (size_t)(session->replica_count * transport->processes)));
  }
  run_ranges(&c, op->inputs[0], collect_for_leaders);
  if (c.how == SUM)
    require_delivery(transport->add(transport->context, replicas[0].arguments[1], bytes));
  run_ranges(&c, op->outputs[0], copy_from_leaders);
}
