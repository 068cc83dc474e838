/* The thread pool runs each task once, whoever calls it and however the thread count changes, and
 * in its caller's floating-point mode. */
#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>

#include "base/pool.h"
#include "check.h"

enum { MOST_TASKS = 97, MOST_THREADS = 5, JOBS = 3000 };

typedef struct {
  int threads, runs[MOST_TASKS], by_thread[MOST_THREADS];
} job;

/* Plain memory, so that TSan sees a missing ordering. */
static void count(const void *context, int64_t task, int thread) {
  job *own = (job *)context;
  CHECK(thread < own->threads);
  own->runs[task]++;
  own->by_thread[thread]++;
}

static void *submit(void *seed) {
  unsigned state = (unsigned)(uintptr_t)seed;
  for (int i = 0; i < JOBS; i++) {
    job own = {.threads = 1 + rand_r(&state) % MOST_THREADS};
    int tasks = rand_r(&state) % MOST_TASKS, total = 0;
    trm_parallel(own.threads, tasks, count, &own);
    for (int j = 0; j < MOST_TASKS; j++) CHECK(own.runs[j] == (j < tasks));
    for (int j = 0; j < MOST_THREADS; j++) total += own.by_thread[j];
    CHECK(total == tasks);
    if (i % 1000 == 999) usleep(20000); /* The workers fall asleep. */
  }
  return NULL;
}

static atomic_int started;

/* Each task waits for the others, so that each has a thread of its own. */
static void divide(const void *context, int64_t task, int thread) {
  (void)thread;
  for (started++; started < MOST_THREADS;) sched_yield();
  volatile float one = 1;
  ((float *)context)[task] = one / 3;
}

static void check_rounding(int direction, float third) {
  float results[MOST_THREADS];
  started = 0;
  fesetround(direction);
  trm_parallel(MOST_THREADS, MOST_THREADS, divide, results);
  for (int i = 0; i < MOST_THREADS; i++) CHECK(results[i] == third);
}

enum { TEAMS = 2, TEAM = 3 };

/* It returns only if the tasks of all teams run at once. */
static void meet(const void *context, int64_t task, int thread) {
  (void)context, (void)task;
  CHECK(thread < TEAM);
  for (started++; started < TEAMS * TEAM;) sched_yield();
}

static void lead_team(const void *context, int64_t task, int thread) {
  (void)task, (void)thread;
  trm_parallel(TEAMS * TEAM, TEAM, meet, context);
}

static void hold(const void *context, int64_t task, int thread) {
  (void)context, (void)task, (void)thread;
  for (started++; started < 2 + TEAM;) sched_yield();
}

static void *hold_two_threads(void *unused) {
  trm_parallel(2, 2, hold, NULL);
  return unused;
}

static void check_sharing(void) {
  started = 0;
  trm_parallel(TEAMS * TEAM, TEAMS, lead_team, NULL);
  started = 0;
  pthread_t first;
  CHECK(!pthread_create(&first, NULL, hold_two_threads, NULL));
  while (started < 2) sched_yield();
  trm_parallel(2 * TEAM, TEAM, hold, NULL);
  pthread_join(first, NULL);
}

int main(void) {
  check_rounding(FE_DOWNWARD, 0x1.555554p-2F);
  check_rounding(FE_TONEAREST, 0x1.555556p-2F);
  check_sharing();
  submit(NULL);
  pthread_t callers[3];
  for (uintptr_t i = 0; i < 3; i++)
    CHECK(!pthread_create(&callers[i], NULL, submit, (void *)(i + 1)));
  for (int i = 0; i < 3; i++) pthread_join(callers[i], NULL);
  return 0;
}
