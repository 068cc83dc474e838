/* ai.graphcore's PackedDataBlock: runs a graph on sequences that lie end to end in a tensor.
 *
 * The inputs are (data, offsets, lengths) for each argument, then the result's offsets and lengths.
 */
#include <inttypes.h>

#include "onnx/import.h"

static trm_tensor *as_column(trm_builder *b, trm_tensor *x, int64_t sequences) {
  TRM_REQUIRE(trm_elements(x) == sequences, "has %" PRId64 " sequences, but '%s' is %s", sequences,
              x->name, trm_show(&x->type).text);
  return trm_emit_reshape(b, trm_emit_cast(b, x, TRM_INT64), TRM_DIMS(sequences, 1));
}

static void check_up_to(trm_builder *b, trm_tensor *x, int64_t most, const char *role) {
  trm_emit_many(b, "CheckRange", TRM_LIST(x),
                TRM_ATTRS(TRM_INT("low", 0), TRM_INT("high", most), TRM_STRING("role", role)), 0);
}

/* [sequences, width]: the packed row of each position, or `rows` past the end of its sequence. */
static trm_tensor *packed_rows(trm_builder *b, trm_tensor *const *layout, int64_t sequences,
                               int64_t width, int64_t rows) {
  trm_tensors range = TRM_LIST(trm_number(b, TRM_INT64, 0), trm_number(b, TRM_INT64, (double)width),
                               trm_number(b, TRM_INT64, 1));
  trm_tensor *steps = trm_emit(b, "Range", range, TRM_NO_ATTRS);
  trm_tensor *starts = as_column(b, layout[0], sequences),
             *lengths = as_column(b, layout[1], sequences);
  trm_tensor *row = trm_emit_binary(b, "Add", starts, steps);
  trm_tensor *is_inside = trm_emit_binary(b, "Less", steps, lengths);
  check_up_to(b, lengths, width, "length");
  trm_tensors used = TRM_LIST(is_inside, row, trm_number(b, TRM_INT64, 0));
  if (rows) check_up_to(b, trm_emit(b, "Where", used, TRM_NO_ATTRS), rows - 1, "row");
  return trm_emit(b, "Where", TRM_LIST(is_inside, row, trm_number(b, TRM_INT64, (double)rows)),
                  TRM_NO_ATTRS);
}

/* The shape of `type` with its first `replaced` axes replaced by one. */
static trm_type with_rows(const trm_type *type, int replaced, int64_t rows) {
  int64_t dims[TRM_MAX_RANK] = {rows};
  for (int i = replaced; i < type->rank; i++) dims[1 + i - replaced] = type->dims[i];
  return trm_type_of(type->dtype, 1 + type->rank - replaced, dims);
}

/* `y` is [calls, batch, width, ...]. Padding lands in a spare last row, which is then cut off. */
static trm_tensor *pack(trm_builder *b, trm_tensor *y, trm_tensor *const *layout, int64_t sequences,
                        int64_t rows) {
  TRM_REQUIRE(y->type.rank >= 3 && y->type.dims[0] * y->type.dims[1] == sequences,
              "its callback must give a batch of sequences");
  int64_t width = y->type.dims[2];
  trm_type flat = with_rows(&y->type, 3, sequences * width),
           result = with_rows(&y->type, 3, rows + 1);
  trm_tensor *at = trm_emit_reshape(b, packed_rows(b, layout, sequences, width, rows),
                                    TRM_DIMS(sequences * width, 1));
  trm_tensors operands =
      TRM_LIST(trm_emit_zeros(b, &result), at, trm_emit_reshape(b, y, flat.rank, flat.dims));
  trm_tensor *padded = trm_emit(b, "ScatterND", operands, TRM_NO_ATTRS);
  return trm_emit(
      b, "Slice",
      TRM_LIST(padded, trm_int_vector(b, TRM_DIMS(0)), trm_int_vector(b, TRM_DIMS(rows))),
      TRM_NO_ATTRS);
}

void trm_import_packed_block(trm_node *n) {
  trm_builder *b = n->b;
  trm_tensors operands = trm_operands_from(n, 0);
  trm_ints widths = trm_take_ints(n, "maxSequenceLengths");
  int64_t rows = trm_take_int(n, "resultSize", -1), batch = trm_take_int(n, "callbackBatchSize", 1);
  TRM_REQUIRE(widths.count && operands.count == 3 * widths.count + 2,
              "needs data, offsets and lengths for each of its %d maxSequenceLengths, then the "
              "result's offsets and lengths",
              widths.count);
  TRM_REQUIRE(rows >= 0 && rows < TRM_MAX_ELEMENTS, "'resultSize' cannot be %" PRId64, rows);
  int64_t sequences = trm_elements(operands.at[1]);
  TRM_REQUIRE(batch > 0 && sequences % batch == 0,
              "%" PRId64 " sequences do not divide into batches of %" PRId64, sequences, batch);
  trm_tensors batches = trm_tensors_new(widths.count);
  trm_tensor *const *argument = operands.at;
  for (int i = 0; i < widths.count; i++, argument += 3) {
    trm_tensor *at =
        packed_rows(b, argument + 1, sequences, widths.at[i], argument[0]->type.dims[0]);
    at = trm_emit_reshape(b, at, TRM_DIMS(sequences / batch, batch, at->type.dims[1]));
    batches.at[i] =
        trm_emit(b, "Gather", TRM_LIST(argument[0], at), TRM_ATTRS(TRM_INT("zero_OOR", 1)));
  }
  trm_tensors outputs = trm_import_rows(n, trm_take_graph(n, "callback"), TRM_NO_TENSORS, batches);
  TRM_REQUIRE(outputs.count == 1, "its callback must have one output, not %d", outputs.count);
  trm_finish_node(n, TRM_LIST(pack(b, outputs.at[0], argument, sequences, rows)));
}
