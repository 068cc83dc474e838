/* The loop IR. A kernel does the work of several primitives in one walk over a flat domain, and
 * reaches each tensor through a view of that domain. */
#ifndef TRM_BACKEND_FUSION_KERNEL_H
#define TRM_BACKEND_FUSION_KERNEL_H

#include "backend/backend.h"
#include "runtime/cpu/interpreter.h"

typedef struct trm_step {
  trm_step_kind kind;
  trm_dtype dtype;
  trm_fn fn;
  int inputs, in[3]; /* Earlier steps. */
  int phase;         /* How many reductions in a row it waits for. */
  const trm_view *view;
  trm_tensor *tensor; /* What it loads, stores or computes; only while fusing. */
  int operand;        /* Of a load or store: among the op's inputs, then its outputs. */
  int base;           /* Of a store: 1 + the input that the output starts as, or 0. */
  struct trm_run indexed;
  trm_scalar literal;
} trm_step;

extern const trm_op_def trm_head_def;

typedef struct trm_kernel {
  trm_op_def def; /* Each has its own flags. */
  trm_size count;
  TRM_VEC(trm_step) steps;
  /* From the domain to the result of every reduction, or NULL. */
  const trm_view *reduction;
  /* Its store may reach a place twice, along the axes that `reduction` drops. */
  bool is_serial;
  trm_head *head;

  int head_inputs; /* They are the op's first; the head's scratch is the op's last output. */
  TRM_VEC(const trm_source *) sources;

  TRM_VEC(trm_size)
  sizes; /* Those that its code reads, and some literals, from the argument after the last address.
          */
  int64_t cost;         /* Of one element, roughly in cycles. */
  trm_size outer_count; /* Iterations of the outer loop. */
  trm_size equal_parts; /* In which the outer loop divides the domain into ranges, at most. */
  trm_code_fn *code;
  trm_interpretation *interpretation; /* If it has no generated code. */
  bool has_owners;
  bool can_prefetch; /* Whether the code can be called with no tile. */
} trm_kernel;

/* Fills in `def`. Its routine cannot run until a back end gives it another. */
void trm_define_kernel(trm_kernel *kernel, unsigned flags);
/* NULL if the op is no kernel. */
trm_kernel *trm_kernel_of(const trm_op *op);

static inline bool trm_is_access(const trm_step *step) {
  return step->kind == TRM_STEP_LOAD || step->kind == TRM_STEP_STORE;
}

typedef enum trm_schedule {
  TRM_UNROLLED, /* Each lane runs its own short reduction, or there is none. */
  TRM_ROWS,     /* The lanes share one reduction. */
  TRM_COLUMNS,  /* Each lane has an accumulator in memory. */
} trm_schedule;

/* The domain, split into loops so that views have a stride for each. Loop 0 has size 1. */
typedef struct trm_nest {
  int rank, vector;
  trm_size size[TRM_MAX_LOOPS], unit[TRM_MAX_LOOPS];
  uint64_t reduced; /* A bit per loop. */
  trm_size reduced_count;
  trm_schedule schedule;
  bool is_exact; /* Otherwise some view divides the domain in a way of its own. */
} trm_nest;

trm_nest trm_nest_of(const trm_kernel *kernel);
/* Makes two loops of one that is not reduced. The second has `inner` iterations. */
void trm_split_loop(trm_nest *nest, int loop, trm_size inner);
/* False if the view has no stride for each loop. */
bool trm_nest_strides(const trm_nest *nest, const trm_view *view, int64_t *out_strides);
/* For each step, a bit for each loop along which it changes. */
void trm_find_variation(const trm_kernel *kernel, const trm_nest *nest, uint64_t *out_masks);

#endif
