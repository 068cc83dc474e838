/* Attention as products, a block of queries at a time. */
#include "ops/primitive/attention.h"
#include "backend/cuda/cuda.h"

enum { MOST_SCORES = 1 << 26, LEAST_QUERIES = 256 }; /* In a block. */
enum { CAUSAL_BLOCKS = 4 };

/* If q, k and v all come from one narrow type, the products take them so. */
static void narrow_operands(trm_builder *b, trm_tensors operands) {
  trm_tensor *sources[TRM_VALUE + 1];
  for (int i = TRM_QUERY; i <= TRM_VALUE; i++) {
    sources[i] = trm_narrow_source(b, operands.at[i]);
    if (!sources[i] || sources[i]->type.dtype != sources[TRM_QUERY]->type.dtype) return;
  }
  for (int i = TRM_QUERY; i <= TRM_VALUE; i++) operands.at[i] = sources[i];
}

static trm_tensors rule(trm_rewriter *r, const trm_op *op, trm_tensors inputs) {
  if (!trm_is_attention(op)) return trm_rewrite_copy(r, op, inputs);
  const trm_attention *a = op->params;
  int64_t queries =
      TRM_MAX(MOST_SCORES / (a->batch * a->heads * a->keys) / LEAST_QUERIES, 1) * LEAST_QUERIES;
  /* Causal blocks pass over the keys that they hide, which pays from a few blocks on. */
  if (a->is_causal)
    queries = TRM_MIN(
        queries, trm_ceil_div(a->queries, (int64_t)CAUSAL_BLOCKS * LEAST_QUERIES) * LEAST_QUERIES);
  narrow_operands(&r->b, inputs);
  return trm_only(trm_open_attention(&r->b, op, inputs, queries));
}

void trm_block_attention(trm_program *program) {
  if (!trm_has_attention(program->module)) return;
  trm_rewrite(program, &(trm_rewriter){.rule = rule});
  trm_simplify(program);
}
