/* Winograd's transforms, on the points 0, 1, -1, 2, -2 and infinity. Each is M x M' for a matrix M.
 */
#include "runtime/cpu/isa.h"
#include "runtime/cpu/tiles/vector.h"

typedef const float matrix[6][6];

/* clang-format off */
static matrix image_2 = {{1, 0, -1, 0}, {0, 1, 1, 0}, {0, -1, 1, 0}, {0, 1, 0, -1}};
static matrix weights_2 = {{1, 0, 0}, {.5F, .5F, .5F}, {.5F, -.5F, .5F}, {0, 0, 1}};
static matrix result_2 = {{1, 1, 1, 0}, {0, 1, -1, -1}};
static matrix image_4 = {{4, 0, -5, 0, 1, 0},  {0, -4, -4, 1, 1, 0}, {0, 4, -4, -1, 1, 0},
                         {0, -2, -1, 2, 1, 0}, {0, 2, -1, -2, 1, 0}, {0, 4, 0, -5, 0, 1}};
static matrix weights_4 = {{1.F / 4, 0, 0}, {-1.F / 6, -1.F / 6, -1.F / 6}, {-1.F / 6, 1.F / 6, -1.F / 6},
                           {1.F / 24, 1.F / 12, 1.F / 6}, {1.F / 24, -1.F / 12, 1.F / 6}, {0, 0, 1}};
static matrix result_4 = {{1, 1, 1, 1, 1, 0}, {0, 1, -1, 2, -2, 0}, {0, 1, 1, 4, 4, 0}, {0, 1, -1, 8, -8, 1}};
/* clang-format on */

/* The compiler knows the matrix, so zeros and ones cost nothing. */
TRM_INLINE vector weighted_sum(matrix m, const bool transposed, const int row, const int count,
                               const vector *x) {
  vector sum = {0};
  bool is_empty = true;
  UNROLLED for (int i = 0; i < count; i++) {
    const float factor = transposed ? m[i][row] : m[row][i];
    if (factor == 0) continue;
    sum = is_empty ? factor * x[i] : sum + factor * x[i];
    is_empty = false;
  }
  return sum;
}

TRM_INLINE void transform(const trm_transform_job *job, matrix m, const bool transposed,
                          const int from, const int to) {
  const float *const *in = job->in;
  for (int64_t at = 0; at < job->count; at += LANES) {
    vector half[6][6];
    UNROLLED for (int j = 0; j < from; j++) {
      vector column[6];
      UNROLLED for (int i = 0; i < from; i++) column[i] = load(in[i * from + j] + at);
      UNROLLED for (int i = 0; i < to; i++) half[i][j] =
          weighted_sum(m, transposed, i, from, column);
    }
    float *out = job->out + at;
    const int64_t stride = job->out_stride;
    UNROLLED for (int i = 0; i < to; i++) {
      vector row[6];
      UNROLLED for (int j = 0; j < from; j++) row[j] = half[i][j];
      UNROLLED for (int j = 0; j < to; j++, out += stride)
          store(out, weighted_sum(m, transposed, j, from, row));
    }
  }
}

#define DEFINE_TRANSFORM(name, m, transposed, from, to) \
  static void name(const trm_transform_job *job) { transform(job, m, transposed, from, to); }
#define DEFINE_TRANSFORMS(n)                                         \
  DEFINE_TRANSFORM(of_image_##n, image_##n, false, (n) + 2, (n) + 2) \
  DEFINE_TRANSFORM(of_weights_##n, weights_##n, false, 3, (n) + 2)   \
  DEFINE_TRANSFORM(to_result_##n, result_##n, false, (n) + 2, n)     \
  DEFINE_TRANSFORM(of_gradient_##n, result_##n, true, n, (n) + 2)    \
  DEFINE_TRANSFORM(to_weights_##n, weights_##n, true, (n) + 2, 3)
#define TRANSFORMS(n) \
  { of_image_##n, of_weights_##n, to_result_##n, of_gradient_##n, to_weights_##n }

DEFINE_TRANSFORMS(2)
DEFINE_TRANSFORMS(4)

static void magnitudes(float *out, int64_t rows, const float *in, int64_t stride, int64_t count) {
  typedef int bits __attribute__((vector_size(4 * LANES)));
  for (int64_t first = 0; first < rows; first += LANES) {
    vector sums[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) {
      vector sum = {0};
      for (int64_t at = 0; first + i < rows && at < count; at += LANES)
        sum += (vector)((bits)load(in + (first + i) * stride + at) & INT32_MAX);
      sums[i] = sum;
    }
    /* Each round adds the two halves of every row, and interleaves two rows in one vector. */
    UNROLLED for (int half = LANES / 2; half; half /= 2) {
      UNROLLED for (int i = 0; i < half; i++) sums[i] =
          ZIP(sums[i], sums[i + half], 0) + ZIP(sums[i], sums[i + half], LANES / 2);
    }
    for (int i = 0; i < LANES && first + i < rows; i++) out[first + i] = sums[0][i];
  }
}
