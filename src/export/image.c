/* Writing an executable as an image. See runtime/standalone/image.h. */
#include <inttypes.h>
#include <stdlib.h>

#include "export/export.h"

enum { WORD = sizeof(uint64_t), LARGEST_INLINE_BYTES = 256 }; /* Of a constant. */

typedef struct {
  uintptr_t start, end;
  size_t offset; /* In the image. */
} block;

/* A word that is not copied as it is. */
typedef struct {
  uintptr_t field;
  int tag;
  uint64_t number, offset;
} relocation;

typedef struct {
  trm_image_walker base;
  const trm_executable *executable;
  TRM_VEC(block) blocks;
  TRM_VEC(relocation) links;
} writer;

static uintptr_t held_in(const void *field) {
  uintptr_t address;
  memcpy(&address, field, sizeof address);
  return address;
}

static void add_link(void *w, const void *field, int tag, uint64_t number, uint64_t offset) {
  TRM_PUSH(trm_scratch(), ((writer *)w)->links,
           (relocation){(uintptr_t)field, tag, number, offset});
}

static void add_block(writer *w, uintptr_t start, size_t bytes) {
  TRM_PUSH(trm_scratch(), w->blocks, (block){start, start + bytes});
}

static void follow(trm_walker *walker, const void *field, size_t bytes) {
  uintptr_t address = held_in(field);
  if (!address) return;
  add_block((writer *)walker, address, bytes);
  add_link(walker, field, TRM_IMAGE_OWN, address, 0);
}

static void forget(trm_walker *walker, const void *field, size_t bytes) {
  for (size_t i = 0; i < bytes; i += WORD)
    add_link(walker, (const char *)field + i, TRM_IMAGE_WORD, 0, 0);
}

static void link_symbol(trm_image_walker *w, const void *field, const trm_symbol *symbol) {
  trm_export *e = w->export;
  int index = 0;
  while (index < e->symbols.count && e->symbols.at[index].address != symbol->address) index++;
  if (index == e->symbols.count) TRM_PUSH(e->arena, e->symbols, *symbol);
  add_link(w, field, TRM_IMAGE_SYMBOL, (uint64_t)index, 0);
}

static void link_isa(trm_image_walker *w, const void *field) {
  const trm_export *e = w->export;
  uintptr_t address = held_in(field), in_isa = address - (uintptr_t)&e->isa,
            in_integers = address - (uintptr_t)&e->integers;
  if (!address) return;
  TRM_ASSERT(in_isa < sizeof e->isa || in_integers < sizeof e->integers);
  add_link(w, field, in_isa < sizeof e->isa ? TRM_IMAGE_ISA : TRM_IMAGE_INTEGERS,
           in_isa < sizeof e->isa ? in_isa : in_integers, 0);
}

static void link_kernel(trm_image_walker *w, const void *field) {
  if (held_in(field)) add_link(w, field, TRM_IMAGE_KERNEL, held_in(field) - 1, 0);
}

/* It is named for its contents, so variants share it. */
static int tensor_for(trm_export *e, trm_constant_bytes constant) {
  const char *name =
      trm_format(e->arena, "constant/%016" PRIx64, trm_hash(constant.data, constant.bytes));
  for (int i = trm_first_executable(e)->variables.count; i < e->tensors.count; i++) {
    const trm_stored *each = &e->tensors.at[i];
    if (!strcmp(each->name, name) && trm_type_bytes(&each->type) == constant.bytes &&
        !memcmp(each->data, constant.data, constant.bytes))
      return i;
  }
  TRM_PUSH(e->arena, e->tensors,
           (trm_stored){name, {TRM_UINT8, 1, {(int64_t)constant.bytes}}, constant.data});
  return e->tensors.count - 1;
}

static void link_constant(trm_image_walker *base, const void *field) {
  writer *w = (writer *)base;
  uintptr_t address = held_in(field);
  const trm_constant_bytes *holder = NULL, *all = w->executable->constants.at;
  /* Constants may overlap, as slices of one do. The one that reaches furthest serves for all. */
  for (const trm_constant_bytes *each = all; each < all + w->executable->constants.count; each++)
    if (address - (uintptr_t)each->data <= each->bytes &&
        (!holder || (uintptr_t)each->data + each->bytes > (uintptr_t)holder->data + holder->bytes))
      holder = each;
  if (!holder) { /* A launch that has no slot reads nothing. */
    TRM_ASSERT(!address);
  } else if (holder->bytes <= LARGEST_INLINE_BYTES) {
    add_block(w, (uintptr_t)holder->data, holder->bytes);
    add_link(w, field, TRM_IMAGE_OWN, address, 0);
  } else {
    add_link(w, field, TRM_IMAGE_TENSOR, (uint64_t)tensor_for(base->export, *holder),
             address - (uintptr_t)holder->data);
  }
}

