/* Random ops. Each is a function of its seed and of the position of each element, so it gives the
 * same numbers on every back end, and again when it is recomputed. */
#include <math.h>

#include "base/bits.h"
#include "ops/common.h"
#include "ops/neural/selection.h"

/* ONNX's attribute `seed` picks one of the independent streams of the session's seed. */
typedef struct {
  trm_builder *b;
  trm_tensor *seed;
  uint32_t stream;
} generator;

static generator generator_of(trm_builder *b, const trm_op *op) {
  uint32_t stream = 0;
  if (trm_attr_find(op, "seed"))
    stream = trm_threefry(trm_float_bits((float)trm_attr_float(op, "seed", 0)), 0, 0);
  return (generator){b, trm_seed(b, op), stream};
}

static trm_tensor *bits(generator *g, const trm_type *shape) {
  return trm_random_bits(g->b, g->seed, g->stream++, shape);
}

static trm_tensor *long_bits(generator *g, const trm_type *shape) {
  trm_tensor *high = trm_with(g->b, TRM_SHL, trm_cast(g->b, bits(g, shape), TRM_UINT64), 32);
  return trm_binary(g->b, TRM_OR, high, trm_cast(g->b, bits(g, shape), TRM_UINT64));
}

/* In [0, 1), as float64 if the type is that and else as float32. With the precision of the type,
 * so that rounding to it cannot give 1. */
static trm_tensor *unit(generator *g, const trm_type *type) {
  trm_builder *b = g->b;
  TRM_REQUIRE(trm_is_float(type->dtype), "cannot draw real numbers as %s", trm_show(type).text);
  if (type->dtype == TRM_FLOAT64) {
    trm_tensor *top = trm_with(b, TRM_SHR, long_bits(g, type), 11);
    return trm_with(b, TRM_MUL, trm_cast(b, top, TRM_FLOAT64), 0x1p-53);
  }
  int digits = type->dtype == TRM_FLOAT16 ? 11 : type->dtype == TRM_BFLOAT16 ? 8 : 24;
  trm_tensor *top = trm_cast(b, trm_with(b, TRM_SHR, bits(g, type), 32 - digits), TRM_INT32);
  return trm_with(b, TRM_MUL, trm_cast(b, top, TRM_FLOAT32), ldexp(1, -digits));
}

static trm_type at_full_precision(const trm_type *type) {
  return trm_type_of(type->dtype == TRM_FLOAT64 ? TRM_FLOAT64 : TRM_FLOAT32, type->rank,
                     type->dims);
}

enum { FROM_ATTRIBUTES, LIKE_INPUT };

static trm_type result_of(const trm_op *op, trm_dtype fallback) {
  if (op->def->variant == LIKE_INPUT) {
    const trm_type *like = &op->inputs.at[0]->type;
    return trm_type_of(trm_attr_dtype(op, "dtype", like->dtype), like->rank, like->dims);
  }
  trm_attr_require(op, "shape");
  trm_ints shape = trm_attr_sizes(op, "shape");
  return trm_type_of(trm_attr_dtype(op, "dtype", fallback), shape.count, shape.at);
}

static trm_tensor *affine(trm_builder *b, trm_tensor *x, double scale, double offset) {
  return trm_with(b, TRM_ADD, trm_with(b, TRM_MUL, x, scale), offset);
}

static void expand_uniform(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_type type = result_of(op, TRM_FLOAT32);
  generator g = generator_of(b, op);
  double low = trm_attr_float(op, "low", 0), high = trm_attr_float(op, "high", 1);
  trm_tensor *y = trm_cast(b, affine(b, unit(&g, &type), high - low, low), type.dtype);
  /* What rounds up to the upper limit wraps round to the lower one. */
  out[0] = trm_select(b, trm_with(b, TRM_EQ, y, high), trm_like(b, y, low), y);
}

