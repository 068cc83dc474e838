/* A Fourier transform reads its signals where they lie, and takes two tables. */
#include "ops/primitive/fourier.h"
#include "backend/cpu/cpu.h"
#include "runtime/cpu/fourier.h"

/* Each stage sorts the frequencies by their next digit, from the lowest. */
static trm_tensor *places_of_frequencies(trm_builder *b, int64_t points) {
  int32_t *places = TRM_NEW(trm_scratch(), int32_t, points);
  for (int64_t length = points, unit = 1, radix; length > 1; length /= radix, unit *= radix) {
    radix = trm_radix_of(length);
    for (int64_t k = 0; k < points; k++)
      places[k] += (int32_t)(k / unit % radix * (length / radix));
  }
  return trm_constant(b, &(trm_type){TRM_INT32, 1, {points}}, places);
}

trm_tensor *trm_fast_fourier(trm_builder *b, const trm_op *op, trm_tensor *x) {
  static const trm_op_def def = {"Fourier", .routine = &trm_cpu_fourier_routine};
  const trm_transform *t = op->params;
  const trm_size *dims = x->type.dims;
  trm_cpu_fourier params = {.isa = trm_target_of(b)->isa,
                            .shape = {.length = t->length,
                                      .sign = t->sign,
                                      .given = dims[1],
                                      .given_parts = dims[2],
                                      .wanted = t->elements,
                                      .wanted_parts = t->parts}};
  x = trm_swap_axes(b, trm_reshape(b, x, TRM_DIMS(1, dims[0], dims[1] * dims[2])), 1, 2);
  trm_tensor *turns = trm_with(b, TRM_MUL, trm_iota(b, TRM_INT64, t->length), (double)t->sign);
  trm_tensors inputs = TRM_LIST(trm_stack_of(x, &params.signals),
                                trm_roots_of_unity(b, TRM_FLOAT32, turns, t->length),
                                places_of_frequencies(b, trm_fourier_points(&params.shape)));
  return trm_emit_primitive(b, &def, inputs, &params, sizeof params, &op->outputs.at[0]->type);
}
