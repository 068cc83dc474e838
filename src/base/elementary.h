/* Elementary functions without branches, so that loops which call them vectorise. Unlike those of
 * a vector library, they give a value the same result in every loop and lane. The polynomials for
 * float32 are minimax fits, and results lie within 4 units in the last place.
 *
 * Generated kernels embed this file. It must be compiled with -ffp-contract=off. */
#ifndef TRM_BASE_ELEMENTARY_H
#define TRM_BASE_ELEMENTARY_H

#ifndef TRM_BASE_BITS_H
#include "base/bits.h"
#endif

/* The compiler fuses nothing by itself: a value that two kernels compute is the same in both. */
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
#define TRM_HAS_FMA 1
#define trm_fma __builtin_fmaf
#define trm_fma64 __builtin_fma
#else
#define TRM_HAS_FMA 0
#define trm_fma(a, b, c) ((a) * (b) + (c))
#define trm_fma64 trm_fma
#endif

/* Horner's rule, from the highest power. */
#define TRM_POLYNOMIAL(type, fma, x, ...)                                                     \
  __extension__({                                                                             \
    const type terms_[] = {__VA_ARGS__};                                                      \
    type sum_ = terms_[0];                                                                    \
    _Pragma("GCC unroll 16") for (unsigned i_ = 1; i_ < sizeof terms_ / sizeof *terms_; i_++) \
        sum_ = fma(sum_, x, terms_[i_]);                                                      \
    sum_;                                                                                     \
  })
#define TRM_POLYNOMIAL32(x, ...) TRM_POLYNOMIAL(float, trm_fma, x, __VA_ARGS__)
#define TRM_POLYNOMIAL64(x, ...) TRM_POLYNOMIAL(double, trm_fma64, x, __VA_ARGS__)

/* Float64. Its other functions are the C library's. */

#define trm_exp2 __builtin_exp2
#define trm_log2 __builtin_log2
#define trm_expm1 __builtin_expm1
#define trm_log1p __builtin_log1p
#define trm_pow __builtin_pow
#define trm_fmod __builtin_fmod
#define trm_sin __builtin_sin
#define trm_cos __builtin_cos
#define trm_tan __builtin_tan
#define trm_asin __builtin_asin
#define trm_acos __builtin_acos
#define trm_atan __builtin_atan
#define trm_atan2 __builtin_atan2
#define trm_sinh __builtin_sinh
#define trm_cosh __builtin_cosh
#define trm_tanh __builtin_tanh
#define trm_asinh __builtin_asinh
#define trm_acosh __builtin_acosh
#define trm_atanh __builtin_atanh
#define trm_erf __builtin_erf
#define trm_erfc __builtin_erfc
#define trm_lgamma __builtin_lgamma
#define trm_sigmoid(x) (1 / (1 + trm_exp(-(x))))

typedef union {
  double value;
  unsigned long long bits;
} trm_double_bits;

/* Adding it to a float64 rounds that to a whole number, and leaves this in the low bits. */
#define TRM_SHIFTER64 0x1.8p52
/* Two parts of log(2). The first has few bits, so that its products are exact. */
#define TRM_LOG2_HIGH 0x1.62e42feep-1
#define TRM_LOG2_LOW 0x1.a39ef35793c76p-33

TRM_INLINE double trm_whole64(double x) { return x + TRM_SHIFTER64 - TRM_SHIFTER64; }

TRM_INLINE double trm_two_to(double whole) {
  return (trm_double_bits){.bits = (trm_double_bits){whole + (TRM_SHIFTER64 + 1023)}.bits << 52}
      .value;
}

TRM_INLINE double trm_exp(double x) {
  x = x > 710 ? 710 : x;
  x = x < -746 ? -746 : x;
  double n = trm_whole64(x * 1.4426950408889634), half = trm_whole64(n * 0.5);
  double r = trm_fma64(n, -TRM_LOG2_LOW, trm_fma64(n, -TRM_LOG2_HIGH, x));
  double p =
      TRM_POLYNOMIAL64(r, 1. / 6227020800, 1. / 479001600, 1. / 39916800, 1. / 3628800, 1. / 362880,
                       1. / 40320, 1. / 5040, 1. / 720, 1. / 120, 1. / 24, 1. / 6, 0.5);
  return (trm_fma64(p, r * r, r) + 1) * trm_two_to(half) * trm_two_to(n - half);
}

