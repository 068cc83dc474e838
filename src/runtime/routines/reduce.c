/* The routines that work along whole axes. */
#include <math.h>
#include <stdlib.h>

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

/* Always along the last axis; `fn` is the function whose result comes first. */
static void evaluate_sort(const trm_operation *op, const trm_buffers *io) {
  const trm_axis_params *params = op->params;
  const trm_type *type = op->inputs[0];
  trm_lines lines = trm_lines_along(type, params->axis);
  for (int64_t line = 0; line < lines.outer; line++) {
    int64_t *indices = (int64_t *)io->out[0] + line * lines.length;
    for (int64_t i = 0; i < lines.length; i++) indices[i] = i;
    size_t skipped = (size_t)(line * lines.length) * trm_dtype_size(type->dtype);
    sort_keys keys = {type->dtype, (const char *)io->in[0] + skipped,
                      params->fn == TRM_MINIMUM ? 1 : -1};
    qsort_r(indices, (size_t)lines.length, sizeof *indices, compare, &keys);
  }
}

const trm_routine trm_reduce_routine = {"Reduce", evaluate_reduce};
const trm_routine trm_scan_routine = {"Scan", evaluate_scan};
const trm_routine trm_sort_routine = {"Sort", evaluate_sort};
