/* Choosing a kernel's loops. */

#include "backend/fusion/kernel.h"

enum { MOST_UNROLLED = 49, MOST_UNROLLED_GATHERS = 4, MOST_UNROLLED_STEPS = 600, SHORT_LOOP = 8 };

void trm_split_loop(trm_nest *nest, int loop, trm_size inner) {
  uint64_t earlier = ((uint64_t)1 << loop) - 1;
  for (int i = nest->rank++; i > loop; i--) {
    nest->size[i] = nest->size[i - 1];
    nest->unit[i] = nest->unit[i - 1];
  }
  nest->size[loop] = trm_size_div(nest->size[loop], inner);
  nest->unit[loop] = trm_size_mul(nest->unit[loop], inner);
  nest->size[loop + 1] = inner;
  nest->reduced = (nest->reduced & earlier) | (nest->reduced & ~earlier) << 1;
  nest->vector += nest->vector > loop;
}

/* Begins a loop every `unit` elements, if that divides one of the loops. */
static bool split(trm_nest *nest, int64_t unit) {
  for (int i = 0; i < nest->rank; i++) {
    if (unit == nest->unit[i]) return true;
    trm_size inner;
    if (!trm_size_divides(nest->unit[i], unit, &inner) ||
        !trm_size_divides(inner, nest->size[i], NULL))
      continue;
    trm_split_loop(nest, i, inner);
    return true;
  }
  return false;
}

static void admit(trm_nest *nest, const trm_view *view) {
  trm_nest finer = *nest;
  int64_t unit = 1;
  for (int64_t i = view->rank; i--; unit = trm_size_mul(unit, view->run[i].size)) {
    if (split(&finer, unit)) continue;
    nest->is_exact = false;
    return;
  }
  *nest = finer;
}

bool trm_nest_strides(const trm_nest *nest, const trm_view *view, int64_t *out_strides) {
  int64_t run = view->rank - 1, covered = 1;
  out_strides[0] = 0;
  for (int i = nest->rank; --i;) {
    if (nest->size[i] == 1) {
      out_strides[i] = 0;
      continue;
    }
    if (run < 0) return false;
    out_strides[i] = trm_size_mul(view->run[run].stride, covered);
    covered = trm_size_mul(covered, nest->size[i]);
    if (!trm_size_divides(covered, view->run[run].size, NULL)) return false;
    if (covered != view->run[run].size) continue;
    covered = 1;
    run--;
  }
  return true;
}

static void choose_schedule(const trm_kernel *kernel, trm_nest *nest) {
  int64_t strides[TRM_MAX_LOOPS];
  int last = nest->rank - 1;
  nest->vector = last;
  if (!kernel->reduction) return;
  TRM_ASSERT(trm_nest_strides(nest, kernel->reduction, strides));
  for (int i = 1; i < nest->rank; i++) {
    if (strides[i] || nest->size[i] == 1) continue;
    nest->reduced |= (uint64_t)1 << i;
    nest->reduced_count = trm_size_mul(nest->reduced_count, nest->size[i]);
  }
  bool ends_reduced = nest->reduced >> last & 1;
  int64_t most = MOST_UNROLLED;
  for (int i = 0; !ends_reduced && i < kernel->steps.count; i++)
    if (kernel->steps.at[i].indexed.size) most = MOST_UNROLLED_GATHERS;
  bool unrolls = !kernel->is_serial && nest->reduced_count <= most &&
                 nest->reduced_count * kernel->steps.count <= MOST_UNROLLED_STEPS &&
                 (!ends_reduced || nest->size[last] < SHORT_LOOP);
  nest->schedule = unrolls ? TRM_UNROLLED : ends_reduced ? TRM_ROWS : TRM_COLUMNS;
  while (unrolls && nest->reduced >> nest->vector & 1) nest->vector--;
}

trm_nest trm_nest_of(const trm_kernel *kernel) {
  trm_nest nest = {.rank = 2,
                   .size = {1, kernel->count},
                   .unit = {kernel->count, 1},
                   .reduced_count = 1,
                   .is_exact = true};
  if (kernel->head && kernel->head->columns == 1) {
    nest.size[2] = nest.unit[2] = 1;
    nest.rank = 3;
  } else if (kernel->head) {
    split(&nest, kernel->head->columns);
  }
  if (kernel->reduction) admit(&nest, kernel->reduction);
  for (int i = 0; i < kernel->steps.count; i++) {
    const trm_step *step = &kernel->steps.at[i];
    if (trm_is_access(step) || step->kind == TRM_STEP_POSITION) admit(&nest, step->view);
  }
  choose_schedule(kernel, &nest);
  return nest;
}

void trm_find_variation(const trm_kernel *kernel, const trm_nest *nest, uint64_t *out_masks) {
  const uint64_t all = ((uint64_t)1 << nest->rank) - 1;
  for (int i = 0; i < kernel->steps.count; i++) {
    const trm_step *step = &kernel->steps.at[i];
    uint64_t mask = step->kind == TRM_STEP_TILE ? all : 0;
    int64_t strides[TRM_MAX_LOOPS];
    for (int j = 0; j < step->inputs; j++) mask |= out_masks[step->in[j]];
    if (trm_is_access(step) || step->kind == TRM_STEP_POSITION) {
      bool is_strided = trm_nest_strides(nest, step->view, strides);
      for (int j = 0; j < nest->rank; j++) mask |= (uint64_t)(!is_strided || strides[j]) << j;
    }
    if (step->kind == TRM_STEP_STORE && kernel->is_serial) mask = all;
    out_masks[i] = step->kind == TRM_STEP_REDUCE ? all & ~nest->reduced : mask;
  }
}
