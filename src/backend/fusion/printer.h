/* Printing a kernel's steps as C, inside loops that a back end opens. Step i is the variable vi,
 * its accumulator is ai and its memory is pi. Loop i counts with ii. */
#ifndef TRM_BACKEND_FUSION_PRINTER_H
#define TRM_BACKEND_FUSION_PRINTER_H

#include <inttypes.h>

#include "backend/fusion/expression.h"
#include "backend/fusion/kernel.h"

#define FORMAT(...) trm_format(trm_scratch(), __VA_ARGS__)
#define LINE(...) trm_print_line(p, FORMAT(__VA_ARGS__))
#define OPEN(...) trm_open_block(p, FORMAT(__VA_ARGS__))

typedef struct trm_printer {
  trm_text *text;
  trm_kernel *kernel;
  const trm_step *steps;
  int step_count;
  trm_nest nest;
  uint64_t *varies;
  int *defined_at; /* The depth of the block that holds the step's variable, or 0. */
  int *indexed_at; /* The same for the index of a gather or a scatter. */
  bool *is_saved;  /* In the array si, for later phases. */
  int depth, phase;
  const char *partial, *total; /* The subscript of an accumulator, while it sums and afterwards. */
  /* If above 1, the CPU shares out a scatter's indices among so many values of `lane`. */
  int64_t owners;
  int64_t chunk;
  int jammed; /* If not 0, a loop whose iterations the CPU does side by side, in its vector loop. */
  trm_arena *arena;           /* For the kernel's `sizes`. NULL if it cannot be given any. */
  const char *start, *length; /* Of the CPU's vector loop. */
} trm_printer;

/* Opens the function's block, and names its `arguments`. */
trm_printer trm_start_printing(trm_text *text, trm_kernel *kernel);

void trm_print_line(trm_printer *p, const char *code);
void trm_open_block(trm_printer *p, const char *header);
void trm_close_to(trm_printer *p, int depth);
/* A literal, or the variable zi that holds the kernel's size i. */
const char *trm_c_size(const trm_printer *p, trm_size size);
/* Where a view points, without its offset. */
const char *trm_position(const trm_printer *p, const trm_view *view);
/* Declares here the values that are known by now and do not change along `loops`. */
void trm_print_invariants(trm_printer *p, uint64_t loops);
/* The step's variable, which it declares if the block has none. */
const char *trm_value(trm_printer *p, int index);
bool trm_is_full(const trm_printer *p, int index);
bool trm_accumulates(const trm_printer *p, int index);
const char *trm_combined(const trm_step *step, const char *old, const char *new);
/* All loads come first, since an output may be in the buffer of an input. */
void trm_print_stores(trm_printer *p, bool inside);
/* Prints the work of this phase for one element, and closes the blocks above `depth`. */
void trm_print_element(trm_printer *p, int depth);
bool trm_phase_has_work(const trm_printer *p);

#endif
