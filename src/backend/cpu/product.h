/* Float32 matrix products on register tiles.
 *
 * The left operand is read where it lies, through any view, which is all that a convolution needs.
 * The right one is packed into panels of whole vectors: once if it is static, else in every run. */
#ifndef TRM_BACKEND_CPU_PRODUCT_H
#define TRM_BACKEND_CPU_PRODUCT_H

#include "backend/cpu/cpu.h"
#include "backend/cpu/isa.h"

/* A stack of matrices, as a view of one tensor for each of its three axes. */
typedef struct trm_stack {
  trm_view batch, rows, columns;
} trm_stack;

/* Gives the tensor that `out_stack` is a view of. */
trm_tensor *trm_stack_of(trm_tensor *x, trm_stack *out_stack);

/* A packed stack is [batch][panel][row][width]. The last panel may be narrower. */
typedef struct trm_panels {
  const trm_isa *isa;
  int64_t rows, columns, width, count, padded_columns;
} trm_panels;

/* If a size is symbolic, the rest is filled in by trm_arrange_panels, once it is a number. */
trm_panels trm_panels_for(trm_size rows, trm_size columns);
void trm_arrange_panels(trm_panels *panels);

static inline int64_t trm_panel_width(const trm_panels *panels, int64_t panel) {
  return TRM_MIN(panels->width, panels->padded_columns - panel * panels->width);
}

/* Where a row of a panel starts. */
static inline int64_t trm_panel_offset(const trm_panels *panels, int64_t matrix, int64_t panel,
                                       int64_t row) {
  return (matrix * panels->padded_columns + panel * panels->width) * panels->rows +
         row * trm_panel_width(panels, panel);
}

/* Packs `count` rows, from `row`, of one panel of one matrix. */
void trm_pack_rows(float *out, const trm_panels *panels, const trm_stack *stack, const float *data,
                   int64_t matrix, int64_t panel, int64_t row, int64_t count);
/* Adds an op that packs all of `x`. */
trm_tensor *trm_pack(trm_builder *b, trm_tensor *x, int threads);

/* Adds a head for x [batch,m,k] times y [batch,k,n]. */
trm_tensor *trm_product(trm_builder *b, const trm_program *program, trm_tensor *x, trm_tensor *y,
                        bool y_is_static);

#endif
