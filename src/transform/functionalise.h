/* Removing mutation from a graph. */
#ifndef TRM_TRANSFORM_FUNCTIONALISE_H
#define TRM_TRANSFORM_FUNCTIONALISE_H

#include "ir/builder.h"

typedef struct trm_inlining {
  /* In: a value for each input of the source graph. Out: its value at the end. */
  trm_tensors inputs;
  /* The same for each variable of the source's module. Only for a main graph. */
  trm_tensors variables;
  /* In: tensors of the source graph. Out: their values at the end. May be empty. */
  trm_tensors watched;
  /* Out: the values of the graph's outputs, in scratch memory. */
  trm_tensors outputs;
} trm_inlining;

/* Adds to the builder's graph what `source` does, in the order it runs, with no Call, no op in
 * place and no `modifies`. Every random op gets its seed as an input. A value that is not changed
 * comes out as the tensor that went in. The two graphs may belong to different modules: constants
 * and sources are then borrowed, so share the source's module. The builder must not expand. */
void trm_functionalise(trm_builder *b, const trm_graph *source, trm_inlining *io);

/* How many views in place may lie between a tensor and its storage. */
enum { TRM_MAX_VIEW_DEPTH = 2048 };

/* The outputs of a view op as primitives, in a scratch graph whose inputs stand in for `operands`.
 * Following them back tells which elements the view reaches. */
trm_tensors trm_view_steps(const trm_op *view, trm_tensors operands);
/* The input of the view op that one of those stands in for. */
const trm_tensor *trm_operand_behind(const trm_op *view, const trm_tensor *stand_in);

#endif
