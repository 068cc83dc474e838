/* The loss scale, and its automatic choice. */
#include <float.h>

#include "transform/step/trainer.h"

static double largest(trm_dtype dtype) {
  return dtype == TRM_FLOAT16 ? 65504 : dtype == TRM_FLOAT64 ? DBL_MAX : FLT_MAX;
}

/* The largest power of two that the loss's own gradient can hold. */
static double largest_scale(const trm_stepper *s) {
  return trm_forward_tensor(s, s->options.loss)->type.dtype == TRM_FLOAT16 ? 0x1p15 : 0x1p127;
}

void trm_add_loss_scale_variables(trm_stepper *s) {
  static const float one = 1;
  const trm_loss_scaling *scaling = s->options.automatic_loss_scaling;
  if (!scaling) return;
  TRM_REQUIRE(scaling->bin_edge >= 0 && scaling->bin_edge <= 1,
              "the bin edge of automatic loss scaling must be from 0 to 1, but is %g",
              scaling->bin_edge);
  TRM_REQUIRE(scaling->threshold >= 0 && scaling->threshold <= 1,
              "the threshold of automatic loss scaling must be from 0 to 1, but is %g",
              scaling->threshold);
  TRM_REQUIRE(scaling->period > 0, "the period of automatic loss scaling must be positive");
  trm_type scalar = {.dtype = TRM_FLOAT32};
  int *slots = s->step->slots[TRM_NONE];
  slots[TRM_ROLE_LOSS_SCALE_FACTOR] = trm_add_variable(s, "loss scale factor", &scalar, &one);
  slots[TRM_ROLE_LOSS_SCALE_COUNTS] = trm_add_variable(s, "loss scale count", &scalar, NULL);
}

void trm_begin_loss_scale(trm_stepper *s) {
  trm_builder *b = &s->b;
  trm_tensor *scale = trm_cast(b, trm_fixed_loss_scale(s), TRM_FLOAT32);
  if (s->options.automatic_loss_scaling) {
    scale = trm_mul(b, scale, *trm_own_slot(s, TRM_ROLE_LOSS_SCALE_FACTOR));
    scale = trm_with(b, TRM_MINIMUM, scale, largest_scale(s));
    s->trainer->statistics = trm_add_slot(s, trm_full(b, &(trm_type){TRM_INT64, 1, {2}}, 0));
  }
  *trm_own_slot(s, TRM_ROLE_LOSS_SCALE) = scale;
}

trm_tensors trm_tracked_by_default(const trm_stepper *s, trm_ops forward) {
  bool products_only = s->options.automatic_loss_scaling->products_only;
  trm_tensors tracked = {0};
  for (int i = 0; i < forward.count; i++) {
    const trm_op *op = forward.at[i];
    bool is_product = trm_word_index("MatMul Gemm Einsum Conv ConvTranspose", op->def->name) >= 0;
    if (op->def->flags & TRM_OP_VIEW || (products_only && !is_product)) continue;
    for (int j = 0; j < op->inputs.count; j++)
      if (op->inputs.at[j]) TRM_PUSH(trm_scratch(), tracked, op->inputs.at[j]);
  }
  return tracked;
}

void trm_track_gradient(trm_stepper *s, trm_tensor *gradient) {
  trm_builder *b = &s->b;
  double edge = s->options.automatic_loss_scaling->bin_edge * largest(gradient->type.dtype);
  trm_tensor *is_small = trm_with(b, TRM_LT, trm_unary(b, TRM_ABS, trm_widen(b, gradient)), edge);
  trm_tensor *large =
      trm_reduce(b, TRM_ADD, trm_cast(b, trm_unary(b, TRM_NOT, is_small), TRM_INT64), ~0U);
  trm_tensor *both = trm_concat(b,
                                TRM_LIST(trm_int_vector(b, TRM_DIMS(trm_elements(gradient))),
                                         trm_reshape(b, large, TRM_DIMS(1))),
                                0);
  trm_tensor **statistics = &s->slots.at[s->trainer->statistics];
  *statistics = trm_add(b, *statistics, both);
}

static trm_tensor *element(trm_builder *b, trm_tensor *x, int index) {
  return trm_strided(b, x, &(trm_view){.offset = index}, &(trm_type){0});
}

void trm_adapt_loss_scale(trm_stepper *s, trm_tensor *is_finite) {
  const trm_loss_scaling *scaling = s->options.automatic_loss_scaling;
  trm_builder *b = &s->b;
  trm_ints everyone = {TRM_NEW(trm_scratch(), int64_t, s->options.replicas), s->options.replicas};
  trm_tensor *totals = trm_collective(
      b, TRM_ADD, trm_cast(b, s->slots.at[s->trainer->statistics], TRM_FLOAT64), everyone);
  trm_tensor *has_room =
      trm_binary(b, TRM_LE, element(b, totals, 1),
                 trm_with(b, TRM_MUL, element(b, totals, 0), scaling->threshold));
  trm_tensor **factor = trm_own_slot(s, TRM_ROLE_LOSS_SCALE_FACTOR);
  trm_tensor **count = trm_own_slot(s, TRM_ROLE_LOSS_SCALE_COUNTS);
  trm_tensor *half = trm_like(b, *factor, 0.5);
  trm_tensor *change = trm_select(b, has_room, trm_like(b, half, 2), half);
  change = trm_select(b, trm_with(b, TRM_EQ, *count, 0), change, trm_like(b, half, 1));
  change = trm_select(b, is_finite, change, half);
  trm_tensor *highest =
      trm_div(b, trm_number(b, TRM_FLOAT64, largest_scale(s)), trm_fixed_loss_scale(s));
  highest = trm_cast(b, trm_with(b, TRM_MINIMUM, highest, 0x1p126), TRM_FLOAT32);
  *factor = trm_binary(b, TRM_MINIMUM, trm_mul(b, *factor, change), highest);
  *factor = trm_with(b, TRM_MAXIMUM, *factor, FLT_MIN);
  *count = trm_with(b, TRM_REM, trm_with(b, TRM_ADD, *count, 1), scaling->period);
}
