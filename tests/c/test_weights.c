/* Weights that sessions borrow and share. */
#include <pthread.h>

#include "graphs.h"
#include "runtime/session.h"

enum { MOST_ROWS = 9, DEPTH = 45, COLUMNS = 71 };

typedef struct {
  trm_session *session;
  trm_tensor_id variable;
  int rows;
} layer;

static float values[DEPTH][COLUMNS];

static void fill(int period) {
  for (int k = 0; k < DEPTH; k++)
    for (int j = 0; j < COLUMNS; j++) values[k][j] = (float)((k * j) % period - 2);
}

/* x times the variable, or times its negation. */
static layer make_layer(int rows, trm_weight *weight, bool negates, bool is_volatile) {
  draft d = {0};
  layer made = {.rows = rows};
  TRY(&d, trm_module_create(&d.module));
  trm_tensor_id x = add_tensor(&d, TRM_TENSOR_INPUT, "x", FLOATS(rows, DEPTH), NULL);
  made.variable = add_tensor(&d, TRM_TENSOR_VARIABLE, "w", FLOATS(DEPTH, COLUMNS), NULL);
  set_output(&d, OP(&d, "MatMul", x, negates ? OP(&d, "Neg", made.variable) : made.variable));
  trm_session_options options = {
      .device = "cpu", .volatile_variables = &made.variable, .volatile_count = is_volatile};
  TRY(&d, trm_session_create(d.module, &options, &made.session));
  TRY(&d, trm_session_attach(made.session, made.variable, TRM_ALL_REPLICAS, weight));
  CHECK_OK(d.status);
  trm_module_free(d.module);
  return made;
}

static void check_layer(const layer *made, float sign) {
  float x[MOST_ROWS][DEPTH], y[MOST_ROWS][COLUMNS];
  size_t rows = (size_t)made->rows;
  for (size_t i = 0; i < rows; i++)
    for (size_t k = 0; k < DEPTH; k++) x[i][k] = (float)((i * 3 + k) % 7) - 3;
  trm_binding bindings[] = {{x, rows * sizeof *x}, {y, rows * sizeof *y}};
  CHECK_OK(trm_session_run(made->session, bindings, 2));
  for (size_t i = 0; i < rows; i++)
    for (int j = 0; j < COLUMNS; j++) {
      float sum = 0;
      for (int k = 0; k < DEPTH; k++) sum += x[i][k] * values[k][j];
      CHECK(y[i][j] == sign * sum);
    }
}

static const trm_form *packed_form(const layer *made) {
  CHECK(made->session->executable.preparations.count == 1);
  return made->session->replicas[0].forms[0];
}

static trm_weight *borrow_values(void) {
  trm_weight *weight = NULL;
  CHECK_OK(trm_weight_borrow(values, sizeof values, &weight));
  return weight;
}

static void test_sessions_share_a_packed_form(bool negates) {
  float sign = negates ? -1 : 1;
  trm_weight *weight = borrow_values();
  layer few = make_layer(2, weight, negates, false), many = make_layer(9, weight, negates, false);
  layer other = make_layer(2, weight, !negates, false);
  for (int period = 5; period < 8; period++) {
    fill(period);
    trm_weight_touch(weight);
    check_layer(&few, sign);
    check_layer(&other, -sign);
    check_layer(&many, sign);
    CHECK(packed_form(&few) == packed_form(&many) && packed_form(&few) != packed_form(&other));
  }
  trm_session_free(few.session);
  trm_session_free(other.session);
  fill(4);
  trm_weight_touch(weight);
  trm_weight_free(weight);
  check_layer(&many, sign);
  trm_session_free(many.session);
}

static void test_another_weight_leaves_a_shared_form_alone(void) {
  static float zeros[DEPTH][COLUMNS];
  trm_weight *weight = borrow_values(), *other = NULL;
  CHECK_OK(trm_weight_borrow(zeros, sizeof zeros, &other));
  layer first = make_layer(2, weight, false, false), second = make_layer(3, weight, false, false);
  check_layer(&first, 1);
  check_layer(&second, 1);
  CHECK_OK(trm_session_attach(second.session, second.variable, 0, other));
  check_layer(&second, 0);
  check_layer(&first, 1);
  CHECK(packed_form(&first) != packed_form(&second));
  trm_session_free(first.session);
  trm_session_free(second.session);
  trm_weight_free(weight);
  trm_weight_free(other);
}

static void test_a_volatile_variable_needs_no_touch(void) {
  trm_weight *weight = borrow_values();
  layer made = make_layer(2, weight, false, true);
  trm_variable_info info;
  CHECK_OK(trm_session_describe_variable(made.session, made.variable, &info));
  CHECK(!info.is_prepared && !info.is_written);
  for (int period = 5; period < 8; period++) {
    fill(period);
    check_layer(&made, 1);
  }
  trm_session_free(made.session);
  trm_weight_free(weight);
}

