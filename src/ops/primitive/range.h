/* Checking that indices, labels and counts are in range.
 *
 * A check is two primitives. FindOutside is pure, so it is folded, merged and hoisted like any
 * other. CheckRange is the effect that raises if that found something. No primitive leaves its
 * memory for a bad index, so a check need not run before the op that it guards:
 * compile/range_checks.h says when it does run. */
#ifndef TRM_OPS_PRIMITIVE_RANGE_H
#define TRM_OPS_PRIMITIVE_RANGE_H

#include "ops/primitive/primitives.h"
#include "runtime/routines/range.h"

static inline trm_range trm_int_range(trm_size low, trm_size high) {
  return (trm_range){.low.i = low, .high.i = high};
}

static inline trm_range trm_float_range(double low, double high) {
  return (trm_range){.low.f = low, .high.f = high};
}

extern const trm_op_def trm_find_outside_def, trm_check_range_def;

/* Makes it an error, when the program gets here, that an element of `x` is not allowed. The message
 * is "ROLE 7 is out of range SCOPE", then the range and the element's position. A gradient, or an
 * op that runs again for one, adds no check: the forward op has it. */
void trm_check_range(trm_builder *b, trm_tensor *x, trm_range range, const char *role,
                     const char *scope_format, ...) __attribute__((format(printf, 5, 6)));

/* The usual checks, against an axis of `x`. Negative indices count from its end. */
void trm_check_indices(trm_builder *b, trm_tensor *indices, const trm_tensor *x, int axis);
/* Positions cannot be negative. */
void trm_check_positions(trm_builder *b, trm_tensor *positions, const char *role,
                         const trm_tensor *x, int axis);
/* `length` elements from each start must fit. */
void trm_check_starts(trm_builder *b, trm_tensor *starts, trm_size length, const trm_tensor *x,
                      int axis);
/* A length is from zero to the whole axis. */
void trm_check_lengths(trm_builder *b, trm_tensor *lengths, const char *role, const trm_tensor *x,
                       int axis);

#endif
