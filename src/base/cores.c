#include "base/cores.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/text.h"

#define FORMAT(...) trm_format(trm_scratch(), __VA_ARGS__)

enum { MOST_CPUS = 8192 }; /* That Linux can be built for. */

static void close_file(void *file) { fclose(file); }

/* Empty if it cannot be read. The kernel's files do not tell their size. */
static char *read_text(const char *folder, const char *name) {
  trm_text text = {.arena = trm_scratch()};
  FILE *file = fopen(FORMAT("%s/%s", folder, name), "re");
  if (file) trm_arena_defer(trm_scratch(), close_file, file);
  for (char part[1024]; file && fgets(part, sizeof part, file);) trm_append(&text, "%s", part);
  return FORMAT("%s", trm_text_chars(&text));
}

static bool lists_cpu(const char *names) { return strstr(FORMAT(",%s,", names), ",cpu,"); }

/* No limit is written as "max" in version 2, and as -1 in version 1. */
static int quota_of_group(const char *folder, int version) {
  char *rest;
  long long quota =
      strtoll(read_text(folder, version == 2 ? "cpu.max" : "cpu.cfs_quota_us"), &rest, 10);
  long long period =
      strtoll(version == 2 ? rest : read_text(folder, "cpu.cfs_period_us"), NULL, 10);
  return quota > 0 && period > 0 ? (int)TRM_MIN((quota - 1) / period + 1, INT_MAX) : INT_MAX;
}

/* The process's group in one hierarchy, or NULL. Lines are ID:CONTROLLERS:PATH, and version 2
 * names no controllers. */
static const char *group_of(const char *process, int version) {
  char *lines = read_text(process, "cgroup");
  for (char *line; (line = strsep(&lines, "\n"));) {
    strsep(&line, ":");
    const char *controllers = strsep(&line, ":");
    if (line && (version == 2 ? !*controllers : lists_cpu(controllers))) return line;
  }
  return NULL;
}

/* Takes a field off a line of mountinfo, which writes a space, say, as \040. */
static const char *take_field(char **line) {
  char *field = strsep(line, " "), *to = field;
  if (!field) return "";
  for (const char *from = field; *from; to++) {
    bool is_escape = *from == '\\' && strspn(from + 1, "01234567") >= 3;
    *to = is_escape ? (char)strtol(FORMAT("%.3s", from + 1), NULL, 8) : *from;
    from += is_escape ? 4 : 1;
  }
  *to = '\0';
  return field;
}

/* `line` is ID PARENT DEVICE ROOT MOUNT_POINT ... - TYPE SOURCE OPTIONS. The mount shows the part
 * of the hierarchy below ROOT, which in a container is often the process's own group. */
static int quota_in_mount(const char *process, char *line) {
  char *details = strstr(line, " - cgroup");
  if (!details) return INT_MAX;
  details += strlen(" - ");
  int version = strcmp(take_field(&details), "cgroup2") ? 1 : 2;
  take_field(&details);
  if (version == 1 && !lists_cpu(take_field(&details))) return INT_MAX;

  for (int skipped = 0; skipped < 3; skipped++) take_field(&line);
  const char *root = take_field(&line), *mount_point = take_field(&line);
  const char *group = group_of(process, version);
  size_t hidden = strcmp(root, "/") ? strlen(root) : 0;
  if (!group || strncmp(group, root, hidden) != 0 || (group[hidden] && group[hidden] != '/'))
    return INT_MAX;

  char *folder = FORMAT("%s%s", mount_point, group + hidden);
  int cores = quota_of_group(folder, version);
  for (char *slash; (slash = strrchr(folder + strlen(mount_point), '/'));) {
    *slash = '\0';
    int above = quota_of_group(folder, version);
    cores = TRM_MIN(cores, above);
  }
  return cores;
}

int trm_quota_cores(const char *process) {
  trm_arena mark = *trm_scratch();
  char *mounts = read_text(process, "mountinfo");
  int cores = INT_MAX;
  for (char *line; (line = strsep(&mounts, "\n"));) {
    int quota = quota_in_mount(process, line);
    cores = TRM_MIN(cores, quota);
  }
  trm_arena_rewind(trm_scratch(), mark);
  return cores;
}

/* A core is known by the first CPU on its list. */
int trm_physical_cores(const char *cpus, const int *numbers, int count) {
  trm_arena mark = *trm_scratch();
  bool *is_counted = TRM_NEW(trm_scratch(), bool, MOST_CPUS);
  int cores = 0;
  for (int i = 0; i < count; i++) {
    const char *siblings =
        read_text(cpus, FORMAT("cpu%d/topology/thread_siblings_list", numbers[i]));
    unsigned long core =
        (*siblings ? strtoul(siblings, NULL, 10) : (unsigned)numbers[i]) % MOST_CPUS;
    cores += !is_counted[core];
    is_counted[core] = true;
  }
  trm_arena_rewind(trm_scratch(), mark);
  return cores;
}

int trm_usable_cores(void) {
  cpu_set_t allowed[MOST_CPUS / CPU_SETSIZE];
  if (sched_getaffinity(0, sizeof allowed, allowed)) return 1;
  TRM_VEC(int) numbers = {0};
  for (int i = 0; i < MOST_CPUS; i++)
    if (CPU_ISSET_S(i, sizeof allowed, allowed)) TRM_PUSH(trm_scratch(), numbers, i);
  int cores = trm_physical_cores("/sys/devices/system/cpu", numbers.at, numbers.count);
  int quota = trm_quota_cores("/proc/self");
  return TRM_MIN(cores, quota);
}
