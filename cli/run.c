/* tremula run. */
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <sys/stat.h>

#include "cli.h"
#include "npy.h"

enum { SHOWN_ELEMENTS = 8, MAX_FILE_NAME = 200 };

static double from_float16(unsigned bits) {
  int exponent = (int)(bits >> 10 & 0x1f), mantissa = (int)(bits & 0x3ff);
  double size = exponent == 0x1f ? (mantissa ? NAN : INFINITY)
                : exponent       ? ldexp(mantissa + 0x400, exponent - 25)
                                 : ldexp(mantissa, -24);
  return bits >> 15 ? -size : size;
}

static double from_bfloat16(uint32_t bits) {
  float value;
  bits <<= 16;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static void print_element(const trm_value *x, int64_t i) {
#define AT(type) (((const type *)x->data)[i])
  switch (x->type.dtype) {
  case TRM_FLOAT32: printf(" %g", AT(float)); break;
  case TRM_FLOAT64: printf(" %g", AT(double)); break;
  case TRM_FLOAT16: printf(" %g", from_float16(AT(uint16_t))); break;
  case TRM_BFLOAT16: printf(" %g", from_bfloat16(AT(uint16_t))); break;
  case TRM_BOOL: printf(" %s", AT(uint8_t) ? "true" : "false"); break;
  case TRM_INT8: printf(" %d", AT(int8_t)); break;
  case TRM_INT16: printf(" %d", AT(int16_t)); break;
  case TRM_INT32: printf(" %" PRId32, AT(int32_t)); break;
  case TRM_INT64: printf(" %" PRId64, AT(int64_t)); break;
  case TRM_UINT8: printf(" %u", AT(uint8_t)); break;
  case TRM_UINT16: printf(" %u", AT(uint16_t)); break;
  case TRM_UINT32: printf(" %" PRIu32, AT(uint32_t)); break;
  case TRM_UINT64: printf(" %" PRIu64, AT(uint64_t)); break;
  default: printf(" 0x%02x", AT(uint8_t));
  }
#undef AT
}

static void print_value(const char *name, const trm_value *x) {
  if (x->kind != TRM_VALUE_TENSOR) {
    printf("%s: %s\n", cli_printable(name),
           x->kind == TRM_VALUE_NONE ? "absent" : cli_format("a sequence of %d", x->count));
    for (int i = 0; i < x->count; i++) print_value(cli_format("%s[%d]", name, i), x->items[i]);
    return;
  }
  int64_t count = trm_type_elements(&x->type);
  printf("%s: %s", cli_printable(name), cli_show_type(&x->type));
  for (int64_t i = 0; i < count && i < SHOWN_ELEMENTS; i++) print_element(x, i);
  puts(count > SHOWN_ELEMENTS ? " ..." : "");
}

static bool write_tensor(FILE *file, const void *context) {
  const trm_value *x = context;
  return npy_write(file, &x->type, x->data);
}

/* A sequence's tensors go into one file, one after the other, as numpy.load reads them. */
static bool write_value(FILE *file, const void *context) {
  const trm_value *x = context;
  for (int i = 0; i < x->count; i++)
    if (!write_tensor(file, x->items[i])) return false;
  return x->kind != TRM_VALUE_TENSOR || write_tensor(file, x);
}

typedef struct {
  int output;
  const char *path;
} destination;

static bool is_taken(const destination *all, int count, const char *path) {
  for (int i = 0; i < count; i++)
    if (!strcmp(all[i].path, path)) return true;
  return false;
}

/* A tensor's name is no path: it may hold slashes, or start with a dot. */
static const char *file_stem(const char *name) {
  char *stem = cli_format("%.*s", MAX_FILE_NAME, name);
  for (char *c = stem; *c; c++)
    if ((unsigned char)*c < ' ' || *c == '/' || (*c == '.' && c == stem)) *c = '_';
  return stem;
}

/* Before the model is compiled, so that a mistake costs no time. */
static int plan_destinations(const cli_job *job, destination *out) {
  const trm_onnx_info *info = &job->info;
  cli_list files = job->arguments->outputs;
  int count = 0;
  for (int next = 0; count < files.count; count++) {
    const char *path;
    int index = cli_split(files.at[count], info->outputs, info->output_count, &path);
    if (index < 0 && (strchr(path, '=') || next == info->output_count))
      cli_fail(EXIT_USAGE, "'%s' names no output of the model (its outputs are: %s)", path,
               cli_names(info->outputs, info->output_count));
    if (is_taken(out, count, path)) cli_fail(EXIT_USAGE, "'%s' is given twice", path);
    out[count] = (destination){index < 0 ? next++ : index, path};
  }
  const char *folder = job->arguments->output_dir;
  if (folder && mkdir(folder, 0777) && errno != EEXIST)
    cli_fail(EXIT_FAILED, "%s: cannot be made: %s", folder, strerror(errno));
  for (int i = 0; folder && i < info->output_count; i++, count++) {
    const char *stem = file_stem(info->outputs[i].name),
               *path = cli_format("%s/%s.npy", folder, stem);
    for (int copy = 2; is_taken(out, count, path); copy++)
      path = cli_format("%s/%s.%d.npy", folder, stem, copy);
    out[count] = (destination){i, path};
  }
  return count;
}

int cli_run(const cli_arguments *arguments) {
  cli_job *job = cli_open(arguments);
  const trm_onnx_info *info = &job->info;
  for (int i = 0; i < info->input_count; i++)
    if (!job->inputs[i].data)
      cli_fail(EXIT_USAGE, "input '%s' needs a .npy file that holds %s", info->inputs[i].name,
               cli_show(&info->inputs[i]));
  cli_start(job, (trm_session_options){0});
  destination *files =
      cli_alloc((size_t)(arguments->outputs.count + info->output_count) * sizeof *files);
  int file_count = plan_destinations(job, files);
  cli_step(job);
  for (int i = 0; i < file_count; i++)
    cli_save(files[i].path, write_value, job->outputs[files[i].output]);
  for (int i = 0; !file_count && i < info->output_count; i++)
    print_value(info->outputs[i].name, job->outputs[i]);
  return 0;
}
