/* Working memory, which sessions can take turns with. It grows to the most that any has needed. */
#ifndef TRM_RUNTIME_WORKSPACE_H
#define TRM_RUNTIME_WORKSPACE_H

#include "base/pages.h"

typedef struct trm_workspace trm_workspace;

/* It lasts until `owner`, and every arena that it is shared with, is freed. */
trm_workspace *trm_workspace_new(trm_arena *owner);
trm_workspace *trm_workspace_share(trm_workspace *workspace, trm_arena *owner);

/* Waits for it, and gives that many bytes with any contents. If it raises, it is not taken. */
char *trm_workspace_take(trm_workspace *workspace, size_t bytes);
void trm_workspace_give_back(trm_workspace *workspace);

#endif
