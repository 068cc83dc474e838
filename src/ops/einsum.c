/* Einsum, as one matrix product for each operand after the first. */
#include <inttypes.h>
#include <string.h>

#include "ops/neural/common.h"

/* Labels are the axes of the ellipsis, the upper-case letters and the lower-case ones. */
enum { LETTERS = TRM_MAX_RANK, LABELS = LETTERS + 52 };
typedef uint64_t label_set;

/* A dense tensor and the label of each axis. An intermediate one may have any shape. */
typedef struct {
  trm_tensor *x;
  int rank, label[TRM_MAX_VIEW_RANK];
  int64_t dims[TRM_MAX_VIEW_RANK];
} term;

static void add_axis(term *t, int label, int64_t size) {
  TRM_REQUIRE(t->rank < TRM_MAX_VIEW_RANK, "the equation has too many axes");
  t->label[t->rank] = label;
  t->dims[t->rank++] = size;
}

/* The labels along which it varies. */
static label_set labels_of(const term *t) {
  label_set set = 0;
  for (int i = 0; i < t->rank; i++) set |= (label_set)(t->dims[i] != 1) << t->label[i];
  return set;
}

/* Reads labels up to a comma, an arrow or the end. An ellipsis takes up the rest of `rank` axes,
 * or, if that is negative, stands for `spread` axes. */
static term parse_term(const char **text, int rank, int spread) {
  const char *end = *text + strcspn(*text, ",-");
  if (rank >= 0) spread = rank;
  for (const char *c = *text; rank >= 0 && c < end; c++) spread -= *c != '.' && *c != ' ';
  term t = {0};
  for (bool has_ellipsis = false; *text < end; ++*text) {
    char c = **text;
    if (c >= 'A' && c <= 'Z') {
      add_axis(&t, LETTERS + c - 'A', 1);
    } else if (c >= 'a' && c <= 'z') {
      add_axis(&t, LETTERS + 26 + c - 'a', 1);
    } else if (c != ' ') {
      TRM_REQUIRE(!has_ellipsis && !strncmp(*text, "...", 3), "cannot read the equation at '%s'",
                  *text);
      for (int i = spread; i > 0; i--) add_axis(&t, LETTERS - i, 1);
      has_ellipsis = true;
      *text += 2;
    }
  }
  return t;
}

/* Gives the result's labels, and sets each label's size; -1 if no operand has it. */
static term parse(const trm_op *op, term *operands, int64_t *sizes) {
  trm_attr_require(op, "equation");
  const char *text = trm_attr_string(op, "equation", "");
  int uses[LABELS] = {0}, spread = 0;
  for (int i = 0; i < LABELS; i++) sizes[i] = -1;
  for (int i = 0; i < op->inputs.count; i++) {
    TRM_REQUIRE(!i || *text++ == ',', "the equation has fewer terms than there are inputs");
    const trm_type *type = &op->inputs.at[i]->type;
    term *t = &operands[i];
    *t = parse_term(&text, type->rank, 0);
    t->x = op->inputs.at[i];
    TRM_REQUIRE(t->rank == type->rank, "the equation gives input %d, which is %s, %d axes", i,
                trm_show(type).text, t->rank);
    for (int j = 0; j < t->rank; j++) {
      int64_t size = t->dims[j] = type->dims[j], *known = &sizes[t->label[j]];
      if (*known == -1 || *known == 1) *known = size;
      TRM_REQUIRE(size == 1 || trm_size_eq(size, *known),
                  "axis %d of input %d has size %" PRId64 ", but its label has size %" PRId64
                  " elsewhere",
                  j, i, trm_hint(size), trm_hint(*known));
      spread += !uses[t->label[j]]++ && t->label[j] < LETTERS;
    }
  }
  term result = {0};
  if (!*text) {
    for (int i = 0; i < LABELS; i++)
      if (i < LETTERS ? uses[i] : uses[i] == 1) add_axis(&result, i, 1);
    return result;
  }
  TRM_REQUIRE(!strncmp(text, "->", 2), "the equation has more terms than there are inputs");
  text += 2;
  result = parse_term(&text, -1, spread);
  TRM_REQUIRE(!*text, "cannot read the equation at '%s'", text);
  for (int i = 0; i < result.rank; i++) {
    TRM_REQUIRE(uses[result.label[i]],
                "each label of the result must be in an input, and be given once");
    uses[result.label[i]] = 0;
  }
  return result;
}

