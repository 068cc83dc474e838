/* Interval arithmetic on integer tensors. It proves in range the indices that the program makes
 * itself, as with an argmax or an iota, and those that an earlier check has passed. */
#include "compile/range_checks.h"
#include "ops/primitive/range.h"

/* Wide enough for a product of two elements, and aligned as arenas are. */
typedef __int128 bound __attribute__((aligned(sizeof(int64_t))));

/* Holds every element of a tensor, read as int64. */
typedef struct {
  bound low, high;
} interval;

typedef struct {
  interval values;
  bool has_values;
  bool has_passed; /* What a FindOutside gave, once a check has seen it. */
} fact;

typedef struct {
  int id;
  fact before;
} change;

typedef struct {
  fact *facts;             /* By tensor id. */
  TRM_VEC(change) learned; /* What holds only for now, as after a check in a branch. */
} prover;

static interval any_of(trm_dtype dtype) {
  if (dtype == TRM_UINT64 || trm_is_float(dtype)) return (interval){INT64_MIN, INT64_MAX};
  return (interval){trm_lowest(dtype).i, trm_highest(dtype).i};
}

static interval of_size(trm_size size) {
  trm_size_bounds bounds = trm_bounds_of(size);
  return (interval){bounds.low, bounds.high};
}

static int64_t at_most(trm_size size) { return trm_bounds_of(size).high; }

static interval only(bound value) { return (interval){value, value}; }

static interval hull(interval a, interval b) {
  return (interval){TRM_MIN(a.low, b.low), TRM_MAX(a.high, b.high)};
}

static bool lies_in(interval a, interval b) { return a.low >= b.low && a.high <= b.high; }

static interval overlap(interval a, interval b) {
  return (interval){TRM_MAX(a.low, b.low), TRM_MIN(a.high, b.high)};
}

static interval sum(interval a, interval b) { return (interval){a.low + b.low, a.high + b.high}; }

static interval product(interval a, interval b) {
  return hull(hull(only(a.low * b.low), only(a.low * b.high)),
              hull(only(a.high * b.low), only(a.high * b.high)));
}

static interval values_of(const prover *p, const trm_tensor *x) {
  trm_dtype dtype = x->type.dtype;
  if (p->facts[x->id].has_values) return p->facts[x->id].values;
  int64_t count = trm_elements(x);
  if (!x->data || !count || count > TRM_FOLD_ELEMENTS || trm_is_float(dtype)) return any_of(dtype);
  interval values = only(trm_load(dtype, x->data, 0).i);
  for (int64_t i = 1; i < count; i++) values = hull(values, only(trm_load(dtype, x->data, i).i));
  return values;
}

static void learn(prover *p, const trm_tensor *x, fact now) {
  TRM_PUSH(trm_scratch(), p->learned, (change){x->id, p->facts[x->id]});
  p->facts[x->id] = now;
}

static void narrow(prover *p, const trm_tensor *x, interval limits) {
  interval values = overlap(values_of(p, x), limits);
  if (values.low <= values.high) learn(p, x, (fact){.values = values, .has_values = true});
}

static void forget_since(prover *p, int count) {
  while (p->learned.count > count) {
    change undone = p->learned.at[--p->learned.count];
    p->facts[undone.id] = undone.before;
  }
}

static bool is_map(const trm_tensor *x, trm_fn fn) {
  return trm_made_by(x, &trm_map_def) && trm_fn_of(x->producer) == fn;
}

/* The elements of `x` that a Select takes where its condition has this truth. A comparison limits
 * them in a clamp, and where a size is added to a negative index. */
