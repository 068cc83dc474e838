/* The work that a session does ahead of its runs, such as packing weights, and its results. */
#ifndef TRM_RUNTIME_PREPARE_H
#define TRM_RUNTIME_PREPARE_H

#include "runtime/session.h"

/* Makes room for the results, and computes those that depend on no variable. */
void trm_make_forms(trm_session *session);
void trm_free_forms(trm_session *session);

/* Before a run: brings the results up to date with the weights, and keeps them so until
 * trm_unpin_forms, which must follow even if this raises. */
void trm_pin_forms(trm_session *session);
void trm_unpin_forms(trm_session *session);

#endif
