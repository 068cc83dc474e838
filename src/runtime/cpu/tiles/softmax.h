/* The steps of attention between its products. trm_softmax_job describes them. */
#ifndef TRM_RUNTIME_CPU_TILES_SOFTMAX_H
#define TRM_RUNTIME_CPU_TILES_SOFTMAX_H

#include <math.h>

#include "runtime/cpu/tiles/vector.h"

enum { SOFTMAX_VECTORS = REGISTERS / 8 }; /* Side by side, to hide the latency of their sums. */

TRM_INLINE vector splat(float x) { return x - (vector){0}; }

TRM_INLINE vector choose(words condition, vector x, vector y) {
  return (vector)(((words)x & condition) | ((words)y & ~condition));
}

/* `y` if either is NaN. */
TRM_INLINE vector larger(vector x, vector y) {
#if LANES == 16
  return _mm512_max_ps(x, y);
#elif LANES == 8
  return _mm256_max_ps(x, y);
#else
  return choose(x > y, x, y);
#endif
}

/* For x up to 0. What would make products with it subnormal, and so slow, is zero. */
TRM_INLINE vector exponential(vector x) {
  const float shifter = 0x1.8p23F + 127, least = -80;
  vector shifted = x * 1.44269504F + shifter, whole = shifted - shifter;
  vector r = x - whole * 0.693359375F + whole * 2.12194440e-4F;
  vector y = r * 1.38368290e-3F + 8.37481581e-3F;
  y = y * r + 4.16682251e-2F;
  y = y * r + 1.66664198e-1F;
  y = y * r + 4.99999921e-1F;
  y = (y * r + 1) * r + 1;
  return (vector)((words)(y * (vector)((unsigned_words)shifted << 23)) & ~(x < least));
}

TRM_INLINE vector bias_at(const trm_softmax_job *job, int64_t key, int64_t lane) {
  return load(job->bias + key * job->width + lane);
}

TRM_INLINE vector score_at(const trm_softmax_job *job, int64_t key, int64_t lane) {
  vector x = load(job->scores + key * TRM_SCORE_ROW + lane) * job->scale;
  if (job->bias_fills)
    x = choose(bias_at(job, key, lane) == 0, x, bias_at(job, key, lane));
  else if (job->bias)
    x += bias_at(job, key, lane);
  if (key <= job->diagonal + lane) return x;
  return choose(lane_numbers() < (int32_t)(key - job->diagonal - lane), splat(-INFINITY), x);
}

/* Zero where an element is dropped. */
TRM_INLINE vector dropout_factors(const trm_softmax_job *job, int64_t key, int64_t lane) {
  uint32_t first = job->first_counter + (uint32_t)key + (uint32_t)lane * job->counter_step;
  unsigned_words a = (unsigned_words)lane_numbers() * job->counter_step + first, b = {0};
  TRM_THREEFRY(job->seed[0], job->seed[1], a, b);
  return (vector)((words)splat(job->dropout_factor) & (a + b >= job->least_draw));
}

TRM_INLINE void softmax_strip(const trm_softmax_job *job, int64_t column, const int vectors) {
  vector top[4], sum[4];
  UNROLLED for (int64_t j = 0; j < vectors; j++) top[j] = load(job->largest + column + j * LANES);
  for (int64_t key = 0; key < job->keys; key++) {
    UNROLLED for (int64_t j = 0; j < vectors; j++) {
      vector x = score_at(job, key, column + j * LANES);
      store(job->scores + key * TRM_SCORE_ROW + column + j * LANES, x);
      top[j] = larger(x, top[j]);
    }
  }
  UNROLLED for (int64_t j = 0; j < vectors; j++) {
    int64_t lane = column + j * LANES;
    vector before = load(job->largest + lane);
    store(job->largest + lane, top[j]);
    top[j] = choose(top[j] == -INFINITY, splat(0), top[j]);
    store(job->fades + lane, exponential(before - top[j]));
    sum[j] = splat(0);
  }
  for (int64_t key = 0; key < job->keys; key++) {
    UNROLLED for (int64_t j = 0; j < vectors; j++) {
      float *at = job->scores + key * TRM_SCORE_ROW + column + j * LANES;
      vector power = exponential(load(at) - top[j]);
      sum[j] += power;
      store(at, power);
    }
  }
  UNROLLED for (int64_t j = 0; j < vectors; j++) {
    int64_t lane = column + j * LANES;
    store(job->sums + lane, load(job->sums + lane) * load(job->fades + lane) + sum[j]);
  }
}

static void softmax(const trm_softmax_job *given) {
  const trm_softmax_job job = *given;
  IN_STRIPS(job.width, SOFTMAX_VECTORS, softmax_strip, &job);
  for (int64_t key = 0; job.least_draw && key < job.keys; key++) {
    for (int64_t lane = 0; lane < job.width; lane += LANES) {
      float *at = job.scores + key * TRM_SCORE_ROW + lane;
      store(at, load(at) * dropout_factors(&job, key, lane));
    }
  }
}

TRM_INLINE void differentiate_lanes(const trm_softmax_job *job, int64_t lane, const bool drops) {
  vector top = load(job->largest + lane), inverse = load(job->sums + lane),
         dot = load(job->dots + lane);
  for (int64_t key = 0, at = lane; key < job->keys; key++, at += TRM_SCORE_ROW) {
    /* The score must round as it did forwards, so it may not fuse with the subtraction. */
    vector x = larger(splat(-INFINITY), score_at(job, key, lane));
    vector p = exponential(x - top) * inverse,
           factors = drops ? dropout_factors(job, key, lane) : splat(1);
    vector slope = (load(job->slopes + at) * factors - dot) * p * job->scale;
    if (job->bias_fills) slope = choose(bias_at(job, key, lane) == 0, slope, splat(0));
    store(job->slopes + at, slope);
    store(job->scores + at, p * factors);
  }
}

static void softmax_gradient(const trm_softmax_job *given) {
  const trm_softmax_job job = *given;
  for (int64_t lane = 0; lane < job.width; lane += LANES) {
    if (job.least_draw)
      differentiate_lanes(&job, lane, true);
    else
      differentiate_lanes(&job, lane, false);
  }
}

static float largest(const float *in, int64_t count) {
  vector top = splat(-INFINITY);
  words is_nan = {0};
  for (int64_t i = 0; i < count; i += LANES) {
    vector x = load(in + i);
    top = larger(x, top);
    is_nan |= ~(x <= INFINITY);
  }
  float result = -INFINITY;
  for (int i = 0; i < LANES; i++) {
    if (is_nan[i]) return NAN;
    result = TRM_MAX(result, top[i]);
  }
  return result;
}

static void unpack(float *out, int64_t out_stride, const float *in, int64_t width, int64_t rows,
                   int64_t columns, const float *factors, bool accumulates) {
  for (int64_t i = 0; i < rows; i++, out += out_stride, in += width) {
    float factor = factors ? factors[i] : 1;
    int64_t j = 0;
    for (; j + LANES <= columns; j += LANES)
      store(out + j, accumulates ? load(out + j) + load(in + j) * factor : load(in + j) * factor);
    for (; j < columns; j++) out[j] = accumulates ? out[j] + in[j] * factor : in[j] * factor;
  }
}

#endif
