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

void trm_append_json(trm_text *text, const char *string) {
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
