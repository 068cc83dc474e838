/* DequantizePacked: weights in GGUF's block formats, but for those that need a large codebook.
 *
 * Every tensor here is a matrix with a row per block. Numbers in the decoders are byte offsets and
 * lengths within a block. */
#include <math.h>
#include <string.h>

#include "ops/common.h"

typedef struct {
  trm_builder *b;
  trm_tensor *bytes;
} blocks;

static trm_tensor *as_rows(blocks s, trm_tensor *x, int64_t width) {
  return trm_reshape(s.b, x, TRM_DIMS(s.bytes->type.dims[0], width));
}

static trm_tensor *bytes_at(blocks s, int at, int count) {
  return trm_cast(s.b, trm_slice(s.b, s.bytes, 1, at, count, 1), TRM_INT32);
}

static trm_tensor *signed_at(blocks s, int at, int count) {
  return trm_bitcast(s.b, trm_slice(s.b, s.bytes, 1, at, count, 1), TRM_INT8);
}

/* `low` with `high` above its lowest `bits`. */
static trm_tensor *under(blocks s, trm_tensor *low, int bits, trm_tensor *high) {
  return trm_binary(s.b, TRM_OR, low, trm_with(s.b, TRM_SHL, high, bits));
}

static trm_tensor *short_at(blocks s, int at) {
  return under(s, bytes_at(s, at, 1), 8, bytes_at(s, at + 1, 1));
}

static trm_tensor *half_at(blocks s, int at) {
  return trm_bitcast(s.b, trm_cast(s.b, short_at(s, at), TRM_UINT16), TRM_FLOAT16);
}

static trm_tensor *field(blocks s, trm_tensor *x, int shift, int bits) {
  return trm_with(s.b, TRM_AND, trm_with(s.b, TRM_SHR, x, shift), (1 << bits) - 1);
}

/* Codes of a few bits. Each run of bytes gives the lowest code of every byte, then the next. */
static trm_tensor *codes_at(blocks s, int at, int count, int bits, int run) {
  trm_builder *b = s.b;
  trm_tensor *x = bytes_at(s, at, count);
  x = trm_reshape(b, x, TRM_DIMS(trm_elements(x) / run, 1, run));
  trm_tensor *shifts = trm_with(b, TRM_MUL, trm_iota(b, TRM_INT32, 8 / bits), bits);
  x = trm_binary(b, TRM_SHR, x, trm_along(b, shifts, 1, 3));
  return as_rows(s, trm_with(b, TRM_AND, x, (1 << bits) - 1), count * 8 / bits);
}

static trm_tensor *minus(blocks s, trm_tensor *x, int bias) {
  return trm_with(s.b, TRM_SUB, x, bias);
}

/* `fn(x, y)` in float32, where each column of `y` serves a run of the columns of `x`. */
static trm_tensor *by_runs(blocks s, trm_fn fn, trm_tensor *x, trm_tensor *y) {
  trm_builder *b = s.b;
  int64_t width = x->type.dims[1], runs = trm_elements(y);
  x = trm_reshape(b, trm_cast(b, x, TRM_FLOAT32), TRM_DIMS(runs, width / y->type.dims[1]));
  y = trm_reshape(b, trm_cast(b, y, TRM_FLOAT32), TRM_DIMS(runs, 1));
  return as_rows(s, trm_binary(b, fn, x, y), width);
}

static trm_tensor *times(blocks s, trm_tensor *x, trm_tensor *y) {
  return by_runs(s, TRM_MUL, x, y);
}

static trm_tensor *look_up(blocks s, const float *table, int count, trm_tensor *codes) {
  return trm_take(s.b, trm_constant(s.b, &(trm_type){TRM_FLOAT32, 1, {count}}, table), codes, 0);
}

static trm_tensor *nibbles(blocks s, int at) { return codes_at(s, at, 16, 4, 16); }

static trm_tensor *five_bits(blocks s, int at) {
  return under(s, nibbles(s, at + 4), 4, codes_at(s, at, 4, 1, 1));
}

static trm_tensor *scaled(blocks s, trm_tensor *codes) { return times(s, codes, half_at(s, 0)); }

static trm_tensor *affine(blocks s, trm_tensor *codes) {
  return by_runs(s, TRM_ADD, scaled(s, codes), half_at(s, 2));
}

static trm_tensor *q1_0(blocks s) {
  return scaled(s, minus(s, trm_with(s.b, TRM_MUL, codes_at(s, 2, 16, 1, 1), 2), 1));
}

