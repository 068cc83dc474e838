/* The texts of a library. A model's names enter them only as identifiers that are made here, or
 * with every unusual byte escaped. */
#include <ctype.h>
#include <inttypes.h>

#include "backend/cpu/toolchain.h"
#include "export/export.h"
#include "runtime/standalone/weights_file.h"
#include "runtime/variables.h"
#include "transform/step/stepper.h"

#define FORMAT(...) trm_format(trm_scratch(), __VA_ARGS__)

enum { LONGEST_IDENTIFIER = 48, BYTES_A_LINE = 24, HEADER_ALIGNMENT = 8 };

static bool is_letter_or_digit(char c) { return isascii(c) && isalnum(c); }

/* Fit for a string literal and for a comment. */
static const char *escaped(const char *text) {
  trm_text out = {.arena = trm_scratch()};
  for (const char *at = text; *at; at++) {
    bool ends_or_starts_comment = *at == '*' && (at[1] == '/' || (at > text && at[-1] == '/'));
    if (is_letter_or_digit(*at) ||
        (strchr(" _.,:;'-+*/=<>!()[]{}", *at) && !ends_or_starts_comment))
      trm_append(&out, "%c", *at);
    else
      trm_append(&out, *at == '"' ? "\\\"" : "\\%03o", (unsigned char)*at);
  }
  return trm_text_chars(&out);
}

/* The prefix keeps it apart from keywords and macros. */
static const char *identifier(trm_table *taken, const char *prefix, const char *text) {
  char *name = FORMAT("%s%.*s", prefix, LONGEST_IDENTIFIER, text);
  for (char *at = name; *at; at++)
    if (!is_letter_or_digit(*at)) *at = '_';
  const char *stem = name;
  for (int copy = 2; trm_table_find(taken, name, strlen(name)); copy++)
    name = FORMAT("%s_%d", stem, copy);
  *trm_table_slot(taken, name, strlen(name)) = name;
  return name;
}

/* Narrow floats come as their bits. */
static const char *c_type(trm_dtype dtype) {
  if (dtype == TRM_FLOAT32 || dtype == TRM_FLOAT64)
    return dtype == TRM_FLOAT32 ? "float" : "double";
  bool is_signed = !trm_is_float(dtype) && !trm_is_unsigned(dtype) && !trm_is_nibble(dtype);
  return FORMAT("%sint%zu_t", is_signed ? "" : "u", 8 * trm_dtype_size(dtype));
}

/* The types that safetensors lacks are stored as bytes. */
static const char *stored_type(trm_dtype dtype) {
  switch (dtype) {
  case TRM_BOOL: return "BOOL";
  case TRM_BFLOAT16: return "BF16";
  case TRM_FLOAT8_E4M3FN: return "F8_E4M3";
  case TRM_FLOAT8_E5M2: return "F8_E5M2";
  case TRM_INT8: return "I8";
  default: break;
  }
  size_t bytes = trm_dtype_size(dtype);
  return FORMAT("%c%zu",
                bytes > 1 && trm_is_float(dtype)       ? 'F'
                : bytes == 1 || trm_is_unsigned(dtype) ? 'U'
                                                       : 'I',
                8 * bytes);
}

const char *trm_weights_header(const trm_export *e) {
  trm_text table = {.arena = trm_scratch()}, text = {.arena = trm_scratch()};
  size_t offset = 0;
  for (const trm_stored *each = e->tensors.at; each < e->tensors.at + e->tensors.count; each++) {
    trm_append(&table, ",");
    trm_append_json(&table, each->name);
    trm_append(&table, ":{\"dtype\":\"%s\",\"shape\":[", stored_type(each->type.dtype));
    for (int i = 0; i < each->type.rank; i++)
      trm_append(&table, "%s%" PRId64, i ? "," : "", each->type.dims[i]);
    trm_append(&table, "],\"data_offsets\":[%zu,%zu]}", offset,
               offset + trm_type_bytes(&each->type));
    offset += trm_type_bytes(&each->type);
  }
  trm_append(&text,
             TRM_WEIGHTS_FORMAT TRM_WEIGHTS_VERSION TRM_WEIGHTS_MODEL
             "%016" PRIx64 TRM_WEIGHTS_CHECKSUM "%016d\"}%s}",
             trm_weights_checksum(e->model_hash, trm_text_chars(&table), table.length), 0,
             trm_text_chars(&table));
  while (text.length % HEADER_ALIGNMENT) trm_append(&text, " ");
  return text.chars;
}

