#define ISA trm_avx512_integers
#define LANES 16
#define ROWS 4
#define VECTORS 4
#include "runtime/cpu/tiles/integers.h"
