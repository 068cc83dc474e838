/* How ONNX's nodes become table ops, which follow the newest opset. */
#include <inttypes.h>
#include <string.h>

#include "onnx/import.h"

static trm_tensor *take_tensor(trm_node *n, const char *name) {
  const trm_onnx_attr *attr = trm_take_attr(n, name);
  if (!attr) return NULL;
  TRM_REQUIRE(attr->tensor, "attribute '%s' must be a tensor", name);
  return trm_onnx_load(n->import->model, attr->tensor, n->b->graph, TRM_TENSOR_CONSTANT);
}

static void constant(trm_node *n) {
  static const struct {
    const char *name;
    trm_dtype dtype;
    int rank;
  } forms[] = {{"value_float", TRM_FLOAT32, 0},
               {"value_floats", TRM_FLOAT32, 1},
               {"value_int", TRM_INT64, 0},
               {"value_ints", TRM_INT64, 1}};
  if (trm_take_attr(n, "value_string") || trm_take_attr(n, "value_strings"))
    trm_raise(TRM_UNSUPPORTED, "strings are not supported");
  trm_tensor *y = take_tensor(n, "value");
  for (int i = 0; !y && i < TRM_COUNT(forms); i++) {
    y = trm_take_constant(n, forms[i].name, forms[i].dtype);
    if (!y) continue;
    int64_t count = trm_elements(y);
    TRM_REQUIRE((forms[i].rank || count == 1) && (!count || y->type.dtype == forms[i].dtype),
                "attribute '%s' holds the wrong kind of value", forms[i].name);
    y->type = trm_type_of(forms[i].dtype, forms[i].rank, &count);
  }
  trm_finish_node(n, TRM_LIST(y));
  TRM_REQUIRE(y, "has no value");
}

static void constant_of_shape(trm_node *n) {
  trm_tensor *shape = trm_operand(n, 0), *value = take_tensor(n, "value");
  if (!value) value = trm_number(n->b, TRM_FLOAT32, 0);
  TRM_REQUIRE(trm_elements(value) == 1, "attribute 'value' must have one element, but is %s",
              trm_show(&value->type).text);
  value->type = trm_type_of(value->type.dtype, 0, NULL);
  trm_finish_node(n, TRM_LIST(trm_emit(n->b, "Expand", TRM_LIST(value, shape), TRM_NO_ATTRS)));
}

/* Pads the second input with axes of size 1, so that it lines up with the first from `axis` on. */
static void align_second(trm_node *n, int64_t axis) {
  trm_tensor *y = trm_operand(n, 1);
  int rank = trm_operand(n, 0)->type.rank, first = trm_axis(axis, rank);
  TRM_REQUIRE(first + y->type.rank <= rank, "%s does not fit at axis %d of rank %d",
              trm_show(&y->type).text, first, rank);
  int64_t dims[TRM_MAX_RANK];
  for (int i = 0; i < rank - first; i++) dims[i] = i < y->type.rank ? y->type.dims[i] : 1;
  n->inputs.at[1] = trm_emit_reshape(n->b, y, rank - first, dims);
}

static void broadcast_at_axis(trm_node *n) {
  bool broadcasts = trm_take_int(n, "broadcast", 0);
  int64_t axis = trm_take_int(n, "axis", INT64_MAX);
  if (broadcasts && axis != INT64_MAX && trm_operand(n, 1)->type.rank) align_second(n, axis);
}

static void slope_per_channel(trm_node *n) {
  const trm_type *x = &trm_operand(n, 0)->type, *slope = &trm_operand(n, 1)->type;
  if (slope->rank == 1 && x->rank > 2 && trm_size_eq(slope->dims[0], x->dims[1]))
    align_second(n, 1);
}

static trm_size product(const trm_type *type, int from, int to) {
  return trm_size_product(type->dims + from, to - from);
}

/* Emits the node on its first input seen as a matrix, and gives the result that input's shape. */
static void emit_on_matrix(trm_node *n, int axis) {
  trm_tensor *x = trm_operand(n, 0);
  const trm_type *type = &x->type;
  n->inputs.at[0] =
      trm_emit_reshape(n->b, x, TRM_DIMS(product(type, 0, axis), product(type, axis, type->rank)));
  trm_emit_node(n);
  if (n->outputs.count)
    n->outputs.at[0] = trm_emit_reshape(n->b, n->outputs.at[0], type->rank, type->dims);
}

