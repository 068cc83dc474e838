#define LOOPS trm_avx2_loops
#include "runtime/cpu/loops/table.h"
