#include "ir/attribute.h"

#include <inttypes.h>
#include <string.h>

const trm_attr *trm_attr_find(const trm_op *op, const char *name) {
  for (int i = 0; i < op->attr_count; i++)
    if (!strcmp(op->attrs[i].name, name)) return &op->attrs[i];
  return NULL;
}

const trm_attr *trm_attr_require(const trm_op *op, const char *name) {
  const trm_attr *attr = trm_attr_find(op, name);
  TRM_REQUIRE(attr, "attribute '%s' is required", name);
  return attr;
}

trm_ints trm_attr_sizes(const trm_op *op, const char *name) {
  static const int64_t none = 0;
  const trm_attr *attr = trm_attr_find(op, name);
  if (!attr) return (trm_ints){0};
  if (!attr->count) return (trm_ints){&none, 0};
  TRM_REQUIRE(attr->kind == TRM_ATTR_INTS, "attribute '%s' must hold integers", name);
  return (trm_ints){attr->ints, attr->count};
}

trm_ints trm_attr_ints(const trm_op *op, const char *name) {
  trm_ints sizes = trm_attr_sizes(op, name);
  if (!trm_holds_symbols(sizes.at, (size_t)sizes.count * sizeof *sizes.at)) return sizes;
  int64_t *fixed = TRM_NEW(trm_scratch(), int64_t, sizes.count);
  for (int i = 0; i < sizes.count; i++) fixed[i] = trm_size_fix(sizes.at[i]);
  return (trm_ints){fixed, sizes.count};
}

trm_floats trm_attr_floats(const trm_op *op, const char *name) {
  const trm_attr *attr = trm_attr_find(op, name);
  if (!attr) return (trm_floats){0};
  if (attr->count && attr->kind == TRM_ATTR_FLOATS) return (trm_floats){attr->floats, attr->count};
  TRM_REQUIRE(!attr->count || attr->kind == TRM_ATTR_INTS, "attribute '%s' must hold numbers",
              name);
  double *values = TRM_NEW(trm_scratch(), double, attr->count);
  for (int i = 0; i < attr->count; i++) values[i] = (double)trm_size_fix(attr->ints[i]);
  return (trm_floats){values, attr->count};
}

trm_size trm_attr_symbolic(const trm_op *op, const char *name, trm_size fallback) {
  trm_ints values = trm_attr_sizes(op, name);
  if (!values.at) return fallback;
  TRM_REQUIRE(values.count == 1, "attribute '%s' must be one integer, not %d", name, values.count);
  return values.at[0];
}

int64_t trm_attr_int(const trm_op *op, const char *name, int64_t fallback) {
  return trm_attr_find(op, name) ? trm_size_fix(trm_attr_symbolic(op, name, 0)) : fallback;
}

double trm_attr_float(const trm_op *op, const char *name, double fallback) {
  trm_floats values = trm_attr_floats(op, name);
  if (!values.at) return fallback;
  TRM_REQUIRE(values.count == 1, "attribute '%s' must be one number, not %d", name, values.count);
  return values.at[0];
}

const char *trm_attr_string(const trm_op *op, const char *name, const char *fallback) {
  const trm_attr *attr = trm_attr_find(op, name);
  if (!attr) return fallback;
  TRM_REQUIRE(attr->kind == TRM_ATTR_STRINGS && attr->count == 1,
              "attribute '%s' must be one string", name);
  return attr->strings[0];
}

int trm_word_index(const char *words, const char *word) {
  size_t wanted = strlen(word);
  for (int index = 0; words && *words; index++) {
    size_t length = strcspn(words, " ");
    if (length == wanted && !memcmp(words, word, length)) return index;
    words += length + (words[length] == ' ');
  }
  return -1;
}

int trm_attr_choice(const trm_op *op, const char *name, const char *choices) {
  const char *value = trm_attr_string(op, name, NULL);
  int index = value ? trm_word_index(choices, value) : 0;
  TRM_REQUIRE(index >= 0, "attribute '%s' is '%s', but must be one of: %s", name, value, choices);
  return index;
}

static trm_scalar *known(const trm_tensor *x, const char *role, trm_dtype as) {
  if (!x->data && !x->sizes && trm_elements(x)) {
    trm_note_needed(x);
    trm_raise(TRM_UNSUPPORTED, "'%s' must be known when compiling, but depends on data", role);
  }
  TRM_REQUIRE(trm_elements(x) <= INT32_MAX, "'%s' is too long: %s", role, trm_show(&x->type).text);
  trm_scalar *values = TRM_NEW(trm_scratch(), trm_scalar, trm_elements(x));
  for (int64_t i = 0; i < trm_elements(x); i++) {
    trm_scalar value = x->sizes ? (trm_scalar){.i = trm_size_fix(x->sizes[i])}
                                : trm_load(x->type.dtype, x->data, i);
    values[i] = trm_convert(value, x->sizes ? TRM_INT64 : x->type.dtype, as);
  }
  return values;
}

trm_ints trm_known_sizes(const trm_tensor *x, const char *role) {
  if (!x) return (trm_ints){0};
  int count = (int)trm_hint(trm_elements(x));
  trm_size *sizes =
      x->sizes ? TRM_NEW(trm_scratch(), trm_size, count) : &known(x, role, TRM_INT64)->i;
  for (int i = 0; i < count; i++) {
    if (x->sizes)
      sizes[i] = trm_size_settled(x->sizes[i]);
    else if (trm_is_symbolic(sizes[i]))
      sizes[i] = INT64_MAX; /* A user's number that looks like a handle is as far out of range. */
  }
  return (trm_ints){sizes, count};
}

trm_ints trm_known_ints(const trm_tensor *x, const char *role) {
  return x ? (trm_ints){&known(x, role, TRM_INT64)->i, (int)trm_elements(x)} : (trm_ints){0};
}

trm_floats trm_known_floats(const trm_tensor *x, const char *role) {
  return x ? (trm_floats){&known(x, role, TRM_FLOAT64)->f, (int)trm_elements(x)} : (trm_floats){0};
}

int trm_axis(int64_t axis, int rank) {
  TRM_REQUIRE(axis >= -rank && axis < rank, "axis %" PRId64 " is out of range for rank %d", axis,
              rank);
  return (int)(axis < 0 ? axis + rank : axis);
}

unsigned trm_axis_mask(trm_ints axes, int rank) {
  TRM_REQUIRE(rank <= TRM_MAX_RANK, "rank %d is over the limit of %d", rank, TRM_MAX_RANK);
  unsigned mask = 0;
  for (int i = 0; i < axes.count; i++) {
    unsigned bit = 1U << trm_axis(axes.at[i], rank);
    TRM_REQUIRE(!(mask & bit), "axis %" PRId64 " is given twice", axes.at[i]);
    mask |= bit;
  }
  return mask;
}

trm_attr trm_attr_copy(trm_arena *arena, const trm_attr *attr) {
  trm_attr copy = {trm_copy_string(arena, attr->name), attr->kind, attr->count, NULL, NULL, NULL};
  if (attr->kind == TRM_ATTR_FLOATS) {
    copy.floats = trm_copy(arena, attr->floats, (size_t)attr->count * sizeof(double));
  } else if (attr->kind == TRM_ATTR_STRINGS) {
    const char **strings = TRM_NEW(arena, const char *, attr->count);
    for (int i = 0; i < attr->count; i++) strings[i] = trm_copy_string(arena, attr->strings[i]);
    copy.strings = strings;
  } else {
    copy.ints = trm_copy(arena, attr->ints, (size_t)attr->count * sizeof(int64_t));
  }
  return copy;
}
