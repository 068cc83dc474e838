/* Stands in for the CUDA runtime, cuBLASLt and cuDNN, as their documentation describes them, so
 * that the back end can be tested with no GPU. It is as unkind as the rules allow: work runs only
 * when the host waits for it, and the host cannot read the GPU's addresses. */
#ifndef SIMULATOR_H
#define SIMULATOR_H

#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MUST(condition) \
  ((condition) ? (void)0 : (fprintf(stderr, "%s: misuse: %s\n", __func__, #condition), abort()))

/* Whether SIMULATOR_FAULTS, which tests set, has this word. */
bool has_fault(const char *name);
/* For the tests to read. */
#define COUNTER __attribute__((visibility("default"))) long

/* Queues `run` on a copy of the data. False if the stream's recording is spoilt. */
bool enqueue(cudaStream_t stream, void (*run)(const void *data), const void *data, size_t bytes);
/* The host's address for one of the GPU's. */
void *on_host(const void *address);
/* Of the allocation that starts there. */
size_t bytes_at(const void *address);

#endif
