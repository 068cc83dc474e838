/* The values that pass between the steps of a run. Once made they do not change, and are shared. */
#ifndef TRM_API_RUNNER_VALUE_H
#define TRM_API_RUNNER_VALUE_H

#include <stdatomic.h>
#include <tremula/runner.h>

#include "base/error.h"
#include "base/type.h"

typedef struct trm_datum {
  trm_value value; /* First, so that a sequence's items lead back here. */
  atomic_int owners;
  bool is_borrowed; /* Its data is someone else's. */
  bool is_known;    /* It follows from constants and shapes, so it may decide other shapes. */
  /* A bit for each axis, or each element if it is known, that depends on data or has changed. */
  uint64_t varying;
} trm_datum;

/* A list that holds a share of each entry that is not NULL. */
typedef struct trm_data {
  trm_datum **at;
  int count, capacity;
} trm_data;

/* All NULL at first. Its shares are given up when the nearest TRM_ENTER ends. */
trm_data *trm_data_new(int count);
/* Both take a share of `datum`. The first gives up the one that `place` had. */
void trm_hold(trm_datum **place, trm_datum *datum);
void trm_data_add(trm_data *list, trm_datum *datum);

/* Each of these puts a new datum in `place`, and gives it. */
trm_datum *trm_new_tensor(trm_datum **place, const trm_type *type);
trm_datum *trm_new_scalar(trm_datum **place, trm_dtype dtype, int64_t value);
trm_datum *trm_new_sequence(trm_datum **place, trm_datum *const *items, int count);
trm_datum *trm_new_none(trm_datum **place);
/* Without a copy of its data. */
trm_datum *trm_borrow(trm_datum **place, const trm_value *value);
/* Leaves in `place` an equal datum that shares nothing with any other. */
void trm_unshare(trm_datum **place);

static inline trm_datum *trm_item(const trm_datum *sequence, int index) {
  return (trm_datum *)sequence->value.items[index];
}

/* The tensors joined along an axis that they have, or along a new one. */
trm_datum *trm_join_tensors(trm_datum **place, trm_datum *const *parts, int count, int64_t axis,
                            bool is_new);
/* The entries at these positions along an axis. */
trm_datum *trm_take_entries(trm_datum **place, const trm_value *x, int axis,
                            const int64_t *positions, int64_t count);

#endif
