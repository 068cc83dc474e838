#include "runtime/guards.h"

#include <string.h>

enum { POISON = 0xFF };

static uint8_t *working_memory(const trm_replica *replica) {
  return (uint8_t *)replica->bases[TRM_BASE_WORK];
}

void trm_poison_working_memory(trm_replica *replica) {
  size_t bytes = replica->session->executable.working_bytes;
  if (bytes) memset(working_memory(replica), POISON, bytes);
  replica->guarded = NULL;
}

static bool is_live(const trm_allocation *span, const trm_launch *launch) {
  return launch && span->start <= launch->position && launch->position <= span->end;
}

static bool writes_memory(const trm_launch *launch) {
  return launch->kind == TRM_LAUNCH_EVALUATE || launch->kind == TRM_LAUNCH_COLLECTIVE ||
         launch->kind == TRM_LAUNCH_COPY || launch->kind == TRM_LAUNCH_LOAD;
}

static void require_poison(const trm_replica *replica, size_t offset, size_t bytes,
                           const char *fault) {
  const uint8_t *at = working_memory(replica) + offset;
  if (at[0] == POISON && !memcmp(at, at + 1, bytes - 1)) return;
  const trm_operation *op = replica->guarded->op;
  trm_context context = {trm_describe_source, op ? op->source : NULL, NULL};
  if (context.subject) trm_context_push(&context);
  trm_raise(TRM_INTERNAL, "%s, at offset %zu of the working memory", fault, offset);
}

void trm_move_guards(trm_replica *replica, const trm_launch *next) {
  const trm_executable *executable = &replica->session->executable;
  const trm_launch *last = replica->guarded;
  if (next && !writes_memory(next)) return;
  for (int i = 0; i < executable->working.count; i++) {
    const trm_allocation *span = &executable->working.at[i].span;
    if (!is_live(span, last)) continue;
    require_poison(replica, span->offset + span->bytes - TRM_GUARD_BYTES, TRM_GUARD_BYTES,
                   "it wrote past the end of a buffer");
    if (!is_live(span, next)) memset(working_memory(replica) + span->offset, POISON, span->bytes);
  }
  for (int i = 0; last && i < executable->working.count; i++) {
    const trm_allocation *span = &executable->working.at[i].span;
    if (is_live(span, next) && !is_live(span, last))
      require_poison(replica, span->offset, span->bytes,
                     "it or an earlier op wrote to dead memory");
  }
  replica->guarded = next;
}
