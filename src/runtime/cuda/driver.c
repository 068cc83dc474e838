/* Opening a GPU through libtremula_cuda, and queueing operations on it. */
#include <dlfcn.h>
#include <string.h>

#include "base/environment.h"
#include "runtime/cuda/device.h"
#include "runtime/kernel.h"

void trm_gpu_check(const char *message) {
  static const char no_memory[] = "out of memory";
  if (!message) return;
  trm_raise(strncmp(message, no_memory, sizeof no_memory - 1) ? TRM_SYSTEM : TRM_OUT_OF_MEMORY,
            "%s", message);
}

/* NVIDIA's libraries are never unloaded. */
static const trm_gpu_driver *load_driver(void) {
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

trm_device *trm_open_gpu(trm_arena *arena, int ordinal) {
  const char *tf32 = trm_environment("TREMULA_TF32", "1");
  TRM_REQUIRE(!strcmp(tf32, "0") || !strcmp(tf32, "1"), "TREMULA_TF32 is '%s', but must be 0 or 1",
              tf32);
  trm_gpu_device *device = TRM_NEW(arena, trm_gpu_device, 1);
  *device = (trm_gpu_device){{&trm_gpu_calls}, load_driver(), .allows_tf32 = *tf32 == '1'};
  trm_arena_defer(arena, close_device, device);
  const char *failure =
      device->driver->open(ordinal, &device->gpu, &device->architecture, &device->compiler);
  if (failure) trm_raise(TRM_UNSUPPORTED, "cannot use the device 'cuda:%d': %s", ordinal, failure);
  return &device->device;
}

static void copy(void *context, void *to, const void *from, size_t bytes) {
  TRM_GPU((trm_gpu_device *)context, copy, to, from, bytes);
}

void trm_queue_operation(trm_gpu_device *device, const trm_operation *op, void *const *buffers) {
  trm_gpu_call *call = op->device_call;
  void *pointers[TRM_MAX_ARGUMENTS] = {0};
  if (op->routine == &trm_gpu_product_routine)
    TRM_GPU(device, multiply, op->params, &call->handle, buffers);
  if (op->routine == &trm_gpu_convolution_routine)
    TRM_GPU(device, convolve, op->params, &call->handle, buffers);
  if (!call->blocks) return;
  if (op->routine == &trm_kernel_routine)
    trm_kernel_arguments(op,
                         &(trm_buffers){(const void *const *)buffers, buffers + op->input_count},
                         copy, device, pointers);
  else
    memcpy(pointers, buffers, (size_t)(op->input_count + op->output_count) * sizeof *buffers);
  TRM_GPU(device, launch, call->handle, call->blocks, pointers);
}

static void measure_product(const trm_operation *op, trm_work *work) {
  const trm_gpu_product *product = op->params;
  work->flops = 2 * (double)trm_type_elements(op->outputs[0]) * (double)product->k;
}

static void measure_convolution(const trm_operation *op, trm_work *work) {
  const trm_gpu_convolution *c = op->params;
  work->flops = 2.0 / c->sizes[TRM_GPU_WEIGHTS][0];
  for (int i = 0; i < c->rank + 2; i++)
    work->flops *= (double)c->sizes[TRM_GPU_WEIGHTS][i] * c->sizes[TRM_GPU_RESULT][i];
}

const trm_routine trm_gpu_product_routine = {"GpuProduct", .measure = measure_product};
const trm_routine trm_gpu_convolution_routine = {"GpuConvolution", .measure = measure_convolution};
