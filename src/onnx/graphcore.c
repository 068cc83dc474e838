/* PopART's dialect: the ai.graphcore ops whose names or forms differ from the table's, and the ops
 * of ONNX that mean something else in a model that PopART wrote. */
#include <ctype.h>
#include <inttypes.h>
#include <string.h>

#include "onnx/import.h"

static void tanh_gelu(trm_node *n) {
  trm_give_attr(n, (trm_attr)TRM_STRING("approximate", "tanh"));
}

static void truncating_mod(trm_node *n) { trm_give_attr(n, (trm_attr)TRM_INT("fmod", 1)); }

static void lower_case_reduction(trm_node *n) {
  char *reduction = trm_copy_string(trm_scratch(), trm_take_string(n, "reduction", NULL));
  if (!reduction) return;
  *reduction = (char)tolower((unsigned char)*reduction);
  trm_give_attr(n, (trm_attr)TRM_STRING("reduction", reduction));
}

static void narrow_indices(trm_node *n) {
  bool gives_values = trm_word_index("TopK Sort ReduceMedian", n->type) >= 0;
  trm_emit_node(n);
  for (int i = gives_values; i < n->outputs.count; i++)
    n->outputs.at[i] = trm_emit_cast(n->b, n->outputs.at[i], TRM_INT32);
}

static void empty_axes_reduce_nothing(trm_node *n) {
  const trm_tensor *axes = trm_optional_operand(n, 1);
  if (axes && !trm_elements(axes)) trm_give_attr(n, (trm_attr)TRM_INT("noop_with_empty_axes", 1));
}

static void whole_ties(trm_node *n) { trm_give_attr(n, (trm_attr)TRM_INT("whole_ties", 1)); }

/* Of an odd amount to crop for `output_shape`, PopART takes the larger half at the other end. */
static void mirror_cropping(trm_node *n) {
  const trm_onnx_attr *shape = trm_take_attr(n, "output_shape");
  if (!shape) return;
  trm_onnx_attr kept = *shape;
  if (!kept.plain.count) return;
  TRM_PUSH(trm_scratch(), n->attrs, kept);
  bool is_upper = !strcmp(trm_take_string(n, "auto_pad", ""), "SAME_UPPER");
  trm_give_attr(n, (trm_attr)TRM_STRING("auto_pad", is_upper ? "SAME_LOWER" : "SAME_UPPER"));
}

static void drop_only_in_training(trm_node *n) {
  if (n->import->options.training) return;
  trm_take_attr(n, "ratio");
  trm_give_attr(n, (trm_attr)TRM_FLOAT("ratio", 0));
}

/* A third input lends the result its shape, which may lack axes of size 1. */
static void dynamic_slice(trm_node *n) {
  const trm_tensor *like = trm_optional_operand(n, 2);
  if (n->inputs.count == 3) n->inputs.count = 2;
  trm_emit_node(n);
  if (like && n->outputs.count)
    n->outputs.at[0] = trm_emit_reshape(n->b, n->outputs.at[0], like->type.rank, like->type.dims);
}

static void rename_attr(trm_node *n, const char *from, const char *to) {
  const trm_onnx_attr *attr = trm_take_attr(n, from);
  if (!attr) return;
  TRM_PUSH(trm_scratch(), n->attrs, *attr);
  n->attrs.at[n->attrs.count - 1].plain.name = to;
}

/* Sets a string attribute from the number of an enumerator. */
static void give_choice(trm_node *n, const char *name, int64_t number, const char *const *choices,
                        int count) {
  TRM_REQUIRE(number >= 0 && number < count, "'%s' cannot be %" PRId64, name, number);
  trm_give_attr(n, (trm_attr)TRM_STRING(name, choices[number]));
}

static void print_tensor(trm_node *n) {
  static const char *const formats[] = {"auto", "fixed", "scientific", "none"};
  static const char *const names[][2] = {{"summariseThreshold", "summarise_threshold"},
                                         {"edgeItems", "edge_items"},
                                         {"maxLineWidth", "max_line_width"},
                                         {"openBracket", "open_bracket"},
                                         {"closeBracket", "close_bracket"}};
  for (int i = 0; i < TRM_COUNT(names); i++) rename_attr(n, names[i][0], names[i][1]);
  give_choice(n, "float_format", trm_take_int(n, "floatFormat", 0), formats, TRM_COUNT(formats));
  const char *title = trm_take_string(n, "title", "");
  trm_give_attr(n, (trm_attr)TRM_STRING("title", *title ? title : trm_operand(n, 0)->name));
}

static void init(trm_node *n) { rename_attr(n, "data_type", "dtype"); }

