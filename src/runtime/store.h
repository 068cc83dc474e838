/* The weight store: weights, and the forms that sessions derive from them. */
#ifndef TRM_RUNTIME_STORE_H
#define TRM_RUNTIME_STORE_H

#include <stdatomic.h>
#include <tremula/weights.h>

#include "base/pages.h"

struct trm_weight {
  atomic_int owners;
  void *data;
  size_t bytes;
  trm_pages pages; /* Empty if the memory is borrowed. */
  /* Changes with the contents. No two weights ever have the same, so it also tells them apart. */
  _Atomic uint64_t version;
  struct trm_form *forms; /* Those whose first source it is. */
};

/* Zeros, in memory of its own. Large ones take no memory until they are written. */
trm_weight *trm_weight_new(size_t bytes);
trm_weight *trm_weight_share(trm_weight *weight);
/* Whether no one else can know where its memory is. */
bool trm_weight_is_private(const trm_weight *weight);

/* Bytes that say what is computed. Equal recipes make equal results of equal sources. */
typedef struct trm_recipe {
  const char *bytes;
  size_t length; /* Zero if the result must not be shared. */
  int source_count;
} trm_recipe;

/* The result of a recipe on particular versions of some weights. */
typedef struct trm_form trm_form;

/* An empty form, in `bytes` of `memory` from `offset`. It shares `memory`. */
trm_form *trm_form_new(const trm_recipe *recipe, trm_weight *memory, size_t offset, size_t bytes);
/* Gives up one share. Accepts NULL. */
void trm_form_free(trm_form *form);
void *trm_form_data(const trm_form *form);

/* Makes `*form` one for the sources as they are now, and pins it: nothing else will write it until
 * trm_form_unpin. That may exchange the caller's share for one of another form. If this returns
 * false, the caller must compute the contents, and then call trm_form_publish. */
bool trm_form_pin(trm_form **form, trm_weight *const *sources);
void trm_form_publish(trm_form *form);
void trm_form_unpin(trm_form *form);

#endif
