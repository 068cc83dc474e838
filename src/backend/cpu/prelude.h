/* The start of every generated file, after base/bits.h. The float32 functions have no branches, so
 * that loops which call them vectorise. Their polynomials are minimax fits, and their results lie
 * within 3 units in the last place. */
#ifndef TRM_BACKEND_CPU_PRELUDE_H
#define TRM_BACKEND_CPU_PRELUDE_H

/* Partial redundancy elimination turns a selection of a constant into branches, and the loop then
 * stays scalar. Before gcc 12 the pragma would also reset other options. */
#if __GNUC__ >= 12 && !defined(__clang__)
#pragma GCC optimize("no-tree-pre")
#endif

typedef __INT8_TYPE__ i8;
typedef __INT16_TYPE__ i16;
typedef __INT32_TYPE__ i32;
typedef __INT64_TYPE__ i64;
typedef __UINT8_TYPE__ u8;
typedef __UINT16_TYPE__ u16;
typedef __UINT32_TYPE__ u32;
typedef __UINT64_TYPE__ u64;
typedef float f32;
typedef double f64;

/* A constant that lies in a model's file may have any alignment. */
#define TRM_LOOSE(type) typedef type loose_##type __attribute__((aligned(1)))
TRM_LOOSE(i8);
TRM_LOOSE(i16);
TRM_LOOSE(i32);
TRM_LOOSE(i64);
TRM_LOOSE(u8);
TRM_LOOSE(u16);
TRM_LOOSE(u32);
TRM_LOOSE(u64);
TRM_LOOSE(f32);
TRM_LOOSE(f64);

#define TRM_PUN(from, to, x) \
  ((union {                  \
    from in;                 \
    to out;                  \
  }){x})                     \
      .out

#define TRM_KERNEL(name)                                                                    \
  void name(void *const *arguments, i64 first, i64 count, const f32 *tile, i64 tile_stride, \
            i64 column, i64 columns)

/* The compiler fuses nothing by itself: a value that two kernels compute is the same in both. */
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
#define trm_fma __builtin_fmaf
#else
#define trm_fma(a, b, c) ((a) * (b) + (c))
#endif

/* These compilers vectorise the processor's own conversions. For x86-64, gcc does not. */
#if defined(__aarch64__) || (defined(__clang__) && defined(__F16C__))
#define trm_from_float16(h) ((f32)TRM_PUN(u16, __fp16, h))
#define trm_to_float16(x) TRM_PUN(__fp16, u16, x)
#define trm_round_float16(x) trm_from_float16(trm_to_float16(x))
#endif

#define trm_exp __builtin_exp
#define trm_log __builtin_log
#define trm_tanh __builtin_tanh
#define trm_erf __builtin_erf
#define trm_sigmoid(x) (1 / (1 + __builtin_exp(-(x))))

/* Gives e^x / 2^n, for an x below 2^20 in magnitude. */
TRM_INLINE float trm_exp_parts(float x, int *n) {
  float shifted = trm_fma(x, 1.442695041F, 0x1.8p23F), whole = shifted - 0x1.8p23F;
  float r = trm_fma(whole, 2.12194440e-4F, trm_fma(whole, -0.693359375F, x));
  float p = trm_fma(trm_fma(1.381455804e-03F, r, 8.368736133e-03F), r, 4.166838899e-02F);
  p = trm_fma(trm_fma(p, r, 1.666652113e-01F), r, 4.999999404e-01F);
  *n = (int)(trm_float_bits(shifted) - 0x4b400000U);
  return trm_fma(p, r * r, r) + 1;
}

/* For an x whose result is a normal number. */
TRM_INLINE float trm_modest_exp(float x) {
  int n;
  float fraction = trm_exp_parts(x, &n);
  return fraction * trm_bits_float((unsigned)(n + 127) << 23);
}

/* Scaling in two steps reaches the subnormal numbers and infinity. */
TRM_INLINE float trm_expf(float x) {
  int n;
  float fraction = trm_exp_parts(__builtin_fabsf(x) > 104 ? 0 : x, &n);
  float y = fraction * trm_bits_float((unsigned)((n >> 1) + 127) << 23) *
            trm_bits_float((unsigned)(n - (n >> 1) + 127) << 23);
  y = x > 104 ? __builtin_inff() : y;
  return x < -104 ? 0 : y;
}

TRM_INLINE float trm_logf(float x) {
  int is_tiny = x < 0x1p-126F;
  unsigned bits = trm_float_bits(x * (is_tiny ? 0x1p23F : 1)) - 0x3f3504f3U;
  float n = (float)(((int)bits >> 23) - (is_tiny ? 23 : 0));
  float f = trm_bits_float((bits & 0x7fffffU) + 0x3f3504f3U) - 1;
  float p = trm_fma(trm_fma(-7.634429634e-02F, f, 1.276154965e-01F), f, -1.316019446e-01F);
  p = trm_fma(trm_fma(trm_fma(p, f, 1.420176178e-01F), f, -1.662335694e-01F), f, 2.000122666e-01F);
  p = trm_fma(trm_fma(trm_fma(p, f, -2.500082254e-01F), f, 3.333333135e-01F), f, -0.5F);
  float y = trm_fma(n, 0.693359375F, trm_fma(p, f * f, n * -2.12194440e-4F) + f);
  y = x < __builtin_inff() ? y : x;
  y = x < 0 ? __builtin_nanf("") : y;
  return x == 0 ? -__builtin_inff() : y;
}

TRM_INLINE float trm_tanhf(float x) {
  float t = __builtin_fabsf(x), s = x * x;
  float p = trm_fma(trm_fma(-5.717036780e-03F, s, 2.065057866e-02F), s, -5.374349654e-02F);
  p = trm_fma(trm_fma(p, s, 1.333149076e-01F), s, -3.333328366e-01F);
  float near = trm_fma(p * s, t, t), far = 1 - 2 / (trm_modest_exp(2 * t) + 1);
  far = t > 10 ? 1 : far;
  return __builtin_copysignf(t < 0.625F ? near : far, x);
}

TRM_INLINE float trm_erff(float x) {
  float t = __builtin_fabsf(x), s = x * x;
  float p = trm_fma(trm_fma(7.889119297e-05F, s, -8.020841051e-04F), s, 5.189535208e-03F);
  p = trm_fma(trm_fma(p, s, -2.685444430e-02F), s, 1.128360033e-01F);
  p = trm_fma(trm_fma(p, s, -3.761262596e-01F), s, 1.283791661e-01F);
  float q = trm_fma(trm_fma(-1.413383870e-05F, t, 3.523321648e-04F), t, -3.764660330e-03F);
  q = trm_fma(trm_fma(q, t, 2.402550913e-02F), t, -1.065491065e-01F);
  q = trm_fma(trm_fma(q, t, -6.349583268e-01F), t, -1.128697157e+00F);
  float near = trm_fma(p, t, t), far = 1 - trm_modest_exp(q * t);
  far = t > 4 ? 1 : far;
  return __builtin_copysignf(t < 1 ? near : far, x);
}

TRM_INLINE float trm_sigmoidf(float x) {
  float e = trm_expf(-__builtin_fabsf(x));
  return (x < 0 ? e : 1) / (1 + e);
}

#endif
