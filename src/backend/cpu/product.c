/* Writing a matrix product as a head, and packing its right operand. */
#include "backend/cpu/affine.h"
#include "backend/cpu/cpu.h"
#include "runtime/cpu/thin.h"

enum {
  LONG_DEPTH = 4096,
  ENOUGH_TASKS = 32,            /* For one row, whatever the threads: sums do not depend on them. */
  LEAST_TASK_BYTES = 64 * 1024, /* Of `b`. */
};

typedef trm_product_head product;

/* Moves the runs that count the last `count` elements out of `view`. */
static bool take_axis(trm_view *view, int64_t count, trm_view *out) {
  if (!trm_view_split(view, count)) return false;
  int64_t end = view->rank;
  for (trm_size taken = 1; taken != count;)
    taken = trm_size_mul(taken, view->run[--view->rank].size);
  *out = (trm_view){0};
  for (int64_t i = view->rank; i < end; i++)
    trm_view_add(out, view->run[i].size, view->run[i].stride);
  return true;
}

trm_tensor *trm_stack_of(trm_tensor *x, trm_stack *out_stack) {
  trm_tensor *base = trm_view_base(x, &out_stack->batch);
  for (;; base = x, out_stack->batch = trm_view_flat(trm_elements(x)))
    if (take_axis(&out_stack->batch, x->type.dims[2], &out_stack->columns) &&
        take_axis(&out_stack->batch, x->type.dims[1], &out_stack->rows))
      return base;
}

trm_panels trm_panels_for(const trm_builder *b, trm_size rows, trm_size columns) {
  const trm_isa *isa = trm_target_of(b)->isa;
  trm_panels panels = {isa, rows, columns, .lanes = isa->lanes, .unit = isa->panel_unit};
  if (!trm_is_symbolic(columns)) trm_arrange_panels(&panels);
  return panels;
}

static trm_panels panels_of(const trm_builder *b, const trm_tensor *x) {
  trm_panels panels = trm_panels_for(b, x->type.dims[1], x->type.dims[2]);
  trm_dtype dtype = x->type.dtype;
  panels.format = dtype == TRM_FLOAT16    ? TRM_HALVES
                  : dtype == TRM_BFLOAT16 ? TRM_BFLOATS
                                          : TRM_SINGLES;
  return panels;
}

trm_tensor *trm_pack(trm_builder *b, trm_tensor *x) {
  static const trm_op_def def = {"Pack", .routine = &trm_pack_routine};
  trm_pack_params params = {.panels = panels_of(b, x)};
  int64_t lanes = params.panels.lanes;
  trm_size padded = trm_size_mul(trm_size_ceil_div(x->type.dims[2], lanes), lanes);
  trm_type packed = {x->type.dtype, 2, {x->type.dims[0], trm_size_mul(x->type.dims[1], padded)}};
  return trm_emit_primitive(b, &def, TRM_LIST(trm_stack_of(x, &params.stack)), &params,
                            sizeof params, &packed);
}

static void add_runs(trm_view *view, const trm_view *more) {
  for (int i = 0; i < more->rank; i++) trm_view_add(view, more->run[i].size, more->run[i].stride);
}

bool trm_runs_by_rows(const trm_head *head) {
  return head->kind == &trm_product_kind && !((const product *)head)->part_depth;
}

bool trm_product_reads(const trm_head *head, int input, trm_view *out_view) {
  const product *p = (const product *)head;
  if (input > TRM_PRODUCT_B || (input == TRM_PRODUCT_B && !p->packs_b)) return false;
  const trm_stack *stack = input == TRM_PRODUCT_A ? &p->a : &p->b;
  if (stack->batch.rank + stack->rows.rank + stack->columns.rank >= TRM_MAX_VIEW_RANK) return false;
  *out_view = stack->batch;
  if (input == TRM_PRODUCT_B) trm_view_add(out_view, p->m, 0);
  add_runs(out_view, &stack->rows);
  add_runs(out_view, &stack->columns);
  int64_t members = p->types.group_width;
  if (members && input == TRM_PRODUCT_A)
    trm_view_add(out_view, p->panels.columns / members, members);
  return true;
}

