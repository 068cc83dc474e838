/* How a runner gets through one ONNX graph.
 *
 * A stage is the point in a run where some of the nodes are done. From there the runner does a node
 * by itself, if one is ready that no compiled graph can hold. Otherwise it imports every node that
 * it can, up to those that wait for a size, and runs that as one session. Either leads to another
 * stage. A model with no size that depends on data has one. */
#ifndef TRM_API_RUNNER_FLOW_H
#define TRM_API_RUNNER_FLOW_H

#include "api/runner/value.h"
#include "api/variants.h"
#include "onnx/import.h"

typedef TRM_VEC(int) trm_indices;
typedef struct trm_flow trm_flow;

/* A value that the graph defines, or reads from the graph around it. */
typedef struct trm_name {
  const char *text;
  const trm_onnx_value *declared; /* For an input of the model. */
  int maker;                      /* A node, or TRM_NONE if it is there from the start. */
  int outer;                      /* Its index in the parent flow, or TRM_NONE. */
  trm_datum *constant;
  trm_weight *weight; /* For a large constant, so that all sessions share its packed forms. */
  bool is_output;
  bool decides_sizes; /* Some op has needed its elements in order to be compiled. */
} trm_name;

typedef struct trm_flow_node {
  const trm_onnx_node *stored;
  trm_indices reads;   /* Names, with those that its subgraphs read. */
  bool is_interpreted; /* The runner does it, and no session. */
  trm_flow *bodies[2]; /* Made when they are first run. */
} trm_flow_node;

typedef struct trm_stage {
  const bool *is_done; /* By node. */
  bool is_last;
  trm_indices live;  /* The names, but for constants, that exist and that a later node reads. */
  trm_indices dead;  /* Those that exist, and that nothing needs any more. */
  trm_indices ready; /* The nodes that are not done, and whose operands exist. */
  struct trm_stage *
      *after_ready; /* The stage that follows each of those alone, once it is known. */
  trm_variants *variants;
} trm_stage;

struct trm_runner {
  trm_arena arena;
  pthread_mutex_t turn;
  trm_onnx_model *model;
  trm_session_options options;
  trm_workspace *workspace;
  trm_module *constants; /* Holds the data of every flow's. */
  trm_flow *main;
  TRM_VEC(trm_stage *) stages; /* Of all flows. */
  trm_random_state random;     /* One for all sessions, so that none repeats another's numbers. */
  bool takes_symbols;
  /* The sizes that the model leaves open are symbols before they have changed. */
  bool starts_symbolic;
  trm_runner_info info;
  /* A call that finds the runner busy goes on to a copy, which shares its weights. */
  _Atomic(trm_runner *) next_copy;
  const trm_runner *original;
  int copies_left; /* That may follow this one. */
};

struct trm_flow {
  trm_runner *runner;
  const trm_onnx_graph *graph;
  int64_t opset;
  trm_onnx_attrs arguments; /* Of the function that it is in. */
  int depth;
  TRM_VEC(trm_name) names; /* The graph's inputs are first. */
  trm_table indices;       /* From a name's text to one more than its index. */
  trm_flow_node *nodes;
  trm_table stages; /* By `is_done`. */
  trm_stage *first;
};

trm_flow *trm_main_flow(trm_runner *runner);
/* For a subgraph of the node, or else the body of the function that it calls. */
trm_flow *trm_body_flow(trm_flow *parent, const trm_flow_node *node,
                        const trm_onnx_graph *subgraph);
/* TRM_NONE if the flow has no such name. */
int trm_name_index(const trm_flow *flow, const char *text);
/* Raises in that case. */
int trm_require_name(const trm_flow *flow, const char *text);
static inline trm_datum *trm_value_of(const trm_flow *flow, const trm_data *values, int name) {
  return flow->names.at[name].constant ? flow->names.at[name].constant : values->at[name];
}

trm_stage *trm_stage_for(trm_flow *flow, const bool *is_done);

/* `outer` has the values of the parent flow, by name. An input that is NULL was left out. */
void trm_run_flow(trm_flow *flow, const trm_data *outer, const trm_data *inputs, trm_data *outputs);

/* Runs the stage's session for these values, which are by name, and adds its results to them. Gives
 * the next stage; or the same one, after learning that the runner must do a node itself. */
trm_stage *trm_run_stage(trm_flow *flow, trm_stage *stage, trm_data *values);
/* Describes what trm_run_stage would compile, if every open size were a symbol. */
void trm_predict_stage(trm_text *text, trm_flow *flow, const trm_data *values);

#endif
