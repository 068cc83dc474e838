#include "ir/view.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"

void trm_view_add(trm_view *view, int64_t size, int64_t stride) {
  TRM_REQUIRE(view->rank < TRM_MAX_VIEW_RANK, "a view has over %d axes", TRM_MAX_VIEW_RANK);
  view->run[view->rank++] = (struct trm_run){size, stride};
}

trm_view trm_view_dense(const trm_type *type) {
  trm_view view = {.rank = type->rank};
  int64_t stride = 1;
  for (int i = type->rank; i--; stride *= type->dims[i])
    view.run[i] = (struct trm_run){type->dims[i], stride};
  return view;
}

trm_view trm_view_flat(int64_t count) {
  return trm_view_canonical(&(trm_view){.rank = 1, .run = {{count, 1}}});
}

trm_view trm_view_canonical(const trm_view *view) {
  if (!trm_view_count(view)) return (trm_view){.rank = 1, .run = {{0, 1}}};
  trm_view out = {.offset = view->offset};
  for (int i = 0; i < view->rank; i++) {
    struct trm_run run = view->run[i];
    if (run.size == 1) continue;
    if (out.rank && out.run[out.rank - 1].stride == run.size * run.stride)
      run.size *= out.run[--out.rank].size;
    out.run[out.rank++] = run;
  }
  return out;
}

bool trm_view_equal(const trm_view *a, const trm_view *b) {
  trm_view first = trm_view_canonical(a), second = trm_view_canonical(b);
  return !memcmp(&first, &second, sizeof first);
}

int64_t trm_view_count(const trm_view *view) {
  int64_t count = 1;
  for (int i = 0; i < view->rank; i++) count *= view->run[i].size;
  return count;
}

int64_t trm_view_position(const trm_view *view, int64_t index) {
  int64_t position = view->offset;
  for (int64_t i = view->rank; i--; index /= view->run[i].size)
    position += index % view->run[i].size * view->run[i].stride;
  return position;
}

void trm_view_positions(const trm_view *view, int64_t first, int64_t count, int64_t *out) {
  struct trm_run last = view->rank ? view->run[view->rank - 1] : (struct trm_run){1, 0};
  for (int64_t i = 0; i < count;) {
    int64_t at = trm_view_position(view, first + i);
    int64_t end = TRM_MIN(count, i + last.size - (first + i) % last.size);
    for (; i < end; i++, at += last.stride) out[i] = at;
  }
}

bool trm_view_is_contiguous(const trm_view *view) {
  return !view->rank || (view->rank == 1 && view->run[0].stride == 1);
}

bool trm_view_fits(const trm_view *view, int64_t base_count) {
  if (!trm_view_count(view)) return true;
  int64_t low = view->offset, high = view->offset;
  for (int i = 0; i < view->rank; i++) {
    int64_t reach, *end = view->run[i].stride < 0 ? &low : &high;
    if (__builtin_mul_overflow(view->run[i].size - 1, view->run[i].stride, &reach) ||
        __builtin_add_overflow(*end, reach, end))
      return false;
  }
  return low >= 0 && high < base_count;
}

bool trm_view_is_identity(const trm_view *view, int64_t base_count) {
  trm_view flat = trm_view_flat(base_count);
  return trm_view_equal(view, &flat);
}

/* The indices of the runs, from the smallest step to the largest. */
static void by_stride(const trm_view *view, int *order) {
  for (int i = 0; i < view->rank; i++) {
    int at = i;
    for (; at && llabs(view->run[order[at - 1]].stride) > llabs(view->run[i].stride); at--)
      order[at] = order[at - 1];
    order[at] = i;
  }
}

bool trm_view_is_injective(const trm_view *view) {
  trm_view simple = trm_view_canonical(view);
  int order[TRM_MAX_VIEW_RANK];
  by_stride(&simple, order);
  int64_t reach = 0;
  for (int i = 0; i < simple.rank; i++) {
    struct trm_run run = simple.run[order[i]];
    if (llabs(run.stride) <= reach) return false;
    reach += (run.size - 1) * llabs(run.stride);
  }
  return true;
}

