/* Computing forward results again in the backward pass, so that they need not be kept. */
#include <math.h>

#include "transform/step/trainer.h"

typedef struct {
  int last_reader; /* A position among the forward ops. */
  bool varies;     /* With the micro-batch; weights and what is made of them alone do not. */
  bool is_dropped;
  trm_tensor *again; /* Its value in the backward pass. */
} entry;

typedef struct trm_recomputer {
  trm_ops ops;
  entry *entries; /* By the tensor's index. */
} recomputer;

static entry *entry_of(const recomputer *r, const trm_tensor *x) { return &r->entries[x->index]; }

static void survey(recomputer *r) {
  for (int i = 0; i < r->ops.count; i++) {
    const trm_op *op = r->ops.at[i];
    bool varies = op->def->flags & TRM_OP_EFFECT;
    for (int j = 0; j < op->inputs.count; j++) {
      if (!op->inputs.at[j]) continue;
      entry_of(r, op->inputs.at[j])->last_reader = i;
      varies |= entry_of(r, op->inputs.at[j])->varies;
    }
    for (int j = 0; j < op->outputs.count; j++)
      *entry_of(r, op->outputs.at[j]) = (entry){i, varies};
  }
}

static double bytes_of(const recomputer *r, const trm_tensor *x) {
  return entry_of(r, x)->varies ? (double)trm_type_bytes(&x->type) : 0;
}

/* For each op: the bytes made up to and by it, and those of them that later ops read. */
static void measure(const recomputer *r, double *made, double *live) {
  for (int i = 0; i < r->ops.count; i++) {
    const trm_op *op = r->ops.at[i];
    for (int j = 0; j < op->outputs.count; j++) {
      double bytes = bytes_of(r, op->outputs.at[j]);
      made[i] += op->def->flags & TRM_OP_VIEW ? 0 : bytes;
      live[i] += bytes;
      live[entry_of(r, op->outputs.at[j])->last_reader] -= bytes;
    }
    if (i) made[i] += made[i - 1], live[i] += live[i - 1];
  }
}

/* Cuts near equal shares of the bytes, where the least is live. Gives the memory then needed. */
static double cut(int count, const double *made, const double *live, int segments,
                  int *segment_of) {
  double share = made[count - 1] / segments, kept = 0, longest = 0, done = 0;
  for (int segment = 0, i = 0; i < count; segment++) {
    int end = segment < segments - 1 ? i : count - 1;
    double target = share * (segment + 1);
    for (int j = end; j < count && made[j] <= target + share / 2; j++)
      if (live[j] + fabs(made[j] - target) / 4 < live[end] + fabs(made[end] - target) / 4 ||
          made[end] < target - share / 2)
        end = j;
    for (; i <= end; i++) segment_of[i] = segment;
    kept += live[end];
    longest = fmax(longest, made[end] - done);
    done = made[end];
  }
  return kept + longest;
}

static void choose_segments(const recomputer *r, int *segment_of) {
  int count = r->ops.count, best = 1;
  double *made = TRM_NEW(trm_scratch(), double, count),
         *live = TRM_NEW(trm_scratch(), double, count);
  measure(r, made, live);
  double least = INFINITY;
  for (int segments = 1; segments * segments <= 4 * count; segments++) {
    double needed = cut(count, made, live, segments, segment_of);
    if (needed < least) least = needed, best = segments;
  }
  cut(count, made, live, best, segment_of);
}

static bool is_checkpoint(const trm_op *op) { return op->def == trm_op_def_find("Checkpoint"); }

static void choose_stages(const recomputer *r, int *segment_of) {
  for (int i = 1; i < r->ops.count; i++)
    segment_of[i] = segment_of[i - 1] +
                    (is_checkpoint(r->ops.at[i - 1]) ||
                     r->ops.at[i]->source->origin.ipu != r->ops.at[i - 1]->source->origin.ipu);
}

/* What passes between segments is kept, as is the last segment, which is needed at once. */
static void drop_segments(recomputer *r, const int *segment_of) {
  for (int i = 0; i < r->ops.count && segment_of[i] != segment_of[r->ops.count - 1]; i++) {
    for (int j = 0; j < r->ops.at[i]->outputs.count; j++) {
      entry *output = entry_of(r, r->ops.at[i]->outputs.at[j]);
      output->is_dropped = segment_of[output->last_reader] == segment_of[i];
    }
  }
}

static void drop_outputs(recomputer *r, const trm_op *op, bool is_dropped) {
  for (int i = 0; i < op->outputs.count; i++)
    entry_of(r, op->outputs.at[i])->is_dropped = is_dropped;
}

