/* Assertions for the C tests. A failure prints its line and ends the test program. */
#ifndef TREMULA_TESTS_CHECK_H
#define TREMULA_TESTS_CHECK_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tremula/tremula.h>

static inline void check_at(bool holds, const char *what, const char *file, int line) {
  if (holds) return;
  fprintf(stderr, "%s:%d: %s\n", file, line, what);
  exit(1);
}

static inline void check_status_at(trm_status status, trm_code code, const char *part,
                                   const char *file, int line) {
  const char *message = status ? trm_status_message(status) : "it succeeded";
  check_at(trm_status_code(status) == code && strstr(message, part), message, file, line);
  trm_status_free(status);
}

#define CHECK(condition) check_at(condition, #condition, __FILE__, __LINE__)
#define CHECK_OK(status) check_status_at(status, TRM_OK, "", __FILE__, __LINE__)
/* The call fails with this code, and its message contains `part`. */
#define CHECK_FAILS(status, code, part) check_status_at(status, code, part, __FILE__, __LINE__)

#endif
