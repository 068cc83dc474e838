#include "compile/export.h"

trm_exporter trm_start_export(const trm_program *program) {
  const trm_module *module = program->module;
  return (trm_exporter){.program = program,
                        .arena = program->arena,
                        .formulas = trm_current_symbols() ? trm_formulas_new(program->arena) : NULL,
                        .types = TRM_NEW(trm_scratch(), trm_type *, module->tensors.count),
                        .operations = TRM_NEW(trm_scratch(), trm_operation *, module->ops.count)};
}

void trm_export_size(trm_exporter *e, trm_size *place) {
  if (e->formulas) trm_bind_size(e->formulas, place);
}

void *trm_export_words(trm_exporter *e, const void *words, size_t bytes) {
  void *copy = trm_copy(e->arena, words, bytes);
  if (e->formulas) trm_bind_sizes(e->formulas, copy, bytes);
  return copy;
}

void trm_export_sources(trm_exporter *e, trm_operation *out, const trm_source *const *sources,
                        int count) {
  out->sources = trm_copy(e->arena, sources, (size_t)count * sizeof(trm_source *));
  out->source_count = count;
}

trm_type *trm_export_type(trm_exporter *e, const trm_tensor *x) {
  if (!e->types[x->id]) e->types[x->id] = trm_export_words(e, &x->type, sizeof x->type);
  return e->types[x->id];
}

static trm_type **export_types(trm_exporter *e, trm_tensors tensors) {
  trm_type **types = TRM_NEW(e->arena, trm_type *, tensors.count);
  for (int i = 0; i < tensors.count; i++) types[i] = trm_export_type(e, tensors.at[i]);
  return types;
}

trm_operation *trm_export_op(trm_exporter *e, const trm_op *op) {
  if (e->operations[op->id]) return e->operations[op->id];
  trm_operation *out = e->operations[op->id] = TRM_NEW(e->arena, trm_operation, 1);
  *out = (trm_operation){
      .routine = op->def->routine,
      .params_bytes = op->params_bytes,
      .input_count = op->inputs.count,
      .output_count = op->outputs.count,
      .inputs = export_types(e, op->inputs),
      .outputs = export_types(e, op->outputs),
      .source = op->source,
      .device_call = e->program->device_calls ? e->program->device_calls[op->id] : NULL,
      .sources = &out->source,
      .source_count = op->source != NULL};
  if (op->def->export)
    op->def->export(e, op, out);
  else
    out->params = trm_export_words(e, op->params, op->params_bytes);
  if (e->program->is_profiled && op->def->print) {
    trm_text steps = {.arena = trm_scratch()};
    op->def->print(&steps, op);
    out->steps = trm_copy_string(e->arena, trm_text_chars(&steps));
  }
  return out;
}
