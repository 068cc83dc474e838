/* Computing only some rows of an op's result. transform/narrow.h says when that is done. */
#ifndef TRM_OPS_NEURAL_SELECTION_H
#define TRM_OPS_NEURAL_SELECTION_H

#include "ops/primitive/primitives.h"

/* `count` of `length` rows: those that `indices` name, or else those from `start` on. */
typedef struct trm_selection {
  trm_size length, start, count;
  trm_tensor *indices;
} trm_selection;

/* A selection along the middle axis of a tensor that is taken as [outer,length,inner]. That axis
 * may be a part of one of the tensor's own, or span several. */
typedef struct trm_rows {
  const trm_selection *selection;
  trm_size inner;
} trm_rows;

/* The fewest axes that hold the rows, first to last. */
typedef struct trm_axis_range {
  int first, last;
} trm_axis_range;
trm_axis_range trm_axes_of_rows(const trm_type *type, trm_rows rows);
/* The first of those axes takes what is left of all, and the others get size 1. */
trm_type trm_type_of_rows(const trm_type *type, trm_rows rows);
/* Reads the selected rows if they are neighbours, and else as many from the front. */
trm_view trm_view_of_rows(const trm_type *type, trm_rows rows);
trm_tensor *trm_take_rows(trm_builder *b, trm_tensor *x, trm_rows rows);

/* What `operand_axis` gives, in place of an axis. */
enum {
  TRM_SAME_FOR_ALL = -1, /* Every position along the result's axis reads the whole operand. */
  TRM_MIXED = -2,        /* Those positions are not computed apart. */
};

/* An op that computes the positions along some axes of its first result apart from each other. */
typedef struct trm_row_rule {
  /* The axis of an operand that goes with this axis of the result. */
  int (*operand_axis)(const trm_op *op, int axis, int operand);
  /* For an op that treats each position in its own way: makes the rows from the operands' rows. */
  trm_tensor *(*emit)(trm_builder *b, const trm_op *op, trm_tensors operands, trm_rows rows);
  bool multiplies_matrices;
} trm_row_rule;

/* The `operand_axis` of an operand that broadcasts to the result. */
int trm_broadcast_axis(const trm_op *op, int axis, int operand);

#endif
