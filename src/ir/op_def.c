#include "ir/op_def.h"

#include <string.h>

#define TRM_FAMILY(name) extern const trm_op_def trm_##name##_ops[];
#include "op_families.inc"
#undef TRM_FAMILY

static const trm_op_def *const families[] = {
#define TRM_FAMILY(name) trm_##name##_ops,
#include "op_families.inc"
#undef TRM_FAMILY
};

const trm_op_def *trm_op_def_find(const char *name) {
  for (int i = 0; i < TRM_COUNT(families); i++)
    for (const trm_op_def *def = families[i]; def->name; def++)
      if (def->name[0] == name[0] && !strcmp(def->name, name)) return def;
  return NULL;
}

const char *trm_op_type_name(int index) {
  for (int i = 0; i < TRM_COUNT(families); i++)
    for (const trm_op_def *def = families[i]; def->name; def++)
      if (index-- == 0) return def->name;
  return NULL;
}

static trm_type **types_of(trm_tensors tensors) {
  trm_type **types = TRM_NEW(trm_scratch(), trm_type *, tensors.count);
  for (int i = 0; i < tensors.count; i++) types[i] = &tensors.at[i]->type;
  return types;
}

trm_operation *trm_as_operation(const trm_op *op) {
  trm_operation operation = {.routine = op->def->routine,
                             .params = (void *)op->params,
                             .input_count = op->inputs.count,
                             .output_count = op->outputs.count,
                             .inputs = types_of(op->inputs),
                             .outputs = types_of(op->outputs),
                             .source = op->source};
  return trm_copy(trm_scratch(), &operation, sizeof operation);
}

void trm_evaluate(const trm_op *op, const trm_buffers *io) {
  op->def->routine->run(trm_as_operation(op), io);
}
