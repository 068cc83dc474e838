/* Other answers than infinity to an overflow of float16. Ops compute in a wider type, so each such
 * overflow happens in a cast. Infinities that were there before it, as in masks, stay. */
#include <math.h>

#include "compile/rewrite.h"

static bool may_overflow(const trm_op *op) {
  if (op->def != &trm_map_def || trm_fn_of(op) != TRM_CAST ||
      op->outputs.at[0]->type.dtype != TRM_FLOAT16)
    return false;
  const trm_tensor *x = op->inputs.at[0];
  if (trm_made_by(x, &trm_map_def) && trm_fn_of(x->producer) == TRM_CAST &&
      x->producer->inputs.at[0]->type.dtype == TRM_FLOAT16)
    return false;
  return trm_dtype_size(x->type.dtype) > 1;
}

static trm_tensors rule(trm_rewriter *r, const trm_op *op, trm_tensors inputs) {
  if (!may_overflow(op)) return trm_rewrite_copy(r, op, inputs);
  trm_builder *b = &r->b;
  trm_tensor *x = inputs.at[0];
  if (x->type.dtype != TRM_FLOAT64) x = trm_cast(b, x, TRM_FLOAT32);
  trm_tensor *size = trm_unary(b, TRM_ABS, x);
  trm_tensor *held =
      *(const trm_overflow *)r->state == TRM_OVERFLOW_NAN
          ? trm_select(b, trm_with(b, TRM_LT, size, TRM_FLOAT16_OVERFLOW), x, trm_like(b, x, NAN))
          : trm_with(b, TRM_MINIMUM, trm_with(b, TRM_MAXIMUM, x, -TRM_FLOAT16_MAX),
                     TRM_FLOAT16_MAX);
  trm_tensor *is_finite = trm_with(b, TRM_LT, size, INFINITY);
  return trm_only(trm_cast(b, trm_select(b, is_finite, held, x), TRM_FLOAT16));
}

void trm_replace_overflows(trm_program *program) {
  trm_overflow answer = program->options->float16_overflow;
  bool is_needed = false;
  for (int i = 0; answer != TRM_OVERFLOW_INFINITY && i < program->module->ops.count; i++)
    is_needed |= may_overflow(program->module->ops.at[i]);
  if (is_needed) trm_rewrite(program, &(trm_rewriter){.rule = rule, .state = &answer});
}
