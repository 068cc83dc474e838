/* The inside of tremula/sizes.h's trm_variants. */
#ifndef TRM_API_VARIANTS_H
#define TRM_API_VARIANTS_H

#include <tremula/sizes.h>

#include "api/session.h"

typedef struct trm_variant {
  trm_session *session; /* Whose arena holds all the rest. */
  int64_t number, found_at;
  trm_call first;     /* That it was compiled for. */
  const bool *varies; /* By slot: whether calls up to that one differed there. */
  const char *reason; /* Why no earlier variant served. */
  void *payload;      /* The owner's. */
} trm_variant;

struct trm_variants {
  trm_arena arena; /* Unless it is part of something else. */
  trm_workspace *workspace;
  trm_variant *at[TRM_MOST_VARIANTS]; /* Oldest first. */
  int count;
  int64_t clock;
};

/* Freed with `owner`, which must not move. */
trm_variants *trm_variants_new(trm_arena *owner, trm_workspace *workspace);

/* NULL if there is none. */
trm_variant *trm_find_variant(trm_variants *variants, const trm_call *call, int64_t after);
/* By slot, in scratch memory: whether the number has changed between calls of this kind. */
bool *trm_varying_slots(const trm_variants *variants, const trm_call *call);
/* `out_dropped` may be NULL. */
trm_variant *trm_add_variant(trm_variants *variants, const trm_call *call, trm_module *module,
                             const trm_session_options *options, int64_t *out_dropped);

#endif
