/* Building, editing and reading graphs.
 *
 * A module owns graphs, tensors and ops, and names them by small integers. Every function copies
 * what it is given. Pointers in an info struct stay valid until the module next changes. One thread
 * at a time may use a module. */
#ifndef TREMULA_GRAPH_H
#define TREMULA_GRAPH_H

#include <tremula/base.h>

typedef struct trm_module trm_module;
typedef int32_t trm_graph_id;
typedef int32_t trm_tensor_id;
typedef int32_t trm_op_id;

enum {
  TRM_MAIN_GRAPH = 0,
  TRM_NONE = -1, /* An omitted optional input, or no producer. */
};

/* The new module has an empty main graph. */
TRM_API trm_status trm_module_create(trm_module **out_module);
/* Sessions made from the module keep what they need of it alive. Accepts NULL. */
TRM_API void trm_module_free(trm_module *module);
TRM_API trm_status trm_module_print(const trm_module *module, trm_text_fn *receive, void *context);
TRM_API trm_status trm_module_verify(const trm_module *module);
/* Graphs are numbered from 0 up to this. */
TRM_API int trm_module_graph_count(const trm_module *module);

/* A subgraph reads only its own inputs and constants. Call, If and Repeat run it. */
TRM_API trm_status trm_graph_create(trm_module *module, const char *name, trm_graph_id *out_graph);

typedef enum trm_tensor_kind {
  TRM_TENSOR_RESULT = 0,   /* Made by an op. */
  TRM_TENSOR_INPUT = 1,    /* The next input of its graph; in the main graph, a host stream. */
  TRM_TENSOR_CONSTANT = 2, /* Needs data. */
  TRM_TENSOR_VARIABLE = 3, /* Main graph only; keeps its value between runs. No data means zeros. */
} trm_tensor_kind;

TRM_API trm_status trm_graph_add_tensor(trm_module *module, trm_graph_id graph,
                                        trm_tensor_kind kind, const char *name,
                                        const trm_type *type, const void *data,
                                        trm_tensor_id *out_tensor);

/* Each output of the main graph is a host stream, named as its tensor is. */
TRM_API trm_status trm_graph_set_outputs(trm_module *module, trm_graph_id graph,
                                         const trm_tensor_id *tensors, int count);

/* Moves an input of a subgraph to another position. Its callers must then be connected again. */
TRM_API trm_status trm_graph_move_input(trm_module *module, trm_tensor_id input, int position);

typedef enum trm_attr_kind {
  TRM_ATTR_INTS = 0, /* A single integer is a list of one; likewise floats and strings. */
  TRM_ATTR_FLOATS = 1,
  TRM_ATTR_STRINGS = 2,
  TRM_ATTR_GRAPH = 3, /* One integer, a trm_graph_id. */
} trm_attr_kind;

typedef struct trm_attr {
  const char *name;
  trm_attr_kind kind;
  int count;
  const int64_t *ints;
  const double *floats;
  const char *const *strings;
} trm_attr;

typedef enum trm_tile_set { TRM_TILES_COMPUTE = 0, TRM_TILES_IO = 1 } trm_tile_set;

/* Where an op came from and where it is placed. Errors and reports quote it. */
typedef struct trm_origin {
  const char *name; /* May be NULL, as may `file`. */
  const char *file;
  int line;
  int ipu;
  trm_tile_set tile_set;
} trm_origin;

typedef struct trm_op_desc {
  const char *type; /* See trm_op_type_name. */
  const trm_tensor_id *inputs;
  int input_count;
  int output_count;
  const trm_attr *attrs;
  int attr_count;
  /* A view op's outputs then share their storage with its input, and later writes to either show
   * in both. Any other op then writes its first output over its first input, and is that input. */
  bool in_place;
  trm_origin origin;
} trm_op_desc;

/* Checks the op and works out the types of its outputs. A failure changes nothing. */
TRM_API trm_status trm_graph_add_op(trm_module *module, trm_graph_id graph, const trm_op_desc *desc,
                                    trm_op_id *out_op);

