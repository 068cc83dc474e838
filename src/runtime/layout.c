/* Packing buffers: in the order they are first needed, each takes the smallest hole that fits. */
#include <stdlib.h>
#include <string.h>

#include "runtime/executable.h"

enum { ALIGNMENT = 64 };

typedef struct {
  size_t offset, bytes;
} hole;

typedef struct {
  TRM_VEC(hole) holes; /* By offset. */
  size_t top;
} heap;

static size_t rounded(size_t bytes) { return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

static void remove_hole(heap *h, int at) {
  memmove(&h->holes.at[at], &h->holes.at[at + 1], (size_t)(--h->holes.count - at) * sizeof(hole));
}

static size_t take(heap *h, size_t bytes) {
  int best = -1, last = h->holes.count - 1;
  for (int i = 0; i <= last; i++)
    if (h->holes.at[i].bytes >= bytes &&
        (best < 0 || h->holes.at[i].bytes < h->holes.at[best].bytes))
      best = i;
  if (best >= 0) {
    hole found = h->holes.at[best];
    h->holes.at[best] = (hole){found.offset + bytes, found.bytes - bytes};
    if (found.bytes == bytes) remove_hole(h, best);
    return found.offset;
  }
  if (last >= 0 && h->holes.at[last].offset + h->holes.at[last].bytes == h->top)
    h->top = h->holes.at[--h->holes.count].offset;
  if (__builtin_add_overflow(h->top, bytes, &h->top))
    trm_raise(TRM_OUT_OF_MEMORY, "the program needs more memory than can be addressed");
  return h->top - bytes;
}

static void join_with_next(heap *h, int at) {
  hole *holes = h->holes.at;
  if (at < 0 || at + 1 >= h->holes.count ||
      holes[at].offset + holes[at].bytes != holes[at + 1].offset)
    return;
  holes[at].bytes += holes[at + 1].bytes;
  remove_hole(h, at + 1);
}

static void give_back(heap *h, hole freed) {
  if (!freed.bytes) return;
  int at = h->holes.count;
  TRM_PUSH(trm_scratch(), h->holes, freed);
  for (; at && h->holes.at[at - 1].offset > freed.offset; at--)
    h->holes.at[at] = h->holes.at[at - 1];
  h->holes.at[at] = freed;
  join_with_next(h, at);
  join_with_next(h, at - 1);
}

static int by_start(const void *first, const void *second) {
  const trm_allocation *a = *(trm_allocation *const *)first, *b = *(trm_allocation *const *)second;
  return a->start != b->start ? a->start - b->start : b->end - a->end;
}

static int by_end(const void *first, const void *second) {
  return (*(trm_allocation *const *)first)->end - (*(trm_allocation *const *)second)->end;
}

size_t trm_assign_offsets(trm_allocation **spans, int count) {
  if (!count) return 0;
  trm_allocation **ending =
      trm_copy(trm_scratch(), spans, (size_t)count * sizeof(trm_allocation *));
  qsort(spans, (size_t)count, sizeof(trm_allocation *), by_start);
  qsort(ending, (size_t)count, sizeof(trm_allocation *), by_end);
  heap h = {0};
  for (int i = 0; i < count; i++) {
    for (; (*ending)->end < spans[i]->start; ending++)
      give_back(&h, (hole){(*ending)->offset, rounded((*ending)->bytes)});
    spans[i]->offset = take(&h, rounded(spans[i]->bytes));
  }
  return h.top;
}

static void link_streams(trm_executable *executable) {
  trm_launch *last = NULL;
  for (int i = executable->prepare_count; i < executable->launches.count; i++) {
    trm_launch *launch = &executable->launches.at[i];
    const trm_routine *routine = launch->kind == TRM_LAUNCH_EVALUATE ? launch->op->routine : NULL;
    int input = routine && routine->streamed_input ? routine->streamed_input(launch->op) : -1;
    launch->next_stream = NULL;
    if (input < 0) continue;
    if (last) {
      last->next_stream = launch;
      last->next_streamed_input = input;
    }
    last = launch;
  }
}

void trm_arrange(trm_executable *executable, int first_launch, int threads) {
  for (int i = first_launch; i < executable->launches.count; i++) {
    const trm_launch *launch = &executable->launches.at[i];
    if (launch->kind != TRM_LAUNCH_EVALUATE) continue;
    launch->op->threads = threads;
    if (launch->op->routine->resize) launch->op->routine->resize(launch->op);
  }
  link_streams(executable);
  size_t guard_bytes = executable->checks_memory ? TRM_GUARD_BYTES : 0;
  trm_allocation **spans = TRM_NEW(trm_scratch(), trm_allocation *, executable->working.count);
  for (int i = 0; i < executable->working.count; i++) {
    spans[i] = &executable->working.at[i].span;
    spans[i]->bytes = trm_type_bytes(executable->working.at[i].type) + guard_bytes;
  }
  executable->working_bytes = trm_assign_offsets(spans, executable->working.count);
  for (const trm_placement *each = executable->placements.at;
       each < executable->placements.at + executable->placements.count; each++)
    each->ref->offset =
        (uintptr_t)each->offset +
        (each->buffer < 0 ? each->start : executable->working.at[each->buffer].span.offset);
}
