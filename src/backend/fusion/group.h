/* A kernel while ops are joining it. */
#ifndef TRM_BACKEND_FUSION_GROUP_H
#define TRM_BACKEND_FUSION_GROUP_H

#include "backend/fusion/kernel.h"
#include "backend/fusion/roles.h"

typedef struct trm_group {
  const trm_op *first; /* If it is not fusable, it is the only op, and there is no kernel. */
  trm_kernel kernel;
  trm_ops members;
  int position;
  bool is_static, has_readers;
} trm_group;

/* Where a tensor is computed. */
typedef struct trm_home {
  trm_group *group;
  int step;              /* -1 if other steps cannot read it. */
  const trm_view *frame; /* From the group's domain to the tensor. */
} trm_home;

typedef struct trm_grouping {
  trm_arena *arena; /* For what kernels keep. */
  trm_role *roles;
  trm_home *homes; /* Both by tensor id. */
} trm_grouping;

/* Starts a group's kernel with a fusable op. */
void trm_start_group(trm_grouping *s, trm_group *group, const trm_op *op);
/* Adds the op if its loops agree with the group's, and it reads the group's values just where they
 * are computed. Otherwise it changes nothing. The caller sees to the order of groups. */
bool trm_join_group(trm_grouping *s, trm_group *group, const trm_op *op);
/* Adds the stores of the members that must be in memory. */
void trm_finish_group(trm_grouping *s, trm_group *group);

#endif
