/* Deciding whether an op made the NaN or the infinity in its result, and saying so. */
#include <inttypes.h>
#include <math.h>

#include "runtime/routines/routines.h"

static const struct trm_reading *reading_of(const trm_operation *op, int input) {
  return &((const trm_trap_params *)op->params)->inputs[input];
}

static const trm_type *type_of(const trm_operation *op, int input) {
  return &reading_of(op, input)->type;
}

typedef struct {
  bool nan, infinite, zero, one, negative;
} findings;

static void observe(findings *seen, double x) {
  seen->nan |= isnan(x) != 0;
  seen->infinite |= isinf(x) != 0;
  seen->zero |= x == 0;
  seen->one |= fabs(x) == 1;
  seen->negative |= x < 0;
}

static double element(const trm_operation *op, const trm_buffers *io, int input, int64_t at) {
  trm_dtype dtype = op->inputs[input]->dtype;
  return trm_convert(
             trm_load(dtype, io->in[input], trm_view_position(&reading_of(op, input)->view, at)),
             dtype, TRM_FLOAT64)
      .f;
}

/* The element of an operand that broadcasts to element `at` of the result. */
static double operand_at(const trm_operation *op, const trm_buffers *io, int input, int64_t at) {
  const trm_type *result = type_of(op, 1), *type = type_of(op, input);
  int64_t position = 0, unit = 1;
  for (int i = 1; i <= type->rank && i <= result->rank; i++) {
    int64_t size = type->dims[type->rank - i], whole = result->dims[result->rank - i];
    position += at % whole % size * unit;
    unit *= size;
    at /= whole;
  }
  return element(op, io, input, position);
}

static const char *fault_of(const trm_trap_params *trap, double result, findings operands) {
  if (trap->compares) return operands.nan ? "invalid operation" : NULL;
  if (operands.nan) return NULL;
  if (isnan(result)) return "invalid operation";
  if (!isinf(result) || operands.infinite) return NULL;
  bool at_pole = (trap->has_pole_at_zero && operands.zero) ||
                 (trap->has_pole_at_one && operands.one) ||
                 (trap->has_pole_up_to_zero && (operands.zero || operands.negative));
  return at_pole ? "division by zero" : "overflow";
}

static void describe_range(trm_text *text, const trm_operation *op, const trm_buffers *io,
                           int input) {
  double low = INFINITY, high = -INFINITY;
  for (int64_t i = 0, count = trm_type_elements(type_of(op, input)); i < count; i++) {
    low = fmin(low, element(op, io, input, i));
    high = fmax(high, element(op, io, input, i));
  }
  trm_append(text, "%s from %g to %g", trm_show(type_of(op, input)).text, low, high);
}

static _Noreturn void report(const trm_operation *op, const trm_buffers *io, const char *fault,
                             int64_t at) {
  const trm_trap_params *trap = op->params;
  const trm_type *type = type_of(op, 1);
  trm_text text = {.arena = trm_scratch()};
  trm_view dense = trm_view_dense(type);
  trm_append(&text, "floating-point exception: %s at element [", fault);
  for (int i = 0; i < type->rank; i++)
    trm_append(&text, "%s%" PRId64, i ? "," : "", at / dense.run[i].stride % type->dims[i]);
  trm_append(&text, "] of %s", trm_show(type).text);
  if (!trap->compares) trm_append(&text, ", which is %g", element(op, io, 1, at));
  for (int i = TRM_FIRST_TRAP_OPERAND; i < op->input_count; i++) {
    trm_append(&text, "%s", i == TRM_FIRST_TRAP_OPERAND ? "; operands: " : ", ");
    if (trap->is_elementwise)
      trm_append(&text, "%g", operand_at(op, io, i, at));
    else
      describe_range(&text, op, io, i);
  }
  trm_context_push(&(trm_context){trm_describe_source, op->source, NULL});
  trm_raise(TRM_FLOATING_POINT, "%s", trm_text_chars(&text));
}

static void evaluate_trap(const trm_operation *op, const trm_buffers *io) {
  if (!trm_load(TRM_BOOL, io->in[0], 0).i) return;
  const trm_trap_params *trap = op->params;
  findings all = {0};
  for (int i = TRM_FIRST_TRAP_OPERAND; !trap->is_elementwise && i < op->input_count; i++)
    for (int64_t j = 0, count = trm_type_elements(type_of(op, i)); j < count; j++)
      observe(&all, element(op, io, i, j));
  for (int64_t at = 0, count = trm_type_elements(type_of(op, 1)); at < count; at++) {
    double result = element(op, io, 1, at);
    if (isfinite(result) && !trap->compares) continue;
    findings seen = all;
    for (int i = TRM_FIRST_TRAP_OPERAND; trap->is_elementwise && i < op->input_count; i++)
      observe(&seen, operand_at(op, io, i, at));
    const char *fault = fault_of(trap, result, seen);
    if (fault) report(op, io, fault, at);
  }
}

const trm_routine trm_trap_routine = {"Trap", evaluate_trap, .runs_if_true = true};
