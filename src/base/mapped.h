/* Private copies of files, mapped for reading. Weights are read in place from them, and take memory
 * only while they are in use. A session keeps no pointer into one, so that it can be freed. */
#ifndef TRM_BASE_MAPPED_H
#define TRM_BASE_MAPPED_H

#include <stdbool.h>

#include "base/arena.h"

/* The first `bytes` of the file as they are now, whatever becomes of it. They last as long as the
 * arena. NULL, with errno set, on failure; a file that has fewer bytes gives ENODATA. */
const void *trm_map_file(trm_arena *arena, int descriptor, size_t bytes);
bool trm_is_mapped(const void *data);
/* If the bytes are a mapped file's, takes them out of the process's memory until their next use. */
void trm_release_mapped(const void *data, size_t bytes);
/* memcpy, but a mapped source is released as it goes. */
void trm_copy_releasing(void *to, const void *from, size_t bytes);

#endif
