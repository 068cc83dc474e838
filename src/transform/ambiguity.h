/* Finding writes in place whose outcome depends on an order that the graph does not give. */
#ifndef TRM_TRANSFORM_AMBIGUITY_H
#define TRM_TRANSFORM_AMBIGUITY_H

#include "ir/graph.h"

/* Raises if, in the main graph or one that it runs, one op writes elements that another reads or
 * writes, and neither data flow nor an ordering says which of the two comes first. */
void trm_refuse_ambiguous_writes(const trm_module *module);

#endif
