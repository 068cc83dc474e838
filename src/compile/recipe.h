/* Saying exactly what a preparation computes, so that sessions can share its result. */
#ifndef TRM_COMPILE_RECIPE_H
#define TRM_COMPILE_RECIPE_H

#include "compile/plan.h"

enum { TRM_NOT_KEPT = -1 };

/* Fills in the preparation's sources and recipe. `offsets` is by tensor id: where in the
 * preparation's memory each result of the ops is put, or TRM_NOT_KEPT. */
void trm_write_recipe(const trm_program *program, trm_op *const *ops, int count,
                      const int64_t *offsets, trm_preparation *preparation);

#endif
