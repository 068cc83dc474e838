/* Defines the trm_isa named ISA, for a CPU with REGISTERS vectors of LANES floats. */
#include "backend/cpu/isa.h"
#include "backend/cpu/tiles/transforms.h"

TRM_INLINE void multiply(const trm_tile_job *job, const int rows, const int vectors) {
  vector sums[TRM_MOST_TILE_ROWS][TRM_MOST_TILE_VECTORS];
  const float *a[TRM_MOST_TILE_ROWS], *b = job->b;
  const int64_t step = job->a_step;
  uintptr_t prefetch = job->prefetch;
  const uintptr_t prefetch_step = job->prefetch_step;
  UNROLLED for (int64_t i = 0; i < rows; i++) {
    a[i] = job->a + job->rows[i];
    UNROLLED for (int64_t j = 0; j < vectors; j++) sums[i][j] = (vector){0};
  }
  for (int64_t s = 0; s < job->segment_count; s++) {
    int64_t at = job->segments[s].offset;
    const float *end = b + job->segments[s].length * vectors * LANES;
    do {
      vector row[TRM_MOST_TILE_VECTORS];
      __builtin_prefetch((const void *)prefetch, 0, 2);
      UNROLLED for (int64_t j = 0; j < vectors; j++) row[j] = load(b + j * LANES);
      UNROLLED for (int64_t i = 0; i < rows; i++) {
        float x = load_one(a[i] + at);
        UNROLLED for (int64_t j = 0; j < vectors; j++) sums[i][j] += x * row[j];
      }
      at += step;
      prefetch += prefetch_step;
      b += (int64_t)vectors * LANES;
    } while (b != end);
  }
  float *c = job->c;
  const int64_t stride = job->c_stride;
  if (job->accumulates) {
    UNROLLED for (int64_t i = 0; i < rows; i++) {
      UNROLLED for (int64_t j = 0; j < vectors; j++) sums[i][j] += load(c + i * stride + j * LANES);
    }
  }
  UNROLLED for (int64_t i = 0; i < rows; i++) {
    UNROLLED for (int64_t j = 0; j < vectors; j++) store(c + i * stride + j * LANES, sums[i][j]);
  }
}

/* clang-format off */
#define DEFINE(vectors, rows) \
  static void tile_##vectors##_##rows(const trm_tile_job *job) { multiply(job, rows, vectors); }
#define NAME(vectors, rows) tile_##vectors##_##rows,
#define TO_6(X, vectors) X(vectors, 1) X(vectors, 2) X(vectors, 3) X(vectors, 4) X(vectors, 5) X(vectors, 6)
#define TO_8(X, vectors) TO_6(X, vectors) X(vectors, 7) X(vectors, 8)

#if REGISTERS == 32
TO_8(DEFINE, 1) TO_8(DEFINE, 2) TO_8(DEFINE, 3) TO_6(DEFINE, 4)
#define TILES 4, {8, 8, 8, 6}, {{TO_8(NAME, 1)}, {TO_8(NAME, 2)}, {TO_8(NAME, 3)}, {TO_6(NAME, 4)}}
#else
TO_8(DEFINE, 1) TO_6(DEFINE, 2)
#define TILES 2, {8, 6}, {{TO_8(NAME, 1)}, {TO_6(NAME, 2)}}
#endif

static bool are_neighbours(const int64_t *positions, int64_t count) {
  /* clang-format on */
  int64_t gaps = 0;
  for (int64_t i = 0; i < count; i++) gaps |= positions[i] - positions[0] - i;
  return !gaps;
}

/* One vector of columns, of which `count` exist. */
static void pack_strip(float *out, int64_t width, const float *in, const int64_t *rows,
                       int64_t row_count, const int64_t *columns, int64_t count) {
  for (int64_t i = 0; i < row_count;) {
    if (i + LANES <= row_count && count == LANES && are_neighbours(rows + i, LANES)) {
      vector block[LANES];
      UNROLLED for (int j = 0; j < LANES; j++) block[j] = load(in + rows[i] + columns[j]);
      transpose(block);
      UNROLLED for (int j = 0; j < LANES; j++) store(out + (i + j) * width, block[j]);
      i += LANES;
      continue;
    }
    for (int64_t end = i + LANES < row_count ? i + LANES : row_count; i < end; i++) {
      store(out + i * width, (vector){0});
      for (int64_t j = 0; j < count; j++) out[i * width + j] = load_one(in + rows[i] + columns[j]);
    }
  }
}

static void pack_panel(float *out, int64_t width, const float *in, const int64_t *rows,
                       int64_t row_count, const int64_t *columns, int64_t column_count) {
  int64_t copied = are_neighbours(columns, column_count) ? column_count / LANES * LANES : 0;
  for (int64_t i = 0; copied && i < row_count; i++)
    for (int64_t j = 0; j < copied; j += LANES)
      store(out + i * width + j, load(in + rows[i] + columns[0] + j));
  for (int64_t j = copied; j < width; j += LANES)
    pack_strip(out + j, width, in, rows, row_count, columns + j,
               column_count - j < LANES ? column_count - j : LANES);
}

const trm_isa ISA = {LANES, TILES, pack_panel, {TRANSFORMS(2), TRANSFORMS(4)}};
