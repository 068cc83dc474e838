/* Fourier transforms, and the windows and filters that go with them. */
#include <inttypes.h>
#include <math.h>

#include "ops/neural/common.h"
#include "ops/primitive/fourier.h"

enum { MAX_LENGTH = 1 << 26 };

static int64_t known_size(const trm_tensor *x, const char *role) {
  trm_ints values = trm_known_ints(x, role);
  TRM_REQUIRE(values.count == 1 && values.at[0] > 0 && values.at[0] <= MAX_LENGTH,
              "'%s' must be one number from 1 to %d", role, MAX_LENGTH);
  return values.at[0];
}

/* Of [..., elements, 1 or 2], cut or padded to the length. */
static trm_tensor *transform(trm_builder *b, trm_tensor *x, trm_transform t) {
  trm_require_float(x, "the input");
  int axis = x->type.rank - 2;
  x = trm_fix_axes(b, x, 3U << axis);
  trm_type shape = x->type;
  int64_t given = TRM_MIN(shape.dims[axis], t.length), parts = shape.dims[axis + 1];
  TRM_REQUIRE(parts == 1 || parts == 2,
              "the last axis must hold a real part, or both parts of a complex number");
  TRM_REQUIRE(t.length > 0 && t.length <= MAX_LENGTH,
              "cannot transform a signal of length %" PRId64, t.length);
  x = trm_reshape(b, trm_slice(b, x, axis, 0, given, 1),
                  TRM_DIMS(trm_size_product(shape.dims, axis), given, parts));
  shape.dims[axis] = t.elements;
  shape.dims[axis + 1] = t.parts;
  return trm_reshape_as(b, trm_fourier(b, x, t), &shape);
}

static trm_tensor *forward(trm_builder *b, trm_tensor *x, int64_t n, bool is_one_sided) {
  return transform(
      b, x,
      (trm_transform){
          .length = n, .sign = -1, .elements = is_one_sided ? n / 2 + 1 : n, .parts = 2});
}

static trm_tensor *inverse(trm_builder *b, trm_tensor *x, int64_t n, int64_t parts) {
  return transform(b, x, (trm_transform){.length = n, .sign = 1, .elements = n, .parts = parts});
}

/* Each frequency but the first and an even length's middle one also stands for its mirror image. */
static trm_tensor *inverse_of_half(trm_builder *b, trm_tensor *x, int64_t n) {
  int64_t length = x->type.dims[x->type.rank - 2];
  trm_tensor *k = trm_counting_along(b, TRM_INT64, length, 0, 2), *twice = trm_scaled(b, k, 2);
  trm_tensor *is_mirrored =
      trm_binary(b, TRM_AND, trm_with(b, TRM_NE, k, 0), trm_with(b, TRM_LT, twice, (double)n));
  trm_tensor *weights = trm_add(b, trm_cast_like(b, is_mirrored, x),
                                trm_cast_like(b, trm_with(b, TRM_LE, twice, (double)n), x));
  return inverse(b, trm_mul(b, x, weights), n, 1);
}

static void expand_dft(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0];
  trm_require_rank(x, "the input", 2, TRM_MAX_RANK);
  trm_ints axes = trm_known_ints(trm_input(op, 2), "axis");
  int axis = trm_axis(axes.count ? axes.at[0] : -2, x->type.rank);
  TRM_REQUIRE(axis < x->type.rank - 1, "the last axis holds the parts of numbers, not a signal");
  x = trm_fix_axes(b, x, 1U << axis);
  bool is_inverse = trm_attr_int(op, "inverse", 0), is_one_sided = trm_attr_int(op, "onesided", 0);
  int64_t n = is_inverse && is_one_sided ? 2 * (x->type.dims[axis] - 1) : x->type.dims[axis];
  if (trm_input(op, 1)) n = known_size(op->inputs.at[1], "dft_length");
  x = trm_swap_axes(b, x, axis, -2);
  x = !is_inverse    ? forward(b, x, n, is_one_sided)
      : is_one_sided ? inverse_of_half(b, x, n)
                     : inverse(b, x, n, 2);
  out[0] = trm_swap_axes(b, trm_scaled(b, x, is_inverse ? 1 / (double)n : 1), axis, -2);
}

