/* Elements of the types that the libraries take. */
#ifndef SIMULATOR_ELEMENTS_H
#define SIMULATOR_ELEMENTS_H

#include "base/bits.h"
#include "simulator.h"

static inline float element(cudaDataType type, const void *data, int64_t at) {
  if (type == CUDA_R_32F) return ((const float *)data)[at];
  return (type == CUDA_R_16F ? trm_from_float16(((const uint16_t *)data)[at])
                             : trm_from_bfloat16(((const uint16_t *)data)[at]));
}

static inline void set_element(cudaDataType type, void *data, int64_t at, float value) {
  if (type == CUDA_R_32F)
    ((float *)data)[at] = value;
  else
    ((uint16_t *)data)[at] =
        (uint16_t)(type == CUDA_R_16F ? trm_to_float16(value) : trm_to_bfloat16(value));
}

#endif
