/* Running a kernel with no generated code. Its domain is taken in blocks: some iterations of the
 * vector loop, for some rows. Each step is one call of a precompiled loop on the whole block. */
#ifndef TRM_RUNTIME_CPU_INTERPRETER_H
#define TRM_RUNTIME_CPU_INTERPRETER_H

#include "base/view.h"
#include "runtime/cpu/loops.h"
#include "runtime/kernel.h"

enum {
  TRM_MOST_STEPS = 256,
  TRM_BLOCK_BYTES = 64 * 1024, /* Of stack, for the values of all steps. */
  TRM_MOST_BLOCK_LANES = 1024,
};

/* A kernel's step. See backend/fusion/kernel.h. */
typedef struct trm_instruction {
  trm_step_kind kind;
  trm_fn fn;
  trm_dtype dtype, from; /* The second is that of its last operand. */
  int inputs, in[3], phase, lane_bytes;
  bool fills_lane;    /* Its type is not extended. */
  int argument, slot; /* Where its memory is among the arguments, and its values in a block. */
  bool is_full, by_row, by_lane; /* Whether it changes along the reduced loops, rows and lanes. */
  bool is_idle;                  /* Its lanes are its operand's. */
  trm_loop_fn *loop;             /* For `fn`. If there is none, it goes element by element. */
  const trm_size *strides;       /* By loop. NULL if its view has none. */
  const trm_view *view;
  struct trm_run indexed;
  uint64_t group[TRM_GROUP]; /* Its literal, or what a reduction starts from, in every lane. */
} trm_instruction;

typedef struct trm_interpretation {
  trm_instruction *steps;
  const trm_size *sizes, *units; /* Of the loops. */
  int step_count, loop_count, phase_count;
  int vector, row; /* Loops. The second is 0, which has one iteration, if there is no other. */
  uint64_t reduced;
  int64_t block_lanes;
} trm_interpretation;

static inline int64_t trm_lane_bytes(trm_dtype dtype) {
  return TRM_MAX((int64_t)trm_dtype_size(dtype), 4);
}
/* Stores a value in the first `count` lanes. */
void trm_fill_lanes(trm_dtype dtype, void *lanes, int64_t count, trm_scalar value);

/* Its last possible argument is a trm_interpretation. Its outer loop is over the loops that are
 * neither reduced nor the vector loop and then, with no head, over blocks of a vector loop that is
 * not reduced. */
trm_code_fn trm_interpret_kernel;

#endif
