/* A kernel, as an executable has it: generated code, and how to find the memory that it works on.
 */
#ifndef TRM_RUNTIME_KERNEL_H
#define TRM_RUNTIME_KERNEL_H

#include "runtime/operation.h"

enum { TRM_MAX_ARGUMENTS = 96, TRM_MAX_LOOPS = 48 };

typedef enum trm_step_kind {
  TRM_STEP_LITERAL,
  TRM_STEP_POSITION, /* Where the view points. */
  TRM_STEP_TILE,     /* The result of the kernel's head. */
  TRM_STEP_LOAD,     /* in: an index, if it gathers. */
  TRM_STEP_APPLY,    /* in: the operands of `fn`. */
  TRM_STEP_REDUCE,   /* in: what `fn` combines. */
  TRM_STEP_STORE,    /* in: the value that `fn` combines into memory; an index, if it scatters. */
} trm_step_kind;

/* Generated code. It runs `count` iterations of the outer loop. After a head these are rows of the
 * head's result, of which `tile` holds some columns. With no tile, it fetches what it will
 * read and write there into the cache. */
typedef void trm_code_fn(void *const *arguments, int64_t first, int64_t count, const float *tile,
                         int64_t tile_stride, int64_t column, int64_t columns);

/* One run of a head. With no `code`, the result goes to `arguments[0]` as it is. */
typedef struct trm_head_call {
  const struct trm_head *head;
  const void *const *in;
  char *scratch;
  trm_code_fn *code;
  void *const *arguments;
  bool prefetches;
} trm_head_call;

typedef struct trm_head_kind {
  const char *name;
  size_t bytes; /* Of the struct that starts with the trm_head. */
  /* Chooses its blocks, tasks and scratch for the sizes that it has now, which are numbers. */
  void (*arrange)(struct trm_head *head, int threads);
  void (*run)(const void *call, int64_t task, int thread);
  /* Optional. Makes some of the rows, on the calling thread. */
  void (*run_rows)(const trm_head_call *call, int64_t first, int64_t end);
} trm_head_kind;

/* A head is a precompiled routine that makes a float32 or int32 matrix tile by tile, so that
 * generated code can finish each tile while it is in the cache. The parameters of a trm_head_def
 * start with this.
 */
typedef struct trm_head {
  const trm_head_kind *kind;
  int64_t columns, tasks, threads;
  size_t scratch_bytes; /* For each thread. */
  double flops;
  int64_t tile_columns; /* Optional: how many columns every tile has. */
  int64_t streams_b;    /* Whether its second input is streamed, as trm_routine says. */
} trm_head;

/* A load or a store of the code. */
typedef struct trm_access {
  int operand; /* Among the inputs, then the outputs. */
  int base;    /* 1 + the input that this output starts as, or 0. */
  int64_t offset, element_bytes;
} trm_access;

typedef struct trm_kernel_params {
  trm_access *accesses;
  int access_count, size_count;
  int64_t *sizes; /* Those that the code reads, from the argument after the last address. */
  int64_t count;  /* Of its domain. */
  int arithmetic; /* Steps for each element. */
  trm_head *head;
  int head_inputs; /* They are the first. The head's scratch is the last output. */

  /* On the CPU. */
  trm_code_fn *code;
  const struct trm_interpretation *interpretation; /* If the code is trm_interpret_kernel. */
  int64_t cost;                                    /* Of one element, roughly in cycles. */
  int64_t outer_count, grain; /* Iterations of the outer loop: in all, and for one task. */
  bool has_owners; /* The outer loop is over classes of a scatter's indices. Each task reads them
                      all. */
  bool can_prefetch, prefetches; /* Whether the code can be called with no tile, and that pays. */
} trm_kernel_params;

/* It has no `run`: a device launches the code. */
extern const trm_routine trm_kernel_routine;
void trm_measure_kernel(const trm_operation *op, trm_work *work);

/* Gives the address of each load and store. An output that starts as an input is first copied from
 * it, unless they share their memory. */
typedef void trm_copy_fn(void *context, void *to, const void *from, size_t bytes);
void trm_kernel_arguments(const trm_operation *op, const trm_buffers *io, trm_copy_fn *copy,
                          void *context, void **out_arguments);

#endif
