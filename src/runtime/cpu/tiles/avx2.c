#define ISA trm_avx2_isa
#define LANES 8
#define REGISTERS 16
#include "runtime/cpu/tiles/routines.h"
