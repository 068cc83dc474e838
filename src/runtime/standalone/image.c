#include "runtime/standalone/image.h"

extern const trm_integer_isa trm_portable_integers;

static uint64_t take_number(const unsigned char **at) {
  uint64_t number = 0;
  for (int shift = 0;; shift += 7) {
    number |= (uint64_t)(**at & 0x7f) << shift;
    if (!(*(*at)++ & 0x80)) return number;
  }
}

/* An image has unsigned bytes on the left of its products. */
static const trm_integer_isa *integers_for(const trm_target *target, uint64_t offset) {
  bool is_of_bytes = offset < offsetof(trm_integer_isa, nibbles);
  return is_of_bytes && target->integers->has_signed_a ? &trm_portable_integers : target->integers;
}

trm_executable *trm_load_image(trm_arena *arena, const trm_image *image,
                               const trm_image_links *links) {
  uint64_t *words = TRM_NEW(arena, uint64_t, image->words), *next = words;
  for (const unsigned char *at = image->bytes; next < words + image->words;) {
    unsigned char tag = *at++;
    uint64_t number = take_number(&at);
    switch (tag) {
    case TRM_IMAGE_ZEROS: next += number; break;
    case TRM_IMAGE_WORD: *next++ = number; break;
    case TRM_IMAGE_NEGATIVE: *next++ = ~number; break;
    case TRM_IMAGE_OWN: *next++ = (uintptr_t)words + number; break;
    case TRM_IMAGE_ISA: *next++ = (uintptr_t)links->target->isa + number; break;
    case TRM_IMAGE_INTEGERS:
      *next++ = (uintptr_t)integers_for(links->target, number) + number;
      break;
    case TRM_IMAGE_SYMBOL: *next++ = (uintptr_t)links->symbols[number]; break;
    case TRM_IMAGE_KERNEL: *next++ = (uintptr_t)links->kernels[number]; break;
    default: *next++ = (uintptr_t)links->tensors[number] + take_number(&at);
    }
  }
  return (trm_executable *)((char *)words + image->root);
}
