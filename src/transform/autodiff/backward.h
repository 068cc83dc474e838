/* Reverse-mode differentiation of a list of ops that write nothing in place.
 *
 * The forward ops are left as they are. An op with no rule of its own is expanded again among the
 * backward ops, and its steps are differentiated; the compiler merges what both passes compute. */
#ifndef TRM_TRANSFORM_AUTODIFF_BACKWARD_H
#define TRM_TRANSFORM_AUTODIFF_BACKWARD_H

#include "base/table.h"
#include "ops/primitive/sum.h"

typedef struct trm_backward trm_backward;
typedef void trm_backward_rule(trm_backward *pass, const trm_op *op, const trm_gradient *g);

struct trm_backward {
  trm_builder b;                   /* Where the backward ops go. It must not expand. */
  trm_ops ops;                     /* The forward ops, in the order they run. */
  const trm_module *custom_graphs; /* The module whose graphs WithGradient ops name. */
  /* Optional: the tensor of the builder's graph that has the value of a forward tensor. */
  trm_tensor *(*value)(trm_backward *pass, trm_tensor *x);
  /* Optional: told of a watched tensor as soon as no op can add to its gradient, or read it. */
  void (*on_complete)(trm_backward *pass, trm_tensor *x);
  /* Optional: differentiates Call ops, which are otherwise inlined. */
  trm_backward_rule *call_rule;
  void *context;
  trm_table nodes; /* Private. */
};

/* Before the run: asks for the gradient of `x`, and adds to the gradient of `y`. */
void trm_backward_want(trm_backward *pass, trm_tensor *x);
void trm_backward_seed(trm_backward *pass, trm_tensor *y, trm_tensor *gradient);
void trm_backward_watch(trm_backward *pass, trm_tensor *x);
void trm_backward_run(trm_backward *pass);
/* NULL for zero. */
trm_tensor *trm_backward_gradient(trm_backward *pass, trm_tensor *x);
/* After the run: raises, naming the op, if all that links the wanted tensors to `y` passes through
 * an op that cannot be differentiated. */
void trm_backward_require_path(trm_backward *pass, trm_tensor *y);

trm_tensor *trm_or_zeros(trm_builder *b, trm_tensor *gradient, const trm_tensor *x);

/* Runs `body` again on `g->x`, and adds to each wanted `g->dx`, which may already hold a sum. */
void trm_backward_through(const trm_backward *outer, trm_builder *b, const trm_graph *body,
                          const trm_gradient *g);
/* Erases the ops from position `first` on that `results` do not need. Those before `replayed` run
 * forward ops a second time, so their effects go too. */
void trm_erase_unused(trm_graph *graph, int first, int replayed, trm_tensors results);
/* Gives an If or a Repeat that draws random numbers a seed as an input, so that it draws the same
 * ones when it is run again. */
void trm_pass_seeds_in(trm_op *op);

trm_backward_rule trm_differentiate_if, trm_differentiate_repeat;

#endif
