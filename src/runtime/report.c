/* A profile as JSON: what report.html draws, and a trace. */
#include <inttypes.h>
#include <stdlib.h>

#include "runtime/profile.h"

static void print_source(trm_text *text, const trm_source *source) {
  trm_append(text, "{\"type\":");
  trm_append_json(text, source->type);
  trm_append(text, ",\"name\":");
  trm_append_json(text, source->origin.name);
  trm_append(text, ",\"file\":");
  trm_append_json(text, source->origin.file);
  trm_append(text, ",\"line\":%d,\"gradient\":%d}", source->origin.line, source->is_gradient);
}

static trm_work work_of(const trm_launch *launch) {
  const trm_operation *op = launch->op;
  if (!op) return (trm_work){.bytes = 2 * launch->amount};
  trm_work work = {0};
  for (int i = 0; i < op->input_count + op->output_count; i++)
    work.bytes += (int64_t)trm_type_bytes(trm_operand_type(op, i));
  if (op->routine->measure) op->routine->measure(op, &work);
  return work;
}

static const char *name_of(const trm_launch *launch) {
  return launch->op ? launch->op->routine->name : "Copy";
}

static void print_launch(trm_text *text, const trm_session *session, int index) {
  const trm_launch *launch = &session->executable.launches.at[index];
  trm_tally tally = session->profile->tallies[index];
  trm_work work = work_of(launch);
  const trm_operation *op = launch->op;
  trm_append(text,
             "{\"index\":%d,\"position\":%d,\"prepares\":%d,\"nanoseconds\":%" PRId64
             ",\"calls\":%" PRId64 ",\"flops\":%.0f,\"bytes\":%" PRId64 ",\"name\":",
             index, launch->position, index < session->executable.prepare_count, tally.nanoseconds,
             tally.calls, work.flops, work.bytes);
  trm_append_json(text, name_of(launch));
  trm_append(text, ",\"steps\":");
  trm_append_json(text, op ? op->steps : NULL);
  trm_append(text, ",\"result\":");
  trm_append_json(text, op && op->output_count ? trm_show(op->outputs[0]).text : "");
  const trm_profile *profile = session->profile;
  trm_append(text, ",\"serial\":[");
  for (int i = 0; i < TRM_MIN(profile->rehearsed, TRM_CORE_COUNTS); i++)
    trm_append(text, "%s%" PRId64, i ? "," : "", profile->rehearsals[i].launches[index].serial);
  trm_append(text, "],\"predicted\":[");
  for (int i = 0; i < TRM_MIN(profile->rehearsed, TRM_CORE_COUNTS); i++)
    trm_append(text, "%s%" PRId64, i ? "," : "", profile->rehearsals[i].launches[index].parallel);
  trm_append(text, "],\"ops\":[");
  for (int i = 0; op && i < op->source_count; i++) {
    if (i) trm_append(text, ",");
    print_source(text, op->sources[i]);
  }
  trm_append(text, "]}");
}

static void print_buffer(trm_text *text, const trm_planned *buffer) {
  trm_append(text, "{\"bytes\":%zu,\"start\":%d,\"end\":%d,\"type\":", buffer->span.bytes,
             buffer->span.start, buffer->span.end);
  trm_append_json(text, trm_show(buffer->type).text);
  if (buffer->source) {
    trm_append(text, ",\"op\":");
    print_source(text, buffer->source);
  }
  trm_append(text, "}");
}

void trm_print_report(trm_text *text, const trm_session *session) {
  const trm_executable *executable = &session->executable;
  int64_t variable_bytes = 0;
  for (int i = 0; i < executable->variables.count; i++)
    variable_bytes += (int64_t)trm_type_bytes(&executable->variables.at[i].type);
  trm_append(text,
             "{\"device\":\"%s\",\"threads\":%d,\"replicas\":%d,\"runs\":%" PRId64
             ",\"workingBytes\":%zu,\"preparedBytes\":%zu,\"variableBytes\":%" PRId64
             ",\"kernels\":[",
             executable->backend, session->executable.threads, session->replica_count,
             TRM_MAX(session->profile->runs - 1, 1), executable->working_bytes,
             executable->prepared_bytes, variable_bytes);
  for (int i = 0, printed = 0; i < executable->launches.count; i++) {
    if (!session->profile->tallies[i].calls) continue;
    trm_append(text, printed++ ? ",\n" : "\n");
    print_launch(text, session, i);
  }
  trm_append(text, "],\"rehearsed\":[");
  for (int i = 0; i < TRM_MIN(session->profile->rehearsed, TRM_CORE_COUNTS); i++)
    trm_append(text, "%s%d", i ? "," : "", session->profile->rehearsals[i].cores);
  trm_append(text, "],\"buffers\":[");
  for (int i = 0; i < executable->working.count; i++) {
    trm_append(text, i ? ",\n" : "\n");
    print_buffer(text, &executable->working.at[i]);
  }
  trm_append(text, "]}");
}

void trm_print_trace(trm_text *text, const trm_session *session) {
  const trm_profile *profile = session->profile;
  trm_append(text, "{\"traceEvents\":[");
  for (int i = 0; i < profile->event_count; i++) {
    trm_event event = profile->events[i];
    const trm_launch *launch = &session->executable.launches.at[event.launch];
    char label[512] = "";
    if (launch->op && launch->op->source_count)
      trm_describe_source(launch->op->sources[0], label, sizeof label);
    int64_t start = event.start - profile->events[0].start;
    trm_append(text,
               "%s\n{\"ph\":\"X\",\"pid\":0,\"tid\":%d,\"ts\":%" PRId64 ".%03d,\"dur\":%" PRId64
               ".%03d,\"args\":{\"kernel\":%d},\"name\":",
               i ? "," : "", event.replica, start / 1000, (int)(start % 1000),
               event.nanoseconds / 1000, (int)(event.nanoseconds % 1000), event.launch);
    trm_append_json(text, *label ? label : name_of(launch));
    trm_append(text, "}");
  }
  trm_append(text, "]}\n");
}
