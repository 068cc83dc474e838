/* Printing a kernel as C. The loops are scalar, and marked so that the compiler vectorises the
 * innermost. A lane is l. */
#include "backend/cpu/cpu.h"
#include "backend/fusion/printer.h"

enum {
  LANES = 16,           /* Of a reduction along rows. */
  CHUNK = 1024,         /* The most elements in one vector loop, where it can be divided. */
  COLUMN_CHUNK = 256,   /* The same, where each needs an accumulator. */
  SAVED_BYTES = 131072, /* Of stack, for values that a later phase uses again. */
  CACHED_ELEMENTS = 256 * 1024,
  TASK_WORK = 48 * 1024, /* Steps times elements that are worth a task. */
};

static void open_loop(trm_printer *p, int loop) {
  OPEN("for (i64 n%d = 0; n%d < %" PRId64 "; n%d++)", loop, loop, p->nest.size[loop], loop);
}

static void open_lanes(trm_printer *p, const char *start, const char *length) {
  if (!p->kernel->is_serial || p->nest.schedule != TRM_ROWS) trm_print_line(p, "#pragma omp simd");
  OPEN("for (i64 l = 0; l < %s; l++)", length);
  if (start) LINE("const i64 n%d = %s + l;", p->nest.vector, start);
}

static uint64_t vector_bit(const trm_printer *p) { return (uint64_t)1 << p->nest.vector; }

/* Gives whether there are any. `lanes` is 0 for a scalar. */
static bool declare_accumulators(trm_printer *p, int64_t lanes) {
  bool any = false;
  for (int i = 0; i < p->step_count; i++) {
    if (!trm_accumulates(p, i)) continue;
    const trm_step *step = &p->steps[i];
    const char *start = trm_c_literal(step->dtype, trm_identity(step->fn, step->dtype));
    any = true;
    if (!lanes) {
      LINE("%s a%d = %s;", trm_c_type(step->dtype), i, start);
      continue;
    }
    LINE("_Alignas(64) %s a%d[%" PRId64 "];", trm_c_type(step->dtype), i, lanes);
    open_lanes(p, NULL, FORMAT("%" PRId64, lanes));
    LINE("a%d[l] = %s;", i, start);
    trm_close_to(p, p->depth - 1);
  }
  return any;
}

static void open_reduced_loops(trm_printer *p) {
  for (int i = 0; i < p->nest.rank; i++)
    if (p->nest.reduced >> i & 1 && i != p->nest.vector) open_loop(p, i);
}

static void print_unrolled(trm_printer *p) {
  trm_print_invariants(p, vector_bit(p) | p->nest.reduced);
  open_lanes(p, p->start, p->length);
  for (; trm_phase_has_work(p); p->phase++) {
    trm_print_invariants(p, p->nest.reduced);
    declare_accumulators(p, 0);
    for (int64_t tap = 0; tap < p->nest.reduced_count; tap++) {
      trm_open_block(p, "");
      for (int64_t i = p->nest.rank, rest = tap; i--;) {
        if (!(p->nest.reduced >> i & 1)) continue;
        LINE("const i64 n%" PRId64 " = %" PRId64 ";", i, rest % p->nest.size[i]);
        rest /= p->nest.size[i];
      }
      trm_print_element(p, p->depth - 1);
    }
  }
  trm_print_stores(p, false);
}

static void print_columns(trm_printer *p) {
  int depth = p->depth;
  declare_accumulators(p, p->chunk);
  open_reduced_loops(p);
  trm_print_invariants(p, vector_bit(p));
  open_lanes(p, p->start, p->length);
  trm_print_element(p, depth);
  p->phase++;
  open_lanes(p, p->start, p->length);
  trm_print_stores(p, false);
}