/* The library's functions, which the header declares and the source defines. */

typedef struct {
  const trm_export *e;
  const char *name;
  const trm_stream_info *streams;
  int stream_count;
  const char **stream_names, **size_names;
  const char *sizes_parameter;
  bool defines;
  trm_text text;
} interface;

static interface start_interface(const trm_export *e, bool defines) {
  const trm_executable *executable = trm_first_executable(e);
  interface c = {e,
                 e->options.name,
                 executable->streams.at,
                 executable->streams.count,
                 TRM_NEW(trm_scratch(), const char *, executable->streams.count),
                 TRM_NEW(trm_scratch(), const char *, e->size_names.count),
                 e->size_names.count ? FORMAT(", const %s_sizes *sizes", e->options.name) : "",
                 defines,
                 {trm_scratch()}};
  trm_table taken = {.arena = trm_scratch()};
  for (int i = 0; i < c.stream_count; i++)
    c.stream_names[i] =
        identifier(&taken, c.streams[i].is_output ? "out_" : "in_", c.streams[i].name);
  for (int i = 0; i < e->size_names.count; i++)
    c.size_names[i] = identifier(&taken, "n_", e->size_names.at[i]);
  return c;
}

static int64_t transfers_of(const trm_export *e, int stream) {
  return e->options.transfers ? e->options.transfers[stream] : 1;
}

static int rank_of(const interface *c, int stream) {
  return c->streams[stream].type.rank + (transfers_of(c->e, stream) > 1);
}

static bool can_save(const trm_export *e) {
  const trm_executable *executable = trm_first_executable(e);
  for (int i = 0; i < executable->variables.count; i++)
    if (executable->variables.at[i].is_written) return true;
  for (int i = 0; i < e->symbols.count;
       i++) /* A remote buffer is a variable that no launch names. */
    if (e->symbols.at[i].address == &trm_remote_store_routine) return true;
  return false;
}

static int group_count(const trm_export *e) {
  const trm_step *step = e->options.step;
  return step && step->settings != TRM_NONE ? step->optimizer.group_count : 0;
}

static void add_function(interface *c, const char *comment, const char *signature,
                         const char *body) {
  if (c->defines)
    trm_append(&c->text, "\n__attribute__((visibility(\"default\"))) %s {\n  %s\n}\n", signature,
               body);
  else
    trm_append(&c->text, "\n/* %s */\n%s;\n", comment, signature);
}

