#include "onnx/microsoft/words.h"

#include <string.h>

#include "ir/sizes.h"

trm_tensor *trm_emit_transpose(trm_builder *b, trm_tensor *x, int rank, const int64_t *order) {
  return trm_emit(b, "Transpose", TRM_LIST(x),
                  TRM_ATTRS({"perm", TRM_ATTR_INTS, rank, .ints = order}));
}

trm_tensor *trm_emit_slice(trm_builder *b, trm_tensor *x, int axis, trm_size start, trm_size end) {
  return trm_emit(b, "Slice",
                  TRM_LIST(x, trm_int_vector(b, 1, &start), trm_int_vector(b, 1, &end),
                           trm_int_vector(b, TRM_DIMS(axis))),
                  TRM_NO_ATTRS);
}

trm_tensor *trm_emit_expand(trm_builder *b, trm_tensor *x, int rank, const trm_size *dims) {
  return trm_emit_binary(b, "Expand", x, trm_int_vector(b, rank, dims));
}

trm_tensor *trm_emit_pad(trm_builder *b, trm_tensor *x, int axis, trm_size length) {
  trm_size pads[2 * TRM_MAX_RANK] = {0};
  pads[x->type.rank + axis] = trm_size_sub(length, x->type.dims[axis]);
  return pads[x->type.rank + axis]
             ? trm_emit_binary(b, "Pad", x, trm_int_vector(b, 2 * x->type.rank, pads))
             : x;
}

trm_tensor *trm_emit_count(trm_builder *b, trm_size count) {
  return trm_emit(b, "Range",
                  TRM_LIST(trm_number(b, TRM_INT32, 0), trm_size_scalar(b, TRM_INT32, count),
                           trm_number(b, TRM_INT32, 1)),
                  TRM_NO_ATTRS);
}

trm_tensor *trm_emit_sum(trm_builder *b, trm_tensor *x, trm_tensor *y) {
  return x && y ? trm_emit_binary(b, "Add", x, y) : x ? x : y;
}

trm_tensor *trm_emit_scaled(trm_builder *b, trm_tensor *x, double factor) {
  return factor == 1 ? x : trm_emit_binary(b, "Mul", x, trm_number(b, x->type.dtype, factor));
}

trm_tensor *trm_emit_widened(trm_builder *b, trm_tensor *x) {
  return x && trm_is_narrow(x->type.dtype) ? trm_emit_cast(b, x, TRM_FLOAT32) : x;
}

trm_tensor *trm_ranked_operand(const trm_node *n, int index, const char *role, int least,
                               int most) {
  trm_tensor *x = trm_optional_operand(n, index);
  TRM_REQUIRE(x, "input '%s' is missing", role);
  TRM_REQUIRE(x->type.rank >= least && x->type.rank <= most,
              "input '%s' cannot be %s: its rank must be from %d to %d", role,
              trm_show(&x->type).text, least, most);
  return x;
}

int64_t trm_take_count(trm_node *n, const char *name) {
  int64_t count = trm_take_int(n, name, 0);
  TRM_REQUIRE(count > 0 && count <= INT32_MAX, "needs a positive attribute '%s'", name);
  return count;
}

void trm_refuse_inputs(const trm_node *n, int first, const char *names) {
  for (int index = first; index < n->inputs.count; index++) {
    int length = (int)strcspn(names, " ");
    TRM_REQUIRE(length, "takes at most %d inputs, but has %d", index, n->inputs.count);
    if (n->inputs.at[index])
      trm_raise(TRM_UNSUPPORTED, "input '%.*s' is not implemented", length, names);
    names += length + (names[length] == ' ');
  }
}

void trm_refuse_output(const trm_node *n, int index, const char *name) {
  if (index < n->output_count && *n->stored->outputs.at[index])
    trm_raise(TRM_UNSUPPORTED, "output '%s' is not implemented", name);
}

void trm_refuse_setting(trm_node *n, const char *name, int64_t usual) {
  int64_t value = trm_take_int(n, name, usual);
  if (value != usual)
    trm_raise(TRM_UNSUPPORTED, "attribute '%s' is %" PRId64 ", but only %" PRId64 " is implemented",
              name, value, usual);
}
