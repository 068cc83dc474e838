#include "runtime/store.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"

typedef struct {
  const trm_weight *weight; /* Only compared: it may be gone. */
  uint64_t version;
} source;

struct trm_form {
  trm_form *next;
  trm_weight *home; /* Whose list it is in, or NULL. */
  trm_weight *memory;
  size_t offset, bytes;
  int owners, pins;
  bool is_ready;
  trm_recipe recipe;
  source sources[]; /* The recipe's bytes follow. */
};

/* Guards every list of forms, and each form's counts and sources. Nothing slow happens under it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void unlock_store(void) { pthread_mutex_unlock(&lock); }

static void lock_store(void) { pthread_mutex_lock(&lock); }

__attribute__((constructor)) static void survive_forks(void) {
  pthread_atfork(lock_store, unlock_store, unlock_store);
}

void trm_weight_touch(trm_weight *weight) {
  static _Atomic uint64_t last_version;
  weight->version = ++last_version;
}

static trm_weight *weight_over(void *data, size_t bytes, trm_pages pages) {
  trm_weight *weight = trm_allocator(sizeof *weight);
  if (!weight) {
    trm_free_pages(pages);
    trm_raise(TRM_OUT_OF_MEMORY, "cannot allocate %zu bytes", sizeof *weight);
  }
  *weight = (trm_weight){.owners = 1, .data = data, .bytes = bytes, .pages = pages};
  trm_weight_touch(weight);
  return weight;
}

trm_weight *trm_weight_new(size_t bytes) {
  trm_pages pages = trm_new_pages(bytes);
  return weight_over(pages.data, bytes, pages);
}

trm_status trm_weight_borrow(void *data, size_t bytes, trm_weight **out_weight) {
  TRM_ENTER();
  TRM_REQUIRE(data || !bytes, "a weight of %zu bytes needs memory", bytes);
  *out_weight = weight_over(data, bytes, (trm_pages){0});
  return TRM_LEAVE();
}

trm_weight *trm_weight_share(trm_weight *weight) {
  weight->owners++;
  return weight;
}

void trm_weight_free(trm_weight *weight) {
  if (!weight || --weight->owners) return;
  trm_free_pages(weight->pages);
  free(weight);
}

void *trm_weight_data(const trm_weight *weight) { return weight->data; }

bool trm_weight_is_private(const trm_weight *weight) {
  return weight->pages.data && weight->owners == 1;
}

trm_form *trm_form_new(const trm_recipe *recipe, trm_weight *memory, size_t offset, size_t bytes) {
  size_t fixed = sizeof(trm_form) + (size_t)recipe->source_count * sizeof(source);
  trm_form *form = trm_allocator(fixed + recipe->length);
  if (!form) trm_raise(TRM_OUT_OF_MEMORY, "cannot allocate %zu bytes", fixed + recipe->length);
  memset(form, 0, fixed);
  form->memory = trm_weight_share(memory);
  form->offset = offset;
  form->bytes = bytes;
  form->owners = 1;
  form->recipe = *recipe;
  if (recipe->length)
    form->recipe.bytes = memcpy((char *)form + fixed, recipe->bytes, recipe->length);
  return form;
}

/* Gives the weight that listed it, whose share the caller must give up. */
static trm_weight *unlist(trm_form *form) {
  trm_weight *home = form->home;
  if (!home) return NULL;
  trm_form **link = &home->forms;
  while (*link != form) link = &(*link)->next;
  *link = form->next;
  form->home = NULL;
  return home;
}

void trm_form_free(trm_form *form) {
  if (!form) return;
  lock_store();
  bool is_last = !--form->owners;
  trm_weight *home = is_last ? unlist(form) : NULL;
  unlock_store();
  if (!is_last) return;
  trm_weight_free(home);
  trm_weight_free(form->memory);
  free(form);
}

void *trm_form_data(const trm_form *form) { return (char *)form->memory->data + form->offset; }

static bool is_current(const trm_form *form, trm_weight *const *sources) {
  for (int i = 0; i < form->recipe.source_count; i++)
    if (form->sources[i].version != sources[i]->version) return false;
  return form->is_ready;
}

static trm_form *find_current(trm_form *own, trm_weight *const *sources) {
  const trm_recipe *recipe = &own->recipe;
  if (is_current(own, sources)) return own;
  for (trm_form *form = recipe->length ? sources[0]->forms : NULL; form; form = form->next)
    if (form->recipe.length == recipe->length &&
        !memcmp(form->recipe.bytes, recipe->bytes, recipe->length) && is_current(form, sources))
      return form;
  return NULL;
}

/* Its other owners must want the new contents too, and none may be reading the old. */
static bool can_refill(const trm_form *form, trm_weight *const *sources) {
  for (int i = 0; form->owners > 1 && i < form->recipe.source_count; i++)
    if (form->sources[i].weight != sources[i]) return false;
  return !form->pins;
}

static trm_weight *start_refill(trm_form *form, trm_weight *const *sources) {
  trm_weight *former_home = unlist(form);
  for (int i = 0; i < form->recipe.source_count; i++)
    form->sources[i] = (source){sources[i], sources[i]->version};
  form->is_ready = false;
  form->pins++;
  form->home = trm_weight_share(sources[0]);
  form->next = form->home->forms;
  form->home->forms = form;
  return former_home;
}

static void free_weight(void *weight) { trm_weight_free(weight); }

bool trm_form_pin(trm_form **form, trm_weight *const *sources) {
  trm_form *own = *form;
  lock_store();
  trm_form *current = find_current(own, sources);
  bool refills = !current && can_refill(own, sources);
  trm_weight *former_home = refills ? start_refill(own, sources) : NULL;
  if (current) {
    current->pins++;
    current->owners += current != own;
  }
  unlock_store();
  trm_weight_free(former_home);
  if (refills || current == own) return !refills;
  if (!current) {
    trm_weight *memory = trm_weight_new(own->bytes);
    trm_arena_defer(trm_scratch(), free_weight, memory);
    *form = trm_form_new(&own->recipe, memory, 0, own->bytes);
    trm_form_free(own);
    return trm_form_pin(form, sources);
  }
  *form = current;
  trm_form_free(own);
  return true;
}

void trm_form_publish(trm_form *form) {
  lock_store();
  form->is_ready = true;
  unlock_store();
}

void trm_form_unpin(trm_form *form) {
  lock_store();
  form->pins--;
  unlock_store();
}
