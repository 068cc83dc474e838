#define ISA trm_avx512_isa
#define LANES 16
#define REGISTERS 32
#include "runtime/cpu/tiles/routines.h"
