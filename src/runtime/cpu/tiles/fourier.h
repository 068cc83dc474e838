/* A Fourier transform in place, by decimation in frequency. No step crosses lanes. */
#ifndef TRM_RUNTIME_CPU_TILES_FOURIER_H
#define TRM_RUNTIME_CPU_TILES_FOURIER_H

#include <string.h>

#include "runtime/cpu/tiles/vector.h"
#include "runtime/fourier.h"

/* A block of up to this many bytes takes all its remaining stages in the level 1 cache. */
enum { CACHED_BLOCK_BYTES = 16384 };

typedef struct {
  loose_vector re, im;
} complexes;

TRM_INLINE complexes plus(complexes a, complexes b) {
  return (complexes){a.re + b.re, a.im + b.im};
}
TRM_INLINE complexes minus(complexes a, complexes b) {
  return (complexes){a.re - b.re, a.im - b.im};
}
TRM_INLINE complexes scaled(complexes a, float x) { return (complexes){a.re * x, a.im * x}; }
TRM_INLINE complexes conjugate(complexes a) { return (complexes){a.re, -a.im}; }
TRM_INLINE complexes times_i(complexes a) { return (complexes){-a.im, a.re}; }

TRM_INLINE complexes rotated(complexes a, const float *roots, int64_t turns) {
  float cosine = roots[2 * turns], sine = roots[2 * turns + 1];
  return (complexes){a.re * cosine - a.im * sine, a.re * sine + a.im * cosine};
}

/* A butterfly transforms `radix` elements that lie `gap` apart, and rotates result k by k times
 * `turns` of the roots. */
typedef struct {
  complexes *x;
  int64_t gap, turns;
  const trm_fourier_job *job;
} butterfly;

TRM_INLINE void put_result(butterfly f, int64_t k, complexes y) {
  f.x[k * f.gap] = f.turns ? rotated(y, f.job->roots, k * f.turns) : y;
}

TRM_INLINE void butterfly_of_2(butterfly f) {
  complexes a = f.x[0], b = f.x[f.gap];
  f.x[0] = plus(a, b);
  put_result(f, 1, minus(a, b));
}

TRM_INLINE void butterfly_of_4(butterfly f) {
  complexes a = f.x[0], b = f.x[f.gap], c = f.x[2 * f.gap], d = f.x[3 * f.gap];
  complexes even = plus(a, c), odd = plus(b, d), rest = minus(a, c), turned = times_i(minus(b, d));
  int64_t sign = f.job->shape.sign;
  f.x[0] = plus(even, odd);
  put_result(f, 2, minus(even, odd));
  put_result(f, 2 - sign, plus(rest, turned));
  put_result(f, 2 + sign, minus(rest, turned));
}

/* Elements j and radix - j meet conjugate roots, so their sum takes the cosine and their difference
 * the sine. Results k and radix - k share both totals. `unit` turns are one root of this order. */
TRM_INLINE void odd_butterfly(butterfly f, const int64_t radix, int64_t unit) {
  complexes sums[TRM_LARGEST_RADIX / 2 + 1], differences[TRM_LARGEST_RADIX / 2 + 1];
  complexes first = f.x[0], total = first;
  for (int64_t j = 1; j <= radix / 2; j++) {
    sums[j] = plus(f.x[j * f.gap], f.x[(radix - j) * f.gap]);
    differences[j] = minus(f.x[j * f.gap], f.x[(radix - j) * f.gap]);
    total = plus(total, sums[j]);
  }
  f.x[0] = total;
  for (int64_t k = 1; k <= radix / 2; k++) {
    complexes cosines = first, sines = {0};
    for (int64_t j = 1, jk = k; j <= radix / 2; j++, jk += jk + k < radix ? k : k - radix) {
      const float *root = f.job->roots + 2 * jk * unit;
      cosines = plus(cosines, scaled(sums[j], root[0]));
      sines = plus(sines, scaled(differences[j], root[1]));
    }
    put_result(f, k, plus(cosines, times_i(sines)));
    put_result(f, radix - k, minus(cosines, times_i(sines)));
  }
}

/* Divides each block of `length` among `count` elements. Part k of a block is then a signal whose
 * transform has the block's frequencies k, k + radix, k + 2 radix and so on. */
