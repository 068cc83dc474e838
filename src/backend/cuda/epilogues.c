/* What cuBLASLt can do to a product before it stores it. */
#include "backend/cuda/cuda.h"

typedef struct {
  const trm_program *program;
  const int *uses; /* By old tensor. */
} absorber;

/* The float32 product that has become the old tensor's base, if nothing else reads that. */
static const trm_op *sole_product(trm_rewriter *r, const trm_op *op, int input,
                                  trm_view *out_view) {
  const int *uses = ((const absorber *)r->state)->uses;
  trm_tensor *x = op->inputs.at[input], *base = trm_view_base(x, out_view);
  if (uses[x->id] > 1 || uses[base->id] > 1 || base->graph != op->graph) return NULL;
  base = trm_rewritten(r, base);
  return trm_made_by(base, &trm_gpu_product_def) && base->type.dtype == TRM_FLOAT32 ? base->producer
                                                                                    : NULL;
}

/* NULL if cuBLASLt cannot. */
static trm_tensor *emit_product(trm_rewriter *r, const trm_op *old, const trm_gpu_product *p,
                                trm_tensor *bias, trm_type result) {
  if (!trm_can_multiply(((const absorber *)r->state)->program, p)) return NULL;
  trm_tensor *operands[] = {old->inputs.at[0], old->inputs.at[1], bias};
  result.dtype = (trm_dtype)p->result_dtype;
  return trm_emit_primitive(&r->b, old->def, (trm_tensors){operands, 2 + (bias != NULL), 0}, p,
                            sizeof *p, &result);
}

static trm_tensor *absorb_bias(trm_rewriter *r, const trm_op *op, int input, trm_tensor *other) {
  trm_view view, along;
  const trm_op *product = sole_product(r, op, input, &view);
  if (!product) return NULL;
  trm_gpu_product p = *(const trm_gpu_product *)product->params;
  trm_tensor *bias = trm_view_base(other, &along);
  if (p.has_bias || p.batch > 1 || p.m == 1 || p.n == 1 ||
      !trm_view_is_identity(&view, p.m * p.n) ||
      !trm_view_equal(&along, &(trm_view){0, 2, {{p.m, 0}, {p.n, 1}}}))
    return NULL;
  p.has_bias = true;
  return emit_product(r, product, &p, bias, op->outputs.at[0]->type);
}

static trm_tensor *absorb_rounding(trm_rewriter *r, const trm_op *op) {
  trm_view view;
  const trm_type *result = &op->outputs.at[0]->type;
  const trm_op *product = sole_product(r, op, 0, &view);
  if (!product) return NULL;
  trm_gpu_product p = *(const trm_gpu_product *)product->params;
  trm_tensor *bias = p.has_bias ? trm_narrow_source(&r->b, product->inputs.at[2]) : NULL;
  if (p.dtype != result->dtype || (p.has_bias && (!bias || bias->type.dtype != p.dtype)))
    return NULL;
  p.result_dtype = p.dtype;
  trm_tensor *y = emit_product(r, product, &p, bias ? trm_aligned(&r->b, bias) : NULL,
                               product->outputs.at[0]->type);
  return y ? trm_strided(&r->b, y, &view, result) : NULL;
}

static trm_tensors rule(trm_rewriter *r, const trm_op *op, trm_tensors inputs) {
  trm_tensor *y = NULL;
  for (int i = 0; op->def == &trm_map_def && trm_fn_of(op) == TRM_ADD && i < 2 && !y; i++)
    y = absorb_bias(r, op, i, inputs.at[1 - i]);
  if (op->def == &trm_map_def && trm_fn_of(op) == TRM_CAST) y = absorb_rounding(r, op);
  return y ? trm_only(y) : trm_rewrite_copy(r, op, inputs);
}

void trm_absorb_epilogues(trm_program *program) {
  absorber state = {program, trm_count_uses(program->module)};
  trm_rewrite(program, &(trm_rewriter){.rule = rule, .state = &state});
  trm_prune(program);
}
