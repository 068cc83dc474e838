/* Products as calls of cuBLASLt, and convolutions as calls of cuDNN. */
#include <string.h>

#include "backend/cuda/cuda.h"

static void print_operands(trm_text *text, const trm_op *op) {
  trm_append(text, " of %s", trm_dtype_name(op->inputs.at[0]->type.dtype));
}

const trm_op_def trm_gpu_product_def = {"GpuProduct", .routine = &trm_gpu_product_routine,
                                        .print = print_operands};
const trm_op_def trm_gpu_convolution_def = {
    "GpuConvolution", .routine = &trm_gpu_convolution_routine, .print = print_operands};

trm_tensor *trm_narrow_source(trm_builder *b, trm_tensor *x) {
  trm_view view;
  trm_tensor *base = trm_view_base(x, &view);
  if (!trm_made_by(base, &trm_map_def) || trm_fn_of(base->producer) != TRM_CAST) return NULL;
  trm_tensor *source = base->producer->inputs.at[0];
  trm_dtype dtype = source->type.dtype;
  return dtype == TRM_FLOAT16 || dtype == TRM_BFLOAT16 ? trm_strided(b, source, &view, &x->type)
                                                       : NULL;
}

/* Tensor cores read narrow operands as they are, if both are of one type. */
static void narrow_both(trm_builder *b, trm_tensor **x, trm_tensor **y) {
  trm_tensor *first = trm_narrow_source(b, *x), *second = trm_narrow_source(b, *y);
  if (!first || !second || first->type.dtype != second->type.dtype) return;
  *x = first;
  *y = second;
}

trm_tensor *trm_aligned(trm_builder *b, trm_tensor *x) {
  if (!trm_made_by(x, &trm_view_def) || !((const trm_view *)x->producer->params)->offset)
    return trm_dense(b, x);
  return trm_emit_primitive(b, &trm_dense_def, TRM_LIST(x), NULL, 0, &x->type);
}

/* Gives the tensor that holds the matrices. */
static trm_tensor *as_matrices(trm_builder *b, trm_tensor *x, trm_gpu_matrix *out) {
  trm_view view;
  trm_tensor *base = trm_axis_view(x, &view);
  struct trm_run batch = view.run[0], rows = view.run[1], columns = view.run[2];
  for (int64_t is_transposed = 0; is_transposed < 2; is_transposed++) {
    struct trm_run inner = is_transposed ? rows : columns, outer = is_transposed ? columns : rows;
    int64_t leading = outer.size > 1 ? outer.stride : inner.size;
    if ((inner.size > 1 && inner.stride != 1) || leading < inner.size || leading > INT32_MAX ||
        batch.stride < 0)
      continue;
    *out = (trm_gpu_matrix){view.offset, leading, batch.size > 1 ? batch.stride : 0, is_transposed};
    return base;
  }
  *out = (trm_gpu_matrix){0, columns.size, rows.size * columns.size};
  return trm_dense(b, x);
}

bool trm_can_multiply(const trm_program *program, const trm_gpu_product *product) {
  bool is_found;
  trm_enter_gpu(trm_gpu_of(program));
  TRM_GPU(trm_gpu_of(program), plan_product, product, &is_found);
  return is_found;
}

static trm_tensor *multiply(trm_builder *b, const trm_program *program, trm_tensor *x,
                            trm_tensor *y, bool y_is_static) {
  (void)y_is_static;
  narrow_both(b, &x, &y);
  const int64_t *dims = x->type.dims;
  trm_gpu_product p = {.dtype = x->type.dtype,
                       .result_dtype = TRM_FLOAT32,
                       .allows_tf32 = trm_gpu_of(program)->allows_tf32,
                       .batch = dims[0],
                       .m = dims[1],
                       .n = y->type.dims[2],
                       .k = dims[2]};
  if (TRM_MAX(TRM_MAX(p.batch, p.m), TRM_MAX(p.n, p.k)) > INT32_MAX)
    trm_raise(TRM_UNSUPPORTED, "cannot multiply %s by %s on a GPU: sizes must be under 2^31",
              trm_show(&x->type).text, trm_show(&y->type).text);
  trm_type result = {TRM_FLOAT32, 3, {p.batch, p.m, p.n}};
  x = as_matrices(b, x, &p.x);
  y = as_matrices(b, y, &p.y);
  if (!trm_can_multiply(program, &p))
    trm_raise(TRM_UNSUPPORTED, "cuBLASLt has no algorithm for this product of %s",
              trm_show(&result).text);
  return trm_emit_primitive(b, &trm_gpu_product_def, TRM_LIST(x, y), &p, sizeof p, &result);
}

/* Convolutions. cuDNN's weights are [groups, out, taps..., in]. */

static trm_type stored_weights(trm_type w) {
  int64_t out = w.dims[w.rank - 1];
  memmove(&w.dims[2], &w.dims[1], (size_t)(w.rank - 2) * sizeof *w.dims);
  w.dims[1] = out;
  return w;
}

/* cuDNN pads both ends alike. What is left over goes to `before` and `after`, by the image's axes.
 */
typedef struct {
  trm_gpu_device *device;
  trm_gpu_convolution c;
  trm_type image;
  int64_t before[TRM_MAX_RANK], after[TRM_MAX_RANK];
} request;

