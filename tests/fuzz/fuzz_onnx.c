/* Any bytes either import into a graph that verifies, or are refused with an ordinary error. */
#include <stdio.h>
#include <stdlib.h>
#include <tremula/tremula.h>

#include "base/arena.h"

/* A model may ask for any amount of memory, and must survive being refused. */
static void *capped(size_t bytes) { return bytes <= (size_t)64 << 20 ? malloc(bytes) : NULL; }

static bool succeeded(trm_status status, bool may_fail) {
  if (status && (!may_fail || trm_status_code(status) == TRM_INTERNAL)) {
    fprintf(stderr, "%s\n", trm_status_message(status));
    abort();
  }
  trm_status_free(status);
  return !status;
}

static void give_sizes(trm_onnx_model *model) {
  trm_onnx_info info;
  trm_onnx_describe(model, &info);
  for (int i = 0; i < info.input_count; i++) {
    trm_type type = info.inputs[i].type;
    type.rank = TRM_MAX(type.rank, 0);
    for (int axis = 0; axis < type.rank; axis++)
      if (type.dims[axis] < 0) type.dims[axis] = 2;
    succeeded(trm_onnx_set_input_type(model, info.inputs[i].name, &type), true);
  }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  trm_allocator = capped;
  trm_onnx_model *model;
  trm_module *module = NULL;
  if (!succeeded(trm_onnx_parse(data, size, NULL, &model), true)) return 0;
  give_sizes(model);
  succeeded(trm_onnx_to_module(model, &module), true);
  trm_onnx_free(model);
  if (module) succeeded(trm_module_verify(module), false);
  trm_module_free(module);
  return 0;
}
