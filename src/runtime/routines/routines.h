/* The primitives' own routines, and their parameters. Most are plain loops that define a result,
 * for the reference back end and for folding. ops/primitive/primitives.h says what each computes.
 */
#ifndef TRM_RUNTIME_ROUTINES_ROUTINES_H
#define TRM_RUNTIME_ROUTINES_ROUTINES_H

#include "base/functions.h"
#include "base/view.h"
#include "runtime/operation.h"

/* A View's parameters are a trm_view, and those of Sizes are its elements. */
extern const trm_routine trm_view_routine, trm_iota_routine, trm_copy_routine, trm_sizes_routine;
void trm_store_sizes(const trm_type *type, void *out, const trm_size *sizes);

extern const trm_routine trm_map_routine;
typedef struct trm_map_params {
  int64_t fn;
} trm_map_params;

extern const trm_routine trm_place_routine;
typedef struct trm_place_params {
  int64_t fn;
  trm_view view;
} trm_place_params;

extern const trm_routine trm_pad_routine;
typedef struct trm_pad_params {
  trm_size before[TRM_MAX_RANK];
} trm_pad_params;

extern const trm_routine trm_concat_routine, trm_scan_routine, trm_gather_routine,
    trm_scatter_routine;
typedef struct trm_axis_params {
  int64_t axis;
  int64_t fn;
} trm_axis_params;

/* Along the last axis. The result has the indices of as many ranks as it has room for. */
extern const trm_routine trm_sort_routine;
typedef struct trm_sort_params {
  int64_t is_descending;
  trm_size first_rank;
} trm_sort_params;

/* A tensor seen as three axes: those before one axis, that axis, and those after it. */
typedef struct trm_lines {
  trm_size outer, length, inner;
} trm_lines;
trm_lines trm_lines_along(const trm_type *type, int64_t axis);

/* Where in the result of a Pad or a Concat one of its operands lies. */
trm_view trm_placed_view(const trm_operation *op, int operand);

/* Border(value), or Border() for memory that its operands will cover. */
extern const trm_routine trm_border_routine;
typedef struct {
  int64_t before[TRM_MAX_RANK], inside[TRM_MAX_RANK];
  int64_t depth; /* Later axes have no border. */

} trm_border_params;
/* Does the part of its work that lies among some elements of `out`. */
void trm_fill_border(const trm_operation *op, const void *value, void *out, trm_interval elements);

extern const trm_routine trm_reduce_routine;
typedef struct trm_reduce_params {
  int64_t axes;
  int64_t fn;
} trm_reduce_params;

extern const trm_routine trm_matmul_routine, trm_conv_routine, trm_conv_input_gradient_routine,
    trm_conv_weight_gradient_routine;
enum { TRM_MAX_SPATIAL = 4 };
/* Entries past the spatial rank are zero. Padding may be negative. */
typedef struct trm_conv_params {
  int64_t groups;
  int64_t strides[TRM_MAX_SPATIAL], dilations[TRM_MAX_SPATIAL];
  trm_size before[TRM_MAX_SPATIAL], after[TRM_MAX_SPATIAL];
} trm_conv_params;

extern const trm_routine trm_host_load_routine, trm_host_store_routine, trm_pause_routine;
typedef struct trm_stream_params {
  int64_t stream; /* Its index in the session; -1 until the graph is lowered. */
  char name[];
} trm_stream_params;

static inline int trm_stream_of(const trm_operation *op) {
  return (int)((const trm_stream_params *)op->params)->stream;
}

extern const trm_routine trm_next_seed_routine, trm_replica_index_routine, trm_abort_routine;
/* Their parameter is the id of a variable. */
extern const trm_routine trm_remote_load_routine, trm_remote_store_routine;

extern const trm_routine trm_collective_routine;
typedef struct trm_collective_params {
  int64_t fn; /* SET gathers. */
  int64_t replicas;
  int64_t group[]; /* Replicas with equal entries form a group. */
} trm_collective_params;

extern const trm_routine trm_print_routine;
enum { TRM_MOST_PRINTED_DIGITS = 40 };
typedef struct {
  int64_t threshold, edge_items, line_width, digits, format;
  int64_t separator, open, close;
  char title[];
} trm_print_params;

/* Trap(suspicious, result, operands...). For a comparison the result is its first operand. */
extern const trm_routine trm_trap_routine;
enum { TRM_FIRST_TRAP_OPERAND = 2 };
typedef struct trm_trap_params {
  /* Of the user's op: see trm_op_flag. */
  int64_t is_elementwise, compares, has_pole_at_zero, has_pole_at_one, has_pole_up_to_zero;
  /* What each input stands for. Reading it through a view saves putting it in order. */
  struct trm_reading {
    trm_type type;
    trm_view view;
  } inputs[];
} trm_trap_params;

#endif
