/* The last step of compiling: a place for every value, and a flat list of launches. */
#ifndef TRM_COMPILE_PLAN_H
#define TRM_COMPILE_PLAN_H

#include "compile/program.h"
#include "runtime/executable.h"

/* Fills in the executable, whose variables are listed already, in the program's arena. */
void trm_make_plan(const trm_program *program, trm_executable *executable);

#endif
