/* Floating-point checks. A cheap test for anything not finite runs with the op; only if it finds
 * something does a Trap look closer, and decide whether this op made it. */
#include <inttypes.h>
#include <math.h>

#include "compile/program.h"

/* Trap(suspicious, result, operands...). For a comparison the result is its first operand. */
typedef struct {
  int64_t flags;
  /* What each input stands for. Reading it through a view saves putting it in order. */
  struct reading {
    trm_type type;
    trm_view view;
  } inputs[];
} trap_params;

static const struct reading *reading_of(const trm_op *op, int input) {
  return &((const trap_params *)op->params)->inputs[input];
}

static const trm_type *type_of(const trm_op *op, int input) { return &reading_of(op, input)->type; }

enum { FIRST_OPERAND = 2 };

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

static double element(const trm_op *op, const trm_buffers *io, int input, int64_t at) {
  trm_dtype dtype = op->inputs.at[input]->type.dtype;
  return trm_convert(
             trm_load(dtype, io->in[input], trm_view_position(&reading_of(op, input)->view, at)),
             dtype, TRM_FLOAT64)
      .f;
}

/* The element of an operand that broadcasts to element `at` of the result. */
static double operand_at(const trm_op *op, const trm_buffers *io, int input, int64_t at) {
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

static const char *fault_of(unsigned flags, double result, findings operands) {
  if (flags & TRM_OP_COMPARES) return operands.nan ? "invalid operation" : NULL;
  if (operands.nan) return NULL;
  if (isnan(result)) return "invalid operation";
  if (!isinf(result) || operands.infinite) return NULL;
  bool at_pole = (flags & TRM_OP_POLE_AT_ZERO && operands.zero) ||
                 (flags & TRM_OP_POLE_AT_ONE && operands.one) ||
                 (flags & TRM_OP_POLE_UP_TO_ZERO && (operands.zero || operands.negative));
  return at_pole ? "division by zero" : "overflow";
}

static void describe_range(trm_text *text, const trm_op *op, const trm_buffers *io, int input) {
  double low = INFINITY, high = -INFINITY;
  for (int64_t i = 0, count = trm_type_elements(type_of(op, input)); i < count; i++) {
    low = fmin(low, element(op, io, input, i));
    high = fmax(high, element(op, io, input, i));
  }
  trm_append(text, "%s from %g to %g", trm_show(type_of(op, input)).text, low, high);
}

static _Noreturn void report(const trm_op *op, const trm_buffers *io, const char *fault, int64_t at,
                             unsigned flags) {
  const trm_type *type = type_of(op, 1);
  trm_text text = {.arena = trm_scratch()};
  trm_view dense = trm_view_dense(type);
  trm_append(&text, "floating-point exception: %s at element [", fault);
  for (int i = 0; i < type->rank; i++)
    trm_append(&text, "%s%" PRId64, i ? "," : "", at / dense.run[i].stride % type->dims[i]);
  trm_append(&text, "] of %s", trm_show(type).text);
  if (!(flags & TRM_OP_COMPARES)) trm_append(&text, ", which is %g", element(op, io, 1, at));
  for (int i = FIRST_OPERAND; i < op->inputs.count; i++) {
    trm_append(&text, "%s", i == FIRST_OPERAND ? "; operands: " : ", ");
    if (flags & TRM_OP_ELEMENTWISE)
      trm_append(&text, "%g", operand_at(op, io, i, at));
    else
      describe_range(&text, op, io, i);
  }
  trm_context_push(&(trm_context){trm_describe_source, op->source, NULL});
  trm_raise(TRM_FLOATING_POINT, "%s", trm_text_chars(&text));
}

static void evaluate_trap(const trm_op *op, const trm_buffers *io) {
  if (!trm_load(TRM_BOOL, io->in[0], 0).i) return;
  unsigned flags = (unsigned)((const trap_params *)op->params)->flags;
  findings all = {0};
  for (int i = FIRST_OPERAND; !(flags & TRM_OP_ELEMENTWISE) && i < op->inputs.count; i++)
    for (int64_t j = 0, count = trm_type_elements(type_of(op, i)); j < count; j++)
      observe(&all, element(op, io, i, j));
  for (int64_t at = 0, count = trm_type_elements(type_of(op, 1)); at < count; at++) {
    double result = element(op, io, 1, at);
    if (isfinite(result) && !(flags & TRM_OP_COMPARES)) continue;
    findings seen = all;
    for (int i = FIRST_OPERAND; flags & TRM_OP_ELEMENTWISE && i < op->inputs.count; i++)
      observe(&seen, operand_at(op, io, i, at));
    const char *fault = fault_of(flags, result, seen);
    if (fault) report(op, io, fault, at, flags);
  }
}

static const trm_op_def trap_def = {"Trap", .flags = TRM_OP_EFFECT | TRM_OP_MAY_STOP,
                                    .evaluate = evaluate_trap};

static void add_trap(trm_builder *b, unsigned flags, trm_tensors inputs) {
  size_t bytes = sizeof(trap_params) + (size_t)inputs.count * sizeof(struct reading);
  trap_params *params = trm_alloc(trm_scratch(), bytes, 1);
  params->flags = flags;
  for (int i = 0; i < inputs.count; i++)
    params->inputs[i] =
        (struct reading){inputs.at[i]->type, trm_view_flat(trm_elements(inputs.at[i]))};
  trm_add_primitive(b, &trap_def, inputs, params, bytes, NULL);
}

bool trm_rewrite_check(trm_builder *b, const trm_op *op, trm_tensors inputs) {
  if (op->def != &trap_def) return false;
  trap_params *params = trm_copy(trm_scratch(), op->params, op->params_bytes);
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
  trm_tensors inputs = trm_tensors_new(FIRST_OPERAND);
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
