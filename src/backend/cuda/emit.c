/* Printing a kernel as CUDA C++. Each combination of the loops that are not reduced is a row. Some
 * lanes, which are threads, share the reduced loops of a row. */
#include "backend/cuda/cuda.h"
#include "backend/fusion/printer.h"
#include "ops/primitive/range.h"

enum { WARP = 32, ENOUGH_THREADS = 1 << 17, SHORT_REDUCTION = 16 };

typedef struct {
  int64_t rows, lanes;
  int64_t stride; /* Between the threads of a row's lanes. */
} sharing;

static int64_t power_of_two(int64_t least, int64_t most) {
  int64_t power = 1;
  while (power < least && power < most) power *= 2;
  return power;
}

/* Neighbouring threads walk the last loop, and so read neighbouring memory. */
static sharing share_out(trm_printer *p) {
  int64_t length = p->nest.reduced_count, rows = p->kernel->count / length;
  if (p->kernel->is_serial) {
    /* Every lane reads all indices, and stores at its own. So the order of stores is kept. */
    int64_t places = p->steps[p->step_count - 1].indexed.size;
    p->owners = power_of_two(TRM_MIN(TRM_MIN(places, length / 8), ENOUGH_THREADS / rows), 1024);
    return (sharing){rows, p->owners, rows};
  }
  if (length <= SHORT_REDUCTION) return (sharing){rows, 1, 1};
  if (p->nest.reduced >> (p->nest.rank - 1) & 1) {
    int64_t most = rows * WARP < ENOUGH_THREADS ? TRM_GPU_BLOCK : WARP;
    return (sharing){rows, power_of_two(length / 4, most), 1};
  }
  int64_t stride = power_of_two(rows, WARP);
  return (sharing){
      rows, rows < ENOUGH_THREADS ? power_of_two(length / 4, TRM_GPU_BLOCK / stride) : 1, stride};
}

static void print_counters(trm_printer *p, const char *flat, bool reduced) {
  for (int64_t i = p->nest.rank - 1, unit = 1; i > 0; i--) {
    if ((p->nest.reduced >> i & 1) != reduced) continue;
    LINE("const index n%" PRId64 " = %s / %" PRId64 "U %% %" PRId64 "U;", i, flat, unit,
         p->nest.size[i]);
    unit *= p->nest.size[i];
  }
}

static void print_phase(trm_printer *p, sharing s) {
  bool is_shared = s.lanes > 1 && !p->kernel->is_serial;
  for (int i = 0; i < p->step_count; i++) {
    const trm_step *step = &p->steps[i];
    if (trm_accumulates(p, i))
      LINE("%s a%d = %s;", trm_c_type(step->dtype), i,
           trm_c_literal(step->dtype, trm_identity(step->fn, step->dtype)));
  }
  OPEN("if (is_live)");
  trm_print_invariants(p, p->nest.reduced);
  LINE("#pragma unroll %d", p->nest.reduced_count <= SHORT_REDUCTION ? SHORT_REDUCTION : 4);
  OPEN("for (natural r = %s; r < %" PRId64 "; r += %" PRId64 ")", is_shared ? "lane" : "0",
       p->nest.reduced_count, is_shared ? s.lanes : 1);
  print_counters(p, "r", true);
  trm_print_element(p, p->depth - 2);
  for (int i = 0; is_shared && i < p->step_count; i++) {
    const char *type = trm_c_type(p->steps[i].dtype);
    if (trm_accumulates(p, i))
      LINE("a%d = trm_join<%" PRId64 ", %" PRId64 ">(a%d, [](%s x, %s y) -> %s { return %s; });", i,
           s.lanes, s.stride, i, type, type, type, trm_combined(&p->steps[i], "x", "y"));
  }
}

static bool is_large(trm_tensors tensors) {
  for (int i = 0; i < tensors.count; i++)
    if (trm_elements(tensors.at[i]) > INT32_MAX / 4) return true;
  return false;
}

static int64_t print_fused(trm_text *text, const trm_op *op, trm_kernel *kernel) {
  trm_printer state = trm_start_printing(text, kernel), *p = &state;
  sharing s = share_out(p);
  int bits =
      kernel->count > INT32_MAX / 4 || is_large(op->inputs) || is_large(op->outputs) ? 64 : 32;
  LINE("typedef i%d index;", bits);
  LINE("typedef u%d natural;", bits);
  LINE("const natural thread = trm_thread(), lane = thread / %" PRId64 "U %% %" PRId64 "U;",
       s.stride, s.lanes);
  LINE("const natural row = thread / %" PRId64 "U * %" PRId64 "U + thread %% %" PRId64 "U;",
       s.stride * s.lanes, s.stride, s.stride);
  LINE("const bool is_live = row < %" PRId64 "U;", s.rows);
  print_counters(p, "row", false);
  for (; trm_phase_has_work(p); p->phase++) print_phase(p, s);
  /* A row's result may take the place of what its other lanes still read. */
  if (s.lanes > 1 && !kernel->is_serial) LINE("__syncthreads();");
  OPEN("if (is_live && !lane)");
  trm_print_stores(p, false);
  trm_close_to(p, 0);
  return trm_ceil_div(s.rows, s.stride) * s.stride * s.lanes;
}

static int64_t print_find_outside(trm_text *text, const trm_op *op) {
  const trm_range *range = op->params;
  const trm_tensor *x = op->inputs.at[0];
  trm_dtype wide = trm_is_float(x->type.dtype) ? TRM_FLOAT64 : TRM_INT64;
  trm_append(text,
             "{ trm_find_outside<%s, %s>(arguments, %" PRId64 ", %" PRId64
             ", [](%s x) -> bool { return (x >= %s && x <= %s) != %d || (%d && x == %s); }); }\n",
             trm_c_stored_type(x->type.dtype), trm_c_type(wide), trm_elements(x),
             trm_part_length(trm_as_operation(op)), trm_c_type(wide),
             trm_c_literal(wide, range->low), trm_c_literal(wide, range->high),
             (int)range->is_banned, (int)range->spares, trm_c_literal(wide, range->spared));
  return op->outputs.at[0]->type.dims[0] * TRM_GPU_BLOCK;
}

int64_t trm_print_gpu_kernel(trm_text *text, const trm_op *op) {
  if (trm_kernel_of(op)) return print_fused(text, op, trm_kernel_of(op));
  if (op->def == &trm_find_outside_def) return print_find_outside(text, op);
  if (!op->outputs.count || !op->inputs.count) return 0;
  const trm_type *type = &op->outputs.at[0]->type;
  const char *stored = trm_c_stored_type(type->dtype);
  if (op->def == &trm_border_def) {
    trm_append(text, "{ trm_fill<%s>(arguments, %" PRId64 "); }\n", stored,
               trm_type_elements(type));
    return trm_type_elements(type);
  }
  if (op->def != &trm_scan_def) return 0;
  const trm_axis_params *params = op->params;
  trm_lines lines = trm_lines_along(type, params->axis);
  trm_dtype wide = trm_is_float(type->dtype) ? TRM_FLOAT64 : type->dtype;
  const char *sum = trm_c_type(wide);
  trm_append(text,
             "{ trm_scan<%s, %s>(arguments, %" PRId64 ", %" PRId64 ", %" PRId64
             ", [](%s x, %s y) -> %s { return %s; }); }\n",
             stored, sum, lines.outer, lines.length, lines.inner, sum, sum, sum,
             trm_c_apply((trm_fn)params->fn, wide, wide, (const char *[]){"x", "y"}));
  return lines.outer * lines.inner;
}
