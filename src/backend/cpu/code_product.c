/* Writing a product as a head whose right operand stays 8-bit or 4-bit codes. */
#include "backend/cpu/affine.h"
#include "backend/cpu/cpu.h"

enum {
  FEWEST_CODES = 4096, /* Fewer weights take no memory or time to speak of as float32. */
  LEAST_BLOCK = 8,     /* The codes in a word. */
  LONGEST_BLOCK = 256,
  ROWS_AXIS = 1,
  COLUMNS_AXIS = 2,
};

typedef struct {
  trm_builder *b;
  const trm_program *program;
  bool b_is_static;
} lowering;

/* Words. */

/* Whether neighbours along the depth of [batch, k, n] lie closer in memory than along the columns.
 */
static bool lies_by_columns(trm_tensor *x) {
  int64_t bytes;
  trm_stack stack;
  trm_tensor *leaf = trm_largest_leaf(x, &bytes);
  if (!trm_same_shape(&leaf->type, &x->type)) return false;
  trm_stack_of(leaf, &stack);
  return stack.columns.rank && trm_hint(stack.columns.run[stack.columns.rank - 1].stride) > 1;
}

/* int32 codes [batch, k, n], arranged for a kernel to read in the order of their memory. */
typedef struct {
  trm_tensor *codes;
  int depth_axis;
} walk;

static walk walk_over(const lowering *l, trm_tensor *codes, int64_t offset) {
  trm_builder *b = l->b;
  if (l->b_is_static) codes = trm_without_inner_views(b, codes);
  walk w = {codes, lies_by_columns(codes) ? COLUMNS_AXIS : ROWS_AXIS};
  w.codes = trm_cast(b, trm_swap_axes(b, codes, ROWS_AXIS, w.depth_axis), TRM_INT32);
  if (offset) w.codes = trm_with(b, TRM_ADD, w.codes, (double)offset);
  return w;
}

static trm_tensor *in_one_kernel(const lowering *l, trm_tensor *x) {
  return l->b_is_static ? trm_without_inner_views(l->b, x) : x;
}

/* [batch, 1, n] */
static trm_tensor *reduce_columns(const lowering *l, walk w, trm_fn fn, trm_tensor *x) {
  x = trm_reduce(l->b, fn, in_one_kernel(l, x), 1U << w.depth_axis);
  return trm_swap_axes(l->b, x, ROWS_AXIS, w.depth_axis);
}

static trm_tensor *pad_to(trm_builder *b, trm_tensor *x, int axis, trm_size length) {
  trm_size after[TRM_MAX_RANK] = {0};
  after[axis] = trm_size_sub(length, x->type.dims[axis]);
  return trm_pad(b, x, (trm_size[TRM_MAX_RANK]){0}, after, NULL);
}

/* [batch, words, n]. The depth is `segments` equal parts, and zeros fill each up to `length`. */
static trm_tensor *words_of(const lowering *l, walk w, int bits, trm_size segments,
                            trm_size length) {
  trm_builder *b = l->b;
  int per_word = TRM_WORD_BITS / bits, axis = w.depth_axis;
  uint32_t weights[TRM_WORD_BITS];
  for (int i = 0; i < per_word; i++) weights[i] = 1U << trm_code_shift(i);
  trm_tensor *x = trm_cast(b, w.codes, TRM_UINT8);
  trm_type split = trm_unsqueeze(b, x, 2U << axis)->type, along = {TRM_UINT32, 4, {1, 1, 1, 1}};
  trm_size depth = trm_size_mul(segments, length);
  if (depth != x->type.dims[axis]) {
    split.dims[axis + 1] = trm_size_div(split.dims[axis], segments);
    split.dims[axis] = segments;
    x = pad_to(b, in_one_kernel(l, trm_reshape_as(b, x, &split)), axis + 1, length);
  }
  split.dims[axis] = trm_size_div(depth, per_word);
  split.dims[axis + 1] = along.dims[axis + 1] = per_word;
  x = trm_cast(b, in_one_kernel(l, trm_reshape_as(b, x, &split)), TRM_UINT32);
  x = trm_reduce(b, TRM_ADD, trm_mul(b, x, trm_constant(b, &along, weights)), 2U << axis);
  return trm_swap_axes(b, trm_squeeze(b, x, 2U << axis), ROWS_AXIS, axis);
}