bool trm_view_invert(const trm_view *view, int64_t base_count, trm_view *out) {
  trm_view simple = trm_view_canonical(view), inverse = {.rank = simple.rank};
  int order[TRM_MAX_VIEW_RANK];
  by_stride(&simple, order);
  int64_t expected = 1;
  for (int i = 0; i < simple.rank; i++) {
    struct trm_run run = simple.run[order[i]];
    if (llabs(run.stride) != expected) return false;
    expected *= run.size;
    int64_t unit = 1;
    for (int j = order[i] + 1; j < simple.rank; j++) unit *= simple.run[j].size;
    if (run.stride < 0) inverse.offset += (run.size - 1) * unit;
    inverse.run[simple.rank - 1 - i] = (struct trm_run){run.size, run.stride < 0 ? -unit : unit};
  }
  *out = trm_view_canonical(&inverse);
  return expected == base_count;
}

/* Adds `steps` times the digits of `position` to `reach`, and gives where the digits lead. */
static int64_t add_digits(const trm_view *inner, int64_t position, int64_t steps, int64_t *reach) {
  int64_t moved = 0;
  for (int64_t j = inner->rank; j--; position /= inner->run[j].size) {
    int64_t digit = position % inner->run[j].size;
    reach[j] += digit * steps;
    moved += digit * inner->run[j].stride;
  }
  return moved;
}

/* How many steps of the run fit in the digit of `inner` that it moves; the size if all do. */
static int64_t steps_before_carry(const trm_view *inner, struct trm_run run) {
  int64_t end = 1;
  for (int64_t j = inner->rank; j-- && end <= run.stride;) end *= inner->run[j].size;
  if (!run.stride || end % run.stride || end / run.stride < 2) return run.size;
  return run.size % (end / run.stride) ? run.size : end / run.stride;
}

/* The two compose if no sum of steps carries from one digit of `inner` to the next. */
bool trm_view_compose(const trm_view *outer, const trm_view *inner, trm_view *out) {
  trm_view a = trm_view_canonical(outer), b = trm_view_canonical(inner), result = {0};
  int64_t reach[TRM_MAX_VIEW_RANK] = {0}, lowest = a.offset;
  struct trm_run backwards[TRM_MAX_VIEW_RANK];
  for (int64_t i = a.rank; i--;) {
    bool reversed = a.run[i].stride < 0;
    struct trm_run rest = {a.run[i].size, llabs(a.run[i].stride)};
    if (reversed) lowest -= (rest.size - 1) * rest.stride;
    while (rest.size > 1) {
      if (result.rank == TRM_MAX_VIEW_RANK) return false;
      int64_t size = steps_before_carry(&b, rest);
      int64_t stride = add_digits(&b, rest.stride, size - 1, reach);
      if (reversed) result.offset += (size - 1) * stride;
      backwards[result.rank++] = (struct trm_run){size, reversed ? -stride : stride};
      rest = (struct trm_run){rest.size / size, rest.stride * size};
    }
  }
  result.offset += b.offset + add_digits(&b, lowest, 1, reach);
  for (int j = 0; j < b.rank; j++)
    if (reach[j] >= b.run[j].size) return false;
  for (int i = 0; i < result.rank; i++) result.run[i] = backwards[result.rank - 1 - i];
  *out = trm_view_canonical(&result);
  return true;
}

bool trm_view_split(trm_view *view, int64_t inner) {
  for (int64_t i = view->rank; inner > 1 && i--;) {
    struct trm_run run = view->run[i];
    if (inner % run.size == 0) {
      inner /= run.size;
      continue;
    }
    if (run.size % inner || view->rank == TRM_MAX_VIEW_RANK) return false;
    memmove(&view->run[i + 1], &view->run[i], (size_t)(view->rank++ - i) * sizeof run);
    view->run[i] = (struct trm_run){run.size / inner, run.stride * inner};
    view->run[i + 1].size = inner;
    return true;
  }
  return inner == 1;
}

void trm_view_print(trm_text *text, const trm_view *view) {
  trm_append(text, " offset=%" PRId64 " runs=[", view->offset);
  for (int i = 0; i < view->rank; i++)
    trm_append(text, "%s%" PRId64 ":%" PRId64, i ? "," : "", view->run[i].size,
               view->run[i].stride);
  trm_append(text, "]");
}
