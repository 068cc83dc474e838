/* The primitives that no kernel can hold get routines of the CPU's own. */
#include "backend/cpu/cpu.h"
#include "ops/primitive/attention.h"
#include "ops/primitive/fourier.h"
#include "runtime/cpu/attention.h"
#include "runtime/cpu/doubles.h"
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

/* A thin or small product is left to a kernel, which pads nothing and can join its neighbours. */
static bool is_large_double_product(const trm_op *op) {
  enum { SHORTEST_SIDE = 4, FEWEST_PRODUCTS = 4096 };
  if (op->def != &trm_matmul_def || op->inputs.at[0]->type.dtype != TRM_FLOAT64) return false;
  const trm_size *dims = op->inputs.at[0]->type.dims;
  int64_t m = trm_hint(dims[1]), k = trm_hint(dims[2]),
          n = trm_hint(op->inputs.at[1]->type.dims[2]);
  return TRM_MIN(TRM_MIN(m, n), k) >= SHORTEST_SIDE && m * n >= FEWEST_PRODUCTS / k;
}

static trm_tensor *multiply_doubles(trm_builder *b, const trm_op *op, trm_tensor *x,
                                    trm_tensor *y) {
  static const trm_op_def def = {"DoubleProduct", .routine = &trm_double_product_routine};
  trm_double_product params = {.isa = trm_target_of(b)->isa, .depth = x->type.dims[2]};
  trm_tensors inputs = TRM_LIST(trm_stack_of(x, &params.a), trm_stack_of(y, &params.b));
  return trm_emit_primitive(b, &def, inputs, &params, sizeof params, &op->outputs.at[0]->type);
}

static bool has_own_routine(const trm_op *op) {
  return trm_is_attention(op) || op->def == &trm_fourier_def || op->def == &trm_sort_def ||
         op->def == &trm_scan_def || is_large_double_product(op);
}

static trm_tensor *bound(trm_builder *b, const trm_op *op, trm_tensors inputs) {
  if (trm_is_attention(op)) return attend(b, op, inputs);
  if (op->def == &trm_fourier_def) return trm_fast_fourier(b, op, inputs.at[0]);
  if (op->def == &trm_matmul_def) return multiply_doubles(b, op, inputs.at[0], inputs.at[1]);
  return along_lines(b, op, inputs.at[0]);
}

static trm_tensors rule(trm_rewriter *r, const trm_op *op, trm_tensors inputs) {
  trm_tensor *y = has_own_routine(op) ? bound(&r->b, op, inputs) : NULL;
  return y ? trm_only(y) : trm_rewrite_copy(r, op, inputs);
}

void trm_bind_routines(trm_program *program) {
  bool any = false;
  for (int i = 0; i < program->module->ops.count; i++)
    any |= has_own_routine(program->module->ops.at[i]);
  if (any) trm_rewrite(program, &(trm_rewriter){.rule = rule});
}
