/* A pass that changes ops copies the Program into a new module, and has its say on each op. */
#ifndef TRM_COMPILE_REWRITE_H
#define TRM_COMPILE_REWRITE_H

#include "compile/program.h"

typedef struct trm_rewriter {
  /* Gives the new values of the op's outputs from the new values of its inputs. */
  trm_tensors (*rule)(struct trm_rewriter *r, const trm_op *op, trm_tensors inputs);
  /* If set, it replaces the walk over each graph's ops. */
  void (*walk)(struct trm_rewriter *r, const trm_graph *graph);
  void *state;
  /* The rest is the rewriter's. */
  trm_builder b;
  trm_tensor **values; /* By the id of the old tensor. */
} trm_rewriter;

void trm_rewrite(trm_program *program, trm_rewriter *r);
/* The new value of an old tensor. */
trm_tensor *trm_rewritten(trm_rewriter *r, const trm_tensor *x);
trm_tensors trm_rewritten_all(trm_rewriter *r, trm_tensors tensors);
/* The rule that changes nothing, but joins views of views and rewrites bodies. */
trm_tensors trm_rewrite_copy(trm_rewriter *r, const trm_op *op, trm_tensors inputs);
/* Rewrites a body into the current graph, and gives its outputs. */
trm_tensors trm_rewrite_inline(trm_rewriter *r, const trm_graph *body, trm_tensors arguments);
/* Adds an If or a Repeat of the Program, with the attributes of `op`. */
trm_tensors trm_add_region_op(trm_builder *b, const trm_op *op, trm_tensors inputs,
                              trm_graph *const bodies[2]);

/* A list of one tensor, in scratch memory. */
trm_tensors trm_only(trm_tensor *x);
/* By tensor id, in scratch memory: how many ops and graph outputs read it. */
int *trm_count_uses(const trm_module *module);
/* If `x` is a float or integer constant whose elements are all one value, gives it. */
bool trm_is_uniform(trm_tensor *x, trm_scalar *out_value);
/* `x` as a view of its base with exactly one run per axis. If there is no such view of the base,
 * `x` is its own base. */
trm_tensor *trm_axis_view(trm_tensor *x, trm_view *out_view);

#endif
