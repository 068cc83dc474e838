/* Reading an op's attributes and constant inputs, and writing attributes in place. */
#ifndef TRM_IR_ATTRIBUTE_H
#define TRM_IR_ATTRIBUTE_H

#include "ir/graph.h"

typedef struct trm_ints {
  const int64_t *at; /* NULL if the attribute or input is absent. */
  int count;
} trm_ints;

typedef struct trm_floats {
  const double *at;
  int count;
} trm_floats;

/* NULL if absent. The readers below raise if the attribute has the wrong kind. */
const trm_attr *trm_attr_find(const trm_op *op, const char *name);
const trm_attr *trm_attr_require(const trm_op *op, const char *name);
int64_t trm_attr_int(const trm_op *op, const char *name, int64_t fallback);
double trm_attr_float(const trm_op *op, const char *name, double fallback);
const char *trm_attr_string(const trm_op *op, const char *name, const char *fallback);
trm_ints trm_attr_ints(const trm_op *op, const char *name);
trm_floats trm_attr_floats(const trm_op *op, const char *name);
/* Those fix any symbolic integer. These two leave it. */
trm_ints trm_attr_sizes(const trm_op *op, const char *name);
trm_size trm_attr_symbolic(const trm_op *op, const char *name, trm_size fallback);
/* The position of a string among `choices`, which spaces separate; 0 if it is absent. */
int trm_attr_choice(const trm_op *op, const char *name, const char *choices);

/* The elements of a tensor that must be known while compiling, in scratch memory. `role` names it
 * in the error. A NULL tensor gives an absent list. */
trm_ints trm_known_ints(const trm_tensor *x, const char *role);
trm_floats trm_known_floats(const trm_tensor *x, const char *role);
/* Those two fix any symbolic element. This one leaves it. */
trm_ints trm_known_sizes(const trm_tensor *x, const char *role);

/* Counts a negative axis from the end, and checks the range. */
int trm_axis(int64_t axis, int rank);
/* A bit per axis. Raises on a repeated one. */
unsigned trm_axis_mask(trm_ints axes, int rank);

/* The position of `word` among `words`, which spaces separate, or -1. */
int trm_word_index(const char *words, const char *word);
trm_attr trm_attr_copy(trm_arena *arena, const trm_attr *attr);

typedef struct trm_attrs {
  const trm_attr *at;
  int count;
} trm_attrs;

#define TRM_ATTRS(...)                          \
  ((trm_attrs){(const trm_attr[]){__VA_ARGS__}, \
               (int)(sizeof((const trm_attr[]){__VA_ARGS__}) / sizeof(trm_attr))})
#define TRM_NO_ATTRS ((trm_attrs){0})
#define TRM_INTS(key, n, values) \
  { .name = (key), .kind = TRM_ATTR_INTS, .count = (n), .ints = (values) }
#define TRM_INT(key, value) TRM_INTS(key, 1, ((const int64_t[]){value}))
#define TRM_FLOAT(key, value)                                                                \
  {                                                                                          \
    .name = (key), .kind = TRM_ATTR_FLOATS, .count = 1, .floats = (const double[]) { value } \
  }
#define TRM_STRING(key, value)                                                              \
  {                                                                                         \
    .name = (key), .kind = TRM_ATTR_STRINGS, .count = 1, .strings = (const char *const[]) { \
      value                                                                                 \
    }                                                                                       \
  }
#define TRM_GRAPH(key, graph)                                                                    \
  {                                                                                              \
    .name = (key), .kind = TRM_ATTR_GRAPH, .count = 1, .ints = (const int64_t[]) { (graph)->id } \
  }

/* A rank and its sizes, as two arguments. */
#define TRM_DIMS(...) \
  (int)(sizeof((const int64_t[]){__VA_ARGS__}) / sizeof(int64_t)), (const int64_t[]) { __VA_ARGS__ }

#endif
