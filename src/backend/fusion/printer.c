#include "backend/fusion/printer.h"

#include <stdlib.h>

void trm_print_line(trm_printer *p, const char *code) {
  trm_append(p->text, "%*s%s\n", 2 * p->depth, "", code);
}

void trm_open_block(trm_printer *p, const char *header) {
  LINE("%s%s{", header, *header ? " " : "");
  p->depth++;
}

void trm_close_to(trm_printer *p, int depth) {
  for (int i = 0; i < p->step_count; i++) {
    if (p->defined_at[i] > depth) p->defined_at[i] = 0;
    if (p->indexed_at[i] > depth) p->indexed_at[i] = 0;
  }
  while (p->depth > depth) {
    p->depth--;
    trm_print_line(p, "}");
  }
}

const char *trm_c_size(const trm_printer *p, trm_size size) {
  if (!trm_is_symbolic(size)) return FORMAT("%" PRId64, size);
  trm_kernel *kernel = p->kernel;
  int index = 0;
  while (index < kernel->sizes.count && kernel->sizes.at[index] != size) index++;
  if (index == kernel->sizes.count) TRM_PUSH(p->arena, kernel->sizes, size);
  return FORMAT("z%d", index);
}

static const char *dot(const trm_printer *p, const int64_t *strides) {
  trm_text text = {.arena = trm_scratch()};
  for (int i = 0; i < p->nest.rank; i++)
    if (strides[i] && p->nest.size[i] > 1)
      trm_append(&text, "%sn%d * %s", text.length ? " + " : "", i, trm_c_size(p, strides[i]));
  return text.length ? text.chars : "0";
}

const char *trm_position(const trm_printer *p, const trm_view *view) {
  int64_t strides[TRM_MAX_LOOPS], unit = 1;
  if (trm_nest_strides(&p->nest, view, strides)) return dot(p, strides);
  trm_text text = {.arena = trm_scratch()};
  for (int64_t i = view->rank; i--; unit = trm_size_mul(unit, view->run[i].size))
    trm_append(&text, "(%s) / %s %% %s * %s%s", dot(p, p->nest.unit), trm_c_size(p, unit),
               trm_c_size(p, view->run[i].size), trm_c_size(p, view->run[i].stride),
               i ? " + " : "");
  return text.chars;
}

static const char *saved_place(const trm_printer *p, int step) {
  int64_t strides[TRM_MAX_LOOPS] = {0}, unit = 1;
  for (int i = p->nest.rank; i--;) {
    if (!(p->nest.reduced >> i & 1)) continue;
    strides[i] = unit;
    unit = trm_size_mul(unit, p->nest.size[i]);
  }
  return FORMAT("s%d[%s]", step, dot(p, strides));
}

/* Declares oki, whether the index is in range, and xi: the index counted from the front, or else 0.
 * With no selection in the second, the compiler has no branch to join with a later one. */
static void declare_index(trm_printer *p, int index) {
  const trm_step *step = &p->steps[index];
  if (p->indexed_at[index]) return;
  const char *raw = trm_value(p, step->in[step->inputs - 1]);
  const char *length = trm_c_size(p, step->indexed.size);
  LINE("const i64 w%d = %s < 0 ? %s + (i64)%s : %s, ok%d = (u64)w%d < (u64)%s, x%d = w%d & -ok%d;",
       index, raw, raw, length, raw, index, index, length, index, index, index);
  p->indexed_at[index] = p->depth;
}

static const char *indexed_place(trm_printer *p, int index) {
  const trm_step *step = &p->steps[index];
  declare_index(p, index);
  return FORMAT("p%d[%s + x%d * %s]", index, trm_position(p, step->view), index,
                trm_c_size(p, step->indexed.stride));
}

static const char *load(trm_printer *p, int index) {
  const trm_step *step = &p->steps[index];
  const char *truth = step->dtype == TRM_BOOL ? " != 0" : "";
  if (!step->inputs) return FORMAT("p%d[%s]%s", index, trm_position(p, step->view), truth);
  const char *place = indexed_place(p, index);
  LINE("const %s g%d = %s%s;", trm_c_type(step->dtype), index, place, truth);
  return FORMAT("ok%d ? g%d : 0", index, index);
}

static bool applies(const trm_step *step, trm_fn fn) {
  return step->kind == TRM_STEP_APPLY && step->fn == fn;
}

