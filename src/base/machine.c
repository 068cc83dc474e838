#include "base/machine.h"

#include <pthread.h>
#include <time.h>
#include <unistd.h>

#include "base/arena.h"

/* Where the system does not tell a size, it is the least. A larger level 2 cache is shared. */
enum { LEAST_LEVEL1 = 32 << 10, MOST_LEVEL1 = 128 << 10 };
enum { LEAST_LEVEL2 = 512 << 10, MOST_LEVEL2 = 2 << 20 };
/* Intel's servers multiply two vectors a cycle, and one of their cores fetches about 10 GB/s. */
enum { USUAL_FETCHED_BYTES = 4, XEON_FETCHED_BYTES = 2 };

static trm_machine machine;

static int64_t cache_bytes(int name, int64_t least, int64_t most) {
  int64_t bytes = sysconf(name);
  return TRM_MIN(TRM_MAX(bytes, least), most);
}

static void describe(void) {
  machine.level1_bytes = cache_bytes(_SC_LEVEL1_DCACHE_SIZE, LEAST_LEVEL1, MOST_LEVEL1);
  machine.level2_bytes = cache_bytes(_SC_LEVEL2_CACHE_SIZE, LEAST_LEVEL2, MOST_LEVEL2);
  machine.fetched_bytes = USUAL_FETCHED_BYTES;
#ifdef __x86_64__
  if (__builtin_cpu_is("intel") && __builtin_cpu_supports("avx512f"))
    machine.fetched_bytes = XEON_FETCHED_BYTES;
#endif
}

const trm_machine *trm_this_machine(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, describe);
  return &machine;
}

int64_t trm_nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000 + now.tv_nsec;
}
