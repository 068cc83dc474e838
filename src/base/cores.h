/* How many cores the process may use. */
#ifndef TRM_BASE_CORES_H
#define TRM_BASE_CORES_H

/* The least of what its affinity and its control groups allow. The hardware threads of one core
 * count once, since they share its vector units and its caches. */
int trm_usable_cores(void);

/* The smallest CPU quota, rounded up to whole cores, of a process's control groups and of those
 * above them, in either version of cgroups. INT_MAX if there is none. `process` is its folder in
 * /proc. */
int trm_quota_cores(const char *process);

/* How many physical cores these CPUs belong to. `cpus` is the folder /sys/devices/system/cpu. */
int trm_physical_cores(const char *cpus, const int *numbers, int count);

#endif
