/* Giving a session other sizes. Each symbolic size in its Program and its plan is a place that
 * formulas write, so that ops and launches only ever see numbers. */
#ifndef TRM_RUNTIME_RESIZE_H
#define TRM_RUNTIME_RESIZE_H

#include "runtime/session.h"

/* After compiling: binds the places, and gives the session the sizes of the hints. */
void trm_bind_session_sizes(trm_session *session);

#endif
