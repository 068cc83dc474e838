/* Matrix products on register tiles.
 *
 * The left operand is read where it lies, through any view, which is all that a convolution needs.
 * The right one is packed into panels of whole vectors: once if it is static, else in every run.
 * It keeps its type there: 16-bit floats, or 8-bit or 4-bit codes in words. */
#ifndef TRM_RUNTIME_CPU_PRODUCT_H
#define TRM_RUNTIME_CPU_PRODUCT_H

#include "base/view.h"
#include "runtime/cpu/isa.h"
#include "runtime/cpu/kernel.h"

/* A stack of matrices, as a view of one tensor for each of its three axes. */
typedef struct trm_stack {
  trm_view batch, rows, columns;
} trm_stack;

/* A packed stack is [batch][panel][row][width]. The last panel may be narrower. */
typedef struct trm_panels {
  const trm_isa *isa;
  int64_t rows, columns, width, count, padded_columns;
  int64_t lanes, unit; /* As the instruction set that it was compiled for has them. */
  int64_t format;      /* A trm_float_format: that of what is packed. Words move as float32 does. */
} trm_panels;

/* Fills in what follows from its rows and columns. */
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

/* Packs `count` rows, from `row`, of one panel of one matrix, as float32. */
void trm_pack_rows(float *out, const trm_panels *panels, const trm_stack *stack, const void *data,
                   int64_t matrix, int64_t panel, int64_t row, int64_t count);

/* Whether one matrix of `b` stays in the level 2 cache. */
static inline bool trm_is_small(const trm_panels *panels) {
  return panels->rows * panels->padded_columns <= trm_floats_in_eighths(3);
}

/* How many tiles share some rows. A tile fetches at most a cache line a step, so where `b` comes
 * from memory, more and shorter tiles may be needed to fetch all of it ahead. */
static inline int64_t trm_tiles_for(const trm_tiles *routines, int64_t rows, int64_t width,
                                    bool streams_b) {
  enum { FEWEST_ROWS = 4 };
  int64_t tiles = trm_ceil_div(rows, routines->rows(width));
  while (streams_b && rows >= FEWEST_ROWS * (tiles + 1) &&
         routines->prefetch_step(width, tiles) == TRM_CACHE_LINE)
    tiles++;
  return tiles;
}

/* Pack(x) packs a whole stack, in its own format. */
extern const trm_routine trm_pack_routine;
typedef struct {
  trm_panels panels;
  trm_stack stack;
} trm_pack_params;

/* The inputs of a product's head. It has as many as its types need. */
enum {
  TRM_PRODUCT_A,
  TRM_PRODUCT_B,
  TRM_PRODUCT_IS_SMALL = 2, /* With `small_tiles`: a bool that says whether they apply. */
  TRM_PRODUCT_SCALES = 2,   /* The rest are for codes in blocks: see trm_tile_job. */
  TRM_PRODUCT_BIASES,
  TRM_PRODUCT_A_SCALES,
  TRM_PRODUCT_A_SUMS,
};

/* The types of a product's operands. */
typedef struct trm_product_types {
  const trm_tiles *tiles, *small_tiles;
  int64_t a_bytes;     /* Of an element. */
  int64_t steps_a_row; /* Along the depth, in one row of a panel. */
  int64_t group_width; /* If not zero, `a` is the first group's: see trm_tile_job. */
  /* For a `b` of codes with scales. `decoder` is set where `a` is float32. */
  int64_t block, has_biases;
  double zero;
  const trm_code_routines *decoder;
} trm_product_types;

/* The head for a [batch,m,k] times b [batch,k,n]. Its `arrange` fills in the blocks. */
typedef struct {
  trm_head head;
  trm_panels panels;
  trm_product_types types;
  trm_stack a, b;
  int64_t batch, m;
  /* If not zero, there is one matrix, and the result's `batch` are its sums over so many steps. */
  int64_t part_depth;
  int64_t rows, depth, panel_group; /* The sizes of blocks. */
  int64_t row_blocks, panel_groups;
  int64_t a_offset, b_offset; /* In a thread's scratch, in floats, after the sums. */
  int64_t packs_a, packs_b, rows_are_outer;
  int64_t fetches_b_ahead; /* It is read once, from memory: see trm_tiles_for. */
} trm_product_head;

extern const trm_head_kind trm_product_kind;

#endif
