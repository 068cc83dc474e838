/* Small words that the neural-network families share. */
#ifndef TRM_OPS_NEURAL_COMMON_H
#define TRM_OPS_NEURAL_COMMON_H

#include "ops/primitive/range.h"

/* The mask of the axes from `first` to the last of `rank`. */
static inline unsigned trm_axes_from(int first, int rank) { return (1U << rank) - (1U << first); }

/* An axis that an attribute names. */
static inline int trm_axis_of(const trm_op *op, const trm_tensor *x, int64_t fallback) {
  return trm_axis(trm_attr_int(op, "axis", fallback), x->type.rank);
}

/* `role` names `x` in the error. */
void trm_require_rank(const trm_tensor *x, const char *role, int least, int most);
void trm_require_float(const trm_tensor *x, const char *role);
void trm_require_integer(const trm_tensor *x, const char *role);
void trm_require_shape(const trm_tensor *x, const char *role, int rank, const int64_t *dims);
/* An integer attribute that must be in [1, 2^31). */
int64_t trm_attr_size(const trm_op *op, const char *name, int64_t fallback);

/* In these two, a NULL operand is left out. */
trm_tensor *trm_plus(trm_builder *b, trm_tensor *x, trm_tensor *term);
trm_tensor *trm_times(trm_builder *b, trm_tensor *x, trm_tensor *factor);
/* `x` in the element type of `model`; NULL stays NULL. */
trm_tensor *trm_cast_like(trm_builder *b, trm_tensor *x, const trm_tensor *model);

/* Adds no op for a factor of one. */
trm_tensor *trm_scaled(trm_builder *b, trm_tensor *x, double factor);
/* `x` times `total / count`. */
trm_tensor *trm_share_of(trm_builder *b, trm_tensor *x, double total, trm_size count);
trm_tensor *trm_inverse(trm_builder *b, trm_tensor *x);
/* The `p`th root. Its gradient at zero is zero, not infinite. */
trm_tensor *trm_root(trm_builder *b, trm_tensor *x, double p);
trm_tensor *trm_clamped(trm_builder *b, trm_tensor *x, double low, double high);
/* `x` where `condition` holds or is NULL, and `otherwise` elsewhere. */
trm_tensor *trm_only_where(trm_builder *b, trm_tensor *condition, trm_tensor *x, double otherwise);
/* A tensor of rank `rank` with the elements of `x` along `axis`. */
trm_tensor *trm_laid_along(trm_builder *b, trm_tensor *x, int axis, int rank);
/* The same for 0, 1, 2... */
trm_tensor *trm_counting_along(trm_builder *b, trm_dtype dtype, int64_t count, int axis, int rank);
/* Position `index` of `axis`, which is dropped. */
trm_tensor *trm_pick(trm_builder *b, trm_tensor *x, int axis, int64_t index);
trm_tensor *trm_pad_axis(trm_builder *b, trm_tensor *x, int axis, int64_t before, int64_t after,
                         double value);
/* A constant of `type`, rounded from `values`. */
trm_tensor *trm_table_of(trm_builder *b, const trm_type *type, const double *values);

/* log(sum(exp(x))) over `axes`, for an `x` whose maximum there is zero. */
trm_tensor *trm_log_normaliser(trm_builder *b, trm_tensor *x, unsigned axes);

/* Sets the gradient of input `i`, if wanted, from one with as many elements. */
void trm_set_gradient(trm_builder *b, const trm_gradient *g, int i, trm_tensor *dx);

#endif
