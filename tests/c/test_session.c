/* Sessions, as a C program uses them. */
#include <math.h>
#include <pthread.h>

#include "graphs.h"

enum { ROWS = 37, DEPTH = 45, COLUMNS = 71 };

typedef struct {
  trm_session *session;
  trm_tensor_id weights;
} layer;

static float weights[DEPTH][COLUMNS];

static layer make_layer(const char *device) {
  draft d = {0};
  layer made = {0};
  TRY(&d, trm_module_create(&d.module));
  trm_tensor_id x = add_tensor(&d, TRM_TENSOR_INPUT, "x", FLOATS(ROWS, DEPTH), NULL);
  made.weights = add_tensor(&d, TRM_TENSOR_VARIABLE, "w", FLOATS(DEPTH, COLUMNS), weights);
  set_output(&d, OP(&d, "Relu", OP(&d, "MatMul", x, made.weights)));
  TRY(&d, trm_session_create(d.module, &(trm_session_options){device}, &made.session));
  CHECK_OK(d.status);
  trm_module_free(d.module);
  return made;
}

static void *check_layer(void *session) {
  float x[ROWS][DEPTH], y[ROWS][COLUMNS];
  for (int i = 0; i < ROWS; i++)
    for (int k = 0; k < DEPTH; k++) x[i][k] = (float)((i * 3 + k) % 7 - 3);
  CHECK_OK(trm_session_run(session, (trm_binding[]){{x, sizeof x}, {y, sizeof y}}, 2));
  for (int i = 0; i < ROWS; i++)
    for (int j = 0; j < COLUMNS; j++) {
      float sum = 0;
      for (int k = 0; k < DEPTH; k++) sum += x[i][k] * weights[k][j];
      CHECK(y[i][j] == fmaxf(sum, 0));
    }
  return NULL;
}

static void fill_weights(int period) {
  for (int k = 0; k < DEPTH; k++)
    for (int j = 0; j < COLUMNS; j++) weights[k][j] = (float)((k * j) % period - 2);
}

static void test_results_follow_the_variable(const char *device) {
  fill_weights(5);
  layer made = make_layer(device);
  check_layer(made.session);
  fill_weights(6);
  CHECK_OK(trm_session_write_variable(made.session, made.weights, 0, weights, sizeof weights));
  pthread_t threads[4];
  for (int i = 0; i < 4; i++) CHECK(!pthread_create(&threads[i], NULL, check_layer, made.session));
  for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
  trm_session_free(made.session);
}

static bool refuse(void *context, int replica, void *tensor, size_t bytes) {
  (void)replica, (void)tensor, (void)bytes;
  CHECK_FAILS(trm_session_run(context, NULL, 0), TRM_INVALID, "its own callbacks");
  return false;
}

static void test_misuse_leaves_the_session_working(void) {
  layer made = make_layer("cpu");
  float y[ROWS][COLUMNS];
  trm_binding bindings[] = {{y, 12}, {y, sizeof y}};
  CHECK_FAILS(trm_session_run(made.session, bindings, 1), TRM_INVALID, "2 streams");
  CHECK_FAILS(trm_session_run(made.session, bindings, 2), TRM_INVALID, "stream 'x'");
  bindings[0] = (trm_binding){.transfer = refuse, .context = made.session};
  CHECK_FAILS(trm_session_run(made.session, bindings, 2), TRM_CANCELLED, "stream 'x'");
  CHECK_FAILS(trm_session_write_variable(made.session, 0, 0, y, 4), TRM_INVALID, "not a variable");
  CHECK_FAILS(trm_session_read_variable(made.session, made.weights, 0, y, 4), TRM_INVALID, "'w'");
  CHECK_FAILS(trm_session_save_profile(made.session, NULL, NULL), TRM_INVALID, "no profile");
  check_layer(made.session);
  trm_session_free(made.session);
}

static void test_a_wrong_op_is_named(void) {
  draft d = {0};
  TRY(&d, trm_module_create(&d.module));
  trm_tensor_id x = add_tensor(&d, TRM_TENSOR_INPUT, "x", FLOATS(2, 3), NULL);
  OP(&d, "MatMul", x, x);
  CHECK_FAILS(d.status, TRM_INVALID, "MatMul at model.c:7");
  d.status = NULL;
  add_tensor(&d, TRM_TENSOR_INPUT, "huge", FLOATS(INT64_C(1) << 40, INT64_C(1) << 40), NULL);
  CHECK(d.status);
  trm_status_free(d.status);
  CHECK_OK(trm_module_verify(d.module));
  trm_module_free(d.module);
}

static void test_a_nan_is_traced(const char *device) {
  draft d = {0};
  trm_session *session = NULL;
  TRY(&d, trm_module_create(&d.module));
  set_output(&d, OP(&d, "Sqrt", add_tensor(&d, TRM_TENSOR_INPUT, "x", FLOATS(2), NULL)));
  TRY(&d, trm_session_create(d.module, &(trm_session_options){device, .check_floating_point = true},
                             &session));
  CHECK_OK(d.status);
  float x[] = {4, -1}, y[2];
  CHECK_FAILS(trm_session_run(session, (trm_binding[]){{x, sizeof x}, {y, sizeof y}}, 2),
              TRM_FLOATING_POINT, "Sqrt at model.c:7");
  trm_session_free(session);
  trm_module_free(d.module);
}

int main(void) {
  const char *devices[] = {"reference", "cpu"};
  for (int i = 0; i < 2; i++) {
    test_results_follow_the_variable(devices[i]);
    test_a_nan_is_traced(devices[i]);
  }
  test_misuse_leaves_the_session_working();
  test_a_wrong_op_is_named();
  return 0;
}
