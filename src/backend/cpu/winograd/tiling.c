#include "backend/cpu/winograd/tiling.h"

#include "backend/fusion/fusion.h"

enum { FEWEST_CHANNELS = 32, CHANNEL_BLOCK = 128 };

/* Roughly, cycles for each vector of weights: the products or else the wait for the weights to come
 * from memory, then the transforms of the weights and of the pixels. */
static double cost(const trm_tiling *t, int64_t in, int64_t out, bool has_static_weights) {
  double pixels = (double)(t->images * t->height * t->width), tiles = (double)t->tiles;
  double preparing = has_static_weights ? 0 : 12;
  if (!t->size) return TRM_TAPS * (TRM_MAX(pixels, 16) + preparing);
  return (double)t->points *
         (TRM_MAX(tiles, 16) + preparing + 10 * tiles * (1 / (double)in + 1 / (double)out));
}

void trm_count_tiles(trm_tiling *t) {
  t->rows = trm_ceil_div(t->height, t->size);
  t->columns = trm_ceil_div(t->width, t->size);
  t->tiles = t->images * t->rows * t->columns;
}

trm_tiling trm_choose_tiling(const trm_program *program, const trm_type *image, const int64_t *taps,
                             int64_t out, const trm_conv_params *p, bool has_static_weights) {
  trm_tiling best = {0};
  int64_t in = image->dims[image->rank - 1];
  if (image->dtype != TRM_FLOAT32 || image->rank != 5 || p->groups > 1 || in % 16 || out % 16 ||
      TRM_MIN(in, out) < FEWEST_CHANNELS || trm_is_disabled(program, "winograd"))
    return best;
  for (int i = 0; i < 2; i++)
    if (taps[i] != 3 || p->strides[i] != 1 || p->dilations[i] != 1) return best;
  trm_size sizes[] = {image->dims[0], image->dims[1], image->dims[2]};
  for (int i = 0; i < 2; i++)
    sizes[i + 1] =
        trm_size_add(trm_size_add(sizes[i + 1], p->before[i]), trm_size_sub(p->after[i], 2));
  best.images = trm_hint(sizes[0]);
  best.height = trm_hint(sizes[1]);
  best.width = trm_hint(sizes[2]);
  for (int64_t size = 2; size <= 4; size += 2) {
    trm_tiling t = best;
    t.transforms = &trm_host_target()->isa->winograd[size / 4];
    t.size = size;
    t.points = (size + 2) * (size + 2);
    trm_count_tiles(&t);
    if (cost(&t, in, out, has_static_weights) < 0.9 * cost(&best, in, out, has_static_weights))
      best = t;
  }
  best.images = sizes[0];
  best.height = sizes[1];
  best.width = sizes[2];
  return best;
}

trm_tensor *trm_cut_into_squares(trm_builder *b, trm_tensor *image, trm_squares *squares) {
  trm_tensor *base = trm_axis_view(image, &squares->image);
  if (squares->image.run[4].stride == 1) return base;
  return trm_axis_view(trm_dense(b, image), &squares->image);
}

void trm_transform_squares(float *out, const trm_tiling *t, const trm_squares *squares,
                           const float *data, trm_span tiles, trm_span channels) {
  static const float padding[CHANNEL_BLOCK];
  const struct trm_run *run = squares->image.run;
  trm_transform_job job = {.out_stride = trm_plane_of(tiles.count, channels.count)};
  for (int64_t i = 0; i < tiles.count; i++) {
    int64_t tile = tiles.first + i, row = tile / t->columns;
    int64_t top = row % t->rows * t->size - squares->top;
    int64_t left = tile % t->columns * t->size - squares->left;
    const float *image =
        data + squares->image.offset + row / t->rows * run[0].stride + channels.first;
    for (int64_t done = 0; done < channels.count; done += CHANNEL_BLOCK) {
      const float **in = job.in;
      for (int64_t y = top; y < top + squares->side; y++)
        for (int64_t x = left; x < left + squares->side; x++)
          *in++ = y >= 0 && y < run[1].size && x >= 0 && x < run[2].size
                      ? image + y * run[1].stride + x * run[2].stride + done
                      : padding;
      job.out = out + i * channels.count + done;
      job.count = TRM_MIN(CHANNEL_BLOCK, channels.count - done);
      squares->transform(&job);
    }
  }
}

const float *trm_square_pixel(const trm_tiling *t, const trm_squares *squares, const float *data,
                              int64_t tile, int64_t y, int64_t x) {
  const struct trm_run *run = squares->image.run;
  int64_t band = tile / t->columns;
  y += band % t->rows * t->size - squares->top;
  x += tile % t->columns * t->size - squares->left;
  if (y < 0 || y >= run[1].size || x < 0 || x >= run[2].size) return NULL;
  return data + squares->image.offset + band / t->rows * run[0].stride + y * run[1].stride +
         x * run[2].stride;
}

/* The square's neighbours fetch the rest of its border. */
void trm_prefetch_square(const trm_tiling *t, const trm_squares *squares, const float *data,
                         int64_t tile, int64_t row, trm_span channels) {
  const struct trm_run *run = squares->image.run;
  uint32_t band = (uint32_t)tile / (uint32_t)t->columns, image = band / (uint32_t)t->rows;
  int64_t y = (band - image * t->rows) * t->size + squares->side - t->size - squares->top + row;
  int64_t left = (tile - band * t->columns) * t->size;
  if (tile >= t->tiles || y < 0 || y >= run[1].size) return;
  data += squares->image.offset + image * run[0].stride + y * run[1].stride + channels.first;
  for (int64_t x = left; x < TRM_MIN(left + t->size, run[2].size); x++)
    for (int64_t channel = 0; channel < channels.count; channel += 16)
      __builtin_prefetch(data + x * run[2].stride + channel, 0, 2);
}

void trm_multiply_points(const trm_isa *isa, int64_t points, const trm_point_products *p) {
  int64_t offsets[TRM_MOST_BLOCK_ROWS];
  int64_t tiles = trm_ceil_div(p->rows, isa->tile_rows(p->width));
  int64_t least = p->rows / tiles, longer = p->rows % tiles,
          b_plane = trm_plane_of(p->depth, p->width);
  for (int64_t i = 0; i < p->rows; i++) offsets[i] = p->transposes_a ? i : i * p->depth;
  trm_tile_job job = {.segments = &(trm_segment){0, p->depth},
                      .segment_count = 1,
                      .a_step = p->transposes_a ? p->rows : 1,
                      .width = p->width,
                      .c_stride = p->width,
                      .accumulates = p->accumulates};
  if (p->prefetches_b) job.prefetch_step = isa->prefetch_step(p->width, tiles);
  for (int64_t point = 0, errand = 0, owed = 0; point < points; point++) {
    job.a = p->a + point * trm_plane_of(p->rows, p->depth);
    job.b = p->b + point * b_plane;
    job.c = p->c + point * trm_plane_of(p->rows, p->width);
    job.rows = offsets;
    job.prefetch = (uintptr_t)(job.b + b_plane);
    for (int64_t tile = 0; tile < tiles; tile++) {
      int64_t rows = least + (tile < longer);
      for (owed += p->errands; owed >= points * tiles; owed -= points * tiles)
        p->errand(p->context, errand++);
      isa->tiles[rows - 1](&job);
      job.c += rows * p->width;
      job.rows += rows;
    }
  }
}
