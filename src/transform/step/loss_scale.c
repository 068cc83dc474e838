/* The loss scale, and its automatic choice. */
#include <float.h>

#include "transform/step/trainer.h"

static double largest(trm_dtype dtype) {
  return dtype == TRM_FLOAT16 ? TRM_FLOAT16_MAX : dtype == TRM_FLOAT64 ? DBL_MAX : FLT_MAX;
}

static trm_dtype loss_dtype(const trm_stepper *s) {
  return trm_forward_tensor(s, s->options.loss)->type.dtype;
}

static void check(const trm_loss_scaling *scaling) {
  TRM_REQUIRE(scaling->bin_edge >= 0 && scaling->bin_edge <= 1,
              "the bin edge of automatic loss scaling must be from 0 to 1, but is %g",
              scaling->bin_edge);
  TRM_REQUIRE(scaling->threshold >= 0 && scaling->threshold <= 1,
              "the threshold of automatic loss scaling must be from 0 to 1, but is %g",
              scaling->threshold);
  TRM_REQUIRE(scaling->period > 0, "the period of automatic loss scaling must be positive");
}

static trm_tensor *no_statistics(trm_builder *b) {
  return trm_full(b, &(trm_type){TRM_INT64, 1, {2}}, 0);
}

void trm_add_loss_scale_slots(trm_stepper *s) {
  const trm_loss_scaling *scaling = s->options.automatic_loss_scaling;
  trm_tensor *one = trm_number(&s->b, TRM_FLOAT32, 1);
  int *slots = s->step->slots[TRM_NONE];
  if (scaling) {
    check(scaling);
    const trm_tensor *last = trm_number(&s->b, TRM_INT32, scaling->period - 1);
    slots[TRM_ROLE_LOSS_SCALE_FACTOR] =
        trm_add_variable(s, "loss scale factor", &one->type, one->data);
    slots[TRM_ROLE_LOSS_SCALE_PHASE] =
        trm_add_variable(s, "loss scale phase", &last->type, last->data);
    slots[TRM_ROLE_LOSS_SCALE_STATISTICS] = trm_add_slot(s, no_statistics(&s->b));
  }
  slots[TRM_ROLE_FIXED_LOSS_SCALE] =
      trm_add_slot(s, trm_cast(&s->b, trm_fixed_loss_scale(s), TRM_FLOAT32));
  slots[TRM_ROLE_LOSS_SCALE] = trm_add_slot(s, one);
  s->trainer->applied_scale = trm_add_slot(s, one);
}

void trm_begin_loss_scale(trm_stepper *s) {
  trm_builder *b = &s->b;
  trm_tensor *scale = *trm_own_slot(s, TRM_ROLE_FIXED_LOSS_SCALE);
  if (s->options.automatic_loss_scaling) {
    scale = trm_mul(b, scale, *trm_own_slot(s, TRM_ROLE_LOSS_SCALE_FACTOR));
    *trm_own_slot(s, TRM_ROLE_LOSS_SCALE_STATISTICS) = no_statistics(b);
  }
  *trm_own_slot(s, TRM_ROLE_LOSS_SCALE) = scale;
  if (loss_dtype(s) == TRM_FLOAT16)
    scale =
        trm_with(b, TRM_MINIMUM, trm_with(b, TRM_MAXIMUM, scale, 0x1p-24), largest(TRM_FLOAT16));
  s->slots.at[s->trainer->applied_scale] =
      trm_cast(b, trm_cast(b, scale, loss_dtype(s)), TRM_FLOAT32);
}

trm_tensors trm_tracked_by_default(const trm_stepper *s, trm_ops forward) {
  bool products_only = s->options.automatic_loss_scaling->products_only;
  trm_tensors all = {0}, halves = {0};
  for (int i = 0; i < forward.count; i++) {
    const trm_op *op = forward.at[i];
    bool is_product = trm_word_index("MatMul Gemm Einsum Conv ConvTranspose", op->def->name) >= 0;
    if (op->def->flags & TRM_OP_VIEW || (products_only && !is_product)) continue;
    for (int j = 0; j < op->inputs.count; j++) {
      trm_tensor *x = op->inputs.at[j];
      if (x) TRM_PUSH(trm_scratch(), all, x);
      if (x && x->type.dtype == TRM_FLOAT16) TRM_PUSH(trm_scratch(), halves, x);
    }
  }
  return halves.count ? halves : all;
}

void trm_track_gradient(trm_stepper *s, trm_tensor *gradient) {
  trm_builder *b = &s->b;
  double edge = s->options.automatic_loss_scaling->bin_edge * largest(gradient->type.dtype);
  trm_tensor *is_below = trm_with(b, TRM_LT, trm_unary(b, TRM_ABS, gradient), edge);
  trm_tensor *below = trm_reduce(b, TRM_ADD, trm_cast(b, is_below, TRM_INT64), ~0U);
  below = trm_reshape(b, below, TRM_DIMS(1));
  trm_tensor *above = trm_sub(b, trm_int_vector(b, TRM_DIMS(trm_elements(gradient))), below);
  trm_tensor **statistics = trm_own_slot(s, TRM_ROLE_LOSS_SCALE_STATISTICS);
  *statistics = trm_add(b, *statistics, trm_concat(b, TRM_LIST(below, above), 0));
}

static trm_tensor *element(trm_builder *b, trm_tensor *x, int index) {
  return trm_strided(b, x, &(trm_view){.offset = index}, &(trm_type){0});
}

/* Whether few enough tracked elements, on all replicas together, are above the edge. */
static trm_tensor *has_room(trm_stepper *s) {
  trm_builder *b = &s->b;
  trm_ints everyone = {TRM_NEW(trm_scratch(), int64_t, s->options.replicas), s->options.replicas};
  trm_tensor *totals = trm_cast(b, *trm_own_slot(s, TRM_ROLE_LOSS_SCALE_STATISTICS), TRM_FLOAT64);
  totals = trm_collective(b, TRM_ADD, totals, everyone);
  trm_tensor *above = element(b, totals, 1), *all = trm_add(b, element(b, totals, 0), above);
  return trm_binary(b, TRM_LE, above,
                    trm_with(b, TRM_MUL, all, s->options.automatic_loss_scaling->threshold));
}

void trm_adapt_loss_scale(trm_stepper *s, trm_tensor *is_finite) {
  trm_builder *b = &s->b;
  trm_tensor **factor = trm_own_slot(s, TRM_ROLE_LOSS_SCALE_FACTOR);
  trm_tensor **phase = trm_own_slot(s, TRM_ROLE_LOSS_SCALE_PHASE);
  *phase = trm_with(b, TRM_REM, trm_with(b, TRM_ADD, *phase, 1),
                    s->options.automatic_loss_scaling->period);
  trm_tensor *half = trm_like(b, *factor, 0.5), *one = trm_like(b, half, 1);
  double limit = loss_dtype(s) == TRM_FLOAT16 ? largest(TRM_FLOAT16) : 0x1p100;
  trm_tensor *can_double = trm_with(b, TRM_LE, *trm_own_slot(s, TRM_ROLE_LOSS_SCALE), limit / 2);
  trm_tensor *change = trm_select(b, can_double, trm_like(b, half, 2), one);
  change = trm_select(b, has_room(s), change, half);
  change = trm_select(b, trm_with(b, TRM_EQ, *phase, 0), change, one);
  change = trm_select(b, is_finite, change, half);
  *factor = trm_with(b, TRM_MAXIMUM, trm_mul(b, *factor, change), 0x1p-100);
}
