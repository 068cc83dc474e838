#include "base/source.h"

#include <stdio.h>

void trm_describe_source(const void *subject, char *out, size_t capacity) {
  const trm_source *source = subject;
  const trm_origin *origin = &source->origin;
  bool named = origin->name && *origin->name, located = origin->file && *origin->file;
  char line[16] = "";
  if (located && origin->line > 0) snprintf(line, sizeof line, ":%d", origin->line);
  snprintf(out, capacity, "%s%s%s%s%s%s%s%s", source->is_gradient ? "gradient of " : "",
           source->type, named ? " '" : "", named ? origin->name : "", named ? "'" : "",
           located ? " at " : "", located ? origin->file : "", line);
}
