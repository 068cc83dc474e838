#include <math.h>
#include <string.h>

#include "base/table.h"
#include "compile/rewrite.h"

typedef struct {
  trm_table seen; /* From what a value is to the value. */
  TRM_VEC(const trm_graph *) enclosing;
  TRM_VEC(char) key;
} simplifier;

static void add_to_key(simplifier *s, const void *data, size_t bytes) {
  for (size_t i = 0; i < bytes; i++) TRM_PUSH(trm_scratch(), s->key, ((const char *)data)[i]);
}

static bool is_visible(const trm_rewriter *r, const trm_tensor *x) {
  const simplifier *s = r->state;
  bool visible = x->kind == TRM_TENSOR_CONSTANT || x->graph == r->b.graph;
  for (int i = 0; i < s->enclosing.count; i++) visible |= x->graph == s->enclosing.at[i];
  return visible;
}

static trm_tensor *merged(trm_rewriter *r, trm_tensor *x);

static void describe(trm_rewriter *r, const trm_tensor *x) {
  simplifier *s = r->state;
  const trm_op *op = x->producer;
  s->key.count = 0;
  add_to_key(s, &x->type, offsetof(trm_type, dims) + (size_t)x->type.rank * sizeof(int64_t));
  add_to_key(s, &(const void *){op ? op->def : NULL}, sizeof(void *));
  if (!op) {
    add_to_key(s, x->data, trm_type_bytes(&x->type));
    return;
  }
  for (int i = 0; i < op->inputs.count; i++) add_to_key(s, &op->inputs.at[i]->id, sizeof(int));
  size_t bytes = op->params_bytes;
  while (bytes && !((const char *)op->params)[bytes - 1]) bytes--;
  add_to_key(s, op->params, bytes);
}

/* The first visible value that equals `x`, a value of the new module. Views of constants stay, so
 * that later passes see a broadcast for what it is. */
static trm_tensor *merged(trm_rewriter *r, trm_tensor *x) {
  simplifier *s = r->state;
  trm_op *op = x->producer;
  if (op && (op->def->flags & (TRM_OP_EFFECT | TRM_OP_OPAQUE) || op->bodies[0])) return x;
  if (!op && (!x->data || trm_elements(x) > TRM_FOLD_ELEMENTS)) return x;
  if (op && x->data && (op->def != &trm_view_def || trm_elements(x) == 1))
    x = trm_tensor_new(r->b.graph, TRM_TENSOR_CONSTANT, NULL, &x->type, x->data);
  if (op && x->sizes && op->def != &trm_sizes_def &&
      (op->def != &trm_view_def || trm_elements(x) == 1))
    x = trm_size_tensor(&r->b, &x->type, x->sizes);
  describe(r, x);
  trm_tensor **first = (trm_tensor **)trm_table_slot(&s->seen, s->key.at, (size_t)s->key.count);
  if (!*first || !is_visible(r, *first)) *first = x;
  return *first;
}

static bool is_exactly(trm_tensor *x, double number) {
  trm_scalar value;
  if (!trm_is_uniform(x, &value)) return false;
  if (!trm_is_float(x->type.dtype)) return value.i == (int64_t)number;
  return value.f == number && !signbit(value.f) == !signbit(number);
}

/* Only identities that hold for NaN, infinities and the sign of zero. */
static trm_tensor *without_idle_work(const trm_op *op, trm_tensor *const *x) {
  trm_fn fn = trm_fn_of(op);
  trm_scalar condition;
  if (fn == TRM_SELECT && trm_is_uniform(x[0], &condition)) return x[condition.i ? 1 : 2];
  if (fn == TRM_SELECT && x[1] == x[2]) return x[1];
  if ((fn == TRM_MUL || fn == TRM_DIV) && is_exactly(x[1], 1)) return x[0];
  if (fn == TRM_MUL && is_exactly(x[0], 1)) return x[1];
  if ((fn == TRM_SUB && is_exactly(x[1], 0)) || (fn == TRM_ADD && is_exactly(x[1], -0.0)))
    return x[0];
  return NULL;
}

/* Along an axis where every operand repeats, the function is applied once. */
static trm_tensor *before_broadcast(trm_rewriter *r, const trm_op *op, trm_tensors inputs) {
  const trm_type *result = &op->outputs.at[0]->type;
  trm_type small = *result;
  trm_view views[3];
  trm_tensor *bases[3];
  for (int i = 0; i < inputs.count; i++) bases[i] = trm_axis_view(inputs.at[i], &views[i]);
  for (int axis = 0; axis < small.rank; axis++) {
    bool repeats = true;
    for (int i = 0; i < inputs.count; i++) repeats &= !views[i].run[axis].stride;
    if (repeats) small.dims[axis] = 1;
    for (int i = 0; i < inputs.count; i++) views[i].run[axis].size = small.dims[axis];
  }
  if (trm_same_shape(&small, result)) return NULL;
  for (int i = 0; i < inputs.count; i++)
    bases[i] = merged(r, trm_strided(&r->b, bases[i], &views[i], &small));
  trm_tensor *y = trm_emit_primitive(&r->b, op->def, (trm_tensors){bases, inputs.count, 0},
                                     op->params, op->params_bytes, &small);
  return trm_broadcast(&r->b, merged(r, y), result);
}

