#include "ops/neural/window.h"

#include <inttypes.h>

int trm_auto_pad(const trm_op *op) {
  return trm_attr_choice(op, "auto_pad", "NOTSET VALID SAME_UPPER SAME_LOWER");
}

void trm_spatial_attr(const trm_op *op, const char *name, int count, int64_t fallback,
                      int64_t *out) {
  trm_ints values = trm_attr_ints(op, name);
  TRM_REQUIRE(!values.count || values.count == count, "attribute '%s' needs %d values, but has %d",
              name, count, values.count);
  for (int i = 0; i < count; i++) {
    out[i] = values.count ? values.at[i] : fallback;
    TRM_REQUIRE(out[i] > INT32_MIN && out[i] < INT32_MAX, "attribute '%s' cannot hold %" PRId64,
                name, out[i]);
  }
}

trm_window trm_window_read(const trm_op *op, const trm_type *x, const int64_t *size) {
  TRM_REQUIRE(x->rank > 2 && x->rank <= 2 + TRM_MAX_SPATIAL,
              "the input needs a batch axis, a channel axis and 1 to %d more, but is %s",
              TRM_MAX_SPATIAL, trm_show(x).text);
  trm_window w = {x->rank - 2, .params.groups = trm_attr_size(op, "group", 1)};
  int64_t pads[2 * TRM_MAX_SPATIAL] = {0};
  if (!size) trm_attr_require(op, "kernel_shape");
  trm_spatial_attr(op, "kernel_shape", w.rank, 0, w.size);
  trm_spatial_attr(op, "strides", w.rank, 1, w.params.strides);
  trm_spatial_attr(op, "dilations", w.rank, 1, w.params.dilations);
  if (trm_auto_pad(op) == TRM_PAD_EXPLICIT) trm_spatial_attr(op, "pads", 2 * w.rank, 0, pads);
  for (int i = 0; i < w.rank; i++) {
    TRM_REQUIRE(!size || !w.size[i] || trm_size_eq(w.size[i], size[i]),
                "'kernel_shape' has %" PRId64 " where the weights have %" PRId64, w.size[i],
                trm_hint(size[i]));
    if (size) w.size[i] = trm_size_fix(size[i]);
    TRM_REQUIRE(w.size[i] > 0 && w.size[i] < INT32_MAX && w.params.strides[i] > 0 &&
                    w.params.dilations[i] > 0,
                "window sizes, strides and dilations must be positive and under 2^31");
    w.params.before[i] = pads[i];
    w.params.after[i] = pads[w.rank + i];
  }
  return w;
}

trm_window trm_window_over(const trm_op *op, const trm_type *x, const int64_t *size) {
  trm_window w = trm_window_read(op, x, size);
  trm_conv_params *p = &w.params;
  int mode = trm_auto_pad(op);
  bool rounds_up = mode == TRM_PAD_EXPLICIT && trm_attr_int(op, "ceil_mode", 0);
  for (int i = 0; i < w.rank; i++) {
    int64_t length = x->dims[i + 2], stride = p->strides[i], span = trm_window_span(&w, i);
    if (mode >= TRM_PAD_SAME_UPPER) {
      trm_size last_start =
          length ? trm_size_mul(trm_size_div(trm_size_sub(length, 1), stride), stride) : 0;
      trm_size total = trm_size_max(0, trm_size_sub(trm_size_add(last_start, span), length));
      p->before[i] = trm_size_div(trm_size_add(total, mode == TRM_PAD_SAME_LOWER), 2);
      p->after[i] = trm_size_sub(total, p->before[i]);
    }
    trm_size end = trm_size_add(length, p->before[i]);
    trm_size room =
        trm_size_add(trm_size_add(end, p->after[i]), (rounds_up ? stride - 1 : 0) - span);
    TRM_REQUIRE(trm_size_le(0, room),
                "a window that spans %" PRId64 " does not fit axis %d of %s, padded", span, i + 2,
                trm_show(x).text);
    trm_size later = trm_size_div(room, stride);
    /* Rounding up adds no window that would start in the padding. */
    bool drops =
        rounds_up && trm_size_lt(0, later) && trm_size_le(end, trm_size_mul(later, stride));
    w.count[i] = trm_size_add(later, !drops);
  }
  return w;
}

/* The padding after axis `i` that leaves room for just the windows that there are. The least that
 * does so depends on a remainder, and asking for its sign would take a variant for each, so a
 * symbolic length gets a constant that gives the same count. */
static trm_size padding_after(const trm_window *w, int i, trm_size length) {
  trm_size end = trm_size_add(w->params.before[i], length);
  trm_size least = trm_size_sub(trm_windows_reach(w, i), end);
  int64_t stride = w->params.strides[i];
  for (int rounds_up = 0; rounds_up < 2 && trm_is_symbolic(least); rounds_up++) {
    trm_size after = trm_size_add(w->params.after[i], rounds_up * (stride - 1));
    trm_size room = trm_size_sub(trm_size_add(end, after), trm_window_span(w, i));
    if (trm_size_add(trm_size_div(room, stride), 1) == trm_size_settled(w->count[i])) return after;
  }
  return least;
}

trm_tensor *trm_unfold(trm_builder *b, trm_tensor *x, const trm_window *w, trm_tensor *fill) {
  int64_t before[TRM_MAX_RANK] = {0}, after[TRM_MAX_RANK] = {0};
  for (int i = 0; i < w->rank; i++) {
    before[i + 2] = w->params.before[i];
    after[i + 2] = padding_after(w, i, x->type.dims[i + 2]);
  }
  x = trm_pad(b, x, before, after, fill);
  for (int i = 0; i < w->rank; i++)
    x = trm_windows(b, x, i + 2, w->size[i], w->params.strides[i], w->params.dilations[i]);
  return x;
}
