#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static void make_room(trm_text *text, size_t added) {
  if (text->length + added < text->capacity) return;
  size_t capacity = 2 * text->length + added + 1;
  char *grown = trm_alloc(text->arena, capacity, 1);
  if (text->length) memcpy(grown, text->chars, text->length);
  text->chars = grown;
  text->capacity = capacity;
}

static void append(trm_text *text, const char *format, va_list arguments) {
  va_list again;
  va_copy(again, arguments);
  size_t added = (size_t)vsnprintf(NULL, 0, format, again);
  va_end(again);
  make_room(text, added);
  vsnprintf(text->chars + text->length, added + 1, format, arguments);
  text->length += added;
}

void trm_append_bytes(trm_text *text, const void *data, size_t bytes) {
  make_room(text, bytes);
  if (bytes) memcpy(text->chars + text->length, data, bytes);
  text->length += bytes;
}

void trm_append(trm_text *text, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  append(text, format, arguments);
  va_end(arguments);
}

char *trm_format(trm_arena *arena, const char *format, ...) {
  trm_text text = {.arena = arena};
  va_list arguments;
  va_start(arguments, format);
  append(&text, format, arguments);
  va_end(arguments);
  return text.chars;
}
