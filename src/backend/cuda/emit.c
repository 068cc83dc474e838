/* Printing a kernel as CUDA C++. Each combination of the loops that are not reduced is a row. Some
 * lanes, which are threads, share the reduced loops of a row. */
#include "backend/cuda/cuda.h"
#include "backend/fusion/printer.h"
#include "ops/primitive/range.h"

enum { WARP = 32, SHORT_REDUCTION = 16, VECTOR = 4 };

typedef struct {
  int64_t rows, lanes;
  int64_t stride; /* Between the threads of a row's lanes. */
} sharing;

static int64_t power_of_two(int64_t least, int64_t most) {
  int64_t power = 1;
  while (power < least && power < most) power *= 2;
  return power;
}

/* Neighbouring threads read neighbouring memory: along the rows if those are dense, or else across
 * them. Each lane gets at least so many elements. */
static sharing share_out(int64_t rows, int64_t length, bool are_dense, int64_t least) {
  if (length <= SHORT_REDUCTION) return (sharing){rows, 1, 1};
  if (are_dense) {
    int64_t most = rows * WARP < TRM_ENOUGH_THREADS ? TRM_GPU_BLOCK : WARP;
    return (sharing){rows, power_of_two(length / least, most), 1};
  }
  int64_t stride = power_of_two(rows, WARP);
  return (sharing){
      rows, rows < TRM_ENOUGH_THREADS ? power_of_two(length / least, TRM_GPU_BLOCK / stride) : 1,
      stride};
}

static int64_t threads_for(sharing s) {
  return trm_ceil_div(s.rows, s.stride) * s.stride * s.lanes;
}

static bool ends_reduced(const trm_printer *p) { return p->nest.reduced >> (p->nest.rank - 1) & 1; }

static void print_counters(trm_printer *p, const char *flat, bool reduced) {
  for (int64_t i = p->nest.rank - 1, unit = 1; i > 0; i--) {
    if ((p->nest.reduced >> i & 1) != reduced) continue;
    LINE("const index n%" PRId64 " = %s / %" PRId64 "U %% %" PRId64 "U;", i, flat, unit,
         p->nest.size[i]);
    unit *= p->nest.size[i];
  }
}

