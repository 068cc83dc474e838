#include "runtime/variables.h"

#include <stdlib.h>
#include <string.h>

#include "base/mapped.h"

static const trm_variable *variable_at(const trm_session *session, int index) {
  return &session->executable.variables.at[index];
}

static bool is_written(const trm_session *session, int index) {
  return variable_at(session, index)->is_written;
}

static int by_id(const void *id, const void *variable) {
  return *(const trm_tensor_id *)id - ((const trm_variable *)variable)->id;
}

int trm_variable_index(const trm_session *session, trm_tensor_id id) {
  const trm_variable *all = session->executable.variables.at;
  size_t count = (size_t)session->executable.variables.count;
  const trm_variable *found =
      count && id >= 0 ? bsearch(&id, all, count, sizeof *all, by_id) : NULL;
  TRM_REQUIRE(found, "tensor %d is not a variable of this session", id);
  return (int)(found - all);
}

/* Takes the caller's share of the weight. */
static void install(trm_replica *replica, int index, trm_weight *weight) {
  trm_weight_free(replica->weights[index]);
  replica->weights[index] = weight;
  if (!replica->session->device->calls->copies(replica->session, index))
    replica->bases[TRM_BASE_VARIABLES + index] = (uintptr_t)weight->data;
  replica->session->extents.are_current = false;
}

void trm_attach_read_only(trm_session *session, trm_tensor_id id, trm_weight *weight) {
  int index = trm_variable_index(session, id);
  TRM_ASSERT(!is_written(session, index));
  for (int i = 0; i < session->replica_count; i++)
    install(&session->replicas[i], index, trm_weight_share(weight));
}

void trm_make_variables(trm_session *session) {
  int count = session->executable.variables.count;
  session->extents.at = TRM_NEW(&session->arena, trm_extent, count * session->replica_count);
  for (int r = 0; r < session->replica_count; r++) {
    trm_replica *replica = &session->replicas[r];
    replica->weights = TRM_NEW(&session->arena, trm_weight *, count);
    for (int i = 0; i < count; i++) {
      const trm_variable *x = variable_at(session, i);
      install(replica, i, trm_weight_new(trm_type_bytes(&x->type)));
      if (x->first_value)
        trm_copy_releasing(replica->weights[i]->data, x->first_value, trm_type_bytes(&x->type));
    }
  }
}

void trm_free_variables(trm_session *session) {
  for (int r = 0; session->replicas && r < session->replica_count; r++) {
    const trm_replica *replica = &session->replicas[r];
    for (int i = 0; replica->weights && i < session->executable.variables.count; i++)
      trm_weight_free(replica->weights[i]);
  }
}

void *trm_find_variable(trm_host *host, trm_tensor_id id, const trm_type **out_type) {
  const trm_replica *replica = (trm_replica *)host;
  int index = trm_variable_index(replica->session, id);
  *out_type = &variable_at(replica->session, index)->type;
  trm_weight_touch(replica->weights[index]); /* The caller may write it. */
  return replica->weights[index]->data;
}

/* Overlaps. The compiler takes it that a write to a variable changes nothing else. */

static int by_start(const void *first, const void *second) {
  uintptr_t a = ((const trm_extent *)first)->start, b = ((const trm_extent *)second)->start;
  return (a > b) - (a < b);
}

/* Leaves the extents of the written variables, by address. */
static void list_extents(trm_session *session) {
  trm_extent *all = session->extents.at;
  int count = 0;
  for (int r = 0; r < session->replica_count; r++)
    for (int i = 0; i < session->executable.variables.count; i++) {
      const trm_weight *weight = session->replicas[r].weights[i];
      uintptr_t start = (uintptr_t)weight->data;
      if (weight->bytes) all[count++] = (trm_extent){start, start + weight->bytes, i};
    }
  if (count) qsort(all, (size_t)count, sizeof *all, by_start);
  trm_extent furthest = {0};
  session->extents.count = 0;
  for (int i = 0; i < count; i++) {
    trm_extent each = all[i];
    bool writes = is_written(session, each.variable);
    TRM_REQUIRE(
        each.start >= furthest.end || !(writes || is_written(session, furthest.variable)),
        "'%s' shares memory with '%s'%s, and the run changes one of them: give each its own",
        variable_at(session, each.variable)->name, variable_at(session, furthest.variable)->name,
        each.variable == furthest.variable ? " of another replica" : "");
    if (each.end > furthest.end) furthest = each;
    if (writes) all[session->extents.count++] = each;
  }
  session->extents.are_current = true;
}

static int by_overlap(const void *first, const void *second) {
  const trm_extent *a = first, *b = second;
  return (a->start >= b->end) - (a->end <= b->start);
}

void trm_refuse_overlaps(trm_session *session, const trm_binding *bindings, int count) {
  if (!session->extents.are_current) list_extents(session);
  for (int i = 0; session->extents.count && i < count; i++) {
    if (bindings[i].transfer || !bindings[i].bytes) continue;
    trm_extent bound = {(uintptr_t)bindings[i].data,
                        (uintptr_t)bindings[i].data + bindings[i].bytes};
    const trm_extent *found = bsearch(&bound, session->extents.at, (size_t)session->extents.count,
                                      sizeof bound, by_overlap);
    TRM_REQUIRE(!found, "'%s' shares memory with '%s', which the run changes: pass a copy",
                session->executable.streams.at[i].name,
                variable_at(session, found->variable)->name);
  }
}

