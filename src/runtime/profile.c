/* Timing launches, and saving the result. */
#include "runtime/profile.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <unistd.h>

#include "base/folders.h"
#include "base/machine.h"
#include "base/pool.h"

enum {
  MAX_EVENTS = 50000,
  RUNS_BEFORE_REHEARSALS = 4, /* Each later round waits for twice as many. */
  /* One interrupted task would seem to hold up every core, so the quickest of some rounds counts.
   */
  REHEARSAL_ROUNDS = 3,
};
static const int REHEARSED_CORES[TRM_CORE_COUNTS] = {16, 64};

static const char page[] = {
#include "report.inc"
};

const char *trm_profile_folder(const trm_session_options *options) {
  const char *folder = options->profile_dir ? options->profile_dir : getenv("TREMULA_PROFILE");
  return folder && *folder ? folder : NULL;
}

void trm_start_profile(trm_session *session) {
  static atomic_int sessions;
  const char *folder = trm_profile_folder(&session->options);
  if (!folder) return;
  trm_make_folders(folder, 0777);
  trm_arena *arena = &session->arena;
  char *whole = realpath(folder, TRM_NEW(trm_scratch(), char, PATH_MAX));
  if (!whole || access(trm_format(trm_scratch(), "%s/.", whole), W_OK))
    trm_raise(TRM_SYSTEM, "cannot save a profile in '%s': %s", folder, strerror(errno));
  trm_profile *profile = TRM_NEW(arena, trm_profile, 1);
  int launches = session->executable.launches.count;
  *profile =
      (trm_profile){.stem = trm_format(arena, "%s/tremula-%d-%d", whole, getpid(), ++sessions),
                    .tallies = TRM_NEW(arena, trm_tally, launches),
                    .events = TRM_NEW(arena, trm_event, MAX_EVENTS),
                    .is_saved = true,
                    .measured = TRM_NEW(arena, trm_prediction, launches)};
  for (int i = 0; i < TRM_CORE_COUNTS; i++)
    profile->rehearsals[i] =
        (trm_rehearsal){REHEARSED_CORES[i], TRM_NEW(arena, trm_prediction, launches)};
  session->profile = profile;
}

/* What lies on a tape must keep its place from one pass to the other, so those never rehearse. */
void trm_plan_rehearsal(trm_session *session) {
  trm_profile *profile = session->profile;
  const trm_executable *executable = &session->executable;
  profile->rehearsal = NULL;
  if (!session->is_arranged || executable->pause || strcmp(executable->backend, "cpu") != 0) return;
  int round = profile->rehearsed / TRM_CORE_COUNTS;
  bool is_due = round < REHEARSAL_ROUNDS && profile->runs >= RUNS_BEFORE_REHEARSALS << round;
  trm_rehearsal *next = &profile->rehearsals[profile->rehearsed % TRM_CORE_COUNTS];
  trm_arrange_for(session, is_due ? next->cores : executable->threads);
  if (!is_due) return;
  memset(profile->measured, 0, (size_t)executable->launches.count * sizeof *profile->measured);
  profile->rehearsal = next;
  profile->saved_nanoseconds = 0;
  trm_rehearse(&profile->saved_nanoseconds);
}

void trm_warm_rehearsal(trm_session *session) {
  for (int i = 0; session->profile->rehearsal && i < session->replica_count; i++)
    memset((void *)session->replicas[i].bases[TRM_BASE_WORK], 0, session->executable.working_bytes);
}

void trm_record_launch(trm_profile *profile, int launch, int replica, int64_t start) {
  int64_t nanoseconds = trm_nanoseconds() - start;
  if (profile->rehearsal) {
    profile->measured[launch].serial += nanoseconds;
    profile->measured[launch].parallel += nanoseconds - profile->saved_nanoseconds;
    profile->saved_nanoseconds = 0;
    return;
  }
  profile->tallies[launch].nanoseconds += nanoseconds;
  profile->tallies[launch].calls++;
  if (profile->event_count < MAX_EVENTS)
    profile->events[profile->event_count++] = (trm_event){launch, replica, start, nanoseconds};
}

static void write_file(const char *stem, const char *extension, const trm_text *text) {
  const char *path = trm_format(trm_scratch(), "%s%s", stem, extension);
  FILE *file = fopen(path, "we");
  bool is_written = file && fwrite(text->chars, 1, text->length, file) == text->length;
  if (!file || fclose(file) || !is_written)
    trm_raise(TRM_SYSTEM, "cannot write '%s': %s", path, strerror(errno));
}

static trm_status save(trm_session *session) {
  TRM_ENTER();
  static const char marker[] = "{/* the data */}";
  const char *gap = strstr(page, marker);
  trm_text html = {.arena = trm_scratch()}, trace = {.arena = trm_scratch()};
  trm_append(&html, "%.*s", (int)(gap - page), page);
  trm_print_report(&html, session);
  trm_append(&html, "%s", gap + strlen(marker));
  write_file(session->profile->stem, ".html", &html);
  trm_print_trace(&trace, session);
  write_file(session->profile->stem, ".trace.json", &trace);
  session->profile->is_saved = true;
  return TRM_LEAVE();
}

/* The run itself succeeded, so a failure to save is only a warning. */
void trm_save_unsaved_profile(trm_session *session) {
  if (!session->profile || session->profile->is_saved) return;
  trm_status status = save(session);
  if (status) fprintf(stderr, "tremula: warning: %s\n", trm_status_message(status));
  trm_status_free(status);
}

static void end_rehearsal(trm_session *session) {
  trm_profile *profile = session->profile;
  trm_rehearse(NULL);
  trm_arrange_for(session, session->executable.threads);
  for (int i = 0; i < session->executable.launches.count; i++) {
    trm_prediction *kept = &profile->rehearsal->launches[i], now = profile->measured[i];
    if (now.serial && (!kept->serial || now.parallel < kept->parallel)) *kept = now;
  }
  if (++profile->rehearsed % TRM_CORE_COUNTS == 0) trm_save_unsaved_profile(session);
}

void trm_record_run(trm_session *session) {
  trm_profile *profile = session->profile;
  profile->is_saved = false;
  if (profile->rehearsal) {
    end_rehearsal(session);
    return;
  }
  profile->runs++;
  if (!(profile->runs & (profile->runs - 1))) trm_save_unsaved_profile(session);
  /* The first run also faults pages in and fills caches: once there is a second, it is left out. */
  if (profile->runs != 1) return;
  int prepared = session->executable.prepare_count;
  memset(profile->tallies + prepared, 0,
         (size_t)(session->executable.launches.count - prepared) * sizeof(trm_tally));
}

trm_status trm_session_save_profile(trm_session *session, trm_text_fn *on_path, void *context) {
  TRM_ENTER();
  trm_session_take_turn(session);
  TRM_REQUIRE(session->profile, "the session has no profile: set profile_dir or TREMULA_PROFILE");
  TRM_REQUIRE(session->profile->runs, "the session has not run yet");
  if (!session->profile->is_saved) trm_propagate(save(session));
  if (on_path) on_path(context, session->profile->stem);
  return TRM_LEAVE();
}
