/* A walk from the last op to the first finds which rows of each tensor are read. That only decides
 * what pays: a narrow op is right whatever else reads the wide one. */
#include "transform/narrow.h"

#include "base/table.h"
#include "ops/neural/selection.h"
#include "transform/functionalise.h"

enum { LEAST_SAVING = 2 }; /* A selection takes one row in so many, at most. */

/* An op on some rows of its operands. */
typedef struct {
  trm_op *op;
  trm_rows rows;    /* Of its result. Those of a slice or a gather are of its operand. */
  trm_size *inners; /* For each operand: that of its rows, or 0 if it is read whole. */
  trm_view view;    /* Of a view op: how it reads its operand's rows. */
} narrow_op;

/* The ops that one selection passes through. */
typedef struct {
  trm_selection selection;            /* First, so that a pointer to it is one to the region. */
  bool pays;                          /* A product is among them. */
  TRM_VEC(const narrow_op *) waiting; /* They are added at the next slice, after its indices. */
} region;

typedef struct {
  bool varies; /* From run to run. */
  bool is_read;
  trm_rows rows;          /* All that is read of it. With no selection, it is read whole. */
  const narrow_op *maker; /* Makes those rows... */
  bool selects;           /* ...or, as a slice or a gather, makes all from its operand's rows. */
  trm_tensor *part;       /* Those rows, once they are made. */
} demand;

typedef struct {
  demand *demands;  /* By the tensor's index. */
  trm_table slices; /* From a selection to its region, so that equal slices share one. */
} narrower;

static demand *demand_of(const narrower *n, const trm_tensor *x) { return &n->demands[x->index]; }

static region *region_of(trm_rows rows) { return (region *)rows.selection; }

static void require(narrower *n, const trm_tensor *x, trm_rows rows) {
  demand *d = demand_of(n, x);
  bool agrees = d->rows.selection == rows.selection && d->rows.inner == rows.inner;
  d->rows = rows.inner && (!d->is_read || agrees) ? rows : (trm_rows){0};
  d->is_read = true;
}

static void require_whole(narrower *n, trm_tensors tensors) {
  for (int i = 0; i < tensors.count; i++)
    if (tensors.at[i]) require(n, tensors.at[i], (trm_rows){0});
}

static bool is_gather(const trm_op *op) {
  return op->def == trm_op_def_find("Gather") && !trm_attr_int(op, "zero_OOR", 0);
}

/* The one map by which the op reads its first operand, if there is one. */
static bool find_view(const trm_op *op, trm_view *out) {
  const trm_op_def *def = op->def;
  if (!(def->flags & TRM_OP_VIEW || is_gather(op)) || def->flags & TRM_OP_STOPS_GRADIENT ||
      def->max_inputs == TRM_VARIADIC || op->outputs.count != 1)
    return false;
  trm_arena mark = *trm_scratch();
  bool found = trm_view_base(trm_view_steps(op, op->inputs).at[0], out)->kind == TRM_TENSOR_INPUT;
  trm_arena_rewind(trm_scratch(), mark);
  return found;
}

/* Maps a position in [outer,length,inner] by the strides of its three indices. */
static bool split_positions(const trm_tensor *x, trm_size length, trm_size inner,
                            const trm_size strides[3], trm_view *out) {
  trm_size outer;
  if (!trm_size_divides(trm_size_mul(length, inner), trm_elements(x), &outer)) return false;
  *out = (trm_view){0, 3, {{outer, strides[0]}, {length, strides[1]}, {inner, strides[2]}}};
  return true;
}

/* Maps each element that a view reads of `x` to the number of its row. */
static bool rows_read(const trm_view *view, const trm_tensor *x, trm_size length, trm_size inner,
                      trm_view *out) {
  trm_view numbers;
  return split_positions(x, length, inner, (trm_size[]){0, 1, 0}, &numbers) &&
         trm_view_compose(view, &numbers, out);
}

