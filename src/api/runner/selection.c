/* NonZero, Compress and Unique: the ops that pick as many elements as the data decides. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "api/runner/interpret.h"
#include "ops/primitive/primitives.h"

typedef struct {
  int64_t *at, count;
} positions;

static bool is_nonzero(const trm_value *x, int64_t index) {
  if (x->type.dtype == TRM_BOOL) return ((const uint8_t *)x->data)[index];
  trm_scalar element = trm_load(x->type.dtype, x->data, index);
  return trm_is_float(x->type.dtype) ? element.f != 0 : element.i != 0;
}

static positions find_nonzero(const trm_value *x) {
  int64_t elements = trm_type_elements(&x->type), count = 0;
  for (int64_t i = 0; i < elements; i++) count += is_nonzero(x, i);
  positions found = {TRM_NEW(trm_scratch(), int64_t, count)};
  for (int64_t i = 0; found.count < count; i++)
    if (is_nonzero(x, i)) found.at[found.count++] = i;
  return found;
}

static void run_nonzero(trm_task *task) {
  const trm_value *x = trm_tensor_input(task, 0);
  positions found = find_nonzero(x);
  trm_datum *y =
      trm_new_tensor(task->outputs->at, &(trm_type){TRM_INT64, 2, {x->type.rank, found.count}});
  int64_t *indices = y->value.data;
  y->varying = 1U << 1;
  for (int64_t i = 0; i < found.count; i++)
    for (int64_t axis = x->type.rank, rest = found.at[i]; axis--; rest /= x->type.dims[axis])
      indices[axis * found.count + i] = rest % x->type.dims[axis];
}

/* The first input, and its axis; or else that input as a vector. */
static trm_value along_axis(trm_task *task, int *out_axis) {
  trm_value x = *trm_tensor_input(task, 0);
  int64_t axis = trm_take_int(&task->attrs, "axis", INT64_MAX);
  if (axis == INT64_MAX) x.type = (trm_type){x.type.dtype, 1, {trm_type_elements(&x.type)}};
  *out_axis = axis == INT64_MAX ? 0 : trm_axis(axis, x.type.rank);
  return x;
}

static void run_compress(trm_task *task) {
  int axis;
  trm_value x = along_axis(task, &axis);
  const trm_value *condition = trm_tensor_input(task, 1);
  TRM_REQUIRE(condition->type.dtype == TRM_BOOL && condition->type.rank == 1,
              "the condition must be a vector of bool, but is %s", trm_show(&condition->type).text);
  positions kept = find_nonzero(condition);
  TRM_REQUIRE(!kept.count || kept.at[kept.count - 1] < x.type.dims[axis],
              "the condition holds at %" PRId64 ", which is past axis %d of %s",
              kept.at[kept.count - 1], axis, trm_show(&x.type).text);
  trm_take_entries(task->outputs->at, &x, axis, kept.at, kept.count)->varying = 1U << axis;
}

typedef struct {
  const trm_value *x;
  trm_lines lines;
} entries;

/* Element by element. All NaNs are one value, which is the largest. */
static int compare_entries(const entries *all, int64_t first, int64_t second) {
  trm_dtype dtype = all->x->type.dtype;
  trm_lines lines = all->lines;
  for (int64_t i = 0; i < lines.outer * lines.inner; i++) {
    int64_t start = i / lines.inner * lines.length * lines.inner + i % lines.inner;
    trm_scalar a = trm_load(dtype, all->x->data, start + first * lines.inner);
    trm_scalar b = trm_load(dtype, all->x->data, start + second * lines.inner);
    int order = (int)(trm_apply(TRM_LT, dtype, b, a).i - trm_apply(TRM_LT, dtype, a, b).i);
    if (trm_is_float(dtype)) order += !!isnan(a.f) - !!isnan(b.f);
    if (order) return order;
  }
  return 0;
}

static int by_value_and_position(const void *first, const void *second, void *all) {
  int64_t i = *(const int64_t *)first, j = *(const int64_t *)second;
  int order = compare_entries(all, i, j);
  return order ? order : (i > j) - (i < j);
}

static int64_t *new_vector(trm_datum **place, int64_t count, bool varies) {
  trm_datum *y = trm_new_tensor(place, &(trm_type){TRM_INT64, 1, {count}});
  y->varying = varies;
  return y->value.data;
}

static void run_unique(trm_task *task) {
  enum { VALUES, FIRST_POSITIONS, INVERSE, COUNTS };
  int axis;
  trm_value x = along_axis(task, &axis);
  entries all = {&x, trm_lines_along(&x.type, axis)};
  int64_t length = all.lines.length, distinct = 0;
  int64_t *order = TRM_NEW(trm_scratch(), int64_t, length),
          *first_equal = TRM_NEW(trm_scratch(), int64_t, length);
  for (int64_t i = 0; i < length; i++) order[i] = i;
  qsort_r(order, (size_t)length, sizeof *order, by_value_and_position, &all);
  for (int64_t i = 0; i < length; i++) {
    bool is_new = !i || compare_entries(&all, order[i - 1], order[i]);
    first_equal[order[i]] = is_new ? order[i] : first_equal[order[i - 1]];
    distinct += is_new;
  }

  trm_datum **out = task->outputs->at;
  int64_t *firsts = new_vector(&out[FIRST_POSITIONS], distinct, true);
  int64_t *inverse = new_vector(&out[INVERSE], length, false),
          *counts = new_vector(&out[COUNTS], distinct, true);
  bool is_sorted = trm_take_int(&task->attrs, "sorted", 1);
  for (int64_t i = 0, number = 0; i < length; i++) {
    int64_t at = is_sorted ? order[i] : i;
    if (first_equal[at] == at) {
      firsts[number] = at;
      counts[number] = 0;
      inverse[at] = number++;
    }
    counts[inverse[at] = inverse[first_equal[at]]]++;
  }
  trm_take_entries(&out[VALUES], &x, axis, firsts, distinct)->varying = 1U << axis;
}

const trm_interpreter trm_selection_interpreters[] = {
    {"NonZero", run_nonzero},
    {"Compress", run_compress},
    {"Unique", run_unique},
    {"NonMaxSuppression", trm_suppress_boxes},
    {0},
};
