/* Adding ops to a graph. */
#ifndef TRM_IR_BUILDER_H
#define TRM_IR_BUILDER_H

#include "ir/op_def.h"

/* Results of at most this many elements are computed as soon as their operands are known. */
enum { TRM_FOLD_ELEMENTS = 1024 };

struct trm_builder {
  trm_graph *graph;
  /* Given to every op that is added. It must outlive the graph's module. If it is NULL, each table
   * op is its own source. */
  const trm_source *source;
  /* Replace composite ops by their primitives as they are added. */
  bool expands;
  /* The ops that are added are replays: see trm_op. */
  bool replays;
};

static inline trm_arena *trm_builder_arena(const trm_builder *b) {
  return &b->graph->module->arena;
}

/* A source that lives as long as the module. */
const trm_source *trm_source_new(trm_module *module, const char *type, const trm_origin *origin);

/* Adds a table op, and gives its outputs in a list that lives at least as long as scratch memory.
 */
trm_tensors trm_emit_many(trm_builder *b, const char *type, trm_tensors inputs, trm_attrs attrs,
                          int output_count);
/* The same, for one output. */
trm_tensor *trm_emit(trm_builder *b, const char *type, trm_tensors inputs, trm_attrs attrs);
/* Adds a table op without expanding it, whatever the builder says. */
trm_op *trm_add_op(trm_builder *b, const trm_op_def *def, trm_tensors inputs, trm_attrs attrs,
                   int output_count, bool in_place);
/* Adds a primitive, with one output or, if `result` is NULL, none. Copies `params`. */
trm_op *trm_add_primitive(trm_builder *b, const trm_op_def *def, trm_tensors inputs,
                          const void *params, size_t params_bytes, const trm_type *result);
/* The same, giving its result. An empty result is a constant, and adds no op. */
trm_tensor *trm_emit_primitive(trm_builder *b, const trm_op_def *def, trm_tensors inputs,
                               const void *params, size_t params_bytes, const trm_type *result);
/* Adds what `op` does, not in place, on other inputs of the same types. `op` has no subgraphs. */
trm_tensors trm_emit_like(trm_builder *b, const trm_op *op, trm_tensors inputs);
/* The first result, for a gradient rule that looks for it among the operands: those may have been
 * recomputed, with other rounding. If not, the compiler merges this with the forward op. */
static inline trm_tensor *trm_exact_result(trm_builder *b, const trm_op *op,
                                           const trm_gradient *g) {
  return trm_emit_like(b, op, (trm_tensors){g->x, op->inputs.count, 0}).at[0];
}
/* Adds the decomposition of the composite `op`, one level deep unless the builder expands. */
trm_tensors trm_expand(trm_builder *b, const trm_op *op, trm_tensors inputs);

/* Checks a table op that is in no graph yet, or whose attributes changed: finds its bodies, and
 * gives the types of its outputs and, where known, their data. All in scratch memory. */
trm_tensor *trm_infer(trm_op *op);

/* Copies `data`. */
trm_tensor *trm_constant(trm_builder *b, const trm_type *type, const void *data);
/* Rank 0. */
trm_tensor *trm_scalar_constant(trm_builder *b, trm_dtype dtype, trm_scalar value);
trm_tensor *trm_number(trm_builder *b, trm_dtype dtype, double value);
/* An int64 vector. The values may be sizes. */
trm_tensor *trm_int_vector(trm_builder *b, int count, const int64_t *values);

#endif
