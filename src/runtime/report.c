/* A profile as JSON: what report.html draws, and a trace. */
#include <inttypes.h>
#include <stdlib.h>

#include "runtime/profile.h"

/* Bytes that are not UTF-8 would make the file unreadable, so each becomes U+FFFD. */
static int sequence_length(const unsigned char *at) {
  int length = *at < 0x80   ? 1
               : *at < 0xc2 ? 0
               : *at < 0xe0 ? 2
               : *at < 0xf0 ? 3
               : *at < 0xf5 ? 4
                            : 0;
  for (int i = 1; i < length; i++)
    if (at[i] >> 6 != 2) return 0;
  return length;
}

static void print_string(trm_text *text, const char *string) {
  trm_append(text, "\"");
  for (const unsigned char *at = (const unsigned char *)(string ? string : ""); *at;) {
    int length = sequence_length(at);
    if (!length || *at < ' ' || *at == '"' || *at == '\\' || *at == '<')
      trm_append(text, "\\u%04x", length ? *at : 0xfffd);
    else
      trm_append(text, "%.*s", length, at);
    at += TRM_MAX(length, 1);
  }
  trm_append(text, "\"");
}

static void print_source(trm_text *text, const trm_source *source) {
  trm_append(text, "{\"type\":");
  print_string(text, source->type);
  trm_append(text, ",\"name\":");
  print_string(text, source->origin.name);
  trm_append(text, ",\"file\":");
  print_string(text, source->origin.file);
  trm_append(text, ",\"line\":%d,\"gradient\":%d}", source->origin.line, source->is_gradient);
}

static int64_t bytes_of(trm_tensors tensors, int count) {
  int64_t total = 0;
  for (int i = 0; i < count; i++) total += (int64_t)trm_type_bytes(&tensors.at[i]->type);
  return total;
}

static trm_work work_of(const trm_session *session, const trm_launch *launch) {
  const trm_op *op = launch->op;
  if (!op) return (trm_work){.name = "Copy", .bytes = 2 * launch->amount};
  trm_work work = {
      op->def->name, &op->source, op->source != NULL, 0,
      bytes_of(op->inputs, op->inputs.count) + bytes_of(op->outputs, op->outputs.count)};
  if (session->backend->describe) session->backend->describe(op, &work);
  return work;
}

static void print_launch(trm_text *text, const trm_session *session, int index) {
  const trm_launch *launch = &session->plan.launches.at[index];
  trm_tally tally = session->profile->tallies[index];
  trm_work work = work_of(session, launch);
  trm_text steps = {.arena = trm_scratch()};
  const trm_op *op = launch->op;
  if (op && op->def->print) op->def->print(&steps, op);
  trm_append(text,
             "{\"index\":%d,\"position\":%d,\"prepares\":%d,\"nanoseconds\":%" PRId64
             ",\"calls\":%" PRId64 ",\"flops\":%.0f,\"bytes\":%" PRId64 ",\"name\":",
             index, launch->position, index < session->plan.prepare_count, tally.nanoseconds,
             tally.calls, work.flops, work.bytes);
  print_string(text, work.name);
  trm_append(text, ",\"steps\":");
  print_string(text, trm_text_chars(&steps));
  trm_append(text, ",\"result\":");
  print_string(text, op && op->outputs.count ? trm_show(&op->outputs.at[0]->type).text : "");
  trm_append(text, ",\"ops\":[");
  for (int i = 0; i < work.source_count; i++) {
    if (i) trm_append(text, ",");
    print_source(text, work.sources[i]);
  }
  trm_append(text, "]}");
}

static void print_buffer(trm_text *text, const trm_planned *buffer) {
  const trm_tensor *x = buffer->first;
  trm_append(text, "{\"bytes\":%zu,\"start\":%d,\"end\":%d,\"type\":", buffer->span.bytes,
             buffer->span.start, buffer->span.end);
  print_string(text, x ? trm_show(&x->type).text : "");
  if (x && x->producer && x->producer->source) {
    trm_append(text, ",\"op\":");
    print_source(text, x->producer->source);
  }
  trm_append(text, "}");
}

void trm_print_report(trm_text *text, const trm_session *session) {
  const trm_plan *plan = &session->plan;
  trm_tensors variables = trm_program_main(&session->program)->inputs;
  trm_append(text,
             "{\"device\":\"%s\",\"threads\":%d,\"replicas\":%d,\"runs\":%" PRId64
             ",\"workingBytes\":%zu,\"preparedBytes\":%zu,\"variableBytes\":%" PRId64
             ",\"kernels\":[",
             session->backend->name, session->program.threads, session->replica_count,
             TRM_MAX(session->profile->runs - 1, 1), plan->working_bytes, plan->prepared_bytes,
             bytes_of(variables, variables.count));
  for (int i = 0, printed = 0; i < plan->launches.count; i++) {
    if (!session->profile->tallies[i].calls) continue;
    trm_append(text, printed++ ? ",\n" : "\n");
    print_launch(text, session, i);
  }
  trm_append(text, "],\"buffers\":[");
  for (int i = 0; i < plan->working.count; i++) {
    trm_append(text, i ? ",\n" : "\n");
    print_buffer(text, &plan->working.at[i]);
  }
  trm_append(text, "]}");
}

void trm_print_trace(trm_text *text, const trm_session *session) {
  const trm_profile *profile = session->profile;
  trm_append(text, "{\"traceEvents\":[");
  for (int i = 0; i < profile->event_count; i++) {
    trm_event event = profile->events[i];
    trm_work work = work_of(session, &session->plan.launches.at[event.launch]);
    char label[512] = "";
    if (work.source_count) trm_describe_source(work.sources[0], label, sizeof label);
    int64_t start = event.start - profile->events[0].start;
    trm_append(text,
               "%s\n{\"ph\":\"X\",\"pid\":0,\"tid\":%d,\"ts\":%" PRId64 ".%03d,\"dur\":%" PRId64
               ".%03d,\"args\":{\"kernel\":%d},\"name\":",
               i ? "," : "", event.replica, start / 1000, (int)(start % 1000),
               event.nanoseconds / 1000, (int)(event.nanoseconds % 1000), event.launch);
    print_string(text, *label ? label : work.name);
    trm_append(text, "}");
  }
  trm_append(text, "]}\n");
}
