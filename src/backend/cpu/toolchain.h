/* From C source to loaded code, through the system's compiler and a cache on disk. */
#ifndef TRM_BACKEND_CPU_TOOLCHAIN_H
#define TRM_BACKEND_CPU_TOOLCHAIN_H

#include "base/arena.h"

/* Says why nothing can be compiled here, or gives NULL. */
const char *trm_compiler_obstacle(void);

/* Compiles each source, all at once, and gives handles for dlsym that last as long as `owner`. */
void trm_load_sources(trm_arena *owner, const char *cache_dir, const char *const *sources,
                      int count, void **out_handles);

#endif
