/* Stochastic rounding. It runs after equal ops are merged, so that each value is rounded once. */
#include "compile/rewrite.h"

typedef struct {
  trm_tensor *seed; /* Of the current run, or loop iteration. */
  uint32_t streams;
  int replicas;
} rounder;

static bool rounds(const trm_op *op) {
  for (int i = 0; i < TRM_COUNT(op->bodies) && op->bodies[i]; i++)
    for (int j = 0; j < op->bodies[i]->ops.count; j++)
      if (rounds(op->bodies[i]->ops.at[j])) return true;
  if (op->def != &trm_map_def || trm_fn_of(op) != TRM_CAST) return false;
  trm_dtype result = op->outputs.at[0]->type.dtype;
  return result == TRM_FLOAT16 || result == TRM_BFLOAT16;
}

static trm_tensor *draw(trm_rewriter *r, const trm_type *shape) {
  rounder *state = r->state;
  return trm_random_bits(&r->b, state->seed, state->streams++, shape);
}

/* The distance between the values of `dtype` that lie around the float32 `x`. */
static trm_tensor *spacing_at(trm_builder *b, trm_tensor *x, trm_dtype dtype) {
  trm_tensor *exponent = trm_with(b, TRM_AND, trm_bitcast(b, x, TRM_UINT32), 0x7f800000);
  bool is_half = dtype == TRM_FLOAT16;
  trm_tensor *power =
      trm_with(b, TRM_MAXIMUM, trm_bitcast(b, exponent, TRM_FLOAT32), is_half ? 0x1p-14 : 0x1p-126);
  return trm_with(b, TRM_MUL, power, is_half ? 0x1p-10 : 0x1p-7);
}

static trm_tensor *round_at_random(trm_rewriter *r, trm_tensor *x, trm_dtype dtype) {
  trm_builder *b = &r->b;
  trm_tensor *bits = trm_cast(b, trm_with(b, TRM_SHR, draw(r, &x->type), 8), TRM_INT32);
  trm_tensor *uniform = trm_with(b, TRM_MUL, trm_cast(b, bits, TRM_FLOAT32), 0x1p-24);
  trm_tensor *spacing = spacing_at(b, x, dtype), *steps = trm_div(b, x, spacing);
  trm_tensor *below = trm_unary(b, TRM_FLOOR, steps), *rest = trm_sub(b, steps, below);
  trm_tensor *up = trm_cast(b, trm_binary(b, TRM_LT, uniform, rest), TRM_FLOAT32);
  /* False for infinities and NaN too. */
  trm_tensor *is_between = trm_binary(b, TRM_LT, trm_like(b, rest, 0), rest);
  return trm_cast(b, trm_select(b, is_between, trm_mul(b, trm_add(b, below, up), spacing), x),
                  dtype);
}

/* The loop carries the seed as its last value. */
static trm_tensors rewrite_loop(trm_rewriter *r, const trm_op *op, trm_tensors inputs) {
  rounder *state = r->state;
  trm_builder outer = r->b;
  trm_tensor *seed = state->seed;
  TRM_PUSH(trm_scratch(), inputs, draw(r, &seed->type));
  trm_graph *body = r->b.graph = trm_graph_new(outer.graph->module, op->bodies[0]->name);
  for (int i = 0; i < inputs.count; i++)
    state->seed = trm_tensor_new(body, TRM_TENSOR_INPUT, NULL, &inputs.at[i]->type, NULL);
  trm_tensors outputs = trm_rewrite_inline(r, op->bodies[0], body->inputs);
  for (int i = 0; i < outputs.count; i++) trm_graph_add_output(body, outputs.at[i]);
  trm_graph_add_output(body, draw(r, &seed->type));
  r->b = outer;
  state->seed = seed;
  return trm_add_region_op(&r->b, op, inputs, (trm_graph *[]){body, NULL});
}

static trm_tensors rule(trm_rewriter *r, const trm_op *op, trm_tensors inputs) {
  rounder *state = r->state;
  if (!rounds(op)) return trm_rewrite_copy(r, op, inputs);
  if (!state->seed) {
    /* Replicas share the seed, so that weights which are equal stay equal. */
    trm_ints everyone = {TRM_NEW(trm_scratch(), int64_t, state->replicas), state->replicas};
    state->seed = trm_collective(&r->b, TRM_ADD, trm_next_seed(&r->b), everyone);
  }
  if (op->def == TRM_IF_DEF) return trm_rewrite_copy(r, op, inputs);
  if (op->def == TRM_REPEAT_DEF) return rewrite_loop(r, op, inputs);
  return trm_only(round_at_random(r, inputs.at[0], op->outputs.at[0]->type.dtype));
}

void trm_round_stochastically(trm_program *program) {
  const trm_session_options *options = program->options;
  rounder state = {.replicas =
                       TRM_MAX(options->replicas, 1) * TRM_MAX(options->transport.processes, 1)};
  trm_rewrite(program, &(trm_rewriter){.rule = rule, .state = &state});
  trm_simplify(program);
}
