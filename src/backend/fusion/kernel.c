/* A kernel as an op: its operands, and which buffers they may share. */
#include "backend/fusion/kernel.h"

#include "base/formulas.h"

static void print_head(trm_text *text, const trm_op *op) {
  trm_append(text, " %s", ((const trm_head *)op->params)->name);
}

const trm_op_def trm_head_def = {"Head", .print = print_head};

void trm_kernel_arguments(const trm_op *op, const trm_buffers *io, trm_copy_fn *copy, void *context,
                          void **out_arguments) {
  const trm_kernel *kernel = (const trm_kernel *)op->def;
  int count = 0;
  for (int i = 0; i < kernel->steps.count; i++) {
    const trm_step *step = &kernel->steps.at[i];
    if (!trm_is_access(step)) continue;
    int output = step->operand - op->inputs.count;
    char *memory = output < 0 ? (char *)io->in[step->operand] : io->out[output];
    if (step->base && memory != io->in[step->base - 1])
      copy(context, memory, io->in[step->base - 1], trm_type_bytes(&op->outputs.at[output]->type));
    out_arguments[count++] = memory + step->view->offset * (int64_t)trm_dtype_size(step->dtype);
  }
  out_arguments[count] = kernel->sizes.at;
}

/* Each element is loaded before it is stored if both go through one view, and no later phase comes
 * back for it. */
static bool may_overwrite(const trm_op *op, int output, int input) {
  const trm_kernel *kernel = (const trm_kernel *)op->def;
  const trm_step *store = NULL;
  int last_phase = 0;
  for (int i = 0; i < kernel->steps.count; i++) {
    const trm_step *step = &kernel->steps.at[i];
    if (step->kind == TRM_STEP_REDUCE) last_phase = TRM_MAX(last_phase, step->phase - 1);
    if (step->kind != TRM_STEP_STORE) continue;
    last_phase = TRM_MAX(last_phase, step->phase);
    if (step->operand == op->inputs.count + output) store = step;
  }
  if (!store || input < kernel->head_inputs || (store->base && store->base != input + 1))
    return false;
  for (int i = 0; i < kernel->steps.count; i++) {
    const trm_step *step = &kernel->steps.at[i];
    if (step != store && step->base == input + 1) return false;
    if (step->kind != TRM_STEP_LOAD || step->operand != input) continue;
    if (step->inputs || kernel->is_serial || store->phase < last_phase ||
        trm_dtype_size(step->dtype) != trm_dtype_size(store->dtype) ||
        !trm_view_equal(step->view, store->view))
      return false;
  }
  return true;
}

static void print(trm_text *text, const trm_op *op) {
  const trm_kernel *kernel = (const trm_kernel *)op->def;
  if (kernel->head) trm_append(text, " %s", kernel->head->name);
  for (int i = 0; i < kernel->steps.count; i++) {
    const trm_step *step = &kernel->steps.at[i];
    if (step->kind == TRM_STEP_APPLY || step->kind == TRM_STEP_REDUCE)
      trm_append(text, " %s%s", step->kind == TRM_STEP_REDUCE ? "reduce-" : "",
                 trm_function_of(step->fn)->name);
    else if (step->indexed.size)
      trm_append(text, step->kind == TRM_STEP_LOAD ? " gather" : " scatter");
    else if (step->base)
      trm_append(text, " place");
  }
}

static void add_view(trm_text *bytes, const trm_view *view) {
  if (view) trm_append_bytes(bytes, view, trm_view_bytes(view));
}

static bool identify(trm_text *bytes, const trm_op *op) {
  const trm_kernel *kernel = (const trm_kernel *)op->def;
  int64_t whole[] = {kernel->count, kernel->steps.count, kernel->reduction != NULL};
  trm_append_bytes(bytes, whole, sizeof whole);
  add_view(bytes, kernel->reduction);
  for (int i = 0; i < kernel->steps.count; i++) {
    const trm_step *step = &kernel->steps.at[i];
    int64_t fields[] = {
        step->kind,           step->dtype,     step->fn,          step->inputs, step->in[0],
        step->in[1],          step->in[2],     step->operand,     step->base,   step->indexed.size,
        step->indexed.stride, step->literal.i, step->view != NULL};
    trm_append_bytes(bytes, fields, sizeof fields);
    add_view(bytes, step->view);
  }
  return !kernel->head;
}

static void bind_sizes(const trm_op *op, trm_formulas *formulas) {
  trm_kernel *kernel = (trm_kernel *)op->def;
  trm_bind_size(formulas, &kernel->count);
  trm_bind_size(formulas, &kernel->outer_count);
  trm_bind_sizes(formulas, kernel->head, kernel->head_bytes);
  for (int i = 0; i < kernel->sizes.count; i++) trm_bind_size(formulas, &kernel->sizes.at[i]);
  for (int i = 0; i < kernel->steps.count; i++)
    if (trm_is_access(&kernel->steps.at[i]))
      trm_bind_size(formulas, (trm_size *)&kernel->steps.at[i].view->offset);
}

void trm_define_kernel(trm_kernel *kernel, unsigned flags) {
  kernel->def = (trm_op_def){"Kernel",
                             .flags = flags,
                             .print = print,
                             .may_overwrite = may_overwrite,
                             .identify = identify,
                             .bind_sizes = bind_sizes};
}

trm_kernel *trm_kernel_of(const trm_op *op) {
  return op->def->print == print ? (trm_kernel *)op->def : NULL;
}

void trm_describe_kernel(const trm_op *op, trm_work *work) {
  const trm_kernel *kernel = trm_kernel_of(op);
  *work = (trm_work){work->name, kernel->sources.at, kernel->sources.count,
                     kernel->head ? kernel->head->flops : 0};
  for (int i = 0; i < kernel->head_inputs; i++)
    work->bytes += (int64_t)trm_type_bytes(&op->inputs.at[i]->type);
  for (int i = 0; i < kernel->steps.count; i++) {
    const trm_step *step = &kernel->steps.at[i];
    if (step->kind == TRM_STEP_APPLY || step->kind == TRM_STEP_REDUCE)
      work->flops += (double)kernel->count;
    if (!trm_is_access(step)) continue;
    int output = step->operand - op->inputs.count;
    const trm_tensor *x = output < 0 ? op->inputs.at[step->operand] : op->outputs.at[output];
    work->bytes += TRM_MIN(trm_elements(x), kernel->count) * (int64_t)trm_dtype_size(step->dtype);
  }
}
