/* Copying any matrix into a panel. Each routine is a trm_pack_fn. */
#ifndef TRM_RUNTIME_CPU_TILES_PACKING_H
#define TRM_RUNTIME_CPU_TILES_PACKING_H

#include "runtime/cpu/tiles/vector.h"

/* Elements pass through the lanes as float32. 16-bit ones that keep their format only need to pass
 * unchanged, as those of bfloat16 do. */
typedef struct {
  void *out;
  int64_t width;
  const void *in;
  const int64_t *rows;
  int64_t row_count;
  int from;
  bool narrows;
} copying;

TRM_INLINE void put(copying c, int64_t index, vector x) {
  if (c.narrows)
    *(shorts *)((loose_short *)c.out + index) =
        __builtin_convertvector(shifted_down((words)x, 16), shorts);
  else
    store((float *)c.out + index, x);
}

/* One vector of a row: `count` elements, wherever they lie, and then zeros. */
TRM_INLINE void gather(copying c, int64_t index, int64_t row, const int64_t *columns,
                       int64_t count) {
  if (c.from == TRM_SINGLES) {
    float *line = (float *)c.out + index;
    store(line, (vector){0});
    for (int64_t j = 0; j < count; j++) line[j] = load_one((const float *)c.in + row + columns[j]);
    return;
  }
  loose_short line[LANES] = {0};
  for (int64_t j = 0; j < count; j++) line[j] = ((const loose_short *)c.in)[row + columns[j]];
  put(c, index, load_floats(line, 0, c.from));
}

static bool are_neighbours(const int64_t *positions, int64_t count) {
  int64_t gaps = 0;
  for (int64_t i = 0; i < count; i++) gaps |= positions[i] - positions[0] - i;
  return !gaps;
}

/* The vector of columns from `first`, of which `count` exist. */
TRM_INLINE void pack_strip(copying c, int64_t first, const int64_t *columns, int64_t count) {
  for (int64_t i = 0; i < c.row_count;) {
    if (i + LANES <= c.row_count && are_neighbours(c.rows + i, LANES)) {
      vector block[LANES];
      UNROLLED for (int j = 0; j < LANES; j++) block[j] =
          j < count ? load_floats(c.in, c.rows[i] + columns[j], c.from) : (vector){0};
      transpose(block);
      UNROLLED for (int j = 0; j < LANES; j++) put(c, (i + j) * c.width + first, block[j]);
      i += LANES;
      continue;
    }
    for (int64_t end = TRM_MIN(i + LANES, c.row_count); i < end; i++)
      gather(c, i * c.width + first, c.rows[i], columns, count);
  }
}

TRM_INLINE void pack_panel(copying c, const int64_t *columns, int64_t column_count) {
  int64_t copied = are_neighbours(columns, column_count) ? column_count / LANES * LANES : 0;
  for (int64_t i = 0; copied && i < c.row_count; i++)
    for (int64_t j = 0; j < copied; j += LANES)
      put(c, i * c.width + j, load_floats(c.in, c.rows[i] + columns[0] + j, c.from));
  for (int64_t j = copied; j < c.width; j += LANES)
    pack_strip(c, j, columns + j, TRM_MIN(column_count - j, LANES));
}

#define DEFINE_PACKING(name, from, narrows)                                                       \
  static void name(void *out, int64_t width, const void *in, const int64_t *rows,                 \
                   int64_t row_count, const int64_t *columns, int64_t column_count) {             \
    pack_panel((copying){out, width, in, rows, row_count, from, narrows}, columns, column_count); \
  }

DEFINE_PACKING(pack_singles, TRM_SINGLES, false)
DEFINE_PACKING(pack_shorts, TRM_BFLOATS, true)
DEFINE_PACKING(widen_halves, TRM_HALVES, false)
DEFINE_PACKING(widen_bfloats, TRM_BFLOATS, false)

#endif