static void add_calls(interface *c) {
  const char *name = c->name, *sizes = "NULL";
  trm_text parameters = {.arena = trm_scratch()}, arguments = {.arena = trm_scratch()},
           shapes = {.arena = trm_scratch()}, notes = {.arena = trm_scratch()};
  for (int turn = 0; turn < 2; turn++)
    for (int i = 0; i < c->stream_count; i++) {
      const trm_stream_info *stream = &c->streams[i];
      if (stream->is_output != turn) continue;
      trm_append(&parameters, ",\n    %s%s *%s", turn ? "" : "const ", c_type(stream->type.dtype),
                 c->stream_names[i]);
      trm_append(&notes, "\n *   %s is \"%s\": %s%s", c->stream_names[i], escaped(stream->name),
                 transfers_of(c->e, i) > 1 ? FORMAT("%" PRId64 " of ", transfers_of(c->e, i)) : "",
                 escaped(c->e->shapes ? c->e->shapes[i] : trm_show(&stream->type).text));
    }
  for (int i = 0; i < c->stream_count; i++) {
    trm_append(&arguments, "%s, ", c->stream_names[i]);
    trm_append(&shapes, "%s, ", rank_of(c, i) ? FORMAT("shapes->%s", c->stream_names[i]) : "NULL");
  }
  if (c->e->size_names.count) sizes = "(const int64_t *)sizes";
  add_function(
      c, "Gives the shape that each array has in a run.",
      FORMAT("int %s_get_shapes(%s_model *model%s, %s_shapes *shapes)", name, name,
             c->sizes_parameter, name),
      FORMAT(
          "return trm_standalone_shapes((void *)model, %s, shapes ? (int64_t *[]){%sNULL} : NULL);",
          sizes, trm_text_chars(&shapes)));
  add_function(c,
               FORMAT("Runs it once. Arrays are dense and row-major.%s\n", trm_text_chars(&notes)),
               FORMAT("int %s_run(%s_model *model%s%s)", name, name, c->sizes_parameter,
                      trm_text_chars(&parameters)),
               FORMAT("return trm_standalone_run((void *)model, %s, (const void *[]){%sNULL});",
                      sizes, trm_text_chars(&arguments)));
}

static void add_functions(interface *c) {
  const char *name = c->name;
  add_function(
      c, "Reads a weights file. With 0 threads it uses every core.",
      FORMAT("int %s_open(const char *weights, int threads, %s_model **out_model)", name, name),
      "return trm_standalone_open(&exported, weights, threads, NULL, (trm_standalone "
      "**)out_model);");
  if (c->e->options.session && trm_first_executable(c->e)->variables.count && !can_save(c->e))
    add_function(
        c, "The same, but takes each weight from `find`, such as a training step's find_weight.",
        FORMAT("int %s_open_from(const char *weights, int threads,\n    const void *(*find)(void "
               "*source, const char *name, size_t bytes), void *source,\n    %s_model **out_model)",
               name, name),
        "return trm_standalone_open(&exported, weights, threads, &(trm_weight_source){find, "
        "source}, (trm_standalone **)out_model);");
  add_function(c, "Accepts NULL.", FORMAT("void %s_close(%s_model *model)", name, name),
               "trm_standalone_close((void *)model);");
  add_function(c, "Why this thread's last failing call failed.",
               FORMAT("const char *%s_error(void)", name), "return trm_standalone_error();");
  add_calls(c);
  if (trm_first_executable(c->e)->is_random)
    add_function(c, "Starts its random numbers anew. The first seed is 0.",
                 FORMAT("int %s_seed(%s_model *model, uint64_t seed)", name, name),
                 "return trm_standalone_seed((void *)model, seed);");
  if (group_count(c->e))
    add_function(
        c,
        FORMAT("For a group of weights from 0 to %d, or with -1 for all.", group_count(c->e) - 1),
        FORMAT("int %s_set_learning_rate(%s_model *model, int group, double rate)", name, name),
        "return trm_standalone_set_learning_rate((void *)model, group, rate);");
  if (!can_save(c->e)) return;
  add_function(
      c,
      "A model's weight as it is until the next run, or NULL if it has none of this name and size.",
      FORMAT("const void *%s_find_weight(void *model, const char *name, size_t bytes)", name),
      "return trm_standalone_find_weight(model, name, bytes);");
  add_function(c, "Saves the weights and the optimizer's state, whole or not at all.",
               FORMAT("int %s_save(%s_model *model, const char *weights)", name, name),
               "return trm_standalone_save((void *)model, weights);");
}

static void add_sizes(interface *c) {
  const trm_export *e = c->e;
  trm_append(&c->text, "\n/* Each call gives these. They must suit one of the variants:");
  for (int i = 0; i < e->variants.count; i++) {
    trm_append(&c->text, "\n *\n * Variant %d. Each symbol is at least 2, and any other size is 1.",
               i + 1);
    char *lines =
        FORMAT("%s", trm_describe_formulas(e->variants.at[i].session->executable.formulas));
    for (const char *line; (line = strsep(&lines, "\n"));)
      if (*line) trm_append(&c->text, "\n *   %s", escaped(line));
  }
  trm_append(&c->text, "\n */\ntypedef struct %s_sizes {\n", c->name);
  for (int i = 0; i < e->size_names.count; i++)
    trm_append(&c->text, "  int64_t %s;\n", c->size_names[i]);
  trm_append(&c->text, "} %s_sizes;\n", c->name);
}

