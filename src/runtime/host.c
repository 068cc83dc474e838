/* The host as a device. Launches work in the weights themselves, and in forms that sessions share.
 */

#include "base/mapped.h"
#include "base/pool.h"
#include "runtime/session.h"

static void free_weight(void *weight) { trm_weight_free(weight); }

static trm_recipe recipe_of(const trm_preparation *preparation) {
  return (trm_recipe){.bytes = preparation->recipe,
                      .length = preparation->recipe_length,
                      .source_count = preparation->sources.count};
}

/* A replica's forms start in one block, which can have huge pages. The parts of it whose forms turn
 * out to exist already are never touched, and so take no memory. */
static void make_forms(trm_replica *replica) {
  trm_session *session = replica->session;
  const trm_executable *executable = &session->executable;
  trm_weight *block = trm_weight_new(executable->prepared_bytes);
  trm_arena_defer(trm_scratch(), free_weight, block);
  replica->forms = TRM_NEW(&session->arena, trm_form *, executable->preparations.count);
  for (int i = 0; i < executable->preparations.count; i++) {
    const trm_preparation *each = &executable->preparations.at[i];
    trm_recipe recipe = recipe_of(each);
    replica->forms[i] = trm_form_new(&recipe, block, each->offset, each->bytes);
    replica->bases[each->base] = (uintptr_t)trm_form_data(replica->forms[i]);
  }
}

static void make_shadows(trm_replica *replica) {
  const trm_executable *executable = &replica->session->executable;
  replica->shadows = TRM_NEW(&replica->session->arena, trm_weight *, executable->shadows.count);
  for (int i = 0; i < executable->shadows.count; i++) {
    trm_shadow shadow = executable->shadows.at[i];
    replica->shadows[i] =
        trm_weight_new(trm_type_bytes(&executable->variables.at[shadow.variable].type));
    replica->bases[shadow.base] = (uintptr_t)replica->shadows[i]->data;
  }
}

static void allocate(trm_session *session) {
  session->sources = TRM_NEW(&session->arena, trm_weight *, session->executable.variables.count);
  for (int r = 0; r < session->replica_count; r++) {
    make_shadows(&session->replicas[r]);
    make_forms(&session->replicas[r]);
  }
}

static void release(trm_session *session) {
  for (int r = 0; r < session->replica_count; r++) {
    const trm_replica *replica = &session->replicas[r];
    for (int i = 0; replica->forms && i < session->executable.preparations.count; i++)
      trm_form_free(replica->forms[i]);
    for (int i = 0; replica->shadows && i < session->executable.shadows.count; i++)
      trm_weight_free(replica->shadows[i]);
  }
}

static void begin(trm_session *session) {
  size_t each = session->executable.working_bytes, all;
  if (__builtin_mul_overflow(each, (size_t)session->replica_count, &all)) all = SIZE_MAX / 2;
  char *memory = trm_workspace_take(trm_working_memory(session), all);
  for (int i = 0; i < session->replica_count; i++)
    session->replicas[i].bases[TRM_BASE_WORK] = (uintptr_t)(memory + (size_t)i * each);
}

static void pin_forms(trm_replica *replica) {
  trm_session *session = replica->session;
  for (int i = 0; i < session->executable.preparations.count; i++) {
    const trm_preparation *each = &session->executable.preparations.at[i];
    if (!each->sources.count) continue;
    for (int j = 0; j < each->sources.count; j++)
      session->sources[j] = replica->weights[each->sources.at[j]];
    bool is_ready = trm_form_pin(&replica->forms[i], session->sources);
    replica->pinned = i + 1;
    replica->bases[each->base] = (uintptr_t)trm_form_data(replica->forms[i]);
    if (is_ready) continue;
    trm_run_preparation(replica, each);
    trm_form_publish(replica->forms[i]);
  }
}

static void end(trm_session *session) {
  for (int r = 0; r < session->replica_count; r++) {
    trm_replica *replica = &session->replicas[r];
    for (int i = 0; i < replica->pinned; i++)
      if (session->executable.preparations.at[i].sources.count) trm_form_unpin(replica->forms[i]);
    replica->pinned = 0;
  }
  trm_workspace_give_back(trm_working_memory(session));
}

static void wait(trm_session *session) { (void)session; }

static void launch(trm_replica *replica, const trm_launch *launch, int end) {
  (void)end;
  const trm_operation *op = launch->op;
  void **arguments = replica->arguments;
  if (launch->kind == TRM_LAUNCH_COPY) {
    trm_parallel_copy(replica->session->arranged_threads, arguments[1], arguments[0],
                      (size_t)launch->amount);
    return;
  }
  const trm_launch *next = launch->next_stream;
  if (next)
    trm_announce_stream(trm_address(replica, next->refs[launch->next_streamed_input]),
                        trm_type_bytes(next->op->inputs[launch->next_streamed_input]));
  op->routine->run(op, &(trm_buffers){(const void *const *)arguments, arguments + op->input_count,
                                      &replica->host});
  bool prepares = replica->next <= replica->session->executable.prepare_count;
  for (int i = 0; prepares && i < op->input_count; i++)
    trm_release_mapped(arguments[i], trm_type_bytes(op->inputs[i]));
}

static bool condition(trm_replica *replica) { return *(const uint8_t *)replica->arguments[0]; }

static void collective(trm_session *session, const trm_launch *launch) {
  trm_run_collective(session, launch->op);
}

static bool copies(const trm_session *session, int variable) {
  (void)session, (void)variable;
  return false;
}

/* Memory that others may know of must stay where it is; any other changes places with the shadow.
 */
static bool adopts(trm_replica *replica, int shadow) {
  trm_weight **own = &replica->weights[replica->session->executable.shadows.at[shadow].variable],
             *old = *own;
  if (!trm_weight_is_private(old)) {
    trm_parallel_copy(replica->session->arranged_threads, old->data, replica->shadows[shadow]->data,
                      old->bytes);
    return false;
  }
  *own = replica->shadows[shadow];
  replica->shadows[shadow] = old;
  return true;
}

static void mark_written(trm_replica *replica, int variable) {
  trm_weight_touch(replica->weights[variable]);
}

static void fetch(trm_replica *replica, int variable) { (void)replica, (void)variable; }

trm_device *trm_open_host(trm_arena *arena) {
  static const trm_device_calls calls = {.shares_host_memory = true,
                                         .allocate = allocate,
                                         .release = release,
                                         .begin = begin,
                                         .end = end,
                                         .wait = wait,
                                         .launch = launch,
                                         .condition = condition,
                                         .collective = collective,
                                         .copies = copies,
                                         .refresh = pin_forms,
                                         .adopts = adopts,
                                         .mark_written = mark_written,
                                         .fetch = fetch};
  return trm_copy(arena, &(trm_device){&calls}, sizeof(trm_device));
}
