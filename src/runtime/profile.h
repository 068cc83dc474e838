/* Where a session's time and memory go. */
#ifndef TRM_RUNTIME_PROFILE_H
#define TRM_RUNTIME_PROFILE_H

#include "runtime/session.h"

typedef struct trm_tally {
  int64_t nanoseconds, calls;
} trm_tally;

typedef struct trm_event {
  int launch, replica;
  int64_t start, nanoseconds;
} trm_event;

/* A launch's nanoseconds on one core, and on many. */
typedef struct trm_prediction {
  int64_t serial, parallel;
} trm_prediction;

/* What runs for more cores than there may be have found: see trm_rehearse. */
typedef struct trm_rehearsal {
  int cores;
  trm_prediction *launches; /* Each from the run in which it was quickest. */
} trm_rehearsal;

enum { TRM_CORE_COUNTS = 2 };

struct trm_profile {
  const char *stem;   /* The files' path, without an extension. */
  trm_tally *tallies; /* By launch. */
  trm_event *events;  /* Of the first launches to run. */
  int event_count;
  int64_t runs; /* Without rehearsals. */
  bool is_saved;
  trm_rehearsal rehearsals[TRM_CORE_COUNTS];
  int rehearsed;             /* How many runs were rehearsals. They take the counts in turn. */
  trm_rehearsal *rehearsal;  /* That this run is for, or NULL. */
  trm_prediction *measured;  /* In this run, by launch. */
  int64_t saved_nanoseconds; /* In the current launch of a rehearsal. */
};

/* Where the options or the environment want profiles, or NULL. */
const char *trm_profile_folder(const trm_session_options *options);
/* Starts the session's profile, if one is wanted. */
void trm_start_profile(trm_session *session);
/* Before a run takes its memory: makes it a rehearsal, if one is due. */
void trm_plan_rehearsal(trm_session *session);
/* After that: touches the memory, so that no task is timed with its page faults. */
void trm_warm_rehearsal(trm_session *session);

/* Counts a launch that began at `start` and ends now. */
void trm_record_launch(trm_profile *profile, int launch, int replica, int64_t start);
/* Saves the files after runs 1, 2, 4, 8..., so that a process which is killed leaves them. */
void trm_record_run(trm_session *session);

/* Does nothing if the session has no profile. */
void trm_save_unsaved_profile(trm_session *session);

/* The page's data, and the events in the Trace Event Format. Both are JSON with no '<' in it. */
void trm_print_report(trm_text *text, const trm_session *session);
void trm_print_trace(trm_text *text, const trm_session *session);

#endif
