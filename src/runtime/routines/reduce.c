/* The routines that work along whole axes. */
#include <math.h>
#include <stdlib.h>

#include "base/bits.h"
#include "runtime/routines/routines.h"

trm_lines trm_lines_along(const trm_type *type, int64_t axis) {
  return (trm_lines){trm_size_product(type->dims, (int)axis), type->dims[axis],
                     trm_size_product(type->dims + axis + 1, type->rank - (int)axis - 1)};
}

static void evaluate_reduce(const trm_operation *op, const trm_buffers *io) {
  const trm_reduce_params *params = op->params;
  const trm_type *type = op->inputs[0];
  trm_view kept = trm_view_dense(type), reduced = kept;
  for (int i = 0; i < type->rank; i++) (params->axes >> i & 1 ? &kept : &reduced)->run[i].size = 1;
  reduced = trm_view_canonical(&reduced);
  trm_fn fn = (trm_fn)params->fn;
  for (int64_t i = 0, count = trm_view_count(&kept); i < count; i++) {
    trm_scalar total = trm_identity(fn, type->dtype);
    reduced.offset = trm_view_position(&kept, i);
    for (int64_t j = 0, length = trm_view_count(&reduced); j < length; j++)
      total = trm_apply(fn, type->dtype, total,
                        trm_load(type->dtype, io->in[0], trm_view_position(&reduced, j)));
    trm_store(type->dtype, io->out[0], i, total);
  }
}

static void evaluate_scan(const trm_operation *op, const trm_buffers *io) {
  const trm_axis_params *params = op->params;
  const trm_type *type = op->inputs[0];
  trm_lines lines = trm_lines_along(type, params->axis);
  for (int64_t line = 0; line < lines.outer * lines.inner; line++) {
    int64_t at = line / lines.inner * lines.length * lines.inner + line % lines.inner;
    trm_scalar total = trm_identity((trm_fn)params->fn, type->dtype);
    for (int64_t j = 0; j < lines.length; j++, at += lines.inner) {
      total =
          trm_apply((trm_fn)params->fn, type->dtype, total, trm_load(type->dtype, io->in[0], at));
      trm_store(type->dtype, io->out[0], at, total);
    }
  }
}

typedef struct {
  trm_dtype dtype;
  const void *data;
  int64_t length;
  int direction;
} sort_keys;

static int compare(const void *first, const void *second, void *context) {
  const sort_keys *keys = context;
  int64_t i = *(const int64_t *)first, j = *(const int64_t *)second;
  trm_scalar x = trm_load(keys->dtype, keys->data, i), y = trm_load(keys->dtype, keys->data, j);
  int order =
      (int)(trm_apply(TRM_LT, keys->dtype, y, x).i - trm_apply(TRM_LT, keys->dtype, x, y).i);
  if (trm_is_float(keys->dtype)) order += !!isnan(x.f) - !!isnan(y.f);
  return order ? order * keys->direction : (i > j) - (i < j);
}

/* Whether an index comes after `low` and before `high`. Either may be -1, for no limit. */
static bool lies_between(sort_keys *keys, int64_t low, int64_t index, int64_t high) {
  return (low < 0 || compare(&low, &index, keys) < 0) &&
         (high < 0 || compare(&index, &high, keys) < 0);
}

/* Quickselect that moves nothing, and so needs no memory. -1 if no element has the rank. */
static int64_t index_of_rank(sort_keys *keys, int64_t rank) {
  int64_t low = -1, high = -1;
  for (unsigned round = 0; rank >= 0 && rank < keys->length; round++) {
    int64_t pivot = trm_threefry(0, 0, round) % keys->length, below = 0;
    while (!lies_between(keys, low, pivot, high)) pivot = (pivot + 1) % keys->length;
    for (int64_t i = 0; i < keys->length; i++) below += compare(&i, &pivot, keys) < 0;
    if (below == rank) return pivot;
    *(below < rank ? &low : &high) = pivot;
  }
  return -1;
}

static void evaluate_sort(const trm_operation *op, const trm_buffers *io) {
  const trm_sort_params *params = op->params;
  const trm_type *type = op->inputs[0];
  trm_lines lines = trm_lines_along(type, type->rank - 1);
  int64_t count = op->outputs[0]->dims[type->rank - 1];
  for (int64_t line = 0; line < lines.outer; line++) {
    size_t skipped = (size_t)(line * lines.length) * trm_dtype_size(type->dtype);
    sort_keys keys = {type->dtype, (const char *)io->in[0] + skipped, lines.length,
                      params->is_descending ? -1 : 1};
    int64_t low = index_of_rank(&keys, params->first_rank - 1),
            high = index_of_rank(&keys, params->first_rank + count);
    int64_t *indices = (int64_t *)io->out[0] + line * count, found = 0;
    for (int64_t i = 0; i < lines.length; i++)
      if (lies_between(&keys, low, i, high)) indices[found++] = i;
    qsort_r(indices, (size_t)count, sizeof *indices, compare, &keys);
  }
}

const trm_routine trm_reduce_routine = {"Reduce", evaluate_reduce};
const trm_routine trm_scan_routine = {"Scan", evaluate_scan};
const trm_routine trm_sort_routine = {"Sort", evaluate_sort};
