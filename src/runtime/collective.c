/* Collectives among the replicas of one process. */
#include <inttypes.h>
#include <string.h>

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

void trm_run_collective(trm_session *session, const trm_op *op) {
  const trm_collective_params *params = op->params;
  const trm_type *type = &op->inputs.at[0]->type;
  size_t bytes = trm_type_bytes(type);
  TRM_REQUIRE(params->replicas == session->replica_count,
              "a collective is among %" PRId64 " replicas, but the session has %d",
              params->replicas, session->replica_count);
  for (int i = 0; i < session->replica_count; i++) {
    char *out = session->replicas[i].arguments[1];
    for (int j = 0, members = 0; j < session->replica_count; j++) {
      if (params->group[j] != params->group[i]) continue;
      void *const *other = session->replicas[j].arguments;
      if (j < i) {
        memcpy(out, other[1], trm_type_bytes(&op->outputs.at[0]->type));
        break;
      }
      if (params->fn == TRM_SET || !members) memcpy(out + (size_t)members * bytes, other[0], bytes);
      else combine((trm_fn)params->fn, type, out, other[0]);
      members++;
    }
  }
}