/* `x`, such that tiles can take `unit` neighbours along the depth at a time. */
static trm_tensor *in_whole_units(trm_builder *b, trm_tensor *x, trm_size unit, trm_size depth) {
  trm_stack stack;
  if (depth != x->type.dims[COLUMNS_AXIS]) return pad_to(b, x, COLUMNS_AXIS, depth);
  trm_stack_of(x, &stack);
  struct trm_run last = stack.columns.run[TRM_MAX(stack.columns.rank - 1, 0)];
  return last.stride == 1 && trm_size_divides(unit, last.size, NULL) ? x : trm_dense(b, x);
}

static trm_size rounded_up(trm_size count, int64_t unit) {
  return trm_size_divides(unit, count, NULL) ? count
                                             : trm_size_mul(trm_size_ceil_div(count, unit), unit);
}

/* Bytes by bytes. */

/* What to add to codes so that they fit the type. */
static int64_t offset_into(trm_whole_range range, trm_dtype dtype) {
  int64_t lowest = trm_lowest(dtype).i;
  return range.low >= lowest && range.high <= trm_highest(dtype).i ? 0 : lowest - range.low;
}

/* The windows of a convolution repeat each element, so this converts what they are a view of. */
static trm_tensor *as_bytes(trm_builder *b, trm_tensor *codes, trm_dtype dtype, int64_t offset) {
  if (codes->type.dtype == dtype && !offset) return codes;
  trm_view view;
  trm_tensor *base = trm_cast(b, trm_view_base(codes, &view), TRM_INT32);
  return trm_strided(b, trm_cast(b, trm_with(b, TRM_ADD, base, (double)offset), dtype), &view,
                     &codes->type);
}

/* The int32 zero point of each line along `axis`, once the codes have their offset. NULL if 0. */
static trm_tensor *zero_of(trm_builder *b, const trm_affine *form, int axis, int64_t offset) {
  trm_whole_range zeros = {0};
  if (!form->zero || (trm_are_whole(form->zero, &zeros) && zeros.low == zeros.high))
    return zeros.low + offset ? trm_number(b, TRM_INT32, (double)(zeros.low + offset)) : NULL;
  trm_tensor *zero = trm_one_per_block(b, form->zero, axis, form->zero->type.dims[axis]);
  return trm_with(b, TRM_ADD, trm_cast(b, zero, TRM_INT32), (double)offset);
}

/* The rows of a window lie apart, and with few channels they are no whole words. Tiles then read on
 * to the end of the word, where the weights are zero. Gives `x` so widened, or NULL. */
static trm_tensor *widen_segments(trm_builder *b, trm_tensor *x, trm_size *out_segments) {
  trm_view view;
  trm_tensor *base = trm_view_base(x, &view);
  struct trm_run *last = &view.run[TRM_MAX(view.rank - 1, 0)];
  trm_type wider = x->type;
  trm_size segments;
  if (last->stride != 1 || trm_is_symbolic(last->size) || last->size % TRM_WORD_BYTES == 0 ||
      !trm_size_divides(last->size, wider.dims[COLUMNS_AXIS], &segments))
    return NULL;
  last->size = rounded_up(last->size, TRM_WORD_BYTES);
  wider.dims[COLUMNS_AXIS] = trm_size_mul(*out_segments = segments, last->size);
  trm_size count = trm_elements(base);
  base = pad_to(b, trm_reshape(b, base, TRM_DIMS(count)), 0, trm_size_add(count, TRM_WORD_BYTES));
  return trm_strided(b, base, &view, &wider);
}

/* The tiles multiply the codes as they are. The zero points p and q enter afterwards:
 *   sum (x - p)(y - q) = sum x y - p sum (y - q) - q sum x. */
