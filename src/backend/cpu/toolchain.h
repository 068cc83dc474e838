/* From C source to loaded code, through the system's compiler and a cache on disk. */
#ifndef TRM_BACKEND_CPU_TOOLCHAIN_H
#define TRM_BACKEND_CPU_TOOLCHAIN_H

#include "backend/cache.h"

/* Says why nothing can be compiled here, or gives NULL. */
const char *trm_compiler_obstacle(void);

/* Finds or compiles the build's libraries, and gives for each a handle for dlsym that lasts as long
 * as `owner`. It sets the build's `compiler`. */
void **trm_load_libraries(trm_arena *owner, trm_build *build);

#endif
