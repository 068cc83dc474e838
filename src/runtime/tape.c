/* Running a program in two passes, with other runs between them. */
#include <tremula/autodiff.h>

#include "runtime/session.h"

struct trm_tape {
  trm_arena arena;
  trm_workspace *memory;
  /* Whose forward pass it holds, or NULL, and the size of that. */
  const trm_session *session;
  size_t bytes;
};

trm_status trm_tape_create(trm_tape **out_tape) {
  TRM_ENTER();
  /* Built in scratch memory, so that a failure frees it, and then taken from there. */
  trm_arena *arena = trm_arena_child(trm_scratch());
  trm_tape *tape = TRM_NEW(arena, trm_tape, 1);
  tape->memory = trm_workspace_new(arena);
  tape->arena = *arena;
  *arena = (trm_arena){0};
  *out_tape = tape;
  return TRM_LEAVE();
}

void trm_tape_free(trm_tape *tape) {
  if (!tape) return;
  trm_arena arena = tape->arena; /* It lives in its own arena. */
  trm_arena_free(&arena);
}

trm_status trm_session_run_pass(trm_session *session, trm_direction direction, trm_tape *tape,
                                const trm_binding *bindings, int count) {
  TRM_ENTER();
  const trm_executable *executable = &session->executable;
  bool is_forward = direction == TRM_FORWARD;
  TRM_REQUIRE(executable->pause, "this program has no backward pass");
  trm_session_take_turn(session);
  if (tape) {
    TRM_REQUIRE(session->device->calls->shares_host_memory, "a GPU cannot use a tape");
    TRM_REQUIRE(
        is_forward || (tape->session == session && tape->bytes == executable->working_bytes),
        "the tape does not hold a forward pass of this session at these sizes");
    tape->session = NULL;
    session->lent = tape->memory;
  }
  trm_run_range(session, bindings, count,
                is_forward ? executable->prepare_count : executable->backward_start,
                is_forward ? executable->backward_start : executable->launches.count);
  if (tape && is_forward) {
    tape->session = session;
    tape->bytes = executable->working_bytes;
  }
  return TRM_LEAVE();
}
