#include "base/pages.h"

#include <string.h>
#include <sys/mman.h>

#include "base/error.h"

enum { LARGE_BYTES = 256 * 1024, HUGE_PAGE = 2 * 1024 * 1024 };

typedef struct {
  char *start;
  size_t bytes;
} mapping;

static void unmap(void *resource) {
  const mapping *mapped = resource;
  munmap(mapped->start, mapped->bytes);
}

void *trm_alloc_pages(trm_arena *arena, size_t bytes) {
  if (bytes < LARGE_BYTES) return memset(trm_alloc_buffer(arena, bytes), 0, bytes);
  mapping *mapped = TRM_NEW(arena, mapping, 1);
  mapped->bytes = bytes + HUGE_PAGE;
  mapped->start =
      mmap(NULL, mapped->bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped->start == MAP_FAILED) trm_raise(TRM_OUT_OF_MEMORY, "cannot allocate %zu bytes", bytes);
  trm_arena_defer(arena, unmap, mapped);
  char *aligned = mapped->start + (-(uintptr_t)mapped->start & (HUGE_PAGE - 1));
  madvise(aligned, bytes, MADV_HUGEPAGE);
  return aligned;
}
