#include "ops/neural/common.h"

#include <inttypes.h>

void trm_require_rank(const trm_tensor *x, const char *role, int least, int most) {
  TRM_REQUIRE(x->type.rank >= least, "%s needs %s%d axes, but is %s", role,
              least == most ? "" : "at least ", least, trm_show(&x->type).text);
  TRM_REQUIRE(x->type.rank <= most, "%s can have %s%d axes, but is %s", role,
              least == most ? "only " : "at most ", most, trm_show(&x->type).text);
}

void trm_require_float(const trm_tensor *x, const char *role) {
  TRM_REQUIRE(trm_is_float(x->type.dtype), "%s must hold floats, but is %s", role,
              trm_show(&x->type).text);
}

void trm_require_integer(const trm_tensor *x, const char *role) {
  TRM_REQUIRE(!trm_is_float(x->type.dtype) && x->type.dtype != TRM_BOOL,
              "%s must hold integers, but is %s", role, trm_show(&x->type).text);
}

void trm_require_shape(const trm_tensor *x, const char *role, int rank, const int64_t *dims) {
  trm_type expected = trm_type_of(x->type.dtype, rank, dims);
  TRM_REQUIRE(trm_shapes_agree(&x->type, &expected), "%s must be %s, but is %s", role,
              trm_show(&expected).text, trm_show(&x->type).text);
}

int64_t trm_attr_size(const trm_op *op, const char *name, int64_t fallback) {
  if (fallback < 1) trm_attr_require(op, name);
  int64_t value = trm_attr_int(op, name, fallback);
  TRM_REQUIRE(value > 0 && value < INT32_MAX,
              "attribute '%s' must be positive and under 2^31, but is %" PRId64, name, value);
  return value;
}

trm_tensor *trm_plus(trm_builder *b, trm_tensor *x, trm_tensor *term) {
  return x && term ? trm_add(b, x, term) : x ? x : term;
}

trm_tensor *trm_times(trm_builder *b, trm_tensor *x, trm_tensor *factor) {
  return x && factor ? trm_mul(b, x, factor) : x ? x : factor;
}

trm_tensor *trm_cast_like(trm_builder *b, trm_tensor *x, const trm_tensor *model) {
  return x ? trm_cast(b, x, model->type.dtype) : NULL;
}

trm_tensor *trm_scaled(trm_builder *b, trm_tensor *x, double factor) {
  return factor == 1 ? x : trm_with(b, TRM_MUL, x, factor);
}

trm_tensor *trm_share_of(trm_builder *b, trm_tensor *x, double total, trm_size count) {
  if (!trm_is_symbolic(count)) return trm_scaled(b, x, total / (double)count);
  trm_tensor *share = trm_with_size(b, TRM_DIV, trm_number(b, TRM_FLOAT64, total), count);
  return trm_mul(b, x, trm_cast_like(b, share, x));
}

trm_tensor *trm_inverse(trm_builder *b, trm_tensor *x) { return trm_div(b, trm_like(b, x, 1), x); }

trm_tensor *trm_root(trm_builder *b, trm_tensor *x, double p) {
  if (p == 1) return x;
  trm_tensor *is_regular = trm_with(b, TRM_NE, x, 0);
  x = trm_only_where(b, is_regular, x, 1);
  x = p == 2 ? trm_unary(b, TRM_SQRT, x) : trm_with(b, TRM_POW, x, 1 / p);
  return trm_only_where(b, is_regular, x, 0);
}

trm_tensor *trm_clamped(trm_builder *b, trm_tensor *x, double low, double high) {
  return trm_with(b, TRM_MINIMUM, trm_with(b, TRM_MAXIMUM, x, low), high);
}

trm_tensor *trm_only_where(trm_builder *b, trm_tensor *condition, trm_tensor *x, double otherwise) {
  return condition ? trm_select(b, condition, x, trm_like(b, x, otherwise)) : x;
}

trm_tensor *trm_laid_along(trm_builder *b, trm_tensor *x, int axis, int rank) {
  TRM_REQUIRE(rank <= TRM_MAX_RANK, "rank %d is over the limit of %d", rank, TRM_MAX_RANK);
  int64_t dims[TRM_MAX_RANK];
  for (int i = 0; i < rank; i++) dims[i] = i == axis ? trm_elements(x) : 1;
  return trm_reshape(b, x, rank, dims);
}

trm_tensor *trm_counting_along(trm_builder *b, trm_dtype dtype, int64_t count, int axis, int rank) {
  return trm_laid_along(b, trm_iota(b, dtype, count), axis, rank);
}

trm_tensor *trm_pick(trm_builder *b, trm_tensor *x, int axis, int64_t index) {
  axis = trm_axis(axis, x->type.rank);
  return trm_squeeze(b, trm_slice(b, x, axis, index, 1, 1), 1U << axis);
}

trm_tensor *trm_pad_axis(trm_builder *b, trm_tensor *x, int axis, int64_t before, int64_t after,
                         double value) {
  int64_t befores[TRM_MAX_RANK] = {0}, afters[TRM_MAX_RANK] = {0};
  axis = trm_axis(axis, x->type.rank);
  befores[axis] = before;
  afters[axis] = after;
  return trm_pad(b, x, befores, afters, trm_like(b, x, value));
}

trm_tensor *trm_table_of(trm_builder *b, const trm_type *type, const double *values) {
  void *data = trm_alloc(trm_scratch(), trm_type_bytes(type), 1);
  for (int64_t i = 0, count = trm_type_elements(type); i < count; i++)
    trm_store(type->dtype, data, i,
              trm_convert((trm_scalar){.f = values[i]}, TRM_FLOAT64, type->dtype));
  return trm_constant(b, type, data);
}

void trm_set_gradient(trm_builder *b, const trm_gradient *g, int i, trm_tensor *dx) {
  if (g->wanted[i] && dx)
    g->dx[i] = trm_cast_like(b, trm_reshape_as(b, dx, &g->x[i]->type), g->x[i]);
}
