/* NEON on aarch64, and SSE2 on x86-64. */
#define ISA trm_portable_isa
#define LANES 4
#ifdef __aarch64__
#define REGISTERS 32
#else
#define REGISTERS 16
#endif
#include "runtime/cpu/tiles/routines.h"