const char *trm_library_header(const trm_export *e) {
  interface c = start_interface(e, false);
  trm_append(
      &c.text,
      "/* A model that Tremula " TRM_VERSION
      " exported. A function gives 0, or else the kind of its failure.\n"
      " * Any thread may call a model, and calls on one model take turns. */\n"
      "#ifndef TREMULA_EXPORT_%1$s_H\n#define TREMULA_EXPORT_%1$s_H\n\n#include "
      "<stddef.h>\n#include <stdint.h>\n\n"
      "#ifdef __cplusplus\nextern \"C\" {\n#endif\n\ntypedef struct %1$s_model %1$s_model;\n",
      c.name);
  if (e->size_names.count) add_sizes(&c);
  trm_append(&c.text, "\ntypedef struct %s_shapes {\n", c.name);
  bool has_any = false;
  for (int i = 0; i < c.stream_count; i++) {
    if (rank_of(&c, i))
      trm_append(&c.text, "  int64_t %s[%d];\n", c.stream_names[i], rank_of(&c, i));
    has_any |= rank_of(&c, i) > 0;
  }
  trm_append(&c.text, "%s} %s_shapes;\n", has_any ? "" : "  char none;\n", c.name);
  add_functions(&c);
  trm_append(&c.text, "\n#ifdef __cplusplus\n}\n#endif\n\n#endif\n");
  return c.text.chars;
}

/* The data. Each list ends in a spare zero, so that none is empty. */

static void add_images(trm_text *text, const trm_export *e) {
  for (int i = 0; i < e->variants.count; i++) {
    const trm_text *bytes = &e->variants.at[i].bytes;
    trm_append(text, "\nstatic const unsigned char image_%d[] = {", i);
    for (size_t j = 0; j < bytes->length; j++)
      trm_append(text, "%s%d,", j % BYTES_A_LINE ? "" : "\n", (unsigned char)bytes->chars[j]);
    trm_append(text, "};\n");
  }
  trm_append(text, "\nstatic const trm_image variants[] = {");
  for (int i = 0; i < e->variants.count; i++)
    trm_append(text, "{image_%d, %zu, %zu}, ", i, e->variants.at[i].words, e->variants.at[i].root);
  trm_append(text, "};\n");
}

static int settings_index(const trm_export *e) {
  return group_count(e) ? trm_variable_index(e->variants.at[0].session, e->options.step->settings)
                        : 0;
}

