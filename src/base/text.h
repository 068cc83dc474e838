/* Growing strings. */
#ifndef TRM_BASE_TEXT_H
#define TRM_BASE_TEXT_H

#include "base/arena.h"

/* Start one as `{.arena = arena}`. */
typedef struct trm_text {
  trm_arena *arena;
  char *chars;
  size_t length, capacity;
} trm_text;

void trm_append(trm_text *text, const char *format, ...) __attribute__((format(printf, 2, 3)));
void trm_append_bytes(trm_text *text, const void *data, size_t bytes);
/* As a JSON string, with no '<' in it. NULL gives an empty one. */
void trm_append_json(trm_text *text, const char *string);
char *trm_format(trm_arena *arena, const char *format, ...) __attribute__((format(printf, 2, 3)));

static inline const char *trm_text_chars(const trm_text *text) {
  return text->chars ? text->chars : "";
}

#endif