static interval of_choice(prover *p, const trm_tensor *condition, bool truth, const trm_tensor *x) {
  if (!is_map(condition, TRM_LT) && !is_map(condition, TRM_LE)) return values_of(p, x);
  const trm_tensor *less = condition->producer->inputs.at[!truth];
  const trm_tensor *more = condition->producer->inputs.at[truth];
  if (trm_is_float(less->type.dtype) || less->type.dtype == TRM_UINT64) return values_of(p, x);
  int before = p->learned.count, gap = is_map(condition, TRM_LT) == truth;
  narrow(p, less, (interval){INT64_MIN, values_of(p, more).high - gap});
  narrow(p, more, (interval){values_of(p, less).low + gap, INT64_MAX});
  interval values = values_of(p, x);
  if (is_map(x, TRM_ADD)) {
    trm_tensor *const *terms = x->producer->inputs.at;
    interval total = sum(values_of(p, terms[0]), values_of(p, terms[1]));
    if (lies_in(total, values)) values = total;
  }
  forget_since(p, before);
  return values;
}

static interval of_map(prover *p, const trm_op *op, interval unknown) {
  trm_tensor *const *x = op->inputs.at;
  if (trm_is_float(x[0]->type.dtype)) return unknown;
  interval a = values_of(p, x[0]), b = values_of(p, x[op->inputs.count - 1]);
  switch (trm_fn_of(op)) {
  case TRM_CAST: return a;
  case TRM_SELECT: return hull(of_choice(p, x[0], true, x[1]), of_choice(p, x[0], false, x[2]));
  case TRM_NEG: return product(a, only(-1));
  case TRM_ADD: return sum(a, b);
  case TRM_SUB: return sum(a, product(b, only(-1)));
  case TRM_MUL: return product(a, b);
  case TRM_MAXIMUM: return (interval){TRM_MAX(a.low, b.low), TRM_MAX(a.high, b.high)};
  case TRM_MINIMUM: return (interval){TRM_MIN(a.low, b.low), TRM_MIN(a.high, b.high)};
  case TRM_DIV:
    return b.low > 0 ? hull(only(0), (interval){a.low / b.low, a.high / b.low}) : unknown;
  case TRM_REM: return b.low > 0 ? (interval){a.low < 0 ? 1 - b.high : 0, b.high - 1} : unknown;
  default: return unknown;
  }
}

/* `start`, combined with up to `count` of `terms`. */
static interval combined(int64_t fn, interval start, interval terms, int64_t count,
                         interval unknown) {
  if (fn == TRM_ADD) return sum(start, product(terms, (interval){0, count}));
  return fn == TRM_SET || fn == TRM_MAXIMUM || fn == TRM_MINIMUM ? hull(start, terms) : unknown;
}

/* Before the result wraps round to fit its type. */
static interval of_result(prover *p, const trm_op *op, interval unknown) {
  const trm_op_def *def = op->def;
  int64_t count = trm_elements(op->outputs.at[0]);
  if (def == &trm_iota_def) return (interval){0, at_most(count) - 1};
  if (def == &trm_sizes_def && count == 1) return of_size(*(const trm_size *)op->params);
  if (def == &trm_map_def) return of_map(p, op, unknown);
  if (!op->inputs.count) return unknown;
  const trm_tensor *x = op->inputs.at[0], *last = op->inputs.at[op->inputs.count - 1];
  const trm_axis_params *along = op->params;
  if (def == &trm_sort_def) return (interval){0, at_most(x->type.dims[x->type.rank - 1]) - 1};
  interval values = values_of(p, x);
  if (def == &trm_gather_def) return hull(values, only(0));
  if (def == &trm_reduce_def && trm_elements(x))
    return combined(((const trm_reduce_params *)op->params)->fn, values, values,
                    at_most(trm_size_div(trm_elements(x), count)) - 1, unknown);
  if (def == &trm_scan_def)
    return combined(along->fn, values, values, at_most(x->type.dims[along->axis]) - 1, unknown);
  if (def == &trm_scatter_def)
    return combined(along->fn, values, values_of(p, last), at_most(last->type.dims[along->axis]),
                    unknown);
  if (def == &trm_place_def)
    return combined(((const trm_place_params *)op->params)->fn, values, values_of(p, last),
                    at_most(trm_elements(last)), unknown);
  if (def != &trm_view_def && def != &trm_materialise_def && def != &trm_pad_def &&
      def != &trm_concat_def)
    return unknown;
  for (int i = 1; i < op->inputs.count; i++) values = hull(values, values_of(p, op->inputs.at[i]));
  return values;
}

