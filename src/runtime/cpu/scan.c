/* A task scans a bundle of lines side by side, so that none waits for its own last sum. Floats are
 * summed in float64, as the plain routine's are. */
#include "base/pool.h"
#include "runtime/cpu/lines.h"

enum {
  COLUMNS = 256, /* In a bundle, if the lines' elements are interleaved... */
  ROWS = 4,      /* ...or else. */
  TASK_ELEMENTS = 16384,
};

/* Element i of line j is at i * step + j * gap. */
typedef struct {
  const void *in;
  void *out;
  int64_t length, lines, step, gap;
} bundle;

#define ADD(a, b) ((a) + (b))
#define MUL(a, b) ((a) * (b))
#define MAXIMUM(a, b) ((a) > (b) || (a) != (a) ? (a) : (b))
#define MINIMUM(a, b) ((a) < (b) || (a) != (a) ? (a) : (b))

#define SCAN(type, sum, fn, count, step, gap)                                                      \
  do {                                                                                             \
    for (int64_t j = 0; j < (count); j++) out[j * (gap)] = (type)(totals[j] = (sum)in[j * (gap)]); \
    for (int64_t i = 1, at = (step); i < b.length; i++, at += (step)) {                            \
      _Pragma("GCC unroll 4") for (int64_t j = 0; j < (count); j++) {                              \
        totals[j] = fn(totals[j], (sum)in[at + j * (gap)]);                                        \
        out[at + j * (gap)] = (type)totals[j];                                                     \
      }                                                                                            \
    }                                                                                              \
  } while (0)

#define DEFINE(type, sum, fn)                                                   \
  static void scan_##type##_##fn(bundle b) {                                    \
    typedef type loose __attribute__((aligned(1)));                             \
    const loose *in = b.in;                                                     \
    loose *out = b.out;                                                         \
    if (b.step > 1) {                                                           \
      sum totals[COLUMNS];                                                      \
      SCAN(type, sum, fn, b.lines, b.step, 1);                                  \
    } else if (b.lines == ROWS) {                                               \
      sum totals[ROWS];                                                         \
      SCAN(type, sum, fn, ROWS, 1, b.gap);                                      \
    } else {                                                                    \
      for (; b.lines--; in += b.gap, out += b.gap) {                            \
        sum total = (sum)(out[0] = in[0]);                                      \
        _Pragma("GCC unroll 8") for (int64_t i = 1; i < b.length; i++) out[i] = \
            (type)(total = fn(total, (sum)in[i]));                              \
      }                                                                         \
    }                                                                           \
  }

#define DEFINE_ALL(type, sum) \
  DEFINE(type, sum, ADD)      \
  DEFINE(type, sum, MUL) DEFINE(type, type, MAXIMUM) DEFINE(type, type, MINIMUM)
#define LIST_ALL(type) \
  { scan_##type##_ADD, scan_##type##_MUL, scan_##type##_MAXIMUM, scan_##type##_MINIMUM }

/* NOLINTBEGIN(misc-redundant-expression): NaN differs from itself. */
DEFINE_ALL(float, double)
DEFINE_ALL(double, double)
DEFINE_ALL(int32_t, uint32_t)
DEFINE_ALL(int64_t, uint64_t)
/* NOLINTEND(misc-redundant-expression) */

typedef void scan_fn(bundle b);

static scan_fn *scan_for(trm_dtype dtype, int64_t fn) {
  static scan_fn *const scans[][4] = {LIST_ALL(float), LIST_ALL(double), LIST_ALL(int32_t),
                                      LIST_ALL(int64_t)};
  int type = dtype == TRM_FLOAT32 ? 0 : dtype == TRM_FLOAT64 ? 1 : dtype == TRM_INT32 ? 2 : 3;
  return scans[type][fn == TRM_ADD ? 0 : fn == TRM_MUL ? 1 : fn == TRM_MAXIMUM ? 2 : 3];
}

typedef struct {
  const trm_buffers *io;
  scan_fn *scan;
  trm_lines lines;
  int64_t element_bytes, bundles, bundles_a_task;
} scanning;

static void scan_bundles(const void *context, int64_t task, int thread) {
  (void)thread;
  const scanning *s = context;
  trm_lines lines = s->lines;
  int64_t across = trm_ceil_div(lines.inner, COLUMNS), first = task * s->bundles_a_task;
  for (int64_t i = first; i < TRM_MIN(first + s->bundles_a_task, s->bundles); i++) {
    bool are_rows = lines.inner == 1;
    int64_t row = are_rows ? i * ROWS : i / across, column = i % across * COLUMNS;
    int64_t start = (row * lines.length * lines.inner + column) * s->element_bytes;
    s->scan((bundle){.in = (const char *)s->io->in[0] + start,
                     .out = (char *)s->io->out[0] + start,
                     .length = lines.length,
                     .lines = are_rows ? TRM_MIN(ROWS, lines.outer - row)
                                       : TRM_MIN(COLUMNS, lines.inner - column),
                     .step = lines.inner,
                     .gap = are_rows ? lines.length : 1});
  }
}

static void run(const trm_operation *op, const trm_buffers *io) {
  const trm_axis_params *params = op->params;
  const trm_type *type = op->inputs[0];
  trm_lines lines = trm_lines_along(type, params->axis);
  scanning s = {io, scan_for(type->dtype, params->fn), lines, (int64_t)trm_dtype_size(type->dtype)};
  s.bundles = lines.inner == 1 ? trm_ceil_div(lines.outer, ROWS)
                               : lines.outer * trm_ceil_div(lines.inner, COLUMNS);
  s.bundles_a_task = trm_ceil_div(TASK_ELEMENTS * s.bundles, trm_type_elements(type));
  trm_parallel(op->threads, trm_ceil_div(s.bundles, s.bundles_a_task), scan_bundles, &s);
}

const trm_routine trm_cpu_scan_routine = {"Scan", run};
