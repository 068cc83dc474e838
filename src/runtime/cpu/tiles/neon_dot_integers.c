#define ISA trm_neon_dot_integers
#define LANES 4
#define ROWS 6
#define VECTORS 4
#include "runtime/cpu/tiles/integers.h"