/* Box and Muller's method. */
static void expand_normal(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_type type = result_of(op, TRM_FLOAT32), wide = at_full_precision(&type);
  TRM_REQUIRE(trm_is_float(type.dtype), "cannot draw real numbers as %s", trm_show(&type).text);
  generator g = generator_of(b, op);
  trm_tensor *log = trm_unary(b, TRM_LOG, affine(b, unit(&g, &wide), -1, 1));
  trm_tensor *radius = trm_unary(b, TRM_SQRT, trm_with(b, TRM_MUL, log, -2));
  trm_tensor *angle = trm_with(b, TRM_MUL, unit(&g, &wide), 2 * M_PI);
  trm_tensor *z = trm_mul(b, radius, trm_unary(b, TRM_COS, angle));
  z = affine(b, z, trm_attr_float(op, "scale", 1), trm_attr_float(op, "mean", 0));
  out[0] = trm_cast(b, z, type.dtype);
}

/* In [low, high). */
static void expand_integers(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_type type = result_of(op, TRM_INT64);
  trm_scalar low = {.i = trm_attr_int(op, "low", 0)}, high = {.i = trm_required_int(op, "high")};
  TRM_REQUIRE(low.i < high.i, "'low' must be below 'high'");
  generator g = generator_of(b, op);
  trm_tensor *span = trm_scalar_constant(b, TRM_UINT64, (trm_scalar){.u = high.u - low.u});
  trm_tensor *y = trm_cast(b, trm_binary(b, TRM_REM, long_bits(&g, &type), span), TRM_INT64);
  out[0] = trm_cast(b, trm_add(b, y, trm_scalar_constant(b, TRM_INT64, low)), type.dtype);
}

static void expand_permutation(trm_builder *b, const trm_op *op, trm_tensor **out) {
  generator g = generator_of(b, op);
  trm_type type = trm_type_of(TRM_INT64, TRM_DIMS(trm_required_int(op, "size")));
  out[0] = trm_argsort(b, long_bits(&g, &type), 0, false);
}

static void expand_bernoulli(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *p = trm_widen(b, op->inputs.at[0]);
  trm_require_float(p);
  trm_check_range(b, p, trm_float_range(0, 1), "probability", "for a draw");
  generator g = generator_of(b, op);
  out[0] = trm_cast(b, trm_binary(b, TRM_LT, unit(&g, &p->type), p), result_of(op, 0).dtype);
}

/* Looks uniform numbers up in each row's running total of probability. */
static void expand_multinomial(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *logits = op->inputs.at[0];
  TRM_REQUIRE(logits->type.rank == 2 && logits->type.dims[1], "needs [batch, classes], but has %s",
              trm_show(&logits->type).text);
  logits = trm_cast(b, logits, TRM_FLOAT64);
  trm_tensor *odds =
      trm_unary(b, TRM_EXP, trm_sub(b, logits, trm_reduce(b, TRM_MAXIMUM, logits, 2)));
  trm_tensor *totals = trm_scan(b, TRM_ADD, odds, 1);
  int64_t rows = logits->type.dims[0], last = logits->type.dims[1] - 1;
  trm_type type = trm_type_of(TRM_FLOAT64, TRM_DIMS(rows, trm_attr_int(op, "sample_size", 1)));
  generator g = generator_of(b, op);
  trm_tensor *draws = trm_mul(b, unit(&g, &type), trm_slice(b, totals, 1, last, 1, 1));
  trm_tensor *classes =
      trm_emit(b, "Bucketize", TRM_LIST(draws, trm_slice(b, totals, 1, 0, last, 1)),
               TRM_ATTRS(TRM_INT("right", 1)));
  out[0] = trm_cast(b, classes, trm_attr_dtype(op, "dtype", TRM_INT32));
}

/* Gives the result and the mask, which is drawn with the given shape. */
static void drop(trm_builder *b, const trm_op *op, const trm_type *shape, trm_tensor *ratio,
                 trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0], *wide = trm_widen(b, x);
  trm_require_float(x);
  trm_require_float(ratio);
  trm_check_range(b, ratio, trm_float_range(0, 1), "the ratio", "for dropout");
  if (trm_is_known(ratio) && trm_known_floats(ratio, "ratio").at[0] == 0) {
    out[0] = x;
    out[1] = trm_broadcast(b, trm_number(b, TRM_BOOL, 1), &x->type);
    return;
  }
  generator g = generator_of(b, op);
  trm_type draws = trm_type_of(TRM_FLOAT32, shape->rank, shape->dims);
  ratio = trm_cast(b, trm_detach(b, ratio), wide->type.dtype);
  trm_tensor *keeps = trm_binary(b, TRM_LE, trm_cast(b, ratio, TRM_FLOAT32), unit(&g, &draws));
  trm_tensor *scale = trm_div(b, trm_like(b, ratio, 1), affine(b, ratio, -1, 1));
  scale = trm_masked(b, trm_with(b, TRM_LT, ratio, 1), scale);
  out[1] = trm_broadcast(b, keeps, &x->type);
  out[0] = trm_cast(b, trm_masked(b, out[1], trm_mul(b, wide, scale)), x->type.dtype);
}

