/* An exported model's weights, in the safetensors format. docs/deploying.md describes the metadata.
 *
 * A library knows every byte of its file's header but the checksum, so it parses nothing. */
#ifndef TRM_RUNTIME_STANDALONE_WEIGHTS_FILE_H
#define TRM_RUNTIME_STANDALONE_WEIGHTS_FILE_H

#include <stddef.h>
#include <stdint.h>

/* The header starts with these, in this order, and hexadecimal digits follow the last two. */
#define TRM_WEIGHTS_FORMAT "{\"__metadata__\":{\"format\":\"tremula weights\","
#define TRM_WEIGHTS_VERSION "\"version\":\"1\","
#define TRM_WEIGHTS_MODEL "\"model\":\""
#define TRM_WEIGHTS_CHECKSUM "\",\"checksum\":\""
enum { TRM_HASH_DIGITS = 16 };

typedef struct trm_weights_layout {
  const char *header;
  const size_t *bytes; /* Of each tensor, in the file's order. */
  int count;
} trm_weights_layout;

/* Raises unless the file is whole and has this layout. `tensors` may then hold anything. */
void trm_read_weights_file(const trm_weights_layout *layout, const char *path,
                           void *const *tensors);
/* Replaces the file whole or not at all. */
void trm_write_weights_file(const trm_weights_layout *layout, const char *path,
                            void *const *tensors);

#endif
