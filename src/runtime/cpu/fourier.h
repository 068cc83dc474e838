/* Fast Fourier transforms of float32, with a signal in each lane. */
#ifndef TRM_RUNTIME_CPU_FOURIER_H
#define TRM_RUNTIME_CPU_FOURIER_H

#include "runtime/cpu/product.h"

/* Its inputs are the signals, and the `roots` and `places` of a trm_fourier_job. */
enum { TRM_FOURIER_SIGNALS, TRM_FOURIER_ROOTS, TRM_FOURIER_PLACES };

typedef struct trm_cpu_fourier {
  const trm_isa *isa;
  trm_stack signals; /* One matrix, with a column for each. */
  trm_fourier_shape shape;
} trm_cpu_fourier;

extern const trm_routine trm_cpu_fourier_routine;

#endif
