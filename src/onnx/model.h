/* A parsed ONNX model: the parts of onnx.proto that import needs. Tensor data stays in the
 * model's private copies of its files. */
#ifndef TRM_ONNX_MODEL_H
#define TRM_ONNX_MODEL_H

#include <tremula/onnx.h>

#include "base/table.h"
#include "ir/attribute.h"
#include "onnx/wire.h"

/* docs/onnx.md states these limits. */
enum {
  TRM_ONNX_NEWEST_OPSET = 29,
  TRM_ONNX_MAX_DEPTH = 32,      /* Of subgraphs and function calls together. */
  TRM_ONNX_MAX_NODES = 500000,  /* With functions inlined and loops unrolled. */
  TRM_ONNX_MAX_FIELDS = 1 << 22 /* In the file, but for tensor data. */
};

typedef TRM_VEC(const char *) trm_names;
typedef struct trm_onnx_graph trm_onnx_graph;

typedef struct trm_onnx_tensor {
  trm_onnx_value value;
  trm_bytes message;
} trm_onnx_tensor;

typedef struct trm_onnx_attr {
  trm_attr plain; /* Always has the name. */
  const trm_onnx_tensor *tensor;
  const trm_onnx_graph *graph;
  const char *reference; /* To an attribute of the function's caller. */
  const char *refused;   /* What it holds, if nothing can import that. */
} trm_onnx_attr;
typedef TRM_VEC(trm_onnx_attr) trm_onnx_attrs;

typedef struct trm_onnx_node {
  const char *type, *domain, *overload;
  trm_origin origin;
  trm_names inputs, outputs;
  trm_onnx_attrs attrs;
  trm_onnx_attrs hints; /* PopART's attributes that start with two underscores. */
} trm_onnx_node;

typedef struct trm_onnx_declaration {
  trm_onnx_value value;
  const char *refused; /* What it is, if not a tensor. */
  bool is_sequence, is_optional;
} trm_onnx_declaration;
typedef TRM_VEC(trm_onnx_declaration) trm_onnx_declarations;

struct trm_onnx_graph {
  const char *name, *description;
  TRM_VEC(trm_onnx_node) nodes;
  TRM_VEC(trm_onnx_tensor) initializers;
  trm_onnx_declarations inputs, outputs; /* An input that has an initializer is left out... */
  trm_onnx_declarations optional_inputs; /* ...and is here. */
};

typedef struct trm_onnx_function {
  trm_onnx_graph body;
  trm_onnx_attrs defaults;
  int64_t opset;
  bool is_surveyed;
} trm_onnx_function;

struct trm_onnx_model {
  trm_arena arena;
  atomic_int owners;
  /* A model with overridden initializers starts as a copy of the rest. */
  const char *path;   /* NULL for bytes. */
  const char *folder; /* With no links in it, as is `real_folder`. May be NULL. */
  /* Where the model's file really lies, if `path` is a link. */
  const char *real_folder;
  trm_bytes content;
  trm_onnx_graph graph;
  int64_t opset;
  TRM_VEC(trm_onnx_property) properties;
  trm_table functions, initializers;
  trm_names locations;                    /* Of external data, for each tensor that has some. */
  trm_table files;                        /* By location. */
  TRM_VEC(struct trm_onnx_file *) copied; /* All files that were read. */
  trm_onnx_value *inputs;                 /* With the sizes given since. */
  bool *is_given;                         /* For each input: its own type was set. */
  trm_onnx_info info;
};

/* Fills `graph`, `opset`, `properties`, `functions`, `locations`, and the texts of `info`. The
 * model borrows the bytes. */
void trm_onnx_read(trm_onnx_model *model, trm_bytes bytes);
/* Retypes each large initializer of 4-bit integers as the bytes that hold it, and adds a node that
 * unpacks those, so that the compiler can leave them packed. */
void trm_onnx_expose_packing(trm_arena *arena, trm_onnx_graph *graph);
/* Puts each node of the graph and of its subgraphs after those that it needs. A cycle raises. */
void trm_onnx_order_nodes(trm_onnx_graph *graph);
/* Absent, unless the node has such a hint and it holds integers. */
trm_ints trm_onnx_hint(const trm_onnx_node *node, const char *name);
/* The function that the node calls, or NULL. */
trm_onnx_function *trm_onnx_callee(const trm_onnx_model *model, const trm_onnx_node *node);
/* Keeps the model alive until `owner` is freed. */
void trm_onnx_share(trm_onnx_model *model, trm_arena *owner);
/* Names the model's file in errors, until the nearest TRM_ENTER ends. */
void trm_onnx_push_path(const trm_onnx_model *model, trm_context *context);

/* Lists the model's ops in its info. */
void trm_onnx_survey(trm_onnx_model *model);
/* Why only a runner can take such a node, or NULL. */
const char *trm_onnx_needs_runner(const char *domain, const char *type);
/* Raises one error that names every op that cannot be imported. */
void trm_onnx_require_supported(const trm_onnx_model *model, bool has_runner);
/* Raises unless the type fits what the model declares for its input. A dtype of 0 is the model's.
 */
trm_type trm_onnx_input_type(const trm_onnx_model *model, int index, const trm_type *type);

/* ONNX's name for an element type, such as "float", or else its number in scratch memory. */
const char *trm_onnx_dtype_name(trm_dtype dtype);
/* Checks that the type is complete and supported. */
trm_type trm_onnx_type(const trm_onnx_value *value);
/* The bytes in which a file stores 4-bit integers, two in each. */
trm_type trm_onnx_packed_type(const trm_type *type);
/* The value of an entry of a tensor's `external_data`, in scratch memory, or NULL. */
const char *trm_onnx_external_entry(trm_bytes tensor, const char *key);
/* Adds the tensor, with no name, to a graph. */
trm_tensor *trm_onnx_load(trm_onnx_model *model, const trm_onnx_tensor *stored, trm_graph *graph,
                          trm_tensor_kind kind);

/* Maps the model's own file, and sets its folders. */
trm_bytes trm_onnx_map_model(trm_onnx_model *model);
/* An absolute path with no links in it. */
char *trm_onnx_real_path(trm_arena *arena, const char *path);
/* Maps the files at all `locations` now, so that they are of one version with the model's own. One
 * that cannot be read is an error only when its data is needed. */
void trm_onnx_map_external(trm_onnx_model *model);
/* The whole of such a file, which lasts as long as the model. */
trm_bytes trm_onnx_external_file(trm_onnx_model *model, const char *location);

#endif
