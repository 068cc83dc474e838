/* The public functions that read graphs. */
#include "ir/op_def.h"

int trm_module_graph_count(const trm_module *module) { return module->graphs.count; }

trm_status trm_module_print(const trm_module *module, trm_text_fn *receive, void *context) {
  TRM_ENTER();
  trm_use_symbols(module->symbols);
  trm_text text = {.arena = trm_scratch()};
  trm_print_module(&text, module);
  receive(context, trm_text_chars(&text));
  return TRM_LEAVE();
}

trm_status trm_module_verify(const trm_module *module) {
  TRM_ENTER();
  trm_use_symbols(module->symbols);
  trm_verify_graphs(module);
  return TRM_LEAVE();
}

trm_status trm_tensor_describe(const trm_module *module, trm_tensor_id tensor,
                               trm_tensor_info *out_info) {
  TRM_ENTER();
  const trm_tensor *x = trm_tensor_at(module, tensor);
  *out_info = (trm_tensor_info){
      x->name, x->type, x->kind, x->graph->id, x->producer ? x->producer->id : TRM_NONE, x->data};
  return TRM_LEAVE();
}

trm_status trm_op_describe(const trm_module *module, trm_op_id op, trm_op_info *out_info) {
  TRM_ENTER();
  const trm_op *found = trm_op_at(module, op);
  *out_info = (trm_op_info){found->def->name,  found->graph->id, found->attrs,
                            found->attr_count, found->in_place,  found->source->origin};
  return TRM_LEAVE();
}

trm_status trm_op_type_traits(const char *type, unsigned *out_traits) {
  static const struct {
    unsigned flag, trait;
  } public_flags[] = {
      {TRM_OP_VIEW, TRM_TRAIT_VIEW},
      {TRM_OP_ELEMENTWISE, TRM_TRAIT_ELEMENTWISE},
      {TRM_OP_EFFECT, TRM_TRAIT_EFFECT},
      {TRM_OP_RANDOM, TRM_TRAIT_RANDOM},
      {TRM_OP_STOPS_GRADIENT, TRM_TRAIT_STOPS_GRADIENT},
  };
  TRM_ENTER();
  const trm_op_def *def = trm_op_def_find(type);
  if (!def) trm_raise(TRM_INVALID, "there is no op called '%s'", type);
  *out_traits = def->infer ? TRM_TRAIT_SUBGRAPHS : 0;
  for (int i = 0; i < TRM_COUNT(public_flags); i++)
    if (def->flags & public_flags[i].flag) *out_traits |= public_flags[i].trait;
  return TRM_LEAVE();
}

trm_status trm_graph_name(const trm_module *module, trm_graph_id graph, const char **out_name) {
  TRM_ENTER();
  *out_name = trm_graph_at(module, graph)->name;
  return TRM_LEAVE();
}

typedef struct {
  int32_t *ids;
  int capacity, count;
} listing;

static void put(listing *out, int32_t id) {
  if (out->count < out->capacity) out->ids[out->count] = id;
  out->count++;
}

static void put_tensors(listing *out, trm_tensors tensors) {
  for (int i = 0; i < tensors.count; i++) {
    if (!tensors.at[i])
      put(out, TRM_NONE);
    else if (!tensors.at[i]->erased)
      put(out, tensors.at[i]->id);
  }
}

/* Only those that read `operand`, if it is given. */
static void put_ops(listing *out, trm_ops ops, const trm_tensor *operand) {
  for (int i = 0; i < ops.count; i++) {
    const trm_op *op = ops.at[i];
    bool wanted = !operand;
    for (int j = 0; j < op->inputs.count; j++) wanted |= op->inputs.at[j] == operand;
    if (wanted && !op->erased) put(out, op->id);
  }
}

static void fill(listing *out, const trm_module *module, trm_list list, int32_t owner) {
  switch (list) {
  case TRM_GRAPH_INPUTS: put_tensors(out, trm_graph_at(module, owner)->inputs); break;
  case TRM_GRAPH_OUTPUTS: put_tensors(out, trm_graph_at(module, owner)->outputs); break;
  case TRM_GRAPH_TENSORS: put_tensors(out, trm_graph_at(module, owner)->tensors); break;
  case TRM_GRAPH_OPS: put_ops(out, trm_graph_at(module, owner)->ops, NULL); break;
  case TRM_GRAPH_SCHEDULE: put_ops(out, trm_graph_order(trm_graph_at(module, owner)), NULL); break;
  case TRM_OP_INPUTS: put_tensors(out, trm_op_at(module, owner)->inputs); break;
  case TRM_OP_OUTPUTS: put_tensors(out, trm_op_at(module, owner)->outputs); break;
  case TRM_OP_ORDERED_AFTER: put_ops(out, trm_op_at(module, owner)->after, NULL); break;
  case TRM_TENSOR_CONSUMERS:
    put_ops(out, trm_tensor_at(module, owner)->graph->ops, trm_tensor_at(module, owner));
    break;
  default: trm_raise(TRM_INVALID, "there is no list %d", list);
  }
}

trm_status trm_module_list(const trm_module *module, trm_list list, int32_t owner, int32_t *out_ids,
                           int capacity, int *out_count) {
  TRM_ENTER();
  listing out = {.capacity = capacity};
  out.ids = out_ids;
  fill(&out, module, list, owner);
  *out_count = out.count;
  return TRM_LEAVE();
}