int64_t trm_product_weight_bytes(const trm_head *head) {
  const trm_panels *panels = &((const product *)head)->panels;
  return trm_hint(panels->rows) * trm_hint(panels->columns) * trm_float_bytes(panels->format);
}

/* With one row a task is a panel. Where those are few, each is divided along the depth too. */
static void divide_depth(product *p) {
  const trm_panels *panels = &p->panels;
  if (p->batch != 1 || p->m != 1 || p->packs_b || trm_holds_symbols(panels, sizeof *panels)) return;
  int64_t bytes = panels->rows * panels->width * trm_float_bytes(panels->format);
  int64_t parts = TRM_MIN(trm_ceil_div(ENOUGH_TASKS, panels->count), bytes / LEAST_TASK_BYTES);
  if (parts < 2) return;
  int64_t depth = panels->rows * p->types.steps_a_row;
  int64_t unit = p->types.block ? p->types.block : p->types.steps_a_row;
  p->part_depth = trm_ceil_div(depth, parts * unit) * unit;
  p->batch = trm_ceil_div(depth, p->part_depth);
}

trm_tensor *trm_typed_product(trm_builder *b, const trm_program *program,
                              const trm_product_types *types, trm_tensor *x, trm_tensor *y,
                              bool y_is_static, trm_tensors others) {
  trm_size n = y->type.dims[2];
  product p = {.head = {&trm_product_kind, n},
               .panels = panels_of(b, y),
               .types = *types,
               .batch = x->type.dims[0],
               .m = x->type.dims[1]};
  if (!trm_is_symbolic(n))
    p.head.tile_columns = p.panels.count == 1 ? n : n % p.panels.width ? 0 : p.panels.width;
  trm_tensors inputs = trm_tensors_new(2 + others.count);
  inputs.at[TRM_PRODUCT_A] = trm_stack_of(x, &p.a);

  /* A panel that few tasks use is best packed by each, into its own cache. Floats widen there. */
  product hint = p;
  trm_take_hints(&hint, sizeof hint);
  trm_product_kind.arrange(&hint.head, program->threads);
  trm_stack stack;
  const trm_tensor *base = trm_stack_of(y, &stack);
  /* One that a loop does not change is packed before the loop. */
  trm_builder packer = *b;
  if (!y_is_static && base->kind != TRM_TENSOR_CONSTANT) packer.graph = base->graph;
  p.packs_b = !y_is_static && packer.graph == b->graph && hint.row_blocks <= 2;
  if (p.panels.format != TRM_SINGLES && !p.packs_b)
    p.types.tiles = &p.panels.isa->tiles[p.panels.format];
  inputs.at[TRM_PRODUCT_B] = p.packs_b ? trm_stack_of(y, &p.b) : trm_pack(&packer, y);
  for (int i = 0; i < others.count; i++) inputs.at[2 + i] = others.at[i];
  divide_depth(&p);
  trm_type result = {
      types->a_bytes == 1 && !types->block ? TRM_INT32 : TRM_FLOAT32, 3, {p.batch, p.m, n}};
  trm_tensor *sums = trm_emit_primitive(b, &trm_head_def, inputs, &p, sizeof p, &result);
  return p.part_depth ? trm_reduce(b, TRM_ADD, sums, 1) : sums;
}

/* The 16-bit floats that `x` is a widening of, or else `x`. */
static trm_tensor *unwidened(trm_builder *b, trm_tensor *x) {
  const trm_tensor *base = x;
  trm_tensors operands;
  while (trm_made_by(base, &trm_view_def)) base = base->producer->inputs.at[0];
  if (!trm_made_by(base, &trm_map_def) || trm_fn_of(base->producer) != TRM_CAST) return x;
  trm_dtype dtype = base->producer->inputs.at[0]->type.dtype;
  return (dtype == TRM_FLOAT16 || dtype == TRM_BFLOAT16) && trm_elementwise_behind(b, x, &operands)
             ? operands.at[0]
             : x;
}

/* The stride of a view that has at most one run, or else 0. */
static int64_t only_stride(const trm_view *view) {
  trm_view plain = trm_view_canonical(view);
  return plain.rank > 1 ? 0 : plain.rank ? plain.run[0].stride : 1;
}

