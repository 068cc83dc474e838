/* Compiling a library's variants, and writing its folder. */
#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <stdio.h>

#include "backend/cache.h"
#include "base/folders.h"
#include "export/export.h"
#include "runtime/standalone/weights_file.h"
#include "runtime/variables.h"

#define FORMAT(...) trm_format(trm_scratch(), __VA_ARGS__)

enum { WIDEST_LANES = 16, LONGEST_NAME = 64 };

extern const trm_isa trm_portable_isa;
extern const trm_integer_isa trm_portable_integers;

static void check_name(const char *name) {
  size_t length = strspn(name, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_");
  TRM_REQUIRE(isalpha((unsigned char)*name) && !name[length] && length <= LONGEST_NAME &&
                  strcmp(name, "trm") != 0 && strncmp(name, "trm_", 4) != 0,
              "'%s' cannot name a library: it must be a C identifier of at most %d characters that "
              "starts with a letter, and not with trm_",
              name, LONGEST_NAME);
}

/* An export would replace a project's CMakeLists.txt. */
static void check_folder(const char *folder) {
  TRM_REQUIRE(folder && *folder, "an export needs a folder");
  DIR *entries = opendir(folder);
  int count = 0;
  while (entries && readdir(entries)) count++;
  if (entries) closedir(entries);
  trm_text cmake = trm_read_file(FORMAT("%s/CMakeLists.txt", folder));
  TRM_REQUIRE(
      count <= 2 || !strncmp(trm_text_chars(&cmake), TRM_EXPORT_MARK, strlen(TRM_EXPORT_MARK)),
      "'%s' is neither empty nor an earlier export", folder);
}

trm_export *trm_start_library(const trm_export_options *options) {
  trm_arena *arena = trm_arena_child(trm_scratch());
  trm_export *e = TRM_NEW(arena, trm_export, 1);
  *e = (trm_export){arena,
                    *options,
                    {"export", &e->isa, &e->integers},
                    trm_portable_isa,
                    trm_portable_integers,
                    .kernels.arena = arena,
                    .recipes.arena = arena};
  if (!e->options.name) e->options.name = "model";
  check_name(e->options.name);
  check_folder(options->folder);
  e->isa.lanes = WIDEST_LANES;
  e->isa.panel_unit = 1;
  e->integers.small_bytes = e->integers.bytes;
  return e;
}

static void take_in(trm_export *e, const void *data, size_t bytes) {
  e->model_hash = trm_weights_checksum(e->model_hash, data, bytes);
}

static void hash_attribute(trm_export *e, const trm_attr *attr) {
  for (int i = 0; i < attr->count; i++) {
    if (attr->kind == TRM_ATTR_INTS) take_in(e, &attr->ints[i], sizeof *attr->ints);
    if (attr->kind == TRM_ATTR_FLOATS) take_in(e, &attr->floats[i], sizeof *attr->floats);
    if (attr->kind == TRM_ATTR_STRINGS) take_in(e, attr->strings[i], strlen(attr->strings[i]));
  }
}

/* What is computed, but not the variables' values, nor where the source was. */
static void hash_module(trm_export *e, const trm_module *module) {
  for (int i = 0; i < module->tensors.count; i++) {
    const trm_tensor *x = module->tensors.at[i];
    if (x->kind == TRM_TENSOR_CONSTANT && x->data) take_in(e, x->data, trm_type_bytes(&x->type));
  }
  for (int i = 0; i < module->ops.count; i++) {
    const trm_op *op = module->ops.at[i];
    take_in(e, op->def->name, strlen(op->def->name));
    for (int j = 0; j < op->inputs.count; j++)
      take_in(e, &(int){op->inputs.at[j] ? op->inputs.at[j]->id : TRM_NONE}, sizeof(int));
    for (int j = 0; j < op->attr_count; j++) hash_attribute(e, &op->attrs[j]);
  }
}

static void list_variables(trm_export *e, const trm_executable *executable) {
  trm_table names = {.arena = trm_scratch()};
  for (const trm_variable *x = executable->variables.at;
       x < executable->variables.at + executable->variables.count; x++) {
    const char *name = x->name ? x->name : "";
    while (trm_table_find(&names, name, strlen(name)) || !strcmp(name, "__metadata__"))
      name = trm_format(e->arena, "%s'", name);
    *trm_table_slot(&names, name, strlen(name)) = e;
    size_t bytes = trm_type_bytes(&x->type);
    void *copy = e->options.session || !x->first_value ? trm_alloc_pages(e->arena, bytes) : NULL;
    if (e->options.session)
      trm_propagate(trm_session_read_variable(e->options.session, x->id, 0, copy, bytes));
    TRM_PUSH(e->arena, e->tensors, (trm_stored){name, x->type, copy ? copy : x->first_value});
  }
}

static void free_session(void *session) { trm_session_free(session); }

void trm_add_library_variant(trm_export *e, trm_module *module) {
  const trm_session_options *given = e->options.compiling;
  TRM_REQUIRE(!given || (given->replicas <= 1 && given->transport.processes <= 1),
              "an exported library has one replica");
  trm_session *session = trm_session_new(given);
  trm_arena_defer(e->arena, free_session, session);
  trm_module_share(module, &session->arena);
  session->options.volatile_count = 0;
  trm_propagate(trm_compile_executable(session, module, &e->target, &e->kernels));
  TRM_REQUIRE(!session->executable.pause, "a program of two passes cannot be exported");
  if (!e->variants.count) {
    list_variables(e, &session->executable);
    trm_use_symbols(module->symbols);
    hash_module(e, module);
    trm_use_symbols(NULL);
  }
  TRM_PUSH(e->arena, e->variants, (trm_variant_image){session});
}

static void write_file(const trm_export *e, const char *name, const char *text) {
  char *path = FORMAT("%s/%s", e->options.folder, name);
  trm_make_folders(FORMAT("%.*s", (int)(strrchr(path, '/') - path), path), 0777);
  /* A file that is as it was keeps its date, so that it is not compiled again. */
  trm_text old = trm_read_file(path);
  if (!strcmp(trm_text_chars(&old), text)) return;
  FILE *file = fopen(path, "we");
  bool is_written = file && fputs(text, file) >= 0;
  if (!file || fclose(file) || !is_written)
    trm_raise(TRM_SYSTEM, "cannot write '%s': %s", path, strerror(errno));
}

void trm_finish_library(trm_export *e) {
  const trm_export_options *options = &e->options;
  int streams = trm_first_executable(e)->streams.count;
  TRM_REQUIRE(!options->transfers || options->transfer_count == streams,
              "the module has %d streams, not %d", streams, options->transfer_count);
  for (int i = 0; options->transfers && i < streams; i++)
    TRM_REQUIRE(options->transfers[i] > 0 && options->transfers[i] <= INT32_MAX,
                "stream %d has no valid number of transfers", i);
  for (int i = 0; i < e->variants.count; i++) trm_write_image(e, &e->variants.at[i]);
  size_t *bytes = TRM_NEW(trm_scratch(), size_t, e->tensors.count);
  void **data = TRM_NEW(trm_scratch(), void *, e->tensors.count);
  for (int i = 0; i < e->tensors.count; i++) {
    bytes[i] = trm_type_bytes(&e->tensors.at[i].type);
    data[i] = (void *)e->tensors.at[i].data;
  }
  write_file(e, "CMakeLists.txt", trm_library_cmake(e));
  write_file(e, FORMAT("include/%s.h", options->name), trm_library_header(e));
  write_file(e, "src/model.c", trm_library_source(e));
  write_file(e, "src/kernels.c", trm_library_kernels(e));
  for (const trm_embedded *each = trm_runtime_sources; each->path; each++)
    write_file(e, FORMAT("runtime/%s", each->path), each->text);
  trm_write_weights_file(&(trm_weights_layout){trm_weights_header(e), bytes, e->tensors.count},
                         FORMAT("%s/%s.safetensors", options->folder, options->name), data);
}

trm_status trm_module_export(trm_module *module, const trm_export_options *options) {
  TRM_ENTER();
  TRM_REQUIRE(!module->symbols, "a module with symbolic sizes cannot be exported");
  trm_export *e = trm_start_library(options);
  trm_add_library_variant(e, module);
  trm_finish_library(e);
  return TRM_LEAVE();
}
