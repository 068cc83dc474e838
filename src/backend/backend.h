/* A back end turns the Program into one whose ops it can run. The host runs an op's `evaluate`. */
#ifndef TRM_BACKEND_BACKEND_H
#define TRM_BACKEND_BACKEND_H

#include "compile/program.h"

/* What one launch does, for profiles. */
typedef struct trm_work {
  const char *name;
  const trm_source *const *sources; /* The first is the one that it counts for. */
  int source_count;
  double flops;
  int64_t bytes;
} trm_work;

typedef struct trm_backend {
  const char *name;
  const trm_pass *passes; /* They follow the shared ones. */
  /* Optional. Says why the back end cannot work here, or gives NULL. */
  const char *(*obstacle)(void);
  bool uses_threads, takes_symbols;
  /* Optional. Corrects what is known of an op from its operands alone. */
  void (*describe)(const trm_op *op, trm_work *work);
} trm_backend;

extern const trm_backend trm_reference_backend, trm_cpu_backend, trm_cuda_backend;

#endif