/* For a view that reads only selected rows of `x`: how it reads them once they stand alone. */
static bool close_gaps(const trm_view *view, const trm_tensor *x, trm_rows rows, trm_view *out) {
  const trm_selection *s = rows.selection;
  trm_view closed;
  if (!split_positions(x, s->length, rows.inner,
                       (trm_size[]){trm_size_mul(s->count, rows.inner), rows.inner, 1}, &closed))
    return false;
  closed.offset = trm_size_neg(trm_size_mul(s->start, rows.inner));
  return trm_view_compose(view, &closed, out);
}

/* Whether row i of a view op's result is all from row i of its operand, for every i. */
static bool pass_view(narrow_op *narrow, const trm_view *view) {
  const trm_tensor *x = narrow->op->inputs.at[0], *y = narrow->op->outputs.at[0];
  trm_size length = narrow->rows.selection->length;
  trm_view column, own, read, whole = trm_view_flat(trm_elements(y));
  if (!trm_view_compose(&(trm_view){0, 1, {{length, narrow->rows.inner}}}, view, &column) ||
      column.rank != 1 || trm_hint(column.run[0].stride) <= 0)
    return false;
  trm_size inner = narrow->inners[0] = column.run[0].stride;
  trm_view selected = trm_view_of_rows(&y->type, narrow->rows);
  return rows_read(&whole, y, length, narrow->rows.inner, &own) &&
         rows_read(view, x, length, inner, &read) && trm_view_equal(&own, &read) &&
         trm_view_compose(&selected, view, &selected) &&
         close_gaps(&selected, x, (trm_rows){narrow->rows.selection, inner}, &narrow->view);
}

static const trm_row_rule *rule_of(const trm_op *op) {
  static const trm_row_rule elementwise = {trm_broadcast_axis};
  return op->def->expand && op->def->flags & TRM_OP_ELEMENTWISE ? &elementwise : op->def->rows;
}

/* An operand must have all the axes that hold the rows, in their order, or none of them. */
static bool pass_operand(narrow_op *narrow, int operand) {
  const trm_op *op = narrow->op;
  const trm_type *result = &op->outputs.at[0]->type, *type = &op->inputs.at[operand]->type;
  trm_axis_range axes = trm_axes_of_rows(result, narrow->rows);
  int last = rule_of(op)->operand_axis(op, axes.last, operand);
  for (int i = axes.first; i <= axes.last; i++) {
    int axis = rule_of(op)->operand_axis(op, i, operand);
    if (axis == TRM_MIXED ||
        (result->dims[i] != 1 && axis != (last < 0 ? last : last - (axes.last - i))))
      return false;
  }
  if (last == TRM_SAME_FOR_ALL) return true;
  trm_size within = 0;
  trm_size_divides(trm_lines_along(result, axes.last).inner, narrow->rows.inner, &within);
  narrow->inners[operand] = trm_size_mul(within, trm_lines_along(type, last).inner);
  return trm_size_divides(trm_size_mul(narrow->inners[operand], narrow->rows.selection->length),
                          trm_type_elements(type), NULL);
}

static bool pass_rule(const narrower *n, narrow_op *narrow) {
  const trm_op *op = narrow->op;
  bool passes = rule_of(op);
  for (int i = 1; i < op->outputs.count; i++) passes &= !demand_of(n, op->outputs.at[i])->is_read;
  for (int i = 0; passes && i < op->inputs.count; i++)
    passes = !op->inputs.at[i] || (trm_elements(op->inputs.at[i]) && pass_operand(narrow, i));
  if (passes) region_of(narrow->rows)->pays |= rule_of(op)->multiplies_matrices;
  return passes;
}

static double saving_of(const trm_selection *s) {
  return s ? (double)trm_hint(s->length) / (double)trm_hint(s->count) : 0;
}

/* The least range that holds the values of a view. */
static trm_selection hull_of(const trm_view *numbers, trm_size length) {
  trm_selection s = {length, numbers->offset, 1};
  for (int i = 0; i < numbers->rank; i++) {
    struct trm_run run = numbers->run[i];
    trm_size reach = trm_size_mul(trm_size_sub(run.size, 1), trm_size_abs(run.stride));
    s.count = trm_size_add(s.count, reach);
    if (trm_hint(run.stride) < 0) s.start = trm_size_sub(s.start, reach);
  }
  return s;
}