static void print_phase(trm_printer *p, sharing s) {
  bool is_shared = s.lanes > 1;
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

static int64_t print_rows(trm_printer *p, sharing s) {
  LINE("const natural thread = trm_thread(), lane = thread / %" PRId64 "U %% %" PRId64 "U;",
       s.stride, s.lanes);
  LINE("const natural row = thread / %" PRId64 "U * %" PRId64 "U + thread %% %" PRId64 "U;",
       s.stride * s.lanes, s.stride, s.stride);
  LINE("const bool is_live = row < %" PRId64 "U;", s.rows);
  print_counters(p, "row", false);
  for (; trm_phase_has_work(p); p->phase++) print_phase(p, s);
  /* A row's result may take the place of what its other lanes still read. */
  if (s.lanes > 1) LINE("__syncthreads();");
  OPEN("if (is_live && !lane)");
  trm_print_stores(p, false);
  return threads_for(s);
}

/* A scatter with a thread for each element. That of the first of some equal indices stores them
 * all. */
static int64_t print_runs(trm_printer *p, int64_t rows, int64_t length) {
  const trm_step *store = &p->steps[p->step_count - 1];
  int depth = p->depth;
  LINE("const natural thread = trm_thread();");
  LINE("if (thread >= %" PRId64 "U) return;", rows * length);
  LINE("const natural %1$s = thread %% %3$" PRId64 "U, %2$s = thread / %3$" PRId64 "U;",
       ends_reduced(p) ? "first" : "row", ends_reduced(p) ? "row" : "first",
       ends_reduced(p) ? length : rows);
  print_counters(p, "row", false);
  OPEN("const auto index_at = [&](natural r) -> i64");
  print_counters(p, "r", true);
  const char *index = trm_value(p, store->in[1]);
  LINE("return %s;", index);
  trm_close_to(p, depth);
  LINE(";");
  LINE("const i64 own = index_at(first);");
  LINE("if ((u64)own >= %" PRId64 "U || (first && index_at(first - 1) == own)) return;",
       store->indexed.size);
  OPEN("for (natural r = first; r < %" PRId64 "U && index_at(r) == own; r++)", length);
  print_counters(p, "r", true);
  trm_print_element(p, depth);
  return rows * length;
}

/* Whether the step loads or stores aligned vectors along the last loop. */
static bool takes_vectors(const trm_printer *p, const trm_step *step) {
  int64_t strides[TRM_MAX_LOOPS];
  int last = p->nest.rank - 1;
  if (!trm_is_access(step) || step->indexed.size ||
      (step->kind == TRM_STEP_STORE && step->fn != TRM_SET) ||
      !trm_nest_strides(&p->nest, step->view, strides) || strides[last] != 1)
    return false;
  int64_t bits = step->view->offset | p->nest.size[last];
  for (int i = 0; i < last; i++) bits |= strides[i];
  return bits % VECTOR == 0;
}

static void print_vector_moves(trm_printer *p, trm_step_kind kind, const char *format) {
  for (int i = 0; i < p->step_count; i++) {
    const trm_step *step = &p->steps[i];
    if (step->kind == kind && takes_vectors(p, step))
      LINE(format, i, trm_c_stored_type(step->dtype), trm_position(p, step->view));
  }
}

/* A kernel with no reduction, on VECTOR elements a thread. Inside their loop, pi stands for one
 * element of the vector qi. */
static int64_t print_vectors(trm_printer *p) {
  int depth = p->depth, last = p->nest.rank - 1;
  LINE("const natural row = trm_thread() * %d;", VECTOR);
  LINE("if (row >= %" PRId64 "U) return;", p->kernel->count);
  print_counters(p, "row", false);
  print_vector_moves(p, TRM_STEP_LOAD,
                     "trm_vector<%2$s> q%1$d = *(const trm_vector<%2$s> *)(p%1$d + %3$s);");
  print_vector_moves(p, TRM_STEP_STORE, "trm_vector<%2$s> q%1$d;");
  LINE("const index start = n%d;", last);
  LINE("#pragma unroll");
  OPEN("for (int k = 0; k < %d; k++)", VECTOR);
  LINE("const index n%d = start + k;", last);
  for (int i = 0; i < p->step_count; i++)
    if (takes_vectors(p, &p->steps[i]))
      LINE("const trm_element<%s> p%d{q%d.at[k]};", trm_c_stored_type(p->steps[i].dtype), i, i);
  trm_print_stores(p, false);
  trm_close_to(p, depth);
  print_vector_moves(p, TRM_STEP_STORE, "*(trm_vector<%2$s> *)(p%1$d + %3$s) = q%1$d;");
  return p->kernel->count / VECTOR;
}

static int64_t print_body(trm_printer *p) {
  enum { LEAST_TERMS = 4 };
  int64_t length = p->nest.reduced_count, rows = p->kernel->count / length;
  if (p->kernel->is_serial)
    return p->steps[p->step_count - 1].indexed.size && trm_scatters_by_runs(rows, length)
               ? print_runs(p, rows, length)
               : print_rows(p, (sharing){rows, 1, 1});
  for (int i = 0; !p->kernel->reduction && i < p->step_count; i++)
    if (takes_vectors(p, &p->steps[i])) return print_vectors(p);
  return print_rows(p, share_out(rows, length, ends_reduced(p), LEAST_TERMS));
}

static int64_t print_fused(trm_text *text, const trm_op *op, trm_kernel *kernel) {
  trm_printer state = trm_start_printing(text, kernel), *p = &state;
  int bits =
      kernel->count > INT32_MAX / 4 || is_large(op->inputs) || is_large(op->outputs) ? 64 : 32;
  LINE("typedef i%d index;", bits);
  LINE("typedef u%d natural;", bits);
  int64_t threads = print_body(p);
  trm_close_to(p, 0);
  return threads;
}

static int64_t print_merge(trm_text *text, const trm_op *op) {
  const trm_merge_params *params = op->params;
  const trm_type *keys = &op->inputs.at[0]->type;
  trm_append(text, "{ trm_merge<%s, %d>(arguments, %" PRId64 ", %" PRId64 ", %" PRId64 ", %d); }\n",
             trm_c_type(keys->dtype), TRM_MERGED_RUNS, trm_type_elements(keys),
             keys->dims[keys->rank - 1], params->run_length, params->is_descending ? -1 : 1);
  return trm_type_elements(keys);
}

static int64_t print_scan(trm_text *text, const trm_op *op) {
  enum { LEAST_TERMS = 16 };
  const trm_axis_params *params = op->params;
  const trm_type *type = &op->outputs.at[0]->type;
  trm_lines lines = trm_lines_along(type, params->axis);
  sharing s = share_out(lines.outer * lines.inner, lines.length, lines.inner == 1, LEAST_TERMS);
  trm_dtype wide = trm_is_float(type->dtype) ? TRM_FLOAT64 : type->dtype;
  const char *sum = trm_c_type(wide);
  trm_append(text,
             "{ trm_scan<%s, %s, %" PRId64 ", %" PRId64 ">(arguments, %" PRId64 ", %" PRId64
             ", %" PRId64 ", [](%s x, %s y) -> %s { return %s; }); }\n",
             trm_c_stored_type(type->dtype), sum, s.lanes, s.stride, s.rows, lines.length,
             lines.inner, sum, sum, sum,
             trm_c_apply((trm_fn)params->fn, wide, wide, (const char *[]){"x", "y"}));
  return threads_for(s);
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
  if (op->def == &trm_merge_def) return print_merge(text, op);
  if (op->def == &trm_scan_def) return print_scan(text, op);
  if (op->def != &trm_border_def || !op->inputs.count) return 0;
  const trm_type *type = &op->outputs.at[0]->type;
  trm_append(text, "{ trm_fill<%s>(arguments, %" PRId64 "); }\n", trm_c_stored_type(type->dtype),
             trm_type_elements(type));
  return trm_type_elements(type);
}
