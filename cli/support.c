/* Failures, memory, text and files, for every subcommand. */
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "cli.h"

typedef struct kept {
  struct kept *previous;
  void (*release)(void *);
  void *resource;
} kept;

static kept *last_kept;

static void release_all(void) {
  for (kept *item; (item = last_kept); free(item)) {
    last_kept = item->previous;
    item->release(item->resource);
  }
}

static void *allocated(void *memory) {
  if (memory) return memory;
  fputs("tremula: out of memory\n", stderr);
  exit(EXIT_FAILED);
}

void cli_keep(void (*release)(void *), void *resource) {
  if (!last_kept) atexit(release_all);
  kept *item = allocated(malloc(sizeof *item));
  *item = (kept){last_kept, release, resource};
  last_kept = item;
}

void *cli_alloc(size_t bytes) {
  enum { CACHE_LINE = 64 };
  char *memory = allocated(calloc(bytes + CACHE_LINE, 1));
  cli_keep(free, memory);
  return memory + (-(uintptr_t)memory & (CACHE_LINE - 1));
}

static char *format_list(const char *format, va_list values) {
  char *text;
  if (vasprintf(&text, format, values) < 0) text = NULL;
  cli_keep(free, allocated(text));
  return text;
}

char *cli_format(const char *format, ...) {
  va_list values;
  va_start(values, format);
  char *text = format_list(format, values);
  va_end(values);
  return text;
}

static const char *escape(const char *text, bool keeps_lines) {
  char *escaped = cli_alloc(4 * strlen(text) + 1), *at = escaped;
  for (const unsigned char *c = (const unsigned char *)text; *c; c++) {
    bool is_control = (*c < ' ' || *c == 0x7f) && !(keeps_lines && *c == '\n');
    at += is_control ? sprintf(at, "\\x%02x", *c) : (*at = (char)*c, 1);
  }
  return escaped;
}

const char *cli_printable(const char *text) { return escape(text, false); }

void cli_print_text(const char *text) { fputs(escape(text, true), stdout); }

void cli_fail(int status, const char *format, ...) {
  va_list values;
  va_start(values, format);
  const char *message = format_list(format, values);
  va_end(values);
  fflush(stdout);
  fprintf(stderr, "tremula: %s\n", escape(message, true));
  if (status == EXIT_USAGE) fputs("Try 'tremula --help'.\n", stderr);
  exit(status);
}

void cli_check(trm_status status) {
  if (!status) return;
  int code = trm_status_code(status) == TRM_UNSUPPORTED ? EXIT_UNSUPPORTED : EXIT_FAILED;
  const char *message = cli_format("%s", trm_status_message(status));
  trm_status_free(status);
  cli_fail(code, "%s", message);
}

int64_t cli_number(const char *option, const char *text, int64_t least) {
  char *end;
  errno = 0;
  long long number = strtoll(text, &end, 10);
  if (end == text || *end || errno || number < least)
    cli_fail(EXIT_USAGE, "%s needs a whole number from %" PRId64 " up, not '%s'", option, least,
             text);
  return number;
}

const char *cli_show(const trm_onnx_value *value) {
  const trm_type *type = &value->type;
  const char *text = trm_dtype_name(type->dtype);
  if (!text) text = type->dtype ? cli_format("(type %d)", type->dtype) : "?";
  text = cli_format("%s[%s", text, type->rank < 0 ? "..." : "");
  for (int i = 0; i < type->rank; i++) {
    const char *size = value->dim_names[i] ? cli_printable(value->dim_names[i]) : "?";
    if (type->dims[i] >= 0) size = cli_format("%" PRId64, type->dims[i]);
    text = cli_format("%s%s%s", text, i ? "," : "", size);
  }
  return cli_format("%s]", text);
}

const char *cli_show_type(const trm_type *type) {
  return cli_show(&(trm_onnx_value){.type = *type});
}

double cli_seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

void cli_save(const char *path, bool (*write)(FILE *file, const void *context),
              const void *context) {
  /* A link stays, and the file that it leads to is replaced. What renaming would destroy, such as a
   * pipe or a device, is written through, and so is /dev/stdout, even if it leads to a file. */
  char real[PATH_MAX];
  struct stat facts;
  bool names_a_descriptor = !strncmp(path, "/dev/", 5) || !strncmp(path, "/proc/", 6);
  const char *target = !names_a_descriptor && realpath(path, real) ? real : path;
  bool is_direct = !lstat(target, &facts) && !S_ISREG(facts.st_mode);
  const char *partial = is_direct ? target : cli_format("%s.%d.partial", target, (int)getpid());
  FILE *file = fopen(partial, is_direct ? "wb" : "wbx");
  if (!file) cli_fail(EXIT_FAILED, "%s: cannot be written: %s", path, strerror(errno));
  int error = write(file, context) ? 0 : errno;
  if (fclose(file) && !error) error = errno;
  if (!is_direct && !error && rename(partial, target)) error = errno;
  if (!is_direct && error) unlink(partial);
  if (error) cli_fail(EXIT_FAILED, "%s: cannot be written: %s", path, strerror(error));
}
