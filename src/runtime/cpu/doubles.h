/* Matrix products of float64. */
#ifndef TRM_RUNTIME_CPU_DOUBLES_H
#define TRM_RUNTIME_CPU_DOUBLES_H

#include "runtime/cpu/product.h"

typedef struct trm_double_product {
  const trm_isa *isa;
  trm_stack a, b;
  trm_size depth;
} trm_double_product;

extern const trm_routine trm_double_product_routine;

#endif
