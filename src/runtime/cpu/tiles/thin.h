/* Products of a few rows, which wait for memory. Each is a trm_thin_fn. */
#ifndef TRM_RUNTIME_CPU_TILES_THIN_H
#define TRM_RUNTIME_CPU_TILES_THIN_H

#include <string.h>

#include "runtime/cpu/tiles/vector.h"

/* So many lines of `b` are read side by side. They lie a `gap` of lines apart, so that each belongs
 * to a long stream, which the processor fetches ahead better than it does for one, or for hints. */
enum { LINES = 4 };

/* The vector at `index`, of which `count` elements exist. The others are zero. */
TRM_INLINE vector load_first(const void *data, int64_t index, int64_t count, const int format) {
  if (count == LANES) return load_floats(data, index, format);
  float line[LANES] = {0};
  int64_t bytes = trm_float_bytes(format);
  memcpy(line, (const char *)data + index * bytes, (size_t)(count * bytes));
  return load_floats(line, 0, format);
}

TRM_INLINE void dot_step(vector sums[][LINES], const trm_thin_job *job, int64_t column, int64_t gap,
                         int64_t at, int64_t count, const int format, const int rows,
                         const int lines) {
  vector b[LINES];
  UNROLLED for (int j = 0; j < lines; j++) b[j] =
      load_first(job->b, (column + j * gap) * job->stride + at, count, format);
  UNROLLED for (int i = 0; i < rows; i++) {
    vector a = load_first(job->a[i], at, count, TRM_SINGLES);
    UNROLLED for (int j = 0; j < lines; j++) sums[i][j] += a * b[j];
  }
}

TRM_INLINE void dot_lines(const trm_thin_job *job, int64_t column, int64_t gap, const int format,
                          const int rows, const int lines) {
  vector sums[TRM_MOST_THIN_ROWS][LINES] = {0};
  int64_t at = 0, depth = job->depth;
  for (; at + LANES <= depth; at += LANES)
    dot_step(sums, job, column, gap, at, LANES, format, rows, lines);
  if (at < depth) dot_step(sums, job, column, gap, at, depth - at, format, rows, lines);
  UNROLLED for (int i = 0; i < rows; i++) {
    UNROLLED for (int j = 0; j < lines; j++) {
      float sum = 0;
      UNROLLED for (int lane = 0; lane < LANES; lane++) sum += sums[i][j][lane];
      job->c[i * job->c_stride + column + j * gap] = sum;
    }
  }
}

/* Adds multiples of some lines to `c`, whose rows have room for whole vectors. */
TRM_INLINE void scale_step(float factors[][LINES], const trm_thin_job *job, int64_t line,
                           int64_t gap, int64_t at, int64_t count, const int format, const int rows,
                           const int lines) {
  vector b[LINES];
  UNROLLED for (int j = 0; j < lines; j++) b[j] =
      load_first(job->b, (line + j * gap) * job->stride + at, count, format);
  UNROLLED for (int i = 0; i < rows; i++) {
    float *c = job->c + i * job->c_stride + at;
    vector sum = line ? load(c) : (vector){0};
    UNROLLED for (int j = 0; j < lines; j++) sum += factors[i][j] * b[j];
    store(c, sum);
  }
}

TRM_INLINE void scale_lines(const trm_thin_job *job, int64_t line, int64_t gap, const int format,
                            const int rows, const int lines) {
  float factors[TRM_MOST_THIN_ROWS][LINES];
  UNROLLED for (int i = 0; i < rows; i++) {
    UNROLLED for (int j = 0; j < lines; j++) factors[i][j] = load_one(job->a[i] + line + j * gap);
  }
  int64_t at = 0, columns = job->columns;
  for (; at + LANES <= columns; at += LANES)
    scale_step(factors, job, line, gap, at, LANES, format, rows, lines);
  if (at < columns) scale_step(factors, job, line, gap, at, columns - at, format, rows, lines);
}

/* The job is copied, so that the compiler knows that no store changes it. */
#define EACH_LINE(function, count, format, rows)                                           \
  do {                                                                                     \
    int64_t gap = (count) / LINES;                                                         \
    for (int64_t i = 0; i < gap; i++) function(&own, i, gap, format, rows, LINES);         \
    for (int64_t i = gap * LINES; i < (count); i++) function(&own, i, 0, format, rows, 1); \
  } while (0)
#define THIN(name, function, count, format)      \
  static void name(const trm_thin_job *job) {    \
    const trm_thin_job own = *job;               \
    if (own.rows == 1)                           \
      EACH_LINE(function, own.count, format, 1); \
    else if (own.rows == 2)                      \
      EACH_LINE(function, own.count, format, 2); \
    else if (own.rows == 3)                      \
      EACH_LINE(function, own.count, format, 3); \
    else                                         \
      EACH_LINE(function, own.count, format, 4); \
  }

THIN(dot_singles, dot_lines, columns, TRM_SINGLES)
THIN(dot_halves, dot_lines, columns, TRM_HALVES)
THIN(dot_bfloats, dot_lines, columns, TRM_BFLOATS)
THIN(scale_singles, scale_lines, depth, TRM_SINGLES)
THIN(scale_halves, scale_lines, depth, TRM_HALVES)
THIN(scale_bfloats, scale_lines, depth, TRM_BFLOATS)

#endif
