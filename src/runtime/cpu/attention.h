/* Attention in blocks that stay in the cache, with an online softmax. */
#ifndef TRM_RUNTIME_CPU_ATTENTION_H
#define TRM_RUNTIME_CPU_ATTENTION_H

#include "runtime/attention.h"
#include "runtime/cpu/isa.h"
#include "runtime/operation.h"

/* Where the elements of a [batch,heads,rows,columns] operand lie in its input. */
typedef struct trm_strides {
  trm_size offset, of[4];
} trm_strides;

typedef struct trm_cpu_attention {
  trm_attention attention;
  const trm_isa *isa;
  trm_strides strides[TRM_ATTENTION_OPERANDS];
} trm_cpu_attention;

extern const trm_routine trm_attention_routine, trm_attention_gradient_routine;

#endif
