#include "base/view.h"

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
  for (int i = type->rank; i--; stride = trm_size_mul(stride, type->dims[i]))
    view.run[i] = (struct trm_run){type->dims[i], stride};
  return view;
}

trm_view trm_view_flat(int64_t count) {
  return trm_view_canonical(&(trm_view){.rank = 1, .run = {{count, 1}}});
}

/* Sizes 0 and 1 are numbers in views, as they are in types. */
static trm_size run_size(trm_size size) {
  if (!trm_is_symbolic(size)) return size;
  int64_t hint = trm_hint(size);
  return hint < TRM_LEAST_SYMBOL && trm_size_eq(size, hint) ? hint : trm_size_settled(size);
}

trm_view trm_view_canonical(const trm_view *view) {
  trm_view out = {.offset = trm_size_settled(view->offset)};
  for (int i = 0; i < view->rank; i++) {
    struct trm_run run = {run_size(view->run[i].size), trm_size_settled(view->run[i].stride)};
    if (!run.size) return (trm_view){.rank = 1, .run = {{0, 1}}};
    if (run.size == 1) continue;
    if (out.rank && out.run[out.rank - 1].stride == trm_size_mul(run.size, run.stride)) {
      run.size = trm_size_mul(run.size, out.run[out.rank - 1].size);
      out.rank--;
    }
    out.run[out.rank++] = run;
  }
  return out;
}

trm_view trm_view_hint(const trm_view *view) {
  trm_view hint = *view;
  trm_take_hints(&hint, trm_view_bytes(view));
  return hint;
}

bool trm_view_equal(const trm_view *a, const trm_view *b) {
  trm_view first = trm_view_canonical(a), second = trm_view_canonical(b);
  return !memcmp(&first, &second, sizeof first);
}

