#include <tremula/autodiff.h>

#include "transform/step/stepper.h"

static void refuse(void) { trm_raise(TRM_UNSUPPORTED, "training is not implemented"); }
void trm_begin_training(trm_stepper *s) { (void)s, refuse(); }
void trm_add_training_round(trm_stepper *s) { (void)s, refuse(); }
trm_status trm_step_set_optimizer(const trm_step *step, trm_session *session,
                                  const trm_optimizer *optimizer) {
  TRM_ENTER();
  (void)step, (void)session, (void)optimizer, refuse();
  return TRM_LEAVE();
}
trm_status trm_graph_differentiate(trm_module *module, const trm_gradient_graph *request,
                                   const trm_gradient_graph *known, int known_count,
                                   const trm_gradient_graph **out_results, int *out_count) {
  TRM_ENTER();
  (void)module, (void)request, (void)known, (void)known_count, (void)out_results, (void)out_count,
      refuse();
  return TRM_LEAVE();
}
