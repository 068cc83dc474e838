/* Primitives as products, for back ends that have no routine for them. */
#include "compile/rewrite.h"
#include "ops/primitive/attention.h"
#include "ops/primitive/fourier.h"

static trm_tensors open_attention(trm_rewriter *r, const trm_op *op, trm_tensors inputs) {
  if (!trm_is_attention(op)) return trm_rewrite_copy(r, op, inputs);
  return trm_only(trm_open_attention(&r->b, op, inputs, 0));
}

void trm_write_out_attention(trm_program *program) {
  if (!trm_has_attention(program->module)) return;
  trm_rewrite(program, &(trm_rewriter){.rule = open_attention});
  trm_simplify(program);
}

static trm_tensors open_transform(trm_rewriter *r, const trm_op *op, trm_tensors inputs) {
  if (op->def != &trm_fourier_def) return trm_rewrite_copy(r, op, inputs);
  return trm_only(trm_fourier_by_products(&r->b, inputs.at[0], *(const trm_transform *)op->params));
}

void trm_write_out_transforms(trm_program *program) {
  bool any = false;
  for (int i = 0; i < program->module->ops.count; i++)
    any |= program->module->ops.at[i]->def == &trm_fourier_def;
  if (!any) return;
  trm_rewrite(program, &(trm_rewriter){.rule = open_transform});
  trm_simplify(program);
}
