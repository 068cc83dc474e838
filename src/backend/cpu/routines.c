/* The primitives that no kernel can hold get routines of the CPU's own. */
#include "backend/cpu/cpu.h"
#include "ops/primitive/attention.h"
#include "runtime/cpu/attention.h"
#include "runtime/cpu/lines.h"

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

static trm_tensor *attend(trm_builder *b, const trm_op *op, trm_tensors inputs) {
  trm_cpu_attention params = {*(const trm_attention *)op->params, trm_target_of(b)->isa};
  for (int i = 0; i < inputs.count; i++)
    if (i != TRM_DROPOUT_SEED && i != TRM_RESULT)
      inputs.at[i] = locate(inputs.at[i], &params.strides[i]);
  const trm_op_def *def = op->def == &trm_attention_def ? &forward_def : &backward_def;
  return trm_emit_primitive(b, def, inputs, &params, sizeof params, &op->outputs.at[0]->type);
}

static void print_sort(trm_text *text, const trm_op *op) { trm_sort_def.print(text, op); }

static const trm_op_def sort_def = {"Sort", .routine = &trm_cpu_sort_routine, .print = print_sort};
static const trm_op_def scan_def = {"Scan", .routine = &trm_cpu_scan_routine,
                                    .print = trm_print_axis_params};

/* The same values in a type that the routines take, if there is one. */
static trm_tensor *widened(trm_builder *b, trm_tensor *x) {
  trm_dtype dtype = x->type.dtype;
  if (trm_is_float(dtype) || trm_is_line_type(dtype) || dtype == TRM_UINT64) return trm_widen(b, x);
  return trm_cast(b, x, dtype == TRM_UINT32 ? TRM_INT64 : TRM_INT32);
}

/* NULL if the plain routine must do. */
static trm_tensor *along_lines(trm_builder *b, const trm_op *op, trm_tensor *x) {
  x = widened(b, x);
  trm_type result = op->outputs.at[0]->type;
  if (!trm_is_line_type(x->type.dtype)) return NULL;
  if (op->def == &trm_sort_def)
    return trm_emit_primitive(b, &sort_def, TRM_LIST(x), op->params, op->params_bytes, &result);
  int64_t fn = ((const trm_axis_params *)op->params)->fn;
  if (fn == TRM_AND || fn == TRM_OR || result.dtype == TRM_BOOL) return NULL;
  return trm_cast(
      b, trm_emit_primitive(b, &scan_def, TRM_LIST(x), op->params, op->params_bytes, &x->type),
      result.dtype);
}

static bool has_own_routine(const trm_op *op) {
  return trm_is_attention(op) || op->def == &trm_sort_def || op->def == &trm_scan_def;
}

static trm_tensors rule(trm_rewriter *r, const trm_op *op, trm_tensors inputs) {
  trm_tensor *y = !has_own_routine(op)   ? NULL
                  : trm_is_attention(op) ? attend(&r->b, op, inputs)
                                         : along_lines(&r->b, op, inputs.at[0]);
  return y ? trm_only(y) : trm_rewrite_copy(r, op, inputs);
}

void trm_bind_routines(trm_program *program) {
  bool any = false;
  for (int i = 0; i < program->module->ops.count; i++)
    any |= has_own_routine(program->module->ops.at[i]);
  if (any) trm_rewrite(program, &(trm_rewriter){.rule = rule});
}