static trm_tensor *q2_0(blocks s) { return scaled(s, minus(s, codes_at(s, 2, 16, 2, 1), 1)); }
static trm_tensor *q4_0(blocks s) { return scaled(s, minus(s, nibbles(s, 2), 8)); }
static trm_tensor *q4_1(blocks s) { return affine(s, nibbles(s, 4)); }
static trm_tensor *q5_0(blocks s) { return scaled(s, minus(s, five_bits(s, 2), 16)); }
static trm_tensor *q5_1(blocks s) { return affine(s, five_bits(s, 4)); }
static trm_tensor *q8_0(blocks s) { return scaled(s, signed_at(s, 2, 32)); }
static trm_tensor *q8_1(blocks s) { return scaled(s, signed_at(s, 4, 32)); }

/* In the K formats each run of codes has a small scale, and perhaps a minimum, of its own. The
 * halves at `at` scale those in turn. */
static trm_tensor *two_level(blocks s, trm_tensor *codes, trm_tensor *scales, trm_tensor *minima,
                             int at) {
  trm_tensor *y = times(s, codes, times(s, scales, half_at(s, at)));
  return minima ? by_runs(s, TRM_SUB, y, times(s, minima, half_at(s, at + 2))) : y;
}

static trm_tensor *q2_k(blocks s) {
  trm_tensor *pairs = bytes_at(s, 0, 16);
  return two_level(s, codes_at(s, 16, 64, 2, 32), field(s, pairs, 0, 4), field(s, pairs, 4, 4), 80);
}

static trm_tensor *q3_k(blocks s) {
  trm_tensor *codes = under(s, codes_at(s, 32, 64, 2, 32), 2, codes_at(s, 0, 32, 1, 32));
  trm_tensor *scales = under(s, codes_at(s, 96, 8, 4, 8), 4, codes_at(s, 104, 4, 2, 4));
  return two_level(s, minus(s, codes, 4), minus(s, scales, 32), NULL, 108);
}

/* Eight numbers of six bits. Four lie at `at`, below the top bits of the other four. */
static trm_tensor *six_bits(blocks s, int at, int shift) {
  trm_tensor *front = bytes_at(s, at, 4);
  trm_tensor *back = under(s, field(s, bytes_at(s, 12, 4), shift, 4), 4, field(s, front, 6, 2));
  return trm_concat(s.b, TRM_LIST(field(s, front, 0, 6), back), 1);
}

static trm_tensor *q4_k(blocks s) {
  return two_level(s, codes_at(s, 16, 128, 4, 32), six_bits(s, 4, 0), six_bits(s, 8, 4), 0);
}

static trm_tensor *q5_k(blocks s) {
  trm_tensor *codes = under(s, codes_at(s, 48, 128, 4, 32), 4, codes_at(s, 16, 32, 1, 32));
  return two_level(s, codes, six_bits(s, 4, 0), six_bits(s, 8, 4), 0);
}

static trm_tensor *q6_k(blocks s) {
  trm_tensor *codes = under(s, codes_at(s, 0, 128, 4, 64), 4, codes_at(s, 128, 64, 2, 32));
  return two_level(s, minus(s, codes, 32), signed_at(s, 192, 16), NULL, 208);
}

static trm_tensor *q8_k(blocks s) {
  trm_tensor *scale = under(s, short_at(s, 0), 16, short_at(s, 2));
  return times(s, signed_at(s, 4, 256), trm_bitcast(s.b, scale, TRM_FLOAT32));
}

static trm_tensor *uneven_levels(blocks s, trm_tensor *codes) {
  static const float levels[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                 1,    13,   25,  38,  53,  69,  89,  113};
  return look_up(s, levels, TRM_COUNT(levels), codes);
}

static trm_tensor *iq4_nl(blocks s) { return scaled(s, uneven_levels(s, nibbles(s, 2))); }

static trm_tensor *iq4_xs(blocks s) {
  trm_tensor *scales = under(s, codes_at(s, 4, 4, 4, 1), 4, codes_at(s, 2, 2, 2, 1));
  return two_level(s, uneven_levels(s, codes_at(s, 8, 128, 4, 16)), minus(s, scales, 32), NULL, 0);
}

/* Each byte is a fraction of 256, and holds the first digits of that fraction in base 3. */
static trm_tensor *ternary_at(blocks s, int at, int count, int digits) {
  static const int32_t powers[] = {1, 3, 9, 27, 81};
  trm_builder *b = s.b;
  trm_tensor *x = trm_mul(b, trm_unsqueeze(b, bytes_at(s, at, count), 1U << 1),
                          trm_constant(b, &(trm_type){TRM_INT32, 2, {digits, 1}}, powers));
  return as_rows(s, field(s, trm_with(b, TRM_MUL, field(s, x, 0, 8), 3), 8, 2), count * digits);
}

