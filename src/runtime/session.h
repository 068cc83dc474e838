/* The inside of a session. */
#ifndef TRM_RUNTIME_SESSION_H
#define TRM_RUNTIME_SESSION_H

#include <pthread.h>

#include "runtime/device.h"
#include "runtime/store.h"
#include "runtime/workspace.h"

struct trm_replica {
  trm_host host; /* First, so that effects lead back here. */
  trm_session *session;
  int index; /* In this process. */
  uintptr_t *bases;
  trm_weight **weights; /* By variable. */
  trm_weight **shadows; /* By shadow. On the host only, as are the forms. */
  trm_form **forms;     /* By preparation. */
  int pinned;           /* How many preparations this run has come through. */

  void **arguments;   /* Of the current launch. */
  int64_t *counters;  /* Of loops. */
  int64_t *transfers; /* By stream: how many this run has made. */
  int next;           /* Launch. */
  uint64_t draws;
  const trm_launch *guarded; /* The last launch that the guards saw. */
};

typedef struct trm_interrupt {
  int64_t polled_at;
  bool is_asked, has_written; /* A variable, in this iteration of the outermost loop. */
} trm_interrupt;

/* The memory of one replica's variable. */
typedef struct trm_extent {
  uintptr_t start, end;
  int variable;
} trm_extent;

typedef struct trm_profile trm_profile;

struct trm_session {
  trm_arena arena;
  atomic_int owners;
  pthread_mutex_t turn;

  trm_session_options options;
  trm_device *device;
  trm_executable executable;
  bool is_arranged;     /* For the sizes that it has now... */
  int arranged_threads; /* ...and these threads, which are others only in a rehearsal. */
  trm_workspace *workspace;
  trm_workspace *lent; /* A tape's, which takes its place in this turn. */
  bool has_begun;      /* Work on its device, in this turn. */

  trm_replica *replicas;
  int replica_count;
  struct {
    trm_extent *at; /* Those that a run writes, by address. */
    int count;
    bool are_current;
  } extents;
  trm_weight **sources; /* Room for those of one preparation. */
  bool is_running;
  char *gathered; /* Room for every replica's input to a collective between processes. */
  uint64_t seed;
  trm_interrupt interrupt;

  trm_profile *profile;        /* Or NULL. */
  const trm_binding *bindings; /* Of the current run. */
};

static inline void *trm_address(const trm_replica *replica, trm_ref ref) {
  return (void *)(replica->bases[ref.base] + ref.offset);
}

static inline trm_workspace *trm_working_memory(const trm_session *session) {
  return session->lent ? session->lent : session->workspace;
}

/* Waits for the session's turn, which lasts until the nearest TRM_ENTER ends. */
void trm_session_take_turn(trm_session *session);

/* In an arena of its own. Free it with trm_session_free, even if what follows fails. */
trm_session *trm_session_new(const trm_session_options *options);
/* Once it has a device and an executable: makes it ready to run. `workspace` may be NULL. */
void trm_start_session(trm_session *session, trm_workspace *workspace);

/* Arranges the launches of a run for so many threads, if they are not. */
void trm_arrange_for(trm_session *session, int threads);

/* Readies the device. The session must have its turn. */
void trm_begin_work(trm_session *session);

/* Runs these launches. The session must have its turn. */
void trm_run_range(trm_session *session, const trm_binding *bindings, int count, int first,
                   int end);
void trm_run_preparation(trm_replica *replica, const trm_preparation *preparation);

/* With the option `should_stop`: at the start of a run, and between launches. */
void trm_start_polling(trm_session *session);
void trm_poll(trm_session *session, bool is_in_loop);

/* Checks the bindings, and starts every stream at its first transfer. */
void trm_bind_streams(trm_session *session, const trm_binding *bindings, int count);
/* A trm_host's `transfer`. */
void trm_transfer(trm_host *host, int stream, void *data);
/* The host memory of a stream's next transfer, if the program can work in it directly; else NULL.
 */
void *trm_host_memory(const trm_replica *replica, int stream);

/* Checks the collectives, and makes room for them. */
void trm_prepare_collectives(trm_session *session);
/* Each replica's `arguments` hold the op's input and its output. */
void trm_run_collective(trm_session *session, const trm_operation *op);

#endif
