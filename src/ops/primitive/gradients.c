#include "ops/primitive/gradients.h"

/* `x` with an axis for each run of `view`. */
static trm_tensor *by_runs(trm_builder *b, trm_tensor *x, const trm_view *view) {
  int64_t dims[TRM_MAX_VIEW_RANK];
  for (int i = 0; i < view->rank; i++) dims[i] = view->run[i].size;
  return trm_reshape(b, x, (int)view->rank, dims);
}

/* Sums over the runs that stand still, and takes them out of the view. */
static trm_tensor *sum_repeats(trm_builder *b, trm_tensor *x, trm_view *view) {
  trm_view moving = {.offset = view->offset};
  unsigned repeats = 0;
  for (int i = 0; i < view->rank; i++) {
    if (view->run[i].stride)
      trm_view_add(&moving, view->run[i].size, view->run[i].stride);
    else
      repeats |= 1U << i;
  }
  if (repeats) x = trm_reduce(b, TRM_ADD, by_runs(b, x, view), repeats);
  *view = trm_view_canonical(&moving);
  return x;
}

/* Reorders `x` and `view` together, so that the strides are positive and fall to 1. */
static trm_tensor *in_storage_order(trm_builder *b, trm_tensor *x, trm_view *view) {
  trm_view order = {.rank = view->rank};
  int64_t unit = 1;
  for (int64_t i = view->rank; i--; unit = trm_size_mul(unit, view->run[i].size)) {
    struct trm_run *run = &view->run[i];
    bool goes_back = trm_size_lt(run->stride, 0);
    order.run[i] = (struct trm_run){run->size, goes_back ? trm_size_neg(unit) : unit};
    if (!goes_back) continue;
    order.offset = trm_size_mad(trm_size_sub(run->size, 1), unit, order.offset);
    view->offset = trm_size_mad(trm_size_sub(run->size, 1), run->stride, view->offset);
    run->stride = trm_size_neg(run->stride);
  }
  for (int i = 1; i < view->rank; i++) {
    for (int j = i; j && trm_hint(view->run[j - 1].stride) < trm_hint(view->run[j].stride); j--) {
      struct trm_run run = view->run[j], read = order.run[j];
      view->run[j] = view->run[j - 1], order.run[j] = order.run[j - 1];
      view->run[j - 1] = run, order.run[j - 1] = read;
    }
  }
  if (!view->rank || view->run[view->rank - 1].stride != 1) trm_view_add(view, 1, 1);
  return trm_strided(b, x, &order, &x->type);
}

/* NULL unless the view is a box, for some shape of its base. */
static trm_tensor *as_pad(trm_builder *b, trm_tensor *x, trm_view view, int64_t count) {
  if (view.rank >= TRM_MAX_RANK) return NULL;
  x = in_storage_order(b, x, &view);
  int64_t before[TRM_MAX_RANK], after[TRM_MAX_RANK];
  for (int i = 0; i < view.rank; count = view.run[i++].stride) {
    struct trm_run run = view.run[i];
    trm_size length;
    if (!trm_size_divides(run.stride, count, &length) ||
        !trm_size_splits(view.offset, run.stride, &before[i], &view.offset))
      return NULL;
    after[i] = trm_size_sub(length, trm_size_add(run.size, before[i]));
    if (trm_size_lt(after[i], 0)) return NULL;
  }
  return trm_pad(b, by_runs(b, x, &view), before, after, NULL);
}

trm_tensor *trm_spread(trm_builder *b, trm_tensor *x, const trm_view *view, const trm_type *base) {
  trm_view rest = trm_view_canonical(view), inverse;
  trm_type type = trm_type_of(x->type.dtype, base->rank, base->dims);
  x = sum_repeats(b, x, &rest);
  if (trm_view_invert(&rest, trm_type_elements(base), &inverse))
    return trm_strided(b, x, &inverse, base);
  trm_tensor *padded = as_pad(b, x, rest, trm_type_elements(base));
  return padded ? trm_reshape_as(b, padded, base)
                : trm_place(b, trm_full(b, &type, 0), x, &rest, TRM_ADD);
}

