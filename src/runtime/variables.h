/* A session's variables: which weight each replica has for each, and what a run does to them. */
#ifndef TRM_RUNTIME_VARIABLES_H
#define TRM_RUNTIME_VARIABLES_H

#include "runtime/session.h"

/* The variable's place among the session's. Raises if it has no such variable. */
int trm_variable_index(const trm_session *session, trm_tensor_id id);

/* Gives each replica weights of its own, with the variables' first values. */
void trm_make_variables(trm_session *session);
void trm_free_variables(trm_session *session);
/* trm_session_attach for a variable that no run writes, whose memory need not be aligned. */
void trm_attach_read_only(trm_session *session, trm_tensor_id id, trm_weight *weight);

/* A trm_host's `variable`. */
void *trm_find_variable(trm_host *host, trm_tensor_id id, const trm_type **out_type);

/* Raises if memory that the run writes is also another variable's, or a binding's. */
void trm_refuse_overlaps(trm_session *session, const trm_binding *bindings, int count);
/* After a run that ended well: the values in the shadows become the variables'. */
void trm_adopt_shadows(trm_session *session);
/* After any run. */
void trm_mark_written_variables(trm_session *session);

#endif
