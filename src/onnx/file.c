/* Mapping a model's files, and keeping external data inside its folder. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/mapped.h"
#include "onnx/model.h"

static void close_file(void *descriptor) { close(*(int *)descriptor); }

static _Noreturn void fail(void) { trm_raise(TRM_SYSTEM, "cannot be read: %s", strerror(errno)); }

static trm_span *map_file(trm_arena *arena, const char *path) {
  trm_span *file = TRM_NEW(arena, trm_span, 1);
  trm_arena mark = *trm_scratch();
  int *descriptor = TRM_NEW(trm_scratch(), int, 1);
  /* Opening a named pipe would otherwise wait for a writer. */
  *descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (*descriptor < 0) fail();
  trm_arena_defer(trm_scratch(), close_file, descriptor);
  struct stat facts;
  if (fstat(*descriptor, &facts)) fail();
  TRM_REQUIRE(S_ISREG(facts.st_mode), "is not a regular file");
  *file = (trm_span){(const uint8_t *)"", (size_t)facts.st_size};
  if (file->size) file->at = trm_map_file(arena, *descriptor, file->size);
  if (!file->at) fail();
  trm_arena_rewind(trm_scratch(), mark);
  return file;
}

char *trm_onnx_real_path(trm_arena *arena, const char *path) {
  char resolved[PATH_MAX];
  if (!realpath(path, resolved)) fail();
  return trm_copy_string(arena, resolved);
}

static const char *parent_of(trm_arena *arena, const char *path) {
  const char *slash = strrchr(path, '/');
  return slash ? trm_format(arena, "%.*s", TRM_MAX((int)(slash - path), 1), path) : ".";
}

trm_span trm_onnx_map_model(trm_onnx_model *model) {
  trm_arena *arena = &model->arena;
  trm_span file = *map_file(arena, model->path);
  model->folder = trm_onnx_real_path(arena, parent_of(arena, model->path));
  model->real_folder = parent_of(arena, trm_onnx_real_path(arena, model->path));
  return file;
}

static bool lies_under(const char *path, const char *folder) {
  size_t length = strlen(folder);
  return !strncmp(path, folder, length) && (length == 1 || path[length] == '/');
}

static bool climbs(const char *location) {
  return strstr(trm_format(trm_scratch(), "/%s/", location), "/../");
}

/* A link may lead elsewhere in the folder, or to a file that lies beside the model's real one:
 * download caches keep both as links into one store. */
static const char *resolve(const trm_onnx_model *model, const char *location) {
  trm_arena *scratch = trm_scratch();
  TRM_REQUIRE(model->folder, "cannot be found, since the model came as bytes with no folder");
  bool is_absolute = *location == '/';
  TRM_REQUIRE(!climbs(location), "is outside the model's folder");
  const char *path = trm_onnx_real_path(
      scratch, is_absolute ? location : trm_format(scratch, "%s/%s", model->folder, location));
  bool is_beside =
      !is_absolute && model->real_folder && !strcmp(parent_of(scratch, path), model->real_folder);
  TRM_REQUIRE(is_beside || lies_under(path, model->folder), "is outside the model's folder");
  return path;
}

trm_span trm_onnx_map_external(trm_onnx_model *model, const char *location) {
  void **slot = trm_table_slot(&model->files, location, strlen(location));
  if (!*slot) *slot = map_file(&model->arena, resolve(model, location));
  return *(trm_span *)*slot;
}
