/* A head that reads a float32 matrix whose columns are contiguous, by squares that it transposes in
 * registers. */
#ifndef TRM_RUNTIME_CPU_TRANSPOSE_H
#define TRM_RUNTIME_CPU_TRANSPOSE_H

#include "base/view.h"
#include "runtime/cpu/isa.h"
#include "runtime/cpu/kernel.h"

typedef struct trm_transpose_head {
  trm_head head;
  const trm_isa *isa;
  trm_view rows;
  trm_size column_stride;
} trm_transpose_head;

extern const trm_head_kind trm_transpose_kind;

#endif
