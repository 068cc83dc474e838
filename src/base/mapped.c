#include "base/mapped.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <pthread.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/queue.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/environment.h"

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

static bool may_write(size_t bytes) {
  struct rlimit limit; /* To pass it would raise SIGXFSZ. */
  return !getrlimit(RLIMIT_FSIZE, &limit) && bytes <= limit.rlim_cur;
}

/* A file system that can share blocks between files copies nothing. */
static bool copy_file(int to, int from, size_t bytes) {
  struct stat facts;
  if (!ioctl(to, FICLONE, from)) return !fstat(to, &facts) && (size_t)facts.st_size >= bytes;
  for (off_t done = 0; (size_t)done < bytes;) {
    ssize_t part = sendfile(to, from, &done, bytes - (size_t)done);
    if (!part || (part < 0 && errno != EINTR)) return false;
  }
  return true;
}

/* A mapping of the file itself would show later writes, and raise SIGBUS once it is truncated. The
 * copy has no name, so nothing can change it and it ends with the process. /var/tmp is on a disk
 * where /tmp is often memory. */
static void *map_copy(int descriptor, size_t bytes) {
  if (!may_write(bytes)) return MAP_FAILED;
  int copy = open(trm_environment("TMPDIR", "/var/tmp"), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
  if (copy < 0) return MAP_FAILED;
  void *start = copy_file(copy, descriptor, bytes)
                    ? mmap(NULL, bytes, PROT_READ, MAP_PRIVATE, copy, 0)
                    : MAP_FAILED;
  close(copy);
  return start;
}

static const void *read_into_memory(trm_arena *arena, int descriptor, size_t bytes) {
  char *data = trm_alloc_buffer(arena, bytes);
  for (size_t done = 0; done < bytes;) {
    ssize_t part = pread(descriptor, data + done, bytes - done, (off_t)done);
    if (!part) errno = ENODATA;
    if (part <= 0 && errno != EINTR) return NULL;
    if (part > 0) done += (size_t)part;
  }
  return data;
}

const void *trm_map_file(trm_arena *arena, int descriptor, size_t bytes) {
  mapping *file = TRM_NEW(arena, mapping, 1);
  *file = (mapping){map_copy(descriptor, bytes), bytes};
  if (file->start == MAP_FAILED) return read_into_memory(arena, descriptor, bytes);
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
