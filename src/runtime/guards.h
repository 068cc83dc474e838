/* TREMULA_CHECK_MEMORY=1: a slow mode that exposes faults of the planner and of kernels.
 *
 * Working memory that holds no live value is poison: all bits set, which reads as NaN or -1. So are
 * the guard bytes after each buffer. A launch that changes either ends the run with an error. */
#ifndef TRM_RUNTIME_GUARDS_H
#define TRM_RUNTIME_GUARDS_H

#include "runtime/session.h"

void trm_poison_working_memory(trm_replica *replica);
/* Checks what the last launch did, and poisons the buffers that are dead at `next`. NULL is the end
 * of the run. */
void trm_move_guards(trm_replica *replica, const trm_launch *next);

#endif
