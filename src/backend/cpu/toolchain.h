/* Compiling generated C with the system's compiler, and loading the result. */
#ifndef TRM_BACKEND_CPU_TOOLCHAIN_H
#define TRM_BACKEND_CPU_TOOLCHAIN_H

#include "backend/cache.h"
#include "runtime/cpu/isa.h"

/* What generated files start with. */
const char *trm_cpu_prelude(void);
/* Those that kernels need. In scratch memory. */
const char *trm_compiler_flags(trm_vector_set vectors);
/* Gives a handle for dlsym for each of the build's libraries, which stay loaded as long as `owner`.
 * With no compiler, that of a library which is not in the cache is NULL. */
void **trm_load_libraries(trm_arena *owner, trm_build *build);

#endif