static void add_description(trm_text *text, const trm_export *e) {
  for (int i = 0; i < e->symbols.count; i++)
    trm_append(text, "extern const %s %s;\n", e->symbols.at[i].type, e->symbols.at[i].name);
  trm_append(text,
             "extern trm_code_fn *const portable_kernels[], *const avx2_kernels[], *const "
             "avx512_kernels[];\n");
  add_images(text, e);
  trm_append(text,
             "\nstatic const trm_exported exported = {\n    .variants = variants,\n    "
             ".variant_count = %d,\n    .symbols = (const void *const[]){",
             e->variants.count);
  for (int i = 0; i < e->symbols.count; i++) trm_append(text, "&%s, ", e->symbols.at[i].name);
  trm_append(text,
             "0},\n#ifdef __x86_64__\n    .kernels = {portable_kernels, avx2_kernels, "
             "avx512_kernels},\n#else\n    .kernels = {portable_kernels},\n#endif\n");
  trm_append(text,
             "    .weights.header = \"%s\",\n    .weights.count = %d,\n    .weights.bytes = (const "
             "size_t[]){",
             escaped(trm_weights_header(e)), e->tensors.count);
  for (int i = 0; i < e->tensors.count; i++)
    trm_append(text, "%zu, ", trm_type_bytes(&e->tensors.at[i].type));
  trm_append(text, "0},\n    .size_count = %d,\n    .size_names = (const char *const[]){",
             e->size_names.count);
  for (int i = 0; i < e->size_names.count; i++)
    trm_append(text, "\"%s\", ", escaped(e->size_names.at[i]));
  trm_append(text, "0},\n    .transfers = (const int64_t[]){");
  for (int i = 0; i < trm_first_executable(e)->streams.count; i++)
    trm_append(text, "%" PRId64 ", ", transfers_of(e, i));
  trm_append(text,
             "0},\n    .can_save = %d,\n    .settings = %d,\n    .group_count = %d,\n    "
             ".learning_rates = (const int[]){",
             can_save(e), settings_index(e), group_count(e));
  for (int i = 0; i < group_count(e); i++) {
    bool is_constant = e->options.step->optimizer.groups[i].constant >> TRM_LEARNING_RATE & 1;
    trm_append(text, "%d, ", is_constant ? -1 : i * TRM_HYPERPARAMETER_SLOTS + TRM_LEARNING_RATE);
  }
  trm_append(text, "0},\n};\n");
}

const char *trm_library_source(const trm_export *e) {
  interface c = start_interface(e, true);
  trm_append(&c.text,
             "/* The model's executables, and the functions of its header. */\n#include "
             "\"../include/%s.h\"\n\n#include \"runtime/standalone/library.h\"\n\n",
             c.name);
  add_description(&c.text, e);
  add_functions(&c);
  return c.text.chars;
}

const char *trm_library_kernels(const trm_export *e) {
  trm_text text = {.arena = trm_scratch()};
  trm_append(&text,
             "/* It is compiled once for each instruction set, with a name for KERNELS. */\n%s",
             trm_cpu_prelude());
  for (int i = 0; i < e->kernels.bodies.count; i++)
    trm_append(&text, "\nstatic TRM_KERNEL(kernel_%d) %s", i, e->kernels.bodies.at[i]);
  trm_append(&text, "\ntypedef TRM_KERNEL(kernel);\nkernel *const KERNELS[] = {");
  for (int i = 0; i < e->kernels.bodies.count; i++) trm_append(&text, "kernel_%d, ", i);
  trm_append(&text, "0};\n");
  return text.chars;
}

const char *trm_library_cmake(const trm_export *e) {
  static const char *const families[] = {"SHORTS",    "THIN",   "CODES",   "BYTES",  "WINOGRAD",
                                         "ATTENTION", "GROUPS", "FOURIER", "DOUBLES"};
  static const char *const sets[] = {
      [TRM_PORTABLE] = "portable", [TRM_AVX2] = "avx2", [TRM_AVX512] = "avx512"};
  trm_text text = {.arena = trm_scratch()};
  trm_append(&text,
             TRM_EXPORT_MARK
             "cmake_minimum_required(VERSION 3.18)\nproject(%1$s C)\n\nset(library "
             "%1$s)\nset(version " TRM_VERSION ")\nset(unused_tiles",
             e->options.name);
  for (int i = 0; i < TRM_COUNT(families); i++)
    if (!(e->tile_families >> i & 1)) trm_append(&text, " TRM_WITHOUT_%s", families[i]);
  trm_append(&text, ")\n");
  for (int i = 0; i < TRM_COUNT(sets); i++)
    trm_append(&text, "set(%s_options %s)\n", sets[i], trm_compiler_flags((trm_vector_set)i));
  trm_append(&text, "set(runtime_sources");
  for (const trm_embedded *each = trm_runtime_sources; each->path; each++)
    if (!strcmp(each->path + strlen(each->path) - 2, ".c"))
      trm_append(&text, "\n  runtime/%s", each->path);
  trm_append(&text, ")\ninclude(runtime/cmake/standalone.cmake)\n");
  return text.chars;
}