/* Whether the step applies `fn` to a value and a literal that the type can hold. */
static bool limits(const trm_step *steps, const trm_step *step, trm_fn fn, trm_dtype dtype) {
  const trm_step *limit = &steps[step->in[1]];
  return applies(step, fn) && limit->kind == TRM_STEP_LITERAL &&
         limit->literal.i >= trm_lowest(dtype).i && limit->literal.i <= trm_highest(dtype).i;
}

/* Whether the step casts to a smaller integer type an int32 that a clamp has made fit it. */
static bool is_quantising(const trm_step *steps, const trm_step *step) {
  const trm_step *clamp = &steps[step->in[0]];
  return applies(step, TRM_CAST) && clamp->dtype == TRM_INT32 && !trm_is_float(step->dtype) &&
         limits(steps, clamp, TRM_MINIMUM, step->dtype) &&
         limits(steps, &steps[clamp->in[0]], TRM_MAXIMUM, step->dtype);
}

/* Small types are mostly rounded to, and then widened again at once. Both steps together take far
 * fewer instructions than each in turn. NULL for any other step. */
static const char *round_trip(trm_printer *p, const trm_step *step) {
  const trm_step *small = &p->steps[step->in[0]];
  if (!applies(step, TRM_CAST) || step->dtype != TRM_FLOAT32 || p->is_saved[step->in[0]])
    return NULL;
  if (is_quantising(p->steps, small)) return trm_value(p, small->in[0]);
  if (!applies(small, TRM_CAST) || (small->dtype != TRM_FLOAT16 && small->dtype != TRM_BFLOAT16))
    return NULL;
  return FORMAT("trm_round_%s(%s)", trm_dtype_name(small->dtype), trm_value(p, small->in[0]));
}

/* Layers that differ only in their scales share their code, if it is given those as it is sizes.
 * Short fractions stay in the code, where the compiler can make use of them. */
static const char *literal(trm_printer *p, const trm_step *step) {
  enum { LOW_BITS = 0xff };
  uint32_t bits = 0;
  bool is_word = step->dtype == TRM_FLOAT32 || step->dtype == TRM_INT32;
  if (is_word) trm_store(step->dtype, &bits, 0, step->literal);
  bool is_plain =
      step->dtype == TRM_FLOAT32 ? !(bits & LOW_BITS) : llabs(step->literal.i) <= INT16_MAX;
  if (!p->arena || !is_word || is_plain) return trm_c_literal(step->dtype, step->literal);
  TRM_PUSH(p->arena, p->kernel->sizes, bits);
  return FORMAT("%s(z%d)", step->dtype == TRM_FLOAT32 ? "trm_bits_float" : "(i32)",
                p->kernel->sizes.count - 1);
}

static const char *expression(trm_printer *p, int index) {
  const trm_step *step = &p->steps[index];
  const char *operands[3], *code;
  if (p->is_saved[index] && p->phase > step->phase) return saved_place(p, index);
  switch (step->kind) {
  case TRM_STEP_LITERAL: return literal(p, step);
  case TRM_STEP_POSITION:
    return FORMAT("%s + %s", trm_c_size(p, step->view->offset), trm_position(p, step->view));
  case TRM_STEP_TILE:
    return FORMAT("((const %s *)tile)[(o - first) * tile_stride + l]", trm_c_type(step->dtype));
  case TRM_STEP_LOAD: return load(p, index);
  case TRM_STEP_REDUCE: return FORMAT("a%d%s", index, p->total);
  default:
    if ((code = round_trip(p, step))) return code;
    for (int i = 0; i < step->inputs; i++) operands[i] = trm_value(p, step->in[i]);
    return trm_c_apply(step->fn, p->steps[step->in[step->inputs - 1]].dtype, step->dtype, operands);
  }
}

const char *trm_value(trm_printer *p, int index) {
  const trm_step *step = &p->steps[index];
  if (step->kind == TRM_STEP_REDUCE && !*p->total) return FORMAT("a%d", index);
  if (!p->defined_at[index]) {
    const char *code = expression(p, index);
    LINE("const %s v%d = %s;", trm_c_type(step->dtype), index, code);
    p->defined_at[index] = p->depth;
  }
  return FORMAT("v%d", index);
}

bool trm_is_full(const trm_printer *p, int index) { return p->varies[index] & p->nest.reduced; }

