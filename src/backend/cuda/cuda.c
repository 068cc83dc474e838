#include "backend/cuda/cuda.h"

static void choose_layouts(trm_program *program) { trm_choose_layouts(program, &trm_gpu_rules); }
static void legalise(trm_program *program) { trm_legalise(program, &trm_gpu_rules); }

static const trm_pass passes[] = {
    {"attention", trm_block_attention, true},
    {"fourier", trm_write_out_transforms, true},
    {"layout", choose_layouts, true},
    {"simplify", trm_simplify},
    {"legalise", legalise, true},
    {"simplify", trm_simplify},
    {"bias", trm_absorb_epilogues},
    {"sort", trm_sort_by_merging, true},
    {"fuse", trm_form_kernels, true},
    {"hoist", trm_hoist},
    {"generate", trm_generate_gpu_code, true},
    {0},
};

const trm_backend trm_cuda_backend = {.name = "cuda", .passes = passes, .uses_threads = true};
