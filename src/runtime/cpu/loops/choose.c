#include "runtime/cpu/isa.h"
#include "runtime/cpu/loops.h"

extern const trm_loop trm_portable_loops[], trm_avx2_loops[], trm_avx512_loops[];

const trm_loop *trm_host_loops(void) {
#ifdef __x86_64__
  trm_vector_set vectors = trm_host_target()->vectors;
  if (vectors != TRM_PORTABLE) return vectors == TRM_AVX2 ? trm_avx2_loops : trm_avx512_loops;
#endif
  return trm_portable_loops;
}
