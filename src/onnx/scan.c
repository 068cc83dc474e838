/* Scan: slices along any axis, in either direction. */
#include <inttypes.h>

#include "onnx/import.h"

/* The axis along which an input is cut, or an output stacked. */
typedef struct {
  int64_t axis;
  bool is_reversed;
} direction;

static direction *take_directions(trm_node *n, const char *axes_name, const char *reversed_name,
                                  int count) {
  trm_ints axes = trm_take_ints(n, axes_name), reversed = trm_take_ints(n, reversed_name);
  TRM_REQUIRE(!axes.at || axes.count == count, "'%s' must have %d entries", axes_name, count);
  TRM_REQUIRE(!reversed.at || reversed.count == count, "'%s' must have %d entries", reversed_name,
              count);
  direction *directions = TRM_NEW(trm_scratch(), direction, count);
  for (int i = 0; i < count; i++)
    directions[i] = (direction){axes.at ? axes.at[i] : 0, reversed.at && reversed.at[i]};
  return directions;
}

/* Moves the direction's axis to the front, or back from there. */
static trm_tensor *orient(trm_builder *b, trm_tensor *x, direction d, bool to_front) {
  int rank = x->type.rank, axis = trm_axis(d.axis, rank);
  if (d.is_reversed) {
    trm_tensor *back = trm_int_vector(b, TRM_DIMS(-1)),
               *end = trm_int_vector(b, TRM_DIMS(INT64_MIN));
    trm_tensor *axes = trm_int_vector(b, TRM_DIMS(to_front ? axis : 0));
    x = trm_emit(b, "Slice", TRM_LIST(x, back, end, axes, back), TRM_NO_ATTRS);
  }
  int64_t order[TRM_MAX_RANK];
  for (int i = 0; i < rank; i++) {
    int from = i ? i - (i <= axis) : axis;
    order[to_front ? i : from] = to_front ? from : i;
  }
  return axis ? trm_emit(b, "Transpose", TRM_LIST(x), TRM_ATTRS(TRM_INTS("perm", rank, order))) : x;
}

typedef struct {
  const trm_onnx_graph *body;
  int state_count;
  const direction *in, *out;
} scan;

/* In PopART a slice keeps the scanned axis, with size 1, unless the body declares another shape. */
static trm_tensor *with_scanned_axis(trm_builder *b, trm_tensor *rows, int axis,
                                     const trm_type *declared) {
  int64_t dims[TRM_MAX_RANK + 1] = {rows->type.dims[0]};
  int rank = declared->rank < 0 ? rows->type.rank : declared->rank;
  for (int i = 0; i < rank; i++)
    dims[i + 1] = declared->rank >= 0 ? declared->dims[i]
                  : i == axis         ? 1
                                      : rows->type.dims[i + (i < axis)];
  return trm_emit_reshape(b, rows, rank + 1, dims);
}

/* And its slices of an output are joined along an axis that they have, not along a new one. */
static trm_tensor *concatenate_rows(trm_builder *b, trm_tensor *rows, direction d) {
  if (rows->type.rank == 1) return orient(b, rows, d, false);
  d.axis = trm_axis(d.axis, rows->type.rank - 1);
  trm_tensor *y = orient(b, rows, d, false);
  int64_t dims[TRM_MAX_RANK];
  for (int i = 0; i + 1 < rows->type.rank; i++)
    dims[i] = trm_size_mul(rows->type.dims[i + 1], i == d.axis ? rows->type.dims[0] : 1);
  return trm_emit_reshape(b, y, rows->type.rank - 1, dims);
}

static trm_tensors scan_over(trm_node *n, const scan *s, trm_tensors operands) {
  trm_tensors states = {operands.at, s->state_count, 0}, scanned = {0};
  for (int i = s->state_count; i < operands.count; i++) {
    direction d = s->in[i - s->state_count];
    trm_tensor *x = orient(n->b, operands.at[i], d, true);
    if (n->is_from_popart && i < s->body->inputs.count)
      x = with_scanned_axis(n->b, x, trm_axis(d.axis, x->type.rank),
                            &s->body->inputs.at[i].value.type);
    TRM_PUSH(trm_scratch(), scanned, x);
    TRM_REQUIRE(trm_size_eq(x->type.dims[0], scanned.at[0]->type.dims[0]),
                "scans inputs of lengths %" PRId64 " and %" PRId64,
                trm_hint(scanned.at[0]->type.dims[0]), trm_hint(x->type.dims[0]));
  }
  trm_tensors outputs = trm_import_rows(n, s->body, states, scanned);
  for (int i = s->state_count; i < outputs.count; i++) {
    direction d = s->out[i - s->state_count];
    outputs.at[i] = n->is_from_popart ? concatenate_rows(n->b, outputs.at[i], d)
                                      : orient(n->b, outputs.at[i], d, false);
  }
  return outputs;
}

/* In opset 8, every operand has a batch axis in front. */
static trm_tensors scan_each(trm_node *n, const scan *s, trm_tensors operands) {
  if (trm_optional_operand(n, 0)) trm_raise(TRM_UNSUPPORTED, "'sequence_lens' is not supported");
  int64_t batch = trm_size_fix(operands.at[0]->type.dims[0]);
  trm_tensors *rows = TRM_NEW(trm_scratch(), trm_tensors, s->body->outputs.count);
  for (int64_t i = 0; i < batch; i++) {
    trm_tensors row = trm_tensors_new(operands.count);
    for (int j = 0; j < row.count; j++) {
      TRM_REQUIRE(trm_size_eq(operands.at[j]->type.dims[0], batch),
                  "its inputs differ in batch size");
      row.at[j] =
          trm_emit_binary(n->b, "Gather", operands.at[j], trm_number(n->b, TRM_INT64, (double)i));
    }
    row = scan_over(n, s, row);
    for (int j = 0; j < row.count; j++) TRM_PUSH(trm_scratch(), rows[j], row.at[j]);
  }
  trm_tensors outputs = trm_tensors_new(s->body->outputs.count);
  for (int j = 0; j < outputs.count; j++) outputs.at[j] = trm_emit_stack(n->b, rows[j]);
  return outputs;
}

void trm_import_scan(trm_node *n) {
  bool is_batched = n->scope->opset < 9;
  trm_tensors operands = trm_operands_from(n, is_batched);
  int64_t scanned = trm_take_int(n, "num_scan_inputs", 0);
  TRM_REQUIRE(scanned > 0 && scanned <= operands.count, "cannot scan %" PRId64 " of its %d inputs",
              scanned, operands.count);
  scan s = {trm_take_graph(n, "body"), operands.count - (int)scanned};
  s.in = take_directions(n, "scan_input_axes", is_batched ? "directions" : "scan_input_directions",
                         (int)scanned);
  s.out = take_directions(n, "scan_output_axes", "scan_output_directions",
                          TRM_MAX(s.body->outputs.count - s.state_count, 0));
  trm_finish_node(n, (is_batched ? scan_each : scan_over)(n, &s, operands));
}
