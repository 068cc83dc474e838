/* tremula bench. */
#include <inttypes.h>
#include <stdlib.h>

#include "cli.h"

enum { MIN_RUNS = 3, MAX_RUNS = 1000000 };

static const char *show_time(double seconds) {
  if (seconds < 1e-3) return cli_format("%.2f us", seconds * 1e6);
  return seconds < 1 ? cli_format("%.2f ms", seconds * 1e3) : cli_format("%.2f s", seconds);
}

static double timed_step(const cli_job *job) {
  double start = cli_seconds();
  cli_step(job);
  return cli_seconds() - start;
}

static int compare_times(const void *first, const void *second) {
  double a = *(const double *)first, b = *(const double *)second;
  return (a > b) - (a < b);
}

static double time_limit(const char *text) {
  char *end;
  double seconds = strtod(text, &end);
  if (*end || !(seconds > 0))
    cli_fail(EXIT_USAGE, "--seconds needs a positive number, not '%s'", text);
  return seconds;
}

int cli_bench(const cli_arguments *arguments) {
  if (arguments->runs && arguments->seconds)
    cli_fail(EXIT_USAGE, "give --runs or --seconds, not both");
  int64_t runs = arguments->runs ? cli_number("--runs", arguments->runs, 1) : MAX_RUNS;
  if (runs > MAX_RUNS) cli_fail(EXIT_USAGE, "--runs can be at most %d", MAX_RUNS);
  double limit = arguments->seconds ? time_limit(arguments->seconds) : 2;

  double start = cli_seconds();
  cli_job *job = cli_open(arguments);
  cli_start(job, (trm_session_options){0});
  double opening = cli_seconds() - start, first = timed_step(job);
  trm_runner_info info;
  cli_check(trm_runner_describe(job->runner, &info));
  if (info.device)
    printf("device     %s, %d thread%s\n", info.device, info.threads, info.threads == 1 ? "" : "s");
  printf("import     %s\n", show_time(opening + info.import_seconds));
  printf("compile    %s, %" PRId64 " launches, %.1f MB of working memory\n",
         show_time(info.compile_seconds), info.launches, (double)info.working_bytes * 1e-6);
  printf("first run  %s\n", show_time(first - info.import_seconds - info.compile_seconds));
  fflush(stdout);

  double *times = cli_alloc((size_t)runs * sizeof *times), total = 0;
  int count = 0;
  for (; count < runs && (arguments->runs || count < MIN_RUNS || total < limit); count++) {
    times[count] = timed_step(job);
    total += times[count];
  }
  qsort(times, (size_t)count, sizeof *times, compare_times);
  printf("runs       %d, %.1f per second\n", count, count / total);
  printf("fastest    %s\n", show_time(times[0]));
  printf("median     %s\n", show_time(times[count / 2]));
  printf("90%% under  %s\n", show_time(times[count * 9 / 10]));
  return 0;
}