TRM_INLINE void stage_of(const trm_fourier_job *job, complexes *x, int64_t count, int64_t length,
                         const int64_t radix) {
  int64_t gap = length / radix, step = job->shape.length / length;
  for (complexes *end = x + count; x < end; x += length) {
    for (int64_t j = 0; j < gap; j++) {
      butterfly f = {x + j, gap, j * step, job};
      if (radix == 4)
        butterfly_of_4(f);
      else if (radix == 2)
        butterfly_of_2(f);
      else
        odd_butterfly(f, radix, gap * step);
    }
  }
}

static void stage(const trm_fourier_job *job, complexes *x, int64_t count, int64_t length,
                  int64_t radix) {
  if (radix == 4)
    stage_of(job, x, count, length, 4);
  else if (radix == 5)
    stage_of(job, x, count, length, 5);
  else
    stage_of(job, x, count, length, radix);
}

/* Depth first, so that each block is finished in the smallest cache that holds it. */
static void transform_block(const trm_fourier_job *job, complexes *x, int64_t count) {
  for (int64_t length = count, radix; length > 1; length /= radix) {
    radix = trm_radix_of(length);
    stage(job, x, count, length, radix);
    if (count * (int64_t)sizeof *x <= CACHED_BLOCK_BYTES) continue;
    for (int64_t k = 0; k < radix; k++)
      transform_block(job, x + k * (count / radix), count / radix);
    return;
  }
}

/* For a real result: a signal of half the length, whose transform has the result's even elements as
 * real parts and its odd ones as imaginary parts. */
static void fold_spectrum(const trm_fourier_job *job, complexes *out, const complexes *x) {
  int64_t length = job->shape.length, half = length / 2;
  for (int64_t j = 0; j < half; j++) {
    complexes low = plus(x[j], conjugate(x[j ? length - j : 0]));
    complexes high = plus(x[half + j], conjugate(x[half - j]));
    out[j] = scaled(plus(plus(low, high), times_i(rotated(minus(low, high), job->roots, j))), 0.5F);
  }
}

/* For a real signal, whose even and odd elements were transformed as the two parts of `z`. */
TRM_INLINE complexes unfolded(const trm_fourier_job *job, const complexes *z, int64_t k) {
  int64_t half = job->shape.length / 2, j = k < half ? k : k - half;
  complexes a = z[job->places[j]], b = conjugate(z[job->places[j ? half - j : 0]]);
  return scaled(minus(plus(a, b), times_i(rotated(minus(a, b), job->roots, k))), 0.5F);
}

/* Floats `first` on of each signal's result. */
TRM_INLINE void gather_results(const trm_fourier_job *job, const complexes *z, vector *out,
                               int64_t first, int64_t count) {
  const trm_fourier_shape *shape = &job->shape;
  bool is_halved = trm_fourier_points(shape) < shape->length;
  bool is_unfolded = is_halved && shape->given_parts == 1;
  int64_t parts = is_halved && !is_unfolded ? 2 : shape->wanted_parts;
  for (int64_t i = 0, k = first >> (parts - 1); i < count; i += parts, k++) {
    complexes y = is_unfolded ? unfolded(job, z, k) : z[job->places[k]];
    out[i] = y.re;
    if (parts == 2) out[i + 1] = y.im;
  }
}

static void write_results(const trm_fourier_job *job, const complexes *z) {
  int64_t floats = job->shape.wanted * job->shape.wanted_parts;
  vector square[LANES] = {0};
  for (int64_t first = 0; first < floats; first += LANES) {
    int64_t count = TRM_MIN(LANES, floats - first);
    gather_results(job, z, square, first, count);
    transpose(square);
    for (int64_t i = 0; i < job->signals; i++) {
      if (count == LANES)
        store(job->out + i * floats + first, square[i]);
      else
        memcpy(job->out + i * floats + first, &square[i], (size_t)count * sizeof(float));
    }
  }
}

static void fourier(const trm_fourier_job *job) {
  const trm_fourier_shape *shape = &job->shape;
  int64_t points = trm_fourier_points(shape);
  complexes *z = (complexes *)job->work;
  if (shape->given_parts == 1 && points == shape->length) {
    for (int64_t j = points; j--;) z[j] = (complexes){load(job->work + j * LANES)};
  } else if (shape->given_parts == 2 && points < shape->length) {
    fold_spectrum(job, z + shape->length, z);
    z += shape->length;
  }
  transform_block(job, z, points);
  write_results(job, z);
}

#endif
