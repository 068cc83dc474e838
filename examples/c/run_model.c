/* Compiles an ONNX model with fixed shapes, runs it on zeros and prints its float32 outputs. */
#include <stdio.h>
#include <stdlib.h>
#include <tremula/tremula.h>

static void check(trm_status status) {
  if (!status) return;
  fprintf(stderr, "%s\n", trm_status_message(status));
  exit(1);
}

static void print_output(const trm_stream_info *stream, const float *values) {
  printf("%s:", stream->name);
  for (int64_t i = 0; i < trm_type_elements(&stream->type); i++) printf(" %g", values[i]);
  printf("\n");
}

int main(int count, char **words) {
  if (count != 2) {
    fprintf(stderr, "Usage: run_model MODEL.onnx\n");
    return 2;
  }
  trm_onnx_model *model;
  trm_module *module;
  trm_session *session;
  check(trm_onnx_open(words[1], &model));
  check(trm_onnx_to_module(model, &module));
  check(trm_session_create(module, NULL, &session));
  trm_module_free(module);
  trm_onnx_free(model);

  trm_session_info info;
  trm_session_describe(session, &info);
  trm_binding *bindings = calloc((size_t)info.stream_count, sizeof *bindings);
  if (!bindings) return 1;
  for (int i = 0; i < info.stream_count; i++) {
    size_t bytes = trm_type_bytes(&trm_session_stream(session, i)->type);
    bindings[i] = (trm_binding){.data = calloc(1, bytes), .bytes = bytes};
  }
  check(trm_session_run(session, bindings, info.stream_count));
  for (int i = 0; i < info.stream_count; i++) {
    const trm_stream_info *stream = trm_session_stream(session, i);
    if (stream->is_output && stream->type.dtype == TRM_FLOAT32)
      print_output(stream, bindings[i].data);
    free(bindings[i].data);
  }
  free(bindings);
  trm_session_free(session);
  return 0;
}
