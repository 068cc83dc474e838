/* Gradient graphs, for programs that write their own training step. */
#ifndef TREMULA_AUTODIFF_H
#define TREMULA_AUTODIFF_H

#include <tremula/graph.h>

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

#endif
