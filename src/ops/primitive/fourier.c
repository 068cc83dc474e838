#include "ops/primitive/fourier.h"

#include <inttypes.h>
#include <math.h>

enum {
  LONGEST = 1 << 16,    /* That the primitive takes, since its scratch grows with the length. */
  LONGEST_PRODUCT = 64, /* Longer transforms are several products, if they factorise. */
};

typedef trm_tensor *method(trm_builder *b, trm_tensor *x, trm_transform t);

static void print(trm_text *text, const trm_op *op) {
  const trm_transform *t = op->params;
  trm_append(text, " length=%" PRId64 " sign=%" PRId64, t->length, t->sign);
}

static void differentiate(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  const trm_transform *t = op->params;
  const trm_size *dims = g->x[0]->type.dims;
  g->dx[0] = trm_fourier(b, g->dy[0], (trm_transform){t->length, -t->sign, dims[1], dims[2]});
}

const trm_op_def trm_fourier_def = {"Fourier", .print = print, .gradient = differentiate};

/* Complex numbers, with their parts along the last axis. */

trm_tensor *trm_roots_of_unity(trm_builder *b, trm_dtype dtype, trm_tensor *turns, int64_t period) {
  turns = trm_unsqueeze(b, turns, 1U << turns->type.rank);
  turns = trm_cast(b, trm_with(b, TRM_REM, turns, (double)period), TRM_FLOAT64);
  trm_tensor *angles = trm_with(b, TRM_MUL, turns, 2 * M_PI / (double)period);
  return trm_concat(b,
                    TRM_LIST(trm_cast(b, trm_unary(b, TRM_COS, angles), dtype),
                             trm_cast(b, trm_unary(b, TRM_SIN, angles), dtype)),
                    -1);
}

static trm_tensor *part(trm_builder *b, trm_tensor *x, int which) {
  return trm_slice(b, x, -1, which, 1, 1);
}

/* `x` may be real. */
static trm_tensor *times(trm_builder *b, trm_tensor *x, trm_tensor *y) {
  if (x->type.dims[x->type.rank - 1] == 1) return trm_mul(b, x, y);
  trm_tensor *x_re = part(b, x, 0), *x_im = part(b, x, 1);
  trm_tensor *y_re = part(b, y, 0), *y_im = part(b, y, 1);
  return trm_concat(b,
                    TRM_LIST(trm_sub(b, trm_mul(b, x_re, y_re), trm_mul(b, x_im, y_im)),
                             trm_add(b, trm_mul(b, x_re, y_im), trm_mul(b, x_im, y_re))),
                    -1);
}

/* exp(sign 2 pi i j k / length), for j in `rows` and k in `columns`. */
static trm_tensor *root_table(trm_builder *b, trm_dtype dtype, trm_transform t, int64_t rows,
                              int64_t columns) {
  trm_tensor *j = trm_unsqueeze(b, trm_iota(b, TRM_INT64, rows), 1U << 1);
  trm_tensor *k = trm_with(b, TRM_MUL, trm_iota(b, TRM_INT64, columns), (double)t.sign);
  return trm_roots_of_unity(b, dtype, trm_mul(b, j, k), t.length);
}

/* Ways to transform. */

/* The largest that is not above the root. */
static int64_t middle_factor(int64_t length) {
  int64_t factor = (int64_t)sqrt((double)length);
  while (length % factor) factor--;
  return factor;
}

static bool has_large_prime(int64_t length) {
  for (int64_t factor = 2; factor <= TRM_LARGEST_RADIX; factor++)
    while (length % factor == 0) length /= factor;
  return length > 1;
}

/* Sees each `signals` of `x` as a matrix, whose columns become the signals. */
static trm_tensor *by_columns(trm_builder *b, trm_tensor *x, trm_size signals, int64_t rows,
                              int64_t columns) {
  int64_t parts = x->type.dims[x->type.rank - 1];
  x = trm_swap_axes(b, trm_reshape(b, x, TRM_DIMS(signals, rows, columns, parts)), 1, 2);
  return trm_reshape(b, x, TRM_DIMS(trm_size_mul(signals, columns), rows, parts));
}