static bool describe(request *r, const trm_program *program, trm_gpu_role written,
                     const trm_type *image, const trm_type *w, const trm_conv_params *p) {
  int rank = image->rank - 3, missing = rank == 1;
  if (rank > 2 || image->dtype != TRM_FLOAT32) return false;
  trm_gpu_device *device = trm_gpu_of(program);
  *r = (request){device,
                 {.allows_tf32 = device->allows_tf32,
                  .must_repeat = device->must_repeat,
                  .written = written,
                  .rank = rank + missing,
                  .strides = {1},
                  .dilations = {1}},
                 *image};
  int64_t sizes[3][TRM_GPU_MOST_AXES] = {{image->dims[0], p->groups * image->dims[rank + 2], 1},
                                         {p->groups * w->dims[1], w->dims[rank + 2], 1},
                                         {image->dims[0], p->groups * w->dims[1], 1}};
  for (int i = 0, axis = missing; i < rank; i++, axis++) {
    int64_t span = (w->dims[i + 2] - 1) * p->dilations[i] + 1;
    int64_t both = TRM_MAX(TRM_MIN(TRM_MIN(p->before[i], p->after[i]), span - 1), 0);
    r->before[i + 1] = p->before[i] - both;
    r->after[i + 1] = p->after[i] - both;
    int64_t size = r->image.dims[i + 1] += r->before[i + 1] + r->after[i + 1];
    sizes[TRM_GPU_IMAGE][axis + 2] = size;
    sizes[TRM_GPU_WEIGHTS][axis + 2] = w->dims[i + 2];
    sizes[TRM_GPU_RESULT][axis + 2] = (size + 2 * both - span) / p->strides[i] + 1;
    r->c.padding[axis] = both;
    r->c.strides[axis] = p->strides[i];
    r->c.dilations[axis] = p->dilations[i];
  }
  for (int role = 0; role < 3; role++) {
    double count = 1;
    for (int i = 0; i < r->c.rank + 2; i++) {
      count *= (double)sizes[role][i];
      if (count < 1 || count > INT32_MAX) return false;
      r->c.sizes[role][i] = sizes[role][i];
    }
  }
  return true;
}

/* With narrow operands, the sums are rounded to their type. NULL if cuDNN has no plan. */
static trm_tensor *call_cudnn(trm_builder *b, request *r, trm_tensor *first, trm_tensor *second,
                              trm_type result) {
  narrow_both(b, &first, &second);
  r->c.dtype = result.dtype = first->type.dtype;
  bool is_found;
  trm_enter_gpu(r->device);
  TRM_GPU(r->device, plan_convolution, &r->c, &is_found);
  if (!is_found) return NULL;
  if (r->c.written != TRM_GPU_IMAGE) first = trm_pad(b, first, r->before, r->after, NULL);
  trm_tensors operands = TRM_LIST(trm_aligned(b, first), trm_aligned(b, second));
  return trm_widen(
      b, trm_emit_primitive(b, &trm_gpu_convolution_def, operands, &r->c, sizeof r->c, &result));
}

/* Depthwise ones are better as generated kernels, which the ops around them can join. */
static bool is_depthwise(const trm_type *image, const trm_conv_params *p) {
  return p->groups > 1 && image->dims[image->rank - 1] == 1;
}

static trm_tensor *convolve(trm_builder *b, const trm_program *program, trm_tensor *image,
                            trm_tensor *w, const trm_conv_params *p, bool has_static_weights) {
  (void)has_static_weights;
  request r;
  trm_type stored = stored_weights(w->type), result = image->type;
  if (is_depthwise(&result, p) || !describe(&r, program, TRM_GPU_RESULT, &image->type, &stored, p))
    return NULL;
  int rank = result.rank - 3;
  for (int i = 0; i < rank; i++)
    result.dims[i + 1] = r.c.sizes[TRM_GPU_RESULT][i + 2 + r.c.rank - rank];
  result.dims[rank + 2] = stored.dims[1];
  return call_cudnn(b, &r, image, trm_move_axis(b, w, -1, 1), result);
}

static trm_tensor *input_gradient(trm_builder *b, const trm_program *program, trm_tensor *dy,
                                  trm_tensor *w, const trm_type *image, const trm_conv_params *p) {
  request r;
  trm_type stored = stored_weights(w->type);
  if (is_depthwise(image, p) || !describe(&r, program, TRM_GPU_IMAGE, image, &stored, p))
    return NULL;
  trm_tensor *dx = call_cudnn(b, &r, trm_move_axis(b, w, -1, 1), dy, r.image);
  for (int i = 0; i < image->rank; i++) r.before[i] *= -1, r.after[i] *= -1;
  return dx ? trm_pad(b, dx, r.before, r.after, NULL) : NULL;
}

static trm_tensor *weight_gradient(trm_builder *b, const trm_program *program, trm_tensor *image,
                                   trm_tensor *dy, const trm_type *w, const trm_conv_params *p) {
  request r;
  trm_type stored = {w->dtype, w->rank + 1, {p->groups, w->dims[0] / p->groups}};
  memcpy(&stored.dims[2], &w->dims[2], (size_t)(w->rank - 2) * sizeof *w->dims);
  stored.dims[w->rank] = w->dims[1];
  if (is_depthwise(&image->type, p) ||
      !describe(&r, program, TRM_GPU_WEIGHTS, &image->type, &stored, p))
    return NULL;
  trm_tensor *dw = call_cudnn(b, &r, image, dy, stored);
  return dw ? trm_reshape_as(b, trm_dense(b, trm_move_axis(b, dw, -1, 2)), w) : NULL;
}

const trm_rules trm_gpu_rules = {convolve, input_gradient, weight_gradient, multiply, 256};