static void drop_norms(recomputer *r) {
  static const char norms[] =
      "BatchNormalization GroupNormalization InstanceNormalization "
      "LayerNormalization RMSNormalization";
  for (int i = 0; i < r->ops.count; i++) {
    const trm_op *op = r->ops.at[i];
    bool follows = op->def->flags & TRM_OP_ELEMENTWISE && op->inputs.count == 1 &&
                   entry_of(r, op->inputs.at[0])->is_dropped;
    drop_outputs(r, op, follows || trm_word_index(norms, op->def->name) >= 0);
  }
}

/* An op of the forward module and its copies share their source. */
static void drop_listed(recomputer *r, const trm_stepper *s) {
  trm_table listed = {.arena = trm_scratch()};
  for (int i = 0; i < s->options.recomputed_count; i++) {
    const trm_op *op = trm_op_at(s->forward, s->options.recomputed[i]);
    *trm_table_slot(&listed, (const void *)&op->source, sizeof(void *)) = r;
  }
  for (int i = 0; i < r->ops.count; i++)
    if (trm_table_find(&listed, (const void *)&r->ops.at[i]->source, sizeof(void *)))
      drop_outputs(r, r->ops.at[i], true);
}

recomputer *trm_plan_recomputation(const trm_stepper *s, trm_ops forward, trm_tensors checkpoints) {
  trm_recompute mode = s->options.recompute;
  if (!forward.count || (mode == TRM_RECOMPUTE_LISTED && !s->options.recomputed_count)) return NULL;
  recomputer *r = TRM_NEW(trm_scratch(), recomputer, 1);
  *r = (recomputer){forward, TRM_NEW(trm_scratch(), entry, s->b.graph->tensors.count)};
  survey(r);
  if (mode == TRM_RECOMPUTE_NORMS) {
    drop_norms(r);
  } else if (mode != TRM_RECOMPUTE_LISTED) {
    int *segment_of = TRM_NEW(trm_scratch(), int, forward.count);
    (mode == TRM_RECOMPUTE_STAGES ? choose_stages : choose_segments)(r, segment_of);
    drop_segments(r, segment_of);
  }
  drop_listed(r, s);
  for (int i = 0; i < forward.count; i++) {
    const trm_op *op = forward.at[i];
    if (op->def->flags & TRM_OP_EFFECT || op->bodies[0] || is_checkpoint(op))
      drop_outputs(r, op, false);
  }
  for (int i = 0; i < checkpoints.count; i++) entry_of(r, checkpoints.at[i])->is_dropped = false;
  return r;
}

static bool is_dropped(const recomputer *r, const trm_tensor *x) {
  return x && entry_of(r, x)->is_dropped && entry_of(r, x)->varies;
}

/* One operand must be new, or the compiler would merge the op with the forward one. So must a seed,
 * or its random numbers would be kept. */
static void run_again(recomputer *r, trm_builder *b, const trm_op *op) {
  trm_builder own = {b->graph, op->source, .replays = true};
  trm_tensors operands = trm_tensors_new(op->inputs.count);
  int smallest = -1;
  bool has_new = false;
  for (int i = 0; i < operands.count; i++) {
    trm_tensor *x = op->inputs.at[i];
    if (!x) continue;
    bool is_seed = op->def->flags & TRM_OP_RANDOM && i == op->def->max_inputs - 1;
    if (is_seed && !entry_of(r, x)->again) entry_of(r, x)->again = trm_materialise(&own, x);
    operands.at[i] = entry_of(r, x)->again ? entry_of(r, x)->again : x;
    has_new |= operands.at[i] != x;
    if (entry_of(r, x)->varies &&
        (smallest < 0 || bytes_of(r, x) < bytes_of(r, op->inputs.at[smallest])))
      smallest = i;
  }
  if (!has_new)
    operands.at[smallest] = entry_of(r, op->inputs.at[smallest])->again =
        trm_materialise(&own, op->inputs.at[smallest]);
  trm_tensors results = trm_emit_like(&own, op, operands);
  for (int i = 0; i < results.count; i++)
    if (is_dropped(r, op->outputs.at[i])) entry_of(r, op->outputs.at[i])->again = results.at[i];
}

trm_tensor *trm_recomputed(recomputer *r, trm_builder *b, trm_tensor *x) {
  /* Given the copy, a gradient rule shares its steps with the second run and not with the first. */
  if (!is_dropped(r, x)) return entry_of(r, x)->again ? entry_of(r, x)->again : x;
  trm_tensors stack = {0};
  TRM_PUSH(trm_scratch(), stack, x);
  while (stack.count) {
    const trm_tensor *top = stack.at[stack.count - 1];
    int waiting = stack.count;
    for (int i = 0; !entry_of(r, top)->again && i < top->producer->inputs.count; i++) {
      trm_tensor *input = top->producer->inputs.at[i];
      if (is_dropped(r, input) && !entry_of(r, input)->again) TRM_PUSH(trm_scratch(), stack, input);
    }
    if (stack.count > waiting) continue;
    if (!entry_of(r, top)->again) run_again(r, b, top->producer);
    stack.count--;
  }
  return entry_of(r, x)->again;
}
