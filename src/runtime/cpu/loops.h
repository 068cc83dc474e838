/* Precompiled loops, one for each scalar function and type, for kernels that have no code. */
#ifndef TRM_RUNTIME_CPU_LOOPS_H
#define TRM_RUNTIME_CPU_LOOPS_H

#include "base/functions.h"

enum { TRM_GROUP = 16 }; /* Lanes. */

/* Rows of whole groups of lanes. A lane has 8 bytes, or else 4, to which smaller types are
 * extended. Steps are in bytes, and one of 0 repeats a row or a group. */
typedef struct trm_lanes {
  char *at;
  int32_t row_step, group_step; /* So small, it travels in registers. */
} trm_lanes;

/* The first of `lanes` is the result, and three operands follow. It may be in an operand's place.
 */
typedef void trm_loop_fn(const trm_lanes *lanes, int64_t rows, int64_t groups);

typedef struct trm_loop {
  trm_fn fn;
  trm_dtype from, to; /* Of the last operand, and of the result. */
  trm_loop_fn *run;
} trm_loop;

/* Those of the instruction set in use. The list ends in {0}. */
const trm_loop *trm_host_loops(void);

#endif
