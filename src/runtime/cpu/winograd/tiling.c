#include "runtime/cpu/winograd/tiling.h"

#include <string.h>

enum { CHANNEL_BLOCK = 128 };

static int64_t tiles_along(const trm_tiling *t, int64_t length) {
  int64_t block = t->size * t->dilation;
  return length / block * t->dilation + TRM_MIN(length % block, t->dilation);
}

void trm_count_tiles(trm_tiling *t) {
  t->rows = tiles_along(t, t->height);
  t->columns = tiles_along(t, t->width);
  t->tiles = t->images * t->rows * t->columns;
}

/* Channels of an image that are neighbours in memory. */
typedef struct {
  const float *corner; /* The first of them, in the first pixel. NULL in a volume's padding. */
  int64_t count;
} channel_run;

static inline channel_run channels_from(const trm_squares *squares, const float *data,
                                        int64_t image, int64_t first, int64_t end) {
  const struct trm_run *run = squares->image.run;
  const trm_slices *slices = &squares->slices;
  int64_t count = TRM_MIN(end - first, CHANNEL_BLOCK), offset = squares->image.offset;
  if (!slices->count) return (channel_run){data + offset + image * run[0].stride + first, count};
  int64_t channel = first % run[4].size;
  int64_t z = image % slices->count * slices->stride + first / run[4].size * slices->dilation -
              slices->front;
  offset += image / slices->count * run[0].stride + z * slices->depth.stride + channel;
  return (channel_run){z < 0 || z >= slices->depth.size ? NULL : data + offset,
                       TRM_MIN(count, run[4].size - channel)};
}

void trm_transform_squares(float *out, const trm_tiling *t, const trm_squares *squares,
                           const float *data, trm_span tiles, trm_span channels) {
  static const float padding[CHANNEL_BLOCK];
  const struct trm_run *run = squares->image.run;
  trm_transform_job job = {.out_stride = trm_plane_of(tiles.count, channels.count)};
  for (int64_t i = 0; i < tiles.count; i++) {
    trm_corner at = trm_corner_of(t, tiles.first + i);
    int64_t top = at.top - squares->top, left = at.left - squares->left,
            span = squares->side * t->dilation;
    for (int64_t done = 0; done < channels.count; done += job.count) {
      channel_run part = channels_from(squares, data, at.image, channels.first + done,
                                       channels.first + channels.count);
      int64_t height = part.corner ? run[1].size : 0;
      const float **in = job.in;
      for (int64_t y = top; y < top + span; y += t->dilation)
        for (int64_t x = left; x < left + span; x += t->dilation)
          *in++ = y >= 0 && y < height && x >= 0 && x < run[2].size
                      ? part.corner + y * run[1].stride + x * run[2].stride
                      : padding;
      job.out = out + i * channels.count + done;
      job.count = part.count;
      (*squares->transform)(&job);
    }
  }
}

bool trm_copy_square_pixel(float *out, const trm_tiling *t, const trm_squares *squares,
                           const float *data, int64_t tile, int64_t y, int64_t x,
                           trm_span channels) {
  const struct trm_run *run = squares->image.run;
  trm_corner at = trm_corner_of(t, tile);
  y = at.top + y * t->dilation - squares->top;
  x = at.left + x * t->dilation - squares->left;
  memset(out, 0, (size_t)channels.count * sizeof *out);
  if (y < 0 || y >= run[1].size || x < 0 || x >= run[2].size) return false;
  for (int64_t done = 0; done < channels.count;) {
    channel_run part = channels_from(squares, data, at.image, channels.first + done,
                                     channels.first + channels.count);
    if (part.corner)
      memcpy(out + done, part.corner + y * run[1].stride + x * run[2].stride,
             (size_t)part.count * sizeof *out);
    done += part.count;
  }
  return true;
}

/* The square's neighbours fetch the rest of its border. */
void trm_prefetch_square(const trm_tiling *t, const trm_squares *squares, const float *data,
                         int64_t tile, int64_t row, trm_span channels) {
  const struct trm_run *run = squares->image.run;
  trm_corner at = trm_corner_of(t, tile);
  int64_t y = at.top + (squares->side - t->size + row) * t->dilation - squares->top;
  int64_t right = TRM_MIN(at.left + t->size * t->dilation, run[2].size);
  if (tile >= t->tiles || y < 0 || y >= run[1].size) return;
  for (int64_t first = channels.first, end = first + channels.count; first < end;) {
    channel_run part = channels_from(squares, data, at.image, first, end);
    for (int64_t x = at.left; part.corner && x < right; x += t->dilation)
      for (int64_t channel = 0; channel < part.count; channel += 16)
        __builtin_prefetch(part.corner + y * run[1].stride + x * run[2].stride + channel, 0, 2);
    first += part.count;
  }
}

void trm_multiply_points(const trm_isa *isa, int64_t points, const trm_point_products *p) {
  int64_t offsets[TRM_MOST_BLOCK_ROWS];
  const trm_tiles *routines = &isa->tiles[TRM_SINGLES];
  int64_t tiles = trm_tiles_for(routines, p->rows, p->width, p->prefetches_b);
  int64_t least = p->rows / tiles, longer = p->rows % tiles,
          b_plane = trm_plane_of(p->depth, p->width);
  for (int64_t i = 0; i < p->rows; i++) offsets[i] = p->transposes_a ? i : i * p->depth;
  trm_tile_job job = {.segments = &(trm_segment){0, p->depth},
                      .segment_count = 1,
                      .a_step = p->transposes_a ? p->rows : 1,
                      .width = p->width,
                      .c_stride = p->width,
                      .accumulates = p->accumulates};
  if (p->prefetches_b) job.prefetch_step = routines->prefetch_step(p->width, tiles);
  for (int64_t point = 0, errand = 0, owed = 0; point < points; point++) {
    job.a = p->a + point * trm_plane_of(p->rows, p->depth);
    job.b = p->b + point * b_plane;
    job.c = p->c + point * trm_plane_of(p->rows, p->width);
    job.rows = offsets;
    job.prefetch = (uintptr_t)(p->b + (point + 1) * b_plane);
    for (int64_t tile = 0; tile < tiles; tile++) {
      int64_t rows = least + (tile < longer);
      for (owed += p->errands; owed >= points * tiles; owed -= points * tiles)
        p->errand(p->context, errand++);
      routines->by_rows[rows - 1](&job);
      job.c += rows * p->width;
      job.rows += rows;
    }
  }
}
