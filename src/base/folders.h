#ifndef TRM_BASE_FOLDERS_H
#define TRM_BASE_FOLDERS_H

#include <sys/types.h>

/* Tries to make the folder and those above it. The caller checks what is there afterwards. */
void trm_make_folders(const char *path, mode_t mode);

#endif