/* NULL unless `x` has few rows, and both operands can be read as they lie. */
static trm_tensor *thin_product(trm_builder *b, trm_tensor *x, trm_tensor *y) {
  if (x->type.dims[0] != 1 || trm_is_symbolic_type(&x->type) || trm_is_symbolic_type(&y->type) ||
      x->type.dims[1] > TRM_MOST_THIN_ROWS || trm_type_bytes(&y->type) < LEAST_TASK_BYTES)
    return NULL;
  trm_stack left, right;
  trm_tensor *a = trm_stack_of(x, &left), *matrix = trm_stack_of(y, &right);
  trm_thin_head p = {.rows = x->type.dims[1],
                     .depth = x->type.dims[2],
                     .a_offset = left.batch.offset,
                     .a_stride = only_stride(&left.rows),
                     .b_offset = right.batch.offset,
                     .b_depth_stride = only_stride(&right.rows),
                     .b_column_stride = only_stride(&right.columns)};
  int64_t n = y->type.dims[2], length = p.b_column_stride == 1 ? n : p.depth;
  if (trm_holds_symbols(&p, sizeof p) || !p.a_stride || only_stride(&left.columns) != 1 ||
      TRM_MIN(p.b_depth_stride, p.b_column_stride) != 1 || length < TRM_MOST_PANEL_COLUMNS)
    return NULL;
  trm_plan_thin_product(&p, trm_target_of(b)->isa, n, (trm_float_format)panels_of(b, y).format);
  trm_tensor *sums = trm_emit_primitive(b, &trm_head_def, TRM_LIST(a, matrix), &p, sizeof p,
                                        &(trm_type){TRM_FLOAT32, 3, {p.parts, p.rows, n}});
  return p.parts > 1 ? trm_reduce(b, TRM_ADD, sums, 1) : sums;
}

static trm_tensor *float_product(trm_builder *b, const trm_program *program, trm_tensor *x,
                                 trm_tensor *y, bool y_is_static) {
  trm_product_types types = {.tiles = &trm_target_of(b)->isa->tiles[TRM_SINGLES],
                             .a_bytes = sizeof(float),
                             .steps_a_row = 1};
  y = unwidened(b, y);
  trm_tensor *thin = y_is_static ? NULL : thin_product(b, x, y);
  return thin ? thin : trm_typed_product(b, program, &types, x, y, y_is_static, TRM_NO_TENSORS);
}

trm_tensor *trm_product(trm_builder *b, const trm_program *program, trm_tensor *x, trm_tensor *y,
                        bool y_is_static) {
  int64_t m = x->type.dims[1], k = x->type.dims[2], n = y->type.dims[2];
  /* A small result of long sums, as in the gradient of a weight, is shared out by parts of them. */
  int64_t parts = 1;
  int64_t depth = trm_hint(k), factor = trm_size_factor(k);
  trm_stack left, right;
  trm_stack_of(x, &left);
  trm_stack_of(y, &right);
  bool may_be_thin = trm_hint(m) <= TRM_MOST_THIN_ROWS && trm_hint(n) >= TRM_MOST_PANEL_COLUMNS &&
                     only_stride(&right.rows);
  if (x->type.dims[0] == 1 && depth >= TRM_MAX(LONG_DEPTH, 2 * trm_hint(m)) &&
      trm_hint(m) * trm_hint(n) <= 16 * depth && !y_is_static && !may_be_thin) {
    parts = trm_divisor(factor, TRM_MIN(depth / 1024, 32));
    while (parts > 1 && !(trm_view_split(&left.columns, trm_size_div(k, parts)) &&
                          trm_view_split(&right.rows, trm_size_div(k, parts))))
      parts = trm_divisor(factor, parts - 1);
  }
  if (parts == 1) return float_product(b, program, x, y, y_is_static);
  x = trm_swap_axes(b, trm_reshape(b, x, TRM_DIMS(m, parts, trm_size_div(k, parts))), 0, 1);
  y = trm_reshape(b, y, TRM_DIMS(parts, trm_size_div(k, parts), n));
  return trm_reduce(b, TRM_ADD, float_product(b, program, x, y, false), 1);
}
