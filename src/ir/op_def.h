/* What defines an op.
 *
 * A composite op has `expand`, which checks its operands and writes it with other ops. That one
 * function is its shape rule (run on a scratch graph), its lowering and, unless it has a
 * `gradient`, what autodiff differentiates. A primitive has `evaluate` instead. */
#ifndef TRM_IR_OP_DEF_H
#define TRM_IR_OP_DEF_H

#include "ir/attribute.h"

typedef struct trm_builder trm_builder;
struct trm_formulas;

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
  /* Its inner values are large, so its gradient computes them again from the first input. */
  TRM_OP_RECOMPUTES = 1 << 13,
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

/* What the runtime offers to effects. */
typedef struct trm_host {
  int replica; /* Among the replicas of all processes. */
  void (*transfer)(struct trm_host *host, const trm_op *op, void *data);
  void (*next_seed)(struct trm_host *host, uint32_t out_seed[2]);
  /* This replica's storage for a variable of the source module. Raises if there is none. */
  void *(*variable)(struct trm_host *host, trm_tensor_id id, const trm_type **out_type);
} trm_host;

/* Dense buffers for a primitive's inputs and outputs. An output overlaps an input only where
 * `may_overwrite` allows it, and then exactly. */
typedef struct trm_buffers {
  const void *const *in;
  void *const *out;
  trm_host *host; /* NULL while folding constants. */
} trm_buffers;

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
  /* Primitives: the reference result. It does not allocate; an effect may raise. */
  void (*evaluate)(const trm_op *op, const trm_buffers *io);
  /* Primitives: the result, where the operands are given as sizes, or false. See ir/sizes.h. */
  bool (*fold_sizes)(const trm_op *op, const trm_size *const *in, trm_size *out);
  /* Primitives: renews what they derive from their sizes, after those have changed. */
  void (*resize)(const trm_op *op);
  /* Primitives that have sizes outside their parameters: binds those. */
  void (*bind_sizes)(const trm_op *op, struct trm_formulas *formulas);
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

/* Each src/ops/NAME.c is a family, and defines `const trm_op_def trm_NAME_ops[]`, ending in {0}.
 * The build gathers them. NULL if there is no such op. */
const trm_op_def *trm_op_def_find(const char *name);

#endif
