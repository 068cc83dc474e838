/* Moving tensors between the host and a run. */
#include <string.h>

#include "base/pool.h"
#include "runtime/session.h"

void trm_bind_streams(trm_session *session, const trm_binding *bindings, int count) {
  const trm_executable *executable = &session->executable;
  TRM_REQUIRE(count == executable->streams.count, "the session has %d streams, but %d are bound",
              executable->streams.count, count);
  for (int i = 0; i < count; i++) {
    const trm_stream_info *stream = &executable->streams.at[i];
    size_t unit = trm_type_bytes(&stream->type) * (size_t)session->replica_count;
    const trm_binding *binding = &bindings[i];
    bool is_left_out = executable->pause && !binding->data;
    TRM_REQUIRE(binding->transfer || !unit || is_left_out ||
                    (binding->data && binding->bytes && binding->bytes % unit == 0),
                "stream '%s' carries %s, so it needs a multiple of %zu bytes, not %zu",
                stream->name, trm_show(&stream->type).text, unit, binding->bytes);
  }
  session->bindings = bindings;
  for (int i = 0; i < session->replica_count; i++)
    memset(session->replicas[i].transfers, 0, (size_t)count * sizeof(int64_t));
}

static char *next_place(const trm_replica *replica, int stream, size_t bytes) {
  const trm_session *session = replica->session;
  const trm_binding *binding = &session->bindings[stream];
  size_t index = (size_t)(replica->transfers[stream] * session->replica_count + replica->index);
  return (char *)binding->data + index % (binding->bytes / bytes) * bytes;
}

static bool overlap(const trm_binding *a, const trm_binding *b) {
  uintptr_t first = (uintptr_t)a->data, second = (uintptr_t)b->data;
  return !b->transfer && first < second + b->bytes && second < first + a->bytes;
}

void *trm_host_memory(const trm_replica *replica, int index) {
  const trm_session *session = replica->session;

  const trm_stream_info *streams = session->executable.streams.at, *own = &streams[index];
  const trm_binding *binding = &session->bindings[index];
  size_t bytes = trm_type_bytes(&own->type);
  if (binding->transfer || !bytes || !binding->data ||
      (uintptr_t)binding->data % trm_dtype_size(own->type.dtype))
    return NULL;
  for (int i = 0; i < session->executable.streams.count; i++)
    if (i != index && (own->is_output || streams[i].is_output) &&
        overlap(binding, &session->bindings[i]))
      return NULL;
  return next_place(replica, index, bytes);
}

void trm_transfer(trm_host *host, int index, void *data) {
  trm_replica *replica = (trm_replica *)host;

  const trm_stream_info *stream = &replica->session->executable.streams.at[index];
  const trm_binding *binding = &replica->session->bindings[index];
  size_t bytes = trm_type_bytes(&stream->type);
  if (binding->transfer) {
    if (!binding->transfer(binding->context, replica->index, data, bytes))
      trm_raise(TRM_CANCELLED, "the callback of stream '%s' ended the run", stream->name);
  } else if (bytes) {
    TRM_REQUIRE(binding->data, "this pass needs the stream '%s'", stream->name);
    void *place = next_place(replica, index, bytes);
    if (place != data)
      trm_parallel_copy(replica->session->arranged_threads, stream->is_output ? place : data,
                        stream->is_output ? data : place, bytes);
  }
  replica->transfers[index]++;
}
