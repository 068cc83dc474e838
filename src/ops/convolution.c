/* Convolutions on floats, and Col2Im. */
#include <inttypes.h>

#include "ops/neural/window.h"

static trm_tensor *add_bias(trm_builder *b, trm_tensor *y, trm_tensor *bias) {
  if (!bias) return y;
  TRM_REQUIRE(trm_size_eq(trm_elements(bias), y->type.dims[1]),
              "bias %s does not fit %" PRId64 " channels", trm_show(&bias->type).text,
              y->type.dims[1]);
  return trm_add(b, y, trm_laid_along(b, bias, 1, y->type.rank));
}

static void require_same_rank(const trm_tensor *x, const trm_tensor *w) {
  trm_require_rank(x, "the input", 3, 2 + TRM_MAX_SPATIAL);
  trm_require_rank(w, "the weight tensor", x->type.rank, x->type.rank);
}

/* Puts `step - 1` zeros between neighbours along `axis`. */
static trm_tensor *spread(trm_builder *b, trm_tensor *x, int axis, int64_t step) {
  TRM_REQUIRE(step > 0, "input dilations must be positive");
  if (step == 1) return x;
  trm_type shape = x->type;
  shape.dims[axis] = trm_size_mul(shape.dims[axis], step);
  x = trm_pad_axis(b, trm_unsqueeze(b, x, 2U << axis), axis + 1, 0, step - 1, 0);
  return trm_pad_axis(b, trm_reshape_as(b, x, &shape), axis, 0, 1 - step, 0);
}

static void expand_conv(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = trm_fix_axes(b, op->inputs.at[0], 1U << 1),
             *w = trm_fix_axes(b, op->inputs.at[1], ~0U);
  require_same_rank(x, w);
  int rank = x->type.rank - 2;
  int64_t steps[TRM_MAX_SPATIAL], margins[2 * TRM_MAX_SPATIAL];
  trm_spatial_attr(op, "input_dilations", rank, 1, steps);
  trm_spatial_attr(op, "output_pads", 2 * rank, 0, margins);
  for (int i = 0; i < rank; i++) x = spread(b, x, i + 2, steps[i]);
  trm_window window = trm_window_over(op, &x->type, w->type.dims + 2);
  trm_tensor *y = trm_conv(b, x, w, &window.params);
  for (int i = 0; i < rank; i++) y = trm_pad_axis(b, y, i + 2, margins[i], margins[rank + i], 0);
  out[0] = add_bias(b, y, trm_input(op, 2));
}

static void expand_conv_transpose(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *x = trm_fix_axes(b, op->inputs.at[0], 1U << 1),
             *w = trm_fix_axes(b, op->inputs.at[1], ~0U);
  require_same_rank(x, w);
  TRM_REQUIRE(w->type.dims[0] == x->type.dims[1], "weights %s do not fit the channels of %s",
              trm_show(&w->type).text, trm_show(&x->type).text);
  trm_window window = trm_window_read(op, &x->type, w->type.dims + 2);
  trm_conv_params *p = &window.params;
  int64_t extra[TRM_MAX_SPATIAL], wanted[2 + TRM_MAX_SPATIAL];
  int given = trm_attr_ints(op, "output_shape").count, mode = trm_auto_pad(op);
  int skipped = given == x->type.rank ? 2 : 0;
  trm_spatial_attr(op, "output_padding", window.rank, 0, extra);
  trm_spatial_attr(op, "output_shape", window.rank + skipped, 0, wanted);
  trm_type y = x->type;
  TRM_REQUIRE(x->type.dims[1] % p->groups == 0, "cannot split %s into %" PRId64 " groups",
              trm_show(&x->type).text, p->groups);
  y.dims[1] = w->type.dims[1] * p->groups;
  for (int i = 0; i < window.rank; i++) {
    trm_size length = window.count[i] = x->type.dims[i + 2];
    TRM_REQUIRE(trm_hint(length) < INT32_MAX, "%s is too large", trm_show(&x->type).text);
    trm_size reach = trm_windows_reach(&window, i);
    y.dims[i + 2] = trm_size_add(reach, extra[i] - p->before[i] - p->after[i]);
    if (given || mode >= TRM_PAD_SAME_UPPER) {
      y.dims[i + 2] = given ? wanted[skipped + i] : trm_size_mul(length, p->strides[i]);
      trm_size total = trm_size_max(0, trm_size_sub(trm_size_add(reach, extra[i]), y.dims[i + 2]));
      p->before[i] = trm_size_div(trm_size_add(total, mode != TRM_PAD_SAME_UPPER), 2);
    }
    p->after[i] = trm_size_sub(reach, trm_size_add(p->before[i], y.dims[i + 2]));
  }
  y = trm_type_of(y.dtype, y.rank, y.dims);
  out[0] = add_bias(b, trm_conv_input_gradient(b, x, w, &y, p), trm_input(op, 2));
}

