/* MatMul, and convolution with its two gradients. */
#include <inttypes.h>

#include "ops/primitive/primitives.h"

static void differentiate_matmul(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  (void)op;
  if (g->wanted[0]) g->dx[0] = trm_matmul(b, g->dy[0], trm_swap_axes(b, g->x[1], 1, 2));
  if (g->wanted[1]) g->dx[1] = trm_matmul(b, trm_swap_axes(b, g->x[0], 1, 2), g->dy[0]);
}

const trm_op_def trm_matmul_def = {"MatMul", .routine = &trm_matmul_routine,
                                   .gradient = differentiate_matmul};

/* Widens the operands, and rounds the result once. */
static trm_tensor *emit_product(trm_builder *b, const trm_op_def *def, trm_tensor *x, trm_tensor *y,
                                const trm_conv_params *params, trm_type result) {
  trm_dtype dtype = result.dtype = x->type.dtype;
  TRM_REQUIRE(dtype == y->type.dtype, "operands %s and %s must have one element type",
              trm_show(&x->type).text, trm_show(&y->type).text);
  if (!trm_elements(x) || !trm_elements(y)) return trm_full(b, &result, 0);
  x = trm_widen(b, x);
  y = trm_widen(b, y);
  result.dtype = x->type.dtype;
  return trm_cast(
      b, trm_emit_primitive(b, def, TRM_LIST(x, y), params, params ? sizeof *params : 0, &result),
      dtype);
}

static trm_type batch_of(const trm_tensor *x) {
  return trm_type_of(x->type.dtype, TRM_MAX(x->type.rank - 2, 0), x->type.dims);
}

static trm_tensor *as_stack(trm_builder *b, trm_tensor *x, trm_type batch) {
  int64_t count = trm_type_elements(&batch);
  const int64_t *matrix = &x->type.dims[x->type.rank - 2];
  batch.dims[batch.rank++] = matrix[0];
  batch.dims[batch.rank++] = matrix[1];
  return trm_reshape(b, trm_broadcast(b, x, &batch), TRM_DIMS(count, matrix[0], matrix[1]));
}

trm_tensor *trm_matmul(trm_builder *b, trm_tensor *x, trm_tensor *y) {
  int x_rank = x->type.rank, y_rank = y->type.rank;
  TRM_REQUIRE(x_rank && y_rank &&
                  trm_size_eq(x->type.dims[x_rank - 1], y->type.dims[TRM_MAX(y_rank - 2, 0)]),
              "cannot multiply %s by %s", trm_show(&x->type).text, trm_show(&y->type).text);
  trm_type x_batch = batch_of(x), y_batch = batch_of(y);
  trm_type batch = trm_broadcast_type(&x_batch, &y_batch), result = batch;
  int64_t k = x->type.dims[x_rank - 1], m = 1, n = 1;
  if (x_rank > 1) m = result.dims[result.rank++] = x->type.dims[x_rank - 2];
  if (y_rank > 1) n = result.dims[result.rank++] = y->type.dims[y_rank - 1];
  if (trm_type_elements(&y_batch) == 1) {
    x = trm_reshape(b, x, TRM_DIMS(1, trm_size_mul(trm_type_elements(&batch), m), k));
    y = trm_reshape(b, y, TRM_DIMS(1, k, n));
  } else {
    x = as_stack(b, x_rank > 1 ? x : trm_unsqueeze(b, x, 1), batch);
    y = as_stack(b, y, batch);
    y = trm_reshape(b, y, TRM_DIMS(x->type.dims[0], k, n));
  }
  trm_type stack = {0, 3, {x->type.dims[0], x->type.dims[1], n}};
  return trm_reshape_as(b, emit_product(b, &trm_matmul_def, x, y, NULL, stack), &result);
}

static void print_conv(trm_text *text, const trm_op *op) {
  const trm_conv_params *p = op->params;
  trm_append(text, " groups=%" PRId64, p->groups);
  for (int i = 0; i < op->outputs.at[0]->type.rank - 2; i++)
    trm_append(text, " (stride=%" PRId64 " dilation=%" PRId64 " pads=%s,%s)", p->strides[i],
               p->dilations[i], trm_show_size(p->before[i]), trm_show_size(p->after[i]));
}

static void differentiate_conv(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  trm_tensor *x = g->x[0], *w = g->x[1];
  if (g->wanted[0]) g->dx[0] = trm_conv_input_gradient(b, g->dy[0], w, &x->type, op->params);
  if (g->wanted[1]) g->dx[1] = trm_conv_weight_gradient(b, x, g->dy[0], &w->type, op->params);
}