static void over_trailing_axes(trm_node *n) {
  int rank = trm_operand(n, 0)->type.rank;
  int64_t given = trm_take_int(n, "axis", 1);
  int axis = given == rank ? rank : trm_axis(given, rank);
  if (axis != rank - 1) emit_on_matrix(n, axis);
}

/* With `spatial` off, each position has statistics of its own, as if it were a channel. */
static void batch_norm_per_position(trm_node *n) {
  trm_type shape = trm_operand(n, 1)->type;
  TRM_REQUIRE(trm_operand(n, 0)->type.rank, "needs a batch axis");
  for (int i = 1; i < 5; i++) {
    trm_tensor *x = trm_operand(n, i);
    n->inputs.at[i] = trm_emit_reshape(n->b, x, TRM_DIMS(trm_elements(x)));
  }
  emit_on_matrix(n, 1);
  for (int i = 1; i < n->outputs.count; i++)
    n->outputs.at[i] = trm_emit_reshape(n->b, n->outputs.at[i], shape.rank, shape.dims);
}

void trm_import_batch_norm(trm_node *n) {
  trm_tensor *statistics[] = {trm_operand(n, 3), trm_operand(n, 4)};
  if ((n->scope->opset < 14 || *n->stored->domain) && n->output_count > 1)
    trm_give_attr(n, (trm_attr)TRM_INT("training_mode", 1));
  if (*n->stored->domain) trm_give_attr(n, (trm_attr)TRM_INT("unbiased", 1));
  if (n->output_count > 4) trm_give_attr(n, (trm_attr)TRM_INT("saves_variance", 1));
  if (!trm_take_int(n, "spatial", 1)) batch_norm_per_position(n);
  trm_emit_node(n);
  for (int i = 0; n->import->options.training && i < 2 && i + 1 < n->outputs.count; i++) {
    if (!trm_is_known(statistics[i])) trm_emit_assign(n, statistics[i], n->outputs.at[i + 1]);
  }
}

static void dropout(trm_node *n) {
  trm_dtype dtype = trm_operand(n, 0)->type.dtype;
  bool drops = !trm_take_int(n, "is_test", 0) && n->import->options.training;
  trm_give_input(n, 1, trm_number(n->b, TRM_FLOAT32, trm_take_float(n, "ratio", 0.5)));
  trm_give_input(n, 2, trm_number(n->b, TRM_BOOL, drops));
  trm_emit_node(n);
  if (n->scope->opset < 10 && n->outputs.count > 1 && !n->is_from_popart)
    n->outputs.at[1] = trm_emit_cast(n->b, n->outputs.at[1], dtype);
}

static void group_norm(trm_node *n) {
  const trm_type *x = &trm_operand(n, 0)->type;
  for (int i = 1; i < 3 && x->rank > 1; i++) {
    trm_tensor *p = trm_operand(n, i);
    int64_t groups = trm_size_fix(trm_elements(p)), channels = trm_size_fix(x->dims[1]);
    if (!groups || channels % groups) continue;
    trm_tensor *column = trm_emit_reshape(n->b, p, TRM_DIMS(groups, 1));
    trm_tensor *shape = trm_int_vector(n->b, TRM_DIMS(groups, channels / groups));
    p = trm_emit(n->b, "Expand", TRM_LIST(column, shape), TRM_NO_ATTRS);
    n->inputs.at[i] = trm_emit_reshape(n->b, p, TRM_DIMS(channels));
  }
}

static void modern_mode(trm_node *n) {
  const char *mode = trm_take_string(n, "mode", NULL);
  if (mode) trm_give_attr(n, (trm_attr)TRM_STRING("mode", mode + (strncmp(mode, "bi", 2) ? 0 : 2)));
}

static void resize_by_scales(trm_node *n) {
  trm_tensor *scales = trm_take_constant(n, "scales", TRM_FLOAT32);
  if (!scales && n->scope->opset < 7) {
    float factors[] = {1, 1, (float)trm_take_float(n, "height_scale", 1),
                       (float)trm_take_float(n, "width_scale", 1)};
    scales = trm_constant(n->b, &(trm_type){TRM_FLOAT32, 1, {4}}, factors);
  }
  if (!scales) scales = trm_operand(n, 1);
  trm_give_input(n, 1, NULL);
  trm_give_input(n, 2, trm_emit_reshape(n->b, scales, TRM_DIMS(trm_elements(scales))));
  modern_mode(n);
  if (n->is_from_popart) {
    trm_give_attr(n, (trm_attr)TRM_STRING("nearest_mode", "pytorch"));
    return;
  }
  trm_give_attr(n, (trm_attr)TRM_STRING("coordinate_transformation_mode", "asymmetric"));
  trm_give_attr(n, (trm_attr)TRM_STRING("nearest_mode", "opset_10"));
}

