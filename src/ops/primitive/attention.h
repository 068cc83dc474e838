/* Attention that stays whole up to the back end. runtime/attention.h describes it. */
#ifndef TRM_OPS_PRIMITIVE_ATTENTION_H
#define TRM_OPS_PRIMITIVE_ATTENTION_H

#include "ops/primitive/primitives.h"
#include "runtime/attention.h"

/* Their parameters are a trm_attention. */
extern const trm_op_def trm_attention_def, trm_attention_gradient_def;

static inline bool trm_is_attention(const trm_op *op) {
  return op->def == &trm_attention_def || op->def == &trm_attention_gradient_def;
}
bool trm_has_attention(const trm_module *module);

typedef struct trm_attending {
  trm_tensor *query, *key, *value;
  trm_tensor *bias, *seed; /* Optional. The bias broadcasts to the scores. */
  double scale, dropout;
  bool is_causal, bias_fills;
  trm_size start;
  trm_undefined_rows undefined_rows;
} trm_attending;

/* Whether trm_attend takes these operands, and pays. Few queries are better served by products. */
bool trm_can_attend(const trm_attending *a);
/* Gives [batch,heads,queries,value_width]. */
trm_tensor *trm_attend(trm_builder *b, const trm_attending *a);

/* Zeros in place of the NaNs among some probabilities. */
trm_tensor *trm_without_nans(trm_builder *b, trm_tensor *p);

/* Either primitive, written with products. Those hold the scores of `most` queries at a time, which
 * needs fixed sizes, or with 0 of all. If q, k and v are narrow, so are all the products' operands.
 */
trm_tensor *trm_open_attention(trm_builder *b, const trm_op *op, trm_tensors operands,
                               int64_t most);

#endif
