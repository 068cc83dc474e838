/* Tiles for a convolution in groups that are narrower than a vector. A vector of sums holds several
 * groups, and each step spreads one channel of every group over that group's lanes. A matrix with
 * zeros between the groups would cost more, and would pass a NaN from one group to the next. */
#ifndef TRM_RUNTIME_CPU_TILES_GROUPS_H
#define TRM_RUNTIME_CPU_TILES_GROUPS_H

#include "runtime/cpu/tiles/floats.h"

/* Each lane takes the one that the low bits of its index name. */
TRM_INLINE vector permuted(vector x, words indices) {
#if LANES == 16
  return _mm512_permutexvar_ps((__m512i)indices, x);
#elif LANES == 8
  return _mm256_permutevar8x32_ps(x, (__m256i)indices);
#else
  vector y;
  UNROLLED for (int i = 0; i < LANES; i++) y[i] = x[indices[i] % LANES];
  return y;
#endif
}

TRM_INLINE void multiply_groups(trm_tile_job *job, const int rows) {
  const int64_t members = job->group_width, width = job->width;
  for (int64_t column = 0; column < width; column += LANES) {
    vector sums[TRM_MOST_TILE_ROWS], x[TRM_MOST_TILE_ROWS];
    const float *b = (const float *)job->b + column;
    UNROLLED for (int i = 0; i < rows; i++) sums[i] = (vector){0};
    for (int64_t s = 0; s < job->segment_count; s++) {
      /* A library that was exported for longer vectors may have groups of several. */
      for (int64_t member = 0; member < members; member += LANES) {
        int64_t wanted = ((job->first_column + column) & -members) + member;
        int64_t channel = TRM_MIN(wanted, job->columns - LANES); /* No load passes the last. */
        const float *a = (const float *)job->a + job->segments[s].offset + channel;
        words sources = (lane_numbers() & (int32_t)-members) + (int32_t)(wanted - channel);
        UNROLLED for (int i = 0; i < rows; i++) x[i] = load(a + job->rows[i]);
        for (int64_t j = TRM_MIN(members, LANES); j--; sources += 1, b += width) {
          vector weights = load(b);
          UNROLLED for (int i = 0; i < rows; i++) sums[i] += permuted(x[i], sources) * weights;
        }
      }
    }
    UNROLLED for (int i = 0; i < rows; i++) store(job->c + i * job->c_stride + column, sums[i]);
  }
}

#define DEFINE_GROUPED(rows, name) \
  static void name##_##rows(trm_tile_job *job) { multiply_groups(job, rows); }
FOR_ROWS(DEFINE_GROUPED, grouped)

static int64_t grouped_rows(int64_t width) {
  (void)width;
  return REGISTERS == 32 ? 8 : 6;
}

#endif
