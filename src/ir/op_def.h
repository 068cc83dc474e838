/* What defines an op.
 *
 * A composite op has `expand`, which checks its operands and writes it with other ops. That one
 * function is its shape rule (run on a scratch graph), its lowering and, unless it has a
 * `gradient`, what autodiff differentiates. A primitive has a `routine` instead. */
#ifndef TRM_IR_OP_DEF_H
#define TRM_IR_OP_DEF_H

#include "ir/attribute.h"
#include "runtime/operation.h"

typedef struct trm_builder trm_builder;
struct trm_exporter;

enum {
  TRM_VARIADIC = 1 << 20,
  /* `expand` may always write this many outputs, however few were asked for. */
  TRM_SPARE_OUTPUTS = 8,
};

enum trm_op_flag {
  /* Only rearranges its first input (all inputs, if variadic), so in place it is an alias. */
  TRM_OP_VIEW = 1 << 0,
  /* Each output element depends on the same element of the broadcast inputs alone. */
  TRM_OP_ELEMENTWISE = 1 << 1,
  /* `expand` sees narrow floats as float32, and float32 outputs are rounded once, to the type of
   * the first narrow input; unless the first float input is not narrow. */
  TRM_OP_WIDENS = 1 << 2,
  /* Is never dropped, merged, folded or reordered against another effect. */
  TRM_OP_EFFECT = 1 << 3,
  /* Its last possible input is an optional uint32[2] seed; read it with trm_seed. */
  TRM_OP_RANDOM = 1 << 4,
  /* Passes no gradient, by design. */
  TRM_OP_STOPS_GRADIENT = 1 << 5,
  /* Makes or passes on infinities and NaNs on purpose: floating-point checks skip it. */
  TRM_OP_UNCHECKED = 1 << 6,
  /* An ordered comparison: a NaN operand is an invalid operation. */
  TRM_OP_COMPARES = 1 << 7,
  /* An infinite result is a division by zero, not an overflow, if an operand is zero... */
  TRM_OP_POLE_AT_ZERO = 1 << 8,
  /* ...or has magnitude one... */
  TRM_OP_POLE_AT_ONE = 1 << 9,
  /* ...or is zero or negative. */
  TRM_OP_POLE_UP_TO_ZERO = 1 << 12,
  /* A primitive that is never merged with its like, folded or hoisted. */
  TRM_OP_OPAQUE = 1 << 10,
  /* An effect that can end the run, if its first input is true. Such a run changes no variable. */
  TRM_OP_MAY_STOP = 1 << 11,
  /* An effect that does nothing but raise, as its one input says. See ops/primitive/range.h. */
  TRM_OP_CHECKS = 1 << 14,
  /* A primitive whose result is its first input with a part changed; it is cheap in place. */
  TRM_OP_UPDATES = 1 << 20,
  /* `expand` and `gradient` take symbolic sizes, as those of all elementwise ops do. Any other
   * op's operands get their sizes fixed, by guards. */
  TRM_OP_SYMBOLIC = 1 << 15,
};

/* The operands of a gradient rule, as tensors of the graph being built. */
typedef struct trm_gradient {
  trm_tensor **x;  /* The op's inputs. */
  trm_tensor **y;  /* Its outputs. */
  trm_tensor **dy; /* Their gradients; NULL for none, but at least one is there. */
  const bool *wanted;
  trm_tensor *
      *dx; /* The rule sets each wanted one, with its input's type, or leaves NULL for zero. */
} trm_gradient;

struct trm_op_def {
  const char *name;
  int min_inputs, max_inputs;
  /* Names between spaces. Any other attribute is refused, so none is silently ignored. */
  const char *attributes;
  unsigned flags;
  /* Sets `out[0..op->outputs.count)`. It reads the count, but not the tensors, of the outputs. */
  void (*expand)(trm_builder *b, const trm_op *op, trm_tensor **out);
  void (*gradient)(trm_builder *b, const trm_op *op, const trm_gradient *g);
  /* Tells apart definitions that share a function. */
  int variant;
  /* Optional: how some rows of its result are computed alone. See ops/neural/selection.h. */
  const struct trm_row_rule *rows;
  /* Primitives: what runs them, in an executable and for folding. */
  const trm_routine *routine;
  /* Primitives: the result, where the operands are given as sizes, or false. See ir/sizes.h. */
  bool (*fold_sizes)(const trm_op *op, const trm_size *const *in, trm_size *out);
  /* Primitives that hold addresses, or more than their parameters: sets those of the operation.
   * See compile/export.h. */
  void (*export)(struct trm_exporter *exporter, const trm_op *op, trm_operation *out);
  /* Primitives: appends the parameters. */
  void (*print)(trm_text *text, const trm_op *op);
  /* Ops with subgraphs: checks the op and gives the type of each output. */
  void (*infer)(const trm_op *op, trm_type *out);
  /* Primitives: whether an output may be written over an input of the same size. */
  bool (*may_overwrite)(const trm_op *op, int output, int input);
  /* Primitives that their parameters do not define: appends bytes that do, or returns false. */
  bool (*identify)(trm_text *bytes, const trm_op *op);
};

static inline bool trm_takes_symbols(const trm_op_def *def) {
  return !def->expand || def->flags & (TRM_OP_SYMBOLIC | TRM_OP_ELEMENTWISE);
}

/* A primitive as its routine takes it, in scratch memory. It borrows the op's types. */
trm_operation *trm_as_operation(const trm_op *op);
/* Runs it while compiling. */
void trm_evaluate(const trm_op *op, const trm_buffers *io);

/* Each src/ops/NAME.c is a family, and defines `const trm_op_def trm_NAME_ops[]`, ending in {0}.
 * The build gathers them. NULL if there is no such op. */
const trm_op_def *trm_op_def_find(const char *name);

#endif