/* `values` tell nothing if they do not fit the type, since they then wrap round. */
static void record(prover *p, const trm_tensor *x, interval values) {
  trm_dtype dtype = x->type.dtype;
  if (!trm_is_float(dtype) && dtype != TRM_UINT64 && !x->data && lies_in(values, any_of(dtype)))
    p->facts[x->id] = (fact){.values = values, .has_values = true};
}

/* Gives whether the check is needed, and learns what holds after it. */
static bool examine(prover *p, const trm_op *check, bool surely_runs) {
  const trm_tensor *found = check->inputs.at[0];
  if (found->data && surely_runs) {
    trm_context context = {trm_describe_source, check->source, NULL};
    trm_context_push(&context);
    trm_evaluate(check, &(trm_buffers){.in = &found->data});
    trm_context_pop(&context);
    return false;
  }
  if (p->facts[found->id].has_passed) return false;
  learn(p, found, (fact){.has_passed = true});
  if (!trm_made_by(found, &trm_find_outside_def)) return true;
  const trm_tensor *x = found->producer->inputs.at[0];
  const trm_range *range = found->producer->params;
  if (trm_is_float(x->type.dtype)) return true;
  /* With symbolic limits, the range lies between these two. */
  interval low = of_size(range->low.i), high = of_size(range->high.i);
  interval values = values_of(p, x), widest = {low.low, high.high},
           narrowest = {low.high, high.low};
  if (range->is_banned) return values.low <= widest.high && widest.low <= values.high;
  if (!range->spares) narrow(p, x, widest);
  return !lies_in(values, narrowest);
}

/* The carried values of a counted loop that go up or down by a constant, as its number does. */
static void infer_counters(prover *p, const trm_op *loop) {
  const trm_graph *body = loop->bodies[0];
  interval iterations = {0, TRM_MAX(at_most(trm_attr_symbolic(loop, "count", 0)) - 1, 0)};
  for (int i = 0; i < body->inputs.count; i++) {
    const trm_tensor *x = body->inputs.at[i], *next = body->outputs.at[i];
    if (!is_map(next, TRM_ADD) || next->producer->inputs.at[0] != x) continue;
    interval steps = product(values_of(p, next->producer->inputs.at[1]), iterations);
    record(p, x, sum(values_of(p, loop->inputs.at[i]), steps));
  }
}

static void prove_in(prover *p, trm_graph *graph, bool surely_runs) {
  int kept = 0, known_outside = p->learned.count;
  for (int i = 0; i < graph->ops.count; i++) {
    trm_op *op = graph->ops.at[i];
    bool is_counted = op->def == TRM_REPEAT_DEF && trm_attr_symbolic(op, "count", 0) > 0;
    if (is_counted) infer_counters(p, op);
    for (int j = 0; j < TRM_COUNT(op->bodies) && op->bodies[j]; j++)
      prove_in(p, op->bodies[j], surely_runs && is_counted);
    const trm_tensor *y = op->outputs.count == 1 && !op->bodies[0] ? op->outputs.at[0] : NULL;
    if (y && !trm_is_float(y->type.dtype)) record(p, y, of_result(p, op, any_of(y->type.dtype)));
    if (op->def != &trm_check_range_def || examine(p, op, surely_runs)) graph->ops.at[kept++] = op;
  }
  graph->ops.count = kept;
  forget_since(p, known_outside);
}

void trm_prove_checks(trm_program *program) {
  prover p = {.facts = TRM_NEW(trm_scratch(), fact, program->module->tensors.count)};
  prove_in(&p, trm_program_main(program), true);
  trm_prune(program);
}
