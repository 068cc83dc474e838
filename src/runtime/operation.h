/* One piece of an executable's work: a routine, with its parameters and its operands' types. */
#ifndef TRM_RUNTIME_OPERATION_H
#define TRM_RUNTIME_OPERATION_H

#include "base/error.h"
#include "base/source.h"
#include "base/type.h"

typedef struct trm_operation trm_operation;

/* What the runtime offers to effects. */
typedef struct trm_host {
  int replica; /* Among the replicas of all processes. */
  void (*transfer)(struct trm_host *host, int stream, void *data);
  void (*next_seed)(struct trm_host *host, uint32_t out_seed[2]);
  /* This replica's storage for a variable of the source module. Raises if there is none. */
  void *(*variable)(struct trm_host *host, trm_tensor_id id, const trm_type **out_type);
} trm_host;

/* Dense buffers for an operation's inputs and outputs. An output overlaps an input only where
 * its op's `may_overwrite` allows it, and then exactly. */
typedef struct trm_buffers {
  const void *const *in;
  void *const *out;
  trm_host *host; /* NULL while folding constants. */
} trm_buffers;

/* What one run of an operation does, for profiles. */
typedef struct trm_work {
  double flops;
  int64_t bytes;
} trm_work;

typedef struct trm_routine {
  const char *name;
  /* It does not allocate; an effect may raise. NULL if the host cannot run it by itself. */
  void (*run)(const trm_operation *op, const trm_buffers *io);
  /* Optional. Renews what it derives from its sizes and threads, after those have changed. */
  void (*resize)(const trm_operation *op);
  /* Optional. Corrects what is known of its work from its operands alone. */
  void (*measure)(const trm_operation *op, trm_work *work);
  bool runs_if_true; /* It does nothing unless its first input, a bool, is true. */
  /* Optional. The input that it spends its time waiting for, since it reads it once, in order; or
   * -1. */
  int (*streamed_input)(const trm_operation *op);
  bool needs_scratch; /* Its last output is that, and `resize` gives it its size. */
} trm_routine;

struct trm_operation {
  const trm_routine *routine; /* NULL for a branch or a loop. */
  void *params;
  size_t params_bytes; /* Unless the routine has a struct of its own, with addresses in it. */
  int input_count, output_count;
  trm_type **inputs, **outputs; /* Operations that pass a value share its type. */
  const trm_source *source;
  int threads; /* That it may use. They are set before `resize`, and can change as sizes do. */
  void *device_call; /* How a GPU runs it; NULL if the host does. */
  /* For a profile: what it does, and whom for. The first is the one that it counts for. */
  const char *steps;
  const trm_source *const *sources;
  int source_count;
};

/* The type of an input or, counting on, of an output. */
static inline trm_type *trm_operand_type(const trm_operation *op, int index) {
  return index < op->input_count ? op->inputs[index] : op->outputs[index - op->input_count];
}

#endif
