/* softmax(scale * q k' + bias) v, and its gradient. Neither holds the scores.
 *
 * Queries are [batch,heads,queries,width]. Consecutive heads may share one of the keys and values.
 */
#ifndef TRM_RUNTIME_ATTENTION_H
#define TRM_RUNTIME_ATTENTION_H

#include "base/type.h"

/* The gradient has all these operands, and attention itself those up to the seed. */
enum {
  TRM_QUERY,
  TRM_KEY,
  TRM_VALUE,
  TRM_BIAS,
  TRM_DROPOUT_SEED,
  TRM_RESULT,
  TRM_RESULT_GRADIENT,
  TRM_ATTENTION_OPERANDS,
};

/* What a query gives if the softmax of its scores is NaN, as it is if all its keys are hidden. */
typedef enum trm_undefined_rows {
  TRM_ZERO_IF_HIDDEN,
  TRM_STAY_NAN,
  TRM_ZERO_IF_NAN,
} trm_undefined_rows;

/* Attention gives one vector. It holds the result as [batch,queries,heads,value_width], then each
 * query's largest score, then the inverse of its sum of exponentials, both [batch,heads,queries]. A
 * log-sum-exp would lose that sum in a row that a huge finite bias hides.
 *
 * The gradient's vector holds those of q, k and v, each with its positions before its heads. */
typedef struct trm_attention {
  trm_size batch, heads, key_heads, queries, keys, width, value_width;
  int64_t has_bias, is_causal, undefined_rows;
  int64_t bias_fills; /* A bias that is not zero takes the score's place, and is not added. */
  trm_size start;     /* If it is causal, query i sees the keys up to start + i. */
  int64_t scale_bits; /* Of a float32. */
  /* A probability is dropped if its draw is below this. The draw is Threefry of query * keys + key,
   * with the number of the head, among those of all the batch, mixed into the seed. */
  int64_t least_draw;
} trm_attention;

#define TRM_HEAD_MIXER 0x9e3779b9U

/* What makes up for the dropped probabilities. */
static inline double trm_dropout_factor(const trm_attention *a) {
  return 0x1p32 / (0x1p32 - (double)a->least_draw);
}

#endif