static void collective(trm_node *n) {
  static const char *const operators[] = {"add", "mean", "mul",        "min",  "max",
                                          "and", "or",   "square_add", "local"};
  enum { ALL, CONSECUTIVE, ORTHOGONAL, NONE };
  trm_ints op = trm_onnx_hint(n->stored, "__collectiveOperator");
  trm_ints group = trm_onnx_hint(n->stored, "__collectiveCommGroup");
  if (op.count && strcmp(n->type, "ReplicatedAllGather") != 0)
    give_choice(n, "op", op.at[0], operators, TRM_COUNT(operators));
  /* While a model is being built the number of replicas is not known, but its groups are. */
  int replicas = TRM_MAX(n->import->options.replicas, 1);
  int64_t kind = group.count == 2 ? group.at[0] : ALL;
  int64_t size = kind == ALL || replicas == 1 ? replicas : kind == NONE ? 1 : group.at[1];
  TRM_REQUIRE(kind >= ALL && kind <= NONE, "there is no kind of group %" PRId64, kind);
  TRM_REQUIRE(size > 0 && replicas % size == 0, "%d replicas do not divide into groups of %" PRId64,
              replicas, size);
  int64_t *groups = TRM_NEW(trm_scratch(), int64_t, replicas);
  for (int i = 0; i < replicas; i++)
    groups[i] = kind == ORTHOGONAL ? i % (replicas / size) : i / size;
  trm_give_attr(n, (trm_attr)TRM_INTS("groups", replicas, groups));
}

static void copy_to_variable(trm_node *n) {
  trm_tensor *target = trm_operand(n, 0);
  TRM_REQUIRE(!trm_is_known(target), "cannot update '%s', which is a constant", target->name);
  trm_finish_node(n, TRM_LIST(trm_emit_assign(n, target, trm_operand(n, 1))));
}

/* (image * scale - offsets) * scales, with a fourth channel of zeros. */
static void normalise_image(trm_node *n) {
  trm_builder *b = n->b;
  trm_tensor *x = trm_operand(n, 0), *offsets = trm_operand(n, 1), *scales = trm_operand(n, 2);
  trm_dtype dtype = offsets->type.dtype;
  TRM_REQUIRE(x->type.rank && trm_size_eq(x->type.dims[x->type.rank - 1], 3),
              "the image must have 3 channels on its last axis, but is %s",
              trm_show(&x->type).text);
  trm_tensor *scale = trm_number(b, dtype, trm_take_float(n, "scale", 1));
  x = trm_emit_binary(b, "Mul", trm_emit_cast(b, x, dtype), scale);
  x = trm_emit_binary(b, "Mul", trm_emit_binary(b, "Sub", x, offsets), scales);
  trm_tensor *pads = trm_int_vector(b, TRM_DIMS(0, 1)), *axes = trm_int_vector(b, TRM_DIMS(-1));
  trm_finish_node(n, TRM_LIST(trm_emit(b, "Pad", TRM_LIST(x, pads, NULL, axes), TRM_NO_ATTRS)));
}

const trm_rule trm_graphcore_rules[] = {
    {"Call", .adapt = trm_import_call},
    {"PackedDataBlock", .adapt = trm_import_packed_block, .stands_alone = true},
    {"CopyVarUpdate", .adapt = copy_to_variable, .stands_alone = true},
    {"NormalizeImage", .adapt = normalise_image, .stands_alone = true},
    {"BatchNormalization", .adapt = trm_import_batch_norm},
    {"Gelu", .adapt = tanh_gelu},
    {"GeluErf", .rename = "Gelu"},
    {"NearbyInt", .rename = "Round"},
    {"Fmod", .rename = "Mod", .adapt = truncating_mod},
    {"Remainder", .rename = "Mod"},
    {"Nop TensorRemap", .drop = "remap_type", .rename = "Identity"},
    {"LSTM", .rename = "PopartLSTM"},
    {"Reshape", .to_inputs = "shape"},
    {"Slice", .to_inputs = "starts ends axes"},
    {"DynamicSlice DynamicUpdate DynamicAdd DynamicZero", .drop = "noOverlap"},
    {"DynamicSlice", .adapt = dynamic_slice},
    {"ShapedDropout", .adapt = drop_only_in_training},
    {"Init", .drop = "init_type batch_axis", .adapt = init},
    {"PrintTensor", .adapt = print_tensor},
    {"Ctc IdentityLoss L1 Nll ScatterReduce", .adapt = lower_case_reduction},
    {"Ctc", .drop = "enableReducedClassesInLabel"},
    {"ScatterReduce", .drop = "enable_index_broadcast"},
    {"ReplicatedAllReduce ReplicatedReduceScatter ReplicatedAllGather", .adapt = collective},
    {"ReduceMedian", .to_inputs = "axes", .adapt = empty_axes_reduce_nothing},
    {"Sort", .drop = "stable"},
    {"Bucketize ReduceMedian Sort", .adapt = narrow_indices},
    {0},
};

const trm_rule trm_popart_rules[] = {
    {"ArgMax ArgMin TopK", .adapt = narrow_indices},
    {"ConvTranspose", .adapt = mirror_cropping},
    {"Max Min ReduceMax ReduceMin", .adapt = whole_ties},
    {"ReduceSum", 13, .adapt = empty_axes_reduce_nothing},
    {"ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd "
     "ReduceSumSquare",
     18, .adapt = empty_axes_reduce_nothing},
    {0},
};
