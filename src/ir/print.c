#include <inttypes.h>
#include <stdio.h>

#include "ir/op_def.h"

static void print_operand(trm_text *text, const trm_tensor *x) {
  if (!x) {
    trm_append(text, "_");
  } else if (x->kind != TRM_TENSOR_CONSTANT) {
    trm_append(text, "%%%d", x->id);
  } else if (trm_elements(x) != 1) {
    trm_append(text, "%%%d:%s", x->id, trm_show(&x->type).text);
  } else if (trm_is_float(x->type.dtype)) {
    trm_append(text, "%g", trm_load(x->type.dtype, x->data, 0).f);
  } else {
    trm_append(text, "%" PRId64, trm_load(x->type.dtype, x->data, 0).i);
  }
}

static void print_operands(trm_text *text, trm_tensors tensors) {
  for (int i = 0; i < tensors.count; i++) {
    trm_append(text, "%s", i ? ", " : "");
    print_operand(text, tensors.at[i]);
  }
}

static void print_definitions(trm_text *text, trm_tensors tensors) {
  for (int i = 0; i < tensors.count; i++) {
    const trm_tensor *x = tensors.at[i];
    trm_append(text, "%s%%%d", i ? ", " : "", x->id);
    if (*x->name) trm_append(text, " \"%s\"", x->name);
    trm_append(text, ": %s", trm_show(&x->type).text);
  }
}

static void print_attr(trm_text *text, const trm_attr *attr) {
  trm_append(text, " %s=%s", attr->name, attr->count == 1 ? "" : "[");
  for (int i = 0; i < attr->count; i++) {
    trm_append(text, "%s", i ? "," : "");
    if (attr->kind == TRM_ATTR_FLOATS)
      trm_append(text, "%g", attr->floats[i]);
    else if (attr->kind == TRM_ATTR_STRINGS)
      trm_append(text, "\"%s\"", attr->strings[i]);
    else
      trm_append(text, "%s%s", attr->kind == TRM_ATTR_GRAPH ? "@" : "",
                 trm_show_size(attr->ints[i]));
  }
  trm_append(text, "%s", attr->count == 1 ? "" : "]");
}

void trm_print_op(trm_text *text, const trm_op *op) {
  print_definitions(text, op->outputs);
  trm_append(text, "%s%s%s(", op->outputs.count ? " = " : "", op->def->name,
             op->in_place ? "_" : "");
  print_operands(text, op->inputs);
  trm_append(text, ")");
  if (op->def->print) op->def->print(text, op);
  for (int i = 0; i < op->attr_count; i++) print_attr(text, &op->attrs[i]);
  const trm_origin *origin = &op->source->origin;
  if (op->prepares) trm_append(text, " once");
  if (origin->ipu) trm_append(text, " ipu=%d", origin->ipu);
  if (origin->tile_set == TRM_TILES_IO) trm_append(text, " tiles=io");
}

static void print_graph(trm_text *text, const trm_graph *graph) {
  trm_append(text, "graph @%d \"%s\"(", graph->id, graph->name);
  print_definitions(text, graph->inputs);
  trm_append(text, ") {\n");
  for (int i = 0; graph->id == TRM_MAIN_GRAPH && i < graph->module->variables.count; i++) {
    trm_append(text, "  variable ");
    print_definitions(text, TRM_LIST(graph->module->variables.at[i]));
    trm_append(text, "\n");
  }
  trm_ops order = trm_graph_order(graph);
  for (int i = 0; i < order.count; i++) {
    char source[256];
    trm_describe_source(order.at[i]->source, source, sizeof source);
    trm_append(text, "  ");
    trm_print_op(text, order.at[i]);
    trm_append(text, "  # %s\n", source);
  }
  trm_append(text, "  return ");
  print_operands(text, graph->outputs);
  trm_append(text, "\n}\n");
}

void trm_print_module(trm_text *text, const trm_module *module) {
  for (int i = 0; i < module->graphs.count; i++) print_graph(text, module->graphs.at[i]);
}
