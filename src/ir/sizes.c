#include "ir/sizes.h"

#include <float.h>
#include <string.h>

#include "runtime/routines/routines.h"

static void print(trm_text *text, const trm_op *op) {
  for (size_t i = 0; i < op->params_bytes / sizeof(trm_size); i++)
    trm_append(text, "%s%s", i ? "," : " ", trm_show_size(((const trm_size *)op->params)[i]));
}

static bool fold_own(const trm_op *op, const trm_size *const *in, trm_size *out) {
  (void)in;
  memcpy(out, op->params, op->params_bytes);
  return true;
}

const trm_op_def trm_sizes_def = {"Sizes", .flags = TRM_OP_STOPS_GRADIENT,
                                  .routine = &trm_sizes_routine, .fold_sizes = fold_own,
                                  .print = print};

trm_tensor *trm_size_tensor(trm_builder *b, const trm_type *type, const trm_size *sizes) {
  size_t bytes = (size_t)trm_type_elements(type) * sizeof *sizes;
  if (trm_holds_symbols(sizes, bytes))
    return trm_emit_primitive(b, &trm_sizes_def, TRM_NO_TENSORS, sizes, bytes, type);
  void *data = trm_alloc(trm_scratch(), trm_type_bytes(type), 1);
  trm_store_sizes(type, data, sizes);
  return trm_constant(b, type, data);
}

trm_tensor *trm_size_scalar(trm_builder *b, trm_dtype dtype, trm_size size) {
  return trm_size_tensor(b, &(trm_type){.dtype = dtype}, &size);
}

static bool reads_sizes(const trm_op *op) {
  bool any = op->def == &trm_sizes_def && !trm_is_float(op->outputs.at[0]->type.dtype);
  for (int i = 0; i < op->inputs.count; i++) {
    const trm_tensor *x = op->inputs.at[i];
    bool is_known = x->data && x->kind != TRM_TENSOR_VARIABLE && !trm_is_float(x->type.dtype);
    if (trm_elements(x) > TRM_MOST_SIZES || !(x->sizes || is_known)) return false;
    any |= x->sizes != NULL;
  }
  return any;
}

/* An expression neither wraps nor rounds, so it stands for an element only up to this magnitude. */
static int64_t exact_integers(trm_dtype dtype) {
  return dtype == TRM_INT64     ? INT64_MAX
         : dtype == TRM_INT32   ? INT32_MAX
         : dtype == TRM_FLOAT64 ? (int64_t)1 << DBL_MANT_DIG
         : dtype == TRM_FLOAT32 ? 1 << FLT_MANT_DIG
                                : 0;
}

void trm_fold_sizes(trm_op *op) {
  trm_tensor *y = op->outputs.at[0];
  if (!op->def->fold_sizes || trm_elements(y) > TRM_MOST_SIZES || !reads_sizes(op)) return;
  const trm_size **in = TRM_NEW(trm_scratch(), const trm_size *, op->inputs.count);
  for (int i = 0; i < op->inputs.count; i++) in[i] = trm_known_sizes(op->inputs.at[i], "").at;
  trm_size out[TRM_MOST_SIZES];
  if (!op->def->fold_sizes(op, in, out)) return;

  trm_arena *arena = &op->graph->module->arena;
  size_t bytes = (size_t)trm_elements(y) * sizeof *out;
  for (int64_t i = 0; i < trm_elements(y); i++) out[i] = trm_size_settled(out[i]);
  if (!trm_holds_symbols(out, bytes)) {
    void *data = trm_alloc(arena, trm_type_bytes(&y->type), 1);
    trm_store_sizes(&y->type, data, out);
    y->data = data;
    return;
  }
  int64_t exact = exact_integers(y->type.dtype);
  for (int64_t i = 0; i < trm_elements(y); i++)
    if (!exact || !trm_size_le(-exact, out[i]) || !trm_size_le(out[i], exact)) return;
  y->sizes = trm_copy(arena, out, bytes);
}

static trm_tensors as_int64(trm_tensors tensors) {
  trm_tensors copies = trm_tensors_new(tensors.count);
  for (int i = 0; i < tensors.count; i++) {
    copies.at[i] = trm_copy(trm_scratch(), tensors.at[i], sizeof(trm_tensor));
    copies.at[i]->type.dtype = TRM_INT64;
  }
  return copies;
}

/* Handles can be moved as any other numbers. */
bool trm_move_sizes(const trm_op *op, const trm_size *const *in, trm_size *out) {
  if (trm_holds_symbols(op->params, op->params_bytes)) return false;
  trm_op wide = *op;
  wide.inputs = as_int64(op->inputs);
  wide.outputs = as_int64(op->outputs);
  trm_evaluate(&wide, &(trm_buffers){(const void *const *)in, (void *[]){out}});
  return true;
}
