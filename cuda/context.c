/* Choosing a GPU, and making it current. This goes through the driver's contexts, since restoring
 * a device with cudaSetDevice would start one that the caller may never have used. */
#include "gpu.h"

#define DRIVER(call) GPU_CHECK(CUresult, describe, call)

enum { FIRST_OF_CUDA_13 = 13000, LEAST_MAJOR = 8 };

/* They are looked up, so that the library loads where there is no driver. */
static _Atomic(__typeof__(cuCtxGetCurrent) *) get_current;
static _Atomic(__typeof__(cuCtxSetCurrent) *) set_current;

static const char *describe(CUresult status) { return cudaGetErrorString((cudaError_t)status); }

static const char *look_up(const char *name, void **out) {
  CUDA(cudaGetDriverEntryPointByVersion(name, out, FIRST_OF_CUDA_13, cudaEnableDefault, NULL));
  return *out ? NULL : gpu_failure("the driver has no %s", name);
}

/* It is the one that the runtime and PyTorch use, and stays for the life of the process. */
static const char *find_primary_context(int ordinal, CUcontext *out) {
  void *get_device, *retain, *get, *set;
  TRY(look_up("cuDeviceGet", &get_device));
  TRY(look_up("cuDevicePrimaryCtxRetain", &retain));
  TRY(look_up("cuCtxGetCurrent", &get));
  TRY(look_up("cuCtxSetCurrent", &set));
  get_current = (__typeof__(cuCtxGetCurrent) *)get;
  set_current = (__typeof__(cuCtxSetCurrent) *)set;
  CUdevice device;
  DRIVER(((__typeof__(cuDeviceGet) *)get_device)(&device, ordinal));
  DRIVER(((__typeof__(cuDevicePrimaryCtxRetain) *)retain)(out, device));
  return NULL;
}

const char *gpu_choose(trm_gpu *gpu, int ordinal, bool wraps, int *out_architecture) {
  int version, count, major, minor;
  CUDA(cudaDriverGetVersion(&version));
  if (!version) return "no NVIDIA driver is installed";
  if (version < FIRST_OF_CUDA_13)
    return gpu_failure("the driver is for CUDA %d.%d, and must be for 13 or later", version / 1000,
                       version % 1000 / 10);
  CUDA(cudaGetDeviceCount(&count));
  if (wraps) ordinal %= count;
  if (ordinal >= count) return gpu_failure("the machine has %d GPUs", count);
  CUDA(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, ordinal));
  CUDA(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, ordinal));
  if (major < LEAST_MAJOR)
    return gpu_failure("its compute capability is %d.%d, and must be 8.0 or more", major, minor);
  *out_architecture = 10 * major + minor;
  return find_primary_context(ordinal, &gpu->context);
}

const char *gpu_enter(trm_gpu *gpu) {
  CUcontext current;
  DRIVER(get_current(&current));
  if (current == gpu->context) return NULL;
  DRIVER(set_current(gpu->context));
  gpu->callers_context = current;
  gpu->has_entered = true;
  return NULL;
}

void gpu_leave(trm_gpu *gpu) {
  if (gpu->has_entered) set_current(gpu->callers_context);
  gpu->has_entered = false;
}
