/* Call, If and Repeat. ops/primitive/primitives.h describes them. */
#include <inttypes.h>

#include "ops/primitive/primitives.h"

static const trm_graph *body_of(const trm_op *op, int position, const char *name) {
  const trm_graph *body = op->bodies[position];
  TRM_REQUIRE(body, "attribute '%s' must be a graph", name);
  TRM_REQUIRE(body != op->graph && body->id != TRM_MAIN_GRAPH, "graph '%s' cannot be called here",
              body->name);
  TRM_REQUIRE(body->outputs.count == op->outputs.count, "graph '%s' has %d outputs, not %d",
              body->name, body->outputs.count, op->outputs.count);
  return body;
}

static void check_arguments(const trm_op *op, const trm_graph *body, int first) {
  for (int i = 0; i < body->inputs.count; i++) {
    const trm_tensor *parameter = body->inputs.at[i], *argument = op->inputs.at[first + i];
    TRM_REQUIRE(trm_types_agree(&parameter->type, &argument->type),
                "input %d ('%s') of graph '%s' is %s, but is given %s", i, parameter->name,
                body->name, trm_show(&parameter->type).text, trm_show(&argument->type).text);
  }
}

static void check_input_count(const trm_op *op, int expected) {
  TRM_REQUIRE(op->inputs.count == expected, "needs %d inputs, but has %d", expected,
              op->inputs.count);
  trm_ints modifies = trm_attr_ints(op, "modifies");
  for (int i = 0; i < modifies.count; i++)
    TRM_REQUIRE(modifies.at[i] >= 0 && modifies.at[i] < expected,
                "cannot modify input %" PRId64 " of %d", modifies.at[i], expected);
}

static void infer_call(const trm_op *op, trm_type *out) {
  const trm_graph *body = body_of(op, 0, "body");
  check_input_count(op, body->inputs.count);
  check_arguments(op, body, 0);
  for (int i = 0; i < op->outputs.count; i++) out[i] = body->outputs.at[i]->type;
}

static void require_condition(const trm_tensor *x) {
  TRM_REQUIRE(x->type.dtype == TRM_BOOL && trm_elements(x) == 1,
              "the condition must be one bool, but is %s", trm_show(&x->type).text);
}

static void infer_if(const trm_op *op, trm_type *out) {
  const trm_graph *yes = body_of(op, 0, "then_branch"), *no = body_of(op, 1, "else_branch");
  check_input_count(op, 1 + yes->inputs.count + no->inputs.count);
  require_condition(op->inputs.at[0]);
  check_arguments(op, yes, 1);
  check_arguments(op, no, 1 + yes->inputs.count);
  for (int i = 0; i < op->outputs.count; i++) {
    out[i] = yes->outputs.at[i]->type;
    TRM_REQUIRE(trm_types_agree(&out[i], &no->outputs.at[i]->type),
                "output %d is %s in one branch and %s in the other", i, trm_show(&out[i]).text,
                trm_show(&no->outputs.at[i]->type).text);
  }
}

static void infer_repeat(const trm_op *op, trm_type *out) {
  infer_call(op, out);
  TRM_REQUIRE(op->outputs.count <= op->inputs.count,
              "the body's %d outputs feed its inputs, but it has only %d", op->outputs.count,
              op->inputs.count);
  for (int i = 0; i < op->outputs.count; i++)
    TRM_REQUIRE(trm_types_agree(&out[i], &op->inputs.at[i]->type),
                "the body's output %d is %s, but feeds an input that is %s", i,
                trm_show(&out[i]).text, trm_show(&op->inputs.at[i]->type).text);
  if (trm_attr_find(op, "count")) {
    TRM_REQUIRE(trm_size_le(0, trm_attr_symbolic(op, "count", 0)), "the count cannot be negative");
  } else {
    TRM_REQUIRE(op->outputs.count, "needs a count, or a condition as its first input and output");
    require_condition(op->inputs.at[0]);
  }
}

const trm_op_def trm_control_ops[] = {
    {"Call", 0, TRM_VARIADIC, "body modifies", .infer = infer_call},
    {"If", 1, TRM_VARIADIC, "then_branch else_branch modifies", .infer = infer_if},
    {"Repeat", 0, TRM_VARIADIC, "body count modifies", .infer = infer_repeat},
    {0},
};
