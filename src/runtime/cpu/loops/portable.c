#define LOOPS trm_portable_loops
#include "runtime/cpu/loops/table.h"
