/* Finding an index, a label or a count that is out of range, and reporting it. */
#ifndef TRM_RUNTIME_ROUTINES_RANGE_H
#define TRM_RUNTIME_ROUTINES_RANGE_H

#include "base/view.h"
#include "runtime/operation.h"

/* The values from `low` to `high`, both included, and `spared`. The range of an integer tensor is
 * in `i`, whatever its type, where it may be symbolic, and that of a floating-point one in `f`. */
typedef struct trm_range {
  trm_scalar low, high, spared;
  int64_t spares;    /* Whether `spared` counts. */
  int64_t is_banned; /* Integers only: the range holds the values that are not allowed. */
} trm_range;

/* The position of the first element from `first` to `end` that is not allowed, or TRM_NOWHERE. */
int64_t trm_first_outside(trm_range range, trm_dtype dtype, const char *data, int64_t first,
                          int64_t end);
/* "it must be from 0 to 9". */
void trm_print_range(trm_text *text, const trm_range *range, trm_dtype dtype);

/* FindOutside(x), with a trm_range, cuts `x` into parts that a GPU searches side by side. For each
 * it gives a row of int64: the flat position of the first element that is not allowed, or
 * TRM_NOWHERE, and that element as a trm_scalar. */
extern const trm_routine trm_find_outside_routine;
enum { TRM_FOUND_POSITION, TRM_FOUND_VALUE, TRM_FOUND_COLUMNS };
#define TRM_NOWHERE INT64_MAX

/* The length of each part but the last. */
static inline int64_t trm_part_length(const trm_operation *find) {
  return trm_ceil_div(trm_type_elements(find->inputs[0]), find->outputs[0]->dims[0]);
}

/* CheckRange(found) raises if FindOutside found something. */
extern const trm_routine trm_check_range_routine;
enum { TRM_ROLE_BYTES = 64, TRM_SCOPE_BYTES = 400 };
typedef struct {
  trm_type type;      /* Of the tensor that is checked. */
  trm_view positions; /* From what FindOutside reads to that tensor. */
  trm_range range;
  char role[TRM_ROLE_BYTES], scope[TRM_SCOPE_BYTES];
} trm_check_params;

#endif
