/* The ops of com.microsoft, which ONNX Runtime's optimisers, quantisers and model builder write.
 * Each is an adapter onto table ops, in these words. ONNX Runtime's CPU kernels define them. */
#ifndef TRM_ONNX_MICROSOFT_WORDS_H
#define TRM_ONNX_MICROSOFT_WORDS_H

#include <inttypes.h>

#include "onnx/import.h"

/* A table op, for the node `n`. */
#define OP_WITH(attrs, type, ...) trm_emit(n->b, type, TRM_LIST(__VA_ARGS__), attrs)
#define OP(type, ...) OP_WITH(TRM_NO_ATTRS, type, __VA_ARGS__)
#define RESHAPE(x, ...) trm_emit_reshape(n->b, x, TRM_DIMS(__VA_ARGS__))
#define TRANSPOSE(x, ...) trm_emit_transpose(n->b, x, TRM_DIMS(__VA_ARGS__))

trm_tensor *trm_emit_transpose(trm_builder *b, trm_tensor *x, int rank, const int64_t *order);
trm_tensor *trm_emit_slice(trm_builder *b, trm_tensor *x, int axis, trm_size start, trm_size end);
trm_tensor *trm_emit_expand(trm_builder *b, trm_tensor *x, int rank, const trm_size *dims);
/* With zeros, at the end of the axis. */
trm_tensor *trm_emit_pad(trm_builder *b, trm_tensor *x, int axis, trm_size length);
/* 0, 1, 2... in int32. */
trm_tensor *trm_emit_count(trm_builder *b, trm_size count);
/* Either term may be NULL. */
trm_tensor *trm_emit_sum(trm_builder *b, trm_tensor *x, trm_tensor *y);
trm_tensor *trm_emit_scaled(trm_builder *b, trm_tensor *x, double factor);
/* Float32 for a narrow float. NULL stays NULL. */
trm_tensor *trm_emit_widened(trm_builder *b, trm_tensor *x);

/* An input that must have a rank from `least` to `most`. */
trm_tensor *trm_ranked_operand(const trm_node *n, int index, const char *role, int least, int most);
/* An attribute that must be there, and be a modest positive number. */
int64_t trm_take_count(trm_node *n, const char *name);
/* These raise an error that names what is not implemented, if the node has it. The first takes the
 * names of the inputs from `first` on, between spaces. */
void trm_refuse_inputs(const trm_node *n, int first, const char *names);
void trm_refuse_output(const trm_node *n, int index, const char *name);
void trm_refuse_setting(trm_node *n, const char *name, int64_t usual);

/* (x, x's zero point, x's scale) times the same of `w`, with a bias. Only `x`, `w` and their scales
 * are required. Gives float32. */
trm_tensor *trm_emit_integer_product(trm_node *n, trm_tensor *const x[3], trm_tensor *const w[3],
                                     trm_tensor *bias);
/* The input at `index`, by the scale and the zero point at the others. */
trm_tensor *trm_emit_dequantised(trm_node *n, int index, int scale, int zero);

/* attention.c and grouped_attention.c */
void trm_import_fused_attention(trm_node *n);
void trm_import_quantised_attention(trm_node *n);
void trm_import_multi_head_attention(trm_node *n);
void trm_import_rotary_embedding(trm_node *n);
void trm_import_group_query_attention(trm_node *n);
/* [batch, heads, positions, width], from [batch, positions, heads * width]. */
trm_tensor *trm_emit_heads(trm_node *n, trm_tensor *x, int64_t heads);
trm_tensor *trm_emit_joined_heads(trm_node *n, trm_tensor *x);

/* norms.c */
void trm_import_skip_norm(trm_node *n);
void trm_import_embed_norm(trm_node *n);
void trm_import_quantised_embed_norm(trm_node *n);

/* quantised.c */
void trm_import_integer_product(trm_node *n);
void trm_import_dynamic_product(trm_node *n);
void trm_import_quantised_gemm(trm_node *n);
void trm_import_dynamic_lstm(trm_node *n);
void trm_import_qlinear(trm_node *n);
void trm_import_qlinear_conv(trm_node *n);
void trm_import_nhwc_max_pool(trm_node *n);

/* blocks.c */
void trm_import_block_product(trm_node *n);
void trm_import_block_gather(trm_node *n);

#endif
