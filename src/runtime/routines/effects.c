/* The routines that reach the session: streams, seeds, replicas and remote buffers. */
#include <inttypes.h>
#include <string.h>

#include "runtime/routines/routines.h"

static void evaluate_load(const trm_operation *op, const trm_buffers *io) {
  io->host->transfer(io->host, trm_stream_of(op), io->out[0]);
}

static void evaluate_store(const trm_operation *op, const trm_buffers *io) {
  io->host->transfer(io->host, trm_stream_of(op), (void *)io->in[0]);
}

static void evaluate_next_seed(const trm_operation *op, const trm_buffers *io) {
  (void)op;
  io->host->next_seed(io->host, io->out[0]);
}

static void evaluate_replica_index(const trm_operation *op, const trm_buffers *io) {
  (void)op;
  trm_store(TRM_UINT32, io->out[0], 0, (trm_scalar){.i = io->host->replica});
}

static void evaluate_abort(const trm_operation *op, const trm_buffers *io) {
  if (!trm_load(TRM_BOOL, io->in[0], 0).i) return;
  trm_context_push(&(trm_context){trm_describe_source, op->source, NULL});
  trm_raise(TRM_ABORTED, "the program aborted");
}

static void *entry_of(const trm_operation *op, const trm_buffers *io, const trm_type *like) {
  trm_context context = {trm_describe_source, op->source, NULL};
  trm_context_push(&context);
  const trm_type *type;
  char *entries = io->host->variable(io->host, *(const trm_tensor_id *)op->params, &type);
  trm_type entry = trm_type_of(type->dtype, TRM_MAX(type->rank - 1, 0), type->dims + 1);
  TRM_REQUIRE(type->rank && trm_same_type(&entry, like), "the buffer holds %s, not %s",
              trm_show(&entry).text, trm_show(like).text);
  int64_t offset = trm_load(TRM_INT64, io->in[0], 0).i;
  if (offset < 0 || offset >= type->dims[0])
    trm_raise(TRM_ABORTED, "offset %" PRId64 " is out of range for a buffer of %" PRId64 " entries",
              offset, type->dims[0]);
  trm_context_pop(&context);
  return entries + (size_t)offset * trm_type_bytes(&entry);
}

static void evaluate_remote_load(const trm_operation *op, const trm_buffers *io) {
  const trm_type *y = op->outputs[0];
  memcpy(io->out[0], entry_of(op, io, y), trm_type_bytes(y));
}

static void evaluate_remote_store(const trm_operation *op, const trm_buffers *io) {
  const trm_type *x = op->inputs[1];
  memcpy(entry_of(op, io, x), io->in[1], trm_type_bytes(x));
}

const trm_routine trm_host_load_routine = {"HostLoad", evaluate_load};
const trm_routine trm_host_store_routine = {"HostStore", evaluate_store};
const trm_routine trm_pause_routine = {
    "Pause"}; /* It is a place in the launch list, not a launch. */
const trm_routine trm_next_seed_routine = {"NextSeed", evaluate_next_seed};
const trm_routine trm_replica_index_routine = {"ReplicaIndex", evaluate_replica_index};
const trm_routine trm_abort_routine = {"Abort", evaluate_abort, .runs_if_true = true};
const trm_routine trm_remote_load_routine = {"RemoteLoad", evaluate_remote_load};
const trm_routine trm_remote_store_routine = {"RemoteStore", evaluate_remote_store};
const trm_routine trm_collective_routine = {"Collective", NULL};
