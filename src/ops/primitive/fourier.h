/* Fourier: the discrete transform of each signal in [signals,elements,parts].
 *
 * y[k] is the sum of x[j] exp(sign 2 pi i j k / length). An operand with one part is real, and a
 * result with one part is the real part. Either may have fewer elements than the length: the
 * operand goes on with zeros, and the result is cut. So the gradient is such a transform too. */
#ifndef TRM_OPS_PRIMITIVE_FOURIER_H
#define TRM_OPS_PRIMITIVE_FOURIER_H

#include "ops/primitive/primitives.h"
#include "runtime/fourier.h"

typedef struct trm_transform {
  int64_t length, sign;
  int64_t elements, parts; /* Of the result. */
} trm_transform;

extern const trm_op_def trm_fourier_def;

/* Of float32 or float64, for any length. Only the number of signals may be symbolic. */
trm_tensor *trm_fourier(trm_builder *b, trm_tensor *x, trm_transform t);
/* What the primitive computes, as matrix products. */
trm_tensor *trm_fourier_by_products(trm_builder *b, trm_tensor *x, trm_transform t);
/* exp(2 pi i turns / period) of int64 `turns`, with the parts along a new last axis. */
trm_tensor *trm_roots_of_unity(trm_builder *b, trm_dtype dtype, trm_tensor *turns, int64_t period);

#endif
