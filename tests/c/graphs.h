/* Building small graphs through the public API. After a failure, the later calls do nothing. */
#ifndef TREMULA_TESTS_GRAPHS_H
#define TREMULA_TESTS_GRAPHS_H

#include "check.h"

typedef struct {
  trm_module *module;
  trm_status status;
} draft;

#define TRY(d, call) ((d)->status = (d)->status ? (d)->status : (call))
#define FLOATS(...) \
  (&(trm_type){TRM_FLOAT32, sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), {__VA_ARGS__}})
#define OP(d, type, ...)                          \
  add_op(d, type, (trm_tensor_id[]){__VA_ARGS__}, \
         sizeof((trm_tensor_id[]){__VA_ARGS__}) / sizeof(trm_tensor_id))

static inline trm_tensor_id add_tensor(draft *d, trm_tensor_kind kind, const char *name,
                                       const trm_type *type, const void *data) {
  trm_tensor_id id = TRM_NONE;
  TRY(d, trm_graph_add_tensor(d->module, TRM_MAIN_GRAPH, kind, name, type, data, &id));
  return id;
}

static inline trm_tensor_id add_op(draft *d, const char *type, const trm_tensor_id *inputs,
                                   int count) {
  trm_op_desc desc = {type, inputs, count, 1, .origin = {.file = "model.c", .line = 7}};
  trm_op_id op = TRM_NONE;
  trm_tensor_id result = TRM_NONE;
  TRY(d, trm_graph_add_op(d->module, TRM_MAIN_GRAPH, &desc, &op));
  TRY(d, trm_module_list(d->module, TRM_OP_OUTPUTS, op, &result, 1, &count));
  return result;
}

static inline void set_output(draft *d, trm_tensor_id output) {
  TRY(d, trm_graph_set_outputs(d->module, TRM_MAIN_GRAPH, &output, 1));
}

#endif
