/* Taking a model's files as they are when it is opened, and keeping external data inside its
 * folder. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/mapped.h"
#include "onnx/model.h"

typedef struct trm_onnx_file {
  trm_bytes contents; /* NULL if it could not be read. */
  const char *path;
  struct stat facts;
} trm_onnx_file;

static void close_file(void *descriptor) { close(*(int *)descriptor); }

static _Noreturn void fail(void) { trm_raise(TRM_SYSTEM, "cannot be read: %s", strerror(errno)); }

static bool is_same_version(const struct stat *a, const struct stat *b) {
  return a->st_dev == b->st_dev && a->st_ino == b->st_ino && a->st_size == b->st_size &&
         a->st_mtim.tv_sec == b->st_mtim.tv_sec && a->st_mtim.tv_nsec == b->st_mtim.tv_nsec;
}

static trm_onnx_file *map_file(trm_onnx_model *model, const char *path) {
  trm_onnx_file *file = TRM_NEW(&model->arena, trm_onnx_file, 1);
  file->path = trm_copy_string(&model->arena, path);
  trm_arena mark = *trm_scratch();
  int *descriptor = TRM_NEW(trm_scratch(), int, 1);
  /* Opening a named pipe would otherwise wait for a writer. */
  *descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (*descriptor < 0) fail();
  trm_arena_defer(trm_scratch(), close_file, descriptor);
  if (fstat(*descriptor, &file->facts)) fail();
  TRM_REQUIRE(S_ISREG(file->facts.st_mode), "is not a regular file");
  size_t size = (size_t)file->facts.st_size;
  const void *data = size ? trm_map_file(&model->arena, *descriptor, size) : "";
  if (!data && errno != ENODATA) fail();
  struct stat after;
  if (fstat(*descriptor, &after)) fail();
  TRM_REQUIRE(data && is_same_version(&file->facts, &after), "changed while it was being read");
  file->contents = (trm_bytes){data, size};
  TRM_PUSH(&model->arena, model->copied, file);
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

trm_bytes trm_onnx_map_model(trm_onnx_model *model) {
  trm_arena *arena = &model->arena;
  trm_bytes file = map_file(model, model->path)->contents;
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

static trm_status try_to_map(trm_onnx_model *model, const char *location, void **out_file) {
  TRM_ENTER();
  *out_file = map_file(model, resolve(model, location));
  return TRM_LEAVE();
}

void trm_onnx_map_external(trm_onnx_model *model) {
  for (int i = 0; i < model->locations.count; i++) {
    const char *location = model->locations.at[i];
    void **slot = trm_table_slot(&model->files, location, strlen(location));
    if (*slot) continue;
    *slot = TRM_NEW(&model->arena, trm_onnx_file, 1);
    trm_status status = try_to_map(model, location, slot);
    if (trm_status_code(status) == TRM_OUT_OF_MEMORY) trm_propagate(status);
    trm_status_free(status);
  }
  /* If each is still as it was read, there was a moment at which all were. */
  for (int i = 0; model->copied.count > 1 && i < model->copied.count; i++) {
    const trm_onnx_file *file = model->copied.at[i];
    struct stat now;
    TRM_REQUIRE(!stat(file->path, &now) && is_same_version(&file->facts, &now),
                "'%s' changed while the model was being read", file->path);
  }
}

trm_bytes trm_onnx_external_file(trm_onnx_model *model, const char *location) {
  const trm_onnx_file *file = trm_table_find(&model->files, location, strlen(location));
  if (file && file->contents.at) return file->contents;
  map_file(model, resolve(model, location)); /* It raises the cause, if that remains. */
  trm_raise(TRM_INVALID, "was missing or changing when the model was opened; open it again");
}
