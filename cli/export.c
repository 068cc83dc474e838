/* tremula export: writes a model as the sources of a C library. */
#include "cli.h"

int cli_export(const cli_arguments *arguments) {
  if (!arguments->output_dir) cli_fail(EXIT_USAGE, "'export' needs a folder: -o DIR");
  const cli_job *job = cli_open(arguments);
  trm_session_options compiling = cli_options(arguments, (trm_session_options){0});
  const char *folder = arguments->output_dir;
  cli_check(
      trm_onnx_export(job->model, &(trm_export_options){folder, arguments->name, &compiling}));
  printf("Wrote %s. Its header is in %s/include.\n", cli_printable(folder), cli_printable(folder));
  return 0;
}
