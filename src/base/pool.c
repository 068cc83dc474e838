/* A caller offers a share of its job to each of some idle workers. Each worker watches a cache line
 * of its own, so those that are not needed neither wake nor cost anything. */
#include "base/pool.h"

#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/cores.h"
#include "base/error.h"
#include "base/machine.h"

enum {
  SPIN_NANOSECONDS = 400000, /* Before a worker sleeps: longer than the gap between two runs. */
  SPINS_BETWEEN_CLOCKS = 256,
  SPINS_BETWEEN_YIELDS = 2048,
  COPIED_BYTES = 128 * 1024, /* By one task. */
  LINES_A_TURN = 4,          /* Of an announced stream, between looks for work. */
  JOB_NANOSECONDS = 3000,    /* What a rehearsal allows for handing a job out and waiting for it. */
};

typedef struct {
  _Alignas(TRM_CACHE_LINE) atomic_uint_fast64_t range; /* The next task, and above it the end. */
  struct job *job;
} share;

/* It lies on its caller's stack. */
typedef struct job {
  trm_task_fn *run;
  const void *context;
  femode_t mode; /* The caller's: how it rounds, and whether it flushes denormals. */
  share *shares;
  int width;     /* The number of shares. */
  int allowance; /* The threads for a call from one of its tasks. */
  _Alignas(TRM_CACHE_LINE) atomic_int open_shares;
  _Alignas(TRM_CACHE_LINE) atomic_int helpers; /* Workers that may still read it. */
} job;

typedef struct {
  _Alignas(TRM_CACHE_LINE) _Atomic(share *) offer; /* NULL if it is idle, or else ACCEPTED. */
  atomic_bool is_asleep;
  sem_t alarm;
} worker;

static share accepted;
#define ACCEPTED (&accepted)

static struct {
  _Alignas(TRM_CACHE_LINE) atomic_int callers;
  atomic_int hired;
  pthread_mutex_t hiring;
  _Alignas(TRM_CACHE_LINE) atomic_uintptr_t stream;
  atomic_size_t stream_bytes;
  worker workers[TRM_MAX_THREADS];
} pool = {.hiring = PTHREAD_MUTEX_INITIALIZER};

static _Thread_local struct {
  int allowance;    /* Of the job whose task it runs, or 0. */
  int first_helper; /* Of its last job: those workers have its data in their caches. */
  int64_t *saved_nanoseconds;
} self;

static atomic_int usable_cores;

void trm_size_pool(void) {
  if (!usable_cores) usable_cores = trm_usable_cores();
}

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
    if (!atomic_compare_exchange_weak(&from->range, &range, rest)) continue;
    if (next + 1 == end) atomic_fetch_sub(&from->job->open_shares, 1);
    return is_owner ? next : end - 1;
  }
}

static void work(job *j, int thread) {
  int outer = self.allowance;
  self.allowance = j->allowance;
  for (int i = 0; i < j->width && (!i || atomic_load(&j->open_shares)); i++) {
    share *from = &j->shares[(thread + i) % j->width];
    for (int64_t task; (task = take(from, !i)) >= 0;) j->run(j->context, task, thread);
  }
  self.allowance = outer;
}

void trm_announce_stream(const void *data, size_t bytes) {
  atomic_store_explicit(&pool.stream_bytes, bytes, memory_order_relaxed);
  atomic_store_explicit(&pool.stream, (uintptr_t)data, memory_order_release);
}

typedef struct {
  uintptr_t stream, next, end;
} fetcher;

/* While a decoder runs its small kernels, the memory would stand idle, and it is the bottleneck. */
static void fetch_until_offered(worker *w, fetcher *f, int thread, int threads) {
  uintptr_t stream = atomic_load(&pool.stream);
  if (stream != f->stream) {
    size_t each = atomic_load(&pool.stream_bytes) / (size_t)threads;
    uintptr_t start = stream + each * (size_t)thread;
    *f = (fetcher){stream, start,
                   start + TRM_MIN(each, (size_t)trm_this_machine()->level2_bytes / 2)};
  }
  while (f->next < f->end && !atomic_load(&w->offer))
    for (int i = 0; i < LINES_A_TURN; i++, f->next += TRM_CACHE_LINE)
      __builtin_prefetch((const void *)f->next, 0, 2);
}

static share *accept_offer(worker *w) {
  int64_t bedtime = 0;
  for (int spins = 1;; spins++) {
    share *offer = atomic_load(&w->offer);
    if (offer && atomic_compare_exchange_strong(&w->offer, &offer, ACCEPTED)) return offer;
    relax(spins);
    if (spins % SPINS_BETWEEN_CLOCKS) continue;
    int64_t now = trm_nanoseconds();
    if (!bedtime) bedtime = now + SPIN_NANOSECONDS;
    if (now < bedtime) continue;
    atomic_store(&w->is_asleep, true);
    if (!atomic_load(&w->offer)) sem_wait(&w->alarm);
    atomic_store(&w->is_asleep, false);
    bedtime = spins = 0;
  }
}

static void *serve(void *argument) {
  worker *w = argument;
  for (fetcher fetching = {0};;) {
    share *own = accept_offer(w);
    job *j = own->job;
    int thread = (int)(own - j->shares), width = j->width;
    fesetmode(&j->mode);
    work(j, thread);
    atomic_store(&w->offer, NULL);
    atomic_fetch_sub(&j->helpers, 1);
    fetch_until_offered(w, &fetching, thread, width);
  }
  return NULL;
}

/* The workers do not survive a fork. */
static void start_afresh(void) {
  memset(&pool, 0, sizeof pool);
  pthread_mutex_init(&pool.hiring, NULL);
}