/* Whether a view reads few rows. They may end at any axis of `x`, and repeat with any stride of the
 * view: a view has no axes that would tell. */
static bool find_slice(narrower *n, narrow_op *narrow, const trm_view *view) {
  const trm_tensor *x = narrow->op->inputs.at[0];
  trm_selection best = {1, 0, 1};
  for (int axis = 0; axis + 1 < x->type.rank; axis++) {
    trm_size inner = trm_lines_along(&x->type, axis).inner, length;
    for (int i = 0; i <= view->rank; i++) {
      trm_size span = i < view->rank ? view->run[i].stride : trm_elements(x);
      trm_view numbers, closed;
      if (trm_hint(span) <= trm_hint(inner) || !trm_size_divides(inner, span, &length) ||
          !rows_read(view, x, length, inner, &numbers))
        continue;
      trm_selection s = hull_of(&numbers, length);
      if (saving_of(&s) <= saving_of(&best) || !close_gaps(view, x, (trm_rows){&s, inner}, &closed))
        continue;
      best = s;
      narrow->inners[0] = inner;
      narrow->view = closed;
    }
  }
  if (saving_of(&best) < LEAST_SAVING) return false;
  void **known = trm_table_slot(&n->slices, &best, sizeof best);
  if (!*known) *known = trm_copy(trm_scratch(), &(region){best}, sizeof(region));
  narrow->rows = (trm_rows){*known, narrow->inners[0]};
  return true;
}

static bool find_gather(narrow_op *narrow) {
  const trm_op *op = narrow->op;
  const trm_type *type = &op->inputs.at[0]->type;
  trm_lines lines = trm_lines_along(type, trm_axis(trm_attr_int(op, "axis", 0), type->rank));
  trm_selection s = {lines.length, 0, trm_elements(op->inputs.at[1]), op->inputs.at[1]};
  if (saving_of(&s) < LEAST_SAVING) return false;
  narrow->rows = (trm_rows){trm_copy(trm_scratch(), &(region){s}, sizeof(region)), lines.inner};
  narrow->inners[0] = lines.inner;
  narrow->view = trm_view_flat(trm_elements(op->outputs.at[0]));
  return true;
}

static narrow_op new_narrow_op(trm_op *op, trm_rows rows) {
  return (narrow_op){op, rows, TRM_NEW(trm_scratch(), trm_size, op->inputs.count)};
}

/* Makes the op select rows, or pass on those that are read of it: whichever saves more. */
static const narrow_op *plan(narrower *n, trm_op *op) {
  const trm_tensor *x = trm_input(op, 0), *y = op->outputs.count ? op->outputs.at[0] : NULL;
  if (!x || !y || !trm_elements(x) || !trm_elements(y)) return NULL;
  demand *d = demand_of(n, y);
  bool shrinks = LEAST_SAVING * trm_hint(trm_elements(y)) <= trm_hint(trm_elements(x));
  if (!d->varies || (!shrinks && !d->rows.selection)) return NULL;
  narrow_op selecting = new_narrow_op(op, (trm_rows){0}), passing = new_narrow_op(op, d->rows);
  trm_view view;
  bool is_view = find_view(op, &view);
  d->selects = shrinks && (is_view ? find_slice(n, &selecting, &view)
                                   : is_gather(op) && find_gather(&selecting));
  if (saving_of(d->rows.selection) > saving_of(selecting.rows.selection) &&
      (is_view ? pass_view(&passing, &view) : pass_rule(n, &passing))) {
    d->selects = false;
    return d->maker = trm_copy(trm_scratch(), &passing, sizeof passing);
  }
  return d->maker = d->selects ? trm_copy(trm_scratch(), &selecting, sizeof selecting) : NULL;
}

/* An op such as Shape reads no element of its operand. */
static bool reads_elements(const narrower *n, const trm_op *op) {
  bool reads = op->def->flags & TRM_OP_EFFECT || op->bodies[0];
  for (int i = 0; i < op->outputs.count; i++) {
    const trm_tensor *y = op->outputs.at[i];
    reads |= demand_of(n, y)->is_read && !y->data && !y->sizes;
  }
  return reads;
}

