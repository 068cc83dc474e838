#define ISA trm_avx2_integers
#define LANES 8
#define ROWS 4
#define VECTORS 2
#include "runtime/cpu/tiles/integers.h"
