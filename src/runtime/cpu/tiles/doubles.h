/* The tile of float64 products. */
#ifndef TRM_RUNTIME_CPU_TILES_DOUBLES_H
#define TRM_RUNTIME_CPU_TILES_DOUBLES_H

#include "runtime/cpu/tiles/floats.h"

enum {
  DOUBLE_VECTORS = VECTORS_FOR(TRM_DOUBLE_TILE_ROWS),
  DOUBLE_TILE_COLUMNS = DOUBLE_VECTORS * LANES / 2,
};

typedef double doubles __attribute__((vector_size(4 * LANES), aligned(8), may_alias));

static void double_tile(double *c, int64_t c_stride, const double *a, const double *b,
                        int64_t depth, bool accumulates) {
  doubles sums[TRM_DOUBLE_TILE_ROWS][DOUBLE_VECTORS];
  UNROLLED for (int i = 0; i < TRM_DOUBLE_TILE_ROWS; i++) {
    UNROLLED for (int j = 0; j < DOUBLE_VECTORS; j++) sums[i][j] = (doubles){0};
  }
  for (; depth--; a += TRM_DOUBLE_TILE_ROWS, b += DOUBLE_TILE_COLUMNS) {
    UNROLLED for (int i = 0; i < TRM_DOUBLE_TILE_ROWS; i++) {
      UNROLLED for (int j = 0; j < DOUBLE_VECTORS; j++) sums[i][j] +=
          a[i] * ((const doubles *)b)[j];
    }
  }
  UNROLLED for (int i = 0; i < TRM_DOUBLE_TILE_ROWS; i++, c += c_stride) {
    if (accumulates)
      UNROLLED for (int j = 0; j < DOUBLE_VECTORS; j++) sums[i][j] += ((doubles *)c)[j];
    UNROLLED for (int j = 0; j < DOUBLE_VECTORS; j++)((doubles *)c)[j] = sums[i][j];
  }
}

#endif
