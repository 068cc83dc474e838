/* The primitives, and the functions that add them. These are the words in which composite ops and
 * gradient rules are written. Each function checks its operands and raises a message for users.
 *
 * Arithmetic primitives never see narrow floats: their functions cast to float32 and back. */
#ifndef TRM_OPS_PRIMITIVE_PRIMITIVES_H
#define TRM_OPS_PRIMITIVE_PRIMITIVES_H

#include "ir/sizes.h"
#include "runtime/routines/routines.h"

/* Map: a scalar function on operands of one shape. */

extern const trm_op_def trm_map_def;
static inline trm_fn trm_fn_of(const trm_op *map) {
  return (trm_fn)((const trm_map_params *)map->params)->fn;
}

/* The integer function on sizes. False if its result is no expression. */
bool trm_apply_to_sizes(trm_fn fn, trm_size x, trm_size y, trm_size *out);
/* Raises unless the function applies to the element type of `x`. */
void trm_require_defined(trm_fn fn, const trm_tensor *x);
/* Operands broadcast as in NumPy. Their element types must agree, but for a condition. */
trm_tensor *trm_map(trm_builder *b, trm_fn fn, trm_tensors operands);
trm_tensor *trm_unary(trm_builder *b, trm_fn fn, trm_tensor *x);
trm_tensor *trm_binary(trm_builder *b, trm_fn fn, trm_tensor *x, trm_tensor *y);
trm_tensor *trm_add(trm_builder *b, trm_tensor *x, trm_tensor *y);
trm_tensor *trm_sub(trm_builder *b, trm_tensor *x, trm_tensor *y);
trm_tensor *trm_mul(trm_builder *b, trm_tensor *x, trm_tensor *y);
trm_tensor *trm_div(trm_builder *b, trm_tensor *x, trm_tensor *y);
/* `fn(x, y)` with the number `y` in the type of `x`. */
trm_tensor *trm_with(trm_builder *b, trm_fn fn, trm_tensor *x, double y);
/* The same with a size. */
trm_tensor *trm_with_size(trm_builder *b, trm_fn fn, trm_tensor *x, trm_size y);
/* A scalar of the type of `x`. */
trm_tensor *trm_like(trm_builder *b, const trm_tensor *x, double value);
trm_tensor *trm_select(trm_builder *b, trm_tensor *condition, trm_tensor *x, trm_tensor *y);
trm_tensor *trm_cast(trm_builder *b, trm_tensor *x, trm_dtype dtype);
trm_tensor *trm_bitcast(trm_builder *b, trm_tensor *x, trm_dtype dtype);
/* The nearest integer plus `zero`, which may be NULL, or else the nearest value that the integer
 * type has. NaN gives any of its values. */
trm_tensor *trm_round_into(trm_builder *b, trm_tensor *x, trm_tensor *zero, trm_dtype dtype);
/* It rounds a float32 by adding this, which leaves the whole number in the low bits of the sum. */
#define TRM_ROUNDING_SHIFTER 0x1.8p23F
/* Float32 for a narrow float, else `x`. */
trm_tensor *trm_widen(trm_builder *b, trm_tensor *x);

/* View: reads its operand through a trm_view. */

extern const trm_op_def trm_view_def;

/* The result has the shape of `shape` and the element type of `x`. */
trm_tensor *trm_strided(trm_builder *b, trm_tensor *x, const trm_view *view, const trm_type *shape);
/* One size may be -1. */
trm_tensor *trm_reshape(trm_builder *b, trm_tensor *x, int rank, const trm_size *dims);
trm_tensor *trm_reshape_as(trm_builder *b, trm_tensor *x, const trm_type *shape);
/* `x` with plain numbers for the sizes of these axes. */
trm_tensor *trm_fix_axes(trm_builder *b, trm_tensor *x, unsigned axes);
/* Remove, or insert at these places of the result, axes of size 1. */
trm_tensor *trm_squeeze(trm_builder *b, trm_tensor *x, unsigned axes);
trm_tensor *trm_unsqueeze(trm_builder *b, trm_tensor *x, unsigned axes);
trm_tensor *trm_transpose(trm_builder *b, trm_tensor *x, int rank, const int64_t *permutation);
trm_tensor *trm_swap_axes(trm_builder *b, trm_tensor *x, int first, int second);
trm_tensor *trm_move_axis(trm_builder *b, trm_tensor *x, int from, int to);
trm_tensor *trm_broadcast(trm_builder *b, trm_tensor *x, const trm_type *shape);
/* The shape that both broadcast to, with the element type of `x`. */
trm_type trm_broadcast_type(const trm_type *x, const trm_type *y);
/* `count` elements from `start`; `step` may be negative. */
trm_tensor *trm_slice(trm_builder *b, trm_tensor *x, int axis, trm_size start, trm_size count,
                      int64_t step);
