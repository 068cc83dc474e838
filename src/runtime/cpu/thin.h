/* A product of a few rows by a large matrix, which is read where it lies. Packing it in every run
 * would take longer than the product, and a packed copy would double its memory. */
#ifndef TRM_RUNTIME_CPU_THIN_H
#define TRM_RUNTIME_CPU_THIN_H

#include "runtime/cpu/isa.h"
#include "runtime/cpu/kernel.h"

/* The head for a [rows,depth] times b [depth,columns], whose result is [parts,rows,columns]. Where
 * the columns of `b` are contiguous, tasks take parts of the depth, to read in the order of memory.
 */
typedef struct trm_thin_head {
  trm_head head;
  trm_thin_fn *const *multiply; /* Among the routines of an instruction set. */
  int64_t rows, depth, parts, part_depth;
  int64_t a_offset, a_stride; /* Between rows. */
  int64_t b_offset, b_depth_stride, b_column_stride, b_bytes;
  int64_t task_columns;
} trm_thin_head;

extern const trm_head_kind trm_thin_kind;

/* Fills in the rest, given the operands. */
void trm_plan_thin_product(trm_thin_head *p, const trm_isa *isa, int64_t columns,
                           trm_float_format format);

#endif
