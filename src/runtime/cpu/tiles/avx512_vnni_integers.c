#define ISA trm_avx512_vnni_integers
#define LANES 16
#define ROWS 6
#define VECTORS 4
#define VNNI "vpdpbusd"
#include "runtime/cpu/tiles/integers.h"
