/* CPU quotas, in made-up copies of /proc/self and of the cgroup file systems. */
#include <ftw.h>
#include <limits.h>
#include <unistd.h>

#include "base/cores.h"
#include "base/error.h"
#include "base/folders.h"
#include "check.h"

#define VERSION_2 "30 20 0:26 / unified rw shared:4 - cgroup2 cgroup2 rw\n"
#define VERSION_1(root)                 \
  "31 20 0:27 " root                    \
  " set rw - cgroup cgroup rw,cpuset\n" \
  "32 20 0:28 " root " v\\0401 rw - cgroup cgroup rw,cpu,cpuacct\n"

static void put(const char *folder, const char *name, const char *text) {
  trm_make_folders(folder, 0700);
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  FILE *file = fopen(path, "w");
  CHECK(file && fputs(text, file) >= 0 && !fclose(file));
}

static void put_version_1(const char *folder, const char *quota) {
  put(folder, "cpu.cfs_quota_us", quota);
  put(folder, "cpu.cfs_period_us", "50000\n");
}

static int cores(const char *groups, const char *mounts) {
  put("self", "cgroup", groups);
  put("self", "mountinfo", mounts);
  return trm_quota_cores("self");
}

static trm_status check_quotas(void) {
  TRM_ENTER();
  CHECK(trm_quota_cores("absent") == INT_MAX);

  put("unified/slice", "cpu.max", "250000 100000\n");
  put("unified/slice/free", "cpu.max", "max 100000\n");
  put("unified/slice/free/tight", "cpu.max", "10000 100000\n");
  CHECK(cores("0::/\n", VERSION_2) == INT_MAX);
  CHECK(cores("0::/slice/free\n", VERSION_2) == 3);
  CHECK(cores("0::/slice/free/tight\n", VERSION_2) == 1);
  put("unified", "cpu.max", "200000 100000\n");
  CHECK(cores("0::/\n", VERSION_2) == 2);

  put_version_1("set", "50000\n");
  put_version_1("v 1", "300000\n");
  put_version_1("v 1/pod", "200000\n");
  put_version_1("v 1/pod/box", "-1\n");
  const char *groups = "3:cpuset:/\n2:cpu,cpuacct:/pod/box\n0::/\n";
  CHECK(cores(groups, VERSION_1("/")) == 4);
  CHECK(cores(groups, VERSION_1("/pod/box")) == 6);
  CHECK(cores(groups, VERSION_1("/pod/b")) == INT_MAX);
  CHECK(cores(groups, VERSION_1("/") VERSION_2) == 2);
  return TRM_LEAVE();
}

static trm_status check_siblings(void) {
  TRM_ENTER();
  put("cpus/cpu0/topology", "thread_siblings_list", "0,2\n");
  put("cpus/cpu2/topology", "thread_siblings_list", "0,2\n");
  put("cpus/cpu4/topology", "thread_siblings_list", "4-5\n");
  put("cpus/cpu5/topology", "thread_siblings_list", "4-5\n");
  CHECK(trm_physical_cores("cpus", (int[]){0, 2, 4, 5}, 4) == 2);
  CHECK(trm_physical_cores("cpus", (int[]){2, 5}, 2) == 2);
  CHECK(trm_physical_cores("absent", (int[]){0, 2, 4}, 3) == 3);
  return TRM_LEAVE();
}

static int remove_path(const char *path, const struct stat *status, int kind, struct FTW *walk) {
  (void)status, (void)kind, (void)walk;
  return remove(path);
}

int main(void) {
  char folder[] = "cgroups-XXXXXX";
  CHECK(mkdtemp(folder) && !chdir(folder));
  CHECK_OK(check_quotas());
  CHECK_OK(check_siblings());
  CHECK(!chdir("..") && !nftw(folder, remove_path, 4, FTW_DEPTH | FTW_PHYS));
  return 0;
}
