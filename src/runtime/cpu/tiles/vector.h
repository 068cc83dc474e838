/* Vectors of LANES floats or words. */
#ifndef TRM_RUNTIME_CPU_TILES_VECTOR_H
#define TRM_RUNTIME_CPU_TILES_VECTOR_H

#ifdef __aarch64__
#include <arm_neon.h>
#elif LANES > 4
#include <immintrin.h>
#endif

#include "base/arena.h"
#include "base/bits.h"
#include "runtime/cpu/isa.h"

#define UNROLLED _Pragma("GCC unroll 16")

typedef float vector __attribute__((vector_size(4 * LANES)));
/* A constant that lies in a model's file may have any alignment. */
typedef float loose_vector __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef float loose_float __attribute__((aligned(1), may_alias));

TRM_INLINE vector load(const float *at) { return *(const loose_vector *)at; }
TRM_INLINE void store(float *at, vector x) { *(loose_vector *)at = x; }
TRM_INLINE float load_one(const float *at) { return *(const loose_float *)at; }

typedef int32_t words __attribute__((vector_size(4 * LANES)));
typedef uint32_t unsigned_words __attribute__((vector_size(4 * LANES)));
typedef uint16_t shorts __attribute__((vector_size(2 * LANES), aligned(1), may_alias));
typedef int32_t loose_word __attribute__((aligned(1), may_alias));
typedef uint16_t loose_short __attribute__((aligned(1), may_alias));

TRM_INLINE words load_words(const void *at) { return (words)load(at); }
TRM_INLINE words shifted_down(words x, int bits) { return (words)((unsigned_words)x >> bits); }
TRM_INLINE vector as_floats(words x) { return __builtin_convertvector(x, vector); }

TRM_INLINE words lane_numbers(void) {
  words numbers;
  UNROLLED for (int i = 0; i < LANES; i++) numbers[i] = i;
  return numbers;
}

TRM_INLINE vector from_halves(shorts x) {
#if LANES == 16
  return _mm512_cvtph_ps((__m256i)x);
#elif LANES == 8
  return _mm256_cvtph_ps((__m128i)x);
#elif defined(__aarch64__)
  return (vector)vcvt_f32_f16((float16x4_t)x);
#else
  vector y;
#pragma omp simd
  for (int i = 0; i < LANES; i++) y[i] = trm_from_float16(x[i]);
  return y;
#endif
}

/* Gcc widens a generic vector in two halves. */
TRM_INLINE unsigned_words zero_extended(shorts x) {
#if LANES == 16
  return (unsigned_words)_mm512_cvtepu16_epi32((__m256i)x);
#elif LANES == 8
  return (unsigned_words)_mm256_cvtepu16_epi32((__m128i)x);
#else
  return __builtin_convertvector(x, unsigned_words);
#endif
}

/* The vector at element `index` of an array in any trm_float_format. */
TRM_INLINE vector load_floats(const void *data, int64_t index, const int format) {
  if (format == TRM_SINGLES) return load((const float *)data + index);
  shorts x = *(const shorts *)((const loose_short *)data + index);
  return format == TRM_HALVES ? from_halves(x) : (vector)(zero_extended(x) << 16);
}

/* Fetches what lies ahead of a strip of a panel that is read once. The work on codes would keep the
 * processor from running far enough ahead by itself. */
TRM_INLINE void fetch_ahead(const void *strip, const int vectors) {
  enum { LEAD_BYTES = 4096 };
  UNROLLED for (size_t i = 0; i < vectors * sizeof(vector); i += TRM_CACHE_LINE)
      __builtin_prefetch((const char *)strip + LEAD_BYTES + i, 0, 2);
}

/* Stops the compiler from deriving an address for each row and step, and running out of registers.
 */
#define OPAQUE(x) __asm__ volatile("" : "+r"(x))

/* Does `strip(..., column, vectors)` across a panel, in strips of at most `most` vectors. All
 * widths are in the one loop: gcc takes what follows it for rare, and keeps its addresses in vector
 * registers, from which each move takes the place of a multiplication on Intel's cores. */
#define IN_STRIPS(width, most, strip, ...)                                      \
  for (int64_t column = 0; column < (width); column += (int64_t)(most)*LANES) { \
    int64_t left = ((width)-column) / LANES;                                    \
    if ((most) > 1 && left == 1)                                                \
      strip(__VA_ARGS__, column, 1);                                            \
    else if ((most) > 2 && left == 2)                                           \
      strip(__VA_ARGS__, column, 2);                                            \
    else if ((most) > 3 && left == 3)                                           \
      strip(__VA_ARGS__, column, 3);                                            \
    else                                                                        \
      strip(__VA_ARGS__, column, most);                                         \
  }

#define PAIRS_2(i) (i), LANES + (i), (i) + 1, LANES + (i) + 1
#if LANES == 4
#define PAIRS(i) PAIRS_2(i)
#elif LANES == 8
#define PAIRS(i) PAIRS_2(i), PAIRS_2((i) + 2)
#else
#define PAIRS(i) PAIRS_2(i), PAIRS_2((i) + 2), PAIRS_2((i) + 4), PAIRS_2((i) + 6)
#endif

/* Interleaves half of x with half of y, from lane `first`. */
#ifdef __clang__
#define ZIP(x, y, first) __builtin_shufflevector(x, y, PAIRS(first))
#else
#define ZIP(x, y, first) __builtin_shuffle(x, y, (words){PAIRS(first)})
#endif

TRM_INLINE void transpose(vector x[LANES]) {
  UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) {
    vector y[LANES];
    UNROLLED for (int i = 0; i < LANES; i += 2) {
      y[i] = ZIP(x[i / 2], x[i / 2 + LANES / 2], 0);
      y[i + 1] = ZIP(x[i / 2], x[i / 2 + LANES / 2], LANES / 2);
    }
    UNROLLED for (int i = 0; i < LANES; i++) x[i] = y[i];
  }
}

#endif