/* Sliding windows: `axis` comes to count the windows, and a new last axis runs through each. */
trm_tensor *trm_windows(trm_builder *b, trm_tensor *x, int axis, int64_t size, int64_t step,
                        int64_t dilation);
trm_tensor *trm_full(trm_builder *b, const trm_type *type, double value);
/* The map by which `x` reads the tensor it is a view of, and that tensor; or `x` as it is. */
trm_tensor *trm_view_base(trm_tensor *x, trm_view *out_view);
/* Adds a view of `x` that takes over the result of `old`, so that its readers need not change.
 * `old` gets another, which nothing reads. */
void trm_take_over_result(trm_builder *b, trm_op *old, trm_tensor *x, const trm_view *view);

/* Iota: 0, 1, 2... of an integer type. */

extern const trm_op_def trm_iota_def;
/* Of any type. */
trm_tensor *trm_iota(trm_builder *b, trm_dtype dtype, trm_size count);
/* A tensor of `type` in which each element is its index along `axis`. */
trm_tensor *trm_iota_along(trm_builder *b, const trm_type *type, int axis);

/* Materialise: a dense copy that no pass sees through. Recomputation starts from one. */

extern const trm_op_def trm_materialise_def;
trm_tensor *trm_materialise(trm_builder *b, trm_tensor *x);

/* Place: `base`, with `updates` combined, in order, into the positions that a view reaches. */

extern const trm_op_def trm_place_def;
/* A `may_overwrite` for primitives that are TRM_OP_UPDATES. */
bool trm_overwrites_base(const trm_op *op, int output, int input);

trm_tensor *trm_place(trm_builder *b, trm_tensor *base, trm_tensor *updates, const trm_view *view,
                      trm_fn fn);

/* Pad, with a scalar second operand, and Concat. */

extern const trm_op_def trm_pad_def, trm_concat_def;
void trm_print_axis_params(trm_text *text, const trm_op *op);

/* One amount per axis; a negative one crops. NULL `value` means zero. */
trm_tensor *trm_pad(trm_builder *b, trm_tensor *x, const trm_size *before, const trm_size *after,
                    trm_tensor *value);
trm_tensor *trm_concat(trm_builder *b, trm_tensors parts, int axis);
/* Where in the result of a Pad or a Concat one of its operands lies. */
trm_view trm_part_view(const trm_op *op, int operand);

/* Reduce, Scan and Sort. `fn` is ADD, MUL, MAXIMUM, MINIMUM, AND or OR. */

extern const trm_op_def trm_reduce_def, trm_scan_def, trm_sort_def;
/* `axes` has a bit per axis. Reduced axes stay, with size 1. */
trm_tensor *trm_reduce(trm_builder *b, trm_fn fn, trm_tensor *x, unsigned axes);
trm_tensor *trm_mean(trm_builder *b, trm_tensor *x, unsigned axes);
/* How many elements a reduction along `axes` combines. */
trm_size trm_count_along(const trm_type *type, unsigned axes);
/* Sums over the axes along which `shape` was broadcast to give `x`. */
trm_tensor *trm_sum_to(trm_builder *b, trm_tensor *x, const trm_type *shape);
/* The int64 index of the first (or last) MAXIMUM or MINIMUM; NaN wins. The axis stays. */
trm_tensor *trm_arg_reduce(trm_builder *b, trm_fn fn, trm_tensor *x, int axis, bool last);
/* Inclusive, from the front. */
trm_tensor *trm_scan(trm_builder *b, trm_fn fn, trm_tensor *x, int axis);
/* The int64 indices that sort `x` stably; NaN counts as the largest value. */
trm_tensor *trm_argsort(trm_builder *b, trm_tensor *x, int axis, bool descending);
/* `count` of those, from the one of rank `first`. */
trm_tensor *trm_ranked(trm_builder *b, trm_tensor *x, int axis, bool descending, trm_size first,
                       trm_size count);

