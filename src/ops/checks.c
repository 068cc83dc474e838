/* Range checks that a front end asks for, where its rules are stricter than an op's. */
#include "ops/common.h"

/* CheckRange(x) raises unless each element is from `low` to `high`, which NaN never is. The message
 * is "`role` 7 is out of range `scope`". */
static void expand_check_range(trm_builder *b, const trm_op *op, trm_tensor **out) {
  (void)out;
  trm_tensor *x = op->inputs.at[0];
  trm_range range = trm_is_float(x->type.dtype)
                        ? trm_float_range(trm_attr_float(op, "low", -__builtin_inf()),
                                          trm_attr_float(op, "high", __builtin_inf()))
                        : trm_int_range(trm_attr_symbolic(op, "low", INT64_MIN),
                                        trm_attr_symbolic(op, "high", INT64_MAX));
  trm_check_range(b, x, range, trm_attr_string(op, "role", "the value"), "%s",
                  trm_attr_string(op, "scope", ""));
}

const trm_op_def trm_checks_ops[] = {
    {"CheckRange", 1, 1, "low high role scope", TRM_OP_EFFECT | TRM_OP_UNCHECKED | TRM_OP_SYMBOLIC,
     expand_check_range},
    {0},
};
