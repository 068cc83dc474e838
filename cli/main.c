/* The command line. A subcommand is one row of `commands`, and an option one row of `options`. */
#include <errno.h>
#include <getopt.h>
#include <string.h>

#include "cli.h"

enum {
  RUN = 1 << 0,
  BENCH = 1 << 1,
  INSPECT = 1 << 2,
  PROFILE = 1 << 3,
  EXPORT = 1 << 4,
  ALL = ~0
};

typedef struct {
  const char *name;
  int bit;
  int (*perform)(const cli_arguments *arguments);
  const char *summary;
} command;

static const command commands[] = {
    {"run", RUN, cli_run, "Run a model on .npy files, and print or save its outputs."},
    {"bench", BENCH, cli_bench, "Time a model. An input that has no file is made up."},
    {"inspect", INSPECT, cli_inspect, "List a model's inputs, outputs, ops and unsupported ops."},
    {"profile", PROFILE, cli_profile, "Write an HTML report of where time and memory go."},
    {"export", EXPORT, cli_export, "Write a model as the sources of a standalone C library."},
};

typedef struct {
  const char *name;
  char letter;
  int commands;
  enum { FLAG, VALUE, LIST } kind;
  size_t field;
  const char *value, *help;
} option;

#define FIELD(name) offsetof(cli_arguments, name)

static const option options[] = {
    {"input", 'i', ALL, LIST, FIELD(inputs), "[NAME=]FILE", "a .npy file for an input"},
    {"output", 'o', RUN, LIST, FIELD(outputs), "[NAME=]FILE", "save an output as a .npy file"},
    {"output-dir", 0, RUN, VALUE, FIELD(output_dir), "DIR", "save every output as DIR/NAME.npy"},
    {"output-dir", 0, PROFILE, VALUE, FIELD(output_dir), "DIR", "save the report here (default .)"},
    {"output-dir", 'o', EXPORT, VALUE, FIELD(output_dir), "DIR", "write the library here"},
    {"name", 0, EXPORT, VALUE, FIELD(name), "NAME", "for its files and functions (default model)"},
    {"shape", 0, ALL & ~RUN, LIST, FIELD(shapes), "NAME=2,3", "the shape of an input"},
    {"dim", 0, ALL & ~RUN, LIST, FIELD(dims), "NAME=SIZE", "the size of a symbolic dimension"},
    {"runs", 0, BENCH | PROFILE, VALUE, FIELD(runs), "N", "time this many runs"},
    {"seconds", 0, BENCH, VALUE, FIELD(seconds), "S", "time runs for this long (default 2)"},
    {"graph", 0, INSPECT, FLAG, FIELD(graph), "", "print the imported graph instead"},
    {"passes", 0, INSPECT, FLAG, FIELD(passes), "", "print the program after each pass instead"},
    {"source", 0, INSPECT, FLAG, FIELD(source), "", "print the generated C instead"},
    {"device", 0, ALL & ~EXPORT, VALUE, FIELD(device), "NAME",
     "cpu (the default), cuda or reference"},
    {"threads", 0, ALL, VALUE, FIELD(threads), "N", "use this many threads (default: all cores)"},
    {"check-floating-point", 0, ALL, FLAG, FIELD(check_floating_point), "",
     "stop at the first op that makes a NaN or an infinity"},
    {"disable-passes", 0, ALL, LIST, FIELD(disabled_passes), "A,B", "leave out compiler passes"},
};

enum {
  COMMAND_COUNT = sizeof commands / sizeof *commands,
  OPTION_COUNT = sizeof options / sizeof *options,
  FIRST_LONG_CODE = 256,
};

