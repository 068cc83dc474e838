#include "base/pool.h"

#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/cores.h"
#include "base/error.h"

/* A worker spins for some hundreds of microseconds before it sleeps. */
enum { SPINS = 20000, SPINS_BETWEEN_YIELDS = 2000 };
enum { FETCHED_BYTES = 512 * 1024, LINES_A_TURN = 4 }; /* Of an announced stream, by one worker. */

typedef struct {
  _Alignas(64) atomic_uint_fast64_t range; /* The next task in the low half, the end in the high. */
} share;

static struct {
  _Alignas(64) atomic_uint job;
  trm_task_fn *run;
  const void *context;
  femode_t mode; /* The caller's: how it rounds, and whether it flushes denormals. */
  atomic_int threads;
  _Alignas(64) atomic_int_fast64_t unfinished;
  _Alignas(64) atomic_int awake;
  _Alignas(64) atomic_uintptr_t stream;
  atomic_size_t stream_bytes;
  _Alignas(64) atomic_bool is_busy;
  atomic_int sleepers;
  int workers;
  pthread_mutex_t lock;
  pthread_cond_t woken;
  share shares[TRM_MAX_THREADS];
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER, .woken = PTHREAD_COND_INITIALIZER};

int trm_thread_count(void) {
  const char *asked = getenv("TREMULA_NUM_THREADS");
  if (asked && *asked) {
    char *end;
    long count = strtol(asked, &end, 10);
    TRM_REQUIRE(!*end && count >= 1 && count <= TRM_MAX_THREADS,
                "TREMULA_NUM_THREADS is '%s', but must be a number from 1 to %d", asked,
                TRM_MAX_THREADS);
    return (int)count;
  }
  int cores = trm_usable_cores();
  return TRM_MIN(cores, TRM_MAX_THREADS);
}

static void relax(int spins) {
  if (spins % SPINS_BETWEEN_YIELDS == 0) sched_yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

/* The owner takes from the front and the others from the back. -1 if none is left. */
static int64_t take(share *from, bool is_owner) {
  uint_fast64_t range = atomic_load(&from->range);
  for (;;) {
    int64_t next = (int64_t)(range & UINT32_MAX), end = (int64_t)(range >> 32);
    if (next >= end) return -1;
    uint_fast64_t rest = is_owner ? range + 1 : range - ((uint_fast64_t)1 << 32);
    if (atomic_compare_exchange_weak(&from->range, &range, rest)) return is_owner ? next : end - 1;
  }
}

/* The caller waits for tasks, not for workers, so one that is asleep or descheduled delays nothing.
 * A late worker may therefore find the tasks of a later job: it reads the job only once it holds a
 * task, and a job with fewer threads than the last starts only when no worker is awake. */
static void work(int thread) {
  int64_t done = 0;
  for (int i = 0, threads = atomic_load(&pool.threads); i < threads && thread < threads; i++) {
    share *from = &pool.shares[(thread + i) % threads];
    for (int64_t task; (task = take(from, !i)) >= 0; done++) {
      if (thread && !done) fesetmode(&pool.mode);
      pool.run(pool.context, task, thread);
    }
  }
  if (done) atomic_fetch_sub(&pool.unfinished, done);
}

void trm_announce_stream(const void *data, size_t bytes) {
  atomic_store_explicit(&pool.stream_bytes, bytes, memory_order_relaxed);
  atomic_store_explicit(&pool.stream, (uintptr_t)data, memory_order_release);
}

typedef struct {
  uintptr_t stream, next, end;
} fetcher;

/* While a decoder runs its small kernels, the memory would stand idle, and it is the bottleneck. */
static void fetch_until_next_job(fetcher *f, int thread, unsigned seen) {
  uintptr_t stream = atomic_load(&pool.stream);
  size_t threads = (size_t)atomic_load(&pool.threads);
  if (stream != f->stream && (size_t)thread < threads) {
    size_t each = atomic_load(&pool.stream_bytes) / threads;
    uintptr_t start = stream + each * (size_t)thread;
    *f = (fetcher){stream, start, start + TRM_MIN(each, (size_t)FETCHED_BYTES)};
  }
  while (f->next < f->end && atomic_load(&pool.job) == seen)
    for (int i = 0; i < LINES_A_TURN; i++, f->next += TRM_CACHE_LINE)
      __builtin_prefetch((const void *)f->next, 0, 2);
}

static void *serve(void *argument) {
  fetcher fetching = {0};
  for (unsigned seen = 0;;) {
    fetch_until_next_job(&fetching, (int)(intptr_t)argument, seen);
    for (int spins = 1; spins < SPINS && atomic_load(&pool.job) == seen; spins++) relax(spins);
    if (atomic_load(&pool.job) == seen) {
      pthread_mutex_lock(&pool.lock);
      atomic_fetch_add(&pool.sleepers, 1);
      while (atomic_load(&pool.job) == seen) pthread_cond_wait(&pool.woken, &pool.lock);
      atomic_fetch_sub(&pool.sleepers, 1);
      pthread_mutex_unlock(&pool.lock);
    }
    seen = atomic_load(&pool.job);
    atomic_fetch_add(&pool.awake, 1);
    work((int)(intptr_t)argument);
    atomic_fetch_sub(&pool.awake, 1);
  }
  return NULL;
}

/* The workers do not survive a fork. */
static void start_afresh(void) {
  memset(&pool, 0, sizeof pool);
  pthread_mutex_init(&pool.lock, NULL);
  pthread_cond_init(&pool.woken, NULL);
}

static void watch_forks(void) { pthread_atfork(NULL, NULL, start_afresh); }

/* If a worker cannot start, the others take its share. */
static void hire(int threads) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, watch_forks);
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  while (pool.workers + 1 < threads) {
    pthread_t worker;
    if (!pthread_create(&worker, NULL, serve, (void *)(intptr_t)++pool.workers))
      pthread_detach(worker);
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void trm_parallel(int threads, int64_t count, trm_task_fn *run, const void *context) {
  if (threads < 2 || count < 2 || count > INT32_MAX || atomic_exchange(&pool.is_busy, true)) {
    for (int64_t task = 0; task < count; task++) run(context, task, 0);
    return;
  }
  if (pool.workers + 1 < threads) hire(threads);
  if (atomic_exchange(&pool.threads, threads) > threads)
    for (int spins = 1; atomic_load(&pool.awake); spins++) relax(spins);
  pool.run = run;
  pool.context = context;
  fegetmode(&pool.mode);
  atomic_store(&pool.unfinished, count);
  for (int i = 0; i < threads; i++) {
    uint_fast64_t first = (uint_fast64_t)((count * i + threads - 1) / threads);
    uint_fast64_t end = (uint_fast64_t)((count * (i + 1) + threads - 1) / threads);
    atomic_store_explicit(&pool.shares[i].range, end << 32 | first, memory_order_release);
  }
  atomic_fetch_add(&pool.job, 1);
  if (atomic_load(&pool.sleepers)) {
    pthread_mutex_lock(&pool.lock);
    pthread_cond_broadcast(&pool.woken);
    pthread_mutex_unlock(&pool.lock);
  }
  work(0);
  for (int spins = 1; atomic_load(&pool.unfinished); spins++) relax(spins);
  atomic_store(&pool.is_busy, false);
}
