/* The kernel cache. A compiler builds several kernels into one library, and each is then found by
 * its own recipe, whichever others it was built with.
 *
 * A file holds a library, or for a kernel the name of its library. After that come the recipe and a
 * checksum of both, so neither a damaged file nor a colliding name is ever loaded. Once the files
 * pass TREMULA_CACHE_MIB, those that were used longest ago are removed.
 *
 * All that these functions give is in scratch memory. */
#ifndef TRM_BACKEND_CACHE_H
#define TRM_BACKEND_CACHE_H

#include <stdbool.h>

#include "base/text.h"

/* A distinct kernel of a program. */
typedef struct trm_kernel_source {
  const char *name, *text; /* The text follows the name in a file. */
  int library;
} trm_kernel_source;

typedef struct trm_library {
  trm_text code;      /* Empty until it is compiled, unless it was in the cache. */
  const char *source; /* Of all its kernels, if it was not. */
} trm_library;

typedef struct trm_build {
  const char *cache_dir; /* NULL for the default. */
  const char *compiler;  /* All that affects the code, but for the source. */
  const char *prelude;
  int kernels_per_file, most_files;
  TRM_VEC(trm_kernel_source) kernels;
  TRM_VEC(trm_library) libraries;
} trm_build;

/* Adds `TRM_KERNEL(name arguments) body`, with a name that follows from the rest. */
void trm_add_kernel(trm_build *build, const char *arguments, const char *body);
/* Gives each kernel a library: from the cache, or else a new one that the caller must compile. */
void trm_find_libraries(trm_build *build, bool uses_cache);
/* Saves the new ones. A cache that is full or read-only just stays as it is. */
void trm_save_libraries(const trm_build *build);
/* All the kernels as one file, for users to read. */
const char *trm_whole_source(const trm_build *build);

/* Empty if it cannot be read. */
trm_text trm_read_file(const char *path);
bool trm_append_to_file(const char *path, const void *data, size_t bytes);

#endif