static int print_usage(void) {
  puts(
      "Usage: tremula COMMAND MODEL.onnx [[NAME=]INPUT.npy...] [OPTION...]\n"
      "       tremula --help | --version\n\n"
      "Compiles an ONNX model to native code.\n\nCommands:");
  for (int i = 0; i < COMMAND_COUNT; i++)
    printf("  %-9s%s\n", commands[i].name, commands[i].summary);
  puts(
      "\n'tremula COMMAND --help' lists a command's options.\n"
      "Exit status: 0 done, 1 failed, 2 wrong command line, 3 the model is not supported.");
  return 0;
}

static int print_help(const command *chosen) {
  printf(
      "Usage: tremula %s MODEL.onnx [[NAME=]INPUT.npy...] [OPTION...]\n\n%s\n"
      "Files that have no NAME follow the model's order.\n\nOptions:\n",
      chosen->name, chosen->summary);
  for (const option *o = options; o < options + OPTION_COUNT; o++)
    if (o->commands & chosen->bit)
      printf("  %4s%-24s%s\n", o->letter ? cli_format("-%c, ", o->letter) : "",
             cli_format("--%s %s", o->name, o->value), o->help);
  return 0;
}

static void append(cli_list *list, const char *item, int capacity) {
  if (!list->at) list->at = cli_alloc((size_t)capacity * sizeof *list->at);
  list->at[list->count++] = item;
}

static void set(cli_arguments *arguments, const option *given, int capacity) {
  void *field = (char *)arguments + given->field;
  if (given->kind == FLAG) *(bool *)field = true;
  if (given->kind == VALUE) *(const char **)field = optarg;
  if (given->kind == LIST) append(field, optarg, capacity);
}

static int code_of(const option *o) {
  return o->letter ? o->letter : FIRST_LONG_CODE + (int)(o - options);
}

static int perform(const command *chosen, int count, char **words) {
  struct option known[OPTION_COUNT + 2] = {{"help", no_argument, NULL, 'h'}};
  const char *letters = ":h";
  for (int i = 0, used = 1; i < OPTION_COUNT; i++) {
    const option *o = &options[i];
    if (!(o->commands & chosen->bit)) continue;
    known[used++] = (struct option){o->name, o->kind != FLAG, NULL, code_of(o)};
    if (o->letter) letters = cli_format("%s%c%s", letters, o->letter, o->kind == FLAG ? "" : ":");
  }
  cli_arguments arguments = {0};
  for (int code; (code = getopt_long(count, words, letters, known, NULL)) != -1;) {
    if (code == 'h') return print_help(chosen);
    if (code == ':') cli_fail(EXIT_USAGE, "%s needs a value", words[optind - 1]);
    if (code == '?')
      cli_fail(EXIT_USAGE, "'%s' has no option %s", chosen->name,
               optopt && optopt < FIRST_LONG_CODE ? cli_format("-%c", optopt) : words[optind - 1]);
    for (int i = 0; i < OPTION_COUNT; i++)
      if (options[i].commands & chosen->bit && code_of(&options[i]) == code)
        set(&arguments, &options[i], count);
  }
  if (optind == count) cli_fail(EXIT_USAGE, "'%s' needs a model", chosen->name);
  arguments.model = words[optind++];
  while (optind < count) append(&arguments.inputs, words[optind++], count);
  return chosen->perform(&arguments);
}

static int dispatch(int count, char **words) {
  if (count < 2) cli_fail(EXIT_USAGE, "a command is needed");
  if (!strcmp(words[1], "--help") || !strcmp(words[1], "-h")) return print_usage();
  if (!strcmp(words[1], "--version")) return printf("tremula %s\n", trm_version()) < 0;
  for (int i = 0; i < COMMAND_COUNT; i++)
    if (!strcmp(words[1], commands[i].name)) return perform(&commands[i], count - 1, words + 1);
  cli_fail(EXIT_USAGE, "there is no command '%s'", words[1]);
}

int main(int count, char **words) {
  int status = dispatch(count, words);
  if (fflush(stdout)) cli_fail(EXIT_FAILED, "the output cannot be written: %s", strerror(errno));
  return status;
}
