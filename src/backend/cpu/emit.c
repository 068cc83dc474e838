/* Printing a kernel as C. The loops are scalar, and marked so that the compiler vectorises the
 * innermost. Step i is the variable vi, loop i counts with ii, and a lane is l. */
#include <inttypes.h>

#include "backend/cpu/expression.h"
#include "backend/cpu/kernel.h"

#define FORMAT(...) trm_format(trm_scratch(), __VA_ARGS__)
#define LINE(...) line(p, FORMAT(__VA_ARGS__))
#define OPEN(...) open_block(p, FORMAT(__VA_ARGS__))

enum {
  LANES = 16,            /* Of a reduction along rows. */
  CHUNK = 1024,          /* The most elements in one vector loop, where it can be divided. */
  COLUMN_CHUNK = 256,    /* The same, where each needs an accumulator. */
  SAVED_BYTES = 131072,  /* Of stack, for values that a later phase uses again. */
  TASK_WORK = 48 * 1024, /* Steps times elements that are worth a task. */
};

typedef struct {
  trm_text *text;
  trm_kernel *kernel;
  const trm_step *steps;
  int step_count;
  trm_nest nest;
  uint64_t *varies;
  int *defined_at; /* The depth of the block that holds the step's variable, or 0. */
  bool *is_saved;
  int depth, phase;
  int64_t chunk;
  const char *start, *length; /* Of the vector loop. */
} printer;

static void line(printer *p, const char *code) {
  trm_append(p->text, "%*s%s\n", 2 * p->depth, "", code);
}

static void open_block(printer *p, const char *header) {
  LINE("%s%s{", header, *header ? " " : "");
  p->depth++;
}

static void close_to(printer *p, int depth) {
  for (int i = 0; i < p->step_count; i++)
    if (p->defined_at[i] > depth) p->defined_at[i] = 0;
  while (p->depth > depth) {
    p->depth--;
    line(p, "}");
  }
}

static void open_loop(printer *p, int loop) {
  OPEN("for (i64 i%d = 0; i%d < %" PRId64 "; i%d++)", loop, loop, p->nest.size[loop], loop);
}

static void open_lanes(printer *p, const char *start, const char *length) {
  if (!p->kernel->is_serial || p->nest.schedule != TRM_ROWS) line(p, "#pragma omp simd");
  OPEN("for (i64 l = 0; l < %s; l++)", length);
  if (start) LINE("const i64 i%d = %s + l;", p->nest.vector, start);
}

static uint64_t vector_bit(const printer *p) { return (uint64_t)1 << p->nest.vector; }

static const char *dot(const printer *p, const int64_t *strides) {
  trm_text text = {.arena = trm_scratch()};
  for (int i = 0; i < p->nest.rank; i++)
    if (strides[i] && p->nest.size[i] > 1)
      trm_append(&text, "%si%d * %" PRId64, text.length ? " + " : "", i, strides[i]);
  return text.length ? text.chars : "0";
}

/* Without the view's offset. */
static const char *position(const printer *p, const trm_view *view) {
  int64_t strides[TRM_MAX_LOOPS], unit = 1;
  if (trm_nest_strides(&p->nest, view, strides)) return dot(p, strides);
  trm_text text = {.arena = trm_scratch()};
  for (int64_t i = view->rank; i--; unit *= view->run[i].size)
    trm_append(&text, "(%s) / %" PRId64 " %% %" PRId64 " * %" PRId64 "%s", dot(p, p->nest.unit),
               unit, view->run[i].size, view->run[i].stride, i ? " + " : "");
  return text.chars;
}

static const char *saved_place(const printer *p, int step) {
  int64_t strides[TRM_MAX_LOOPS] = {0}, unit = 1;
  for (int i = p->nest.rank; i--;) {
    if (!(p->nest.reduced >> i & 1)) continue;
    strides[i] = unit;
    unit *= p->nest.size[i];
  }
  return FORMAT("s%d[%s]", step, dot(p, strides));
}

static const char *value(printer *p, int index);

