/* NEON on aarch64. */
#define ISA trm_portable_integers
#define LANES 4
#define ROWS 4
#define VECTORS 2
#include "runtime/cpu/tiles/integers.h"
