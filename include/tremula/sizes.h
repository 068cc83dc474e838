/* Sizes that change from call to call. */
#ifndef TREMULA_SIZES_H
#define TREMULA_SIZES_H

#include <tremula/graph.h>

/* A number, or an expression of one module. It can stand wherever a trm_type has a size. */
typedef int64_t trm_size;

/* Ops treat sizes 0 and 1 in ways of their own, so a symbol never stands for them. */
enum { TRM_LEAST_SYMBOL = 2 };

#endif