static void expand_stft(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = op->inputs.at[0], *window = trm_input(op, 2);
  if (x->type.rank == 2) x = trm_unsqueeze(b, x, 1U << 2);
  trm_require_rank(x, "the signal", 3, 3);
  int64_t n = trm_input(op, 3) ? known_size(op->inputs.at[3], "frame_length")
                               : trm_size_fix(window ? trm_elements(window) : x->type.dims[1]);
  if (window) trm_require_shape(window, "the window", TRM_DIMS(n));
  x = trm_times(b, trm_windows(b, x, 1, n, known_size(op->inputs.at[1], "frame_step"), 1), window);
  out[0] = forward(b, trm_swap_axes(b, x, 2, 3), n, trm_attr_int(op, "onesided", 1));
}

static trm_dtype output_dtype(const trm_op *op) {
  int64_t dtype = trm_attr_int(op, "output_datatype", TRM_FLOAT32);
  TRM_REQUIRE(dtype > 0 && dtype < INT32_MAX && trm_dtype_name((trm_dtype)dtype),
              "there is no element type %" PRId64, dtype);
  return (trm_dtype)dtype;
}

enum { HANN, HAMMING, BLACKMAN };

static void expand_window(trm_builder *b, const trm_op *op, trm_tensor **out) {
  static const double terms[][3] = {{0.5, 0.5, 0}, {0.54, 0.46, 0}, {0.42, 0.5, 0.08}};
  const double *a = terms[op->def->variant];
  double alpha = trm_attr_float(op, "alpha", a[0]), beta = trm_attr_float(op, "beta", a[1]);
  int64_t size = known_size(op->inputs.at[0], "size");
  double period = (double)(size - !trm_attr_int(op, "periodic", 1));
  double *values = TRM_NEW(trm_scratch(), double, size);
  for (int64_t i = 0; i < size; i++) {
    double angle = period > 0 ? 2 * M_PI * (double)i / period : M_PI;
    values[i] = alpha - beta * cos(angle) + a[2] * cos(2 * angle);
  }
  out[0] = trm_table_of(b, &(trm_type){output_dtype(op), 1, {size}}, values);
}

static double known_mel(const trm_tensor *x, const char *role) {
  trm_floats hertz = trm_known_floats(x, role);
  TRM_REQUIRE(hertz.count == 1 && hertz.at[0] >= 0 && isfinite(hertz.at[0]),
              "'%s' must be one frequency", role);
  return log1p(hertz.at[0] / 700);
}

static void expand_mel_weights(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor **in = op->inputs.at;
  int64_t bands = known_size(in[0], "num_mel_bins"), length = known_size(in[1], "dft_length");
  double rate = (double)known_size(in[2], "sample_rate"),
         low = known_mel(in[3], "lower_edge_hertz");
  double step = (known_mel(in[4], "upper_edge_hertz") - low) / (double)(bands + 2);
  trm_type type = trm_type_of(output_dtype(op), TRM_DIMS(length / 2 + 1, bands));
  double *values = TRM_NEW(trm_scratch(), double, trm_type_elements(&type));
  for (int64_t band = 0; band < bands; band++) {
    double edge[3];
    for (int i = 0; i < 3; i++)
      edge[i] = floor((double)(length + 1) * 700 * expm1(low + (double)(band + i) * step) / rate);
    for (int64_t bin = 0; bin < type.dims[0]; bin++) {
      double distance = (double)bin - edge[1],
             width = distance < 0 ? edge[1] - edge[0] : edge[2] - edge[1];
      values[bin * bands + band] = fmax(1 - fabs(distance) / fmax(width, 1), 0);
    }
  }
  out[0] = trm_table_of(b, &type, values);
}

#define WINDOW(name, attributes, kind)                                                       \
  {                                                                                          \
    name, 1, 1, "output_datatype periodic" attributes, TRM_OP_STOPS_GRADIENT, expand_window, \
        .variant = (kind)                                                                    \
  }

const trm_op_def trm_fourier_ops[] = {
    {"DFT", 1, 3, "inverse onesided", TRM_OP_WIDENS | TRM_OP_SYMBOLIC, expand_dft},
    {"STFT", 2, 4, "onesided", TRM_OP_WIDENS | TRM_OP_SYMBOLIC, expand_stft},
    WINDOW("HannWindow", "", HANN),
    WINDOW("HammingWindow", " alpha beta", HAMMING),
    WINDOW("BlackmanWindow", "", BLACKMAN),
    {"MelWeightMatrix", 5, 5, "output_datatype", TRM_OP_STOPS_GRADIENT, expand_mel_weights},
    {0},
};
