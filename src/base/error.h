/* Errors. Inside the library they are raised, and unwind to the nearest TRM_ENTER, which returns
 * them as a status. Code between the two holds its resources in arenas and checks nothing. */
#ifndef TRM_BASE_ERROR_H
#define TRM_BASE_ERROR_H

#include <setjmp.h>
#include <tremula/base.h>

#include "base/arena.h"

/* Says what the thread is working on. Messages raised meanwhile start with the description. */
typedef struct trm_context {
  void (*describe)(const void *subject, char *out, size_t capacity);
  const void *subject;
  struct trm_context *outer;
} trm_context;

void trm_context_push(trm_context *context);
void trm_context_pop(trm_context *context);
/* The innermost description, or nothing. */
void trm_describe_context(char *out, size_t capacity);
/* A `describe` for a subject that is a string. */
void trm_describe_string(const void *subject, char *out, size_t capacity);

_Noreturn void trm_raise(trm_code code, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
/* Raises again, and takes ownership of, a status that a nested call returned. Ignores NULL. */
void trm_propagate(trm_status status);

#define TRM_REQUIRE(condition, ...) ((condition) ? (void)0 : trm_raise(TRM_INVALID, __VA_ARGS__))
#define TRM_ASSERT(condition) \
  ((condition) ? (void)0      \
               : trm_raise(TRM_INTERNAL, "internal error in %s: %s", __func__, #condition))

/* Freed when the nearest TRM_ENTER ends, either way. */
trm_arena *trm_scratch(void);

/* Calls `release(resource)` when the nearest TRM_ENTER ends. Once for each; it does not allocate.
 */
void trm_on_leave(void (*release)(void *), void *resource);

typedef struct trm_frame {
  jmp_buf jump;
  struct trm_frame *outer;
  trm_context *context;
  trm_arena scratch;
  struct trm_symbols *symbols; /* See base/size.h. A frame starts with those of the outer one. */
  trm_status status;
  void (*release)(void *);
  void *resource;
} trm_frame;

/* NULL outside any TRM_ENTER. */
trm_frame *trm_current_frame(void);
void trm_frame_push(trm_frame *frame);
trm_status trm_frame_pop(void);

/* A function that returns trm_status starts with TRM_ENTER() and ends with `return TRM_LEAVE()`. */
#define TRM_ENTER()            \
  trm_frame trm_frame_;        \
  trm_frame_push(&trm_frame_); \
  if (setjmp(trm_frame_.jump)) return trm_frame_pop()
#define TRM_LEAVE() trm_frame_pop()

#endif
