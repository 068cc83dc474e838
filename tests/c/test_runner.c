/* A model whose sizes depend on data, through the C API. It also fails the Nth allocation, for
 * every N: the runner must then work as before, and the sanitizers see any leak. */
#include "base/arena.h"
#include "check.h"

/* An ONNX message, whose fields are short enough for one byte to give their length. */
typedef struct {
  char bytes[128];
  size_t size;
} message;

static void add(message *to, int field, const void *bytes, size_t size) {
  enum { HAS_LENGTH = 2 };
  CHECK(to->size + 2 + size <= sizeof to->bytes);
  to->bytes[to->size++] = (char)(field << 3 | HAS_LENGTH);
  to->bytes[to->size++] = (char)size;
  memcpy(to->bytes + to->size, bytes, size);
  to->size += size;
}

/* Each letter names a value. */
static void add_node(message *graph, const char *output, const char *type, const char *inputs) {
  enum { INPUT = 1, OUTPUT = 2, TYPE = 4, NODE = 1 };
  message node = {0};
  for (; *inputs; inputs++) add(&node, INPUT, inputs, 1);
  add(&node, OUTPUT, output, 1);
  add(&node, TYPE, type, strlen(type));
  add(graph, NODE, node.bytes, node.size);
}

/* y = x[x > -x] squared. */
static trm_onnx_model *positive_squares(void) {
  enum { GRAPH = 7, OPSET = 8, INPUT = 11, OUTPUT = 12 };
  message graph = {0}, model = {0};
  add_node(&graph, "n", "Neg", "x");
  add_node(&graph, "p", "Greater", "xn");
  add_node(&graph, "k", "Compress", "xp");
  add_node(&graph, "y", "Mul", "kk");
  add(&graph, INPUT, "\n\1x", 3);
  add(&graph, OUTPUT, "\n\1y", 3);
  add(&model, GRAPH, graph.bytes, graph.size);
  add(&model, OPSET, "\x10\x15", 2);
  trm_onnx_model *parsed;
  CHECK_OK(trm_onnx_parse(model.bytes, model.size, NULL, &parsed));
  return parsed;
}

static trm_status run(trm_runner *runner, int count) {
  float x[] = {1, -1, 2, -2, 3, -3, 4, -4, 5};
  trm_value *y;
  trm_status status =
      trm_runner_run(runner, &(trm_value){.type = {TRM_FLOAT32, 1, {count}}, .data = x}, 1, &y, 1);
  if (status) return status;
  CHECK(y->kind == TRM_VALUE_TENSOR && y->type.rank == 1 && y->type.dims[0] == (count + 1) / 2);
  for (int i = 0; i < y->type.dims[0]; i++)
    CHECK(((const float *)y->data)[i] == (float)((i + 1) * (i + 1)));
  trm_value_free(y);
  return NULL;
}

static long countdown = -1;

static void *fail_once(size_t bytes) { return countdown-- ? malloc(bytes) : NULL; }

static void survive_failures(trm_onnx_model *model) {
  for (long failures = 0;; failures++) {
    trm_runner *runner = NULL;
    countdown = failures;
    trm_status status = trm_runner_create(model, &(trm_session_options){"reference"}, &runner);
    for (int count = 5; !status && count < 9; count += 3) status = run(runner, count);
    bool is_done = countdown >= 0;
    countdown = -1;
    if (status) CHECK_FAILS(status, TRM_OUT_OF_MEMORY, "");
    if (runner) CHECK_OK(run(runner, 7));
    trm_runner_free(runner);
    if (!is_done) continue;
    CHECK(failures > 20);
    return;
  }
}

int main(void) {
  trm_onnx_model *model = positive_squares();
  trm_runner *runner;
  trm_runner_info before, after;
  CHECK_OK(trm_runner_create(model, NULL, &runner));
  for (int count = 0; count < 6; count++) CHECK_OK(run(runner, count));
  CHECK_OK(trm_runner_describe(runner, &before));
  for (int count = 6; count < 10; count++) CHECK_OK(run(runner, count));
  CHECK_OK(trm_runner_describe(runner, &after));
  CHECK(after.compilations == before.compilations && after.stages == 2);
  CHECK_FAILS(trm_runner_run(runner, NULL, 0, NULL, 0), TRM_INVALID, "has 1 inputs");
  trm_runner_free(runner);

  trm_allocator = fail_once;
  survive_failures(model);
  trm_onnx_free(model);
  return 0;
}
