/* Floating-point checks. A cheap test for anything not finite runs with the op; only if it finds
 * something does a Trap look closer, and decide whether this op made it. */

#include "compile/program.h"

static const trm_op_def trap_def = {"Trap", .flags = TRM_OP_EFFECT | TRM_OP_MAY_STOP,
                                    .routine = &trm_trap_routine};

static void add_trap(trm_builder *b, unsigned flags, trm_tensors inputs) {
  size_t bytes = sizeof(trm_trap_params) + (size_t)inputs.count * sizeof(struct trm_reading);
  trm_trap_params *params = trm_alloc(trm_scratch(), bytes, 1);
  *params = (trm_trap_params){.is_elementwise = flags & TRM_OP_ELEMENTWISE,
                              .compares = flags & TRM_OP_COMPARES,
                              .has_pole_at_zero = flags & TRM_OP_POLE_AT_ZERO,
                              .has_pole_at_one = flags & TRM_OP_POLE_AT_ONE,
                              .has_pole_up_to_zero = flags & TRM_OP_POLE_UP_TO_ZERO};
  for (int i = 0; i < inputs.count; i++)
    params->inputs[i] =
        (struct trm_reading){inputs.at[i]->type, trm_view_flat(trm_elements(inputs.at[i]))};
  trm_add_primitive(b, &trap_def, inputs, params, bytes, NULL);
}

bool trm_rewrite_check(trm_builder *b, const trm_op *op, trm_tensors inputs) {
  if (op->def != &trap_def) return false;
  trm_trap_params *params = trm_copy(trm_scratch(), op->params, op->params_bytes);
  for (int i = 1; i < inputs.count; i++)
    if (trm_view_is_identity(&params->inputs[i].view, trm_elements(inputs.at[i])))
      inputs.at[i] = trm_view_base(inputs.at[i], &params->inputs[i].view);
  trm_add_primitive(b, op->def, inputs, params, op->params_bytes, NULL);
  return true;
}

static bool only_selects(int64_t fn) {
  return fn == TRM_SET || fn == TRM_SELECT || fn == TRM_NEG || fn == TRM_ABS || fn == TRM_MAXIMUM ||
         fn == TRM_MINIMUM;
}

bool trm_may_fault(const trm_op *op) {
  const trm_op_def *def = op->def;
  if (!op->outputs.count || !trm_is_float(op->outputs.at[0]->type.dtype)) return false;
  if (def == &trm_map_def) return !only_selects(trm_fn_of(op));
  if (def == &trm_reduce_def) return !only_selects(((const trm_reduce_params *)op->params)->fn);
  return def != &trm_view_def && def != &trm_pad_def && def != &trm_gather_def;
}

/* x - x is 0 for a finite x and NaN otherwise, so one sum tells. */
static trm_tensor *is_suspicious(trm_builder *b, trm_tensor *x) {
  x = trm_widen(b, x);
  trm_tensor *sum = trm_reduce(b, TRM_ADD, trm_sub(b, x, x), ~0U);
  return trm_reshape(b, trm_binary(b, TRM_NE, sum, sum), 0, NULL);
}

void trm_add_checks(trm_builder *b, unsigned flags, trm_tensors operands, trm_tensors results) {
  trm_tensors inputs = trm_tensors_new(TRM_FIRST_TRAP_OPERAND);
  for (int i = 0; i < operands.count; i++)
    if (trm_elements(operands.at[i]) &&
        (flags & TRM_OP_ELEMENTWISE || trm_is_float(operands.at[i]->type.dtype)))
      TRM_PUSH(trm_scratch(), inputs, operands.at[i]);
  for (int i = 0; i < results.count; i++) {
    trm_tensors tested = flags & TRM_OP_COMPARES ? operands : (trm_tensors){results.at + i, 1, 0};
    trm_tensor *suspicious = NULL;
    for (int j = 0; j < tested.count; j++) {
      if (!trm_is_float(tested.at[j]->type.dtype)) continue;
      trm_tensor *own = is_suspicious(b, tested.at[j]);
      suspicious = suspicious ? trm_binary(b, TRM_OR, suspicious, own) : own;
    }
    if (!suspicious || (suspicious->data && !trm_load(TRM_BOOL, suspicious->data, 0).i)) continue;
    inputs.at[0] = suspicious;
    inputs.at[1] = results.at[i];
    add_trap(b, flags, inputs);
  }
}
