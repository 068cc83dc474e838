#include "runtime/workspace.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/error.h"

/* Memory that is not touched costs nothing, so growing leaves this much room, at most. */
enum { MOST_SPARE_BYTES = 256 << 20 };

struct trm_workspace {
  atomic_int owners;
  pthread_mutex_t turn;
  trm_pages pages;
  size_t bytes;
};

static void release(void *resource) {
  trm_workspace *workspace = resource;
  if (--workspace->owners) return;
  trm_free_pages(workspace->pages);
  free(workspace);
}

trm_workspace *trm_workspace_new(trm_arena *owner) {
  trm_workspace *workspace = trm_allocator(sizeof *workspace);
  if (!workspace) trm_raise(TRM_OUT_OF_MEMORY, "cannot allocate %zu bytes", sizeof *workspace);
  *workspace = (trm_workspace){.turn = PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP};
  return trm_workspace_share(workspace, owner);
}

trm_workspace *trm_workspace_share(trm_workspace *workspace, trm_arena *owner) {
  workspace->owners++;
  trm_arena_defer(owner, release, workspace);
  return workspace;
}

static trm_status grow(trm_workspace *workspace, size_t bytes) {
  TRM_ENTER();
  if (workspace->bytes) bytes += TRM_MIN(bytes, (size_t)MOST_SPARE_BYTES);
  trm_pages larger = trm_new_pages(bytes);
  trm_free_pages(workspace->pages);
  workspace->pages = larger;
  workspace->bytes = bytes;
  return TRM_LEAVE();
}

char *trm_workspace_take(trm_workspace *workspace, size_t bytes) {
  TRM_REQUIRE(!pthread_mutex_lock(&workspace->turn),
              "a model cannot be run from one of its own callbacks");
  trm_status failure =
      bytes > workspace->bytes || !workspace->pages.data ? grow(workspace, bytes) : NULL;
  if (failure) trm_workspace_give_back(workspace);
  trm_propagate(failure);
  return workspace->pages.data;
}

void trm_workspace_give_back(trm_workspace *workspace) { pthread_mutex_unlock(&workspace->turn); }