static trm_tensor *tq1_0(blocks s) {
  trm_tensor *codes = trm_concat(
      s.b, TRM_LIST(ternary_at(s, 0, 32, 5), ternary_at(s, 32, 16, 5), ternary_at(s, 48, 4, 4)), 1);
  return times(s, minus(s, codes, 1), half_at(s, 52));
}

static trm_tensor *tq2_0(blocks s) {
  return times(s, minus(s, codes_at(s, 0, 64, 2, 32), 1), half_at(s, 64));
}

/* 4-bit floats, doubled; the byte that scales them is halved to match. */
static trm_tensor *four_bit_floats(blocks s, trm_tensor *codes, const float scales[256], int runs) {
  static const float levels[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  return times(s, look_up(s, levels, TRM_COUNT(levels), codes),
               look_up(s, scales, 256, bytes_at(s, 0, runs)));
}

static trm_tensor *mxfp4(blocks s) {
  float scales[256];
  for (int i = 0; i < 256; i++) scales[i] = ldexpf(1, i - 128);
  return four_bit_floats(s, nibbles(s, 1), scales, 1);
}

static trm_tensor *nvfp4(blocks s) {
  float scales[256];
  for (int i = 0; i < 256; i++) {
    int exponent = i >> 3 & 15, mantissa = (i & 7) + (exponent ? 8 : 0);
    scales[i] = i == 0x7f ? 0 : ldexpf((float)mantissa, TRM_MAX(exponent, 1) - 11);
  }
  return four_bit_floats(s, codes_at(s, 4, 32, 4, 8), scales, 4);
}

typedef struct {
  const char *name;
  int elements, bytes;
  trm_tensor *(*decode)(blocks s);
} format;

#define FORMAT(name, elements, bytes) \
  { "gguf:" #name, elements, bytes, name }

static const format formats[] = {
    FORMAT(q1_0, 128, 18),    FORMAT(q2_0, 64, 18),   FORMAT(q4_0, 32, 18),
    FORMAT(q4_1, 32, 20),     FORMAT(q5_0, 32, 22),   FORMAT(q5_1, 32, 24),
    FORMAT(q8_0, 32, 34),     FORMAT(q8_1, 32, 36),   FORMAT(q2_k, 256, 84),
    FORMAT(q3_k, 256, 110),   FORMAT(q4_k, 256, 144), FORMAT(q5_k, 256, 176),
    FORMAT(q6_k, 256, 210),   FORMAT(q8_k, 256, 292), FORMAT(iq4_nl, 32, 18),
    FORMAT(iq4_xs, 256, 136), FORMAT(tq1_0, 256, 54), FORMAT(tq2_0, 256, 66),
    FORMAT(mxfp4, 32, 17),    FORMAT(nvfp4, 64, 36),
};

static const format *format_of(const trm_op *op) {
  trm_attr_require(op, "format");
  const char *name = trm_attr_string(op, "format", NULL);
  for (int i = 0; i < TRM_COUNT(formats); i++)
    if (!strcmp(formats[i].name, name)) return &formats[i];
  trm_raise(TRM_UNSUPPORTED, "format '%s' is not supported", name);
}

static void expand_dequantize(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  const format *f = format_of(op);
  trm_ints shape = trm_required_ints(op, "shape");
  trm_type type =
      trm_type_of(trm_attr_dtype(op, "output_dtype", TRM_FLOAT32), shape.count, shape.at);
  TRM_REQUIRE(trm_is_float(type.dtype) && type.rank && type.dims[type.rank - 1] % f->elements == 0,
              "gives floats in rows of whole blocks of %d, which %s is not", f->elements,
              trm_show(&type).text);
  int64_t count = trm_type_elements(&type) / f->elements;
  trm_type wanted = trm_type_of(TRM_UINT8, TRM_DIMS(count * f->bytes));
  TRM_REQUIRE(trm_same_type(&x->type, &wanted), "needs %s, but has %s", trm_show(&wanted).text,
              trm_show(&x->type).text);
  trm_tensor *y = f->decode((blocks){b, trm_reshape(b, x, TRM_DIMS(count, f->bytes))});
  out[0] = trm_cast(b, trm_reshape_as(b, y, &type), type.dtype);
}

const trm_op_def trm_block_formats_ops[] = {
    {"DequantizePacked", 1, 1, "format shape output_dtype", 0, expand_dequantize},
    {0},
};