static trm_tensor *multiply_bytes(const lowering *l, const trm_affine *x, const trm_affine *y) {
  trm_builder *b = l->b;
  const trm_integer_isa *isa = trm_target_of(b)->integers;
  trm_size k = x->codes->type.dims[COLUMNS_AXIS], segments = 1;
  if (trm_block_along(b, x->zero, COLUMNS_AXIS, k) != k ||
      trm_block_along(b, y->zero, ROWS_AXIS, k) != k)
    return NULL;
  trm_dtype dtype = isa->has_signed_a ? TRM_INT8 : TRM_UINT8;
  int64_t x_offset = offset_into(x->range, dtype), y_offset = offset_into(y->range, TRM_INT8);
  trm_tensor *left = as_bytes(b, x->codes, dtype, x_offset);
  walk right = walk_over(l, y->codes, y_offset);

  trm_product_types types = {
      .tiles = &isa->bytes,
      .small_tiles = l->b_is_static && isa->small_bytes.rows ? &isa->small_bytes : NULL,
      .a_bytes = 1,
      .steps_a_row = TRM_WORD_BYTES};
  trm_tensors others = {0};
  if (types.small_tiles) {
    trm_tensor *largest = reduce_columns(l, right, TRM_MAXIMUM, trm_unary(b, TRM_ABS, right.codes));
    others =
        trm_only(trm_with(b, TRM_LE, trm_reduce(b, TRM_MAXIMUM, largest, ~0U), TRM_SMALL_CODE));
  }
  trm_tensor *rows = widen_segments(b, left, &segments);
  if (!rows) rows = in_whole_units(b, left, TRM_WORD_BYTES, rounded_up(k, TRM_WORD_BYTES));
  trm_tensor *words =
      words_of(l, right, 8, segments, trm_size_div(rows->type.dims[COLUMNS_AXIS], segments));
  trm_tensor *sums = trm_typed_product(b, l->program, &types, rows, words, l->b_is_static, others);

  trm_tensor *p = zero_of(b, x, COLUMNS_AXIS, x_offset), *q = zero_of(b, y, ROWS_AXIS, y_offset);
  if (p) {
    trm_tensor *columns = reduce_columns(l, right, TRM_ADD, right.codes);
    if (q) columns = trm_sub(b, columns, trm_with_size(b, TRM_MUL, q, k));
    sums = trm_sub(b, sums, trm_mul(b, p, columns));
  }
  if (!q) return sums;
  return trm_sub(
      b, sums,
      trm_mul(b, q, trm_reduce(b, TRM_ADD, trm_cast(b, left, TRM_INT32), 1U << COLUMNS_AXIS)));
}

/* Floats by codes in blocks. */

/* One for the whole depth becomes several, which keeps a block of the panel in the cache. */
static int64_t choose_block(int64_t natural, int64_t depth) {
  if (natural == depth && depth % TRM_MOST_CHUNK_CODES) return TRM_MOST_CHUNK_CODES;
  if (natural % LEAST_BLOCK) return 0;
  return LEAST_BLOCK * trm_divisor(natural / LEAST_BLOCK, LONGEST_BLOCK / LEAST_BLOCK);
}

/* [batch, blocks, n] in float32. */
static trm_tensor *by_blocks(trm_builder *b, trm_tensor *x, int64_t natural, int64_t block,
                             const trm_type *shape) {
  if (!x) return NULL;
  x = trm_one_per_block(b, x, ROWS_AXIS, natural == x->type.dims[ROWS_AXIS] ? natural : block);
  return trm_broadcast(b, trm_cast(b, x, TRM_FLOAT32), shape);
}

/* If the model has quantised `x` in blocks that suit those of the weights, adds their scales and
 * sums to the head's inputs, and gives the codes. */
static trm_tensor *read_chunks(trm_builder *b, trm_tensor *x, int64_t block, trm_tensors *inputs) {
  trm_affine form;
  const trm_size *dims = x->type.dims;
  int64_t chunk = TRM_MIN(block, TRM_MOST_CHUNK_CODES);
  if (block % chunk || dims[COLUMNS_AXIS] % block || !trm_read_affine(b, x, &form) || !form.scale ||
      form.zero || form.bias || offset_into(form.range, TRM_INT8) ||
      trm_block_along(b, form.scale, COLUMNS_AXIS, chunk) != chunk)
    return NULL;
  trm_tensor *codes = as_bytes(b, form.codes, TRM_INT8, 0);
  trm_tensor *scales = trm_one_per_block(b, form.scale, COLUMNS_AXIS, chunk);
  trm_tensor *chunks = trm_reshape(b, codes, TRM_DIMS(dims[0], dims[1], dims[2] / chunk, chunk));
  trm_tensor *sums = trm_reduce(b, TRM_ADD, trm_cast(b, chunks, TRM_INT32), 1U << 3);
  sums = trm_mul(b, trm_cast(b, trm_reshape_as(b, sums, &scales->type), TRM_FLOAT32), scales);
  TRM_PUSH(trm_scratch(), *inputs, trm_dense(b, scales));
  TRM_PUSH(trm_scratch(), *inputs, trm_dense(b, sums));
  return codes;
}