/* Declares xi, the index counted from the front, and oki, whether it is in range. */
static const char *indexed_place(printer *p, int index) {
  const trm_step *step = &p->steps[index];
  const char *raw = value(p, step->in[step->inputs - 1]);
  LINE("const i64 x%d = %s < 0 ? %s + %" PRId64 "L : %s, ok%d = (u64)x%d < %" PRId64 "U;", index,
       raw, raw, step->indexed.size, raw, index, index, step->indexed.size);
  return FORMAT("p%d[%s + (ok%d ? x%d : 0) * %" PRId64 "]", index, position(p, step->view), index,
                index, step->indexed.stride);
}

static const char *load(printer *p, int index) {
  const trm_step *step = &p->steps[index];
  const char *truth = step->dtype == TRM_BOOL ? " != 0" : "";
  if (!step->inputs) return FORMAT("p%d[%s]%s", index, position(p, step->view), truth);
  const char *place = indexed_place(p, index);
  LINE("const %s g%d = %s%s;", trm_c_type(step->dtype), index, place, truth);
  return FORMAT("ok%d ? g%d : 0", index, index);
}

static const char *expression(printer *p, int index) {
  const trm_step *step = &p->steps[index];
  const char *operands[3];
  if (p->is_saved[index] && p->phase > step->phase) return saved_place(p, index);
  switch (step->kind) {
  case TRM_STEP_LITERAL: return trm_c_literal(step->dtype, step->literal);
  case TRM_STEP_POSITION:
    return FORMAT("%" PRId64 " + %s", step->view->offset, position(p, step->view));
  case TRM_STEP_TILE: return "tile[(o - first) * tile_stride + l]";
  case TRM_STEP_LOAD: return load(p, index);
  case TRM_STEP_REDUCE:
    return FORMAT("a%d[%s]", index, p->nest.schedule == TRM_COLUMNS ? "l" : "0");
  default:
    for (int i = 0; i < step->inputs; i++) operands[i] = value(p, step->in[i]);
    return trm_c_apply(step->fn, p->steps[step->in[step->inputs - 1]].dtype, step->dtype, operands);
  }
}

/* The step's variable, which it declares if the block has none. */
static const char *value(printer *p, int index) {
  const trm_step *step = &p->steps[index];
  if (step->kind == TRM_STEP_REDUCE && p->nest.schedule == TRM_UNROLLED)
    return FORMAT("a%d", index);
  if (!p->defined_at[index]) {
    const char *code = expression(p, index);
    LINE("const %s v%d = %s;", trm_c_type(step->dtype), index, code);
    p->defined_at[index] = p->depth;
  }
  return FORMAT("v%d", index);
}

static bool is_full(const printer *p, int index) { return p->varies[index] & p->nest.reduced; }

/* Declares here the values that are known by now and do not change along `loops`. */
static void hoist(printer *p, uint64_t loops) {
  for (int i = 0; i < p->step_count; i++)
    if (p->steps[i].kind != TRM_STEP_STORE && p->steps[i].phase <= p->phase &&
        !(p->varies[i] & loops))
      value(p, i);
}

static bool accumulates(const printer *p, int index) {
  return p->steps[index].kind == TRM_STEP_REDUCE && p->steps[index].phase == p->phase + 1;
}

static const char *combined(const trm_step *step, const char *old, const char *new) {
  return trm_c_apply(step->fn, step->dtype, step->dtype, (const char *[]){old, new});
}

static void accumulate(printer *p, int index) {
  const trm_step *step = &p->steps[index], *term = &p->steps[step->in[0]];
  const char *total = FORMAT("a%d%s", index, p->nest.schedule == TRM_UNROLLED ? "" : "[l]");
  if (step->fn == TRM_ADD && step->dtype == TRM_FLOAT32 && term->kind == TRM_STEP_APPLY &&
      term->fn == TRM_MUL) {
    const char *x = value(p, term->in[0]), *y = value(p, term->in[1]);
    LINE("%s = trm_fma(%s, %s, %s);", total, x, y, total);
  } else {
    const char *x = value(p, step->in[0]);
    LINE("%s = %s;", total, combined(step, total, x));
  }
}

