/* Fails the Nth allocation, for every N, while a network is built, compiled and trained. The
 * sanitizers see any leak. */
#include <math.h>

#include "base/arena.h"
#include "graphs.h"

static long countdown;

static void *fail_once(size_t bytes) { return countdown-- ? malloc(bytes) : NULL; }

static trm_status train(const char *device, float *out_loss) {
  static const float half[] = {0.5F, 0.5F, 0.5F, 0.5F, 0.5F, 0.5F};
  float x[] = {1, 2, 3};
  draft d = {0};
  trm_module *whole = NULL;
  const trm_step *step;
  trm_session *session = NULL;
  TRY(&d, trm_module_create(&d.module));
  trm_tensor_id input = add_tensor(&d, TRM_TENSOR_INPUT, "x", FLOATS(1, 3), NULL);
  trm_tensor_id w = add_tensor(&d, TRM_TENSOR_VARIABLE, "w", FLOATS(3, 2), half);
  trm_tensor_id loss = OP(&d, "ReduceSumSquare", OP(&d, "Relu", OP(&d, "MatMul", input, w)));
  trm_weight_group group = {
      &w, 1, {[TRM_LEARNING_RATE] = 1.0 / 64, [TRM_VELOCITY_SCALING] = 1}, ~0U};
  trm_step_options options = {.iterations = 2,
                              .anchors = &(trm_anchor){"loss", loss, .returns = TRM_RETURN_FINAL},
                              .anchor_count = 1,
                              .optimizer = &(trm_optimizer){TRM_SGD, 0, &group, 1, .loss_scale = 1},
                              .loss = loss};
  TRY(&d, trm_step_create(d.module, &options, &whole, &step));
  TRY(&d, trm_session_create(whole, &(trm_session_options){device}, &session));
  bool loss_is_first = session && trm_session_stream(session, 0)->is_output;
  trm_binding bindings[2];
  bindings[loss_is_first] = (trm_binding){x, sizeof x};
  bindings[!loss_is_first] = (trm_binding){out_loss, sizeof *out_loss};
  long before = countdown;
  TRY(&d, trm_session_run(session, bindings, 2));
  CHECK(countdown == before);
  trm_session_free(session);
  trm_module_free(whole);
  trm_module_free(d.module);
  return d.status;
}

int main(void) {
  const char *devices[] = {"reference", "cpu"};
  trm_allocator = fail_once;
  for (int i = 0; i < 2; i++) {
    float loss = 0;
    long failures = 0;
    for (;; failures++) {
      countdown = failures;
      trm_status status = train(devices[i], &loss);
      if (!status) break;
      CHECK_FAILS(status, TRM_OUT_OF_MEMORY, "");
    }
    CHECK(countdown >= 0 && failures > 20);
    /* Each output starts at 3, and one step takes 2 * 3 * |x|^2 / 64 from it. */
    CHECK(fabsf(loss - 2 * powf(3 - 6.0F * 14 / 64, 2)) < 1e-5F);
  }
  return 0;
}
