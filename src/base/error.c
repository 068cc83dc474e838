#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct trm_error {
  trm_code code;
  char message[4096];
};

/* Stands in when even the error cannot be allocated. */
static struct trm_error no_memory = {TRM_OUT_OF_MEMORY, "out of memory"};

static _Thread_local trm_frame *frame;
static _Thread_local trm_context *innermost;

trm_frame *trm_current_frame(void) { return frame; }

void trm_frame_push(trm_frame *entered) {
  entered->outer = frame;
  entered->context = innermost;
  entered->scratch = (trm_arena){0};
  entered->symbols = frame ? frame->symbols : NULL;
  entered->status = NULL;
  entered->release = NULL;
  frame = entered;
}

trm_status trm_frame_pop(void) {
  trm_frame *left = frame;
  frame = left->outer;
  innermost = left->context;
  trm_arena_free(&left->scratch);
  if (left->release) left->release(left->resource);
  return left->status;
}

void trm_on_leave(void (*release)(void *), void *resource) {
  frame->release = release;
  frame->resource = resource;
}

trm_arena *trm_scratch(void) { return &frame->scratch; }

void trm_context_push(trm_context *context) {
  context->outer = innermost;
  innermost = context;
}

void trm_context_pop(trm_context *context) { innermost = context->outer; }

void trm_describe_context(char *out, size_t capacity) {
  *out = 0;
  if (innermost) innermost->describe(innermost->subject, out, capacity);
}

void trm_describe_string(const void *subject, char *out, size_t capacity) {
  snprintf(out, capacity, "%s", (const char *)subject);
}

/* Outermost first. Half of the room is kept for the message itself. */
static size_t describe_all(const trm_context *context, char *out, size_t capacity) {
  if (!context) return 0;
  size_t used = describe_all(context->outer, out, capacity);
  if (used + 3 >= capacity) return used;
  context->describe(context->subject, out + used, capacity - used - 2);
  used += strlen(out + used);
  return used + (size_t)snprintf(out + used, 3, ": ");
}

void trm_raise(trm_code code, const char *format, ...) {
  struct trm_error *error = trm_allocator(sizeof *error);
  if (error) {
    error->code = code;
    size_t used = describe_all(innermost, error->message, sizeof error->message / 2);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message + used, sizeof error->message - used, format, arguments);
    va_end(arguments);
  }
  frame->status = error ? error : &no_memory;
  longjmp(frame->jump, 1);
}

void trm_propagate(trm_status status) {
  if (!status) return;
  frame->status = status;
  longjmp(frame->jump, 1);
}

trm_code trm_status_code(trm_status status) { return status ? status->code : TRM_OK; }

const char *trm_status_message(trm_status status) { return status ? status->message : ""; }

void trm_status_free(trm_status status) {
  if (status != &no_memory) free(status);
}

const char *trm_version(void) { return TRM_VERSION; }