/* With x = 2^n (1 + f), the logarithm of 1 + f is 2 atanh(s), for s = f / (2 + f). */
TRM_INLINE double trm_log(double x) {
  const unsigned long long root_half = 0x3fe6a09e667f3bcdULL, one = 0x3ff0000000000000ULL;
  unsigned long long bits =
      (trm_double_bits){x * (x < 0x1p-1022 ? 0x1p52 : 1)}.bits - root_half + one;
  double n = (trm_double_bits){.bits = bits >> 52 | (trm_double_bits){0x1p52}.bits}.value -
             (x < 0x1p-1022 ? 0x1p52 + 1075 : 0x1p52 + 1023);
  double f = (trm_double_bits){.bits = (bits & 0xfffffffffffffULL) + root_half}.value - 1;
  double s = f / (2 + f), z = s * s, half_square = 0.5 * f * f;
  double p = z * TRM_POLYNOMIAL64(z, 2. / 21, 2. / 19, 2. / 17, 2. / 15, 2. / 13, 2. / 11, 2. / 9,
                                  2. / 7, 2. / 5, 2. / 3);
  double y = trm_fma64(s, half_square + p, n * TRM_LOG2_LOW) - half_square + f + n * TRM_LOG2_HIGH;
  y = x < __builtin_inf() ? y : x;
  y = x < 0 ? __builtin_nan("") : y;
  return x == 0 ? -__builtin_inf() : y;
}

/* Float32. */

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
TRM_INLINE float trm_times_two_to(float x, int n) {
  return x * trm_bits_float((unsigned)((n >> 1) + 127) << 23) *
         trm_bits_float((unsigned)(n - (n >> 1) + 127) << 23);
}

/* 2^shift e^x. */
TRM_INLINE float trm_shifted_exp(float x, int shift) {
  int n;
  float fraction = trm_exp_parts(__builtin_fabsf(x) > 104 ? 0 : x, &n);
  float y = trm_times_two_to(fraction, n + shift);
  y = x > 104 ? __builtin_inff() : y;
  return x < -104 ? 0 : y;
}

TRM_INLINE float trm_expf(float x) { return trm_shifted_exp(x, 0); }

/* Exact for whole numbers. */
TRM_INLINE float trm_exp2f(float x) {
  int n;
  float t = __builtin_fabsf(x) > 151 ? 0 : x, shifted = t + 0x1.8p23F;
  float fraction = trm_exp_parts((t - (shifted - 0x1.8p23F)) * 0.693147181F, &n);
  float y = trm_times_two_to(fraction, (int)((unsigned)n + trm_float_bits(shifted) - 0x4b400000U));
  y = x > 151 ? __builtin_inff() : y;
  return x < -151 ? 0 : y;
}

/* A normal number is 2^n (1 + f), and the logarithm of 1 + f is f + f^2 p. */
typedef struct {
  float n, f, p;
} trm_log_parts;

TRM_INLINE trm_log_parts trm_split_normal(float x) {
  unsigned bits = trm_float_bits(x) - 0x3f3504f3U;
  float f = trm_bits_float((bits & 0x7fffffU) + 0x3f3504f3U) - 1;
  float p = TRM_POLYNOMIAL32(f, -7.634429634e-02F, 1.276154965e-01F, -1.316019446e-01F,
                             1.420176178e-01F, -1.662335694e-01F, 2.000122666e-01F,
                             -2.500082254e-01F, 3.333333135e-01F, -0.5F);
  return (trm_log_parts){(float)((int)bits >> 23), f, p};
}

