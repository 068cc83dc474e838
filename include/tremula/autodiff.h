/* Gradient graphs, for programs that write their own training step. */
#ifndef TREMULA_AUTODIFF_H
#define TREMULA_AUTODIFF_H

#include <tremula/session.h>

/* How a gradient graph connects to its forward graph. All the tensors are the forward graph's. */
typedef struct trm_gradient_graph {
  trm_graph_id forward, gradient;
  /* The gradient graph's inputs are the gradients of `provided`, then the values of `saved`. */
  const trm_tensor_id *provided;
  int provided_count;
  const trm_tensor_id *saved;
  int saved_count;
  /* Its outputs are the gradients of these. */
  const trm_tensor_id *required;
  int required_count;
} trm_gradient_graph;

/* Differentiates the subgraph `request->forward`, from the outputs `request->provided` to the
 * inputs `request->required`. Each saved tensor that is neither an input nor an output becomes a
 * further output, at every Call of the graph too. A graph that it calls uses its entry in `known`,
 * or is differentiated in turn. The results, the requested one last, live as long as the module. */
TRM_API trm_status trm_graph_differentiate(trm_module *module, const trm_gradient_graph *request,
                                           const trm_gradient_graph *known, int known_count,
                                           const trm_gradient_graph **out_results, int *out_count);

/* For a host that has an autograd of its own: one program for both passes of the main graph, which
 * may have no variable. The compiler sees both, so it chooses what to keep, and in which layout.
 *
 * `provided` and `required` are positions among the graph's outputs and inputs. The new module has
 * the same inputs. Its further streams are "result/N" for each output,
 * "cotangent/N" for each provided one, and "gradient/N" for each required input that they reach. */
TRM_API trm_status trm_passes_create(trm_module *forward, const int32_t *provided,
                                     int provided_count, const int32_t *required,
                                     int required_count, trm_module **out_module);

/* Holds what one forward pass leaves for its backward pass, in the host's memory. It can be used
 * again, by any session. */
typedef struct trm_tape trm_tape;

TRM_API trm_status trm_tape_create(trm_tape **out_tape);
/* Accepts NULL. */
TRM_API void trm_tape_free(trm_tape *tape);

typedef enum trm_direction { TRM_FORWARD = 0, TRM_BACKWARD = 1 } trm_direction;

/* Runs one pass of such a program. Streams that only the other pass uses may have zeroed bindings.
 * The backward pass needs the sizes and the inputs' values that the forward pass had, and uses up
 * the tape's contents. With no tape, as on a GPU, it must be the next run of any of its variants.
 */
TRM_API trm_status trm_session_run_pass(trm_session *session, trm_direction direction,
                                        trm_tape *tape, const trm_binding *bindings, int count);

#endif
