/* Asking whether to stop, and stopping where the variables make sense. */
#include <time.h>

#include "runtime/session.h"

enum { MILLISECONDS_BETWEEN_POLLS = 50, MILLISECONDS_OF_PATIENCE = 1000 };

static int64_t milliseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

void trm_start_polling(trm_session *session) {
  session->interrupt = (trm_interrupt){.polled_at = milliseconds()};
}

void trm_poll(trm_session *session, bool is_in_loop) {
  trm_interrupt *state = &session->interrupt;
  int64_t now = milliseconds();
  /* The callback can run a signal's handler, which must not see an update half done. */
  bool may_ask = !state->has_written || is_in_loop;
  int64_t wait = state->has_written ? MILLISECONDS_OF_PATIENCE : MILLISECONDS_BETWEEN_POLLS;
  if (!state->is_asked && may_ask && now - state->polled_at >= wait) {
    state->is_asked = session->options.should_stop(session->options.context);
    state->polled_at = now;
  }
  if (state->is_asked &&
      (!state->has_written || (is_in_loop && now - state->polled_at > MILLISECONDS_OF_PATIENCE)))
    trm_raise(TRM_CANCELLED, "the run was interrupted");
}
