/* Copying what an executable needs out of the Program, so that the Program can be freed. */
#ifndef TRM_COMPILE_EXPORT_H
#define TRM_COMPILE_EXPORT_H

#include "base/formulas.h"
#include "compile/program.h"

typedef struct trm_exporter {
  const trm_program *program;
  trm_arena *arena;
  trm_formulas *formulas;     /* NULL if there are no symbols. */
  trm_type **types;           /* By tensor id. */
  trm_operation **operations; /* By op id. */
} trm_exporter;

trm_exporter trm_start_export(const trm_program *program);

/* Each is copied once, however often it is asked for. */
trm_type *trm_export_type(trm_exporter *e, const trm_tensor *x);
trm_operation *trm_export_op(trm_exporter *e, const trm_op *op);

/* If the size at `place` is symbolic, the formulas come to write it. */
void trm_export_size(trm_exporter *e, trm_size *place);
/* Copies a struct or an array, and does that for each of its words. */
void *trm_export_words(trm_exporter *e, const void *words, size_t bytes);
/* For an operation that works for several of the user's ops. */
void trm_export_sources(trm_exporter *e, trm_operation *out, const trm_source *const *sources,
                        int count);

#endif
