/* Dot products of bytes: each lane of the sums gains the four products in its word. All are exact.
 *
 * `dot(sums, a, b)` takes signed bytes in `b`, and in `a` unsigned ones unless SIGNED_A is true.
 * `dot_small` takes a `b` of at most TRM_SMALL_CODE. `dot_nibbles` takes numbers below 16 in `a`,
 * and after a chunk of it `whole_sums` gives the sums. */
#ifndef TRM_RUNTIME_CPU_TILES_DOTS_H
#define TRM_RUNTIME_CPU_TILES_DOTS_H

#include "runtime/cpu/tiles/vector.h"

/* Stops gcc from regrouping integer sums, which takes more registers than there are. */
#ifdef __x86_64__
#define IN_REGISTER(x) __asm__("" : "+v"(x))
#else
#define IN_REGISTER(x) __asm__("" : "+w"(x))
#endif

#ifdef VNNI
#define SIGNED_A false

/* Gcc 12 copies the sums from register to register around the intrinsic. */
TRM_INLINE words dot(words sums, words a, words b) {
  __asm__(VNNI " %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

#elif defined(__aarch64__)
#define SIGNED_A true

TRM_INLINE words dot(words sums, words a, words b) {
  int8x16_t x = (int8x16_t)a, y = (int8x16_t)b;
#ifdef __ARM_FEATURE_DOTPROD
  return (words)vdotq_s32((int32x4_t)sums, x, y);
#else
  int16x8_t low = vmull_s8(vget_low_s8(x), vget_low_s8(y)), high = vmull_high_s8(x, y);
  return sums + (words)vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high));
#endif
}

#else
#define SIGNED_A false

typedef int16_t halfwords __attribute__((vector_size(4 * LANES)));
typedef uint16_t unsigned_halfwords __attribute__((vector_size(4 * LANES)));

/* The sum of the two products in each word. */
TRM_INLINE words pair_sums(halfwords x, halfwords y) {
#if LANES == 16
  return (words)_mm512_madd_epi16((__m512i)x, (__m512i)y);
#elif LANES == 8
  return (words)_mm256_madd_epi16((__m256i)x, (__m256i)y);
#else
  unsigned_words products = (unsigned_words)(x * y); /* Those of bytes fit a halfword. */
  return ((words)(products << 16) >> 16) + ((words)products >> 16);
#endif
}

/* The even and the odd bytes apart, in 16 bits each. */
TRM_INLINE words dot(words sums, words a, words b) {
  halfwords even = (halfwords)((unsigned_halfwords)b << 8) >> 8, odd = (halfwords)b >> 8;
  return sums + pair_sums((halfwords)a & 0xff, even) +
         pair_sums((halfwords)((unsigned_halfwords)a >> 8), odd);
}

#if LANES > 4
#define HAS_SATURATING_PAIRS

/* The sum of the two products of bytes in each halfword. It saturates unless one side is small. */
TRM_INLINE halfwords byte_pair_sums(words a, words b) {
#if LANES == 16
  return (halfwords)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
#else
  return (halfwords)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
#endif
}
#endif
#endif

#ifdef HAS_SATURATING_PAIRS
TRM_INLINE words whole_sums(words sums) { return pair_sums((halfwords)sums, (halfwords){0} + 1); }

TRM_INLINE words dot_nibbles(words sums, words a, words b) {
  return (words)((halfwords)sums + byte_pair_sums(a, b));
}

TRM_INLINE words dot_small(words sums, words a, words b) {
  return sums + whole_sums((words)byte_pair_sums(a, b));
}
#else
TRM_INLINE words whole_sums(words sums) { return sums; }
TRM_INLINE words dot_nibbles(words sums, words a, words b) { return dot(sums, a, b); }
TRM_INLINE words dot_small(words sums, words a, words b) { return dot(sums, a, b); }
#endif

#endif
