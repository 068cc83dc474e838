#include "base/pages.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/error.h"

enum { LARGE_BYTES = 256 * 1024, HUGE_PAGE = 2 * 1024 * 1024 };

static char *aligned(char *start, uintptr_t alignment) {
  return start + (-(uintptr_t)start & (alignment - 1));
}

trm_pages trm_new_pages(size_t bytes) {
  if (bytes < LARGE_BYTES) {
    char *start = trm_allocator(bytes + TRM_CACHE_LINE);
    if (!start) trm_raise(TRM_OUT_OF_MEMORY, "cannot allocate %zu bytes", bytes);
    return (trm_pages){.data = memset(aligned(start, TRM_CACHE_LINE), 0, bytes), .start = start};
  }
  size_t mapped = bytes + HUGE_PAGE;
  char *start = mmap(NULL, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) trm_raise(TRM_OUT_OF_MEMORY, "cannot allocate %zu bytes", bytes);
  trm_pages pages = {.data = aligned(start, HUGE_PAGE), .start = start, .mapped_bytes = mapped};
  madvise(pages.data, bytes, MADV_HUGEPAGE);
  return pages;
}

void trm_free_pages(trm_pages pages) {
  if (pages.mapped_bytes)
    munmap(pages.start, pages.mapped_bytes);
  else
    free(pages.start);
}

void trm_prefer_huge_pages(void *data, size_t bytes) {
  if (bytes < 2 * (size_t)HUGE_PAGE) return;
  char *start = aligned(data, HUGE_PAGE);
  madvise(start, (bytes - (size_t)(start - (char *)data)) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
}

static void release(void *pages) { trm_free_pages(*(trm_pages *)pages); }

void *trm_alloc_pages(trm_arena *arena, size_t bytes) {
  if (bytes < LARGE_BYTES) return memset(trm_alloc_buffer(arena, bytes), 0, bytes);
  trm_pages *pages = TRM_NEW(arena, trm_pages, 1);
  *pages = trm_new_pages(bytes);
  trm_arena_defer(arena, release, pages);
  return pages->data;
}
