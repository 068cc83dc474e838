/* Recognising attention that a model writes out, as softmax(mask(scale * q k)) v. As one op it
 * holds no scores, forwards or backwards, and passes over those that the mask hides. */
#ifndef TRM_TRANSFORM_ATTENTION_H
#define TRM_TRANSFORM_ATTENTION_H

#include "ir/graph.h"

/* Adds such an op after the last product of each, among the ops from position `first` on, which
 * must write nothing in place. The old ops stay, with their checks, for the compiler to drop. No
 * tensor that is `kept` is passed over. Only a graph in training has inputs that are `trained`. */
void trm_recognise_attention(trm_graph *graph, int first, trm_tensors kept, trm_tensors trained);

#endif
