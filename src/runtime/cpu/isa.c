#include "runtime/cpu/isa.h"

#include <pthread.h>
#include <string.h>
#ifdef __x86_64__
#include <cpuid.h>
#else
#include <sys/auxv.h>
#endif

#include "base/environment.h"
#include "base/error.h"
#include "base/text.h"

extern const trm_isa trm_portable_isa, trm_avx2_isa, trm_avx512_isa;
extern const trm_integer_isa trm_portable_integers, trm_neon_dot_integers, trm_avx2_integers,
    trm_avx_vnni_integers, trm_avx512_integers, trm_avx512_vnni_integers;

static bool always(void) { return true; }

#ifdef __x86_64__
/* Every processor that has these has F16C too. */
static bool has_avx2(void) {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

static bool has_avx_vnni(void) {
  unsigned eax, unused;
  return has_avx2() && __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused) &&
         eax & bit_AVXVNNI;
}

static bool has_avx512(void) {
  return __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq");
}

static bool has_avx512_vnni(void) { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }

#elif defined(__aarch64__)
static bool has_dot_product(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#endif

/* From the slowest to the fastest. */
static const struct {
  bool (*is_supported)(void);
  trm_target target;
} choices[] = {
    {always, {"portable", &trm_portable_isa, &trm_portable_integers, TRM_PORTABLE}},
#ifdef __x86_64__
    {has_avx2, {"avx2", &trm_avx2_isa, &trm_avx2_integers, TRM_AVX2}},
    {has_avx_vnni, {"avx-vnni", &trm_avx2_isa, &trm_avx_vnni_integers, TRM_AVX2}},
    {has_avx512, {"avx512", &trm_avx512_isa, &trm_avx512_integers, TRM_AVX512}},
    {has_avx512_vnni, {"avx512-vnni", &trm_avx512_isa, &trm_avx512_vnni_integers, TRM_AVX512}},
#elif defined(__aarch64__)
    {has_dot_product, {"neon-dot", &trm_portable_isa, &trm_neon_dot_integers, TRM_PORTABLE}},
#endif
};

/* Asking the processor is slow in a virtual machine. */
static bool is_supported[TRM_COUNT(choices)];

static void ask_processor(void) {
  for (int i = 0; i < TRM_COUNT(choices); i++) is_supported[i] = choices[i].is_supported();
}

const trm_target *trm_host_target(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, ask_processor);
  const char *asked = trm_environment("TREMULA_CPU_ISA", NULL);
  for (int i = TRM_COUNT(choices); i--;)
    if (is_supported[i] && (!asked || !strcmp(asked, choices[i].target.name)))
      return &choices[i].target;
  trm_text names = {.arena = trm_scratch()};
  for (int i = 0; i < TRM_COUNT(choices); i++)
    if (is_supported[i]) trm_append(&names, "%s%s", i ? ", " : "", choices[i].target.name);
  trm_raise(TRM_UNSUPPORTED, "TREMULA_CPU_ISA is '%s', but this CPU runs only %s", asked,
            names.chars);
}
