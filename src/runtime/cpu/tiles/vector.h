/* Vectors of LANES floats. */
#ifndef TRM_RUNTIME_CPU_TILES_VECTOR_H
#define TRM_RUNTIME_CPU_TILES_VECTOR_H

#include "base/bits.h"

#define UNROLLED _Pragma("GCC unroll 16")

typedef float vector __attribute__((vector_size(4 * LANES)));
/* A constant that lies in a model's file may have any alignment. */
typedef float loose_vector __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef float loose_float __attribute__((aligned(1), may_alias));

TRM_INLINE vector load(const float *at) { return *(const loose_vector *)at; }
TRM_INLINE void store(float *at, vector x) { *(loose_vector *)at = x; }
TRM_INLINE float load_one(const float *at) { return *(const loose_float *)at; }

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
typedef int lane_indices __attribute__((vector_size(4 * LANES)));
#define ZIP(x, y, first) __builtin_shuffle(x, y, (lane_indices){PAIRS(first)})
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
