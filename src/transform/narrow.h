/* Leaving out the rows that nothing reads. A classifier reads one token of its last layer, and so
 * does a decoder of its prompt. A slice or a gather like that is moved up through the ops that
 * treat rows apart, as far as nothing else needs the other rows. */
#ifndef TRM_TRANSFORM_NARROW_H
#define TRM_TRANSFORM_NARROW_H

#include "ir/graph.h"

/* Adds narrower ops to those from position `first` on, which must write nothing in place, and
 * takes the slices and gathers from these. The wide ops stay, with their checks, for the compiler
 * to drop. `kept` are read from outside, as the graph's outputs are. Unless `is_training`, work on
 * the graph's inputs alone is left as it is, since those are weights and it is done only once. */
void trm_narrow(trm_graph *graph, int first, trm_tensors kept, bool is_training);

#endif
