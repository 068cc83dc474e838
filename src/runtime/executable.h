/* What compiling leaves: a place for every value, and a flat list of launches.
 *
 * It is plain data. It points at the runtime's routines, at generated code and at constants, and at
 * nothing of the compiler's. Each size in it is a number, which its formulas write anew. */
#ifndef TRM_RUNTIME_EXECUTABLE_H
#define TRM_RUNTIME_EXECUTABLE_H

#include <tremula/session.h>

#include "base/formulas.h"
#include "runtime/operation.h"

/* Each replica has a table of base addresses. After these come one for each variable, then those
 * for shadows, for preparations and for memory that the host lends. */
enum trm_base { TRM_BASE_ZERO, TRM_BASE_WORK, TRM_BASE_VARIABLES };

typedef struct trm_ref {
  int base;
  uintptr_t offset;
} trm_ref;

typedef enum trm_launch_kind {
  TRM_LAUNCH_EVALUATE,    /* The op, on `refs`: its inputs, then its outputs. */
  TRM_LAUNCH_COLLECTIVE,  /* The same, once all replicas are there. */
  TRM_LAUNCH_COPY,        /* `amount` bytes from the first ref to the second. */
  TRM_LAUNCH_LOAD,        /* Points `slot` at the op's next transfer, or loads that to the ref. */
  TRM_LAUNCH_LEND,        /* Points `slot` at where the op will store, or else at the ref. */
  TRM_LAUNCH_JUMP,        /* To `target`. */
  TRM_LAUNCH_JUMP_UNLESS, /* To `target`, if the bool at the ref is false. */
  TRM_LAUNCH_START_COUNT, /* Sets counter `slot` to `amount`. */
  TRM_LAUNCH_COUNT_DOWN,  /* To `target` if counter `slot` is zero; else lowers it. */
  TRM_LAUNCH_MEET, /* Replicas wait for each other after an iteration of an outermost loop. */
} trm_launch_kind;

typedef struct trm_launch {
  trm_launch_kind kind;
  int slot, target, ref_count, position;
  bool writes_variable;
  bool is_pure; /* It only computes: it cannot raise, jump or call the host. */
  int64_t amount;
  trm_operation *op; /* NULL for a copy. */
  trm_ref *refs;
  /* If this launch streams an input: the next that does, and which input. */
  const struct trm_launch *next_stream;
  int next_streamed_input;
} trm_launch;

/* If a run can stop, it writes each variable's new value to a shadow, and adopts them at its end.
 */
typedef struct trm_shadow {
  int base, variable;
} trm_shadow;

/* Memory that is needed from one position to another, both included. */
typedef struct trm_allocation {
  size_t bytes, offset;
  int start, end;
} trm_allocation;

/* If the executable checks memory, each working span ends in so many bytes that nothing may write.
 */
enum { TRM_GUARD_BYTES = 64 };

typedef struct trm_planned {
  trm_allocation span;
  const trm_type *type;     /* That fills it. */
  const trm_source *source; /* Of the first value in it, or NULL. */
} trm_planned;

/* Launches that need not run every time: once if they read no variable, and otherwise again after
 * one of those has changed. */
typedef struct trm_preparation {
  int first, end;
  int base;             /* Of the results that runs read. */
  size_t bytes, offset; /* Their size, and their place if all preparations share one block. */
  TRM_VEC(int) sources; /* The variables that it reads. */
  const char *recipe;   /* See compile/recipe.h. NULL if its results cannot be shared. */
  size_t recipe_length;
} trm_preparation;

/* A ref whose offset can change with the sizes. */
typedef struct trm_placement {
  trm_ref *ref;
  int buffer; /* Among the executable's `working`, or -1 if the ref has a base of its own. */
  trm_size offset;
  uintptr_t start; /* In that base. */
} trm_placement;

typedef struct trm_constant_bytes {
  const void *data;
  size_t bytes;
} trm_constant_bytes;

typedef struct trm_variable {
  trm_tensor_id id; /* In the source module. They rise. */
  const char *name;
  trm_type type;
  const void *first_value; /* NULL for zeros. */
  bool is_written;
  bool is_prepared; /* A preparation reads it. */
  bool is_volatile; /* It can change unannounced. */
} trm_variable;

typedef struct trm_executable {
  const char *backend;
  int threads;
  bool checks_memory; /* See runtime/guards.h. */
  TRM_VEC(trm_stream_info) streams;
  TRM_VEC(trm_variable) variables;
  trm_formulas *formulas; /* NULL if the module was given no sizes. */
  TRM_VEC(trm_launch) launches;
  TRM_VEC(trm_preparation) preparations;
  int prepare_count; /* Their launches, which are the first. */
  /* If it runs in two passes: the position between them, and the first launch of the second. */
  int pause, backward_start;

  bool is_random;
  int base_count, counter_count, most_refs;
  TRM_VEC(trm_shadow) shadows;
  TRM_VEC(trm_planned) working;
  TRM_VEC(trm_placement) placements;
  TRM_VEC(trm_constant_bytes) constants; /* What the refs with TRM_BASE_ZERO point into. */

  size_t working_bytes, prepared_bytes;
} trm_executable;

/* Renews all that follows from its sizes and these threads, from a launch on, and places the
 * working buffers. */
void trm_arrange(trm_executable *executable, int first_launch, int threads);

/* Gives each an offset, so that two which are needed at once never overlap. Returns the total. */
size_t trm_assign_offsets(trm_allocation **spans, int count);

#endif
