/* Where a session's memory lies and its launches run. The rest of the runtime is the same for all.
 */
#ifndef TRM_RUNTIME_DEVICE_H
#define TRM_RUNTIME_DEVICE_H

#include "runtime/executable.h"

typedef struct trm_replica trm_replica;

typedef struct trm_device_calls {
  /* Whether launches can work in the host's memory: streams, constants and weights. */
  bool shares_host_memory;

  /* Once: gives each replica memory for its shadows and its preparations. */
  void (*allocate)(trm_session *session);
  /* Frees what the session's arena does not, even if `allocate` failed. */
  void (*release)(trm_session *session);
  /* Readies it and its working memory for launches. */
  void (*begin)(trm_session *session);
  /* Follows each `begin` that returned, however the work ended. It cannot raise. */
  void (*end)(trm_session *session);
  /* Waits, and raises if the work failed. */
  void (*wait)(trm_session *session);

  /* Does an EVALUATE or a COPY on the replica's `arguments`, and perhaps later ones before `end`.
   */
  void (*launch)(trm_replica *replica, const trm_launch *launch, int end);
  /* The bool at the replica's first argument. */
  bool (*condition)(trm_replica *replica);
  void (*collective)(trm_session *session, const trm_launch *launch);

  /* Whether launches use a copy of the variable, and not its weight. */
  bool (*copies)(const trm_session *session, int variable);
  /* Before a run: brings copies and preparations up to date with the weights. */
  void (*refresh)(trm_replica *replica);
  /* After a run that ended well: gives whether the shadow's memory is to become the variable's. If
   * not, it has copied the value. */
  bool (*adopts)(trm_replica *replica, int shadow);
  /* After any run. */
  void (*mark_written)(trm_replica *replica, int variable);
  /* Brings the weight up to date with its copy. */
  void (*fetch)(trm_replica *replica, int variable);
} trm_device_calls;

/* Each kind of device has its own struct that starts with this. It serves one session. */
typedef struct trm_device {
  const trm_device_calls *calls;
} trm_device;

trm_device *trm_open_host(trm_arena *arena);

#endif
