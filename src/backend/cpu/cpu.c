#include "backend/cpu/cpu.h"

#include "backend/cpu/toolchain.h"

static const trm_pass passes[] = {
    {"layout", trm_choose_layouts, true},
    {"simplify", trm_simplify},
    {"legalise", trm_legalise, true},
    {"simplify", trm_simplify},
    {"fuse", trm_form_kernels, true},
    {"hoist", trm_hoist},
    {"generate", trm_generate_code, true},
    {"chain", trm_form_chains},
    {0},
};

const trm_backend trm_cpu_backend = {"cpu", passes, trm_compiler_obstacle, true, trm_describe_work};
