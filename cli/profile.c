/* tremula profile. */
#include "cli.h"

enum { MIN_RUNS = 3, MAX_RUNS = 10000 };

static void print_paths(void *context, const char *stem) {
  (void)context;
  printf("report  %s.html\ntrace   %s.trace.json\n", cli_printable(stem), cli_printable(stem));
}

int cli_profile(const cli_arguments *arguments) {
  int64_t runs = arguments->runs ? cli_number("--runs", arguments->runs, 1) + 1 : MAX_RUNS;
  cli_job *job = cli_open(arguments);
  cli_start(job, (trm_session_options){.profile_dir =
                                           arguments->output_dir ? arguments->output_dir : "."});
  cli_step(job);
  double end = cli_seconds() + 1;
  for (int64_t i = 1; i < runs && (arguments->runs || i < MIN_RUNS || cli_seconds() < end); i++)
    cli_step(job);
  cli_check(trm_runner_save_profiles(job->runner, print_paths, NULL));
  return 0;
}
