/* The primitives that reach the runtime: streams, seeds and replicas. */
#include <inttypes.h>
#include <string.h>

#include "ops/primitive/primitives.h"

static void print_stream(trm_text *text, const trm_op *op) {
  trm_append(text, " \"%s\"", ((const trm_stream_params *)op->params)->name);
}

const trm_op_def trm_host_load_def = {"HostLoad", .flags = TRM_OP_EFFECT,
                                      .routine = &trm_host_load_routine, .print = print_stream};
const trm_op_def trm_host_store_def = {"HostStore", .flags = TRM_OP_EFFECT,
                                       .routine = &trm_host_store_routine, .print = print_stream};

static trm_op *add_transfer(trm_builder *b, const trm_op_def *def, const char *stream,
                            trm_tensors inputs, const trm_type *result) {
  size_t length = strlen(stream) + 1, bytes = sizeof(trm_stream_params) + length;
  trm_stream_params *params = trm_alloc(trm_scratch(), bytes, 1);
  params->stream = -1;
  memcpy(params->name, stream, length);
  return trm_add_primitive(b, def, inputs, params, bytes, result);
}

trm_tensor *trm_host_load(trm_builder *b, const char *stream, const trm_type *type) {
  return add_transfer(b, &trm_host_load_def, stream, TRM_NO_TENSORS, type)->outputs.at[0];
}

void trm_host_store(trm_builder *b, const char *stream, trm_tensor *x) {
  add_transfer(b, &trm_host_store_def, stream, TRM_LIST(x), NULL);
}

const trm_op_def trm_pause_def = {"Pause", .flags = TRM_OP_EFFECT, .routine = &trm_pause_routine};

const trm_op_def trm_next_seed_def = {"NextSeed", .flags = TRM_OP_EFFECT,
                                      .routine = &trm_next_seed_routine};

trm_tensor *trm_next_seed(trm_builder *b) {
  return trm_emit_primitive(b, &trm_next_seed_def, TRM_NO_TENSORS, NULL, 0,
                            &(trm_type){TRM_UINT32, 1, {2}});
}

trm_tensor *trm_seed(trm_builder *b, const trm_op *op) {
  trm_tensor *seed = trm_input(op, op->def->max_inputs - 1);
  if (!seed) return trm_next_seed(b);
  TRM_REQUIRE(trm_same_type(&seed->type, &(trm_type){TRM_UINT32, 1, {2}}),
              "the seed must be uint32[2], but is %s", trm_show(&seed->type).text);
  return seed;
}

trm_tensor *trm_random_bits(trm_builder *b, trm_tensor *seed, uint32_t stream,
                            const trm_type *shape) {
  trm_type type = trm_type_of(TRM_UINT32, shape->rank, shape->dims);
  int64_t count = trm_type_elements(&type);
  if (trm_size_lt(UINT32_MAX, count))
    trm_raise(TRM_UNSUPPORTED, "cannot draw %" PRId64 " random numbers at once", trm_hint(count));
  trm_tensor *low = trm_slice(b, seed, 0, 0, 1, 1), *high = trm_slice(b, seed, 0, 1, 1, 1);
  high = trm_with(b, TRM_ADD, high, (uint32_t)(stream * 0x9e3779b9U));
  trm_tensor *counters = trm_iota(b, TRM_UINT32, count);
  return trm_reshape_as(b, trm_map(b, TRM_HASH, TRM_LIST(low, high, counters)), &type);
}

trm_tensor *trm_replica_index(trm_builder *b) {
  static const trm_op_def def = {"ReplicaIndex", .flags = TRM_OP_OPAQUE,
                                 .routine = &trm_replica_index_routine};
  return trm_emit_primitive(b, &def, TRM_NO_TENSORS, NULL, 0, &(trm_type){.dtype = TRM_UINT32});
}

static void print_collective(trm_text *text, const trm_op *op) {
  const trm_collective_params *params = op->params;
  trm_append(text, " %s",
             params->fn == TRM_SET ? "gather" : trm_function_of((trm_fn)params->fn)->name);
  for (int i = 0; i < params->replicas; i++)
    trm_append(text, "%s%" PRId64, i ? "," : " groups=", params->group[i]);
}

static int count_members(const int64_t *group, int count, int member) {
  int size = 0;
  for (int i = 0; i < count; i++) size += group[i] == group[member];
  return size;
}

static void differentiate_collective(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  const trm_collective_params *params = op->params;
  trm_ints groups = {params->group, (int)params->replicas};
  if (params->fn != TRM_ADD && params->fn != TRM_SET)
    trm_raise(TRM_UNSUPPORTED, "only sums and gathers across replicas can be differentiated");
  g->dx[0] = trm_collective(b, TRM_ADD, g->dy[0], groups);
  if (params->fn == TRM_ADD) return;
  int64_t *ranks = TRM_NEW(trm_scratch(), int64_t, groups.count);
  for (int i = 0; i < groups.count; i++) ranks[i] = count_members(groups.at, i, i);
  trm_tensor *rank = trm_take(b, trm_int_vector(b, groups.count, ranks), trm_replica_index(b), 0);
  g->dx[0] = trm_reshape_as(b, trm_take(b, g->dx[0], rank, 0), &g->x[0]->type);
}

const trm_op_def trm_collective_def = {
    "Collective", .flags = TRM_OP_EFFECT, .routine = &trm_collective_routine,
    .print = print_collective, .gradient = differentiate_collective};

trm_tensor *trm_collective(trm_builder *b, trm_fn fn, trm_tensor *x, trm_ints groups) {
  TRM_REQUIRE(groups.count, "the replica groups are missing");
  int size = count_members(groups.at, groups.count, 0);
  for (int i = 1; i < groups.count; i++)
    TRM_REQUIRE(count_members(groups.at, groups.count, i) == size,
                "the replica groups differ in size");
  trm_dtype dtype = x->type.dtype;
  x = fn == TRM_SET ? trm_unsqueeze(b, x, 1) : trm_widen(b, x);
  if (fn != TRM_SET) trm_require_defined(fn, x);
  if (size == 1) return trm_cast(b, x, dtype);
  trm_type result = x->type;
  if (fn == TRM_SET) result.dims[0] = size;
  size_t bytes = sizeof(trm_collective_params) + (size_t)groups.count * sizeof *groups.at;
  trm_collective_params *params = trm_alloc(trm_scratch(), bytes, 1);
  params->fn = fn;
  params->replicas = groups.count;
  memcpy(params->group, groups.at, (size_t)groups.count * sizeof *groups.at);
  return trm_cast(
      b, trm_emit_primitive(b, &trm_collective_def, TRM_LIST(x), params, bytes, &result), dtype);
}
