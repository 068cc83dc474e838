/* The one description of the machine from which blocks are derived. */
#ifndef TRM_BASE_MACHINE_H
#define TRM_BASE_MACHINE_H

#include <stdint.h>

typedef struct trm_machine {
  int64_t level1_bytes, level2_bytes; /* Of one core's data caches. */
  int64_t fetched_bytes; /* From memory, in the time that one core takes to multiply a vector. */
} trm_machine;

const trm_machine *trm_this_machine(void);

/* How many floats fill so many eighths of the level 2 cache. */
static inline int64_t trm_floats_in_eighths(int eighths) {
  return trm_this_machine()->level2_bytes / 8 * eighths / (int64_t)sizeof(float);
}

/* On a clock that never goes back. */
int64_t trm_nanoseconds(void);

#endif