/* Ops run in the order they were added, except where data flow or this call says otherwise. */
TRM_API trm_status trm_op_add_ordering(trm_module *module, trm_op_id before, trm_op_id after);
/* The new input must have the type of the old one. */
TRM_API trm_status trm_op_set_input(trm_module *module, trm_op_id op, int index,
                                    trm_tensor_id tensor);
/* For an op whose subgraphs have gained or moved inputs, or gained outputs: replaces all its
 * inputs, and adds the outputs that it lacks. A failure changes nothing. */
TRM_API trm_status trm_op_reconnect(trm_module *module, trm_op_id op, const trm_tensor_id *inputs,
                                    int count);
/* Adds or replaces an attribute. The types of the outputs must stay as they are. */
TRM_API trm_status trm_op_set_attr(trm_module *module, trm_op_id op, const trm_attr *attr);
/* Nothing may still use its outputs. */
TRM_API trm_status trm_op_erase(trm_module *module, trm_op_id op);
/* Erases the op but not its outputs, for moving ops to another graph. Nothing makes those tensors
 * any more, so a graph that still uses one does not compile. */
TRM_API trm_status trm_op_withdraw(trm_module *module, trm_op_id op);
TRM_API trm_status trm_tensor_set_name(trm_module *module, trm_tensor_id tensor, const char *name);

typedef struct trm_tensor_info {
  const char *name; /* Never NULL; may be empty. */
  trm_type type;
  trm_tensor_kind kind;
  trm_graph_id graph;
  trm_op_id producer;
  /* A constant's value, a variable's first value, a small result made of constants; else NULL. */
  const void *data;
} trm_tensor_info;

TRM_API trm_status trm_tensor_describe(const trm_module *module, trm_tensor_id tensor,
                                       trm_tensor_info *out_info);

typedef struct trm_op_info {
  const char *type;
  trm_graph_id graph;
  const trm_attr *attrs;
  int attr_count;
  bool in_place;
  trm_origin origin;
} trm_op_info;

TRM_API trm_status trm_op_describe(const trm_module *module, trm_op_id op, trm_op_info *out_info);
TRM_API trm_status trm_graph_name(const trm_module *module, trm_graph_id graph,
                                  const char **out_name);

typedef enum trm_list {
  TRM_GRAPH_INPUTS = 0,
  TRM_GRAPH_OUTPUTS = 1,
  TRM_GRAPH_TENSORS = 2,
  TRM_GRAPH_OPS = 3,      /* In the order they were added. */
  TRM_GRAPH_SCHEDULE = 4, /* In the order they run. */
  TRM_OP_INPUTS = 5,
  TRM_OP_OUTPUTS = 6,
  TRM_OP_ORDERED_AFTER = 7,
  TRM_TENSOR_CONSUMERS = 8,
} trm_list;

/* Writes at most `capacity` ids of a list that belongs to the graph, op or tensor `owner`, and
 * gives the list's full length. */
TRM_API trm_status trm_module_list(const trm_module *module, trm_list list, int32_t owner,
                                   int32_t *out_ids, int capacity, int *out_count);

/* The op table: ONNX's ops at the newest opset, and Tremula's own. NULL past its end. */
TRM_API const char *trm_op_type_name(int index);

enum trm_op_trait {
  TRM_TRAIT_VIEW = 1 << 0,           /* Only rearranges its input, so in place it is an alias. */
  TRM_TRAIT_ELEMENTWISE = 1 << 1,    /* Each result depends on one element of each input. */
  TRM_TRAIT_EFFECT = 1 << 2,         /* Runs even if nothing reads its outputs. */
  TRM_TRAIT_RANDOM = 1 << 3,         /* Draws random numbers; its last input is an optional seed. */
  TRM_TRAIT_STOPS_GRADIENT = 1 << 4, /* Passes no gradient, by design. */
  TRM_TRAIT_SUBGRAPHS = 1 << 5,      /* Runs the graphs that its attributes name. */
};

/* A mask of trm_op_trait. Fails if the op table has no such type. */
TRM_API trm_status trm_op_type_traits(const char *type, unsigned *out_traits);

#endif