static void watch_forks(void) { pthread_atfork(NULL, NULL, start_afresh); }

/* If a worker cannot start, its offers are taken back like those of one that is late. */
static void hire(int count) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, watch_forks);
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_mutex_lock(&pool.hiring);
  for (; pool.hired < count; pool.hired++) {
    worker *w = &pool.workers[pool.hired];
    pthread_t thread;
    sem_init(&w->alarm, 0, 0);
    if (!pthread_create(&thread, NULL, serve, w)) pthread_detach(thread);
  }
  pthread_mutex_unlock(&pool.hiring);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* Offers the shares after the first to idle workers, and lists those. Gives how many it found. */
static int recruit(job *j, int start, worker **out_team) {
  int hired = atomic_load(&pool.hired), found = 0;
  /* Each line is in its worker's cache. Asking for all at once overlaps the waits. */
  for (int i = 0; i < TRM_MIN(hired, j->width - 1); i++)
    __builtin_prefetch(&pool.workers[(start + i) % hired], 1);
  for (int i = 0; i < hired && found + 1 < j->width; i++) {
    worker *w = &pool.workers[(start + i) % hired];
    share *idle = NULL;
    if (!atomic_compare_exchange_strong(&w->offer, &idle, &j->shares[found + 1])) continue;
    out_team[found++] = w;
    if (atomic_load(&w->is_asleep) && atomic_exchange(&w->is_asleep, false)) sem_post(&w->alarm);
  }
  return found;
}

/* The caller takes back the offers that are still open when no task is left, so a worker that is
 * asleep or descheduled delays nothing. */
static void share_out(job *j, int64_t count, bool is_alone) {
  share shares[j->width];
  worker *team[j->width];
  j->shares = shares;
  j->open_shares = j->width;
  j->helpers = j->width - 1;
  fegetmode(&j->mode);
  for (int i = 0; i < j->width; i++) {
    uint_fast64_t first = (uint_fast64_t)trm_ceil_div(count * i, j->width);
    uint_fast64_t end = (uint_fast64_t)trm_ceil_div(count * (i + 1), j->width);
    atomic_init(&shares[i].range, end << 32 | first);
    shares[i].job = j;
  }
  int found = recruit(j, is_alone ? 0 : self.first_helper, team), absent = j->width - 1 - found;
  if (found) self.first_helper = (int)(team[0] - pool.workers);
  work(j, 0);
  for (int i = 0; i < found; i++) {
    share *offer = &shares[i + 1];
    absent += atomic_load(&team[i]->offer) == offer &&
              atomic_compare_exchange_strong(&team[i]->offer, &offer, NULL);
  }
  for (int spins = 1; atomic_load(&j->helpers) > absent; spins++) relax(spins);
}

/* Each task goes to the thread that would be free first. */
static void rehearse(int width, int64_t count, trm_task_fn *run, const void *context) {
  int64_t busy[TRM_MAX_THREADS] = {0}, longest = 0, first = trm_nanoseconds(), last = first;
  for (int64_t task = 0; task < count; task++) {
    int64_t *least = busy, start = trm_nanoseconds();
    run(context, task, 0);
    last = trm_nanoseconds();
    for (int i = 1; i < width; i++)
      if (busy[i] < *least) least = &busy[i];
    *least += last - start;
    longest = TRM_MAX(longest, *least);
  }
  *self.saved_nanoseconds += last - first - longest - JOB_NANOSECONDS;
}

void trm_rehearse(int64_t *saved_nanoseconds) { self.saved_nanoseconds = saved_nanoseconds; }

static void run_job(int threads, int64_t count, trm_task_fn *run, const void *context,
                    bool is_alone) {
  int width = (int)TRM_MIN(threads, count);
  if (width > 1) {
    share_out(&(job){run, context, .width = width, .allowance = threads / width}, count, is_alone);
    return;
  }
  for (int64_t task = 0; task < count; task++) run(context, task, 0);
}

void trm_parallel(int threads, int64_t count, trm_task_fn *run, const void *context) {
  if (threads < 2 || count < 2 || count > INT32_MAX) {
    run_job(1, count, run, context, true);
  } else if (self.saved_nanoseconds) {
    rehearse((int)TRM_MIN(threads, count), count, run, context);
  } else if (self.allowance) {
    run_job(TRM_MIN(threads, self.allowance), count, run, context, false);
  } else {
    int capacity = TRM_MIN(TRM_MAX(threads, (int)usable_cores), TRM_MAX_THREADS);
    int callers = atomic_fetch_add(&pool.callers, 1) + 1;
    int fair = TRM_MIN(threads, (int)trm_ceil_div(capacity, callers));
    int workers = TRM_MIN(callers * (fair - 1), capacity - 1);
    if (atomic_load(&pool.hired) < workers) hire(workers);
    run_job(fair, count, run, context, callers == 1);
    atomic_fetch_sub(&pool.callers, 1);
  }
}

typedef struct {
  char *to;
  const char *from;
  size_t bytes;
} copying;

static void copy_part(const void *context, int64_t task, int thread) {
  (void)thread;
  const copying *c = context;
  size_t start = (size_t)task * COPIED_BYTES;
  memcpy(c->to + start, c->from + start, TRM_MIN(c->bytes - start, COPIED_BYTES));
}

void trm_parallel_copy(int threads, void *to, const void *from, size_t bytes) {
  trm_parallel(threads, trm_ceil_div((int64_t)bytes, COPIED_BYTES), copy_part,
               &(copying){to, from, bytes});
}
