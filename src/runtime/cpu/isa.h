/* The routines that are compiled with the library, once for each instruction set. */
#ifndef TRM_RUNTIME_CPU_ISA_H
#define TRM_RUNTIME_CPU_ISA_H

#include <stdbool.h>
#include <stdint.h>

enum { TRM_MOST_TILE_ROWS = 8, TRM_MOST_PANEL_COLUMNS = 64 };

/* Consecutive steps along the shared axis of a product. */
typedef struct trm_segment {
  int64_t offset, length;
} trm_segment;

/* A few rows of c = a b, summed in registers strip by strip. Row i of `a` starts at `rows[i]`, and
 * `b` is a packed panel. */
typedef struct trm_tile_job {
  const float *a, *b;
  const int64_t *rows;
  const trm_segment *segments;
  int64_t segment_count, a_step, width;
  float *c;
  int64_t c_stride;
  bool accumulates;
  uintptr_t prefetch, prefetch_step; /* Memory that later tiles read. A tile moves it on. */
} trm_tile_job;

typedef void trm_tile_fn(trm_tile_job *job);

/* Transforms `count` channels, a whole number of vectors, of one square of pixels. */
typedef struct trm_transform_job {
  const float *in[36];
  float *out;
  int64_t out_stride, count;
} trm_transform_job;

typedef void trm_transform_fn(const trm_transform_job *job);

typedef struct trm_transforms {
  trm_transform_fn *of_image, *of_weights, *to_result, *of_gradient, *to_weights;
} trm_transforms;

typedef struct trm_isa {
  int lanes;       /* Floats in a vector. */
  int panel_unit;  /* The fewest vectors in a strip that keep the CPU busy. */
  int panel_depth; /* A panel this deep takes a quarter of a usual level 2 cache. */
  int64_t (*tile_rows)(int64_t width);
  /* The step at which `tiles` tiles fetch as many bytes as their panel has. */
  uintptr_t (*prefetch_step)(int64_t width, int64_t tiles);
  trm_tile_fn *tiles[TRM_MOST_TILE_ROWS]; /* By the number of rows, less one. */
  /* out[i * width + j] = in[rows[i] + columns[j]], and zero from `column_count` to `width`, which
   * is a whole number of vectors. */
  void (*pack_panel)(float *out, int64_t width, const float *in, const int64_t *rows,
                     int64_t row_count, const int64_t *columns, int64_t column_count);
  trm_transforms winograd[2]; /* For tiles of 2x2 and of 4x4. */
  /* out[i] = the sum of the magnitudes of `count` floats, in whole vectors, at in + i * stride. */
  void (*magnitudes)(float *out, int64_t rows, const float *in, int64_t stride, int64_t count);
} trm_isa;

typedef struct trm_target {
  const char *name;
  const trm_isa *isa;
  const char *flags; /* For the C compiler. */
} trm_target;

/* The best that the CPU has, or the one that TREMULA_CPU_ISA names. */
const trm_target *trm_host_target(void);

#endif
