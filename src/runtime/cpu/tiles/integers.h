/* Defines the trm_integer_isa named ISA. Tiles have up to ROWS rows of VECTORS vectors. */
#include "runtime/cpu/tiles/dots.h"

enum { MOST_VECTORS = 4 };

/* One row leaves registers for wider strips, which read more of the panel in order. */
#define VECTORS_FOR(rows) ((rows) == 1 ? MOST_VECTORS : VECTORS)

TRM_INLINE words repeated_word(const char *at) { return (words){0} + *(const loose_word *)at; }

TRM_INLINE void bytes_strip(trm_tile_job *job, const bool is_small, const int rows, int64_t column,
                            const int vectors) {
  words sums[ROWS][MOST_VECTORS];
  const char *a[ROWS];
  const int32_t *b = (const int32_t *)job->b + column;
  const int64_t width = job->width;
  uintptr_t prefetch = job->prefetch;
  const uintptr_t prefetch_step = job->prefetch_step;
  UNROLLED for (int64_t i = 0; i < rows; i++) {
    a[i] = (const char *)job->a + job->rows[i];
    UNROLLED for (int64_t j = 0; j < vectors; j++) sums[i][j] = (words){0};
  }
  for (int64_t s = 0; s < job->segment_count; s++) {
    int64_t at = job->segments[s].offset, end = at + job->segments[s].length;
    for (; at != end; at += TRM_WORD_BYTES, b += width, prefetch += prefetch_step) {
      __builtin_prefetch((const void *)prefetch, 0, 2);
      words row[MOST_VECTORS];
      UNROLLED for (int64_t j = 0; j < vectors; j++) row[j] = load_words(b + j * LANES);
      UNROLLED for (int64_t i = 0; i < rows; i++) {
        words x = repeated_word(a[i] + at);
        UNROLLED for (int64_t j = 0; j < vectors; j++) {
          sums[i][j] = is_small ? dot_small(sums[i][j], x, row[j]) : dot(sums[i][j], x, row[j]);
          IN_REGISTER(sums[i][j]);
        }
      }
      OPAQUE(at);
    }
  }
  job->prefetch = prefetch;
  float *c = job->c + column;
  const int64_t stride = job->c_stride;
  const bool accumulates = job->accumulates;
  UNROLLED for (int64_t i = 0; i < rows; i++, c += stride) {
    OPAQUE(c);
    if (accumulates)
      UNROLLED for (int64_t j = 0; j < vectors; j++) sums[i][j] =
          (words)((unsigned_words)sums[i][j] + (unsigned_words)load_words(c + j * LANES));
    UNROLLED for (int64_t j = 0; j < vectors; j++) store(c + j * LANES, (vector)sums[i][j]);
  }
}

