/* An export on its way: the variants of one model, which share their weights and kernels. */
#ifndef TRM_EXPORT_EXPORT_H
#define TRM_EXPORT_EXPORT_H

#include <tremula/export.h>

#include "api/session.h"
#include "base/table.h"
#include "runtime/standalone/image.h"

/* Groups of tiles that a library can do without. tiles/routines.h has the macros. */
enum trm_tile_family {
  TRM_USES_SHORTS = 1 << 0,
  TRM_USES_THIN = 1 << 1,
  TRM_USES_CODES = 1 << 2,
  TRM_USES_BYTES = 1 << 3,
  TRM_USES_WINOGRAD = 1 << 4,
  TRM_USES_ATTENTION = 1 << 5,
  TRM_USES_GROUPS = 1 << 6,
  TRM_USES_FOURIER = 1 << 7,
  TRM_USES_DOUBLES = 1 << 8,
};

/* A routine or a kind of head, which the library names in its source. */
typedef struct trm_symbol {
  const void *address;
  const char *type, *name;
} trm_symbol;

typedef struct trm_stored {
  const char *name;
  trm_type type;
  const void *data;
} trm_stored;

typedef struct trm_variant_image {
  trm_session *session; /* It has an executable, and is not started. */
  trm_text bytes;
  size_t words, root;
} trm_variant_image;

typedef struct trm_export {
  trm_arena *arena;
  trm_export_options options;
  /* An instruction set whose panels suit every real one. The library puts its own in its place. */
  trm_target target;
  trm_isa isa;
  trm_integer_isa integers;

  TRM_VEC(trm_variant_image) variants;
  TRM_VEC(const char *) size_names;
  const char **shapes; /* By stream, for the header. NULL for those of the first variant. */
  uint64_t model_hash;

  trm_kernel_texts kernels;
  TRM_VEC(trm_stored) tensors; /* Of the weights file: the variables, and then large constants. */
  TRM_VEC(trm_symbol) symbols;
  trm_table recipes; /* From each to its number. */
  unsigned tile_families;
} trm_export;

/* It lives in scratch memory. */
trm_export *trm_start_library(const trm_export_options *options);
/* Compiles the module. All variants have the same variables and streams. */
void trm_add_library_variant(trm_export *e, trm_module *module);
/* Writes the folder. */
void trm_finish_library(trm_export *e);

static inline const trm_executable *trm_first_executable(const trm_export *e) {
  return &e->variants.at[0].session->executable;
}

/* Fills in the variant's image, and adds the tensors and symbols that it needs. */
void trm_write_image(trm_export *e, trm_variant_image *variant);
/* Visits the executable for an image. `link` takes a field with any address of the runtime's. */
typedef struct trm_image_walker {
  trm_walker walker;
  trm_export *export;
  void (*link_symbol)(struct trm_image_walker *w, const void *field, const trm_symbol *symbol);
  void (*link_isa)(struct trm_image_walker *w, const void *field);
  void (*link_kernel)(struct trm_image_walker *w, const void *field);
  void (*link_constant)(struct trm_image_walker *w, const void *field);
  trm_table visited;
} trm_image_walker;
void trm_walk_executable(trm_image_walker *w, trm_executable *executable);

/* The texts of the library's files, in scratch memory. */
const char *trm_weights_header(const trm_export *e);
const char *trm_library_header(const trm_export *e);
const char *trm_library_source(const trm_export *e);
const char *trm_library_kernels(const trm_export *e);
const char *trm_library_cmake(const trm_export *e);
/* How the last of those starts. */
#define TRM_EXPORT_MARK "# Written by tremula export.\n"

/* The runtime's sources, which are built into this library. The list ends in {0}. */
typedef struct trm_embedded {
  const char *path, *text;
} trm_embedded;
extern const trm_embedded trm_runtime_sources[];

#endif
