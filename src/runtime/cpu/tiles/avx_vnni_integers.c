#define ISA trm_avx_vnni_integers
#define LANES 8
#define ROWS 6
#define VECTORS 2
#define VNNI "%{vex%} vpdpbusd"
#include "runtime/cpu/tiles/integers.h"
