/* C text for scalar types, values and functions. All of it is in scratch memory. */
#ifndef TRM_BACKEND_FUSION_EXPRESSION_H
#define TRM_BACKEND_FUSION_EXPRESSION_H

#include "base/functions.h"

/* The type of a variable. Narrow floats are held as their bits. */
const char *trm_c_type(trm_dtype dtype);
/* The type of an element in memory. */
const char *trm_c_stored_type(trm_dtype dtype);
const char *trm_c_literal(trm_dtype dtype, trm_scalar value);
/* `from` is the type of the last operand, and `to` that of the result. */
const char *trm_c_apply(trm_fn fn, trm_dtype from, trm_dtype to, const char *const *operands);

#endif