static void store(printer *p, int index) {
  const trm_step *step = &p->steps[index];
  const char *x = value(p, step->in[0]);
  if (step->inputs > 1) {
    const char *place = indexed_place(p, index);
    LINE("if (ok%d) %s = %s;", index, place, combined(step, place, x));
  } else {
    const char *place = FORMAT("p%d[%s]", index, position(p, step->view));
    LINE("%s = %s;", place, combined(step, place, x));
  }
}

/* Inside the reduced loops: those of this phase. After them: all the rest. */
static bool is_due(const printer *p, int index, bool inside) {
  const trm_step *step = &p->steps[index];
  return step->kind == TRM_STEP_STORE && is_full(p, index) == inside &&
         (!inside || step->phase == p->phase);
}

/* All loads come first, since an output may be in the buffer of an input. */
static void print_stores(printer *p, bool inside) {
  for (int i = 0; i < p->step_count; i++)
    if (is_due(p, i, inside)) value(p, p->steps[i].in[0]);
  for (int i = 0; i < p->step_count; i++)
    if (is_due(p, i, inside)) store(p, i);
}

/* Prints the work of this phase for one element, and closes the blocks above `depth`. */
static void print_element(printer *p, int depth) {
  for (int i = 0; i < p->step_count; i++) {
    if (accumulates(p, i)) accumulate(p, i);
    if (!p->is_saved[i] || p->steps[i].phase != p->phase) continue;
    const char *x = value(p, i);
    LINE("%s = %s;", saved_place(p, i), x);
  }
  print_stores(p, true);
  close_to(p, depth);
}

/* Gives whether there are any. `lanes` is 0 for a scalar. */
static bool declare_accumulators(printer *p, int64_t lanes) {
  bool any = false;
  for (int i = 0; i < p->step_count; i++) {
    if (!accumulates(p, i)) continue;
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
    close_to(p, p->depth - 1);
  }
  return any;
}

static bool phase_has_work(const printer *p) {
  for (int i = 0; i < p->step_count; i++)
    if (accumulates(p, i) || is_due(p, i, true)) return true;
  return false;
}

static void open_reduced_loops(printer *p) {
  for (int i = 0; i < p->nest.rank; i++)
    if (p->nest.reduced >> i & 1 && i != p->nest.vector) open_loop(p, i);
}

static void print_unrolled(printer *p) {
  hoist(p, vector_bit(p) | p->nest.reduced);
  open_lanes(p, p->start, p->length);
  for (; phase_has_work(p); p->phase++) {
    hoist(p, p->nest.reduced);
    declare_accumulators(p, 0);
    for (int64_t tap = 0; tap < p->nest.reduced_count; tap++) {
      open_block(p, "");
      for (int64_t i = p->nest.rank, rest = tap; i--;) {
        if (!(p->nest.reduced >> i & 1)) continue;
        LINE("const i64 i%" PRId64 " = %" PRId64 ";", i, rest % p->nest.size[i]);
        rest /= p->nest.size[i];
      }
      print_element(p, p->depth - 1);
    }
  }
  print_stores(p, false);
}

static void print_columns(printer *p) {
  int depth = p->depth;
  declare_accumulators(p, p->chunk);
  open_reduced_loops(p);
  hoist(p, vector_bit(p));
  open_lanes(p, p->start, p->length);
  print_element(p, depth);
  p->phase++;
  open_lanes(p, p->start, p->length);
  print_stores(p, false);
}

static void choose_saved(printer *p) {
  int64_t room = SAVED_BYTES;
  for (int i = 0; i < p->step_count; i++) {
    const trm_step *user = &p->steps[i];
    for (int j = 0; user->kind == TRM_STEP_APPLY && j < user->inputs; j++) {
      int used = user->in[j];
      const trm_step *step = &p->steps[used];
      int64_t bytes = p->nest.reduced_count * (int64_t)TRM_MAX(trm_dtype_size(step->dtype), 4);
      if (!step->inputs || !is_full(p, used) || step->phase == user->phase || p->is_saved[used] ||
          bytes > room)
        continue;
      room -= bytes;
      p->is_saved[used] = true;
      LINE("_Alignas(64) %s s%d[%" PRId64 "];", trm_c_type(step->dtype), used,
           p->nest.reduced_count);
    }
  }
}

