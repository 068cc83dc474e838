/* Writing a model, or a training step, as the sources of a standalone C library.
 *
 * docs/deploying.md describes the folder and the library's functions. */
#ifndef TREMULA_EXPORT_H
#define TREMULA_EXPORT_H

#include <tremula/onnx.h>
#include <tremula/step.h>

/* Zero is the default of every field but the first. */
typedef struct trm_export_options {
  const char *folder; /* A new one, an empty one or an earlier export. */
  const char *name;   /* A C identifier, for its files and functions. The default is "model". */
  /* How to compile it. The device is always the CPU, and the threads are only what it is tuned for.
   */
  const trm_session_options *compiling;
  /* The rest is for trm_module_export. */
  trm_session *session;     /* One of the module, whose variables' values are taken. */
  const trm_step *step;     /* That made the module. Its learning rates can then be set. */
  const int64_t *transfers; /* For each stream: how many a run makes. The default is one. */
  int transfer_count;
} trm_export_options;

/* The module has fixed sizes. */
TRM_API trm_status trm_module_export(trm_module *module, const trm_export_options *options);
/* The dimensions that have no size yet are given with each call of the library. */
TRM_API trm_status trm_onnx_export(trm_onnx_model *model, const trm_export_options *options);

/* The checksum of a weights file starts from 0, and takes in the header, with zeros for its own
 * digits, and then each tensor. */
TRM_API uint64_t trm_weights_checksum(uint64_t so_far, const void *data, size_t bytes);

#endif
