/* A kernel as an op: its operands, and which buffers they may share. */
#include "backend/fusion/kernel.h"

#include "compile/export.h"

static void print_head(trm_text *text, const trm_op *op) {
  trm_append(text, " %s", ((const trm_head *)op->params)->kind->name);
}

const trm_op_def trm_head_def = {"Head", .print = print_head};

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
  if (kernel->head) trm_append(text, " %s", kernel->head->kind->name);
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

static const trm_interpretation *export_interpretation(trm_exporter *e,
                                                       const trm_interpretation *given) {
  trm_interpretation *k = trm_copy(e->arena, given, sizeof *k);
  size_t loop_bytes = (size_t)k->loop_count * sizeof(trm_size);
  k->sizes = trm_export_words(e, k->sizes, loop_bytes);
  k->units = trm_export_words(e, k->units, loop_bytes);
  k->steps = trm_copy(e->arena, k->steps, (size_t)k->step_count * sizeof *k->steps);
  for (trm_instruction *step = k->steps; step < k->steps + k->step_count; step++) {
    if (step->strides) step->strides = trm_export_words(e, step->strides, loop_bytes);
    if (step->view) step->view = trm_export_words(e, step->view, sizeof *step->view);
    trm_export_size(e, &step->indexed.size);
    trm_export_size(e, &step->indexed.stride);
  }
  return k;
}

static void export(trm_exporter *e, const trm_op *op, trm_operation *out) {
  const trm_kernel *kernel = (const trm_kernel *)op->def;
  trm_kernel_params *params = out->params = TRM_NEW(e->arena, trm_kernel_params, 1);
  *params = (trm_kernel_params){
      .accesses = TRM_NEW(e->arena, trm_access, kernel->steps.count),
      .sizes =
          trm_export_words(e, kernel->sizes.at, (size_t)kernel->sizes.count * sizeof(trm_size)),
      .size_count = kernel->sizes.count,
      .count = kernel->count,
      .head = kernel->head ? trm_export_words(e, kernel->head, kernel->head->kind->bytes) : NULL,
      .head_inputs = kernel->head_inputs,
      .code = kernel->code,
      .interpretation =
          kernel->interpretation ? export_interpretation(e, kernel->interpretation) : NULL,

      .cost = kernel->cost,
      .outer_count = kernel->outer_count,
      .has_owners = kernel->has_owners,
      .can_prefetch = kernel->can_prefetch};
  trm_export_size(e, &params->count);
  trm_export_size(e, &params->outer_count);
  for (int i = 0; i < kernel->steps.count; i++) {
    const trm_step *step = &kernel->steps.at[i];
    params->arithmetic += step->kind == TRM_STEP_APPLY || step->kind == TRM_STEP_REDUCE;
    if (!trm_is_access(step)) continue;
    trm_access *access = &params->accesses[params->access_count++];
    *access = (trm_access){step->operand, step->base, step->view->offset,
                           (int64_t)trm_dtype_size(step->dtype)};
    trm_export_size(e, &access->offset);
  }
  trm_export_sources(e, out, kernel->sources.at, kernel->sources.count);
}

void trm_define_kernel(trm_kernel *kernel, unsigned flags) {
  kernel->def = (trm_op_def){"Kernel",
                             .flags = flags,
                             .print = print,
                             .may_overwrite = may_overwrite,
                             .identify = identify,
                             .routine = &trm_kernel_routine,
                             .export = export};
}

trm_kernel *trm_kernel_of(const trm_op *op) {
  return op->def->print == print ? (trm_kernel *)op->def : NULL;
}
