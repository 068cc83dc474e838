/* Running a plan on a GPU. The host still walks the launch list, but replays each stretch of the
 * GPU's launches as one CUDA graph, and waits only where it needs a value. */
#ifndef TRM_RUNTIME_GPU_H
#define TRM_RUNTIME_GPU_H

#include "runtime/session.h"

/* Moves the plan's constants to the GPU, and gives each replica its memory there. Variables that no
 * launch names, which are remote buffers, stay on the host. */
void trm_place_on_gpu(trm_session *session);
/* Whether runs use a copy of the variable on a GPU. */
bool trm_is_on_gpu(const trm_session *session, int variable);

/* Lasts until the nearest TRM_ENTER ends, and then waits for the GPU, however that ends. */
void trm_use_gpu(trm_session *session);
/* Waits, and raises if the GPU's work failed. */
void trm_wait_for_gpu(trm_session *session);

/* Keeping a replica's copies of weights in step with the weights. */
void trm_upload_changed_weights(trm_replica *replica);
void trm_mark_newer_on_gpu(trm_replica *replica, int variable);
void trm_fetch_from_gpu(trm_replica *replica, int variable);

/* Does the replica's current launch, an EVALUATE or a COPY, and perhaps later ones before `end`. */
void trm_advance_on_gpu(trm_replica *replica, int end);
bool trm_gpu_condition(trm_replica *replica);
void trm_run_gpu_collective(trm_session *session, const trm_launch *launch);

#endif
