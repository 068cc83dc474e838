/* A match walks from the last product back to the first. Every tensor on the way has the scores'
 * elements in their order, and nothing else reads it. */
#include "transform/attention.h"

#include <math.h>
#include <string.h>

#include "ops/neural/common.h"
#include "ops/primitive/attention.h"
#include "transform/functionalise.h"

enum {
  RANK = 4,        /* Of the primitive's operands. */
  FEWEST_KEYS = 32 /* Shorter rows of scores take less time as products, and little memory. */
};

typedef struct {
  int readers; /* Of its elements, among the ops that are needed. */
  bool needs_gradient;
} use;

typedef struct {
  const use *uses; /* By the tensor's index. */
  bool is_training;
  trm_size queries, keys;
  trm_tensor *at; /* Where the walk is. */

  double scale, dropout, fill; /* A `fill` is negative. With none it is 0. */
  trm_tensor *mask, *seed;
  bool mask_hides;        /* Otherwise a condition is true where a key is seen. */
  const trm_type *scores; /* The shape that the mask broadcasts to. */
  trm_undefined_rows undefined_rows;
} match;

static bool is(const trm_op *op, const char *type) { return !strcmp(op->def->name, type); }

static bool is_number(const trm_tensor *x, double *out) {
  if (!x || !x->data || x->kind == TRM_TENSOR_VARIABLE || trm_elements(x) != 1) return false;
  trm_scalar value = trm_load(x->type.dtype, x->data, 0);
  *out = trm_is_float(x->type.dtype) ? value.f : (double)value.i;
  return true;
}

static bool has_readers(const match *m, const trm_tensor *x, int count) {
  return x->producer && m->uses[x->index].readers == count;
}

/* Goes on to an operand of the op that makes the current tensor. */
static bool step_to(match *m, int operand) {
  trm_tensor *x = m->at->producer->inputs.at[operand];
  if (!has_readers(m, x, 1) || x->type.dtype != TRM_FLOAT32 ||
      trm_elements(x) != trm_elements(m->at))
    return false;
  m->at = x;
  return true;
}

static bool keeps_order(const trm_op *op) {
  if (is(op, "Cast")) return true; /* From float32, if the walk can go on. */
  if (!(op->def->flags & TRM_OP_VIEW) || op->def->flags & TRM_OP_STOPS_GRADIENT ||
      op->def->max_inputs == TRM_VARIADIC || op->outputs.count != 1)
    return false;
  trm_arena mark = *trm_scratch();
  trm_view view;
  const trm_tensor *base = trm_view_base(trm_view_steps(op, op->inputs).at[0], &view);
  bool keeps = base->kind == TRM_TENSOR_INPUT && trm_view_is_identity(&view, trm_elements(base));
  trm_arena_rewind(trm_scratch(), mark);
  return keeps;
}

/* Passes any reshapes, and gives the op that it has come to. */
static const trm_op *next_op(match *m) {
  while (keeps_order(m->at->producer) && step_to(m, 0)) continue;
  return m->at->producer;
}

static bool ends_as_scores(const match *m, const trm_type *type) {
  return type->rank >= 2 && type->dims[type->rank - 2] == m->queries &&
         type->dims[type->rank - 1] == m->keys;
}

/* Dropout as one op has other draws. So that floating-point checks change none, only a training
 * step takes it in: that is recognised before the checks are known. */
static bool pass_dropout(match *m, const trm_op *op) {
  double is_on = 0, ratio = 0.5;
  if ((trm_input(op, 2) && !is_number(op->inputs.at[2], &is_on)) ||
      (trm_input(op, 1) && !is_number(op->inputs.at[1], &ratio)) || trm_attr_find(op, "seed") ||
      (op->outputs.count > 1 && m->uses[op->outputs.at[1]->index].readers))
    return false;
  m->dropout = is_on ? ratio : 0;
  m->seed = m->dropout ? trm_input(op, 3) : NULL;
  return (!m->dropout || (m->is_training && m->dropout > 0)) && step_to(m, 0);
}

/* Where(IsNaN(p), 0, p), which PyTorch's exporters put after a masked softmax. */
static bool pass_nan_guard(match *m, const trm_op *op) {
  trm_tensor *is_nan = op->inputs.at[0], *p = op->inputs.at[2];
  double zero;
  if (!has_readers(m, is_nan, 1) || !is(is_nan->producer, "IsNaN") ||
      is_nan->producer->inputs.at[0] != p || !has_readers(m, p, 2) ||
      !is_number(op->inputs.at[1], &zero) || zero != 0)
    return false;
  m->undefined_rows = TRM_ZERO_IF_NAN;
  m->at = p;
  return true;
}

