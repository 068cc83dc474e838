/* Kernels that run part by part: one thread takes a part through all of them, in its cache.
 *
 * Each link's work is a number of rows. A part is a range of the last link's rows, and of every
 * other link it takes the rows that make what those read. So a convolution's halo comes with it. */
#ifndef TRM_RUNTIME_CPU_CHAIN_H
#define TRM_RUNTIME_CPU_CHAIN_H

#include "base/view.h"
#include "runtime/cpu/kernel.h"

enum { TRM_MOST_LINKS = 8, TRM_MOST_CHAIN_VALUES = 32 };
/* A link's operand is one of the chain's values, or one of these. */
enum { TRM_FROM_OUTSIDE = -1, TRM_HEAD_SCRATCH = -2 };

typedef struct trm_port {
  int value, operand; /* The second is among the chain's inputs, if it comes from outside. */
} trm_port;

typedef struct trm_link {
  trm_operation *op;
  const trm_port *ports;
  trm_size rows;
  int64_t least_rows; /* With fewer in a part, a product would spend its time reading weights. */
} trm_link;

/* A result of a link. Unless it is an output of the chain, it never exists as a whole. */
typedef struct trm_chain_value {
  int64_t link, output; /* The second is among the chain's, or else -1. */
  trm_size elements;
  int64_t element_bytes, is_read; /* By a later link. */
  trm_operation *border;          /* Optional: fills what the link does not write... */
  int64_t filling;                /* ...with this input of the chain. */
  size_t offset;                  /* In scratch. */
} trm_chain_value;

/* How a link reads or writes a value: each row has so many consecutive elements of the view. */
typedef struct trm_flow {
  int64_t link, value, is_store;
  trm_size row_elements;
  trm_view view;
} trm_flow;

/* Scratch is the chain's last output. */
typedef struct trm_chain {
  trm_link *links;
  trm_chain_value *values;
  trm_flow *flows; /* By link, its stores before its loads. */
  int64_t link_count, value_count, flow_count;
  /* From trm_divide_chain. With no parts, the links run one after the other, on whole values. */
  int64_t parts, part_rows;
  size_t head_offset, thread_bytes;
} trm_chain;

/* What a part takes. A value's window holds all of it that the part reads or writes. */
typedef struct trm_chain_part {
  trm_interval rows[TRM_MOST_LINKS], windows[TRM_MOST_CHAIN_VALUES];
} trm_chain_part;

/* If the thread has just done the part before, given as `last`, it does no row again. */
void trm_find_part(const trm_chain *chain, int64_t part, const trm_chain_part *last,
                   trm_chain_part *out);
/* Chooses the parts, and gives the longest window of each value. Its sizes must be numbers. */
void trm_divide_chain(trm_chain *chain, int threads, int64_t out_windows[TRM_MOST_CHAIN_VALUES]);

extern const trm_routine trm_chain_routine;

#endif
