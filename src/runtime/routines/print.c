/* Writes a tensor to standard error while the program runs. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "runtime/routines/routines.h"

enum { AUTO, FIXED, SCIENTIFIC, PLAIN };
enum { NUMBER_BYTES = 400 /* The largest float64 in fixed format fits. */ };

typedef struct {
  const trm_print_params *params;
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

static void evaluate(const trm_operation *op, const trm_buffers *io) {
  printer p = {op->params, op->inputs[0], io->in[0]};
  p.summarises = p.params->threshold && trm_type_elements(p.type) > p.params->threshold;
  choose_format(&p);
  flockfile(stderr);
  if (p.params->title[0]) p.column = fprintf(stderr, "%s: ", p.params->title);
  put_block(&p, 0, 0, true);
  fputc('\n', stderr);
  funlockfile(stderr);
}

const trm_routine trm_print_routine = {"Print", evaluate};
