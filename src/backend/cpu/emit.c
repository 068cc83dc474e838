/* Printing a kernel as C. The loops are scalar, and marked so that the compiler vectorises the
 * innermost. A lane is l. */
#include "backend/cpu/cpu.h"
#include "backend/fusion/printer.h"

enum {
  LANES = 16,           /* Of a reduction along rows. */
  CHUNK = 1024,         /* The most elements in one vector loop, where it can be divided. */
  COLUMN_CHUNK = 256,   /* The same, where each needs an accumulator. */
  SAVED_BYTES = 131072, /* Of stack, for values that a later phase uses again. */
  ENOUGH_JAMMED = 4,    /* Windows side by side. Where that does not divide a row, up to... */
  MOST_JAMMED = 7,      /* ...this. */
  OWNERS = 64,          /* Classes of a scatter's indices, for threads to share. */
  LOOKAHEAD = 64,       /* The most rows of a table that are fetched at once. */
  MASKED_COST = 16,     /* Of a function, at which one masked vector beats a few scalars. */
  SHORTEST_CHUNK = 64,  /* That is better than a loop whose length is symbolic. */
};

static void open_loop(trm_printer *p, int loop) {
  OPEN("for (i64 n%d = 0; n%d < %s; n%d++)", loop, loop, trm_c_size(p, p->nest.size[loop]), loop);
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
      LINE("%s a%d%s = %s;", trm_c_type(step->dtype), i, p->partial, start);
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

/* Opens a block for one iteration of the reduced loops. */
static void open_tap(trm_printer *p, int64_t tap) {
  trm_open_block(p, "");
  for (int64_t i = p->nest.rank, rest = tap; i--;) {
    if (!(p->nest.reduced >> i & 1)) continue;
    LINE("const i64 n%" PRId64 " = %" PRId64 ";", i, rest % p->nest.size[i]);
    rest /= p->nest.size[i];
  }
}

static void print_taps(trm_printer *p) {
  for (p->phase = 0; trm_phase_has_work(p); p->phase++) {
    trm_print_invariants(p, p->nest.reduced);
    declare_accumulators(p, 0);
    for (int64_t tap = 0; tap < p->nest.reduced_count; tap++) {
      open_tap(p, tap);
      trm_print_element(p, p->depth - 1);
    }
  }
}

static bool is_store(const trm_printer *p, int index) {
  return p->steps[index].kind == TRM_STEP_STORE;
}

/* Each window has accumulators of its own. */
static void turn_to_window(trm_printer *p, int window) {
  p->partial = p->total = FORMAT("_%d", window);
}

static void open_window(trm_printer *p, int window) {
  turn_to_window(p, window);
  trm_open_block(p, "");
  LINE("const i64 n%d = %d;", p->jammed, window);
}

/* Neighbouring windows share weights and pixels. No store comes between their loads, so that the
 * compiler makes each once. They take each tap together, so that no sum waits for its last step and
 * a weight needs its register only briefly. */
static void print_jammed(trm_printer *p) {
  int depth = p->depth, count = (int)p->nest.size[p->jammed];
  for (p->phase = 0; trm_phase_has_work(p); p->phase++) {
    for (int j = 0; j < count; j++) {
      turn_to_window(p, j);
      declare_accumulators(p, 0);
    }
    for (int64_t tap = 0; tap < p->nest.reduced_count; tap++) {
      open_tap(p, tap);
      for (int j = 0; j < count; j++) {
        open_window(p, j);
        trm_print_element(p, depth + 1);
      }
      trm_close_to(p, depth);
    }
  }
  for (int i = 0; i < p->step_count; i++)
    for (int j = 0; is_store(p, i) && j < count; j++)
      LINE("%s r%d_%d;", trm_c_type(p->steps[i].dtype), i, j);
  for (int turn = 0; turn < 2 * count; turn++) {
    int j = turn % count;
    open_window(p, j);
    for (int i = 0; i < p->step_count; i++) {
      if (!is_store(p, i)) continue;
      if (turn < count)
        LINE("r%d_%d = %s;", i, j, trm_value(p, p->steps[i].in[0]));
      else
        LINE("p%d[%s] = r%d_%d;", i, trm_position(p, p->steps[i].view), i, j);
    }
    trm_close_to(p, depth);
  }
}

static uint64_t jammed_bit(const trm_printer *p) {
  return p->jammed ? (uint64_t)1 << p->jammed : 0;
}

static int costliest_step(const trm_printer *p) {
  int most = 0;
  for (int i = 0; i < p->step_count; i++)
    if (p->steps[i].kind == TRM_STEP_APPLY)
      most = TRM_MAX(most, trm_function_of(p->steps[i].fn)->cost);
  return most;
}

/* Whether the vector loop is one that the compiler would do, in part, an element at a time. */
static bool is_short_and_costly(const trm_printer *p) {
  trm_size length = p->nest.size[p->nest.vector];
  return !trm_is_symbolic(length) && length < LANES && length & (length - 1) &&
         costliest_step(p) >= MASKED_COST;
}

static void print_unrolled(trm_printer *p) {
  trm_print_invariants(p, vector_bit(p) | jammed_bit(p) | p->nest.reduced);
  bool is_masked = is_short_and_costly(p);
  open_lanes(p, p->start, is_masked ? FORMAT("TRM_MASKED_LENGTH(%s)", p->length) : p->length);
  if (is_masked) OPEN("if ((i32)l < (i32)%s)", p->length);
  if (p->jammed) {
    print_jammed(p);
    return;
  }
  print_taps(p);
  trm_print_stores(p, false);
}

/* Takes a few iterations off the last outer loop, if every one would load the same weights. */
static void choose_jammed(trm_printer *p) {
  trm_nest *nest = &p->nest;
  int loop = nest->vector - 1;
  while (loop > 0 && nest->reduced >> loop & 1) loop--;
  if (nest->schedule != TRM_UNROLLED || !nest->reduced || loop < 1 || nest->rank == TRM_MAX_LOOPS)
    return;
  bool has_weights = false;
  for (int i = 0; i < p->step_count; i++) {
    if (is_store(p, i) && (trm_is_full(p, i) || p->steps[i].fn != TRM_SET)) return;
    has_weights |= p->steps[i].kind == TRM_STEP_LOAD && trm_is_full(p, i) &&
                   p->varies[i] & vector_bit(p) && !(p->varies[i] >> loop & 1);
  }
  int64_t count = 1;
  for (int64_t i = 2; i <= MOST_JAMMED && count < ENOUGH_JAMMED; i++)
    if (trm_size_divides(i, nest->size[loop], NULL)) count = i;
  if (!has_weights || count == 1) return;
  trm_split_loop(nest, loop, count);
  p->jammed = loop + 1;
  trm_find_variation(p->kernel, nest, p->varies);
}

/* Whether the step gathers or scatters whole rows of the vector loop, of a cache line or more. */
static bool moves_rows(const trm_printer *p, int index) {
  const trm_step *step = &p->steps[index];
  int64_t strides[TRM_MAX_LOOPS];
  return p->nest.schedule == TRM_COLUMNS && step->indexed.size &&
         !(p->varies[step->in[step->inputs - 1]] & vector_bit(p)) &&
         trm_nest_strides(&p->nest, step->view, strides) && strides[p->nest.vector] == 1 &&
         trm_hint(p->nest.size[p->nest.vector]) * (int64_t)trm_dtype_size(step->dtype) >=
             TRM_CACHE_LINE;
}

/* A sum of scattered rows would wait for each in turn. */
static void fetch_rows(trm_printer *p, int index) {
  const trm_step *step = &p->steps[index];
  int depth = p->depth, lane = p->nest.vector;
  open_reduced_loops(p);
  const char *row = trm_value(p, step->in[0]);
  LINE("for (i64 n%d = %s; n%d < %s + %s; n%d += %zu)", lane, p->start, lane, p->start, p->length,
       lane, TRM_CACHE_LINE / trm_dtype_size(step->dtype));
  LINE("  __builtin_prefetch(p%d + %s + %s * %s, 0, 2);", index, trm_position(p, step->view), row,
       trm_c_size(p, step->indexed.stride));
  trm_close_to(p, depth);
}

static void print_columns(trm_printer *p) {
  int depth = p->depth;
  for (int i = 0; i < p->step_count; i++)
    if (p->steps[i].kind == TRM_STEP_LOAD && moves_rows(p, i) && p->nest.reduced_count <= LOOKAHEAD)
      fetch_rows(p, i);
  declare_accumulators(p, p->chunk);
  open_reduced_loops(p);
  if (p->kernel->has_owners) {
    const trm_step *store = &p->steps[p->step_count - 1];
    const char *index = trm_value(p, store->in[1]);
    LINE("if ((u64)(%s + (%s < 0 ? %s : 0)) %% %d - first_owner >= owners) continue;", index, index,
         trm_c_size(p, store->indexed.size), OWNERS);
  }
  trm_print_invariants(p, vector_bit(p));
  open_lanes(p, p->start, p->length);
  trm_print_element(p, depth);
  p->phase++;
  open_lanes(p, p->start, p->length);
  trm_print_stores(p, false);
}

static void choose_saved(trm_printer *p) {
  int64_t each = 0; /* Bytes for an element, in all the arrays so far. */
  for (int i = 0; i < p->step_count; i++) {
    const trm_step *user = &p->steps[i];
    for (int j = 0; user->kind == TRM_STEP_APPLY && j < user->inputs; j++) {
      int used = user->in[j];
      const trm_step *step = &p->steps[used];
      int64_t more = each + (int64_t)TRM_MAX(trm_dtype_size(step->dtype), 4);
      if (!step->inputs || !trm_is_full(p, used) || step->phase == user->phase ||
          p->is_saved[used] || trm_hint(p->nest.reduced_count) > SAVED_BYTES / more)
        continue;
      trm_size_le(p->nest.reduced_count, SAVED_BYTES / more); /* Longer rows need a variant. */
      each = more;
      p->is_saved[used] = true;
      LINE("_Alignas(64) %s s%d[%s];", trm_c_type(step->dtype), used,
           trm_c_size(p, p->nest.reduced_count));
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

/* The compiler would do most of a short loop of unknown length one element at a time. A whole
 * vector under a condition becomes masked instructions. */
static void print_rest(trm_printer *p, trm_size start, trm_size count, bool is_short) {
  int depth = p->depth;
  if (is_short && trm_is_symbolic(count) && !p->kernel->is_serial) {
    OPEN("if (%s)", trm_c_size(p, count));
    open_lanes(p, trm_c_size(p, start), FORMAT("%d", LANES));
    OPEN("if ((i32)l < (i32)%s)", trm_c_size(p, count));
  } else {
    open_lanes(p, trm_c_size(p, start), trm_c_size(p, count));
  }
  trm_print_element(p, depth);
}

static void print_rows(trm_printer *p) {
  int depth = p->depth;
  int64_t length = p->nest.size[p->nest.vector];
  choose_saved(p);
  for (; trm_phase_has_work(p); p->phase++) {
    trm_print_invariants(p, p->nest.reduced);
    bool reduces = declare_accumulators(p, LANES);
    trm_size whole = reduces ? trm_size_mul(trm_size_div(length, LANES), LANES) : 0;
    open_reduced_loops(p);
    trm_print_invariants(p, vector_bit(p));
    if (whole) {
      OPEN("for (i64 j = 0; j < %s; j += %d)", trm_c_size(p, whole), LANES);
      open_lanes(p, "j", FORMAT("%d", LANES));
      trm_print_element(p, p->depth - 2);
    }
    if (whole != length) print_rest(p, whole, trm_size_sub(length, whole), reduces);
    trm_close_to(p, depth);
    if (reduces) join_lanes(p);
  }
  trm_print_stores(p, false);
}

/* Divides the vector loop into equal chunks where it can, and gives their number. */
static trm_size choose_chunk(trm_printer *p) {
  trm_size size = p->nest.size[p->nest.vector];
  int64_t most = p->nest.schedule == TRM_COLUMNS ? COLUMN_CHUNK : CHUNK;
  int64_t least = trm_is_symbolic(size) ? SHORTEST_CHUNK : most / 4;
  p->chunk = TRM_MIN(size, most);
  for (int64_t even = most; size > most && even >= least; even -= LANES) {
    if (!trm_size_divides(even, size, NULL)) continue;
    p->chunk = even;
    break;
  }
  trm_size chunks = trm_size_ceil_div(size, p->chunk);
  p->start = chunks > 1 ? "start" : "0";
  p->length = trm_size_divides(p->chunk, size, NULL) ? FORMAT("%" PRId64, p->chunk) : "length";
  if (chunks > 1)
    LINE("const i64 start = (u64)o %% %s * %" PRId64 ", rest = %s - start, length = rest < %" PRId64
         " ? rest : %" PRId64 ";",
         trm_c_size(p, chunks), p->chunk, trm_c_size(p, size), p->chunk, p->chunk);
  return chunks;
}

/* The outer loop runs over the loops that are neither reduced nor too short to be worth it. */
static void open_outer_loops(trm_printer *p) {
  const trm_nest *nest = &p->nest;
  trm_kernel *kernel = p->kernel;
  uint64_t inner = nest->reduced | vector_bit(p) | jammed_bit(p), nested = 0;
  OPEN("for (i64 o = first; o < first + count; o++)");
  int64_t unit = kernel->head || nest->schedule == TRM_ROWS ? 1 : choose_chunk(p);
  trm_size elements = trm_size_mul(nest->reduced_count, TRM_MAX(p->chunk, 1));
  int first = 1;
  while (first < nest->rank && inner >> first & 1) first++;
  for (int i = TRM_MIN(nest->rank, TRM_MAX_LOOPS); i-- > 1;) {
    if (inner >> i & 1 || nest->size[i] == 1) continue;
    if (!kernel->head && unit == 1 && i > first &&
        trm_size_mul(elements, nest->size[i]) <= 4 * (int64_t)CHUNK) {
      nested |= (uint64_t)1 << i;
      elements *= nest->size[i];
      continue;
    }
    if (i == first)
      LINE("const i64 n%d = (u64)o / %s;", i, trm_c_size(p, unit));
    else
      LINE("const i64 n%d = (u64)o / %s %% %s;", i, trm_c_size(p, unit),
           trm_c_size(p, nest->size[i]));
    unit = trm_size_mul(unit, nest->size[i]);
  }
  kernel->outer_count = unit;
  kernel->equal_parts = 1;
  for (int i = 1; i < nest->rank && !((nest->reduced | nested | jammed_bit(p)) >> i & 1); i++) {
    trm_size parts = nest->size[i];
    if (i != nest->vector || trm_size_divides(p->chunk, nest->size[i], &parts))
      kernel->equal_parts = trm_size_mul(kernel->equal_parts, parts);
  }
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
  p->kernel->can_prefetch = count > 1 && trm_overflows_cache(p->kernel->count);
  if (!p->kernel->can_prefetch) return;
  OPEN("if (!tile)");
  for (int i = 0; i < p->step_count; i++) {
    if (!streams(p, i)) continue;
    LINE("for (i64 n%d = column; n%d < column + columns; n%d += %zu)", lane, lane, lane,
         TRM_CACHE_LINE / trm_dtype_size(p->steps[i].dtype));
    LINE("  __builtin_prefetch(p%d + %s, 0, 2);", i, trm_position(p, p->steps[i].view));
  }
  LINE("continue;");
  trm_close_to(p, depth);
}

static int64_t cost_of_element(const trm_kernel *kernel) {
  int64_t cost = 0;
  for (int i = 0; i < kernel->steps.count; i++) {
    const trm_step *step = &kernel->steps.at[i];
    cost += trm_is_access(step) ? 3 : step->inputs ? trm_function_of(step->fn)->cost : 0;
  }
  return cost;
}

/* Which sizes the loops read is known only once they are printed. */
static void declare_sizes(trm_printer *p) {
  int addresses = 0;
  for (int i = 0; i < p->step_count; i++) addresses += trm_is_access(&p->steps[i]);
  for (int i = 0; i < p->kernel->sizes.count; i++)
    LINE("const i64 z%d = ((const i64 *)arguments[%d])[%d];", i, addresses, i);
}

void trm_print_kernel_code(trm_text *text, trm_kernel *kernel, trm_arena *arena) {
  trm_printer state = trm_start_printing(text, kernel), *p = &state;
  trm_text loops = {.arena = trm_scratch()};
  p->text = &loops;
  p->arena = arena;
  p->start = "column";
  bool is_fixed = kernel->head && kernel->head->tile_columns;
  p->length = is_fixed ? FORMAT("%" PRId64, kernel->head->tile_columns) : "columns";
  if (p->nest.schedule != TRM_UNROLLED) {
    p->partial = "[l]";
    p->total = p->nest.schedule == TRM_COLUMNS ? "[l]" : "[0]";
  }
  choose_jammed(p);
  open_outer_loops(p);
  /* Rows that a scatter adds up keep their order if each index has one owner. */
  kernel->has_owners = kernel->is_serial && moves_rows(p, p->step_count - 1) &&
                       trm_hint(kernel->outer_count) < OWNERS / 4;
  const char *outer_count = kernel->has_owners ? trm_c_size(p, kernel->outer_count) : NULL;
  if (kernel->head) print_prefetches(p);
  if (p->nest.schedule == TRM_ROWS)
    print_rows(p);
  else if (p->nest.schedule == TRM_COLUMNS)
    print_columns(p);
  else
    print_unrolled(p);
  trm_close_to(p, 1);
  p->text = text;
  declare_sizes(p);
  if (kernel->has_owners) {
    LINE("const u64 first_owner = first, owners = count;");
    LINE("first = 0, count = %s;", outer_count);
    kernel->outer_count = OWNERS;
  }
  trm_append(text, "%s", loops.chars);
  trm_close_to(p, 0);
  kernel->cost = cost_of_element(kernel);
}
