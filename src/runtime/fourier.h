/* The stages of a fast Fourier transform. */
#ifndef TRM_RUNTIME_FOURIER_H
#define TRM_RUNTIME_FOURIER_H

#include <stdint.h>

enum { TRM_LARGEST_RADIX = 127 };

/* Into how many parts a stage divides a block of this length, which is above 1. */
static inline int64_t trm_radix_of(int64_t length) {
  if (length % 4 == 0) return 4;
  int64_t radix = 2;
  while (length % radix) radix++;
  return radix;
}

#endif
