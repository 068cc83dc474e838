/* Attention on the CPU. */
#include "runtime/cpu/attention.h"
#include "backend/cpu/cpu.h"
#include "ops/primitive/attention.h"

static void print(trm_text *text, const trm_op *op) { trm_attention_def.print(text, op); }

static const trm_op_def forward_def = {"Attention", .routine = &trm_attention_routine,
                                       .print = print};
static const trm_op_def backward_def = {"AttentionGradient",
                                        .routine = &trm_attention_gradient_routine, .print = print};

/* Gives the tensor that holds the elements of `x`. */
static trm_tensor *locate(trm_tensor *x, trm_strides *out) {
  trm_view view;
  trm_tensor *base = trm_axis_view(x, &view);
  out->offset = view.offset;
  for (int i = 0, missing = TRM_COUNT(out->of) - x->type.rank; i < x->type.rank; i++)
    out->of[missing + i] = x->type.dims[i] == 1 ? 0 : view.run[i].stride;
  return base;
}

static trm_tensors rule(trm_rewriter *r, const trm_op *op, trm_tensors inputs) {
  if (!trm_is_attention(op)) return trm_rewrite_copy(r, op, inputs);
  trm_cpu_attention params = {*(const trm_attention *)op->params, *(const int *)r->state};
  for (int i = 0; i < inputs.count; i++)
    if (i != TRM_DROPOUT_SEED && i != TRM_RESULT)
      inputs.at[i] = locate(inputs.at[i], &params.strides[i]);
  const trm_op_def *def = op->def == &trm_attention_def ? &forward_def : &backward_def;
  return trm_only(
      trm_emit_primitive(&r->b, def, inputs, &params, sizeof params, &op->outputs.at[0]->type));
}

void trm_bind_attention(trm_program *program) {
  if (trm_has_attention(program->module))
    trm_rewrite(program, &(trm_rewriter){.rule = rule, .state = &program->threads});
}
