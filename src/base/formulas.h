/* Sizes and their guards as plain data, for a call to evaluate with no trm_symbols. */
#ifndef TRM_BASE_FORMULAS_H
#define TRM_BASE_FORMULAS_H

#include "base/size.h"
#include "base/walk.h"

typedef struct trm_formulas trm_formulas;

/* Starts them in `arena`, for the current symbols. All but trm_evaluate_formulas and
 * trm_describe_formulas must follow before the nearest TRM_ENTER ends. */
trm_formulas *trm_formulas_new(trm_arena *arena);
/* Has each evaluation write `*place`, if that is symbolic now. */
void trm_bind_size(trm_formulas *formulas, trm_size *place);
/* The same for each aligned word of a struct. */
void trm_bind_sizes(trm_formulas *formulas, const void *words, size_t bytes);
/* Adds the guards, and gives each bound place its hint. */
void trm_finish_formulas(trm_formulas *formulas);

typedef enum trm_fit {
  TRM_DOES_NOT_FIT, /* A guard fails. Nothing is written. */
  TRM_FITS_AS_BEFORE,
  TRM_FITS_ANEW, /* The bound places have new values. */
} trm_fit;

/* `given` has the numbers of a call, by slot. */
trm_fit trm_evaluate_formulas(trm_formulas *formulas, const int64_t *given, int count);

/* After an evaluation that did not fit: why, in scratch memory. */
const char *trm_describe_misfit(const trm_formulas *formulas, const int64_t *given);

/* A line for each symbol, and one for each guard with its cause. */
const char *trm_describe_formulas(const trm_formulas *formulas);

void trm_walk_formulas(trm_walker *walker, trm_formulas *const *field);

#endif
