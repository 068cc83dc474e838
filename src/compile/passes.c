/* Running passes. */
#include <string.h>

#include "compile/program.h"

/* Most are passes. "attend" and "narrow" are parts of `lower`, "winograd" a choice of `layout`, and
 * "reuse" one of the planner. */
static const char OPTIMISATIONS[] =
    "attend,narrow,simplify,advance,codes,layout,winograd,bias,fuse,hoist,chain,reuse";

static const char *next_name(const char *names) {
  names += strcspn(names, ",");
  return names + (*names == ',');
}

static bool lists(const char *names, const char *name, size_t length) {
  for (; names && *names; names = next_name(names))
    if (strcspn(names, ",") == length && !memcmp(names, name, length)) return true;
  return false;
}

void trm_check_disabled(const trm_session_options *options) {
  for (const char *name = options->disabled_passes; name && *name; name = next_name(name)) {
    size_t length = strcspn(name, ",");
    TRM_REQUIRE(!length || lists(OPTIMISATIONS, name, length),
                "'%.*s' is no optimisation that can be disabled; those are %s", (int)length, name,
                OPTIMISATIONS);
  }
}

bool trm_is_disabled(const trm_program *program, const char *pass) {
  return lists(program->options->disabled_passes, pass, strlen(pass));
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
