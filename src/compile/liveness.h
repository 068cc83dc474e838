/* When each value of a Program is last needed. Ops are numbered in order, bodies included, and the
 * end of each graph has a position of its own. */
#ifndef TRM_COMPILE_LIVENESS_H
#define TRM_COMPILE_LIVENESS_H

#include "ir/op_def.h"

typedef struct trm_liveness {
  int *position; /* By op id. */
  int *end;      /* By graph id. */
  int *last_use; /* By tensor id. A loop needs what it reads from outside until its end. */
  bool may_stop; /* Some op can end the run. */
} trm_liveness;

/* In scratch memory. */
trm_liveness trm_find_liveness(const trm_module *module);

#endif
