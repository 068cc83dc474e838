/* The inside of a session. */
#ifndef TRM_RUNTIME_SESSION_H
#define TRM_RUNTIME_SESSION_H

#include <pthread.h>

#include "backend/backend.h"
#include "base/formulas.h"
#include "compile/plan.h"
#include "runtime/store.h"
#include "runtime/workspace.h"

typedef struct trm_replica {
  trm_host host; /* First, so that effects lead back here. */
  trm_session *session;
  int index; /* In this process. */
  uintptr_t *bases;
  trm_weight **weights; /* By variable. */
  trm_weight **shadows; /* By the plan's shadow. On the host only, as are the forms. */
  trm_form **forms;     /* By preparation. */
  int pinned;           /* How many preparations this run has come through. */
  bool is_prepared_on_gpu;
  void **arguments;   /* Of the current launch. */
  int64_t *counters;  /* Of loops. */
  int64_t *transfers; /* By stream: how many this run has made. */
  int next;           /* Launch. */
  uint64_t draws;
  const trm_launch *guarded; /* The last launch that the guards saw. */
} trm_replica;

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
  const trm_backend *backend;
  trm_session_options options;
  trm_program program;
  trm_plan plan;
  trm_formulas *formulas; /* NULL if the module was given no sizes. */
  bool is_arranged;       /* For the sizes that it has now. */
  trm_workspace *workspace;
  bool has_workspace;
  TRM_VEC(trm_tensor_id) variables; /* Their ids in the source module, rising. */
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
  struct trm_gpu_state *gpu;   /* Or NULL. */
  trm_profile *profile;        /* Or NULL. */
  const trm_binding *bindings; /* Of the current run. */
};

static inline void *trm_address(const trm_replica *replica, trm_ref ref) {
  return (void *)(replica->bases[ref.base] + ref.offset);
}

/* Waits for the session's turn, which lasts until the nearest TRM_ENTER ends. */
void trm_session_take_turn(trm_session *session);

/* Likewise for its working memory. The session must have its turn. */
void trm_take_working_memory(trm_session *session);

/* trm_session_create, with working memory that others share, unless that is NULL. */
trm_session *trm_compile_session(trm_module *module, const trm_session_options *options,
                                 trm_workspace *workspace);
/* Whether the device that the options name can run a module with symbolic sizes. */
bool trm_device_takes_symbols(const trm_session_options *options);

void trm_run_preparation(trm_replica *replica, const trm_preparation *preparation);

/* With the option `should_stop`: at the start of a run, and between launches. */
void trm_start_polling(trm_session *session);
void trm_poll(trm_session *session, bool is_in_loop);

/* Checks the bindings, and starts every stream at its first transfer. */
void trm_bind_streams(trm_session *session, const trm_binding *bindings, int count);
/* A trm_host's `transfer`. */
void trm_transfer(trm_host *host, const trm_op *op, void *data);
/* The host memory of the op's next transfer, if the program can work in it directly; else NULL. */
void *trm_host_memory(const trm_replica *replica, const trm_op *op);

/* Checks the plan's collectives, and makes room for them. */
void trm_prepare_collectives(trm_session *session);
/* Each replica's `arguments` hold the op's input and its output. */
void trm_run_collective(trm_session *session, const trm_op *op);

#endif