/* The end of a run. */

static void adopt_shadow(trm_replica *replica, int index) {
  if (!replica->session->device->calls->adopts(replica, index)) return;
  trm_shadow shadow = replica->session->executable.shadows.at[index];
  uintptr_t *own = &replica->bases[TRM_BASE_VARIABLES + shadow.variable], old = *own;
  *own = replica->bases[shadow.base];
  replica->bases[shadow.base] = old;
}

void trm_adopt_shadows(trm_session *session) {
  for (int r = 0; r < session->replica_count; r++)
    for (int i = 0; i < session->executable.shadows.count; i++)
      adopt_shadow(&session->replicas[r], i);
}

void trm_mark_written_variables(trm_session *session) {
  for (int i = 0; i < session->executable.variables.count; i++)
    for (int r = 0; is_written(session, i) && r < session->replica_count; r++)
      session->device->calls->mark_written(&session->replicas[r], i);
}

/* The host's access. */

trm_status trm_session_describe_variable(const trm_session *session, trm_tensor_id variable,
                                         trm_variable_info *out_info) {
  TRM_ENTER();
  int index = trm_variable_index(session, variable);
  *out_info = (trm_variable_info){.is_written = is_written(session, index),
                                  .is_prepared = variable_at(session, index)->is_prepared,
                                  .is_on_device = session->device->calls->copies(session, index)};
  return TRM_LEAVE();
}

static trm_replica *replica_at(const trm_session *session, int replica) {
  TRM_REQUIRE(replica >= 0 && replica < session->replica_count, "there is no replica %d of %d",
              replica, session->replica_count);
  return &session->replicas[replica];
}

static int index_of_sized(const trm_session *session, trm_tensor_id id, size_t bytes) {
  int index = trm_variable_index(session, id);
  const trm_variable *x = variable_at(session, index);
  TRM_REQUIRE(bytes == trm_type_bytes(&x->type), "variable '%s' is %s, of %zu bytes, not %zu",
              x->name, trm_show(&x->type).text, trm_type_bytes(&x->type), bytes);
  return index;
}

trm_status trm_session_attach(trm_session *session, trm_tensor_id variable, int replica,
                              trm_weight *weight) {
  TRM_ENTER();
  trm_session_take_turn(session);
  int index = index_of_sized(session, variable, weight->bytes);
  const trm_variable *x = variable_at(session, index);
  TRM_REQUIRE((uintptr_t)weight->data % trm_dtype_size(x->type.dtype) == 0,
              "the memory for variable '%s' is not aligned for %s", x->name,
              trm_dtype_name(x->type.dtype));
  bool all = replica == TRM_ALL_REPLICAS;
  for (int i = 0; i < (all ? session->replica_count : 1); i++) {
    trm_replica *each = replica_at(session, all ? i : replica);
    install(each, index, trm_weight_share(weight));
  }
  return TRM_LEAVE();
}

trm_status trm_session_weight(trm_session *session, trm_tensor_id variable, int replica,
                              trm_weight **out_weight) {
  TRM_ENTER();
  trm_session_take_turn(session);
  int index = trm_variable_index(session, variable);
  *out_weight = trm_weight_share(replica_at(session, replica)->weights[index]);
  session->extents.are_current = false; /* It may have changed places with a shadow. */
  return TRM_LEAVE();
}

trm_status trm_session_fetch(trm_session *session) {
  TRM_ENTER();
  trm_session_take_turn(session);
  for (int r = 0; r < session->replica_count; r++)
    for (int i = 0; i < session->executable.variables.count; i++)
      session->device->calls->fetch(&session->replicas[r], i);
  return TRM_LEAVE();
}

trm_status trm_session_write_variable(trm_session *session, trm_tensor_id variable, int replica,
                                      const void *data, size_t bytes) {
  TRM_ENTER();
  trm_session_take_turn(session);
  int index = index_of_sized(session, variable, bytes);
  bool all = replica == TRM_ALL_REPLICAS;
  for (int i = 0; i < (all ? session->replica_count : 1); i++) {
    trm_weight *weight = replica_at(session, all ? i : replica)->weights[index];
    if (bytes) memmove(weight->data, data, bytes);
    trm_weight_touch(weight);
  }
  return TRM_LEAVE();
}

trm_status trm_session_read_variable(trm_session *session, trm_tensor_id variable, int replica,
                                     void *out_data, size_t bytes) {
  TRM_ENTER();
  trm_session_take_turn(session);
  int index = index_of_sized(session, variable, bytes);
  trm_replica *own = replica_at(session, replica);
  session->device->calls->fetch(own, index);
  if (bytes) memmove(out_data, own->weights[index]->data, bytes);
  return TRM_LEAVE();
}
