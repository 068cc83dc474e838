/* What an exported library's typed functions call. Each gives a trm_code, and keeps the message of
 * a failure for trm_standalone_error. Calls on one library take turns. */
#ifndef TRM_RUNTIME_STANDALONE_LIBRARY_H
#define TRM_RUNTIME_STANDALONE_LIBRARY_H

#include "runtime/standalone/image.h"
#include "runtime/standalone/weights_file.h"

/* All that an export wrote. The file's first tensors are the variables of every variant. */
typedef struct trm_exported {
  const trm_image *variants;
  int variant_count;
  const void *const *symbols;
  trm_code_fn *const *kernels[TRM_VECTOR_SETS];
  trm_weights_layout weights;
  const char *const *size_names;
  int size_count;
  const int64_t *transfers; /* By stream. */
  bool can_save;            /* Whether runs change weights. */
  /* Of a training step: the float64 variable with the settings, and for each group the element that
   * is its learning rate, or -1 if that is a constant. */
  int settings, group_count;
  const int *learning_rates;
} trm_exported;

typedef struct trm_standalone trm_standalone;

/* Where variables come from, in place of the file. */
typedef struct trm_weight_source {
  const void *(*find)(void *context, const char *name, size_t bytes);
  void *context;
} trm_weight_source;

/* Of the thread's last failure. */
const char *trm_standalone_error(void);
/* `source` may be NULL. */
int trm_standalone_open(const trm_exported *exported, const char *path, int threads,
                        const trm_weight_source *source, trm_standalone **out_library);
void trm_standalone_close(trm_standalone *library);
/* Gives each stream's shape, where its pointer is not NULL. More than one transfer adds a first
 * axis. */
int trm_standalone_shapes(trm_standalone *library, const int64_t *sizes,
                          int64_t *const *out_shapes);
int trm_standalone_run(trm_standalone *library, const int64_t *sizes, const void *const *streams);
int trm_standalone_seed(trm_standalone *library, uint64_t seed);
/* A negative group is every one. */
int trm_standalone_set_learning_rate(trm_standalone *library, int group, double rate);
/* NULL unless it has a variable of this name and size. */
const void *trm_standalone_find_weight(const trm_standalone *library, const char *name,
                                       size_t bytes);
int trm_standalone_save(trm_standalone *library, const char *path);

#endif
