/* The home of a variable's value, apart from any session.
 *
 * Any number of sessions can use one weight (see trm_session_attach). Sessions on the CPU read and
 * write its memory directly. What they derive from it ahead of a run, such as packed panels, is
 * kept with the weight, once for all sessions, and is made again after the weight changes.
 *
 * Any thread may call these. A change made while a session runs is a race, as with any memory. */
#ifndef TREMULA_WEIGHTS_H
#define TREMULA_WEIGHTS_H

#include <tremula/base.h>

typedef struct trm_weight trm_weight;

/* A weight in the caller's memory, which must be aligned for its elements, and stay valid for as
 * long as a session that has the weight is used. */
TRM_API trm_status trm_weight_borrow(void *data, size_t bytes, trm_weight **out_weight);
/* Gives up the caller's share. Sessions keep their own. Accepts NULL. */
TRM_API void trm_weight_free(trm_weight *weight);

/* Valid until trm_weight_free. */
TRM_API void *trm_weight_data(const trm_weight *weight);
/* Call it after writing to the weight's memory, and before the next run. */
TRM_API void trm_weight_touch(trm_weight *weight);

#endif