static bool pass_softmax(match *m) {
  const trm_op *op = next_op(m);
  if (is(op, "Dropout") && !pass_dropout(m, op)) return false;
  if (is(op = next_op(m), "Where") && !pass_nan_guard(m, op)) return false;
  op = next_op(m);
  const trm_type *type = &m->at->type;
  if (is(op, "SafeSoftmax") && m->undefined_rows == TRM_STAY_NAN)
    m->undefined_rows = TRM_ZERO_IF_HIDDEN;
  else if (!is(op, "Softmax"))
    return false;
  return trm_axis_of(op, m->at, -1) == type->rank - 1 && type->dims[type->rank - 1] == m->keys &&
         step_to(m, 0);
}

static bool pass_factor(match *m, const trm_op *op) {
  double factor = 1;
  int operand = 0;
  if (is(op, "Scale"))
    factor = trm_attr_float(op, "scale", 1);
  else if (is(op, "Div") && is_number(op->inputs.at[1], &factor))
    factor = 1 / factor;
  else if (is(op, "Mul") && is_number(op->inputs.at[0], &factor))
    operand = 1;
  else if (!is(op, "Mul") || !is_number(op->inputs.at[1], &factor))
    return false;
  if (!isnormal((float)(m->scale * factor)) || !step_to(m, operand)) return false;
  m->scale *= factor;
  return true;
}

/* Ends at the result of the first product. */
static bool reach_product(match *m) {
  while (pass_factor(m, next_op(m))) continue;
  const trm_op *op = m->at->producer;
  if (!is(op, "MatMul") || !ends_as_scores(m, &m->at->type)) return false;
  const trm_type *q = &op->inputs.at[0]->type, *k = &op->inputs.at[1]->type;
  trm_size matrices = trm_size_product(m->at->type.dims, m->at->type.rank - 2);
  return TRM_MIN(q->rank, k->rank) >= 2 && trm_size_product(q->dims, q->rank - 2) == matrices &&
         trm_size_product(k->dims, k->rank - 2) == matrices;
}

/* Takes the op for a mask, with the scores as one of its last two operands. */
static bool pass_mask(match *m, const trm_op *op, bool scores_are_last) {
  int last = op->inputs.count - 1;
  trm_tensor *other = op->inputs.at[last - scores_are_last];
  m->scores = &m->at->type;
  if (is(op, "Add")) {
    m->mask = other;
    /* The gradient of a bias is that of all the scores, so nothing would be saved. */
    if (m->uses[other->index].needs_gradient) return false;
  } else {
    m->mask = op->inputs.at[0];
    m->mask_hides = scores_are_last;
    if (!is_number(other, &m->fill) || !(m->fill < 0)) return false;
  }
  return m->scores->rank <= RANK && ends_as_scores(m, m->scores) &&
         step_to(m, last - !scores_are_last);
}

static bool pass_scores(match *m) {
  const trm_op *op = next_op(m);
  if (!is(op, "Add") && !is(op, "Where")) return reach_product(m);
  for (int scores_are_last = 0; scores_are_last < 2; scores_are_last++) {
    match masked = *m;
    if (!pass_mask(&masked, op, scores_are_last) || !reach_product(&masked)) continue;
    *m = masked;
    return true;
  }
  return false;
}

/* With the leading axes of the scores, as batch and heads. */
static trm_tensor *as_heads(trm_builder *b, trm_tensor *x, const trm_type *scores) {
  const trm_size *matrix = &x->type.dims[x->type.rank - 2];
  int leading = scores->rank - 2;
  trm_size heads = leading > 1 ? scores->dims[leading - 1] : 1;
  return trm_reshape(b, x,
                     TRM_DIMS(trm_size_product(scores->dims, leading - (leading > 1)), heads,
                              matrix[0], matrix[1]));
}

