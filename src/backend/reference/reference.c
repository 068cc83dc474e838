/* The reference back end runs each primitive's own routine, and attention has none. */
#include "backend/backend.h"

const trm_backend trm_reference_backend = {
    "reference", (const trm_pass[]){{"attention", trm_write_out_attention, true}, {0}},
    .takes_symbols = true};