static void expand_col2im(trm_builder *b, const trm_op *op, trm_tensor **out) {
  trm_tensor *columns = op->inputs.at[0];
  trm_ints image = trm_known_ints(op->inputs.at[1], "image_shape");
  trm_ints block = trm_known_ints(op->inputs.at[2], "block_shape");
  trm_require_rank(columns, "the input", 3, 3);
  TRM_REQUIRE(image.count == block.count && image.count <= TRM_MAX_SPATIAL,
              "'image_shape' and 'block_shape' must have one length, of at most %d",
              TRM_MAX_SPATIAL);
  trm_type shape = {columns->type.dtype, image.count + 2, {columns->type.dims[0], 1}};
  for (int i = 0; i < image.count; i++) shape.dims[i + 2] = image.at[i];
  shape = trm_type_of(shape.dtype, shape.rank, shape.dims);
  trm_window w = trm_window_over(op, &shape, block.at);
  trm_type taps = trm_type_of(shape.dtype, w.rank, w.size);
  trm_type places = trm_type_of(shape.dtype, w.rank, w.count);
  shape.dims[1] = columns->type.dims[1] / trm_type_elements(&taps);
  trm_require_shape(columns, "the input",
                    TRM_DIMS(shape.dims[0], shape.dims[1] * trm_type_elements(&taps),
                             trm_type_elements(&places)));
  int64_t before[TRM_MAX_RANK] = {0}, after[TRM_MAX_RANK] = {0};
  for (int i = 0; i < w.rank; i++) {
    before[i + 2] = -w.params.before[i];
    after[i + 2] = -w.params.after[i];
    shape.dims[i + 2] -= before[i + 2] + after[i + 2];
  }
  trm_tensor *zeros = trm_full(b, &shape, 0);
  trm_view dense = trm_view_dense(&shape), view = dense;
  for (int i = 0; i < w.rank; i++) {
    int64_t stride = dense.run[i + 2].stride;
    view.run[i + 2] =
        (struct trm_run){w.size[i], w.size[i] > 1 ? stride * w.params.dilations[i] : 0};
    trm_view_add(&view, w.count[i], w.count[i] > 1 ? stride * w.params.strides[i] : 0);
  }
  out[0] = trm_pad(b, trm_place(b, zeros, columns, &view, TRM_ADD), before, after, NULL);
}

#define WINDOW "auto_pad dilations group kernel_shape pads strides"

const trm_op_def trm_convolution_ops[] = {
    {"Conv", 2, 3, WINDOW " input_dilations output_pads", TRM_OP_WIDENS | TRM_OP_SYMBOLIC,
     expand_conv},
    {"ConvTranspose", 2, 3, WINDOW " output_padding output_shape", TRM_OP_WIDENS | TRM_OP_SYMBOLIC,
     expand_conv_transpose},
    {"Col2Im", 3, 3, "dilations pads strides", 0, expand_col2im},
    {0},
};
