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

enum { TRM_BLOCK = 256, TRM_WARP = 32 };

#ifdef __CUDA_ARCH__
/* The GPU converts narrow floats in one instruction. */
#define TRM_CONVERT(name, instruction, To, to, From, from) \
  TRM_INLINE To trm_gpu_##name(From x) {                   \
    To y;                                                  \
    asm(instruction " %0, %1;" : "=" to(y) : from(x));     \
    return y;                                              \
  }
TRM_CONVERT(from_float16, "cvt.f32.f16", f32, "f", u16, "h")
TRM_CONVERT(to_float16, "cvt.rn.f16.f32", u16, "h", f32, "f")
TRM_CONVERT(to_bfloat16, "cvt.rn.bf16.f32", u16, "h", f32, "f")
#define trm_from_float16 trm_gpu_from_float16
#define trm_to_float16 trm_gpu_to_float16
#define trm_to_bfloat16 trm_gpu_to_bfloat16
#define trm_round_float16(x) trm_from_float16(trm_to_float16(x))
#define trm_round_bfloat16(x) trm_from_bfloat16(trm_to_bfloat16(x))
#endif

/* One instruction loads or stores it. */
template <class T>
struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) trm_vector {
  T at[4];
};

/* Stands in for a pointer, with one element at every index. */
template <class T>
struct trm_element {
  T &value;
  T &operator[](i64) const { return value; }
};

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
TRM_FUNCTION(erfinv)
TRM_FUNCTION(lgamma)
TRM_FUNCTION(exp2)
TRM_FUNCTION(log2)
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

#define TRM_FUNCTION_OF_TWO(name)                                      \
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

/* A word for each thread of the block. A kernel has only this one array, however often it asks. */
TRM_INLINE void *trm_shared() {
  __shared__ u64 words[TRM_BLOCK];
  return words;
}

/* Shows each thread the values of its lanes, which lie `stride` apart. All threads must call it. */
template <int lanes, int stride, class T>
TRM_INLINE const T *trm_publish(T x) {
  T *values = (T *)trm_shared();
  __syncthreads();
  values[threadIdx.x] = x;
  __syncthreads();
  return values + threadIdx.x - threadIdx.x / stride % lanes * stride;
}

/* Combines the values of such lanes, first within each warp, and gives each the same result. */
template <int lanes, int stride, class T, class F>
TRM_INLINE T trm_join(T x, F combine) {
  const int in_warp = lanes * stride <= TRM_WARP ? lanes : TRM_WARP / stride;
  for (int half = in_warp / 2; half; half /= 2) {
    T other = (T)__shfl_xor_sync(~0U, +x, half * stride);
    x = threadIdx.x / stride & half ? combine(other, x) : combine(x, other);
  }
  if (in_warp == lanes) return x;
  const T *values = trm_publish<lanes, stride>(x);
  x = values[0];
  for (int lane = in_warp; lane < lanes; lane += in_warp) x = combine(x, values[lane * stride]);
  return x;
}

template <class T>
TRM_INLINE void trm_fill(trm_arguments arguments, u64 count) {
  const T *value = arguments[0];
  T *out = arguments[1];
  if (trm_thread() < count) out[trm_thread()] = *value;
}

/* Each lane takes a part of its line. It first totals that, for the later lanes to start from. */
template <class T, class Sum, int lanes, int stride, class F>
TRM_INLINE void trm_scan(trm_arguments arguments, u64 lines, u64 length, u64 inner, F combine) {
  const T *in = arguments[0];
  T *out = arguments[1];
  const u64 thread = trm_thread(), lane = thread / stride % lanes,
            line = thread / (lanes * stride) * stride + thread % stride;
  const u64 start = line / inner * length * inner + line % inner,
            part = (length + lanes - 1) / lanes, first = lane * part;
  const u64 end = line >= lines ? 0 : first + part < length ? first + part : length;
  Sum total = 0;
  if (lanes > 1) {
    for (u64 i = first; i < end; i++)
      total = i > first ? combine(total, in[start + i * inner]) : in[start + i * inner];
    const Sum *totals = trm_publish<lanes, stride>(total);
    for (u64 i = 0; i < lane; i++) total = i ? combine(total, totals[i * stride]) : totals[0];
  }
  for (u64 i = first; i < end; i++)
    out[start + i * inner] = total =
        i ? combine(total, in[start + i * inner]) : in[start + i * inner];
}

/* See backend/cuda/cuda.h. An index's new place follows from how many of each run come before it.
 * NaN is the largest key, and equal keys keep their order. */
template <class T, int runs>
TRM_INLINE void trm_merge(trm_arguments arguments, u64 count, u64 length, u64 run_length,
                          int direction) {
  const u64 thread = trm_thread(), at = thread % length, line = thread - at;
  if (thread >= count) return;
  const T *keys = (const T *)arguments[0] + line;
  const i64 *order = (const i64 *)arguments[1] + line, own = order[at];
  const T key = keys[own];
  const u64 first = at - at % (runs * run_length);
  u64 place = first + at % run_length;
  for (u64 run = first; run < first + runs * run_length && run < length; run += run_length) {
    u64 low = run, high = at - run < run_length       ? run
                          : run + run_length < length ? run + run_length
                                                      : length;
    while (low < high) {
      const u64 middle = (low + high) / 2;
      const i64 index = order[middle];
      const T other = keys[index];
      const int sign = (key < other) - (other < key) + (other != other) - (key != key);
      if (sign ? sign != direction : index < own)
        low = middle + 1;
      else
        high = middle;
    }
    place += low - run;
  }
  ((i64 *)arguments[2])[line + place] = own;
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