static void choose_saved(trm_printer *p) {
  int64_t room = SAVED_BYTES;
  for (int i = 0; i < p->step_count; i++) {
    const trm_step *user = &p->steps[i];
    for (int j = 0; user->kind == TRM_STEP_APPLY && j < user->inputs; j++) {
      int used = user->in[j];
      const trm_step *step = &p->steps[used];
      int64_t bytes = p->nest.reduced_count * (int64_t)TRM_MAX(trm_dtype_size(step->dtype), 4);
      if (!step->inputs || !trm_is_full(p, used) || step->phase == user->phase ||
          p->is_saved[used] || bytes > room)
        continue;
      room -= bytes;
      p->is_saved[used] = true;
      LINE("_Alignas(64) %s s%d[%" PRId64 "];", trm_c_type(step->dtype), used,
           p->nest.reduced_count);
    }
  }
}

static void join_lanes(trm_printer *p) {
  for (int half = LANES / 2; half; half /= 2) {
    open_lanes(p, NULL, FORMAT("%d", half));
    for (int i = 0; i < p->step_count; i++)
      if (trm_accumulates(p, i))
        LINE("a%d[l] = %s;", i,
             trm_combined(&p->steps[i], FORMAT("a%d[l]", i), FORMAT("a%d[l + %d]", i, half)));
    trm_close_to(p, p->depth - 1);
  }
}

static void print_rows(trm_printer *p) {
  int depth = p->depth;
  int64_t length = p->nest.size[p->nest.vector];
  choose_saved(p);
  for (; trm_phase_has_work(p); p->phase++) {
    trm_print_invariants(p, p->nest.reduced);
    bool reduces = declare_accumulators(p, LANES);
    int64_t whole = reduces ? length / LANES * LANES : 0;
    open_reduced_loops(p);
    trm_print_invariants(p, vector_bit(p));
    if (whole) {
      OPEN("for (i64 j = 0; j < %" PRId64 "; j += %d)", whole, LANES);
      open_lanes(p, "j", FORMAT("%d", LANES));
      trm_print_element(p, p->depth - 2);
    }
    if (whole < length) {
      open_lanes(p, FORMAT("%" PRId64, whole), FORMAT("%" PRId64, length - whole));
      trm_print_element(p, p->depth - 1);
    }
    trm_close_to(p, depth);
    if (reduces) join_lanes(p);
  }
  trm_print_stores(p, false);
}

/* Divides the vector loop into equal chunks where it can, and gives their number. */
static int64_t choose_chunk(trm_printer *p) {
  int64_t size = p->nest.size[p->nest.vector];
  int64_t most = p->nest.schedule == TRM_COLUMNS ? COLUMN_CHUNK : CHUNK;
  p->chunk = TRM_MIN(size, most);
  for (int64_t even = most; size > most && even >= most / 4; even -= LANES) {
    if (size % even) continue;
    p->chunk = even;
    break;
  }
  int64_t chunks = (size + p->chunk - 1) / p->chunk;
  p->start = chunks > 1 ? "start" : "0";
  p->length = size % p->chunk ? "length" : FORMAT("%" PRId64, p->chunk);
  if (chunks > 1)
    LINE("const i64 start = o %% %" PRId64 " * %" PRId64 ", rest = %" PRId64
         " - start, length = rest < %" PRId64 " ? rest : %" PRId64 ";",
         chunks, p->chunk, size, p->chunk, p->chunk);
  return chunks;
}