static void find_demands(narrower *n, trm_ops ops) {
  for (int i = ops.count; i--;) {
    trm_op *op = ops.at[i];
    if (!reads_elements(n, op)) continue;
    const narrow_op *narrow = plan(n, op);
    for (int j = 0; j < op->inputs.count; j++)
      if (op->inputs.at[j])
        require(n, op->inputs.at[j],
                narrow ? (trm_rows){narrow->rows.selection, narrow->inners[j]} : (trm_rows){0});
  }
}

static void find_varying(narrower *n, trm_ops ops, bool is_training) {
  for (int i = 0; i < ops.count; i++) {
    const trm_op *op = ops.at[i];
    bool varies = is_training || op->def->flags & TRM_OP_EFFECT;
    for (int j = 0; j < op->inputs.count; j++)
      varies |= op->inputs.at[j] && demand_of(n, op->inputs.at[j])->varies;
    for (int j = 0; j < op->outputs.count; j++) demand_of(n, op->outputs.at[j])->varies = varies;
  }
}

static trm_tensor *operand_rows(const narrower *n, trm_builder *b, const narrow_op *narrow, int i) {
  trm_tensor *x = narrow->op->inputs.at[i];
  if (!narrow->inners[i]) return x;
  trm_tensor *made = demand_of(n, x)->part;
  return made ? made : trm_take_rows(b, x, (trm_rows){narrow->rows.selection, narrow->inners[i]});
}

static trm_builder builder_like(const trm_op *op) {
  return (trm_builder){op->graph, op->source, .replays = op->is_replay};
}

static void add_narrow_op(narrower *n, const narrow_op *narrow) {
  const trm_op *op = narrow->op;
  trm_builder b = builder_like(op);
  trm_tensors operands = trm_tensors_new(op->inputs.count);
  for (int i = 0; i < operands.count; i++) operands.at[i] = operand_rows(n, &b, narrow, i);
  trm_type type = trm_type_of_rows(&op->outputs.at[0]->type, narrow->rows);
  const trm_row_rule *rule = rule_of(op);
  trm_tensor *y = !rule        ? trm_strided(&b, operands.at[0], &narrow->view, &type)
                  : rule->emit ? rule->emit(&b, op, operands, narrow->rows)
                               : trm_emit_like(&b, op, operands).at[0];
  TRM_ASSERT(trm_types_agree(&y->type, &type));
  demand_of(n, op->outputs.at[0])->part = y;
}

static void replace_selecting_op(narrower *n, const narrow_op *narrow) {
  region *r = region_of(narrow->rows);
  for (int i = 0; i < r->waiting.count; i++) add_narrow_op(n, r->waiting.at[i]);
  r->waiting.count = 0;
  trm_op *old = narrow->op;
  trm_tensor *rows = demand_of(n, old->inputs.at[0])->part;
  if (!rows) return;
  trm_builder b = builder_like(old);
  trm_take_over_result(&b, old, rows, &narrow->view);
}

void trm_narrow(trm_graph *graph, int first, trm_tensors kept, bool is_training) {
  trm_ops ops = trm_ops_since(graph, first);
  narrower n = {TRM_NEW(trm_scratch(), demand, graph->tensors.count), {.arena = trm_scratch()}};
  find_varying(&n, ops, is_training);
  require_whole(&n, kept);
  require_whole(&n, graph->outputs);
  find_demands(&n, ops);
  graph->ops.count = first;
  for (int i = 0; i < ops.count; i++) {
    trm_op *op = ops.at[i];
    TRM_PUSH(&graph->module->arena, graph->ops, op);
    for (int j = 0; j < TRM_COUNT(op->bodies) && op->bodies[j]; j++)
      trm_narrow(op->bodies[j], 0, TRM_NO_TENSORS, is_training);
    const demand *d = op->outputs.count ? demand_of(&n, op->outputs.at[0]) : NULL;
    if (!d || !d->maker || !region_of(d->maker->rows)->pays) continue;
    if (d->selects)
      replace_selecting_op(&n, d->maker);
    else
      TRM_PUSH(trm_scratch(), region_of(d->maker->rows)->waiting, d->maker);
  }
}