/* Each chunk is summed in integers, and then scaled into `c`. */
TRM_INLINE void nibbles_strip(trm_tile_job *job, const int rows, int64_t column,
                              const int vectors) {
  const char *a[ROWS];
  const int32_t *b = (const int32_t *)job->b + column;
  const int64_t width = job->width, stride = job->c_stride, a_stride = job->chunks_in_row;
  const int64_t block = job->block, chunk = TRM_MIN(block, TRM_MOST_CHUNK_CODES);
  const int64_t depth = job->segments->length;
  const float *scales = job->scales + column, *biases = job->biases ? job->biases + column : NULL;
  const float *a_scales = job->a_scales, *a_sums = job->a_sums, zero = job->zero;
  float *const c = job->c + column;
  uintptr_t prefetch = job->prefetch;
  const uintptr_t prefetch_step = job->prefetch_step;
  UNROLLED for (int64_t i = 0; i < rows; i++) {
    a[i] = (const char *)job->a + job->rows[i] + job->segments->offset;
    if (!job->accumulates)
      UNROLLED for (int64_t j = 0; j < vectors; j++) store(c + i * stride + j * LANES, (vector){0});
  }
  for (int64_t at = 0, block_end = block; at != depth; a_scales++, a_sums++) {
    words sums[ROWS][MOST_VECTORS];
    UNROLLED for (int64_t i = 0; i < rows; i++) {
      UNROLLED for (int64_t j = 0; j < vectors; j++) sums[i][j] = (words){0};
    }
    for (int64_t end = at + chunk; at != end; b += width, prefetch += prefetch_step) {
      if (rows == 1)
        fetch_ahead(b, vectors);
      else
        __builtin_prefetch((const void *)prefetch, 0, 2);
      UNROLLED for (int shift = 0; shift < 8; shift += 4, at += TRM_WORD_BYTES) {
        words row[MOST_VECTORS];
        OPAQUE(b);
        UNROLLED for (int64_t j = 0; j < vectors; j++) row[j] =
            shifted_down(load_words(b + j * LANES), shift) & 0x0f0f0f0f;
        UNROLLED for (int64_t i = 0; i < rows; i++) {
          words x = repeated_word(a[i] + at);
          UNROLLED for (int64_t j = 0; j < vectors; j++) {
            sums[i][j] = dot_nibbles(sums[i][j], row[j], x);
            IN_REGISTER(sums[i][j]);
          }
        }
      }
      OPAQUE(at);
    }
    float *line = c;
    UNROLLED for (int64_t i = 0; i < rows; i++, line += stride) {
      OPAQUE(line);
      float a_scale = a_scales[i * a_stride], a_sum = a_sums[i * a_stride];
      UNROLLED for (int64_t j = 0; j < vectors; j++) {
        vector unscaled = as_floats(whole_sums(sums[i][j])) * a_scale - zero * a_sum;
        store(line + j * LANES, load(line + j * LANES) + unscaled * load(scales + j * LANES));
      }
    }
    for (int64_t i = 0; biases && i < rows; i++) {
      line = c + i * stride;
      UNROLLED for (int64_t j = 0; j < vectors; j++)
          store(line + j * LANES,
                load(line + j * LANES) + a_sums[i * a_stride] * load(biases + j * LANES));
    }
    if (at != block_end) continue;
    block_end += block;
    scales += width;
    if (biases) biases += width;
  }
  job->prefetch = prefetch;
}

/* clang-format off */
#if ROWS == 4
#define FOR_ROWS(X, ...) X(1, __VA_ARGS__) X(2, __VA_ARGS__) X(3, __VA_ARGS__) X(4, __VA_ARGS__)
#else
#define FOR_ROWS(X, ...) \
  X(1, __VA_ARGS__) X(2, __VA_ARGS__) X(3, __VA_ARGS__) X(4, __VA_ARGS__) X(5, __VA_ARGS__) \
  X(6, __VA_ARGS__)
#endif
#define DEFINE(rows, name, ...) \
  static void name##_##rows(trm_tile_job *job) { \
    IN_STRIPS(job->width, VECTORS_FOR(rows), __VA_ARGS__, rows); \
  }
#define NAME(rows, name) name##_##rows,
#define TILES(name) {tile_rows, prefetch_step_for, {FOR_ROWS(NAME, name)}}
FOR_ROWS(DEFINE, bytes, bytes_strip, job, false)
FOR_ROWS(DEFINE, nibbles, nibbles_strip, job)
#ifdef HAS_SATURATING_PAIRS
FOR_ROWS(DEFINE, small_bytes, bytes_strip, job, true)
#endif

static int64_t tile_rows(int64_t width) {
  /* clang-format on */
  (void)width;
  return ROWS;
}

static uintptr_t prefetch_step_for(int64_t width, int64_t tiles) {
  int64_t strip = TRM_MIN(width, (int64_t)VECTORS * LANES);
  return (uintptr_t)TRM_MIN(TRM_CACHE_LINE, TRM_WORD_BYTES * strip / tiles + 1);
}

const trm_integer_isa ISA = {
    .has_signed_a = SIGNED_A,
#ifndef TRM_WITHOUT_BYTES
    .bytes = TILES(bytes),
#ifdef HAS_SATURATING_PAIRS
    .small_bytes = TILES(small_bytes),
#endif
#endif
#ifndef TRM_WITHOUT_CODES
    .nibbles = TILES(nibbles),
#endif
};