/* How many of the operands that meet at each place satisfy their condition. */
static trm_tensor *count_of(trm_builder *b, const trm_merge *merge, trm_tensor *in_base,
                            trm_tensor *in_updates) {
  trm_dtype dtype = merge->updates->type.dtype;
  return merge->write(b, merge, in_base ? trm_cast(b, in_base, dtype) : NULL,
                      trm_cast(b, in_updates, dtype), TRM_ADD);
}

/* Operands that tie share the gradient. */
static void of_extreme(trm_builder *b, const trm_merge *merge, const trm_gradient *g,
                       trm_tensor **out_base, trm_tensor **out_updates) {
  trm_tensor *y = trm_exact_result(b, merge->op, g);
  trm_tensor *zero = trm_like(b, y, 0);
  trm_tensor *base_wins = merge->base ? trm_binary(b, TRM_EQ, merge->base, y) : NULL;
  trm_tensor *wins = trm_binary(b, TRM_EQ, merge->updates, merge->read(b, merge, y));
  trm_tensor *share = trm_div(b, g->dy[0], count_of(b, merge, base_wins, wins));
  if (merge->base) *out_base = trm_select(b, base_wins, share, zero);
  *out_updates = trm_select(b, wins, merge->read(b, merge, share), zero);
}

/* `product` leaves out the zero factors, which `zeros` counts. */
static trm_tensor *other_factors(trm_builder *b, trm_tensor *x, trm_tensor *product,
                                 trm_tensor *zeros) {
  trm_tensor *is_zero = trm_with(b, TRM_EQ, x, 0);
  trm_tensor *no_other_zero = trm_binary(b, TRM_EQ, zeros, trm_cast(b, is_zero, x->type.dtype));
  return trm_select(b, no_other_zero, trm_select(b, is_zero, product, trm_div(b, product, x)),
                    trm_like(b, x, 0));
}

static void of_product(trm_builder *b, const trm_merge *merge, const trm_gradient *g,
                       trm_tensor **out_base, trm_tensor **out_updates) {
  trm_tensor *base = merge->base, *updates = merge->updates, *one = trm_like(b, updates, 1);
  trm_tensor *base_is_zero = base ? trm_with(b, TRM_EQ, base, 0) : NULL;
  trm_tensor *is_zero = trm_with(b, TRM_EQ, updates, 0);
  trm_tensor *zeros = count_of(b, merge, base_is_zero, is_zero);
  trm_tensor *product = merge->write(b, merge, base ? trm_select(b, base_is_zero, one, base) : NULL,
                                     trm_select(b, is_zero, one, updates), TRM_MUL);
  product = trm_mul(b, g->dy[0], product);
  if (base) *out_base = other_factors(b, base, product, zeros);
  *out_updates =
      other_factors(b, updates, merge->read(b, merge, product), merge->read(b, merge, zeros));
}

void trm_differentiate_merge(trm_builder *b, const trm_merge *merge, const trm_gradient *g,
                             trm_tensor **out_base, trm_tensor **out_updates) {
  trm_tensor *dy = g->dy[0];
  if (merge->fn == TRM_MUL) {
    of_product(b, merge, g, out_base, out_updates);
  } else if (merge->fn == TRM_MAXIMUM || merge->fn == TRM_MINIMUM) {
    of_extreme(b, merge, g, out_base, out_updates);
  } else {
    TRM_ASSERT(merge->fn == TRM_SET || merge->fn == TRM_ADD);
    *out_updates = merge->read(b, merge, dy);
    if (merge->fn == TRM_SET)
      dy = merge->write(b, merge, dy, trm_full(b, &merge->updates->type, 0), TRM_SET);
    if (merge->base) *out_base = dy;
  }
}
