/* Bit-exact scalar routines that every back end shares: conversions and the random generator.
 * Generated kernels embed this file, so it includes nothing and has no branches to vectorise. */
#ifndef TRM_BASE_BITS_H
#define TRM_BASE_BITS_H

#define TRM_INLINE static inline __attribute__((always_inline, unused))

TRM_INLINE unsigned trm_float_bits(float x) {
  union {
    float f;
    unsigned u;
  } pun = {.f = x};
  return pun.u;
}

TRM_INLINE float trm_bits_float(unsigned x) {
  union {
    unsigned u;
    float f;
  } pun = {.u = x};
  return pun.f;
}

/* The magnitude of a narrow float, from its bits without the sign. */
TRM_INLINE float trm_decode(unsigned code, unsigned mantissa, unsigned bias) {
  float normal = trm_bits_float((code << (23 - mantissa)) + ((127 - bias) << 23));
  float subnormal = (float)(int)code * trm_bits_float((128 - bias - mantissa) << 23);
  return code >> mantissa ? normal : subnormal;
}

/* The inverse, rounded to nearest even. Too large a value gives too large a code. */
TRM_INLINE unsigned trm_encode(float x, unsigned mantissa, unsigned bias) {
  unsigned bits = trm_float_bits(x) & 0x7fffffffU, shift = 23 - mantissa;
  unsigned magic = (151 - bias - mantissa) << 23;
  unsigned subnormal = trm_float_bits(trm_bits_float(bits) + trm_bits_float(magic)) - magic;
  unsigned rounded = bits + (1U << (shift - 1)) - 1 + (bits >> shift & 1);
  return bits < (128 - bias) << 23 ? subnormal : (rounded - ((127 - bias) << 23)) >> shift;
}

TRM_INLINE float trm_from_float16(unsigned h) {
  unsigned code = h & 0x7fffU, finite = trm_float_bits(trm_decode(code, 10, 15));
  return trm_bits_float((code >= 0x7c00U ? code << 13 | 0x7f800000U : finite) | (h >> 15) << 31);
}

TRM_INLINE unsigned trm_to_float16(float x) {
  unsigned code = trm_encode(x, 10, 15);
  code = code > 0x7c00U ? 0x7c00U : code;
  return (x != x ? 0x7e00U : code) | (trm_float_bits(x) >> 31) << 15;
}

/* trm_from_float16(trm_to_float16(x)). Adding a number 2^13 times as large drops the low bits. */
TRM_INLINE float trm_round_float16(float x) {
  unsigned bits = trm_float_bits(x), exponent = bits & 0x7f800000U;
  exponent = exponent < 0x38800000U ? 0x38800000U : exponent;
  exponent = exponent > 0x47000000U ? 0x47000000U : exponent;
  float large = trm_bits_float(exponent + (13U << 23));
  float rounded = trm_bits_float(bits & 0x7fffffffU) + large - large;
  return trm_bits_float((rounded > 65504 ? 0x7f800000U : trm_float_bits(rounded)) |
                        (bits & 0x80000000U));
}

TRM_INLINE float trm_from_bfloat16(unsigned h) { return trm_bits_float(h << 16); }

TRM_INLINE unsigned trm_to_bfloat16(float x) {
  unsigned bits = trm_float_bits(x);
  return x != x ? 0x7fc0U : (bits + 0x7fffU + (bits >> 16 & 1)) >> 16;
}

TRM_INLINE float trm_round_bfloat16(float x) { return trm_from_bfloat16(trm_to_bfloat16(x)); }

/* The 8-bit floats of Graphcore have no infinity and no negative zero: 0x80 is NaN, and overflow
 * gives it. */
TRM_INLINE float trm_from_float8(unsigned h, unsigned mantissa, unsigned bias) {
  unsigned bits = trm_float_bits(trm_decode(h & 0x7fU, mantissa, bias)) | (h >> 7) << 31;
  return trm_bits_float(h == 0x80U ? 0x7fc00000U : bits);
}

TRM_INLINE unsigned trm_to_float8(float x, unsigned mantissa, unsigned bias) {
  unsigned code = trm_encode(x, mantissa, bias);
  return code > 0x7fU ? 0x80U : code ? code | (trm_float_bits(x) >> 31) << 7 : 0;
}

