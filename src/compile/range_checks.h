/* Which range checks run, and when.
 *
 * A run that fails a check must leave the variables fit to go on with, and there are no shadows of
 * them to fall back on. So in each graph every check comes before every write to a variable that it
 * does not depend on, and later passes keep that order. */
#ifndef TRM_COMPILE_RANGE_CHECKS_H
#define TRM_COMPILE_RANGE_CHECKS_H

#include "compile/program.h"

/* Drops the checks that cannot fail, and raises for one that must. */
void trm_prove_checks(trm_program *program);
/* The pass: proves what it can, and puts the other checks in order. */
void trm_place_checks(trm_program *program);

/* Whether the op is a check, or has one in a body. */
bool trm_holds_check(const trm_op *op);
/* By tensor id, in scratch memory: whether the value may be computed in a variable's memory. */
bool *trm_find_variable_writes(const trm_module *module);

#endif
