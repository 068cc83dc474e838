/* Sorts and scans on all threads. Their parameters are those of the plain routines. */
#ifndef TRM_RUNTIME_CPU_LINES_H
#define TRM_RUNTIME_CPU_LINES_H

#include "runtime/routines/routines.h"

/* Both take these types. */
static inline bool trm_is_line_type(trm_dtype dtype) {
  return dtype == TRM_FLOAT32 || dtype == TRM_FLOAT64 || dtype == TRM_INT32 || dtype == TRM_INT64;
}

extern const trm_routine trm_cpu_sort_routine;
/* For ADD, MUL, MAXIMUM and MINIMUM. */
extern const trm_routine trm_cpu_scan_routine;

#endif