/* The outer loop runs over the loops that are neither reduced nor too short to be worth it. */
static void open_outer_loops(trm_printer *p) {
  const trm_nest *nest = &p->nest;
  trm_kernel *kernel = p->kernel;
  uint64_t inner = nest->reduced | vector_bit(p), nested = 0;
  OPEN("for (i64 o = first; o < first + count; o++)");
  int64_t unit = kernel->head || nest->schedule == TRM_ROWS ? 1 : choose_chunk(p);
  int64_t elements = nest->reduced_count * TRM_MAX(p->chunk, 1);
  int first = 1;
  while (first < nest->rank && inner >> first & 1) first++;
  for (int i = TRM_MIN(nest->rank, TRM_MAX_LOOPS); i-- > 1;) {
    if (inner >> i & 1 || nest->size[i] == 1) continue;
    if (!kernel->head && unit == 1 && i > first && elements * nest->size[i] <= 4 * (int64_t)CHUNK) {
      nested |= (uint64_t)1 << i;
      elements *= nest->size[i];
      continue;
    }
    if (i == first)
      LINE("const i64 n%d = (u64)o / %" PRId64 ";", i, unit);
    else
      LINE("const i64 n%d = (u64)o / %" PRId64 " %% %" PRId64 ";", i, unit, nest->size[i]);
    unit *= nest->size[i];
  }
  kernel->outer_count = unit;
  kernel->equal_parts = 1;
  for (int i = 1; i < nest->rank && !((nest->reduced | nested) >> i & 1); i++)
    if (i != nest->vector)
      kernel->equal_parts *= nest->size[i];
    else if (p->chunk && nest->size[i] % p->chunk == 0)
      kernel->equal_parts *= nest->size[i] / p->chunk;
  for (int i = 0; i < nest->rank; i++)
    if (nested >> i & 1) open_loop(p, i);
}

static bool streams(const trm_printer *p, int index) {
  const trm_step *step = &p->steps[index];
  int64_t strides[TRM_MAX_LOOPS];
  return trm_is_access(step) && !step->indexed.size &&
         trm_nest_strides(&p->nest, step->view, strides) && strides[p->nest.vector] == 1 &&
         p->varies[index] & ~vector_bit(p);
}

/* A head's code waits for large operands, unless they are fetched while the tile is being summed.
 */
static void print_prefetches(trm_printer *p) {
  int depth = p->depth, count = 0, lane = p->nest.vector;
  for (int i = 0; i < p->step_count; i++) count += streams(p, i);
  p->kernel->prefetches = count > 1 && p->kernel->count >= CACHED_ELEMENTS;
  if (!p->kernel->prefetches) return;
  OPEN("if (!tile)");
  OPEN("for (i64 n%d = column; n%d < column + columns; n%d += %d)", lane, lane, lane, LANES);
  for (int i = 0; i < p->step_count; i++)
    if (streams(p, i))
      LINE("__builtin_prefetch(p%d + %s, 0, 2);", i, trm_position(p, p->steps[i].view));
  trm_close_to(p, depth + 1);
  LINE("continue;");
  trm_close_to(p, depth);
}

static void choose_grain(trm_kernel *kernel) {
  int64_t cost = 0;
  for (int i = 0; i < kernel->steps.count; i++) {
    const trm_step *step = &kernel->steps.at[i];
    cost += trm_is_access(step) ? 3 : step->inputs ? trm_function_of(step->fn)->cost : 0;
  }
  int64_t tasks = TRM_MIN(kernel->count * cost / TASK_WORK, 8 * (int64_t)kernel->threads);
  tasks = TRM_MAX(tasks < kernel->threads ? tasks : tasks - tasks % kernel->threads, 1);
  kernel->grain = (kernel->outer_count + tasks - 1) / tasks;
}

void trm_print_kernel_code(trm_text *text, trm_kernel *kernel) {
  trm_printer state = trm_start_printing(text, kernel), *p = &state;
  p->start = "column";
  bool is_fixed = kernel->head && kernel->head->tile_columns;
  p->length = is_fixed ? FORMAT("%" PRId64, kernel->head->tile_columns) : "columns";
  if (p->nest.schedule != TRM_UNROLLED) {
    p->partial = "[l]";
    p->total = p->nest.schedule == TRM_COLUMNS ? "[l]" : "[0]";
  }
  open_outer_loops(p);
  if (kernel->head) print_prefetches(p);
  if (p->nest.schedule == TRM_ROWS)
    print_rows(p);
  else if (p->nest.schedule == TRM_COLUMNS)
    print_columns(p);
  else
    print_unrolled(p);
  trm_close_to(p, 0);
  choose_grain(kernel);
}
