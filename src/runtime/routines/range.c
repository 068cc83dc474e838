#include "runtime/routines/range.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "base/pool.h"

static bool allows(trm_range range, trm_dtype dtype, trm_scalar x) {
  if (trm_is_float(dtype))
    return (x.f >= range.low.f && x.f <= range.high.f) || (range.spares && x.f == range.spared.f);
  return (x.i >= range.low.i && x.i <= range.high.i) != range.is_banned ||
         (range.spares && x.i == range.spared.i);
}

/* With limits that are less than half the type's range apart, a distance from one of them is
 * negative for just the elements outside. Every processor has vector instructions for that. */
#define DEFINE_TEST(name, type, bits, least, most)                                              \
  static bool name(trm_range range, const void *data, int64_t count) {                          \
    typedef bits loose __attribute__((aligned(1), may_alias));                                  \
    int64_t first = TRM_MAX(range.low.i, least), last = TRM_MIN(range.high.i, most);            \
    bits low = (bits)first, high = (bits)last, distances = 0;                                   \
    if (range.is_banned || first > last || (type)(high - low) < 0) return false;                \
    _Pragma("omp simd reduction(|:distances)") for (int64_t i = 0; i < count; i++) distances |= \
        (((const loose *)data)[i] - low) | (high - ((const loose *)data)[i]);                   \
    return (type)distances >= 0;                                                                \
  }

DEFINE_TEST(allows_int32s, int32_t, uint32_t, INT32_MIN, INT32_MAX)
DEFINE_TEST(allows_int64s, int64_t, uint64_t, INT64_MIN, INT64_MAX)

static bool allows_floats(trm_range range, const void *data, int64_t count) {
  typedef float loose __attribute__((aligned(1), may_alias));
  float low = (float)range.low.f, high = (float)range.high.f;
  if (low < range.low.f) low = nextafterf(low, INFINITY);
  if (high > range.high.f) high = nextafterf(high, -INFINITY);
  int all = -1;
#pragma omp simd reduction(& : all)
  for (int64_t i = 0; i < count; i++)
    all &= -(((const loose *)data)[i] >= low) & -(((const loose *)data)[i] <= high);
  return all;
}

/* A quick test for the common types. It may say no when in doubt. */
static bool surely_allows(trm_range range, trm_dtype dtype, const char *data, int64_t count) {
  return dtype == TRM_INT32   ? allows_int32s(range, data, count)
         : dtype == TRM_INT64 ? allows_int64s(range, data, count)
                              : dtype == TRM_FLOAT32 && allows_floats(range, data, count);
}

int64_t trm_first_outside(trm_range range, trm_dtype dtype, const char *data, int64_t first,
                          int64_t end) {
  if (surely_allows(range, dtype, data + (size_t)first * trm_dtype_size(dtype), end - first))
    return TRM_NOWHERE;
  for (int64_t i = first; i < end; i++)
    if (!allows(range, dtype, trm_load(dtype, data, i))) return i;
  return TRM_NOWHERE;
}

typedef struct {
  const trm_operation *op;
  const trm_buffers *io;
} search;

static void search_part(const void *context, int64_t part, int thread) {
  (void)thread;
  const trm_operation *op = ((const search *)context)->op;
  const trm_buffers *io = ((const search *)context)->io;
  trm_dtype dtype = op->inputs[0]->dtype;
  int64_t count = trm_type_elements(op->inputs[0]), length = trm_part_length(op);
  int64_t at = trm_first_outside(*(const trm_range *)op->params, dtype, io->in[0], part * length,
                                 TRM_MIN((part + 1) * length, count));
  int64_t row[TRM_FOUND_COLUMNS] = {
      [TRM_FOUND_POSITION] = at,
      [TRM_FOUND_VALUE] = at == TRM_NOWHERE ? 0 : trm_load(dtype, io->in[0], at).i};
  memcpy((char *)io->out[0] + (size_t)part * sizeof row, row, sizeof row);
}

static void evaluate_find(const trm_operation *op, const trm_buffers *io) {
  trm_parallel(op->threads, op->outputs[0]->dims[0], search_part, &(search){op, io});
}

static void print_value(trm_text *text, trm_dtype dtype, trm_scalar x) {
  if (trm_is_float(dtype))
    trm_append(text, "%.*g", dtype == TRM_FLOAT64 ? 17 : 9, x.f);
  else if (trm_is_symbolic(x.i))
    trm_print_size(text, x.i);
  else if (dtype == TRM_UINT64)
    trm_append(text, "%" PRIu64, x.u);
  else
    trm_append(text, "%" PRId64, x.i);
}

void trm_print_range(trm_text *text, const trm_range *range, trm_dtype dtype) {
  bool is_float = trm_is_float(dtype);
  if (!is_float && trm_hint(range->low.i) > trm_hint(range->high.i) && !range->spares) {
    trm_append(text, "no value is allowed");
    return;
  }
  bool is_one = range->low.u == range->high.u;
  bool is_open =
      is_float ? isinf(range->high.f) : dtype != TRM_UINT64 && range->high.i == INT64_MAX;
  trm_append(text, "it %s be %s", range->is_banned ? "cannot" : "must",
             is_one    ? ""
             : is_open ? "at least "
                       : "from ");
  print_value(text, dtype, range->low);
  if (!is_one && !is_open) {
    trm_append(text, " to ");
    print_value(text, dtype, range->high);
  }
  if (!range->spares) return;
  trm_append(text, ", or ");
  print_value(text, dtype, range->spared);
}

static _Noreturn void report(const trm_check_params *params, int64_t at, trm_scalar value) {
  const trm_type *type = &params->type;
  trm_text text = {.arena = trm_scratch()};
  trm_append(&text, "%s ", params->role);
  print_value(&text, type->dtype, value);
  trm_append(&text, " is out of range%s%s: ", *params->scope ? " " : "", params->scope);
  trm_print_range(&text, &params->range, type->dtype);
  if (trm_type_elements(type) > 1) {
    trm_view dense = trm_view_dense(type);
    at = trm_view_position(&params->positions, at);
    for (int i = 0; i < type->rank; i++)
      trm_append(&text, "%s%" PRId64, i ? "," : " (element [",
                 at / dense.run[i].stride % type->dims[i]);
    trm_append(&text, "] of %s)", trm_show(type).text);
  }
  trm_raise(TRM_INVALID, "%s", trm_text_chars(&text));
}

/* While compiling, there is no host, and the caller has named the op. */
static void evaluate_check(const trm_operation *op, const trm_buffers *io) {
  for (int64_t row = 0; row < trm_type_elements(op->inputs[0]); row += TRM_FOUND_COLUMNS) {
    int64_t at = trm_load(TRM_INT64, io->in[0], row + TRM_FOUND_POSITION).i;
    if (at == TRM_NOWHERE) continue;
    trm_context context = {trm_describe_source, op->source, NULL};
    if (io->host) trm_context_push(&context);
    report(op->params, at, trm_load(TRM_INT64, io->in[0], row + TRM_FOUND_VALUE));
  }
}

const trm_routine trm_find_outside_routine = {"FindOutside", evaluate_find};
const trm_routine trm_check_range_routine = {"CheckRange", evaluate_check};