/* NULL unless the primitive takes the operands. */
static trm_tensor *attend(trm_builder *b, const match *m, trm_tensor *value) {
  const trm_op *product = m->at->producer;
  const trm_type *scores = m->mask ? m->scores : &m->at->type;
  trm_attending a = {as_heads(b, product->inputs.at[0], scores),
                     trm_swap_axes(b, as_heads(b, product->inputs.at[1], scores), 2, 3),
                     as_heads(b, value, scores), .dropout = m->dropout};
  const trm_size *v = a.value->type.dims;
  bool would_fix_sizes =
      trm_is_symbolic(v[1]) || trm_is_symbolic(v[3]) || trm_is_symbolic(a.key->type.dims[3]);
  if (would_fix_sizes || !trm_can_attend(&a)) return NULL;
  trm_tensor *mask = m->mask_hides ? trm_unary(b, TRM_NOT, m->mask) : m->mask;
  if (mask && scores->rank == 3 && mask->type.rank == 3) mask = trm_unsqueeze(b, mask, 1U << 1);
  const trm_attr attrs[] = {TRM_FLOAT("scale", m->scale), TRM_FLOAT("dropout", m->dropout),
                            TRM_FLOAT("fill", m->fill),
                            TRM_INT("undefined_rows", m->undefined_rows)};
  return trm_emit(b, "ScaledDotProductAttention", TRM_LIST(a.query, a.key, a.value, mask, m->seed),
                  (trm_attrs){attrs, TRM_COUNT(attrs)});
}

static void recognise(match m, trm_op *op) {
  trm_tensor *p = op->inputs.at[0], *value = op->inputs.at[1], *y = op->outputs.at[0];
  if (TRM_MIN(p->type.rank, value->type.rank) < 2 || p->type.dtype != TRM_FLOAT32 ||
      !has_readers(&m, p, 1))
    return;
  m.queries = p->type.dims[p->type.rank - 2];
  m.keys = p->type.dims[p->type.rank - 1];
  m.at = p;
  trm_size matrices = trm_size_product(y->type.dims, y->type.rank - 2);
  if ((!trm_is_symbolic(m.keys) && m.keys < FEWEST_KEYS) || !trm_elements(y) ||
      trm_size_product(p->type.dims, p->type.rank - 2) != matrices ||
      trm_size_product(value->type.dims, value->type.rank - 2) != matrices || !pass_softmax(&m) ||
      !pass_scores(&m))
    return;
  trm_builder b = {op->graph, op->source, .replays = op->is_replay};
  trm_tensor *whole = attend(&b, &m, value);
  if (whole) trm_take_over_result(&b, op, whole, &(trm_view){0, 1, {{trm_elements(y), 1}}});
}

static void add_reader(use *uses, trm_tensors tensors) {
  for (int i = 0; i < tensors.count; i++)
    if (tensors.at[i]) uses[tensors.at[i]->index].readers++;
}

static use *find_uses(const trm_graph *graph, trm_ops ops, trm_tensors kept, trm_tensors trained) {
  use *uses = TRM_NEW(trm_scratch(), use, graph->tensors.count);
  add_reader(uses, kept);
  add_reader(uses, graph->outputs);
  for (int i = ops.count; i--;) {
    const trm_op *op = ops.at[i];
    bool reads = op->def->flags & TRM_OP_EFFECT || op->bodies[0];
    for (int j = 0; j < op->outputs.count; j++) {
      const trm_tensor *y = op->outputs.at[j];
      reads |= uses[y->index].readers && !y->data && !y->sizes; /* Shape reads no element. */
    }
    if (reads) add_reader(uses, op->inputs);
  }
  for (int i = 0; i < trained.count; i++) uses[trained.at[i]->index].needs_gradient = true;
  for (int i = 0; i < ops.count; i++) {
    const trm_op *op = ops.at[i];
    bool needs = false;
    for (int j = 0; !(op->def->flags & TRM_OP_STOPS_GRADIENT) && j < op->inputs.count; j++)
      needs |= op->inputs.at[j] && uses[op->inputs.at[j]->index].needs_gradient;
    for (int j = 0; j < op->outputs.count; j++) {
      const trm_tensor *y = op->outputs.at[j];
      uses[y->index].needs_gradient = needs && trm_is_float(y->type.dtype) && !y->data;
    }
  }
  return uses;
}

void trm_recognise_attention(trm_graph *graph, int first, trm_tensors kept, trm_tensors trained) {
  trm_ops ops = trm_ops_since(graph, first);
  const match start = {.uses = find_uses(graph, ops, kept, trained),
                       .is_training = trained.count > 0,
                       .scale = 1,
                       .undefined_rows = TRM_STAY_NAN};
  graph->ops.count = first;
  for (int i = 0; i < ops.count; i++) {
    trm_op *op = ops.at[i];
    TRM_PUSH(&graph->module->arena, graph->ops, op);
    for (int j = 0; j < TRM_COUNT(op->bodies) && op->bodies[j]; j++)
      trm_recognise_attention(op->bodies[j], 0, TRM_NO_TENSORS,
                              trained.count ? op->bodies[j]->inputs : trained);
    if (is(op, "MatMul") && op->outputs.count && start.uses[op->outputs.at[0]->index].readers)
      recognise(start, op);
  }
}