static trm_tensor *multiply_blocks(const lowering *l, trm_tensor *x, const trm_affine *y) {
  trm_builder *b = l->b;
  int64_t k = x->type.dims[COLUMNS_AXIS], natural = k;
  trm_tensor *const parts[] = {y->scale, y->zero, y->bias};
  for (int i = 0; i < TRM_COUNT(parts); i++)
    natural = trm_block_along(b, parts[i], ROWS_AXIS, natural);
  int64_t block = choose_block(natural, k);
  if (!block) return NULL;
  int64_t depth = rounded_up(k, block);
  int bits = y->range.high - y->range.low < 1 << 4 ? 4 : 8;
  trm_type shape = y->codes->type;
  shape.dtype = TRM_FLOAT32;
  shape.dims[ROWS_AXIS] = depth / block;

  /* The stored codes count from the lowest. A zero point that all share needs no panel. */
  trm_whole_range zeros = {0};
  bool has_one_zero = !y->zero || (trm_are_whole(y->zero, &zeros) && zeros.low == zeros.high);
  trm_product_types types = {
      .steps_a_row = TRM_WORD_BITS / bits, .block = block, .has_biases = y->bias || !has_one_zero};
  trm_tensor *scales =
      y->scale ? by_blocks(b, y->scale, natural, block, &shape) : trm_full(b, &shape, 1);
  trm_tensor *panels = trm_pack(b, scales);
  trm_tensors others = {0};
  TRM_PUSH(trm_scratch(), others, panels);
  if (types.has_biases) {
    trm_tensor *zero =
        y->zero ? by_blocks(b, y->zero, natural, block, &shape) : trm_full(b, &shape, 0);
    trm_tensor *biases =
        trm_mul(b, trm_sub(b, trm_like(b, zero, (double)y->range.low), zero), scales);
    if (y->bias) biases = trm_add(b, biases, by_blocks(b, y->bias, natural, block, &shape));
    panels = trm_pack(b, biases);
  } else {
    types.zero = (double)(zeros.low - y->range.low);
  }
  TRM_PUSH(trm_scratch(), others, panels);

  const trm_target *target = trm_target_of(b);
  trm_tensor *codes = bits == 4 ? read_chunks(b, x, block, &others) : NULL;
  types.decoder = codes ? NULL : bits == 4 ? &target->isa->nibbles : &target->isa->bytes;
  types.tiles = codes ? &target->integers->nibbles : &types.decoder->one_row;
  types.a_bytes = codes ? 1 : sizeof(float);
  trm_tensor *words = words_of(l, walk_over(l, y->codes, -y->range.low), bits, 1, depth);
  return trm_typed_product(b, l->program, &types,
                           in_whole_units(b, codes ? codes : x, depth, depth), words, true, others);
}

/* Few weights have been folded with their zero points. The least of each column serves as one. */
static bool read_weights(trm_builder *b, trm_tensor *y, trm_affine *out) {
  trm_whole_range range;
  if (trm_read_affine(b, y, out)) return true;
  if (!y->data || !trm_are_whole(y, &range)) return false;
  trm_tensor *least = trm_reduce(b, TRM_MINIMUM, y, 1U << ROWS_AXIS), *codes = trm_sub(b, y, least);
  *out = (trm_affine){.codes = codes,
                      .zero = trm_broadcast(b, trm_unary(b, TRM_NEG, least), &y->type)};
  return codes->data && trm_are_whole(codes, &out->range) && out->range.high <= UINT8_MAX;
}

static trm_tensor *multiply(const lowering *l, trm_tensor *x, trm_tensor *y) {
  trm_affine left, right;
  if (x->type.dtype == TRM_INT32)
    return trm_read_affine(l->b, x, &left) && read_weights(l->b, y, &right)
               ? multiply_bytes(l, &left, &right)
               : NULL;
  bool are_weights =
      x->type.dtype == TRM_FLOAT32 && l->b_is_static && trm_elements(y) >= FEWEST_CODES;
  return are_weights && !trm_is_symbolic_type(&y->type) && trm_read_affine(l->b, y, &right)
             ? multiply_blocks(l, x, &right)
             : NULL;
}

typedef struct {
  const trm_program *program;
  const bool *is_static;
} pass;

static trm_tensors rule(trm_rewriter *r, const trm_op *op, trm_tensors inputs) {
  const pass *state = r->state;
  trm_tensor *y = NULL;
  if (op->def == &trm_matmul_def)
    y = multiply(&(lowering){&r->b, state->program, state->is_static[op->inputs.at[1]->id]},
                 inputs.at[0], inputs.at[1]);
  return y ? trm_only(y) : trm_rewrite_copy(r, op, inputs);
}

void trm_form_code_products(trm_program *program) {
  if (!trm_has_small_types(program->module)) return;
  pass state = {program, trm_find_static(program->module)};
  trm_rewrite(program, &(trm_rewriter){.rule = rule, .state = &state});
  trm_simplify(program);
}
