/* Running passes. */
#include <string.h>

#include "compile/program.h"

bool trm_is_disabled(const trm_program *program, const char *pass) {
  const char *names = program->options->disabled_passes;
  while (names && *names) {
    size_t length = strcspn(names, ",");
    if (length == strlen(pass) && !memcmp(names, pass, length)) return true;
    names += length + (names[length] == ',');
  }
  return false;
}

void trm_report_progress(const trm_program *program, int percent) {
  const trm_session_options *options = program->options;
  if (options->on_progress) options->on_progress(options->context, percent);
}

void trm_run_passes(trm_program *program, const trm_pass *passes) {
  const trm_session_options *options = program->options;
  for (const trm_pass *pass = passes; pass->name; pass++) {
    if (!pass->is_required && trm_is_disabled(program, pass->name)) continue;
    trm_arena mark = *trm_scratch();
    pass->run(program);
    trm_verify_program(program->module);
    if (options->on_program) {
      trm_text text = {.arena = trm_scratch()};
      trm_print_module(&text, program->module);
      options->on_program(options->context, pass->name, trm_text_chars(&text));
    }
    trm_arena_rewind(trm_scratch(), mark);
  }
}