static void expand_dropout(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *ratio = trm_input(op, 1), *training = trm_input(op, 2);
  ratio = ratio ? trm_single(b, ratio, "ratio") : trm_number(b, TRM_FLOAT32, 0.5);
  training = training ? trm_cast(b, trm_single(b, training, "training_mode"), TRM_BOOL)
                      : trm_number(b, TRM_BOOL, 0);
  drop(b, op, &op->inputs.at[0]->type, trm_masked(b, training, ratio), out);
}

static int dropout_axis(const trm_op *op, int axis, int operand) {
  (void)op;
  return operand ? TRM_SAME_FOR_ALL : axis;
}

/* The rows keep the draws that they have in the whole tensor. */
static trm_tensor *drop_rows(trm_builder *b, const trm_op *op, trm_tensors operands,
                             trm_rows rows) {
  trm_tensor *x = operands.at[0], *wide = trm_widen(b, x);
  operands.at[0] = trm_broadcast(b, trm_like(b, wide, 1), &op->inputs.at[0]->type);
  trm_tensor *factors = trm_take_rows(b, trm_emit_like(b, op, operands).at[0], rows);
  return trm_cast(b, trm_masked(b, trm_exceeds(b, factors, 0), trm_mul(b, wide, factors)),
                  x->type.dtype);
}

static const trm_row_rule dropout_rows = {dropout_axis, drop_rows};

static void expand_shaped_dropout(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_ints dims = trm_required_ints(op, "shape");
  trm_type shape = trm_type_of(TRM_BOOL, dims.count, dims.at);
  drop(b, op, &shape, trm_number(b, TRM_FLOAT64, trm_attr_float(op, "ratio", 0.5)), out);
}

/* Any number of new seeds, from a stream that no other op draws from. */
static void expand_split_seed(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_type pairs = {TRM_UINT32, 2, {op->outputs.count, 2}};
  trm_tensor *words = trm_random_bits(b, trm_seed(b, op), UINT32_MAX, &pairs);
  for (int i = 0; i < op->outputs.count; i++)
    out[i] = trm_squeeze(b, trm_slice(b, words, 0, i, 1, 1), 1);
}

enum { DRAWS = TRM_OP_RANDOM | TRM_OP_STOPS_GRADIENT };

const trm_op_def trm_random_ops[] = {
    {"RandomUniform", 0, 1, "dtype high low seed shape", DRAWS | TRM_OP_SYMBOLIC, expand_uniform},
    {"RandomUniformLike", 1, 2, "dtype high low seed", DRAWS | TRM_OP_SYMBOLIC, expand_uniform,
     .variant = LIKE_INPUT},
    {"RandomNormal", 0, 1, "dtype mean scale seed shape", DRAWS | TRM_OP_SYMBOLIC, expand_normal},
    {"RandomNormalLike", 1, 2, "dtype mean scale seed", DRAWS | TRM_OP_SYMBOLIC, expand_normal,
     .variant = LIKE_INPUT},
    {"RandomInt", 0, 1, "dtype high low shape", DRAWS | TRM_OP_SYMBOLIC, expand_integers},
    {"RandomPermutation", 0, 1, "size", DRAWS, expand_permutation},
    {"Bernoulli", 1, 2, "dtype seed", DRAWS | TRM_OP_SYMBOLIC, expand_bernoulli,
     .variant = LIKE_INPUT},
    {"Multinomial", 1, 2, "dtype sample_size seed", DRAWS, expand_multinomial},
    {"SplitSeed", 0, 1, NULL, DRAWS, expand_split_seed},
    {"Dropout", 1, 4, "seed", TRM_OP_RANDOM | TRM_OP_SYMBOLIC, expand_dropout,
     .rows = &dropout_rows},
    {"ShapedDropout", 1, 2, "shape ratio", TRM_OP_RANDOM, expand_shaped_dropout},
    {0},
};
