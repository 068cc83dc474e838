/* The reference back end runs each primitive's own routine, so it has nothing to add. */
#include "backend/backend.h"

const trm_backend trm_reference_backend = {"reference", (const trm_pass[]){{0}},
                                           .takes_symbols = true};
