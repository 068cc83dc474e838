/* An executable as constant bytes in an exported library. Each tag is followed by a number, in
 * LEB128, and stands for one or more words of 64 bits. */
#ifndef TRM_RUNTIME_STANDALONE_IMAGE_H
#define TRM_RUNTIME_STANDALONE_IMAGE_H

#include "runtime/cpu/isa.h"
#include "runtime/executable.h"
#include "runtime/kernel.h"

enum trm_image_tag {
  TRM_IMAGE_ZEROS, /* So many. */
  TRM_IMAGE_WORD,
  TRM_IMAGE_NEGATIVE, /* The number is the word's complement. */
  /* The rest are addresses. The number is an offset in the image itself, in the instruction set's
   * routines or in its integer ones; or an index. */
  TRM_IMAGE_OWN,
  TRM_IMAGE_ISA,
  TRM_IMAGE_INTEGERS,
  TRM_IMAGE_SYMBOL,
  TRM_IMAGE_KERNEL,
  TRM_IMAGE_TENSOR, /* A second number is an offset in it. */
};

typedef struct trm_image {
  const unsigned char *bytes;
  size_t words, root; /* The second is the offset of the trm_executable. */
} trm_image;

/* What an image's addresses lead to. */
typedef struct trm_image_links {
  const trm_target *target;
  const void *const *symbols;
  trm_code_fn *const *kernels;
  void *const *tensors;
} trm_image_links;

trm_executable *trm_load_image(trm_arena *arena, const trm_image *image,
                               const trm_image_links *links);

#endif