static void *touch_and_run(void *weight) {
  layer made = make_layer(4, weight, true, false);
  for (int i = 0; i < 200; i++) {
    trm_weight_touch(weight);
    check_layer(&made, -1);
  }
  trm_session_free(made.session);
  return NULL;
}

static void test_packing_again_does_not_disturb_other_threads(void) {
  trm_weight *weight = borrow_values();
  pthread_t threads[3];
  for (int i = 0; i < 3; i++) CHECK(!pthread_create(&threads[i], NULL, touch_and_run, weight));
  for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);
  trm_weight_free(weight);
}

/* Negates its variable in every run, and returns the root of its input. */
static layer make_writer(const trm_session_options *options) {
  draft d = {0};
  layer made = {0};
  TRY(&d, trm_module_create(&d.module));
  set_output(&d, OP(&d, "Sqrt", add_tensor(&d, TRM_TENSOR_INPUT, "x", FLOATS(1), NULL)));
  made.variable = add_tensor(&d, TRM_TENSOR_VARIABLE, "w", FLOATS(DEPTH, COLUMNS), NULL);
  trm_op_id op;
  trm_op_desc desc = {.type = "Neg",
                      .inputs = &made.variable,
                      .input_count = 1,
                      .output_count = 1,
                      .in_place = true};
  TRY(&d, trm_graph_add_op(d.module, TRM_MAIN_GRAPH, &desc, &op));
  TRY(&d, trm_session_create(d.module, options, &made.session));
  CHECK_OK(d.status);
  trm_module_free(d.module);
  return made;
}

static void test_a_write_reaches_the_other_sessions(bool has_shadows) {
  trm_weight *weight = borrow_values();
  layer reader = make_layer(2, weight, false, false);
  layer writer = make_writer(&(trm_session_options){.check_floating_point = has_shadows});
  CHECK_OK(trm_session_attach(writer.session, writer.variable, 0, weight));
  fill(5);
  check_layer(&reader, 1);
  float x = 4, y;
  trm_binding bindings[] = {{&x, sizeof x}, {&y, sizeof y}};
  CHECK_OK(trm_session_run(writer.session, bindings, 2));
  CHECK(values[0][0] == 2);
  check_layer(&reader, 1);
  x = -1;
  if (has_shadows)
    CHECK_FAILS(trm_session_run(writer.session, bindings, 2), TRM_FLOATING_POINT, "");
  bindings[0].data = &values[1][1];
  CHECK_FAILS(trm_session_run(writer.session, bindings, 2), TRM_INVALID, "'x' shares memory");
  CHECK(values[0][0] == 2);
  trm_session_free(reader.session);
  trm_session_free(writer.session);
  trm_weight_free(weight);
}

static void test_misuse_is_refused(void) {
  trm_weight *weight = borrow_values(), *small = NULL, *crooked = NULL;
  layer writer = make_writer(&(trm_session_options){.replicas = 2});
  CHECK_FAILS(trm_weight_borrow(NULL, 4, &small), TRM_INVALID, "needs memory");
  CHECK_OK(trm_weight_borrow(values, 4, &small));
  CHECK_OK(trm_weight_borrow((char *)values + 1, sizeof values, &crooked));
  CHECK_FAILS(trm_session_attach(writer.session, writer.variable, 0, small), TRM_INVALID, "not 4");
  CHECK_FAILS(trm_session_attach(writer.session, writer.variable, 0, crooked), TRM_INVALID,
              "aligned");
  CHECK_FAILS(trm_session_attach(writer.session, writer.variable, 2, weight), TRM_INVALID,
              "replica 2");
  CHECK_OK(trm_session_attach(writer.session, writer.variable, TRM_ALL_REPLICAS, weight));
  float x[] = {1, 1}, y[2];
  CHECK_FAILS(trm_session_run(writer.session, (trm_binding[]){{x, sizeof x}, {y, sizeof y}}, 2),
              TRM_INVALID, "another replica");
  trm_session_free(writer.session);
  trm_weight_free(weight);
  trm_weight_free(small);
  trm_weight_free(crooked);
}

int main(void) {
  for (int i = 0; i < 2; i++) {
    test_sessions_share_a_packed_form(i);
    test_a_write_reaches_the_other_sessions(i);
  }
  test_another_weight_leaves_a_shared_form_alone();
  test_a_volatile_variable_needs_no_touch();
  test_packing_again_does_not_disturb_other_threads();
  test_misuse_is_refused();
  return 0;
}
