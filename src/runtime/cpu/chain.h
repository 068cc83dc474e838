/* Kernels that run part by part: one thread takes a part through all of them. */
#ifndef TRM_RUNTIME_CPU_CHAIN_H
#define TRM_RUNTIME_CPU_CHAIN_H

#include "runtime/cpu/kernel.h"

enum { TRM_MOST_LINKS = 8, TRM_NO_BLOCK = -1 };

/* A place in a thread's scratch for an output of a link: a part of a value, or a head's scratch. */
typedef struct trm_block {
  int link, output;
  size_t offset, step; /* Kernels address a whole tensor, so scratch slides back with each part. */
} trm_block;

/* Where a link finds an operand: in a block, or else in an operand of the chain. */
typedef struct trm_port {
  int block, operand;
} trm_port;

/* The scratch of all threads is the chain's last output. */
typedef struct trm_chain_params {
  int count, threads, block_count;
  int64_t parts;
  size_t scratch_bytes;
  trm_block *blocks;
  trm_operation *links[TRM_MOST_LINKS];
  const trm_port *ports[TRM_MOST_LINKS];
} trm_chain_params;

extern const trm_routine trm_chain_routine;

#endif
