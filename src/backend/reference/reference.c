/* The reference back end runs each primitive's own routine. Two kinds have none. */
#include "backend/backend.h"

static const trm_pass passes[] = {
    {"attention", trm_write_out_attention, true},
    {"fourier", trm_write_out_transforms, true},
    {0},
};

const trm_backend trm_reference_backend = {"reference", passes, .takes_symbols = true};
