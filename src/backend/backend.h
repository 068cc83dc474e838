/* A back end turns the Program into one whose ops it can run. The host runs an op's routine. */
#ifndef TRM_BACKEND_BACKEND_H
#define TRM_BACKEND_BACKEND_H

#include "compile/program.h"

typedef struct trm_backend {
  const char *name;
  const trm_pass *passes; /* They follow the shared ones. */

  bool uses_threads, takes_symbols;
} trm_backend;

extern const trm_backend trm_reference_backend, trm_cpu_backend, trm_cuda_backend;

#endif
