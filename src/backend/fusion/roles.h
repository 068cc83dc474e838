/* What fusion must know of each tensor before it groups ops. */
#ifndef TRM_BACKEND_FUSION_ROLES_H
#define TRM_BACKEND_FUSION_ROLES_H

#include "compile/program.h"

typedef struct trm_role {
  bool is_static;
  bool is_stored; /* It must be in memory. */
  bool floats;    /* It is computed anew in each kernel that reads it. */
  /* The rest is the analysis's. */
  bool is_pinned;
  int users, size, cost, loads;
  const trm_op *last_user;
} trm_role;

/* By tensor id, in scratch memory. Unless it `fuses`, nothing floats. */
trm_role *trm_find_roles(const trm_module *module, bool fuses);
/* Whether a kernel can do the op's work. */
bool trm_is_fusable(const trm_role *roles, const trm_op *op);

#endif
