#include "base/folders.h"

#include <string.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/text.h"

void trm_make_folders(const char *path, mode_t mode) {
  char *folder = trm_format(trm_scratch(), "%s/", path);
  for (char *slash = folder; (slash = strchr(slash + 1, '/')); *slash = '/') {
    *slash = '\0';
    mkdir(folder, mode);
  }
}