static void join_lanes(printer *p) {
  for (int half = LANES / 2; half; half /= 2) {
    open_lanes(p, NULL, FORMAT("%d", half));
    for (int i = 0; i < p->step_count; i++)
      if (accumulates(p, i))
        LINE("a%d[l] = %s;", i,
             combined(&p->steps[i], FORMAT("a%d[l]", i), FORMAT("a%d[l + %d]", i, half)));
    close_to(p, p->depth - 1);
  }
}

static void print_rows(printer *p) {
  int depth = p->depth;
  int64_t length = p->nest.size[p->nest.vector];
  choose_saved(p);
  for (; phase_has_work(p); p->phase++) {
    hoist(p, p->nest.reduced);
    bool reduces = declare_accumulators(p, LANES);
    int64_t whole = reduces ? length / LANES * LANES : 0;
    open_reduced_loops(p);
    hoist(p, vector_bit(p));
    if (whole) {
      OPEN("for (i64 j = 0; j < %" PRId64 "; j += %d)", whole, LANES);
      open_lanes(p, "j", FORMAT("%d", LANES));
      print_element(p, p->depth - 2);
    }
    if (whole < length) {
      open_lanes(p, FORMAT("%" PRId64, whole), FORMAT("%" PRId64, length - whole));
      print_element(p, p->depth - 1);
    }
    close_to(p, depth);
    if (reduces) join_lanes(p);
  }
  print_stores(p, false);
}

/* Divides the vector loop into equal chunks where it can, and gives their number. */
static int64_t choose_chunk(printer *p) {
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
static void open_outer_loops(printer *p) {
  const trm_nest *nest = &p->nest;
  trm_kernel *kernel = p->kernel;
  uint64_t inner = nest->reduced | vector_bit(p), nested = 0;
  OPEN("for (i64 o = first; o < first + count; o++)");
  int64_t unit = kernel->head || nest->schedule == TRM_ROWS ? 1 : choose_chunk(p);
  int64_t elements = nest->reduced_count * TRM_MAX(p->chunk, 1);
  int first = 1;
  while (first < nest->rank && inner >> first & 1) first++;
  for (int i = TRM_MIN(nest->rank, TRM_MAX_LOOPS) - 1; i > 0; i--) {
    if (inner >> i & 1 || nest->size[i] == 1) continue;
    if (!kernel->head && unit == 1 && i > first && elements * nest->size[i] <= 4 * (int64_t)CHUNK) {
      nested |= (uint64_t)1 << i;
      elements *= nest->size[i];
      continue;
    }
    if (i == first)
      LINE("const i64 i%d = (u64)o / %" PRId64 ";", i, unit);
    else
      LINE("const i64 i%d = (u64)o / %" PRId64 " %% %" PRId64 ";", i, unit, nest->size[i]);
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
  int count = kernel->steps.count;
  printer *p = &(printer){.text = text,
                          .kernel = kernel,
                          .steps = kernel->steps.at,
                          .step_count = count,
                          .nest = trm_nest_of(kernel),
                          .varies = TRM_NEW(trm_scratch(), uint64_t, count),
                          .defined_at = TRM_NEW(trm_scratch(), int, count),
                          .is_saved = TRM_NEW(trm_scratch(), bool, count),
                          .start = "column",
                          .length = "columns"};
  trm_find_variation(kernel, &p->nest, p->varies);
  open_block(p, "");
  for (int i = 0, argument = 0; i < count; i++)
    if (trm_is_access(&p->steps[i]))
      LINE("%s%s *const p%d = arguments[%d];",
           p->steps[i].kind == TRM_STEP_LOAD ? "const loose_" : "",
           trm_c_stored_type(p->steps[i].dtype), i, argument++);
  open_outer_loops(p);
  if (p->nest.schedule == TRM_ROWS)
    print_rows(p);
  else if (p->nest.schedule == TRM_COLUMNS)
    print_columns(p);
  else
    print_unrolled(p);
  close_to(p, 0);
  choose_grain(kernel);
}
