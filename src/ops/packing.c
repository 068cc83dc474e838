/* Pack and Unpack: small codes, stored end to end in words.
 *
 * Codes form groups, each group is one number in base `radix`, and the bits of those numbers follow
 * each other, lowest first. Both ops work on int64 rows. */
#include "ops/common.h"

typedef struct {
  int axis;
  int64_t radix, group_size, group_bits, word_bits;
  int64_t groups, words; /* In one row. */
} packing;

static int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }

static int64_t radix_of(const trm_op *op) {
  bool has_bits = trm_attr_find(op, "bits");
  TRM_REQUIRE(
      has_bits == !trm_attr_find(op, "radix") && has_bits == !trm_attr_find(op, "group_size"),
      "needs either 'bits', or both 'radix' and 'group_size'");
  int64_t bits = trm_attr_int(op, "bits", 1);
  TRM_REQUIRE(bits >= 1 && bits <= 8, "'bits' must be 1 to 8, not %" PRId64, bits);
  int64_t radix = trm_attr_int(op, "radix", 1 << bits);
  TRM_REQUIRE(radix >= 2 && radix <= 256, "'radix' must be 2 to 256, not %" PRId64, radix);
  return radix;
}

static int axis_of(const trm_op *op) {
  return trm_axis(trm_attr_int(op, "axis", -1), op->inputs.at[0]->type.rank);
}

static packing packing_of(const trm_op *op, trm_dtype word, int64_t codes) {
  TRM_REQUIRE(word == TRM_UINT8 || word == TRM_UINT32, "words must be uint8 or uint32, not %s",
              trm_dtype_name(word));
  packing p = {axis_of(op), radix_of(op), trm_attr_int(op, "group_size", 1)};
  TRM_REQUIRE(p.group_size > 0, "'group_size' must be positive");
  int64_t values = 1;
  for (int64_t i = 0; i < p.group_size; i++)
    TRM_REQUIRE(!__builtin_mul_overflow(values, p.radix, &values),
                "a group of %" PRId64 " codes in base %" PRId64 " does not fit in int64",
                p.group_size, p.radix);
  p.group_bits = 64 - __builtin_clzll((uint64_t)values - 1);
  p.word_bits = 8 * (int64_t)trm_dtype_size(word);
  p.groups = divide_up(codes, p.group_size);
  p.words = divide_up(p.groups * p.group_bits, p.word_bits);
  return p;
}

static trm_tensor *powers(trm_builder *b, int64_t base, int64_t count) {
  int64_t values[64] = {1};
  for (int i = 1; i < count; i++) values[i] = values[i - 1] * base;
  return trm_int_vector(b, (int)count, values);
}

/* Each row, cut or filled with zeros to this length. */
static trm_tensor *fit(trm_builder *b, trm_tensor *rows, int64_t length) {
  return trm_pad(b, rows, (int64_t[2]){0}, (int64_t[]){0, length - rows->type.dims[1]}, NULL);
}

/* Reads each row as `count` numbers of `size` digits. */
static trm_tensor *join_digits(trm_builder *b, trm_tensor *rows, int64_t base, int64_t size,
                               int64_t count) {
  int64_t height = rows->type.dims[0];
  trm_tensor *digits = trm_reshape(b, fit(b, rows, count * size), TRM_DIMS(height, count, size));
  trm_tensor *sums = trm_reduce(b, TRM_ADD, trm_mul(b, digits, powers(b, base, size)), 1U << 2);
  return trm_reshape(b, sums, TRM_DIMS(height, count));
}

/* Replaces each number by its `size` digits. */
static trm_tensor *split_digits(trm_builder *b, trm_tensor *rows, int64_t base, int64_t size) {
  trm_tensor *x = trm_unsqueeze(b, rows, 1U << 2);
  if (base == 2)
    x = trm_with(b, TRM_AND, trm_binary(b, TRM_SHR, x, trm_iota(b, TRM_INT64, size)), 1);
  else
    x = trm_with(b, TRM_REM, trm_div(b, x, powers(b, base, size)), (double)base);
  return trm_reshape(b, x, TRM_DIMS(rows->type.dims[0], rows->type.dims[1] * size));
}

