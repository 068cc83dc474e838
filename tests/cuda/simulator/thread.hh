// What CUDA C++ gives a kernel, for the host's compiler.
extern "C" {
void (*simulated_barrier)();
unsigned (*simulated_position)(int of_block);
void *memcpy(void *, const void *, unsigned long);
#define UNARY(name)    \
  double name(double); \
  float name##f(float);
#define BINARY(name)           \
  double name(double, double); \
  float name##f(float, float);
// clang-format off
UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(rint) UNARY(trunc) UNARY(sqrt) UNARY(exp) UNARY(log)
UNARY(tanh) UNARY(erf) UNARY(expm1) UNARY(log1p) UNARY(erfc) UNARY(sin) UNARY(cos) UNARY(tan)
UNARY(asin) UNARY(acos) UNARY(atan) UNARY(sinh) UNARY(cosh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
UNARY(lgamma) UNARY(exp2) UNARY(log2) BINARY(fmod) BINARY(pow) BINARY(atan2)
float fmaf(float, float, float);
// clang-format on
}

/* The C library lacks these. Newton's method nears the root from below, in small steps at worst. */
inline double erfinv(double x) {
  double t = fabs(x), y = 0;
  if (!(t < 1)) return x * (t == 1 ? __builtin_inf() : __builtin_nan(""));
  for (int i = 0; i < 60; i++)
    y += (t < 0.5 ? t - erf(y) : erfc(y) - (1 - t)) * exp(y * y) * 0.886226925452758;
  return __builtin_copysign(y, x);
}

inline float erfinvf(float x) { return (float)erfinv(x); }

struct position {
  unsigned x;
};

#define threadIdx (position{simulated_position(0)})
#define blockIdx (position{simulated_position(1)})
#define __global__
#define __grid_constant__ &
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static thread_local
#define __syncthreads() simulated_barrier()

template <class T>
T __shfl_xor_sync(unsigned, T x, int mask) {
  __shared__ T values[256];
  __syncthreads();
  values[threadIdx.x] = x;
  __syncthreads();
  return values[threadIdx.x ^ (mask & 31)];
}
