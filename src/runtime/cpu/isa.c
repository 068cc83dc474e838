#include "runtime/cpu/isa.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"

extern const trm_isa trm_portable_isa, trm_avx2_isa, trm_avx512_isa;

static const trm_target targets[] = {
    {"portable", &trm_portable_isa, ""},
#ifdef __x86_64__
    /* Generic tuning uses no gather instructions, whose masks gcc 12 can get wrong. */
    {"avx2", &trm_avx2_isa, "-mavx2 -mfma -mtune=generic"},
    {"avx512", &trm_avx512_isa,
     "-mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma -mtune=skylake-avx512 "
     "-mprefer-vector-width=512"},
#endif
};

static int best_target(void) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq"))
    return 2;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 1;
#endif
  return 0;
}

const trm_target *trm_host_target(void) {
  const char *asked = getenv("TREMULA_CPU_ISA");
  int best = best_target();
  if (!asked || !*asked) return &targets[best];
  for (int i = 0; i <= best; i++)
    if (!strcmp(asked, targets[i].name)) return &targets[i];
  trm_raise(TRM_UNSUPPORTED, "TREMULA_CPU_ISA is '%s', but this CPU runs only portable%s%s", asked,
            best > 0 ? ", avx2" : "", best > 1 ? ", avx512" : "");
}
