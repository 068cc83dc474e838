/* Reading ONNX models, and importing them into graphs.
 *
 * One thread at a time may use a model or a scope. A model holds private copies of its files, so
 * they may be changed or removed once it is open. Large weights are read in place from those
 * copies: a module keeps alive what it needs of a model. */
#ifndef TREMULA_ONNX_H
#define TREMULA_ONNX_H

#include <tremula/graph.h>

typedef struct trm_onnx_model trm_onnx_model;

/* External data is read from the file's folder. */
TRM_API trm_status trm_onnx_open(const char *path, trm_onnx_model **out_model);
/* Copies the bytes. External data is read from `folder`, and refused if that is NULL. */
TRM_API trm_status trm_onnx_parse(const void *data, size_t bytes, const char *folder,
                                  trm_onnx_model **out_model);
/* Accepts NULL. */
TRM_API void trm_onnx_free(trm_onnx_model *model);

/* A value as the model declares it. */
typedef struct trm_onnx_value {
  const char *name;
  /* The dtype is any of ONNX's numbers, or 0 if none is declared. An unknown rank or size is -1. */
  trm_type type;
  const char *dim_names[TRM_MAX_RANK]; /* NULL but for symbolic dimensions. */
  const char *type_name; /* As "seq(tensor(float))". NULL but for declared inputs and outputs. */
} trm_onnx_value;

typedef struct trm_onnx_op_use {
  const char *domain; /* Empty for ONNX's own. */
  const char *type;
  int count;           /* Of nodes, in subgraphs and called functions too. */
  const char *refusal; /* Why it cannot be imported, or NULL. */
} trm_onnx_op_use;

typedef struct trm_onnx_property {
  const char *key, *value;
} trm_onnx_property;

/* The lists live as long as the model. */
typedef struct trm_onnx_info {
  int opset; /* Of ONNX's own domain; 0 if the model names none. */
  int input_count, initializer_count, output_count, op_count, property_count;
  const trm_onnx_value *inputs; /* Those that have no initializer. */
  const trm_onnx_value *initializers, *outputs;
  const trm_onnx_op_use *ops;
  const trm_onnx_property *properties; /* The model's metadata. */
  int optional_input_count;
  const trm_onnx_value *optional_inputs; /* The inputs that have an initializer. */
  const char *producer, *domain, *description, *graph_name, *graph_description;
  int64_t version; /* The model's own. */
} trm_onnx_info;

TRM_API void trm_onnx_describe(const trm_onnx_model *model, trm_onnx_info *out_info);
/* The bytes of the model, or of its file of external data at `location` if that is not NULL, as
 * they were when it was opened. They live as long as the model. */
TRM_API trm_status trm_onnx_content(trm_onnx_model *model, const char *location,
                                    const void **out_data, size_t *out_bytes);

/* A new model in which this optional input has no initializer, and is the last input. It shares the
 * data of `model`. */
TRM_API trm_status trm_onnx_override(trm_onnx_model *model, const char *name,
                                     trm_onnx_model **out_model);

/* Gives an input its type, which must fit what is known of it. Its symbolic dimensions get their
 * sizes in the other inputs too, unless those are given their own. A dtype of 0 keeps the model's.
 */
TRM_API trm_status trm_onnx_set_input_type(trm_onnx_model *model, const char *input,
                                           const trm_type *type);
/* Gives a symbolic dimension its size in every input. */
TRM_API trm_status trm_onnx_set_dimension(trm_onnx_model *model, const char *name, int64_t size);

/* A new module whose main graph has the model's inputs and outputs, and its weights as constants.
 */
TRM_API trm_status trm_onnx_to_module(trm_onnx_model *model, trm_module **out_module);

/* For more control, a scope maps ONNX names to the tensors of one graph. */
typedef struct trm_onnx_scope trm_onnx_scope;

/* The scope keeps the module alive. */
TRM_API trm_status trm_onnx_scope_create(trm_module *module, trm_graph_id graph,
                                         trm_onnx_scope **out_scope);
/* Accepts NULL. */
TRM_API void trm_onnx_scope_free(trm_onnx_scope *scope);
TRM_API trm_status trm_onnx_scope_bind(trm_onnx_scope *scope, const char *name,
                                       trm_tensor_id tensor);
/* TRM_NONE if the name is not bound. */
TRM_API trm_tensor_id trm_onnx_scope_find(const trm_onnx_scope *scope, const char *name);

/* Adds an initializer to a graph, as a constant or a variable. */
TRM_API trm_status trm_onnx_add_initializer(trm_onnx_model *model, const char *name,
                                            trm_module *module, trm_graph_id graph,
                                            trm_tensor_kind kind, trm_tensor_id *out_tensor);

/* Zero is the default of every field. */
typedef struct trm_onnx_options {
  /* Dropout before opset 12 drops, and a BatchNormalization that gives running statistics also
   * writes them over its inputs. */
  bool training;
  /* How many replicas the collectives of ai.graphcore are among, in all processes. */
  int replicas;
} trm_onnx_options;

/* Adds the model's nodes to the scope's graph, and binds the name of each result. Inputs and
 * initializers whose names are not bound yet become inputs and constants of the graph. The graph's
 * outputs are left as they are. Nodes may read any bound name, so a model can be imported piece by
 * piece. After a failure, the nodes before it stay. `options` may be NULL. */
TRM_API trm_status trm_onnx_import(trm_onnx_scope *scope, trm_onnx_model *model,
                                   const trm_onnx_options *options);

#endif