static int by_start(const void *first, const void *second) {
  uintptr_t a = ((const block *)first)->start, b = ((const block *)second)->start;
  return (a > b) - (a < b);
}

/* Joins the blocks that touch, and gives each a place where its words stay aligned. Gives the size.
 */
static size_t place_blocks(writer *w) {
  qsort(w->blocks.at, (size_t)w->blocks.count, sizeof(block), by_start);
  block *last = w->blocks.at;
  for (const block *each = last + 1; each < w->blocks.at + w->blocks.count; each++) {
    if (each->start > last->end)
      *++last = *each;
    else
      last->end = TRM_MAX(last->end, each->end);
  }
  w->blocks.count = (int)(last + 1 - w->blocks.at);
  size_t bytes = 0;
  for (block *each = w->blocks.at; each <= last; each++) {
    each->offset = bytes + each->start % WORD;
    bytes = (each->offset + (each->end - each->start) + WORD - 1) / WORD * WORD;
  }
  return bytes;
}

static int by_holding(const void *address, const void *each) {
  return (*(const uintptr_t *)address > ((const block *)each)->end) -
         (*(const uintptr_t *)address < ((const block *)each)->start);
}

static size_t offset_of(const writer *w, uintptr_t address) {
  const block *holder =
      bsearch(&address, w->blocks.at, (size_t)w->blocks.count, sizeof(block), by_holding);
  TRM_ASSERT(holder);
  return holder->offset + (address - holder->start);
}

static void put_number(trm_text *out, uint64_t number) {
  for (; number >> 7; number >>= 7)
    trm_append_bytes(out, &(unsigned char){(unsigned char)(number | 0x80)}, 1);
  trm_append_bytes(out, &(unsigned char){(unsigned char)number}, 1);
}

static void put(trm_text *out, int tag, uint64_t number) {
  put_number(out, (uint64_t)tag);
  put_number(out, number);
}

static void encode(trm_text *out, const uint64_t *words, const relocation *const *links,
                   size_t count) {
  for (size_t i = 0, zeros; i < count; i += TRM_MAX(zeros, 1)) {
    for (zeros = 0; i + zeros < count && !words[i + zeros] && !links[i + zeros];) zeros++;
    if (zeros)
      put(out, TRM_IMAGE_ZEROS, zeros);
    else if (links[i])
      put(out, links[i]->tag, words[i]);
    else
      put(out, ~words[i] < words[i] ? TRM_IMAGE_NEGATIVE : TRM_IMAGE_WORD,
          TRM_MIN(~words[i], words[i]));
    if (links[i] && links[i]->tag == TRM_IMAGE_TENSOR) put_number(out, links[i]->offset);
  }
}

void trm_write_image(trm_export *e, trm_variant_image *variant) {
  trm_executable *executable = &variant->session->executable;
  writer w = {
      {{follow, forget}, e, link_symbol, link_isa, link_kernel, link_constant, {trm_scratch()}},
      executable};
  add_block(&w, (uintptr_t)executable, sizeof *executable);
  trm_walk_executable(&w.base, executable);
  variant->words = place_blocks(&w) / WORD;
  variant->root = offset_of(&w, (uintptr_t)executable);
  uint64_t *words = TRM_NEW(trm_scratch(), uint64_t, variant->words);
  const relocation **links = TRM_NEW(trm_scratch(), const relocation *, variant->words);
  for (const block *each = w.blocks.at; each < w.blocks.at + w.blocks.count; each++)
    memcpy((char *)words + each->offset, (const void *)each->start, each->end - each->start);
  for (const relocation *each = w.links.at; each < w.links.at + w.links.count; each++) {
    size_t index = offset_of(&w, each->field) / WORD;
    words[index] = each->tag == TRM_IMAGE_OWN ? offset_of(&w, each->number) : each->number;
    links[index] = each->tag == TRM_IMAGE_WORD ? NULL : each;
  }
  variant->bytes = (trm_text){.arena = e->arena};
  encode(&variant->bytes, words, links, variant->words);
}
