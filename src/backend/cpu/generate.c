/* Printing all kernels, each distinct one once, and loading them. */
#include <dlfcn.h>
#include <string.h>

#include "backend/cpu/cpu.h"
#include "backend/cpu/toolchain.h"
#include "base/table.h"

/* A run of the compiler costs as much as a few kernels do. */
enum { KERNELS_PER_FILE = 4 };

static const char prelude[] = {
#include "prelude.inc"
};

typedef struct {
  const char *body;
  TRM_VEC(trm_kernel *) users;
} function;

typedef TRM_VEC(function *) functions;

static bool only_stores_its_head(const trm_kernel *kernel) {
  return kernel->head && kernel->steps.count == 2 && !kernel->steps.at[1].base;
}

static functions print_kernels(trm_module *module) {
  functions all = {0};
  trm_table known = {.arena = trm_scratch()};
  const int *uses = trm_count_uses(module);
  for (int i = 0; i < module->ops.count; i++) {
    const trm_op *op = module->ops.at[i];
    trm_kernel *kernel = trm_kernel_of(op);
    if (kernel) kernel->def.routine = &trm_cpu_kernel_routine;
    bool is_used = false;
    for (int j = 0; j < op->outputs.count; j++) is_used |= uses[op->outputs.at[j]->id] > 0;
    if (!kernel || !is_used || only_stores_its_head(kernel)) continue;
    trm_text body = {.arena = trm_scratch()};
    trm_print_kernel_code(&body, kernel, &module->arena);
    function **slot = (function **)trm_table_slot(&known, body.chars, body.length);
    if (!*slot) {
      *slot = TRM_NEW(trm_scratch(), function, 1);
      (*slot)->body = body.chars;
      TRM_PUSH(trm_scratch(), all, *slot);
    }
    TRM_PUSH(trm_scratch(), (*slot)->users, kernel);
  }
  return all;
}

const char *trm_cpu_prelude(void) { return prelude; }

static void export_function(trm_kernel_texts *all, const function *f) {
  int index = 0;
  while (index < all->bodies.count && strcmp(all->bodies.at[index], f->body) != 0) index++;
  if (index == all->bodies.count)
    TRM_PUSH(all->arena, all->bodies, trm_copy_string(all->arena, f->body));
  for (int i = 0; i < f->users.count; i++)
    f->users.at[i]->code = (trm_code_fn *)(uintptr_t)(index + 1);
}

void trm_generate_code(trm_program *program) {
  functions all = print_kernels(program->module);
  for (int i = 0; program->exported_kernels && i < all.count; i++)
    export_function(program->exported_kernels, all.at[i]);
  if (!all.count || program->exported_kernels) return;
  const trm_session_options *options = program->options;
  trm_build build = {.cache_dir = options->cache_dir,
                     .prelude = prelude,
                     .kernels_per_file = KERNELS_PER_FILE,
                     .most_files = program->threads};
  for (int i = 0; i < all.count; i++) trm_add_kernel(&build, "", all.at[i]->body);
  trm_report_progress(program, 40);
  if (options->on_source) options->on_source(options->context, trm_whole_source(&build));
  void **handles = trm_load_libraries(program->arena, &build);
  for (int i = 0; i < all.count; i++) {
    void *library = handles[build.kernels.at[i].library];
    void *code = library ? dlsym(library, build.kernels.at[i].name) : NULL;
    TRM_ASSERT(code || !library);
    for (int j = 0; j < all.at[i]->users.count; j++) {
      all.at[i]->users.at[j]->code = (trm_code_fn *)code;
      if (!code) trm_interpret_instead(all.at[i]->users.at[j], &program->module->arena);
    }
  }
  trm_report_progress(program, 90);
}

void trm_give_scratch(trm_program *program) {
  for (int i = 0; i < program->module->ops.count; i++) {
    trm_op *op = program->module->ops.at[i];
    if (op->def->routine && op->def->routine->needs_scratch)
      trm_op_add_output(op, &(trm_type){TRM_UINT8, 1, {0}});
  }
}