TRM_INLINE float trm_from_float8_e4m3fnuz(unsigned h) { return trm_from_float8(h, 3, 8); }
TRM_INLINE float trm_from_float8_e5m2fnuz(unsigned h) { return trm_from_float8(h, 2, 16); }
TRM_INLINE unsigned trm_to_float8_e4m3fnuz(float x) { return trm_to_float8(x, 3, 8); }
TRM_INLINE unsigned trm_to_float8_e5m2fnuz(float x) { return trm_to_float8(x, 2, 16); }

/* Of the standard ones, this has no infinity: all bits set is NaN, and overflow gives it. */
TRM_INLINE float trm_from_float8_e4m3fn(unsigned h) {
  unsigned code = h & 0x7fU, finite = trm_float_bits(trm_decode(code, 3, 7));
  return trm_bits_float((code == 0x7fU ? 0x7fc00000U : finite) | (h >> 7) << 31);
}

TRM_INLINE unsigned trm_to_float8_e4m3fn(float x) {
  unsigned code = trm_encode(x, 3, 7);
  return (code > 0x7fU ? 0x7fU : code) | (trm_float_bits(x) >> 31) << 7;
}

/* This one is the upper half of a float16. */
TRM_INLINE float trm_from_float8_e5m2(unsigned h) { return trm_from_float16(h << 8); }

TRM_INLINE unsigned trm_to_float8_e5m2(float x) {
  unsigned code = trm_encode(x, 2, 15);
  return (x != x ? 0x7eU : code > 0x7cU ? 0x7cU : code) | (trm_float_bits(x) >> 31) << 7;
}

TRM_INLINE int trm_from_uint4(unsigned h) { return (int)(h & 15); }
TRM_INLINE int trm_from_int4(unsigned h) { return (int)((h & 15) ^ 8) - 8; }
TRM_INLINE unsigned trm_to_uint4(int x) { return (unsigned)x & 15; }
TRM_INLINE unsigned trm_to_int4(int x) { return (unsigned)x & 15; }

/* Float to integer, toward zero. NaN gives 0 and the rest saturates, where C would not say. */
TRM_INLINE int trm_saturate32(double x) {
  return (int)(x != x              ? 0
               : x < -2147483648.0 ? -2147483648.0
               : x > 2147483647.0  ? 2147483647.0
                                   : x);
}

TRM_INLINE long long trm_saturate64(double x) {
  return x >= 0x1p63 ? 0x7fffffffffffffffLL : (long long)(x != x ? 0 : x < -0x1p63 ? -0x1p63 : x);
}

TRM_INLINE unsigned long long trm_saturate_unsigned64(double x) {
  return x >= 0x1p64 ? ~0ULL : x >= 0 ? (unsigned long long)x : 0;
}

/* Integer powers wrap; a negative exponent gives the truncated reciprocal. */
TRM_INLINE long long trm_integer_power(long long base, long long exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  unsigned long long result = 1, factor = (unsigned long long)base;
  for (unsigned long long rest = (unsigned long long)exponent; rest; rest >>= 1, factor *= factor)
    result *= rest & 1 ? factor : 1;
  return (long long)result;
}

/* Threefry-2x32 with 13 rounds (Salmon et al., 2011) on the counter (a, b), which may be vectors.
 */
#define TRM_ROUND(a, b, r) ((a) += (b), (b) = ((b) << (r) | (b) >> (32 - (r))) ^ (a))
#define TRM_ROUNDS(a, b, q, r, s, t) \
  (TRM_ROUND(a, b, q), TRM_ROUND(a, b, r), TRM_ROUND(a, b, s), TRM_ROUND(a, b, t))
#define TRM_THREEFRY(key0, key1, a, b)                                                       \
  ((a) += (key0), (b) += (key1), TRM_ROUNDS(a, b, 13, 15, 26, 6), (a) += (key1),             \
   (b) += ((key0) ^ (key1) ^ 0x1bd11bdaU) + 1, TRM_ROUNDS(a, b, 17, 29, 16, 24),             \
   (a) += (key0) ^ (key1) ^ 0x1bd11bdaU, (b) += (key0) + 2, TRM_ROUNDS(a, b, 13, 15, 26, 6), \
   (a) += (key0), (b) += (key1) + 3)

/* Its first word, on the counter (n, 0). The last round only adds the two. */
TRM_INLINE unsigned trm_threefry(unsigned key0, unsigned key1, unsigned n) {
  unsigned b = 0;
  TRM_THREEFRY(key0, key1, n, b);
  return n + b;
}

#endif
