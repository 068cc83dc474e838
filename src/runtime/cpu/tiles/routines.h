/* Defines the trm_isa named ISA, for a CPU with REGISTERS vectors of LANES floats. */
#include "base/arena.h"
#include "runtime/cpu/isa.h"
#include "runtime/cpu/tiles/transforms.h"

/* With narrow tiles, the loop's own instructions count, above all on a core that two threads share.
 */
enum { STEPS_A_TURN = REGISTERS == 32 ? 1 : 4, MOST_VECTORS = 8 };

/* How many vectors of sums fit beside each other in the registers. */
#define VECTORS_FOR(rows) TRM_MIN((REGISTERS - 1) / ((rows) + 1), 4)

/* Stops the compiler from deriving an address for each row and step, and running out of registers.
 */
#define OPAQUE(x) __asm__ volatile("" : "+r"(x))

TRM_INLINE void add_step(vector sums[][MOST_VECTORS], const float *const *a, int64_t at,
                         const float *b, const int rows, const int vectors) {
  vector row[MOST_VECTORS];
  UNROLLED for (int64_t j = 0; j < vectors; j++) row[j] = load(b + j * LANES);
  UNROLLED for (int64_t i = 0; i < rows; i++) {
    float x = load_one(a[i] + at);
    UNROLLED for (int64_t j = 0; j < vectors; j++) sums[i][j] += x * row[j];
  }
}

TRM_INLINE void multiply_strip(trm_tile_job *job, int64_t column, const int rows,
                               const int vectors) {
  vector sums[TRM_MOST_TILE_ROWS][MOST_VECTORS];
  const float *a[TRM_MOST_TILE_ROWS], *b = job->b + column;
  const int64_t step = job->a_step, width = job->width;
  uintptr_t prefetch = job->prefetch;
  const uintptr_t prefetch_step = job->prefetch_step;
  UNROLLED for (int64_t i = 0; i < rows; i++) {
    a[i] = job->a + job->rows[i];
    UNROLLED for (int64_t j = 0; j < vectors; j++) sums[i][j] = (vector){0};
  }
  for (int64_t s = 0; s < job->segment_count; s++) {
    int64_t at = job->segments[s].offset, left = job->segments[s].length % STEPS_A_TURN;
    for (const float *end = b + (job->segments[s].length - left) * width; b != end;
         prefetch += prefetch_step) {
      __builtin_prefetch((const void *)prefetch, 0, 2);
      UNROLLED for (int i = 0; i < STEPS_A_TURN; i++) {
        add_step(sums, a, at, b, rows, vectors);
        at += step;
        b += width;
        OPAQUE(at);
        OPAQUE(b);
      }
    }
    for (; left; left--, at += step, b += width) add_step(sums, a, at, b, rows, vectors);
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

TRM_INLINE void multiply(trm_tile_job *job, const int rows) {
  const int most = VECTORS_FOR(rows);
  int64_t column = 0, left = job->width / LANES;
  /* One row waits for memory, so it reads the panel in order. */
  if (rows == 1 && LANES == 8 && left == MOST_VECTORS) {
    multiply_strip(job, 0, rows, MOST_VECTORS);
    return;
  }
  for (; left >= most; left -= most, column += (int64_t)most * LANES)
    multiply_strip(job, column, rows, most);
  if (most > 1 && left == 1) multiply_strip(job, column, rows, 1);
  if (most > 2 && left == 2) multiply_strip(job, column, rows, 2);
  if (most > 3 && left == 3) multiply_strip(job, column, rows, 3);
}

/* clang-format off */
#define FOR_ROWS(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8)
#define DEFINE(rows) static void tile_##rows(trm_tile_job *job) { multiply(job, rows); }
#define NAME(rows) tile_##rows,
FOR_ROWS(DEFINE)

static int64_t tile_rows(int64_t width) {
  /* clang-format on */
  int64_t vectors = width / LANES;
  return vectors <= VECTORS_FOR(8) ? 8 : vectors == VECTORS_FOR(4) && REGISTERS == 16 ? 4 : 6;
}

static uintptr_t prefetch_step_for(int64_t width, int64_t tiles) {
  int64_t strip = TRM_MIN(width, (int64_t)VECTORS_FOR(6) * LANES);
  return (uintptr_t)TRM_MIN(64, 4 * strip * STEPS_A_TURN / tiles + 1);
}

static bool are_neighbours(const int64_t *positions, int64_t count) {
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

const trm_isa ISA = {LANES,
                     REGISTERS == 32 ? 1 : 2,
                     REGISTERS == 32 ? 1024 : 512,
                     tile_rows,
                     prefetch_step_for,
                     {FOR_ROWS(NAME)},
                     pack_panel,
                     {TRANSFORMS(2), TRANSFORMS(4)},
                     magnitudes};
