#include "backend/fusion/fusion.h"

enum { LONG_REDUCTION = 32768 }; /* Elements in all. */

typedef struct {
  const bool *is_static;
  const trm_program *program;
  const trm_rules *rules;
} legaliser;

int64_t trm_divisor(int64_t count, int64_t most) {
  while (count % most) most--;
  return most;
}

static bool is_static(const trm_rewriter *r, const trm_tensor *old) {
  return ((const legaliser *)r->state)->is_static[old->id];
}

static int threads_of(const trm_rewriter *r) {
  return ((const legaliser *)r->state)->program->threads;
}

/* Reduces the outermost reduced axis in two stages, if too few results could be made at once. */
static trm_tensor *legalise_reduce(trm_rewriter *r, const trm_op *op, trm_tensor *x) {
  const trm_reduce_params *params = op->params;
  const trm_type *type = &x->type, *result = &op->outputs.at[0]->type;
  int axis = __builtin_ctzll((uint64_t)params->axes), end = axis;
  int64_t length = 1, count = trm_elements(x), kept = trm_type_elements(result);
  while (end < type->rank && result->dims[end] == 1) length *= type->dims[end++];
  int64_t rows = trm_lines_along(type, axis).outer;
  int64_t enough = ((const legaliser *)r->state)->rules->enough_rows;
  int64_t most = TRM_MIN(TRM_MIN(count / kept / 32, count / 4096), 2 * enough / rows);
  if (count < LONG_REDUCTION || rows >= enough || most < 2 || type->rank == TRM_MAX_RANK)
    return NULL;
  trm_view view;
  trm_view_base(x, &view);
  int64_t parts = trm_divisor(length, most);
  /* A part must end where a run of the operand does. */
  while (parts > 1 && !trm_view_split(&view, count / rows / parts))
    parts = trm_divisor(length, parts - 1);
  if (parts == 1) return NULL;
  trm_type split = {type->dtype, 3, {rows, parts, length / parts}};
  unsigned axes = 4;
  for (int i = end; i < type->rank; i++) {
    axes |= (unsigned)(params->axes >> i & 1) << split.rank;
    split.dims[split.rank++] = type->dims[i];
    if (split.rank == TRM_MAX_RANK) return NULL;
  }
  trm_fn fn = (trm_fn)params->fn;
  trm_tensor *partial = trm_reduce(&r->b, fn, trm_reshape_as(&r->b, x, &split), axes);
  return trm_reshape_as(&r->b, trm_reduce(&r->b, fn, partial, 2), result);
}

static trm_tensor *legalise_matmul(trm_rewriter *r, const trm_op *op, trm_tensor *x,
                                   trm_tensor *y) {
  trm_builder *b = &r->b;
  const trm_type *result = &op->outputs.at[0]->type;
  if (x->type.dtype != TRM_FLOAT32) {
    trm_tensor *terms = trm_mul(b, trm_unsqueeze(b, x, 8), trm_unsqueeze(b, y, 2));
    return trm_reshape_as(b, trm_reduce(b, TRM_ADD, terms, 4), result);
  }
  const legaliser *state = r->state;
  return state->rules->multiply(b, state->program, x, y, is_static(r, op->inputs.at[1]));
}

static trm_tensor *legalise_pad(trm_rewriter *r, const trm_op *op, trm_tensor *x,
                                trm_tensor *value) {
  const trm_type *result = &op->outputs.at[0]->type;
  const trm_pad_params *params = op->params;
  trm_tensor *base =
      is_static(r, op->outputs.at[0])
          ? trm_broadcast(&r->b, value, result)
          : trm_border(&r->b, result, value, params->before, x->type.dims, threads_of(r));
  trm_view inside = trm_part_view(op, 0);
  return trm_place(&r->b, base, x, &inside, TRM_SET);
}

static trm_tensor *legalise_concat(trm_rewriter *r, const trm_op *op, trm_tensors parts) {
  const trm_type *result = &op->outputs.at[0]->type;
  trm_tensor *y = is_static(r, op->outputs.at[0]) ? trm_full(&r->b, result, 0)
                                                  : trm_border(&r->b, result, NULL, NULL, NULL, 1);
  int axis = (int)((const trm_axis_params *)op->params)->axis;
  trm_view view = trm_view_dense(result);
  for (int i = 0; i < parts.count; i++) {
    view.run[axis].size = parts.at[i]->type.dims[axis];
    y = trm_place(&r->b, y, parts.at[i], &view, TRM_SET);
    view.offset += view.run[axis].size * view.run[axis].stride;
  }
  return y;
}

/* Filling memory in each run costs less than keeping a filled copy. */
static trm_tensor *refilled(trm_rewriter *r, trm_tensor *x) {
  trm_scalar value;
  if (!trm_is_uniform(x, &value)) return x;
  const int64_t none[TRM_MAX_RANK] = {0};
  trm_tensor *flat =
      trm_border(&r->b, &(trm_type){x->type.dtype, 1, {trm_elements(x)}},
                 trm_scalar_constant(&r->b, x->type.dtype, value), none, none, threads_of(r));
  return trm_reshape_as(&r->b, flat, &x->type);
}

static trm_tensors rule(trm_rewriter *r, const trm_op *op, trm_tensors inputs) {
  trm_tensor *y = NULL;
  if (op->def == &trm_reduce_def)
    y = legalise_reduce(r, op, inputs.at[0]);
  else if (op->def == &trm_matmul_def)
    y = legalise_matmul(r, op, inputs.at[0], inputs.at[1]);
  else if (op->def == &trm_pad_def)
    y = legalise_pad(r, op, inputs.at[0], inputs.at[1]);
  else if (op->def == &trm_concat_def)
    y = legalise_concat(r, op, inputs);
  else if (op->def->flags & TRM_OP_UPDATES && !is_static(r, op->outputs.at[0]))
    inputs.at[0] = refilled(r, inputs.at[0]);
  return y ? trm_only(y) : trm_rewrite_copy(r, op, inputs);
}

void trm_legalise(trm_program *program, const trm_rules *rules) {
  legaliser state = {trm_find_static(program->module), program, rules};
  trm_rewrite(program, &(trm_rewriter){.rule = rule, .state = &state});
  trm_prune(program);
}
