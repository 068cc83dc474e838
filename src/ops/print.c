/* PrintTensor: writes a tensor to standard error while the program runs. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "ops/common.h"

enum { AUTO, FIXED, SCIENTIFIC, PLAIN };
enum { MAX_DIGITS = 40, NUMBER_BYTES = 400 /* The largest float64 in fixed format fits. */ };

typedef struct {
  int64_t threshold, edge_items, line_width, digits, format;
  int64_t separator, open, close;
  char title[];
} print_params;

typedef struct {
  const print_params *params;
  const trm_type *type;
  const void *data;
  int64_t format, column;
  int decimals, width;
  bool summarises;
} printer;

static int format_number(const printer *p, int64_t at, char text[NUMBER_BYTES]) {
  trm_dtype dtype = p->type->dtype;
  trm_scalar x = trm_load(dtype, p->data, at);
  if (dtype == TRM_BOOL) return snprintf(text, NUMBER_BYTES, "%s", x.i ? "true" : "false");
  if (trm_is_unsigned(dtype)) return snprintf(text, NUMBER_BYTES, "%" PRIu64, x.u);
  if (!trm_is_float(dtype)) return snprintf(text, NUMBER_BYTES, "%" PRId64, x.i);
  if (isnan(x.f)) return snprintf(text, NUMBER_BYTES, "nan");
  if (p->format == FIXED) return snprintf(text, NUMBER_BYTES, "%.*f", p->decimals, x.f);
  if (p->format == SCIENTIFIC) return snprintf(text, NUMBER_BYTES, "%.*e", p->decimals, x.f);
  return snprintf(text, NUMBER_BYTES, "%.*g", p->params->digits ? (int)p->params->digits : 6, x.f);
}

/* The index after `i` that is shown along an axis of this length. */
static int64_t next_shown(const printer *p, int64_t i, int64_t length) {
  int64_t edge = p->params->edge_items;
  return p->summarises && i + 1 == edge && length - edge > edge ? length - edge : i + 1;
}

static bool is_shown(const printer *p, int64_t at) {
  for (int i = p->type->rank; p->summarises && i--; at /= p->type->dims[i]) {
    int64_t index = at % p->type->dims[i];
    if (TRM_MIN(index, p->type->dims[i] - 1 - index) >= p->params->edge_items) return false;
  }
  return true;
}

/* Chooses one format and one width for all the elements that are shown. */
static void choose_format(printer *p) {
  int64_t count = trm_type_elements(p->type);
  int digits = (int)p->params->digits;
  p->format = digits ? p->params->format : PLAIN;
  double low = INFINITY, high = 0;
  for (int64_t i = 0; i < count && trm_is_float(p->type->dtype); i++) {
    double size = fabs(trm_load(p->type->dtype, p->data, i).f);
    if (size == 0 || !isfinite(size) || !is_shown(p, i)) continue;
    low = fmin(low, size);
    high = fmax(high, size);
  }
  if (p->format == AUTO)
    p->format = high >= 1e8 || low < 1e-4 || high > 1e3 * low ? SCIENTIFIC : FIXED;
  int whole = p->format == FIXED && high >= 1 ? (int)log10(high) + 1 : 1;
  p->decimals = TRM_MAX(digits - whole, 0);
  char text[NUMBER_BYTES];
  for (int64_t i = 0; i < count && digits; i++) {
    int width = is_shown(p, i) ? format_number(p, i, text) : 0;
    p->width = TRM_MAX(p->width, width);
  }
}

static void start_line(printer *p, int indent) {
  p->column = fprintf(stderr, "\n%*s", indent, "") - 1;
}

static void put_char(printer *p, int64_t character) {
  fputc((int)character, stderr);
  p->column++;
}

static void put_item(printer *p, const char *text, int width, bool is_first) {
  int64_t limit = p->params->line_width, length = TRM_MAX((int)strlen(text), width);
  bool wraps = !is_first && limit && p->column + length + 2 > limit;
  if (!is_first && !(wraps && p->params->separator == ' ')) put_char(p, p->params->separator);
  if (wraps) start_line(p, p->type->rank);
  p->column += fprintf(stderr, "%*s", width, text);
}

/* `at` counts the blocks of this depth. */
static void put_block(printer *p, int axis, int64_t at, bool is_first) {
  if (axis == p->type->rank) {
    char text[NUMBER_BYTES];
    format_number(p, at, text);
    put_item(p, text, p->width, is_first);
    return;
  }
  if (!is_first && p->params->separator != ' ') put_char(p, p->params->separator);
  if (axis) start_line(p, axis);
  put_char(p, p->params->open);
  int64_t length = p->type->dims[axis];
  bool is_row = axis + 1 == p->type->rank;
  for (int64_t i = 0; i < length; i = next_shown(p, i, length)) {
    put_block(p, axis + 1, at * length + i, i == 0);
    if (next_shown(p, i, length) == i + 1) continue;
    if (!is_row) start_line(p, axis + 1);
    put_item(p, "...", 0, !is_row);
  }
  if (!is_row) start_line(p, axis);
  put_char(p, p->params->close);
}

static void evaluate(const trm_op *op, const trm_buffers *io) {
  printer p = {op->params, &op->inputs.at[0]->type, io->in[0]};
  p.summarises = p.params->threshold && trm_type_elements(p.type) > p.params->threshold;
  choose_format(&p);
  flockfile(stderr);
  if (p.params->title[0]) p.column = fprintf(stderr, "%s: ", p.params->title);
  put_block(&p, 0, 0, true);
  fputc('\n', stderr);
  funlockfile(stderr);
}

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
  static const trm_op_def primitive = {"Print", .flags = TRM_OP_EFFECT, .evaluate = evaluate};
  const char *title = trm_format(trm_scratch(), "%s%s", trm_attr_string(op, "title", ""), suffix);
  size_t length = strlen(title) + 1, bytes = sizeof(print_params) + length;
  print_params *params = trm_alloc(trm_scratch(), bytes, 1);
  *params = (print_params){count_of(op, "summarise_threshold", 1000),
                           TRM_MAX(count_of(op, "edge_items", 3), 1),
                           count_of(op, "max_line_width", 75),
                           TRM_MIN(count_of(op, "digits", 8), MAX_DIGITS),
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