/* Parts that lie in one tensor just as they would in the result, as after a split, need no copy. */
static trm_tensor *rejoined(trm_builder *b, const trm_op *op, trm_tensors parts) {
  const trm_type *result = &op->outputs.at[0]->type;
  int64_t axis = ((const trm_axis_params *)op->params)->axis;
  trm_view found, whole = trm_view_dense(result);
  trm_tensor *base = trm_view_base(parts.at[0], &found);
  whole.offset = found.offset;
  trm_view placed = whole;
  for (int i = 0; i < parts.count; i++) {
    placed.run[axis].size = parts.at[i]->type.dims[axis];
    if (trm_view_base(parts.at[i], &found) != base || !trm_view_equal(&found, &placed)) return NULL;
    placed.offset = trm_size_mad(placed.run[axis].size, placed.run[axis].stride, placed.offset);
  }
  return trm_strided(b, base, &whole, result);
}

/* A value of the body is known by its place in it. */
static void describe_operands(simplifier *s, const trm_graph *body, trm_tensors operands) {
  for (int i = 0; i < operands.count; i++) {
    const trm_tensor *x = operands.at[i];
    bool is_literal = x->kind == TRM_TENSOR_CONSTANT && trm_elements(x) <= TRM_FOLD_ELEMENTS;
    bool is_own = x->graph == body && x->kind != TRM_TENSOR_CONSTANT;
    int place = is_literal    ? 0
                : !is_own     ? x->id
                : x->producer ? x->producer->id - body->ops.at[0]->id
                              : -1 - x->index;
    add_to_key(s, (int[]){is_literal, is_own, place, operands.count}, sizeof(int[4]));
    add_to_key(s, &x->type, offsetof(trm_type, dims) + (size_t)x->type.rank * sizeof(int64_t));
    if (is_literal) add_to_key(s, x->data, trm_type_bytes(&x->type));
  }
}

/* The results of the first loop in its graph that equals this one, if it is counted and only
 * computes. */
static trm_tensors merged_loop(simplifier *s, const trm_op *loop) {
  const trm_graph *body = loop->bodies[0];
  if (!trm_attr_find(loop, "count")) return loop->outputs;
  s->key.count = 0;
  add_to_key(s, (int64_t[]){-1, loop->graph->id, trm_attr_symbolic(loop, "count", 0)},
             sizeof(int64_t[3]));
  describe_operands(s, body, loop->inputs);
  for (int i = 0; i < body->ops.count; i++) {
    const trm_op *op = body->ops.at[i];
    if (op->def->flags & (TRM_OP_EFFECT | TRM_OP_OPAQUE) || op->bodies[0] || op->outputs.count != 1)
      return loop->outputs;
    add_to_key(s, &(const void *){op->def}, sizeof(void *));
    add_to_key(s, op->params, op->params_bytes);
    describe_operands(s, body, op->inputs);
    describe_operands(s, body, op->outputs);
  }
  describe_operands(s, body, body->outputs);
  const trm_op **first = (const trm_op **)trm_table_slot(&s->seen, s->key.at, (size_t)s->key.count);
  if (!*first) *first = loop;
  return (*first)->outputs;
}

static trm_tensors simplify_region_op(trm_rewriter *r, const trm_op *op, trm_tensors inputs) {
  simplifier *s = r->state;
  trm_scalar condition;
  if (op->def == TRM_IF_DEF && trm_is_uniform(inputs.at[0], &condition))
    return trm_rewrite_inline(r, op->bodies[!condition.i], TRM_NO_TENSORS);
  if (op->def == TRM_REPEAT_DEF && trm_attr_symbolic(op, "count", -1) == 1)
    return trm_rewrite_inline(r, op->bodies[0], inputs);
  TRM_PUSH(trm_scratch(), s->enclosing, r->b.graph);
  trm_tensors results = trm_rewrite_copy(r, op, inputs);
  s->enclosing.count--;
  return op->def == TRM_REPEAT_DEF && results.count ? merged_loop(s, results.at[0]->producer)
                                                    : results;
}

static trm_tensors rule(trm_rewriter *r, const trm_op *op, trm_tensors inputs) {
  for (int i = 0; i < inputs.count; i++)
    if (inputs.at[i]->kind == TRM_TENSOR_CONSTANT) inputs.at[i] = merged(r, inputs.at[i]);
  if (op->bodies[0]) return simplify_region_op(r, op, inputs);
  if (op->outputs.count != 1) return trm_rewrite_copy(r, op, inputs);
  trm_tensor *y = NULL;
  if (op->def == &trm_map_def && !(y = without_idle_work(op, inputs.at)))
    y = before_broadcast(r, op, inputs);
  if (op->def == &trm_concat_def) y = rejoined(&r->b, op, inputs);
  return trm_only(merged(r, y ? y : trm_rewrite_copy(r, op, inputs).at[0]));
}

void trm_simplify(trm_program *program) {
  simplifier s = {.seen = {.arena = trm_scratch()}};
  trm_rewrite(program, &(trm_rewriter){.rule = rule, .state = &s});
  trm_prune_loops(program);
}