trm_size trm_view_count(const trm_view *view) {
  int64_t count = 1;
  for (int i = 0; i < view->rank; i++) count = trm_size_mul(count, view->run[i].size);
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

/* How far a run's last element lies from its first. */
static trm_size reach_of(struct trm_run run) {
  return trm_size_mul(trm_size_sub(run.size, 1), run.stride);
}

static bool goes_back(struct trm_run run) { return trm_size_lt(run.stride, 0); }

static bool overflows(const trm_view *view) {
  int64_t ends[] = {view->offset, view->offset};
  for (int i = 0; i < view->rank; i++) {
    int64_t reach, *end = &ends[view->run[i].stride < 0];
    if (__builtin_mul_overflow(view->run[i].size - 1, view->run[i].stride, &reach) ||
        __builtin_add_overflow(*end, reach, end))
      return true;
  }
  return false;
}

bool trm_view_fits(const trm_view *view, trm_size base_count) {
  if (!trm_view_count(view)) return true;
  trm_view hint = trm_view_hint(view);
  if (overflows(&hint)) return false;
  trm_size low = view->offset, high = view->offset;
  for (int i = 0; i < view->rank; i++) {
    trm_size *end = goes_back(view->run[i]) ? &low : &high;
    *end = trm_size_add(*end, reach_of(view->run[i]));
  }
  return trm_size_le(0, low) && trm_size_lt(high, base_count);
}

bool trm_view_is_identity(const trm_view *view, trm_size base_count) {
  trm_view flat = trm_view_flat(base_count);
  return trm_view_equal(view, &flat);
}

/* The indices of the runs, from the smallest step to the largest at the hints. */
static void by_stride(const trm_view *view, int *order) {
  trm_view hint = trm_view_hint(view);
  for (int i = 0; i < view->rank; i++) {
    int at = i;
    for (; at && llabs(hint.run[order[at - 1]].stride) > llabs(hint.run[i].stride); at--)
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
    run.stride = trm_size_abs(run.stride);
    if (!trm_size_stays_below(reach, run.stride)) return false;
    reach = trm_size_add(reach, reach_of(run));
  }
  return true;
}

bool trm_view_invert(const trm_view *view, trm_size base_count, trm_view *out) {
  trm_view simple = trm_view_canonical(view), inverse = {.rank = simple.rank};
  int order[TRM_MAX_VIEW_RANK];
  by_stride(&simple, order);
  int64_t expected = 1;
  for (int i = 0; i < simple.rank; i++) {
    struct trm_run run = simple.run[order[i]];
    if (trm_size_abs(run.stride) != expected) return false;
    expected = trm_size_mul(expected, run.size);
    struct trm_run back = {run.size, 1};
    for (int j = order[i] + 1; j < simple.rank; j++)
      back.stride = trm_size_mul(back.stride, simple.run[j].size);
    if (goes_back(run)) {
      inverse.offset = trm_size_add(inverse.offset, reach_of(back));
      back.stride = trm_size_neg(back.stride);
    }
    inverse.run[simple.rank - 1 - i] = back;
  }
  *out = trm_view_canonical(&inverse);
  return expected == trm_size_settled(base_count);
}

/* Adds `steps` times the digits of `position` to `reach`, and gives where the digits lead. False if
 * they are no polynomials. */
static bool add_digits(const trm_view *inner, trm_size position, trm_size steps, trm_size *reach,
                       trm_size *out_moved) {
  *out_moved = 0;
  for (int64_t j = inner->rank; j-- && position;) {
    trm_size digit = position;
    if (j && !trm_size_splits(position, inner->run[j].size, &position, &digit)) return false;
    reach[j] = trm_size_mad(digit, steps, reach[j]);
    *out_moved = trm_size_mad(digit, inner->run[j].stride, *out_moved);
  }
  return true;
}

/* How many steps of the run fit in the digit of `inner` that it moves; the size if all do. */
static trm_size steps_before_carry(const trm_view *inner, struct trm_run run) {
  trm_size end = 1, steps;
  for (int64_t j = inner->rank; j-- && trm_hint(end) <= trm_hint(run.stride);)
    end = trm_size_mul(end, inner->run[j].size);
  bool divides = trm_size_divides(run.stride, end, &steps) && steps != 1 &&
                 trm_size_divides(steps, run.size, NULL);
  return divides ? steps : run.size;
}

/* The two compose if no sum of steps carries from one digit of `inner` to the next. The first digit
 * cannot, since `outer` stays inside the result of `inner`. */
bool trm_view_compose(const trm_view *outer, const trm_view *inner, trm_view *out) {
  trm_view a = trm_view_canonical(outer), b = trm_view_canonical(inner), result = {0};
  trm_size reach[TRM_MAX_VIEW_RANK] = {0}, lowest = a.offset, moved;
  struct trm_run backwards[TRM_MAX_VIEW_RANK];
  for (int64_t i = a.rank; i--;) {
    bool reversed = goes_back(a.run[i]);
    struct trm_run rest = {a.run[i].size, trm_size_abs(a.run[i].stride)};
    if (reversed) lowest = trm_size_sub(lowest, reach_of(rest));
    while (rest.size != 1 && rest.size) {
      struct trm_run run = {.size = steps_before_carry(&b, rest)};
      if (result.rank == TRM_MAX_VIEW_RANK ||
          !add_digits(&b, rest.stride, trm_size_sub(run.size, 1), reach, &run.stride))
        return false;
      if (reversed) {
        result.offset = trm_size_add(result.offset, reach_of(run));
        run.stride = trm_size_neg(run.stride);
      }
      backwards[result.rank++] = run;
      trm_size_divides(run.size, rest.size, &rest.size);
      rest.stride = trm_size_mul(rest.stride, run.size);
    }
  }
  if (!add_digits(&b, lowest, 1, reach, &moved)) return false;
  result.offset = trm_size_add(result.offset, trm_size_add(b.offset, moved));
  for (int j = 1; j < b.rank; j++)
    if (!trm_size_stays_below(reach[j], b.run[j].size)) return false;
  for (int i = 0; i < result.rank; i++) result.run[i] = backwards[result.rank - 1 - i];
  *out = trm_view_canonical(&result);
  return true;
}

bool trm_view_split(trm_view *view, trm_size inner) {
  for (int64_t i = view->rank; inner > 1 && i--;) {
    struct trm_run run = view->run[i];
    if (trm_size_divides(run.size, inner, &inner)) continue;
    trm_size outer;
    if (!trm_size_divides(inner, run.size, &outer) || view->rank == TRM_MAX_VIEW_RANK) return false;
    memmove(&view->run[i + 1], &view->run[i], (size_t)(view->rank++ - i) * sizeof run);
    view->run[i] = (struct trm_run){outer, trm_size_mul(run.stride, inner)};
    view->run[i + 1].size = inner;
    return true;
  }
  return inner == 1;
}

void trm_view_print(trm_text *text, const trm_view *view) {
  trm_append(text, " offset=%s runs=[", trm_show_size(view->offset));
  for (int i = 0; i < view->rank; i++)
    trm_append(text, "%s%s:%s", i ? "," : "", trm_show_size(view->run[i].size),
               trm_show_size(view->run[i].stride));
  trm_append(text, "]");
}

trm_interval trm_hull(trm_interval a, trm_interval b) {
  if (a.first >= a.end || b.first >= b.end) return a.first < a.end ? a : b;
  return (trm_interval){TRM_MIN(a.first, b.first), TRM_MAX(a.end, b.end)};
}

/* Of the elements from `first` to `last` among the `count` that the runs from `run` on make.
 * Between a first and a last step that are in part there, the steps of a run are whole. */
static trm_interval reach(const struct trm_run *run, int64_t count, int64_t offset, int64_t first,
                          int64_t last) {
  if (!first && last == count - 1) {
    trm_interval all = {offset, offset + 1};
    for (int64_t seen = 1; seen < count; seen *= run++->size)
      *(run->stride < 0 ? &all.first : &all.end) += (run->size - 1) * run->stride;
    return all;
  }
  int64_t unit = count / run->size, low = first / unit, high = last / unit;
  trm_interval all = reach(run + 1, unit, offset + low * run->stride, first % unit,
                           low == high ? last % unit : unit - 1);
  if (low == high) return all;
  all = trm_hull(all, reach(run + 1, unit, offset + high * run->stride, 0, last % unit));
  if (low + 1 == high) return all;
  trm_interval whole = reach(run + 1, unit, offset, 0, unit - 1);
  int64_t near = (low + 1) * run->stride, far = (high - 1) * run->stride;
  return trm_hull(all,
                  (trm_interval){whole.first + TRM_MIN(near, far), whole.end + TRM_MAX(near, far)});
}

trm_interval trm_view_reach(const trm_view *view, trm_interval elements) {
  int64_t count = 1;
  for (int i = 0; i < view->rank; i++) count *= view->run[i].size;
  return reach(view->run, count, view->offset, elements.first, elements.end - 1);
}