void trm_print_invariants(trm_printer *p, uint64_t loops) {
  for (int i = 0; i < p->step_count; i++) {
    const trm_step *step = &p->steps[i];
    if (step->phase > p->phase) continue;
    if (step->indexed.size && !(p->varies[step->in[step->inputs - 1]] & loops)) declare_index(p, i);
    if (step->kind != TRM_STEP_STORE && !(p->varies[i] & loops)) trm_value(p, i);
  }
}

bool trm_accumulates(const trm_printer *p, int index) {
  return p->steps[index].kind == TRM_STEP_REDUCE && p->steps[index].phase == p->phase + 1;
}

const char *trm_combined(const trm_step *step, const char *old, const char *new) {
  return trm_c_apply(step->fn, step->dtype, step->dtype, (const char *[]){old, new});
}

static void accumulate(trm_printer *p, int index) {
  const trm_step *step = &p->steps[index], *term = &p->steps[step->in[0]];
  const char *total = FORMAT("a%d%s", index, p->partial);
  if (step->fn == TRM_ADD && step->dtype == TRM_FLOAT32 && term->kind == TRM_STEP_APPLY &&
      term->fn == TRM_MUL) {
    const char *x = trm_value(p, term->in[0]), *y = trm_value(p, term->in[1]);
    LINE("%s = trm_fma(%s, %s, %s);", total, x, y, total);
  } else {
    const char *x = trm_value(p, step->in[0]);
    LINE("%s = %s;", total, trm_combined(step, total, x));
  }
}

static void store(trm_printer *p, int index) {
  const trm_step *step = &p->steps[index];
  const char *x = trm_value(p, step->in[0]);
  if (step->inputs > 1) {
    const char *place = indexed_place(p, index);
    const char *turn =
        p->owners > 1 ? FORMAT(" && (u32)x%d %% %" PRId64 " == lane", index, p->owners) : "";
    LINE("if (ok%d%s) %s = %s;", index, turn, place, trm_combined(step, place, x));
  } else {
    const char *place = FORMAT("p%d[%s]", index, trm_position(p, step->view));
    LINE("%s = %s;", place, trm_combined(step, place, x));
  }
}

/* Inside the reduced loops: those of this phase. After them: all the rest. */
static bool is_due(const trm_printer *p, int index, bool inside) {
  const trm_step *step = &p->steps[index];
  return step->kind == TRM_STEP_STORE && trm_is_full(p, index) == inside &&
         (!inside || step->phase == p->phase);
}

void trm_print_stores(trm_printer *p, bool inside) {
  for (int i = 0; i < p->step_count; i++)
    if (is_due(p, i, inside)) trm_value(p, p->steps[i].in[0]);
  for (int i = 0; i < p->step_count; i++)
    if (is_due(p, i, inside)) store(p, i);
}

void trm_print_element(trm_printer *p, int depth) {
  for (int i = 0; i < p->step_count; i++) {
    if (trm_accumulates(p, i)) accumulate(p, i);
    if (!p->is_saved[i] || p->steps[i].phase != p->phase) continue;
    const char *x = trm_value(p, i);
    LINE("%s = %s;", saved_place(p, i), x);
  }
  trm_print_stores(p, true);
  trm_close_to(p, depth);
}

bool trm_phase_has_work(const trm_printer *p) {
  for (int i = 0; i < p->step_count; i++)
    if (trm_accumulates(p, i) || is_due(p, i, true)) return true;
  return false;
}

trm_printer trm_start_printing(trm_text *text, trm_kernel *kernel) {
  int count = kernel->steps.count;
  trm_printer *p = &(trm_printer){.text = text,
                                  .kernel = kernel,
                                  .steps = kernel->steps.at,
                                  .step_count = count,
                                  .nest = trm_nest_of(kernel),
                                  .varies = TRM_NEW(trm_scratch(), uint64_t, count),
                                  .defined_at = TRM_NEW(trm_scratch(), int, count),
                                  .indexed_at = TRM_NEW(trm_scratch(), int, count),
                                  .is_saved = TRM_NEW(trm_scratch(), bool, count),
                                  .partial = "",
                                  .total = ""};
  trm_find_variation(kernel, &p->nest, p->varies);
  trm_open_block(p, "");
  for (int i = 0, argument = 0; i < count; i++)
    if (trm_is_access(&p->steps[i]))
      LINE("%s%s *const p%d = arguments[%d];",
           p->steps[i].kind == TRM_STEP_LOAD ? "const loose_" : "",
           trm_c_stored_type(p->steps[i].dtype), i, argument++);
  return *p;
}
