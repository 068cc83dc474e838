/* Opening a GPU through libtremula_cuda, and queueing operations on it. */
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "base/environment.h"
#include "base/text.h"
#include "runtime/cuda/device.h"
#include "runtime/kernel.h"

void trm_gpu_check(const char *message) {
  static const char no_memory[] = "out of memory";
  if (!message) return;
  trm_raise(strncmp(message, no_memory, sizeof no_memory - 1) ? TRM_SYSTEM : TRM_OUT_OF_MEMORY,
            "%s", message);
}

static char packages[PATH_MAX];

void trm_use_nvidia_packages(const char *folder) {
  snprintf(packages, sizeof packages, "%s", folder);
}

/* NVIDIA's libraries are never unloaded. The loader looks only for those that are not yet there. */
static const trm_gpu_driver *load_driver(void) {
  static const char *const needed[] = {"cu13/lib/libcudart.so.13", "cu13/lib/libnvrtc.so.13",
                                       "cu13/lib/libcublasLt.so.13", "cudnn/lib/libcudnn.so.9"};
  for (int i = 0; *packages && i < TRM_COUNT(needed); i++)
    dlopen(trm_format(trm_scratch(), "%s/%s", packages, needed[i]), RTLD_LAZY | RTLD_NODELETE);
  void *library = dlopen("libtremula_cuda.so", RTLD_NOW | RTLD_NODELETE);
  const trm_gpu_driver *driver = library ? dlsym(library, "trm_cuda_driver") : NULL;
  if (!driver)
    trm_raise(
        TRM_UNSUPPORTED,
        "the device 'cuda' needs a Tremula that was built with the CUDA toolkit and cuDNN, and "
        "their libraries (%s)",
        dlerror());
  if (strcmp(driver->release, TRM_VERSION) != 0)
    trm_raise(TRM_UNSUPPORTED, "libtremula_cuda is of release %s, not " TRM_VERSION,
              driver->release);
  return driver;
}

static void close_device(void *resource) {
  const trm_gpu_device *device = resource;
  if (device->gpu) device->driver->close(device->gpu);
}

static bool is_on(const char *variable) {
  const char *value = trm_environment(variable, "1");
  TRM_REQUIRE(!strcmp(value, "0") || !strcmp(value, "1"), "%s is '%s', but must be 0 or 1",
              variable, value);
  return *value == '1';
}

trm_device *trm_open_gpu(trm_arena *arena, int ordinal, bool wraps) {
  trm_gpu_device *device = TRM_NEW(arena, trm_gpu_device, 1);
  *device = (trm_gpu_device){{&trm_gpu_calls},
                             load_driver(),
                             .allows_tf32 = is_on("TREMULA_TF32"),
                             .must_repeat = is_on("TREMULA_DETERMINISTIC"),
                             .uses_graphs = is_on("TREMULA_CUDA_GRAPHS")};
  trm_arena_defer(arena, close_device, device);
  const char *failure = device->driver->open(ordinal, wraps, &device->gpu, &device->facts);
  if (failure)
    trm_raise(TRM_UNSUPPORTED, "cannot use the device 'cuda%s': %s",
              wraps ? "" : trm_format(trm_scratch(), ":%d", ordinal), failure);
  return &device->device;
}

static void leave(void *device) {
  ((trm_gpu_device *)device)->driver->leave(((trm_gpu_device *)device)->gpu);
}

void trm_enter_gpu(trm_gpu_device *device) {
  TRM_GPU(device, enter);
  trm_arena_defer(trm_scratch(), leave, device);
}

static void copy(void *context, void *to, const void *from, size_t bytes) {
  TRM_GPU((trm_gpu_device *)context, copy, to, from, bytes);
}

void trm_queue_operation(trm_gpu_device *device, const trm_operation *op, void *const *buffers) {
  const trm_gpu_call *call = op->device_call;
  void *pointers[TRM_MAX_ARGUMENTS] = {0};
  if (op->routine == &trm_gpu_product_routine) TRM_GPU(device, multiply, op->params, buffers);
  if (op->routine == &trm_gpu_convolution_routine) TRM_GPU(device, convolve, op->params, buffers);
  if (!call->blocks) return;
  if (op->routine == &trm_kernel_routine)
    trm_kernel_arguments(op,
                         &(trm_buffers){(const void *const *)buffers, buffers + op->input_count},
                         copy, device, pointers);
  else
    memcpy(pointers, buffers, (size_t)(op->input_count + op->output_count) * sizeof *buffers);
  TRM_GPU(device, launch, call->kernel, call->blocks, pointers);
}

static void measure_product(const trm_operation *op, trm_work *work) {
  const trm_gpu_product *product = op->params;
  work->flops = 2 * (double)trm_type_elements(op->outputs[0]) * (double)product->k;
}

static void measure_convolution(const trm_operation *op, trm_work *work) {
  const trm_gpu_convolution *c = op->params;
  work->flops = 2.0 / (double)c->sizes[TRM_GPU_WEIGHTS][0];
  for (int i = 0; i < c->rank + 2; i++)
    work->flops *= (double)c->sizes[TRM_GPU_WEIGHTS][i] * (double)c->sizes[TRM_GPU_RESULT][i];
}

const trm_routine trm_gpu_product_routine = {"GpuProduct", .measure = measure_product};
const trm_routine trm_gpu_convolution_routine = {"GpuConvolution", .measure = measure_convolution};