static void omit_empty_inputs(trm_node *n) {
  for (int i = 1; i < n->inputs.count; i++)
    if (n->inputs.at[i] && !trm_elements(n->inputs.at[i])) n->inputs.at[i] = NULL;
}

static void split_evenly(trm_node *n) {
  if (!trm_optional_operand(n, 1))
    trm_give_attr(n, (trm_attr)TRM_INT("num_outputs", n->output_count));
}

static void dft_axis(trm_node *n) {
  trm_scalar axis = {.i = trm_take_int(n, "axis", 1)};
  trm_give_input(n, 2, trm_scalar_constant(n->b, TRM_INT64, axis));
}

static void roi_align(trm_node *n) {
  trm_give_attr(n, (trm_attr)TRM_STRING("coordinate_transformation_mode", "output_half_pixel"));
}

static void hamming_window(trm_node *n) {
  trm_give_attr(n, (trm_attr)TRM_FLOAT("alpha", 25.0 / 46));
  trm_give_attr(n, (trm_attr)TRM_FLOAT("beta", 21.0 / 46));
}

static void concat_axis(trm_node *n) { trm_give_attr(n, (trm_attr)TRM_INT("axis", 1)); }

static void selu_constants(trm_node *n) {
  trm_give_attr(n, (trm_attr)TRM_FLOAT("alpha", 1.6732));
  trm_give_attr(n, (trm_attr)TRM_FLOAT("gamma", 1.0507));
}

const trm_rule trm_onnx_rules[] = {
    {"Constant", .adapt = constant, .stands_alone = true},
    {"ConstantOfShape", .adapt = constant_of_shape, .stands_alone = true},
    {"If", .adapt = trm_import_if},
    {"Loop", .adapt = trm_import_loop, .stands_alone = true},
    {"Scan", .adapt = trm_import_scan, .stands_alone = true},
    {"UnpackInt4", .adapt = trm_import_int4, .stands_alone = true},
    {"SimplifiedLayerNormalization", .rename = "RMSNormalization"}, /* From ONNX Runtime. */
    {"Concat", 4, .adapt = concat_axis},
    {"Reshape", 5, .drop = "consumed_inputs", .to_inputs = "shape"},
    {"Selu", 6, .adapt = selu_constants},
    {"Abs Add BatchNormalization Ceil Clip Div Dropout Elu Exp Floor HardSigmoid "
     "InstanceNormalization LeakyRelu Log Max Mean Min Mul Neg PRelu Reciprocal Relu Selu Sigmoid "
     "Sqrt Sub Sum Tanh",
     6, .drop = "consumed_inputs"},
    {"Add Sub Mul Div Pow And Or Xor Equal Greater Less", 7, .adapt = broadcast_at_axis},
    {"Gemm", 7, .drop = "broadcast"},
    {"PRelu", 7, .adapt = slope_per_channel},
    {"RNN GRU LSTM", 7, .drop = "output_sequence"},
    {"BatchNormalization", 7, .drop = "is_test"},
    {"BatchNormalization", .adapt = trm_import_batch_norm},
    {"Slice", 10, .to_inputs = "starts ends axes"},
    {"TopK", 10, .to_inputs = "k"},
    {"Clip", 11, .to_inputs = "min max"},
    {"Pad", 11, .to_inputs = "pads value"},
    {"Scatter", .rename = "ScatterElements"},
    {"Upsample", .rename = "Resize", .adapt = resize_by_scales},
    {"Resize", 11, .adapt = resize_by_scales},
    {"Resize", .adapt = omit_empty_inputs},
    {"Dropout", 12, .adapt = dropout},
    {"Softmax LogSoftmax Hardmax", 13, .adapt = over_trailing_axes},
    {"Squeeze Unsqueeze ReduceSum", 13, .to_inputs = "axes"},
    {"Split", 13, .to_inputs = "split"},
    {"RoiAlign", 16, .adapt = roi_align},
    {"Split", 18, .adapt = split_evenly},
    {"ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd "
     "ReduceSumSquare",
     18, .to_inputs = "axes"},
    {"DFT", 20, .adapt = dft_axis},
    {"GridSample", 20, .adapt = modern_mode},
    {"GroupNormalization", 21, .adapt = group_norm},
    {"HammingWindow", 29, .adapt = hamming_window},
    {0},
};
