/* Where in the user's program some work comes from. */
#ifndef TRM_BASE_SOURCE_H
#define TRM_BASE_SOURCE_H

#include <tremula/graph.h>

/* Who an op works for. Ops made by a decomposition or a gradient rule share their user op's. */
typedef struct trm_source {
  trm_origin origin;
  const char *type;
  bool is_gradient;
} trm_source;

/* "Div 'name' at model.py:12", or "gradient of Div ...". A `describe` for a trm_source. */
void trm_describe_source(const void *source, char *out, size_t capacity);

#endif