/* Cooley and Tukey's: transforms of length p, and then of length q. */
static trm_tensor *in_two_stages(trm_builder *b, trm_tensor *x, trm_transform t, method *stage) {
  trm_size signals = x->type.dims[0];
  int64_t p = middle_factor(t.length), q = t.length / p;
  x = trm_pad(b, x, (trm_size[3]){0}, (trm_size[]){0, t.length - x->type.dims[1], 0}, NULL);
  x = stage(b, by_columns(b, x, signals, p, q), (trm_transform){p, t.sign, p, 2});
  x = times(b, trm_reshape(b, x, TRM_DIMS(signals, q, p, 2)),
            root_table(b, x->type.dtype, t, q, p));
  x = stage(b, by_columns(b, x, signals, q, p), (trm_transform){q, t.sign, q, t.parts});
  x = trm_reshape(b, by_columns(b, x, signals, p, q), TRM_DIMS(signals, t.length, t.parts));
  return trm_slice(b, x, 1, 0, t.elements, 1);
}

/* exp(sign pi i j^2 / length), for each j of a vector. */
static trm_tensor *chirp(trm_builder *b, trm_dtype dtype, trm_tensor *j, int64_t sign,
                         int64_t length) {
  trm_tensor *turns = trm_mul(b, j, trm_with(b, TRM_MUL, j, (double)sign));
  return trm_roots_of_unity(b, dtype, turns, 2 * length);
}

/* Bluestein's: 2jk is j^2 + k^2 - (k - j)^2, so between two multiplications by a chirp the
 * transform is a convolution with one. Transforms of any length that holds all lags do that. */
static trm_tensor *by_convolution(trm_builder *b, trm_tensor *x, trm_transform t) {
  trm_dtype dtype = x->type.dtype;
  int64_t given = x->type.dims[1], n = 1;
  while (n < given + t.elements - 1) n *= 2;
  trm_transform forward = {n, -1, n, 2}, inverse = {n, 1, t.elements, 2};
  trm_tensor *lags = trm_iota(b, TRM_INT64, n);
  lags = trm_select(b, trm_with(b, TRM_LT, lags, (double)t.elements), lags,
                    trm_with(b, TRM_SUB, lags, (double)n));
  trm_tensor *filter = trm_with(b, TRM_DIV, chirp(b, dtype, lags, -t.sign, t.length), (double)n);
  filter = trm_fourier(b, trm_unsqueeze(b, filter, 1U << 0), forward);

  x = times(b, x, chirp(b, dtype, trm_iota(b, TRM_INT64, given), t.sign, t.length));
  x = trm_fourier(b, times(b, trm_fourier(b, x, forward), filter), inverse);
  x = times(b, x, chirp(b, dtype, trm_iota(b, TRM_INT64, t.elements), t.sign, t.length));
  return trm_slice(b, x, -1, 0, t.parts, 1);
}

trm_tensor *trm_fourier_by_products(trm_builder *b, trm_tensor *x, trm_transform t) {
  if (t.length > LONGEST_PRODUCT && middle_factor(t.length) > 1)
    return in_two_stages(b, x, t, trm_fourier_by_products);
  trm_size signals = x->type.dims[0], given = x->type.dims[1], parts = x->type.dims[2];
  /* A real part is multiplied by the root, and an imaginary one by i times the root. */
  trm_tensor *roots = trm_unsqueeze(b, root_table(b, x->type.dtype, t, given, t.elements), 1U << 1);
  trm_tensor *turned =
      trm_concat(b, TRM_LIST(trm_unary(b, TRM_NEG, part(b, roots, 1)), part(b, roots, 0)), -1);
  if (parts == 2) roots = trm_concat(b, TRM_LIST(roots, turned), 1);
  roots = trm_slice(b, roots, -1, 0, t.parts, 1);
  x = trm_matmul(b, trm_reshape(b, x, TRM_DIMS(signals, given * parts)),
                 trm_reshape(b, roots, TRM_DIMS(given * parts, t.elements * t.parts)));
  return trm_reshape(b, x, TRM_DIMS(signals, t.elements, t.parts));
}

trm_tensor *trm_fourier(trm_builder *b, trm_tensor *x, trm_transform t) {
  trm_type result = {x->type.dtype, 3, {x->type.dims[0], t.elements, t.parts}};
  if (!trm_elements(x)) return trm_full(b, &result, 0);
  if (has_large_prime(t.length)) return by_convolution(b, x, t);
  if (t.length > LONGEST) return in_two_stages(b, x, t, trm_fourier);
  if (result.dtype != TRM_FLOAT32) return trm_fourier_by_products(b, x, t);
  return trm_emit_primitive(b, &trm_fourier_def, TRM_LIST(x), &t, sizeof t, &result);
}
