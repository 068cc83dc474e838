/* How many cores the process may use. */
#ifndef TRM_BASE_CORES_H
#define TRM_BASE_CORES_H

/* The least of what its affinity and its control groups allow. */
int trm_usable_cores(void);

/* The smallest CPU quota, rounded up to whole cores, of a process's control groups and of those
 * above them, in either version of cgroups. INT_MAX if there is none. `process` is its folder in
 * /proc. */
int trm_quota_cores(const char *process);

#endif
