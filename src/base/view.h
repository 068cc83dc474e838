/* Strided index maps: every reshape, transpose, broadcast, slice and sliding window is one. */
#ifndef TRM_BASE_VIEW_H
#define TRM_BASE_VIEW_H

#include "base/text.h"
#include "base/type.h"

enum { TRM_MAX_VIEW_RANK = 2 * TRM_MAX_RANK };

/* Maps the flat, row-major position of an element to a flat position in a base tensor: split the
 * position by `size`, and sum `offset` and each digit times its `stride`. The sizes need not be the
 * tensor's shape. */
typedef struct trm_view {
  trm_size offset;
  int64_t rank;
  struct trm_run {
    trm_size size, stride;
  } run[TRM_MAX_VIEW_RANK];
} trm_view;

/* Of the part of the struct that is in use. */
static inline size_t trm_view_bytes(const trm_view *view) {
  return offsetof(trm_view, run) + (size_t)view->rank * sizeof *view->run;
}

void trm_view_add(trm_view *view, trm_size size, trm_size stride);
/* One run per axis, with the strides of a dense tensor. */
trm_view trm_view_dense(const trm_type *type);
trm_view trm_view_flat(int64_t count);
/* Drops runs of size 1 and joins neighbours, so that equal maps are equal structs. */
trm_view trm_view_canonical(const trm_view *view);
bool trm_view_equal(const trm_view *a, const trm_view *b);

trm_size trm_view_count(const trm_view *view);
/* These three need plain numbers. */
int64_t trm_view_position(const trm_view *view, int64_t index);
/* The positions of `count` elements from `first`. */
void trm_view_positions(const trm_view *view, int64_t first, int64_t count, int64_t *out);
/* From `first` up to, but without, `end`. */
typedef struct trm_interval {
  int64_t first, end;
} trm_interval;
/* The least interval that holds the positions of some elements, which are not none. */
trm_interval trm_view_reach(const trm_view *view, trm_interval elements);
trm_interval trm_hull(trm_interval a, trm_interval b);
/* Whether a canonical view reads neighbours, in order. */
bool trm_view_is_contiguous(const trm_view *view);
/* Whether it reaches only positions in [0, base_count). */
bool trm_view_fits(const trm_view *view, trm_size base_count);
/* Whether it reads all `base_count` elements in order: a reshape. */
bool trm_view_is_identity(const trm_view *view, trm_size base_count);
/* Whether it reaches no position twice. May say no when in doubt. */
bool trm_view_is_injective(const trm_view *view);
/* If it reads each of `base_count` elements once, gives the map back and returns true. */
bool trm_view_invert(const trm_view *view, trm_size base_count, trm_view *out);
/* The one map that does `outer` on the result of `inner`, if there is one. */
bool trm_view_compose(const trm_view *outer, const trm_view *inner, trm_view *out);
/* Splits runs so that a new one begins every `inner` elements, if sizes divide that way. */
bool trm_view_split(trm_view *view, trm_size inner);

/* With each size at its hint, for heuristics. */
trm_view trm_view_hint(const trm_view *view);

void trm_view_print(trm_text *text, const trm_view *view);

#endif
