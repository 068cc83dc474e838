/* Collectives among the replicas of one process, and of several through a transport. */
#include <inttypes.h>
#include <string.h>

#include "base/pages.h"
#include "runtime/routines/routines.h"
#include "runtime/session.h"

static void combine(trm_fn fn, const trm_type *type, void *total, const void *part) {
  int64_t count = trm_type_elements(type);
  if (fn == TRM_ADD && type->dtype == TRM_FLOAT32) {
    typedef float unaligned __attribute__((aligned(1)));
#pragma omp simd
    for (int64_t i = 0; i < count; i++) ((float *)total)[i] += ((const unaligned *)part)[i];
    return;
  }
  for (int64_t i = 0; i < count; i++) trm_combine(fn, type->dtype, total, i, part, i);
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

/* The reduction or the stack of the group of `replica`, from this process or from all. */
static void collect(const trm_session *session, const trm_operation *op, bool from_all, int replica,
                    char *out) {
  const trm_collective_params *params = op->params;
  const trm_type *type = op->inputs[0];
  size_t bytes = trm_type_bytes(type), members = 0;
  int first = from_all ? 0 : session->replicas[0].host.replica;
  for (int i = 0; i < (from_all ? params->replicas : session->replica_count); i++) {
    if (params->group[first + i] != params->group[replica]) continue;
    const void *part =
        from_all ? session->gathered + (size_t)i * bytes : session->replicas[i].arguments[0];
    if (params->fn == TRM_SET || !members)
      memcpy(out + members * bytes, part, bytes);
    else
      combine((trm_fn)params->fn, type, out, part);
    members++;
  }
}

void trm_run_collective(trm_session *session, const trm_operation *op) {
  const trm_transport *transport = &session->options.transport;
  const trm_replica *replicas = session->replicas;
  const int64_t *group = ((const trm_collective_params *)op->params)->group;
  size_t bytes = trm_type_bytes(op->inputs[0]);
  if (!bytes) return;
  route how = route_of(session, op);
  if (how == GATHER) {
    for (int i = 0; i < session->replica_count; i++)
      memcpy(session->gathered + (size_t)replicas[i].host.replica * bytes, replicas[i].arguments[0],
             bytes);
    require_delivery(
        transport->gather(transport->context, session->gathered,
                          bytes * (size_t)(session->replica_count * transport->processes)));
  }
  for (int i = 0; i < session->replica_count; i++) {
    void *out = replicas[i].arguments[1];
    int leader = 0;
    while (group[replicas[leader].host.replica] != group[replicas[i].host.replica]) leader++;
    if (leader < i) {
      memcpy(out, replicas[leader].arguments[1], trm_type_bytes(op->outputs[0]));
      continue;
    }
    collect(session, op, how == GATHER, replicas[i].host.replica, out);
    if (how == SUM) require_delivery(transport->add(transport->context, out, bytes));
  }
}
