#include "runtime/prepare.h"

#include "runtime/gpu.h"

static void free_weight(void *weight) { trm_weight_free(weight); }

static trm_recipe recipe_of(const trm_preparation *preparation) {
  return (trm_recipe){.bytes = preparation->recipe,
                      .length = preparation->recipe_length,
                      .source_count = preparation->sources.count};
}

/* A replica's forms start in one block, which can have huge pages. The parts of it whose forms turn
 * out to exist already are never touched, and so take no memory. */
static void place_on_host(trm_replica *replica) {
  trm_session *session = replica->session;
  const trm_plan *plan = &session->plan;
  trm_weight *block = trm_weight_new(plan->prepared_bytes);
  trm_arena_defer(trm_scratch(), free_weight, block);
  replica->forms = TRM_NEW(&session->arena, trm_form *, plan->preparations.count);
  for (int i = 0; i < plan->preparations.count; i++) {
    const trm_preparation *each = &plan->preparations.at[i];
    trm_recipe recipe = recipe_of(each);
    replica->forms[i] = trm_form_new(&recipe, block, each->offset, each->bytes);
    replica->bases[each->base] = (uintptr_t)trm_form_data(replica->forms[i]);
  }
}

void trm_make_forms(trm_session *session) {
  const trm_plan *plan = &session->plan;
  session->sources = TRM_NEW(&session->arena, trm_weight *, session->variables.count);
  trm_start_polling(session);
  if (session->gpu) trm_use_gpu(session);
  for (int r = 0; r < session->replica_count; r++) {
    trm_replica *replica = &session->replicas[r];
    if (!session->gpu) place_on_host(replica);
    for (int i = 0; i < plan->preparations.count; i++) {
      const trm_preparation *each = &plan->preparations.at[i];
      if (each->sources.count) continue;
      if (r)
        replica->bases[each->base] = session->replicas[0].bases[each->base];
      else
        trm_run_preparation(replica, each);
    }
  }
  if (session->gpu) trm_wait_for_gpu(session);
}

void trm_free_forms(trm_session *session) {
  for (int r = 0; session->replicas && r < session->replica_count; r++)
    for (int i = 0; session->replicas[r].forms && i < session->plan.preparations.count; i++)
      trm_form_free(session->replicas[r].forms[i]);
}

static void pin_on_host(trm_replica *replica) {
  trm_session *session = replica->session;
  for (int i = 0; i < session->plan.preparations.count; i++) {
    const trm_preparation *each = &session->plan.preparations.at[i];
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

/* A GPU's results are the session's own, and are all made again after any source is uploaded. */
static void refresh_on_gpu(trm_replica *replica) {
  const trm_plan *plan = &replica->session->plan;
  trm_upload_changed_weights(replica);
  for (int i = 0; !replica->is_prepared_on_gpu && i < plan->preparations.count; i++)
    if (plan->preparations.at[i].sources.count)
      trm_run_preparation(replica, &plan->preparations.at[i]);
  replica->is_prepared_on_gpu = true;
}

void trm_pin_forms(trm_session *session) {
  for (int r = 0; r < session->replica_count; r++)
    (session->gpu ? refresh_on_gpu : pin_on_host)(&session->replicas[r]);
}

void trm_unpin_forms(trm_session *session) {
  for (int r = 0; r < session->replica_count; r++) {
    trm_replica *replica = &session->replicas[r];
    for (int i = 0; i < replica->pinned; i++)
      if (session->plan.preparations.at[i].sources.count) trm_form_unpin(replica->forms[i]);
    replica->pinned = 0;
  }
}
