/* Printing each distinct kernel once, and compiling the files in parallel. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cache.h"
#include "backend/cuda/cuda.h"
#include "backend/fusion/kernel.h"
#include "base/pool.h"
#include "base/table.h"

enum { KERNELS_PER_FILE = 8 };

static const char prelude[] = {
#include "cuda_prelude.inc"
};

typedef struct {
  const char *body;
  int pointers;
  TRM_VEC(trm_gpu_call *) users;
} function;

typedef TRM_VEC(function *) functions;

typedef struct {
  const trm_device *device;
  const char *source;
  trm_cache_entry entry;
  trm_text code;
  char *compiled, failure[1024];
} unit;

static int pointer_count(const trm_op *op) {
  const trm_kernel *kernel = trm_kernel_of(op);
  int count = kernel ? 0 : op->inputs.count + op->outputs.count;
  for (int i = 0; kernel && i < kernel->steps.count; i++)
    count += trm_is_access(&kernel->steps.at[i]);
  return count;
}

/* CUDA has C's functions under their plain names. */
static void drop_builtin_prefixes(char *code) {
  static const char prefix[] = "__builtin_";
  for (char *at = code; (at = strstr(at, prefix));) memset(at, ' ', sizeof prefix - 1);
}

static void print_kernels(const trm_graph *graph, trm_device *device, trm_table *known,
                          functions *all) {
  for (int i = 0; i < graph->ops.count; i++) {
    const trm_op *op = graph->ops.at[i];
    for (int j = 0; j < TRM_COUNT(op->bodies) && op->bodies[j]; j++)
      print_kernels(op->bodies[j], device, known, all);
    trm_text body = {.arena = trm_scratch()};
    int64_t blocks = trm_ceil_div(trm_print_gpu_kernel(&body, op), TRM_GPU_BLOCK);
    if (!blocks) continue;
    if (blocks > INT32_MAX)
      trm_raise(TRM_UNSUPPORTED, "%s is too large for a GPU",
                trm_show(&op->outputs.at[0]->type).text);
    device->calls[op->id].blocks = (unsigned)blocks;
    drop_builtin_prefixes(body.chars);
    function **slot = (function **)trm_table_slot(known, body.chars, body.length);
    if (!*slot) {
      *slot = trm_copy(trm_scratch(), &(function){body.chars, pointer_count(op)}, sizeof(function));
      TRM_PUSH(trm_scratch(), *all, *slot);
    }
    TRM_PUSH(trm_scratch(), (*slot)->users, &device->calls[op->id]);
  }
}

static void compile_unit(const void *context, int64_t index, int thread) {
  (void)thread;
  unit *u = (unit *)context + index;
  if (u->code.length) return;
  const char *failure =
      u->device->driver->compile(u->source, u->device->architecture, &u->compiled, &u->code.length);
  u->code.chars = u->compiled;
  if (failure) snprintf(u->failure, sizeof u->failure, "%s", failure);
}

static void free_compiled(void *u) { free(((unit *)u)->compiled); }

void trm_generate_gpu_code(trm_program *program) {
  trm_device *device = program->device;
  const trm_session_options *options = program->options;
  functions all = {0};
  device->calls = TRM_NEW(program->arena, trm_gpu_call, program->module->ops.count);
  print_kernels(trm_program_main(program), device, &(trm_table){.arena = trm_scratch()}, &all);
  int count = TRM_MIN((all.count + KERNELS_PER_FILE - 1) / KERNELS_PER_FILE, program->threads);
  unit *units = TRM_NEW(trm_scratch(), unit, count);
  trm_report_progress(program, 40);
  for (int file = 0; file < count; file++) {
    trm_text text = {.arena = trm_scratch()};
    trm_append(&text, "%s", prelude);
    for (int i = file; i < all.count; i += count)
      trm_append(&text, "\nTRM_KERNEL(kernel%d, %d) %s", i, all.at[i]->pointers, all.at[i]->body);
    if (options->on_source) options->on_source(options->context, text.chars);
    const char *recipe = trm_format(trm_scratch(), "Tremula " TRM_VERSION " NVRTC %d sm_%d\n%s",
                                    device->compiler, device->architecture, text.chars);
    units[file] = (unit){device, text.chars, trm_cache_entry_for(options->cache_dir, recipe)};
    units[file].code = trm_cache_read(&units[file].entry);
    trm_arena_defer(trm_scratch(), free_compiled, &units[file]);
  }
  trm_parallel(program->threads, count, compile_unit, units);
  for (int file = 0; file < count; file++) {
    const unit *u = &units[file];
    void *library, *kernel;
    trm_gpu_check(*u->failure ? u->failure : NULL);
    if (u->compiled) trm_cache_write(&u->entry, u->code.chars, u->code.length);
    TRM_GPU(device, load, u->code.chars, u->code.length, &library);
    for (int i = file; i < all.count; i += count) {
      trm_gpu_check(
          device->driver->find_kernel(library, trm_format(trm_scratch(), "kernel%d", i), &kernel));
      for (int j = 0; j < all.at[i]->users.count; j++) all.at[i]->users.at[j]->handle = kernel;
    }
  }
  trm_report_progress(program, 90);
}