/* Gather and Scatter along one axis. Negative indices count from the end. Out of range, a gather
 * gives zero and a scatter does nothing: an op checks a user's indices itself, see range.h. */

extern const trm_op_def trm_gather_def, trm_scatter_def;

/* out[i,j,k] = x[i, indices[i,j,k], k]. Off the axis, both operands broadcast. */
trm_tensor *trm_gather(trm_builder *b, trm_tensor *x, trm_tensor *indices, int axis);
/* NumPy's take: the axes of `indices` replace `axis`. */
trm_tensor *trm_take(trm_builder *b, trm_tensor *x, trm_tensor *indices, int axis);
/* out[i, indices[i,j,k], k] = fn(that, updates[i,j,k]), in order. `indices` broadcasts to
 * `updates`, which off the axis has the shape of `base`. */
trm_tensor *trm_scatter(trm_builder *b, trm_tensor *base, trm_tensor *indices, trm_tensor *updates,
                        int axis, trm_fn fn);

/* MatMul: [batch,m,k] by [batch,k,n]. */

extern const trm_op_def trm_matmul_def;
/* NumPy's matmul. */
trm_tensor *trm_matmul(trm_builder *b, trm_tensor *x, trm_tensor *y);

/* Convolution of [n,c,...] by [m,c/groups,...], and its two gradients. */

extern const trm_op_def trm_conv_def, trm_conv_input_gradient_def, trm_conv_weight_gradient_def;

trm_tensor *trm_conv(trm_builder *b, trm_tensor *x, trm_tensor *w, const trm_conv_params *params);
/* Also the transposed convolution of `dy`, whose result has the shape `x`. */
trm_tensor *trm_conv_input_gradient(trm_builder *b, trm_tensor *dy, trm_tensor *w,
                                    const trm_type *x, const trm_conv_params *params);
trm_tensor *trm_conv_weight_gradient(trm_builder *b, trm_tensor *x, trm_tensor *dy,
                                     const trm_type *w, const trm_conv_params *params);

/* Effects. */

extern const trm_op_def trm_host_load_def, trm_host_store_def;
/* Pause(): a run can stop here and go on later. The main graph has one at most. */
extern const trm_op_def trm_pause_def;
trm_tensor *trm_host_load(trm_builder *b, const char *stream, const trm_type *type);
void trm_host_store(trm_builder *b, const char *stream, trm_tensor *x);

extern const trm_op_def trm_next_seed_def;
/* A uint32[2] seed, new each time it runs and in each replica. */
trm_tensor *trm_next_seed(trm_builder *b);
/* The seed of a TRM_OP_RANDOM op: its last input, or else the next one. */
trm_tensor *trm_seed(trm_builder *b, const trm_op *op);
/* Uniform uint32 values. Different `stream`s of one seed are independent. */
trm_tensor *trm_random_bits(trm_builder *b, trm_tensor *seed, uint32_t stream,
                            const trm_type *shape);

/* A uint32 scalar. */
trm_tensor *trm_replica_index(trm_builder *b);

/* Collective: the runtime runs it, since it waits for other replicas. */
extern const trm_op_def trm_collective_def;
/* `groups` has an entry per replica, and its groups are of one size. With SET, the result stacks
 * the members' tensors along a new first axis; otherwise it is their reduction. */
trm_tensor *trm_collective(trm_builder *b, trm_fn fn, trm_tensor *x, trm_ints groups);

/* Control flow. These three are table ops; If and Repeat also stay in the Program.
 *
 * Call(arguments...) {body, modifies}
 * If(condition, then arguments..., else arguments...) {then_branch, else_branch, modifies}
 * Repeat(arguments...) {body, count, modifies}: the body's outputs feed its first inputs, and the
 *   other inputs persist, changes included. With no count, it runs while the first, a bool, is
 * true.
 *
 * Arguments behave as copies, but for those whose indices `modifies` lists. */
extern const trm_op_def trm_control_ops[];
#define TRM_CALL_DEF (&trm_control_ops[0])
#define TRM_IF_DEF (&trm_control_ops[1])
#define TRM_REPEAT_DEF (&trm_control_ops[2])

#endif
