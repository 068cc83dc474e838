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
  TRM_VEC(change) learned; /* From checks. It holds only until the end of their graph. */
} prover;

static interval any_of(trm_dtype dtype) {
  if (dtype == TRM_UINT64 || trm_is_float(dtype)) return (interval){INT64_MIN, INT64_MAX};
  return (interval){trm_lowest(dtype).i, trm_highest(dtype).i};
}

static interval only(bound value) { return (interval){value, value}; }

static interval hull(interval a, interval b) {
  return (interval){TRM_MIN(a.low, b.low), TRM_MAX(a.high, b.high)};
}

static bool lies_in(interval a, interval b) { return a.low >= b.low && a.high <= b.high; }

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

static interval of_map(const prover *p, const trm_op *op, interval unknown) {
  trm_tensor *const *x = op->inputs.at;
  if (trm_is_float(x[0]->type.dtype)) return unknown;
  interval a = values_of(p, x[0]), b = values_of(p, x[op->inputs.count - 1]);
  switch (trm_fn_of(op)) {
  case TRM_CAST: return a;
  case TRM_SELECT: return hull(values_of(p, x[1]), b);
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
static interval of_result(const prover *p, const trm_op *op, interval unknown) {
  const trm_op_def *def = op->def;
  int64_t count = trm_elements(op->outputs.at[0]);
  if (def == &trm_iota_def) return (interval){0, count - 1};
  if (def == &trm_map_def) return of_map(p, op, unknown);
  if (!op->inputs.count) return unknown;
  const trm_tensor *x = op->inputs.at[0], *last = op->inputs.at[op->inputs.count - 1];
  const trm_axis_params *along = op->params;
  if (def == &trm_sort_def) return (interval){0, x->type.dims[along->axis] - 1};
  interval values = values_of(p, x);
  if (def == &trm_gather_def) return hull(values, only(0));
  if (def == &trm_reduce_def && trm_elements(x))
    return combined(((const trm_reduce_params *)op->params)->fn, values, values,
                    trm_elements(x) / count - 1, unknown);
  if (def == &trm_scan_def)
    return combined(along->fn, values, values, x->type.dims[along->axis] - 1, unknown);
  if (def == &trm_scatter_def)
    return combined(along->fn, values, values_of(p, last), last->type.dims[along->axis], unknown);
  if (def == &trm_place_def)
    return combined(((const trm_place_params *)op->params)->fn, values, values_of(p, last),
                    trm_elements(last), unknown);
  if (def != &trm_view_def && def != &trm_materialise_def && def != &trm_pad_def &&
      def != &trm_concat_def)
    return unknown;
  for (int i = 1; i < op->inputs.count; i++) values = hull(values, values_of(p, op->inputs.at[i]));
  return values;
}

static void infer(prover *p, const trm_op *op) {
  const trm_tensor *y = op->outputs.at[0];
  if (trm_is_float(y->type.dtype) || y->type.dtype == TRM_UINT64 || y->data) return;
  interval unknown = any_of(y->type.dtype), values = of_result(p, op, unknown);
  if (lies_in(values, unknown)) p->facts[y->id] = (fact){.values = values, .has_values = true};
}

static void learn(prover *p, const trm_tensor *x, fact now) {
  TRM_PUSH(trm_scratch(), p->learned, (change){x->id, p->facts[x->id]});
  p->facts[x->id] = now;
}

/* Gives whether the check is needed, and learns what holds after it. */
static bool examine(prover *p, const trm_op *check, bool surely_runs) {
  const trm_tensor *found = check->inputs.at[0];
  if (found->data && surely_runs) {
    trm_context context = {trm_describe_source, check->source, NULL};
    trm_context_push(&context);
    check->def->evaluate(check, &(trm_buffers){.in = &found->data});
    trm_context_pop(&context);
    return false;
  }
  if (p->facts[found->id].has_passed) return false;
  learn(p, found, (fact){.has_passed = true});
  if (!trm_made_by(found, &trm_find_outside_def)) return true;
  const trm_tensor *x = found->producer->inputs.at[0];
  const trm_range *range = found->producer->params;
  if (trm_is_float(x->type.dtype)) return true;
  interval values = values_of(p, x), named = {range->low.i, range->high.i};
  interval both = {TRM_MAX(values.low, named.low), TRM_MIN(values.high, named.high)};
  if (range->is_banned) return both.low <= both.high;
  if (!range->spares && both.low <= both.high)
    learn(p, x, (fact){.values = both, .has_values = true});
  return !lies_in(values, named);
}

static void prove_in(prover *p, trm_graph *graph, bool surely_runs) {
  int kept = 0, known_outside = p->learned.count;
  for (int i = 0; i < graph->ops.count; i++) {
    trm_op *op = graph->ops.at[i];
    for (int j = 0; j < TRM_COUNT(op->bodies) && op->bodies[j]; j++)
      prove_in(p, op->bodies[j],
               surely_runs && op->def == TRM_REPEAT_DEF && trm_attr_int(op, "count", 0) > 0);
    if (op->outputs.count == 1 && !op->bodies[0]) infer(p, op);
    if (op->def != &trm_check_range_def || examine(p, op, surely_runs)) graph->ops.at[kept++] = op;
  }
  graph->ops.count = kept;
  while (p->learned.count > known_outside) {
    change undone = p->learned.at[--p->learned.count];
    p->facts[undone.id] = undone.before;
  }
}

void trm_prove_checks(trm_program *program) {
  prover p = {.facts = TRM_NEW(trm_scratch(), fact, program->module->tensors.count)};
  prove_in(&p, trm_program_main(program), true);
  trm_prune(program);
}
