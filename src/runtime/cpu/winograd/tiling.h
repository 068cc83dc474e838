/* What a Winograd convolution and its weight gradient share. Each task transforms the blocks that
 * it needs into its own scratch, so transformed pixels never leave the cache.
 *
 * A transformed block is a matrix for each point. They lie `trm_plane_of` floats apart. */
#ifndef TRM_RUNTIME_CPU_WINOGRAD_TILING_H
#define TRM_RUNTIME_CPU_WINOGRAD_TILING_H

#include "runtime/cpu/product.h"

enum { TRM_TAPS = 9, TRM_MOST_BLOCK_ROWS = 96 };

typedef struct trm_tiling {
  const trm_transforms *transforms;
  int64_t size, points; /* The side of a tile, and the products that it takes. */
  int64_t dilation; /* Between the pixels of a tile. So many tiles interleave along each axis. */
  int64_t images, height, width, rows, columns, tiles; /* Of the result, in pixels and in tiles. */
} trm_tiling;

/* Counts the tiles, once the sizes of the result are numbers. */
void trm_count_tiles(trm_tiling *t);

/* Where a tile's first pixel lies in the result. */
typedef struct trm_corner {
  int64_t image, top, left;
} trm_corner;

static inline int64_t trm_tile_start(const trm_tiling *t, uint32_t index) {
  uint32_t phase = t->dilation == 1 ? 0 : index % (uint32_t)t->dilation;
  return (index - phase) * t->size + phase;
}

static inline trm_corner trm_corner_of(const trm_tiling *t, int64_t tile) {
  uint32_t band = (uint32_t)tile / (uint32_t)t->columns, image = band / (uint32_t)t->rows;
  return (trm_corner){image, trm_tile_start(t, band - image * (uint32_t)t->rows),
                      trm_tile_start(t, (uint32_t)tile - band * (uint32_t)t->columns)};
}

/* One cache line more, so that the points do not compete for one set of the cache. */
static inline int64_t trm_plane_of(int64_t rows, int64_t columns) { return rows * columns + 16; }

/* A volume is convolved as a stack of images, one for each slice of the result. Such an image has
 * the channels of each slice that its taps reach, one after another. */
typedef struct trm_slices {
  int64_t count; /* Of images in a volume, or 0 if the data is images already. */
  int64_t stride, dilation, front;
  struct trm_run depth; /* Of the data. */
} trm_slices;

/* How to cut an image into squares, one for each tile. */
typedef struct trm_squares {
  trm_transform_fn *const *transform; /* Among the tiling's. */
  int64_t side, top, left;
  trm_view image; /* A run for each of n, y, x, the one group, and the channels. */
  trm_slices slices;
} trm_squares;

typedef struct trm_span {
  int64_t first, count;
} trm_span;

/* The `index`-th of `parts` that are as equal as can be. */
static inline trm_span trm_part_of(trm_span whole, int64_t index, int64_t parts) {
  int64_t first = whole.count * index / parts;
  return (trm_span){whole.first + first, whole.count * (index + 1) / parts - first};
}

/* Makes a block of [tiles, channels]. */
void trm_transform_squares(float *out, const trm_tiling *t, const trm_squares *squares,
                           const float *data, trm_span tiles, trm_span channels);

/* Copies some channels of a pixel of a tile's square. False, and zeros, outside the image. */
bool trm_copy_square_pixel(float *out, const trm_tiling *t, const trm_squares *squares,
                           const float *data, int64_t tile, int64_t y, int64_t x,
                           trm_span channels);

/* Fetches one row of pixels of a square into the cache. */
void trm_prefetch_square(const trm_tiling *t, const trm_squares *squares, const float *data,
                         int64_t tile, int64_t row, trm_span channels);

/* For each point, c [rows, width] = a [rows, depth] b [depth, width]. */
typedef struct trm_point_products {
  const float *a, *b;
  float *c;
  int64_t rows, depth, width;
  bool transposes_a, accumulates, prefetches_b;
  /* Small jobs, such as prefetches, that are done in between, at an even pace. */
  void (*errand)(const void *context, int64_t index);
  const void *context;
  int64_t errands;
} trm_point_products;

void trm_multiply_points(const trm_isa *isa, int64_t points, const trm_point_products *p);

#endif
