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
  const trm_gpu_device *device;
  trm_library *library;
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

/* A library runs it, or it only sets memory aside. */
static bool needs_no_code(const trm_op *op) {
  return op->def == &trm_gpu_product_def || op->def == &trm_gpu_convolution_def ||
         (op->def == &trm_border_def && !op->inputs.count);
}

static void print_kernels(const trm_graph *graph, trm_program *program, trm_table *known,
                          functions *all) {
  for (int i = 0; i < graph->ops.count; i++) {
    const trm_op *op = graph->ops.at[i];
    for (int j = 0; j < TRM_COUNT(op->bodies) && op->bodies[j]; j++)
      print_kernels(op->bodies[j], program, known, all);
    trm_text body = {.arena = trm_scratch()};
    int64_t blocks = trm_ceil_div(trm_print_gpu_kernel(&body, op), TRM_GPU_BLOCK);
    if (!blocks && !needs_no_code(op)) continue;
    trm_gpu_call *call = program->device_calls[op->id] = TRM_NEW(program->arena, trm_gpu_call, 1);
    if (!blocks) continue;
    if (blocks > INT32_MAX)
      trm_raise(TRM_UNSUPPORTED, "%s is too large for a GPU",
                trm_show(&op->outputs.at[0]->type).text);
    call->blocks = (unsigned)blocks;
    drop_builtin_prefixes(body.chars);
    function **slot = (function **)trm_table_slot(known, body.chars, body.length);
    if (!*slot) {
      *slot = trm_copy(trm_scratch(), &(function){body.chars, pointer_count(op)}, sizeof(function));
      TRM_PUSH(trm_scratch(), *all, *slot);
    }
    TRM_PUSH(trm_scratch(), (*slot)->users, call);
  }
}

static void compile_unit(const void *context, int64_t index, int thread) {
  (void)thread;
  unit *u = (unit *)context + index;
  trm_library *library = u->library;
  if (!library->source) return;
  const char *failure = u->device->driver->compile(library->source, u->device->facts.architecture,
                                                   &u->compiled, &library->code.length);
  library->code.chars = u->compiled;
  if (failure) snprintf(u->failure, sizeof u->failure, "%s", failure);
}

static void free_compiled(void *u) { free(((unit *)u)->compiled); }

void trm_generate_gpu_code(trm_program *program) {
  trm_gpu_device *device = trm_gpu_of(program);
  const trm_session_options *options = program->options;
  functions all = {0};
  program->device_calls = TRM_NEW(program->arena, void *, program->module->ops.count);
  print_kernels(trm_program_main(program), program, &(trm_table){.arena = trm_scratch()}, &all);
  trm_build build = {
      .cache_dir = options->cache_dir,
      .compiler = trm_format(trm_scratch(), "Tremula " TRM_VERSION " %s", device->facts.compiler),
      .prelude = prelude,
      .kernels_per_file = KERNELS_PER_FILE,
      .most_files = program->threads};
  for (int i = 0; i < all.count; i++)
    trm_add_kernel(&build, trm_format(trm_scratch(), ", %d", all.at[i]->pointers), all.at[i]->body);
  trm_report_progress(program, 40);
  if (options->on_source && all.count)
    options->on_source(options->context, trm_whole_source(&build));
  trm_find_libraries(&build, true);
  int count = build.libraries.count;
  unit *units = TRM_NEW(trm_scratch(), unit, count);
  for (int i = 0; i < count; i++) {
    units[i] = (unit){device, &build.libraries.at[i]};
    trm_arena_defer(trm_scratch(), free_compiled, &units[i]);
  }
  trm_parallel(program->threads, count, compile_unit, units);
  trm_enter_gpu(device);
  void **loaded = TRM_NEW(trm_scratch(), void *, count);
  for (int i = 0; i < count; i++) {
    trm_gpu_check(*units[i].failure ? units[i].failure : NULL);
    TRM_GPU(device, load, units[i].library->code.chars, units[i].library->code.length, &loaded[i]);
  }
  trm_save_libraries(&build);
  for (int i = 0; i < all.count; i++) {
    void *kernel;
    trm_gpu_check(device->driver->find_kernel(loaded[build.kernels.at[i].library],
                                              build.kernels.at[i].name, &kernel));
    for (int j = 0; j < all.at[i]->users.count; j++) all.at[i]->users.at[j]->kernel = kernel;
  }
  trm_report_progress(program, 90);
}
