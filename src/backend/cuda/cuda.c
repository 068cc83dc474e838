#include "backend/cuda/cuda.h"

#include <dlfcn.h>
#include <string.h>

#include "backend/fusion/kernel.h"
#include "base/environment.h"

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
  const trm_device *device = resource;
  if (device->gpu) device->driver->close(device->gpu);
}

void trm_open_gpu(trm_program *program, int ordinal) {
  const char *tf32 = trm_environment("TREMULA_TF32", "1");
  TRM_REQUIRE(!strcmp(tf32, "0") || !strcmp(tf32, "1"), "TREMULA_TF32 is '%s', but must be 0 or 1",
              tf32);
  trm_device *device = TRM_NEW(program->arena, trm_device, 1);
  *device = (trm_device){load_driver(), .allows_tf32 = *tf32 == '1'};
  trm_arena_defer(program->arena, close_device, device);
  const char *failure =
      device->driver->open(ordinal, &device->gpu, &device->architecture, &device->compiler);
  if (failure) trm_raise(TRM_UNSUPPORTED, "cannot use the device 'cuda:%d': %s", ordinal, failure);
  program->device = device;
}

bool trm_runs_on_gpu(const trm_device *device, const trm_op *op) {
  return device->calls[op->id].blocks || op->def == &trm_gpu_product_def ||
         op->def == &trm_gpu_convolution_def || (op->def == &trm_border_def && !op->inputs.count);
}

static void copy(void *context, void *to, const void *from, size_t bytes) {
  TRM_GPU((trm_device *)context, copy, to, from, bytes);
}

void trm_queue_op(trm_device *device, const trm_op *op, void *const *buffers) {
  trm_gpu_call *call = &device->calls[op->id];
  void *pointers[TRM_MAX_ARGUMENTS] = {0};
  if (op->def == &trm_gpu_product_def)
    TRM_GPU(device, multiply, op->params, &call->handle, buffers);
  if (op->def == &trm_gpu_convolution_def)
    TRM_GPU(device, convolve, op->params, &call->handle, buffers);
  if (!call->blocks) return;
  if (trm_kernel_of(op))
    trm_kernel_arguments(op,
                         &(trm_buffers){(const void *const *)buffers, buffers + op->inputs.count},
                         copy, device, pointers);
  else
    memcpy(pointers, buffers, (size_t)(op->inputs.count + op->outputs.count) * sizeof *buffers);
  TRM_GPU(device, launch, call->handle, call->blocks, pointers);
}

static void describe(const trm_op *op, trm_work *work) {
  if (trm_kernel_of(op)) trm_describe_kernel(op, work);
  if (op->def == &trm_gpu_product_def) {
    const trm_gpu_product *product = op->params;
    work->flops = 2 * (double)trm_elements(op->outputs.at[0]) * (double)product->k;
  } else if (op->def == &trm_gpu_convolution_def) {
    const trm_gpu_convolution *c = op->params;
    work->flops = 2.0 / c->sizes[TRM_GPU_WEIGHTS][0];
    for (int i = 0; i < c->rank + 2; i++)
      work->flops *= (double)c->sizes[TRM_GPU_WEIGHTS][i] * c->sizes[TRM_GPU_RESULT][i];
  }
}

static void choose_layouts(trm_program *program) { trm_choose_layouts(program, &trm_gpu_rules); }
static void legalise(trm_program *program) { trm_legalise(program, &trm_gpu_rules); }

static const trm_pass passes[] = {
    {"layout", choose_layouts, true},
    {"simplify", trm_simplify},
    {"legalise", legalise, true},
    {"simplify", trm_simplify},
    {"bias", trm_absorb_biases},
    {"fuse", trm_form_kernels, true},
    {"hoist", trm_hoist},
    {"generate", trm_generate_gpu_code, true},
    {0},
};

const trm_backend trm_cuda_backend = {
    .name = "cuda", .passes = passes, .uses_threads = true, .describe = describe};
