/* The IR. One set of structs holds both levels:
 *
 *   Graph    the user's ops, which may write in place, in subgraphs that capture nothing;
 *   Program  primitives alone, on immutable values, in the order they run. The bodies of If and
 *            Repeat read outer tensors directly.
 *
 * Everything lives in its module's arena. */
#ifndef TRM_IR_GRAPH_H
#define TRM_IR_GRAPH_H

#include <stdatomic.h>
#include <tremula/graph.h>

#include "base/error.h"
#include "base/source.h"
#include "base/text.h"
#include "base/type.h"

typedef struct trm_tensor trm_tensor;
typedef struct trm_op trm_op;
typedef struct trm_graph trm_graph;
typedef struct trm_op_def trm_op_def;
typedef TRM_VEC(trm_tensor *) trm_tensors;
typedef TRM_VEC(trm_op *) trm_ops;

/* How deep subgraphs may nest. */
enum { TRM_MAX_NESTING = 64 };

struct trm_tensor {
  trm_type type;
  trm_tensor_kind kind;
  int id;    /* Dense in the module. */
  int index; /* Dense in the graph. */
  const char *name;
  trm_graph *graph;
  trm_op *producer;
  const void *data; /* As in trm_tensor_info. Need not be aligned. */
  /* In place of `data`, for a few integers of which some are symbolic. See ir/sizes.h. */
  const trm_size *sizes;
  bool erased;
};

struct trm_op {
  const trm_op_def *def;
  int id;
  trm_graph *graph;
  trm_tensors inputs; /* NULL for an omitted one. */
  trm_tensors outputs;
  const trm_attr *attrs; /* Of a table op. */
  int attr_count;
  const void *params; /* Of a primitive: its struct, which has no padding. */
  size_t params_bytes;
  trm_graph *bodies[2]; /* The graph attributes, in the order that the definition lists them. */
  trm_ops after;        /* Orderings beyond data flow. */
  const trm_source *source;
  bool in_place, erased;
  bool is_replay;  /* A forward op that runs a second time, for the backward pass. */
  bool prepares;   /* It runs only after the host writes a variable, not in every run. */
  int preparation; /* Such ops that depend on each other have one number, and are neighbours. */
};

struct trm_graph {
  trm_module *module;
  int id;
  const char *name;
  trm_tensors inputs, outputs, tensors;
  trm_ops ops;
};

struct trm_module {
  trm_arena *lasting; /* If set, sources and large constants go there, and outlive the module. */
  const bool *is_volatile; /* Of a Program, by variable: whether it can change unannounced. */
  const struct trm_target *target; /* Of a Program for the CPU. */
  trm_symbols *symbols;            /* Of its sizes, or NULL. */
  const trm_tensor **needed;       /* If set, trm_note_needed writes there. */
  trm_arena arena;
  atomic_int owners;
  TRM_VEC(trm_graph *) graphs;
  trm_tensors tensors, variables;
  trm_ops ops;
};

/* A module with a main graph, freed with `owner`. */
trm_module *trm_module_new(trm_arena *owner);
/* Keeps the module alive until `owner` is freed. Use it to borrow its tensors' data. */
void trm_module_share(trm_module *module, trm_arena *owner);
trm_graph *trm_graph_new(trm_module *module, const char *name);
/* Copies `name`, and borrows `data`. An input or variable joins the list of its kind. */
trm_tensor *trm_tensor_new(trm_graph *graph, trm_tensor_kind kind, const char *name,
                           const trm_type *type, const void *data);
void trm_graph_add_output(trm_graph *graph, trm_tensor *tensor);
trm_tensor *trm_op_add_output(trm_op *op, const trm_type *type);

/* Each raises for an id that names nothing. */
trm_graph *trm_graph_at(const trm_module *module, trm_graph_id id);
trm_tensor *trm_tensor_at(const trm_module *module, trm_tensor_id id);
trm_tensor *trm_tensor_in(const trm_graph *graph, trm_tensor_id id);
trm_op *trm_op_at(const trm_module *module, trm_op_id id);

/* Before an op fails for want of the value of `x`: tells an importer that is listening which tensor
 * of its graph that is, or is a view or a cast of. It can then compute that first. */
void trm_note_needed(const trm_tensor *x);

/* A copy of the graph's list of ops from position `first` on, in scratch memory. */
trm_ops trm_ops_since(const trm_graph *graph, int first);
/* The graph's ops in the order they run, in scratch memory. Raises on a cycle. */
trm_ops trm_graph_order(const trm_graph *graph);

void trm_print_module(trm_text *text, const trm_module *module);
void trm_print_op(trm_text *text, const trm_op *op);
void trm_verify_graphs(const trm_module *module);
void trm_verify_program(const trm_module *module);

/* May be symbolic, and is then over any limit that it is compared with. */
static inline trm_size trm_elements(const trm_tensor *x) { return trm_type_elements(&x->type); }

/* NULL if the input is omitted. */
static inline trm_tensor *trm_input(const trm_op *op, int index) {
  return index < op->inputs.count ? op->inputs.at[index] : NULL;
}

/* Whether `x` is made by an op of this definition. */
static inline bool trm_made_by(const trm_tensor *x, const trm_op_def *def) {
  return x->producer && x->producer->def == def;
}

/* A list of tensors, as an argument. */
#define TRM_LIST(...)                           \
  ((trm_tensors){(trm_tensor *[]){__VA_ARGS__}, \
                 (int)(sizeof((trm_tensor *[]){__VA_ARGS__}) / sizeof(trm_tensor *)), 0})
#define TRM_NO_TENSORS ((trm_tensors){0})
/* `count` null tensors in scratch memory. */
trm_tensors trm_tensors_new(int count);

#endif
