/* For back ends that have no attention of their own. */
#include "ops/primitive/attention.h"
#include "compile/rewrite.h"

static trm_tensors rule(trm_rewriter *r, const trm_op *op, trm_tensors inputs) {
  if (!trm_is_attention(op)) return trm_rewrite_copy(r, op, inputs);
  return trm_only(trm_open_attention(&r->b, op, inputs, 0));
}

void trm_write_out_attention(trm_program *program) {
  if (!trm_has_attention(program->module)) return;
  trm_rewrite(program, &(trm_rewriter){.rule = rule});
  trm_simplify(program);
}
