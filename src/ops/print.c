/* PrintTensor: writes a tensor to standard error while the program runs. */
#include <string.h>

#include "ops/common.h"

static int64_t count_of(const trm_op *op, const char *name, int64_t fallback) {
  int64_t value = trm_attr_int(op, name, fallback);
  TRM_REQUIRE(value >= 0, "'%s' cannot be negative", name);
  return value;
}

static int64_t character_of(const trm_op *op, const char *name, const char *fallback) {
  const char *text = trm_attr_string(op, name, fallback);
  TRM_REQUIRE(strlen(text) == 1, "'%s' must be one ASCII character, but is '%s'", name, text);
  return (unsigned char)text[0];
}

static void add_print(trm_builder *b, const trm_op *op, trm_tensor *x, const char *suffix) {
  static const trm_op_def primitive = {"Print", .flags = TRM_OP_EFFECT,
                                       .routine = &trm_print_routine};
  const char *title = trm_format(trm_scratch(), "%s%s", trm_attr_string(op, "title", ""), suffix);
  size_t length = strlen(title) + 1, bytes = sizeof(trm_print_params) + length;
  trm_print_params *params = trm_alloc(trm_scratch(), bytes, 1);
  *params = (trm_print_params){count_of(op, "summarise_threshold", 1000),
                               TRM_MAX(count_of(op, "edge_items", 3), 1),
                               count_of(op, "max_line_width", 75),
                               TRM_MIN(count_of(op, "digits", 8), TRM_MOST_PRINTED_DIGITS),
                               trm_attr_choice(op, "float_format", "auto fixed scientific none"),
                               character_of(op, "separator", " "),
                               character_of(op, "open_bracket", "["),
                               character_of(op, "close_bracket", "]")};
  memcpy(params->title, title, length);
  trm_add_primitive(b, &primitive, TRM_LIST(x), params, bytes, NULL);
}

static void expand_print(trm_builder *b, const trm_op *op, trm_tensor **out) {
  out[0] = op->inputs.at[0];
  if (trm_attr_int(op, "print_self", 1)) add_print(b, op, out[0], "");
}

static void differentiate_print(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  g->dx[0] = g->dy[0];
  if (trm_attr_int(op, "print_gradient", 0)) add_print(b, op, g->dy[0], "_gradient");
}

const trm_op_def trm_print_ops[] = {
    {"PrintTensor", 1, 1,
     "title print_self print_gradient summarise_threshold edge_items max_line_width digits "
     "float_format separator open_bracket close_bracket",
     TRM_OP_EFFECT | TRM_OP_UNCHECKED, expand_print, differentiate_print},
    {0},
};
