/* The process's one thread pool. */
#ifndef TRM_BASE_POOL_H
#define TRM_BASE_POOL_H

#include <stddef.h>
#include <stdint.h>

enum { TRM_MAX_THREADS = 256 };

/* TREMULA_NUM_THREADS, or else the physical cores that affinity and cgroup quotas allow. */
int trm_thread_count(void);
/* From its first call on, callers that each ask for few threads share all those cores. */
void trm_size_pool(void);

/* `thread` is below the `threads` of the call, and no two tasks with one `thread` run at once. */
typedef void trm_task_fn(const void *context, int64_t task, int thread);

/* Runs tasks 0 to count - 1, none of which may raise. Thread i starts on the i-th share, so that
 * successive calls keep their data in the same caches, and then helps the others. Callers that come
 * at once divide the cores, and calls from tasks divide their caller's threads. Every task runs in
 * the caller's floating-point mode. */
void trm_parallel(int threads, int64_t count, trm_task_fn *run, const void *context);

/* memcpy on some threads, if there is enough to copy. */
void trm_parallel_copy(int threads, void *to, const void *from, size_t bytes);

/* Until this is called with NULL, the calling thread runs all its tasks by itself, and times them.
 * It adds up the nanoseconds that the threads it asks for would save, given a core each. */
void trm_rehearse(int64_t *saved_nanoseconds);

/* Says that a later call will read this memory once, in order of its tasks. Workers that would spin
 * until then fetch the start of their shares into their caches. They never read it themselves, so
 * it may be freed at any time. */
void trm_announce_stream(const void *data, size_t bytes);

#endif
