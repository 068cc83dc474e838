/* The CPU back end's own passes. */
#ifndef TRM_BACKEND_CPU_CPU_H
#define TRM_BACKEND_CPU_CPU_H

#include "backend/fusion/fusion.h"
#include "backend/fusion/kernel.h"
#include "runtime/cpu/product.h"

static inline const trm_target *trm_target_of(const trm_builder *b) {
  return b->graph->module->target;
}

/* Whether any value but a bool has fewer than 32 bits. Otherwise the next two have nothing to do.
 */
bool trm_has_small_types(const trm_module *module);
/* Takes products of dequantised operands in integers, and gathers from tables before decoding. */
void trm_keep_codes(trm_program *program);
/* Turns the products whose right operand is quantised into heads. */
void trm_form_code_products(trm_program *program);
/* Gives attention, Fourier transforms, float64 products, sorts and scans their routines. */
void trm_bind_routines(trm_program *program);
/* Adds a last output to each op whose routine needs scratch. No rewrite may follow. */
void trm_give_scratch(trm_program *program);

/* Gives each kernel its code. */
void trm_generate_code(trm_program *program);
/* Joins neighbouring kernels that can run part by part. */
void trm_form_chains(trm_program *program);

/* Gives a kernel the interpreter as its code, and sets its outer loop to suit. */
void trm_interpret_instead(trm_kernel *kernel, trm_arena *arena);
/* Appends the body of a trm_code_fn, and sets the kernel's outer loop. */
void trm_print_kernel_code(trm_text *text, trm_kernel *kernel, trm_arena *arena);

/* Whether the head is a product that can make any range of its rows. */
bool trm_runs_by_rows(const trm_head *head);
/* How a product reads an input, over a domain with equally many elements for each row of its
 * result. False if a row may read anything of it. */
bool trm_product_reads(const trm_head *head, int input, trm_view *out_view);
/* The bytes of one matrix of its right operand, which every row reads. */
int64_t trm_product_weight_bytes(const trm_head *head);

/* The Fourier primitive `op`, of `x`, with the CPU's routine. */
trm_tensor *trm_fast_fourier(trm_builder *b, const trm_op *op, trm_tensor *x);

/* The `transpose` of trm_rules. */
trm_tensor *trm_transposed(trm_builder *b, trm_tensor *x);

/* Gives the tensor that `out_stack` is a view of. */
trm_tensor *trm_stack_of(trm_tensor *x, trm_stack *out_stack);
/* If a size is symbolic, the rest is filled in by trm_arrange_panels, once it is a number. */
trm_panels trm_panels_for(const trm_builder *b, trm_size rows, trm_size columns);
/* Adds an op that packs all of `x`, in its own type. */
trm_tensor *trm_pack(trm_builder *b, trm_tensor *x);
/* Adds a head for x [batch,m,k] times a `y` that has the rows of its panels, and the head's other
 * inputs. */
trm_tensor *trm_typed_product(trm_builder *b, const trm_program *program,
                              const trm_product_types *types, trm_tensor *x, trm_tensor *y,
                              bool y_is_static, trm_tensors others);
/* The same for float32 x [batch,m,k] times y [batch,k,n]. */
trm_tensor *trm_product(trm_builder *b, const trm_program *program, trm_tensor *x, trm_tensor *y,
                        bool y_is_static);
/* A `convolve` of trm_rules, for groups that would leave most of a vector empty. */
trm_tensor *trm_convolve_in_groups(trm_builder *b, const trm_program *program, trm_tensor *image,
                                   trm_tensor *w, const trm_conv_params *p,
                                   bool has_static_weights);
/* A `convolve` and a `weight_gradient`, for outputs that would do the same. */
trm_tensor *trm_convolve_to_few(trm_builder *b, trm_tensor *image, trm_tensor *w,
                                const trm_conv_params *p);
trm_tensor *trm_weight_gradient_of_few(trm_builder *b, trm_tensor *image, trm_tensor *dy,
                                       const trm_type *w, const trm_conv_params *p);

#endif
