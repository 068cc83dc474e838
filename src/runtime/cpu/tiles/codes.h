/* Float32 rows by a panel of 4-bit or 8-bit codes with scales. */
#ifndef TRM_RUNTIME_CPU_TILES_CODES_H
#define TRM_RUNTIME_CPU_TILES_CODES_H

#include "runtime/cpu/tiles/vector.h"

enum { CODE_VECTORS = 4 };

TRM_INLINE vector biases_at(const trm_tile_job *job, int64_t at, vector scales) {
  return job->biases ? load(job->biases + at) : -job->zero * scales;
}

TRM_INLINE void decode(float *out, const trm_tile_job *job, int64_t depth, const int bits) {
  const int per_word = TRM_WORD_BITS / bits;
  const int64_t width = job->width, block = job->block;
  for (int64_t first = 0, at = 0; first < depth; first += block) {
    const int32_t *b = (const int32_t *)job->b + first / per_word * width;
    for (int64_t column = 0; column < width; column += LANES, at += LANES) {
      vector scales = load(job->scales + at), biases = biases_at(job, at, scales);
      for (int64_t row = 0; row < block / per_word; row++) {
        words codes = load_words(b + row * width + column);
        float *to = out + (first + row * per_word) * width + column;
        UNROLLED for (int i = 0; i < per_word; i++) {
          vector code = as_floats(shifted_down(codes, trm_code_shift(i)) & ((1 << bits) - 1));
          store(to + i * width, code * scales + biases);
        }
      }
    }
  }
}

/* One row uses each code once, so decoding is most of the work. The scale and the bias are applied
 * to a whole block's sums, and a code stays where it is in its word, but for the one at the sign:
 * the element of `a` is scaled down to make up for that. */
TRM_INLINE void row_by_strip(const trm_tile_job *job, const int bits, int64_t column,
                             const int vectors) {
  const int per_word = TRM_WORD_BITS / bits;
  const int64_t width = job->width, block = job->block;
  const float *a = (const float *)job->a + job->rows[0] + job->segments->offset;
  const float *const end = a + job->segments->length;
  const int32_t *b = (const int32_t *)job->b + column;
  float *c = job->c + column;
  vector totals[CODE_VECTORS];
  UNROLLED for (int64_t j = 0; j < vectors; j++) totals[j] =
      job->accumulates ? load(c + j * LANES) : (vector){0};
  for (int64_t at = column; a != end; at += width) {
    vector sums[CODE_VECTORS] = {0};
    float a_sum = 0;
    for (const float *last = a + block; a != last; a += per_word, b += width) {
      fetch_ahead(b, vectors);
      float word_sum = load_one(a);
      UNROLLED for (int i = 0; i < per_word; i++) {
        const int shift = trm_code_shift(i), is_top = shift + bits == TRM_WORD_BITS;
        float x = load_one(a + i) / (is_top ? 1 : (float)(1U << shift));
        if (i) word_sum += load_one(a + i);
        UNROLLED for (int64_t j = 0; j < vectors; j++) {
          words codes = load_words(b + j * LANES);
          sums[j] += x * as_floats(is_top ? shifted_down(codes, shift)
                                          : codes & (int32_t)(((1U << bits) - 1) << shift));
        }
      }
      a_sum += word_sum;
    }
    UNROLLED for (int64_t j = 0; j < vectors; j++) {
      vector scales = load(job->scales + at + j * LANES);
      totals[j] += sums[j] * scales + a_sum * biases_at(job, at + j * LANES, scales);
    }
  }
  UNROLLED for (int64_t j = 0; j < vectors; j++) store(c + j * LANES, totals[j]);
}

static int64_t one_row(int64_t width) {
  (void)width;
  return 1;
}

static void row_by_nibbles(trm_tile_job *job) {
  IN_STRIPS(job->width, CODE_VECTORS, row_by_strip, job, 4);
}

static void row_by_bytes(trm_tile_job *job) {
  IN_STRIPS(job->width, CODE_VECTORS, row_by_strip, job, 8);
}

static void decode_nibbles(float *out, const trm_tile_job *job, int64_t depth) {
  decode(out, job, depth, 4);
}

static void decode_bytes(float *out, const trm_tile_job *job, int64_t depth) {
  decode(out, job, depth, 8);
}

#endif