static trm_tensor *to_rows(trm_builder *b, trm_tensor *x, int axis) {
  trm_lines lines = trm_lines_along(&x->type, axis);
  x = trm_move_axis(b, trm_cast(b, x, TRM_INT64), axis, x->type.rank - 1);
  return trm_reshape(b, x, TRM_DIMS(lines.outer * lines.inner, lines.length));
}

/* Puts the rows back along `axis` of a tensor that is otherwise shaped like `x`. */
static trm_tensor *from_rows(trm_builder *b, trm_tensor *rows, const trm_tensor *x, int axis) {
  trm_type type = x->type;
  for (int i = axis; i < type.rank - 1; i++) type.dims[i] = type.dims[i + 1];
  type.dims[type.rank - 1] = rows->type.dims[1];
  return trm_move_axis(b, trm_reshape_as(b, rows, &type), type.rank - 1, axis);
}

static void expand_pack(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  TRM_REQUIRE(x->type.dtype == TRM_UINT8, "needs uint8 codes, but has %s", trm_show(&x->type).text);
  trm_dtype word = trm_attr_dtype(op, "output_type", TRM_UINT8);
  packing p = packing_of(op, word, x->type.dims[axis_of(op)]);
  trm_tensor *groups = join_digits(b, to_rows(b, x, p.axis), p.radix, p.group_size, p.groups);
  trm_tensor *words =
      join_digits(b, split_digits(b, groups, 2, p.group_bits), 2, p.word_bits, p.words);
  out[0] = trm_cast(b, from_rows(b, words, x, p.axis), word);
}

/* Where no code straddles two words, each is a shift and a mask away. */
static trm_tensor *fields_of(trm_builder *b, trm_tensor *x, const packing *p, int64_t codes) {
  int64_t each = p->word_bits / p->group_bits;
  trm_tensor *words = trm_unsqueeze(b, x, 2U << p->axis);
  trm_tensor *shifts =
      trm_with(b, TRM_MUL, trm_iota(b, x->type.dtype, each), (double)p->group_bits);
  trm_tensor *y =
      trm_binary(b, TRM_SHR, words, trm_along(b, shifts, p->axis + 1, words->type.rank));
  y = trm_cast(b, trm_with(b, TRM_AND, y, (double)(p->radix - 1)), TRM_UINT8);
  trm_type all = x->type;
  all.dims[p->axis] *= each;
  return trm_slice(b, trm_reshape_as(b, y, &all), p->axis, 0, codes, 1);
}

static void expand_unpack(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  int64_t codes = trm_known_int(b, op->inputs.at[1], "count", 0);
  TRM_REQUIRE(codes >= 0 && codes <= TRM_MAX_ELEMENTS, "'count' cannot be %" PRId64, codes);
  packing p = packing_of(op, x->type.dtype, codes);
  TRM_REQUIRE(x->type.dims[p.axis] == p.words,
              "%" PRId64 " codes take %" PRId64 " words along axis %d, but it has %s", codes,
              p.words, p.axis, trm_show(&x->type).text);
  if (p.radix == (int64_t)1 << p.group_bits && p.word_bits % p.group_bits == 0 &&
      x->type.rank < TRM_MAX_RANK) {
    out[0] = fields_of(b, x, &p, codes);
    return;
  }
  trm_tensor *bits = split_digits(b, to_rows(b, x, p.axis), 2, p.word_bits);
  trm_tensor *groups = join_digits(b, bits, 2, p.group_bits, p.groups);
  trm_tensor *rows = fit(b, split_digits(b, groups, p.radix, p.group_size), codes);
  out[0] = trm_cast(b, from_rows(b, rows, x, p.axis), TRM_UINT8);
}

const trm_op_def trm_packing_ops[] = {
    {"Pack", 1, 1, "axis bits radix group_size output_type", 0, expand_pack},
    {"Unpack", 2, 2, "axis bits radix group_size", 0, expand_unpack},
    {0},
};