TRM_INLINE trm_log_parts trm_split_positive(float x) {
  int is_tiny = x < 0x1p-126F;
  trm_log_parts parts = trm_split_normal(x * (is_tiny ? 0x1p23F : 1));
  parts.n -= is_tiny ? 23 : 0;
  return parts;
}

TRM_INLINE float trm_join_log(trm_log_parts x) {
  return trm_fma(x.n, 0.693359375F, trm_fma(x.p, x.f * x.f, x.n * -2.12194440e-4F) + x.f);
}

/* `y` is the logarithm of an `x` that is positive and finite. */
TRM_INLINE float trm_complete_log(float x, float y) {
  y = x < __builtin_inff() ? y : x;
  y = x < 0 ? __builtin_nanf("") : y;
  return x == 0 ? -__builtin_inff() : y;
}

TRM_INLINE float trm_logf(float x) {
  return trm_complete_log(x, trm_join_log(trm_split_positive(x)));
}

/* Exact for powers of two. */
TRM_INLINE float trm_log2f(float x) {
  trm_log_parts parts = trm_split_positive(x);
  float natural = trm_fma(parts.p, parts.f * parts.f, parts.f);
  return trm_complete_log(x, trm_fma(natural, 1.442695041F, parts.n));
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

TRM_INLINE float trm_expm1f(float x) {
  float t = x > 89 ? 89 : x;
  t = t < -20 ? -20 : t;
  float shifted = trm_fma(t, 1.442695041F, 0x1.8p23F), whole = shifted - 0x1.8p23F;
  float r = trm_fma(whole, 2.12194440e-4F, trm_fma(whole, -0.693359375F, t));
  float p = TRM_POLYNOMIAL32(r, 1.991270167e-04F, 1.394099954e-03F, 8.333275415e-03F,
                             4.166635485e-02F, 1.666666681e-01F, 0.5F);
  float half_power = trm_bits_float((trm_float_bits(shifted) + 126) << 23);
  float y = 2 * trm_fma(half_power, trm_fma(p, r * r, r), half_power - 0.5F);
  return __builtin_fabsf(x) < 0x1p-25F ? x : y;
}

/* The second term is what rounding 1 + x lost. */
TRM_INLINE float trm_log1pf(float x) {
  float u = 1 + x, lost = (x - (u - 1)) / u;
  float y = trm_logf(u) + (__builtin_fabsf(lost) < 1 ? lost : 0);
  return u == 1 ? x : y;
}

TRM_INLINE float trm_sinhf(float x) {
  float t = __builtin_fabsf(x), s = x * x, half = trm_shifted_exp(t, -1);
  float near =
      trm_fma(TRM_POLYNOMIAL32(s, 2.037740595e-04F, 8.330211401e-03F, 1.666671825e-01F) * s, t, t);
  float far = half - 0.25F / half;
  return __builtin_copysignf(t < 1 ? near : far, x);
}

TRM_INLINE float trm_coshf(float x) {
  float half = trm_shifted_exp(__builtin_fabsf(x), -1);
  return half + 0.25F / half;
}

/* log(1 + near), or for a `t` whose square could overflow, log(2 t). */
TRM_INLINE float trm_area(float t, float near) {
  return trm_log1pf(t > 0x1p30F ? t : near) + (t > 0x1p30F ? 0.693147181F : 0);
}

TRM_INLINE float trm_asinhf(float x) {
  float t = __builtin_fabsf(x);
  return __builtin_copysignf(trm_area(t, t + t * t / (1 + __builtin_sqrtf(trm_fma(t, t, 1)))), x);
}

TRM_INLINE float trm_acoshf(float x) {
  float d = x - 1, y = trm_area(x, d + __builtin_sqrtf(trm_fma(d, d, 2 * d)));
  return d < 0 ? __builtin_nanf("") : y;
}

TRM_INLINE float trm_atanhf(float x) {
  float t = __builtin_fabsf(x);
  return __builtin_copysignf(0.5F * trm_log1pf(2 * t / (1 - t)), x);
}

/* e^(t^2) erfc(t) is smooth in 1 / (1 + t/2). The halves of `t` show what its square lost. */
TRM_INLINE float trm_erfcf(float x) {
  float t = __builtin_fabsf(x);
  t = t > 10.1F ? 10.1F : t;
  float high = trm_bits_float(trm_float_bits(t) & 0xfffff000U), square = t * t;
  float lost = trm_fma(t - high, t + high, high * high - square), u = (2 - t) / (4 + 2 * t);
  float p =
      TRM_POLYNOMIAL32(u, 3.557403609e-02F, -1.201654989e-02F, -7.584792488e-02F, 5.325205373e-02F,
                       9.800338147e-02F, -1.036140670e-01F, -1.720457781e-01F, 1.457671352e-01F,
                       5.589435416e-01F, 6.871606971e-01F, 5.107913543e-01F);
  float y = trm_fma(p, -lost, p) / trm_fma(t, 0.5F, 1) * trm_expf(-square);
  return x < 0 ? 2 - y : y;
}

/* erfinv(x) / x is smooth in w = -log(1 - x^2), and far out in the root of w (Giles, 2010). */
TRM_INLINE float trm_erfinvf(float x) {
  float t = __builtin_fabsf(x), w = -trm_join_log(trm_split_normal((1 - t) * (1 + t)));
  float near =
      TRM_POLYNOMIAL32(w - 2.5F, -8.790272688e-09F, 2.323153948e-08F, 4.661612349e-07F,
                       -3.462693076e-06F, -4.963310855e-06F, 2.183444019e-04F, -1.252741931e-03F,
                       -4.177386744e-03F, 2.466402862e-01F, 1.501409359F);
  float u = __builtin_sqrtf(__builtin_fabsf(w)) - 3;
  float far = TRM_POLYNOMIAL32(u, 1.136399069e-04F, -3.077473787e-04F, -5.376330759e-05F,
                               1.482854129e-03F, -3.598987764e-03F, 5.687808779e-03F,
                               -7.636955344e-03F, 9.445192323e-03F, 1.001674947F, 2.832976803F);
  float ratio = w < 5 ? near : far;
  ratio = t == 1 ? __builtin_inff() : ratio;
  return x * (t > 1 ? __builtin_nanf("") : ratio);
}

/* Halley's method refines float32's result, or an asymptote where `x` is too near 1 for that. */
TRM_INLINE double trm_erfinv(double x) {
  double t = __builtin_fabs(x), tail = 1 - t;
  if (!(tail > 0)) return x * (tail == 0 ? __builtin_inf() : __builtin_nan(""));
  double y = tail > 0x1p-20 ? trm_erfinvf((float)t) : __builtin_sqrt(-trm_log(2 * tail)) - 0.147;
  for (int i = 0; i < 3; i++) {
    double excess = t < 0.5 ? trm_erf(y) - t : tail - trm_erfc(y);
    double step = excess * trm_exp(y * y) * 0.886226925452758;
    y -= step / (1 + y * step);
  }
  return __builtin_copysign(y, x);
}

/* Stirling's series at t + 8, less the logarithm of the eight factors from t. Below zero t is 1 -
 * x, since gamma(x) gamma(1 - x) is pi / sin(pi x). The terms cancel near the zeros, so it works in
 * float64. */
TRM_INLINE float trm_lgammaf(float x) {
  float from_whole = __builtin_fabsf(x - __builtin_rintf(x));
  double t = x < 0 ? 1 - (double)x : x, z = t + 8, inverse = 1 / z;
  double series = TRM_POLYNOMIAL64(inverse * inverse, 1. / 156, -691. / 360360, 1. / 1188,
                                   -1. / 1680, 1. / 1260, -1. / 360, 1. / 12);
  double stirling =
      trm_fma64(z - 0.5, trm_log(z) - 1, trm_fma64(series, inverse, 0.4189385332046727));
  double ends = t * (t + 7), factors = ends * (ends + 6) * ((ends + 10) * (ends + 12));
  double angle = 3.141592653589793 * from_whole;
  double sinc = TRM_POLYNOMIAL64(angle * angle, -1. / 121645100408832000, 1. / 355687428096000,
                                 -1. / 1307674368000, 1. / 6227020800, -1. / 39916800, 1. / 362880,
                                 -1. / 5040, 1. / 120, -1. / 6, 1);
  float y = (float)(stirling - trm_log(factors / (x < 0 ? sinc * from_whole : 1)));
  y = x < 0 ? -y : y;
  y = (x == 1) | (x == 2) ? 0 : y;
  return __builtin_fabsf(x) == __builtin_inff() ? __builtin_inff() : y;
}

/* The sign and a NaN come as bits. Given a selection of a constant NaN, gcc would move the rest of
 * the work into a branch, and not vectorise it. */
TRM_INLINE float trm_powf(float x, float y) {
  float t = y == 0 ? 1 : __builtin_fabsf(x), power = (float)trm_exp(y * trm_log(t));
  int is_whole = __builtin_rintf(y) == y, is_odd = is_whole & (__builtin_rintf(y / 2) * 2 != y);
  unsigned sign = is_odd ? trm_float_bits(-0.0F) : 0, not_a_number = is_whole ? 0 : 0x7fc00000U;
  unsigned bits = trm_float_bits(t == 1 ? 1 : power) | (trm_float_bits(x) & sign);
  unsigned is_finite_and_negative = trm_float_bits(x) - 0x80000001U < 0x7f7fffffU;
  return trm_bits_float(bits | (-is_finite_and_negative & not_a_number));
}

#define TRM_HALF_PI 1.570796371F
#define TRM_HALF_PI_LOW (-4.371138829e-8F)

/* Of y / x, where neither is negative. */
TRM_INLINE float trm_angle(float y, float x) {
  float t = (y > x ? x : y) / (y > x ? y : x);
  t = x == y ? 1 : t;
  t = (x == 0) & (y == 0) ? 0 : t;
  float s = t * t;
  float p =
      TRM_POLYNOMIAL32(s, 2.974543265e-03F, -1.658099765e-02F, 4.355324082e-02F, -7.580553326e-02F,
                       1.067892894e-01F, -1.421420635e-01F, 1.999413688e-01F, -3.333316695e-01F);
  float angle = trm_fma(p * s, t, t);
  return y > x ? TRM_HALF_PI - (angle - TRM_HALF_PI_LOW) : angle;
}

TRM_INLINE float trm_atanf(float x) {
  return __builtin_copysignf(trm_angle(__builtin_fabsf(x), 1), x);
}

TRM_INLINE float trm_atan2f(float y, float x) {
  float angle = trm_angle(__builtin_fabsf(y), __builtin_fabsf(x));
  angle = trm_float_bits(x) >> 31 ? 2 * TRM_HALF_PI - (angle - 2 * TRM_HALF_PI_LOW) : angle;
  return __builtin_copysignf(angle, y);
}

/* The arcsine of a `t` up to a half, and above that, half of its arccosine. */
TRM_INLINE float trm_arc(float t) {
  float s = t > 0.5F ? (1 - t) / 2 : t * t, root = __builtin_sqrtf(s);
  float p = TRM_POLYNOMIAL32(s, 4.221854568e-02F, 2.414761217e-02F, 4.547709704e-02F,
                             7.495241778e-02F, 1.666675393e-01F);
  root = t > 0.5F ? root : t;
  return trm_fma(p * s, root, root);
}

TRM_INLINE float trm_asinf(float x) {
  float t = __builtin_fabsf(x), arc = trm_arc(t);
  return __builtin_copysignf(t > 0.5F ? TRM_HALF_PI - (2 * arc - TRM_HALF_PI_LOW) : arc, x);
}

TRM_INLINE float trm_acosf(float x) {
  float t = __builtin_fabsf(x), arc = trm_arc(t);
  float far = x < 0 ? 2 * (TRM_HALF_PI - (arc - TRM_HALF_PI_LOW)) : 2 * arc;
  return t > 0.5F ? far : TRM_HALF_PI - (__builtin_copysignf(arc, x) - TRM_HALF_PI_LOW);
}

#if TRM_HAS_FMA

/* Each round is exact, and takes 51 bits off a quotient that has at most 277. */
TRM_INLINE float trm_fmodf(float x, float y) {
  double rest = __builtin_fabsf(x), divisor = __builtin_fabsf(y), inverse = 1 / divisor;
  _Pragma("GCC unroll 6") for (int i = 0; i < 6; i++) rest =
      trm_fma64(__builtin_rint(rest * inverse), -divisor, rest);
  float remainder = __builtin_copysignf((float)(rest + (rest < 0 ? divisor : 0)), x);
  return __builtin_fabsf(x) < __builtin_fabsf(y) ? x : remainder;
}

/* Takes whole quarter turns off `t`, and gives their number, modulo 4. It multiplies by 106 bits of
 * 2 / pi. The larger `t` is, the later those start: earlier ones would only add whole turns. */
TRM_INLINE float trm_reduce_angle(float t, unsigned *out_quarters) {
  double wide = t, high = 0x1.45f306dc9c883p-1, low = -0x1.6b01ec5417056p-55;
  high = wide < 0x1p44 ? high : 0x1.b727220a94fe1p-23;
  low = wide < 0x1p44 ? low : 0x1.d5f47d4d37703p-78;
  high = wide < 0x1p65 ? high : 0x1.1054a7f09d5f4p-42;
  low = wide < 0x1p65 ? low : 0x1.f534ddc0db629p-96;
  high = wide < 0x1p86 ? high : 0x1.fc2757d1f534ep-64;
  low = wide < 0x1p86 ? low : -0x1.1f924eb53361ep-119;
  high = wide < 0x1p107 ? high : 0x1.7d1f534ddc0dbp-84;
  low = wide < 0x1p107 ? low : 0x1.8a5664f10e410p-138;
  double shifted = trm_fma64(wide, high, TRM_SHIFTER64);
  *out_quarters = (unsigned)(trm_double_bits){shifted}.bits;
  double rest = trm_fma64(wide, low, trm_fma64(wide, high, TRM_SHIFTER64 - shifted));
  return (float)(rest * 1.5707963267948966);
}

/* Of a reduced angle plus so many quarter turns. */
TRM_INLINE float trm_sine(float r, unsigned quarters) {
  float s = r * r;
  float sine = trm_fma(
      TRM_POLYNOMIAL32(s, -1.951044691e-04F, 8.332128633e-03F, -1.666665418e-01F) * s, r, r);
  float cosine =
      TRM_POLYNOMIAL32(s, 2.443076428e-05F, -1.388730226e-03F, 4.166664558e-02F, -0.5F, 1);
  return trm_bits_float(trm_float_bits(quarters & 1 ? cosine : sine) ^ (quarters & 2) << 30);
}

TRM_INLINE float trm_times_sign(float y, float x) {
  return trm_bits_float(trm_float_bits(y) ^ (trm_float_bits(x) & 0x80000000U));
}

TRM_INLINE float trm_sinf(float x) {
  unsigned quarters;
  float r = trm_reduce_angle(__builtin_fabsf(x), &quarters);
  return trm_times_sign(trm_sine(r, quarters), x);
}

TRM_INLINE float trm_cosf(float x) {
  unsigned quarters;
  float r = trm_reduce_angle(__builtin_fabsf(x), &quarters);
  return trm_sine(r, quarters + 1);
}

TRM_INLINE float trm_tanf(float x) {
  unsigned quarters;
  float r = trm_reduce_angle(__builtin_fabsf(x), &quarters);
  return trm_times_sign(trm_sine(r, quarters) / trm_sine(r, quarters + 1), x);
}

#else
#define trm_fmodf __builtin_fmodf
#define trm_sinf __builtin_sinf
#define trm_cosf __builtin_cosf
#define trm_tanf __builtin_tanf
#endif

#endif
