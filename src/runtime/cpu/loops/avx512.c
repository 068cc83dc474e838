#define LOOPS trm_avx512_loops
#include "runtime/cpu/loops/table.h"
