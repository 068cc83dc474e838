/* Tiles of float32 rows by a panel of floats, which widen in registers. */
#ifndef TRM_RUNTIME_CPU_TILES_FLOATS_H
#define TRM_RUNTIME_CPU_TILES_FLOATS_H

#include "runtime/cpu/tiles/vector.h"

/* With narrow tiles, the loop's own instructions count, above all on a core that two threads share.
 */
enum { STEPS_A_TURN = REGISTERS == 32 ? 1 : 4, MOST_VECTORS = 8 };

/* How many vectors of sums fit beside each other in the registers. */
#define VECTORS_FOR(rows) TRM_MIN((REGISTERS - 1) / ((rows) + 1), 4)

TRM_INLINE void add_step(vector sums[][MOST_VECTORS], const float *const *a, int64_t at,
                         const char *b, const int format, const int rows, const int vectors) {
  vector row[MOST_VECTORS];
  UNROLLED for (int64_t j = 0; j < vectors; j++) row[j] = load_floats(b, j * LANES, format);
  UNROLLED for (int64_t i = 0; i < rows; i++) {
    float x = load_one(a[i] + at);
    UNROLLED for (int64_t j = 0; j < vectors; j++) sums[i][j] += x * row[j];
  }
}

TRM_INLINE void multiply_strip(trm_tile_job *job, const int format, const int rows, int64_t column,
                               const int vectors) {
  vector sums[TRM_MOST_TILE_ROWS][MOST_VECTORS];
  const float *a[TRM_MOST_TILE_ROWS];
  const char *b = (const char *)job->b + column * trm_float_bytes(format);
  const int64_t step = job->a_step, width = job->width * trm_float_bytes(format);
  uintptr_t prefetch = job->prefetch;
  const uintptr_t prefetch_step = job->prefetch_step;
  UNROLLED for (int64_t i = 0; i < rows; i++) {
    a[i] = (const float *)job->a + job->rows[i];
    UNROLLED for (int64_t j = 0; j < vectors; j++) sums[i][j] = (vector){0};
  }
  for (int64_t s = 0; s < job->segment_count; s++) {
    int64_t at = job->segments[s].offset, left = job->segments[s].length % STEPS_A_TURN;
    for (const char *end = b + (job->segments[s].length - left) * width; b != end;
         prefetch += prefetch_step) {
      __builtin_prefetch((const void *)prefetch, 0, 2);
      UNROLLED for (int i = 0; i < STEPS_A_TURN; i++) {
        add_step(sums, a, at, b, format, rows, vectors);
        at += step;
        b += width;
        OPAQUE(at);
        OPAQUE(b);
      }
    }
    for (; left; left--, at += step, b += width) add_step(sums, a, at, b, format, rows, vectors);
  }
  job->prefetch = prefetch;
  float *c = job->c + column;
  const int64_t stride = job->c_stride;
  const bool accumulates = job->accumulates;
  UNROLLED for (int64_t i = 0; i < rows; i++, c += stride) {
    OPAQUE(c);
    if (accumulates)
      UNROLLED for (int64_t j = 0; j < vectors; j++) sums[i][j] += load(c + j * LANES);
    UNROLLED for (int64_t j = 0; j < vectors; j++) store(c + j * LANES, sums[i][j]);
  }
}

TRM_INLINE void multiply(trm_tile_job *job, const int format, const int rows) {
  const int most = VECTORS_FOR(rows);
  /* One row waits for memory, so it reads the panel in order. */
  if (rows == 1 && LANES == 8 && job->width == (int64_t)MOST_VECTORS * LANES)
    multiply_strip(job, format, rows, 0, MOST_VECTORS);
  else
    IN_STRIPS(job->width, most, multiply_strip, job, format, rows);
}

/* clang-format off */
#define FOR_ROWS(X, ...) \
  X(1, __VA_ARGS__) X(2, __VA_ARGS__) X(3, __VA_ARGS__) X(4, __VA_ARGS__) \
  X(5, __VA_ARGS__) X(6, __VA_ARGS__) X(7, __VA_ARGS__) X(8, __VA_ARGS__)
#define DEFINE(rows, name, format) \
  static void name##_##rows(trm_tile_job *job) { multiply(job, format, rows); }
#define NAME(rows, name) name##_##rows,
#define FLOAT_TILES(name, prefetch) {tile_rows, prefetch, {FOR_ROWS(NAME, name)}}
FOR_ROWS(DEFINE, singles, TRM_SINGLES)
FOR_ROWS(DEFINE, halves, TRM_HALVES)
FOR_ROWS(DEFINE, bfloats, TRM_BFLOATS)

static int64_t tile_rows(int64_t width) {
  /* clang-format on */
  int64_t vectors = width / LANES;
  return vectors <= VECTORS_FOR(8) ? 8 : vectors == VECTORS_FOR(4) && REGISTERS == 16 ? 4 : 6;
}

static uintptr_t prefetch_step_for(int64_t width, int64_t tiles, int64_t element_bytes) {
  int64_t strip = TRM_MIN(width, (int64_t)VECTORS_FOR(6) * LANES);
  return (uintptr_t)TRM_MIN(TRM_CACHE_LINE, element_bytes * strip * STEPS_A_TURN / tiles + 1);
}

static uintptr_t prefetch_singles(int64_t width, int64_t tiles) {
  return prefetch_step_for(width, tiles, sizeof(float));
}

static uintptr_t prefetch_shorts(int64_t width, int64_t tiles) {
  return prefetch_step_for(width, tiles, sizeof(uint16_t));
}

#endif