/* Reads `t` with the axes of `order`. A label that `t` repeats gives a diagonal. */
static trm_tensor *arrange(trm_builder *b, const term *t, const term *order,
                           const trm_type *shape) {
  trm_view view = {0};
  for (int i = 0; i < order->rank; i++) {
    int64_t stride = 0, unit = 1;
    for (int j = t->rank - 1; j >= 0; unit = trm_size_mul(unit, t->dims[j--]))
      if (t->label[j] == order->label[i] && t->dims[j] != 1) stride = trm_size_add(stride, unit);
    trm_view_add(&view, order->dims[i], stride);
  }
  return trm_strided(b, t->x, &view, shape);
}

/* Adds the axes of `t` that are in `set` to `order`, and gives the product of their sizes. */
static int64_t add_group(term *order, const term *t, label_set set) {
  int64_t count = 1;
  for (int i = 0; i < t->rank; i++) {
    if (!(set >> t->label[i] & 1) || t->dims[i] == 1) continue;
    set &= ~((label_set)1 << t->label[i]);
    add_axis(order, t->label[i], t->dims[i]);
    count = trm_size_mul(count, t->dims[i]);
  }
  return count;
}

static term sum_all_but(trm_builder *b, const term *t, label_set kept) {
  if (!(labels_of(t) & ~kept)) return *t;
  term result = {0};
  int64_t rows = add_group(&result, t, kept);
  term order = result;
  trm_type shape = {0, 2, {rows, add_group(&order, t, ~kept)}};
  result.x = trm_reduce(b, TRM_ADD, arrange(b, t, &order, &shape), 1U << 1);
  return result;
}

static term contract(trm_builder *b, term x, term y, label_set kept) {
  x = sum_all_but(b, &x, kept | labels_of(&y));
  y = sum_all_but(b, &y, kept | labels_of(&x));
  label_set shared = labels_of(&x) & labels_of(&y);
  term left = {0};
  int64_t batch = add_group(&left, &x, shared & kept);
  term right = left;
  int64_t m = add_group(&left, &x, ~shared);
  term result = left;
  int64_t k = add_group(&left, &x, shared & ~kept);
  add_group(&right, &x, shared & ~kept);
  int64_t n = add_group(&right, &y, ~shared);
  add_group(&result, &y, ~shared);
  trm_tensor *u = arrange(b, &x, &left, &(trm_type){0, 3, {batch, m, k}});
  trm_tensor *v = arrange(b, &y, &right, &(trm_type){0, 3, {batch, k, n}});
  result.x = k == 1 ? trm_mul(b, u, v) : trm_matmul(b, u, v);
  return result;
}

static void expand_einsum(trm_builder *b, const trm_op *op, trm_tensor **out) {
  int count = op->inputs.count;
  term *operands = TRM_NEW(trm_scratch(), term, count);
  int64_t sizes[LABELS];
  term result = parse(op, operands, sizes), product = operands[0];
  for (int i = 0; i < result.rank; i++) result.dims[i] = sizes[result.label[i]];
  trm_type shape = trm_type_of(product.x->type.dtype, result.rank, result.dims);
  for (int i = 1; i < count; i++) {
    label_set kept = labels_of(&result);
    for (int j = i + 1; j < count; j++) kept |= labels_of(&operands[j]);
    product = contract(b, product, operands[i], kept);
  }
  product = sum_all_but(b, &product, labels_of(&result));
  out[0] = arrange(b, &product, &result, &shape);
}

const trm_op_def trm_einsum_ops[] = {
    {"Einsum", 1, TRM_VARIADIC, "equation", TRM_OP_WIDENS | TRM_OP_SYMBOLIC, expand_einsum},
    {0},
};
