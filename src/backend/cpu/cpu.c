#include "backend/cpu/cpu.h"

#include "backend/cpu/winograd.h"

static trm_tensor *convolve(trm_builder *b, const trm_program *program, trm_tensor *image,
                            trm_tensor *w, const trm_conv_params *p, bool has_static_weights) {
  if (p->groups > 1) return trm_convolve_in_groups(b, program, image, w, p, has_static_weights);
  trm_tensor *y = trm_convolve_to_few(b, image, w, p);
  return y ? y : trm_winograd_convolve(b, program, image, w, p, has_static_weights);
}

static trm_tensor *weight_gradient(trm_builder *b, const trm_program *program, trm_tensor *image,
                                   trm_tensor *dy, const trm_type *w, const trm_conv_params *p) {
  trm_tensor *dw = trm_weight_gradient_of_few(b, image, dy, w, p);
  return dw ? dw : trm_winograd_weight_gradient(b, program, image, dy, w, p);
}

static const trm_rules rules = {.convolve = convolve,
                                .weight_gradient = weight_gradient,
                                .multiply = trm_product,
                                .enough_rows = 32,
                                .lanes = 16,
                                .transpose = trm_transposed};

static void choose_layouts(trm_program *program) { trm_choose_layouts(program, &rules); }
static void legalise(trm_program *program) { trm_legalise(program, &rules); }

static void generate(trm_program *program) {
  trm_generate_code(program);
  trm_give_scratch(program);
}

static const trm_pass passes[] = {
    {"codes", trm_keep_codes},
    {"layout", choose_layouts, true},
    {"simplify", trm_simplify},
    {"codes", trm_form_code_products},
    {"routines", trm_bind_routines, true},
    {"legalise", legalise, true},
    {"simplify", trm_simplify},
    {"fuse", trm_form_kernels, true},
    {"hoist", trm_hoist},
    {"generate", generate, true},
    {"chain", trm_form_chains},
    {0},
};

const trm_backend trm_cpu_backend = {
    .name = "cpu", .passes = passes, .uses_threads = true, .takes_symbols = true};
