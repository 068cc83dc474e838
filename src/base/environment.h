#ifndef TRM_BASE_ENVIRONMENT_H
#define TRM_BASE_ENVIRONMENT_H

#include <stdlib.h>

/* The environment variable, unless it is missing or empty. */
static inline const char *trm_environment(const char *name, const char *fallback) {
  const char *value = getenv(name);
  return value && *value ? value : fallback;
}

#endif
