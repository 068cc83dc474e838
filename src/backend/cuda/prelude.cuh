/* The start of every generated CUDA file, after base/bits.h. */
typedef signed char i8, loose_i8;
typedef short i16, loose_i16;
typedef int i32, loose_i32;
typedef long long i64, loose_i64;
typedef unsigned char u8, loose_u8;
typedef unsigned short u16, loose_u16;
typedef unsigned u32, loose_u32;
typedef unsigned long long u64, loose_u64;
typedef float f32, loose_f32;
typedef double f64, loose_f64;

enum { TRM_BLOCK = 256 };

template <int count>
struct trm_pointers {
  void *at[count];
};

/* Turns into whichever pointer a kernel declares. */
struct trm_pointer {
  void *address;
  template <class T>
  operator T *() const {
    return (T *)address;
  }
};

struct trm_arguments {
  void *const *at;
  trm_pointer operator[](int index) const { return {at[index]}; }
};

#define TRM_KERNEL(name, count)                                     \
  static __forceinline__ void name##_body(trm_arguments arguments); \
  extern "C" __global__ void __launch_bounds__(TRM_BLOCK)           \
      name(trm_pointers<count> const __grid_constant__ pointers) {  \
    name##_body({pointers.at});                                     \
  }                                                                 \
  static __forceinline__ void name##_body(trm_arguments arguments)

template <class To, class From>
TRM_INLINE To trm_pun(From x) {
  To y;
  memcpy(&y, &x, sizeof y);
  return y;
}

#define TRM_PUN(from, to, x) trm_pun<to>((from)(x))
#define trm_fma fmaf

#define TRM_FUNCTION(name)                                   \
  TRM_INLINE f32 trm_##name##f(f32 x) { return name##f(x); } \
  TRM_INLINE f64 trm_##name(f64 x) { return name(x); }
TRM_FUNCTION(exp)
TRM_FUNCTION(log)
TRM_FUNCTION(tanh)
TRM_FUNCTION(erf)
TRM_FUNCTION(erfc)
TRM_FUNCTION(expm1)
TRM_FUNCTION(log1p)
TRM_FUNCTION(sin)
TRM_FUNCTION(cos)
TRM_FUNCTION(tan)
TRM_FUNCTION(asin)
TRM_FUNCTION(acos)
TRM_FUNCTION(atan)
TRM_FUNCTION(sinh)
TRM_FUNCTION(cosh)
TRM_FUNCTION(asinh)
TRM_FUNCTION(acosh)
TRM_FUNCTION(atanh)

#define TRM_FUNCTION_OF_TWO(name) \
  TRM_INLINE f32 trm_##name##f(f32 x, f32 y) { return name##f(x, y); } \
  TRM_INLINE f64 trm_##name(f64 x, f64 y) { return name(x, y); }
TRM_FUNCTION_OF_TWO(fmod)
TRM_FUNCTION_OF_TWO(pow)
TRM_FUNCTION_OF_TWO(atan2)

TRM_INLINE f64 trm_sigmoid(f64 x) { return 1 / (1 + exp(-x)); }

TRM_INLINE f32 trm_sigmoidf(f32 x) {
  f32 e = expf(-fabsf(x));
  return (x < 0 ? e : 1) / (1 + e);
}

TRM_INLINE u64 trm_thread() { return (u64)blockIdx.x * TRM_BLOCK + threadIdx.x; }

/* Combines the values of threads that lie `stride` apart, and gives each the same result. Every
 * thread of the block must call it. */
template <int lanes, int stride, class T, class F>
TRM_INLINE T trm_join(T x, F combine) {
  const int own = threadIdx.x, lane = own / stride % lanes;
  if (lanes * stride <= 32) {
    for (int half = lanes / 2; half; half /= 2) {
      T other = (T)__shfl_xor_sync(~0U, +x, half * stride);
      x = lane & half ? combine(other, x) : combine(x, other);
    }
    return x;
  }
  __shared__ T values[TRM_BLOCK];
  __syncthreads();
  values[own] = x;
  for (int half = lanes / 2; half; half /= 2) {
    __syncthreads();
    if (lane < half) values[own] = combine(values[own], values[own + half * stride]);
  }
  __syncthreads();
  return values[own - lane * stride];
}

template <class T>
TRM_INLINE void trm_fill(trm_arguments arguments, u64 count) {
  const T *value = arguments[0];
  T *out = arguments[1];
  if (trm_thread() < count) out[trm_thread()] = *value;
}

/* A thread for each line. */
template <class T, class Sum, class F>
TRM_INLINE void trm_scan(trm_arguments arguments, u64 outer, u64 length, u64 inner, F combine) {
  const T *in = arguments[0];
  T *out = arguments[1];
  u64 line = trm_thread(), at = line / inner * length * inner + line % inner;
  Sum total = 0;
  for (u64 i = 0; line < outer * inner && i < length; i++, at += inner)
    out[at] = total = i ? combine(total, in[at]) : in[at];
}

/* A block for each part of `length` elements. See ops/primitive/range.h. */
template <class T, class Wide, class F>
TRM_INLINE void trm_find_outside(trm_arguments arguments, i64 count, i64 length, F allows) {
  const T *in = arguments[0];
  i64 *out = arguments[1];
  const i64 nowhere = ~0ULL >> 1, part = blockIdx.x;
  i64 first = nowhere;
  for (i64 i = part * length + threadIdx.x; i < (part + 1) * length && i < count; i += TRM_BLOCK)
    if (!allows((Wide)in[i]) && i < first) first = i;
  first = trm_join<TRM_BLOCK, 1>(first, [](i64 x, i64 y) -> i64 { return x < y ? x : y; });
  if (threadIdx.x) return;
  out[2 * part] = first;
  out[2 * part + 1] = first == nowhere ? 0 : trm_pun<i64>((Wide)in[first]);
}
