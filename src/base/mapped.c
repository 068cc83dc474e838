#include "base/mapped.h"

#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/queue.h>
#include <unistd.h>

enum { COPY_BYTES = 8 << 20 };

typedef struct mapping {
  void *start;
  size_t bytes;
  LIST_ENTRY(mapping) others;
} mapping;

static LIST_HEAD(, mapping) mappings;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void unmap(void *resource) {
  mapping *file = resource;
  pthread_mutex_lock(&lock);
  LIST_REMOVE(file, others);
  pthread_mutex_unlock(&lock);
  munmap(file->start, file->bytes);
}

const void *trm_map_file(trm_arena *arena, int descriptor, size_t bytes) {
  mapping *file = TRM_NEW(arena, mapping, 1);
  *file = (mapping){mmap(NULL, bytes, PROT_READ, MAP_PRIVATE, descriptor, 0), bytes};
  if (file->start == MAP_FAILED) return NULL;
  pthread_mutex_lock(&lock);
  LIST_INSERT_HEAD(&mappings, file, others);
  pthread_mutex_unlock(&lock);
  trm_arena_defer(arena, unmap, file);
  return file->start;
}

bool trm_is_mapped(const void *data) {
  const mapping *file;
  pthread_mutex_lock(&lock);
  LIST_FOREACH(file, &mappings, others) {
    if ((uintptr_t)data - (uintptr_t)file->start < file->bytes) break;
  }
  pthread_mutex_unlock(&lock);
  return file != NULL;
}

void trm_release_mapped(const void *data, size_t bytes) {
  if (!trm_is_mapped(data)) return;
  size_t before = (uintptr_t)data % (size_t)getpagesize();
  madvise((char *)data - before, before + bytes, MADV_DONTNEED);
}

void trm_copy_releasing(void *to, const void *from, size_t bytes) {
  for (size_t done = 0; done < bytes; done += COPY_BYTES) {
    size_t part = TRM_MIN(bytes - done, (size_t)COPY_BYTES);
    memcpy((char *)to + done, (const char *)from + done, part);
    trm_release_mapped((const char *)from + done, part);
  }
}
