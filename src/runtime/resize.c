#include "runtime/resize.h"

static void bind_type(trm_formulas *formulas, trm_type *type) {
  trm_bind_sizes(formulas, type->dims, (size_t)type->rank * sizeof *type->dims);
}

static void bind_places(trm_session *session, trm_formulas *formulas) {
  const trm_module *module = session->program.module;
  trm_plan *plan = &session->plan;
  for (int i = 0; i < module->tensors.count; i++) bind_type(formulas, &module->tensors.at[i]->type);
  for (int i = 0; i < session->program.streams.count; i++)
    bind_type(formulas, &session->program.streams.at[i].type);
  for (int i = 0; i < plan->placements.count; i++)
    trm_bind_size(formulas, &plan->placements.at[i].offset);
  for (trm_launch *launch = plan->launches.at; launch < plan->launches.at + plan->launches.count;
       launch++) {
    const trm_op *op = launch->op;
    trm_bind_size(formulas, &launch->amount);
    if (launch->kind != TRM_LAUNCH_EVALUATE) continue;
    trm_bind_sizes(formulas, op->params, op->params_bytes);
    if (op->def->bind_sizes) op->def->bind_sizes(op, formulas);
  }
}

static void arrange(trm_session *session, int first_launch) {
  trm_plan *plan = &session->plan;
  for (const trm_launch *launch = plan->launches.at + first_launch;
       launch < plan->launches.at + plan->launches.count; launch++)
    if (launch->kind == TRM_LAUNCH_EVALUATE && launch->op->def->resize)
      launch->op->def->resize(launch->op);
  trm_lay_out_plan(plan);
  session->is_arranged = true;
}

void trm_bind_session_sizes(trm_session *session) {
  if (trm_current_symbols()) {
    session->formulas = trm_formulas_new(&session->arena);
    bind_places(session, session->formulas);
    trm_finish_formulas(session->formulas);
    trm_use_symbols(NULL);
  }
  arrange(session, 0);
}

trm_status trm_session_resize(trm_session *session, const int64_t *given, int count,
                              bool *out_fits) {
  TRM_ENTER();
  trm_session_take_turn(session);
  trm_fit fit = session->formulas ? trm_evaluate_formulas(session->formulas, given, count)
                                  : TRM_FITS_AS_BEFORE;
  *out_fits = fit != TRM_DOES_NOT_FIT;
  if (fit == TRM_FITS_ANEW) session->is_arranged = false;
  if (*out_fits && !session->is_arranged) arrange(session, session->plan.prepare_count);
  return TRM_LEAVE();
}
