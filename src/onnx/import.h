/* Turning nodes into ops. */
#ifndef TRM_ONNX_IMPORT_H
#define TRM_ONNX_IMPORT_H

#include "ir/builder.h"
#include "onnx/model.h"

/* One call of trm_onnx_import. */
typedef struct trm_import {
  trm_onnx_model *model;
  trm_onnx_options options;
  trm_arena *arena; /* Outlives every nested TRM_ENTER. */
  int depth, nodes;
  /* A set of tensors that ops write in place. */
  trm_table written;
  /* A runner is importing, and can take a node with subgraphs step by step as it runs. */
  bool can_defer;
  bool must_defer; /* That is the only way for the node that has failed. */
} trm_import;

/* The names of one ONNX graph. A subgraph that is inlined adds to its parent's trm_graph; any other
 * gains an input for each outer tensor that it reads. */
typedef struct trm_scope {
  trm_table names;
  trm_graph *graph;
  struct trm_scope *parent;
  trm_tensors captured; /* The parent's tensors that feed the graph's last inputs. */
  int64_t opset;
  trm_onnx_attrs arguments; /* Of the function being inlined, with its defaults last. */
} trm_scope;

/* A node on its way to becoming ops. Rules edit it, or set `outputs` themselves. */
typedef struct trm_node {
  trm_import *import;
  trm_scope *scope;
  trm_builder *b;
  const trm_onnx_node *stored;
  bool is_from_popart; /* Then some of ONNX's ops mean what they do there. */
  const char *type;
  trm_tensors inputs;
  trm_onnx_attrs attrs;
  int output_count;
  trm_tensors outputs;
  bool is_done;
} trm_node;

/* A table of rules ends in {0}. Every rule that matches a node applies, in order. */
typedef struct trm_rule {
  const char *types; /* Between spaces. */
  int before;        /* It applies to older opsets than this; 0 means all. */
  const char *drop;  /* Attributes that mean nothing any more. */
  /* Attributes that became the inputs from the second on. Floats take the first input's type. */
  const char *to_inputs;
  const char *rename;
  void (*adapt)(trm_node *n);
  bool stands_alone; /* It needs no table op of the same name. */
} trm_rule;

/* For ONNX's domain, ai.graphcore and com.microsoft. */
extern const trm_rule trm_onnx_rules[], trm_graphcore_rules[], trm_microsoft_rules[];
/* For nodes that PopART wrote in ONNX's domain. They follow ONNX's rules, even on a finished node.
 */
extern const trm_rule trm_popart_rules[];
/* NULL for an unknown domain. */
const trm_rule *trm_rules_of(const char *domain);

/* A NULL tensor is an argument that a function's caller left out. */
void trm_scope_bind(trm_scope *scope, const char *name, trm_tensor *x);
/* NULL if this scope itself does not bind the name. */
trm_tensor *trm_scope_find(const trm_scope *scope, const char *name);
/* Adds the node's ops, and binds its results. */
void trm_import_node(trm_import *import, trm_scope *scope, const trm_onnx_node *node);
/* The node's attributes, with the function's `arguments` in place of references to them. */
trm_onnx_attrs trm_resolve_attrs(const trm_onnx_node *node, trm_onnx_attrs arguments);
trm_tensor *trm_load_initializer(trm_onnx_model *model, const trm_onnx_tensor *stored,
                                 trm_graph *graph, trm_tensor_kind kind);

/* A scope below the node's, for `graph`. */
trm_scope *trm_scope_below(const trm_node *n, trm_graph *graph);
/* Imports a subgraph on these inputs, and gives its outputs. */
trm_tensors trm_import_body(trm_import *import, trm_scope *scope, const trm_onnx_graph *body,
                            trm_tensors inputs);

/* Each of these removes the attribute from the node. */
const trm_onnx_attr *trm_take_attr(trm_node *n, const char *name); /* NULL if absent. */
int64_t trm_take_int(trm_node *n, const char *name, int64_t fallback);
double trm_take_float(trm_node *n, const char *name, double fallback);
const char *trm_take_string(trm_node *n, const char *name, const char *fallback);
trm_ints trm_take_ints(trm_node *n, const char *name);
const trm_onnx_graph *trm_take_graph(trm_node *n, const char *name);
/* An int64 vector, or floats of `dtype` (a scalar, if there is one). NULL if absent. */
trm_tensor *trm_take_constant(trm_node *n, const char *name, trm_dtype dtype);

/* Adds the attribute unless the node has it. */
void trm_give_attr(trm_node *n, trm_attr attr);
void trm_give_input(trm_node *n, int index, trm_tensor *x);
/* NULL if it is omitted. */
trm_tensor *trm_optional_operand(const trm_node *n, int index);
trm_tensor *trm_operand(const trm_node *n, int index);
trm_tensors trm_operands_from(const trm_node *n, int first);
/* Emits the node as it stands, if no rule has. */
void trm_emit_node(trm_node *n);
/* Ends the node with these outputs. It must have no attribute left. */
void trm_finish_node(trm_node *n, trm_tensors outputs);

/* These add table ops, never primitives. */
trm_tensor *trm_emit_reshape(trm_builder *b, trm_tensor *x, int rank, const int64_t *dims);
trm_tensor *trm_emit_binary(trm_builder *b, const char *type, trm_tensor *x, trm_tensor *y);
trm_tensor *trm_emit_cast(trm_builder *b, trm_tensor *x, trm_dtype dtype);
/* The first `count` codes of so many bits that lie in the bytes along the last axis. */
trm_tensor *trm_emit_unpack(trm_builder *b, trm_tensor *bytes, int64_t bits, int64_t count);
/* Along a new first axis. */
trm_tensor *trm_emit_stack(trm_builder *b, trm_tensors slices);
trm_tensor *trm_emit_zeros(trm_builder *b, const trm_type *type);

/* Whether the tensor has the same value in every run. */
static inline bool trm_is_known(const trm_tensor *x) {
  return x->data && x->kind != TRM_TENSOR_VARIABLE;
}

/* For the nodes that trm_onnx_expose_packing adds. */
void trm_import_int4(trm_node *n);
/* For ONNX's domain and ai.graphcore. */
void trm_import_batch_norm(trm_node *n);

/* Ops with subgraphs. */
void trm_import_if(trm_node *n);
void trm_import_call(trm_node *n);
void trm_import_loop(trm_node *n);
void trm_import_scan(trm_node *n);
/* Runs `body` on the states and on each row of `scanned`. Gives the final states, and then its
 * other outputs, stacked. */
trm_tensors trm_import_rows(trm_node *n, const trm_onnx_graph *body, trm_tensors states,
                            trm_tensors scanned);
void trm_import_packed_block(trm_node *n);
/* Adds an If or a Repeat. `parameters` are the inputs of its graphs that the operands feed. */
trm_tensors trm_emit_control(trm_node *n, const char *type, trm_tensors operands,
                             trm_tensors parameters, trm_attrs attrs, int output_count);
/* Writes `value` over `target`, so that callers of the graph see it too, and gives the result. */
trm_tensor *trm_emit_assign(trm_node *n, trm_tensor *target, trm_tensor *value);

/* Both lists, one after the other, in scratch memory. */
trm_tensors trm_join(trm_tensors front, trm_tensors back);

#endif
