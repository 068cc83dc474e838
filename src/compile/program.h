/* A Program on its way through the passes, and the passes that every back end shares.
 *
 * Input i of the Program's main graph is variable i of the source, and output i its value at the
 * end. An If has the condition as its only input, and a Repeat the values that it carries. */
#ifndef TRM_COMPILE_PROGRAM_H
#define TRM_COMPILE_PROGRAM_H

#include <tremula/session.h>

#include "ops/primitive/primitives.h"
#include "runtime/device.h"

typedef struct trm_kernel_texts {
  trm_arena *arena;
  TRM_VEC(const char *) bodies;
} trm_kernel_texts;

typedef struct trm_program {
  trm_arena *arena; /* Lives as long as the session. */
  const trm_session_options *options;
  trm_module *module;
  trm_arena *owner; /* Of `module`, which a pass may replace. */
  TRM_VEC(trm_stream_info) streams;
  const bool *is_volatile; /* By variable. */
  int threads;
  trm_device *device;              /* What will run it. */
  void **device_calls;             /* By op id, if the back end sets it: see trm_operation. */
  const struct trm_target *target; /* On the CPU. */
  /* If set, kernels are added to it, and not compiled. The code of each is then its place, from 1.
   */
  trm_kernel_texts *exported_kernels;
  bool is_profiled;
} trm_program;

typedef struct trm_pass {
  const char *name;
  void (*run)(trm_program *program);
  bool is_required;
} trm_pass;

static inline trm_graph *trm_program_main(const trm_program *program) {
  return program->module->graphs.at[TRM_MAIN_GRAPH];
}

static inline trm_module *trm_program_module(const trm_program *program, trm_arena *owner) {
  trm_module *module = trm_module_new(owner);
  module->lasting = program->arena;
  module->target = program->target;
  module->is_volatile = program->is_volatile;
  return module;
}

/* Makes the first Program, and lists its streams. */
void trm_lower(trm_program *program, trm_module *source);
/* Whether a primitive can make a NaN or an infinity that its operands do not hold. */
bool trm_may_fault(const trm_op *op);
/* If the op is a check, adds it anew so that it reads its operands through their views. */
bool trm_rewrite_check(trm_builder *b, const trm_op *op, trm_tensors inputs);
/* Adds the floating-point checks of one user-level op. */
void trm_add_checks(trm_builder *b, unsigned flags, trm_tensors operands, trm_tensors results);

/* Merges equal ops, folds small constants and known branches, and drops arithmetic that is idle. */
void trm_simplify(trm_program *program);
/* Moves work from the backward pass to the forward one, where that saves memory. */
void trm_advance_slopes(trm_program *program);
/* Makes casts to float16 and bfloat16 round up or down at random. */
void trm_round_stochastically(trm_program *program);
/* Replaces attention and its gradient by products. */
void trm_write_out_attention(trm_program *program);
/* The same for Fourier transforms. */
void trm_write_out_transforms(trm_program *program);
/* As the option float16_overflow says. It runs before constants are folded for good. */
void trm_replace_overflows(trm_program *program);
/* Drops what no effect and no variable needs. */
void trm_prune(trm_program *program);
/* The same, and also what innermost loops carry for nothing. */
void trm_prune_loops(trm_program *program);
/* By tensor id, in scratch memory: whether the value is the same in every run until the host writes
 * a variable. */
bool *trm_find_static(const trm_module *module);
/* Moves the ops that make static values to the front, and marks them as preparing. */
void trm_hoist(trm_program *program);

/* Raises if the options name an optimisation that does not exist. */
void trm_check_disabled(const trm_session_options *options);
/* Whether the options leave out the optimisation. */
bool trm_is_disabled(const trm_program *program, const char *pass);
/* Runs a list that ends in {0}. */
void trm_run_passes(trm_program *program, const trm_pass *passes);
void trm_report_progress(const trm_program *program, int percent);

#endif