static void differentiate_input_gradient(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  trm_tensor *y = g->x[0], *w = g->x[1];
  if (g->wanted[0]) g->dx[0] = trm_conv(b, g->dy[0], w, op->params);
  if (g->wanted[1]) g->dx[1] = trm_conv_weight_gradient(b, g->dy[0], y, &w->type, op->params);
}

static void differentiate_weight_gradient(trm_builder *b, const trm_op *op, const trm_gradient *g) {
  trm_tensor *x = g->x[0], *y = g->x[1];
  if (g->wanted[0]) g->dx[0] = trm_conv_input_gradient(b, y, g->dy[0], &x->type, op->params);
  if (g->wanted[1]) g->dx[1] = trm_conv(b, x, g->dy[0], op->params);
}

const trm_op_def trm_conv_def = {"Conv", .routine = &trm_conv_routine, .print = print_conv,
                                 .gradient = differentiate_conv};
const trm_op_def trm_conv_input_gradient_def = {
    "ConvInputGradient", .routine = &trm_conv_input_gradient_routine, .print = print_conv,
    .gradient = differentiate_input_gradient};
const trm_op_def trm_conv_weight_gradient_def = {
    "ConvWeightGradient", .routine = &trm_conv_weight_gradient_routine, .print = print_conv,
    .gradient = differentiate_weight_gradient};

static bool is_modest(int64_t value) {
  return trm_hint(value) > INT32_MIN && trm_hint(value) < INT32_MAX;
}

static trm_type conv_result(const trm_type *x, const trm_type *w, const trm_conv_params *p) {
  TRM_REQUIRE(x->rank == w->rank && x->rank > 2 && x->rank <= 2 + TRM_MAX_SPATIAL &&
                  p->groups > 0 && trm_size_fix(x->dims[1]) % p->groups == 0 &&
                  trm_hint(x->dims[1]) / p->groups == w->dims[1] && w->dims[0] % p->groups == 0,
              "cannot convolve %s with weights %s in %" PRId64 " groups", trm_show(x).text,
              trm_show(w).text, p->groups);
  trm_type y = *x;
  y.dims[1] = w->dims[0];
  for (int i = 0; i < x->rank - 2; i++) {
    TRM_REQUIRE(p->strides[i] > 0 && p->dilations[i] > 0, "strides and dilations must be positive");
    TRM_REQUIRE(is_modest(p->strides[i]) && is_modest(p->dilations[i]) && is_modest(p->before[i]) &&
                    is_modest(p->after[i]) && is_modest(w->dims[i + 2]),
                "strides, dilations, padding and windows must be under 2^31");
    trm_size padded = trm_size_add(x->dims[i + 2], trm_size_add(p->before[i], p->after[i]));
    trm_size room = trm_size_sub(padded, (w->dims[i + 2] - 1) * p->dilations[i]);
    TRM_REQUIRE(trm_size_lt(0, room) && w->dims[i + 2], "weights %s do not fit the padded input %s",
                trm_show(w).text, trm_show(x).text);
    y.dims[i + 2] = trm_size_ceil_div(room, p->strides[i]);
  }
  return y;
}

static void require_result(const trm_type *x, const trm_type *w, const trm_tensor *dy,
                           const trm_conv_params *params) {
  trm_type y = conv_result(x, w, params);
  TRM_REQUIRE(trm_shapes_agree(&y, &dy->type), "convolving %s with %s gives %s, not %s",
              trm_show(x).text, trm_show(w).text, trm_show(&y).text, trm_show(&dy->type).text);
}

trm_tensor *trm_conv(trm_builder *b, trm_tensor *x, trm_tensor *w, const trm_conv_params *params) {
  w = trm_fix_axes(b, w, ~0U);
  trm_type result = conv_result(&x->type, &w->type, params);
  return emit_product(b, &trm_conv_def, trm_fix_axes(b, x, 1U << 1), w, params, result);
}

trm_tensor *trm_conv_input_gradient(trm_builder *b, trm_tensor *dy, trm_tensor *w,
                                    const trm_type *x, const trm_conv_params *params) {
  w = trm_fix_axes(b, w, ~0U);
  require_result(x, &w->type, dy, params);
  return emit_product(b, &trm_conv_input_gradient_def, dy, w, params, *x);
}

trm_tensor *trm_conv_weight_gradient(trm_builder *b, trm_tensor *x, trm_tensor *dy,
                                     const trm_type *w, const trm_conv_params *params) {
  require_result(&x->type, w, dy, params);
  return emit_product(b, &trm_conv_weight_gradient_def, x, dy, params, *w);
}
