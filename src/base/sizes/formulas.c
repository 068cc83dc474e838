#include "base/formulas.h"

#include <inttypes.h>
#include <string.h>

#include "base/sizes/symbols.h"

typedef enum { NUMBER, GIVEN, SUM, PRODUCT, QUOTIENT, SCALED } operation;

/* Its operands are earlier steps. */
typedef struct {
  operation operation;
  int left, right;
  float scale;
  int64_t number; /* Or the slot. */
} step;

typedef struct {
  int step;
  trm_relation relation;
  const char *description;
} test;

typedef struct {
  trm_size *place;
  int step;
} binding;

struct trm_formulas {
  trm_arena *arena;
  TRM_VEC(step) steps;
  TRM_VEC(test) tests;
  TRM_VEC(binding) bindings;
  TRM_VEC(trm_fixed_slot) fixed_slots;
  int64_t *values, *written; /* By step: of this evaluation, and of the last one that fitted. */
  int slot_count;
  const char *description;
  trm_table known_steps; /* While they are made. */
};

trm_formulas *trm_formulas_new(trm_arena *arena) {
  trm_formulas *formulas = TRM_NEW(arena, trm_formulas, 1);
  formulas->arena = arena;
  formulas->known_steps.arena = trm_scratch();
  return formulas;
}

static int add_step(trm_formulas *f, step wanted) {
  void **known = trm_table_slot(&f->known_steps, &wanted, sizeof wanted);
  if (!*known) {
    TRM_PUSH(f->arena, f->steps, wanted);
    *known = (void *)(intptr_t)f->steps.count;
  }
  return (int)(intptr_t)*known - 1;
}

static int step_for(trm_formulas *f, trm_size a);

static int step_for_atom(trm_formulas *f, const trm_atom *atom) {
  if (atom->kind == TRM_ATOM_SYMBOL) return add_step(f, (step){GIVEN, .number = atom->slot});
  int left = step_for(f, atom->operands[0]);
  if (atom->kind == TRM_ATOM_SCALED) return add_step(f, (step){SCALED, left, .scale = atom->scale});
  return add_step(f, (step){QUOTIENT, left, step_for(f, atom->operands[1])});
}

static int step_for(trm_formulas *f, trm_size a) {
  if (!trm_is_symbolic(a)) return add_step(f, (step){NUMBER, .number = a});
  intptr_t known = (intptr_t)trm_table_find(&f->known_steps, &a, sizeof a);
  if (known) return (int)known - 1;
  trm_polynomial p = trm_terms_of(a);
  int sum = 0;
  for (const trm_term *term = p.at; term < p.at + p.count; term++) {
    int product = add_step(f, (step){NUMBER, .number = term->coefficient});
    for (int i = 0; i < TRM_MAX_DEGREE && term->atoms[i]; i++)
      product =
          add_step(f, (step){PRODUCT, product, step_for_atom(f, trm_atom_at(term->atoms[i]))});
    sum = term == p.at ? product : add_step(f, (step){SUM, sum, product});
  }
  *trm_table_slot(&f->known_steps, &a, sizeof a) = (void *)(intptr_t)(sum + 1);
  return sum;
}

void trm_bind_size(trm_formulas *formulas, trm_size *place) {
  if (trm_is_symbolic(*place))
    TRM_PUSH(formulas->arena, formulas->bindings, (binding){place, step_for(formulas, *place)});
}

void trm_bind_sizes(trm_formulas *formulas, const void *words, size_t bytes) {
  for (size_t i = 0; i < bytes / sizeof(trm_size); i++)
    trm_bind_size(formulas, (trm_size *)words + i);
}

/* False if a value is out of range. */
static bool compute(const trm_formulas *f, const int64_t *given) {
  for (int i = 0; i < f->steps.count; i++) {
    const step *s = &f->steps.at[i];
    int64_t left = f->values[s->left], right = f->values[s->right], *value = &f->values[i];
    switch (s->operation) {
    case NUMBER: *value = s->number; break;
    case GIVEN:
      if ((*value = given[s->number]) < TRM_LEAST_SYMBOL) return false;
      break;
    case SUM: *value = left + right; break;
    case PRODUCT:
      if (__builtin_mul_overflow(left, right, value)) return false;
      break;
    case QUOTIENT:
      if (!right) return false;
      *value = trm_floor_div(left, right);
      break;
    case SCALED: *value = trm_scale_size(left, s->scale); break;
    }
    if (*value >= TRM_SIZE_LIMIT || *value <= -TRM_SIZE_LIMIT) return false;
  }
  return true;
}

static bool passes(trm_relation relation, int64_t value) {
  return relation == TRM_IS_NOT_NEGATIVE ? value >= 0 : !value == (relation == TRM_IS_ZERO);
}

trm_fit trm_evaluate_formulas(trm_formulas *formulas, const int64_t *given, int count) {
  const trm_formulas *f = formulas;
  if (count < f->slot_count) return TRM_DOES_NOT_FIT;
  for (int i = 0; i < f->fixed_slots.count; i++)
    if (given[f->fixed_slots.at[i].slot] != f->fixed_slots.at[i].value) return TRM_DOES_NOT_FIT;
  if (!compute(f, given)) return TRM_DOES_NOT_FIT;
  for (int i = 0; i < f->tests.count; i++)
    if (!passes(f->tests.at[i].relation, f->values[f->tests.at[i].step])) return TRM_DOES_NOT_FIT;
  size_t bytes = (size_t)f->steps.count * sizeof *f->values;
  if (!memcmp(f->values, f->written, bytes)) return TRM_FITS_AS_BEFORE;
  memcpy(f->written, f->values, bytes);
  for (int i = 0; i < f->bindings.count; i++)
    *f->bindings.at[i].place = f->values[f->bindings.at[i].step];
  return TRM_FITS_ANEW;
}

const char *trm_describe_misfit(const trm_formulas *formulas, const int64_t *given) {
  const trm_formulas *f = formulas;
  for (const trm_fixed_slot *each = f->fixed_slots.at;
       each < f->fixed_slots.at + f->fixed_slots.count; each++)
    if (given[each->slot] != each->value)
      return trm_format(trm_scratch(), "%s changed", each->name);
  if (!compute(f, given)) return "a size is 0 or 1";
  for (const test *each = f->tests.at; each < f->tests.at + f->tests.count; each++)
    if (!passes(each->relation, f->values[each->step]))
      return trm_format(trm_scratch(), "it fails the guard %s", each->description);
  return "";
}

/* With the negative terms on the other side, and the symbols on the left. */
static const char *describe_guard(trm_arena *arena, const trm_guard *guard) {
  static const char *const signs[][2] = {{"==", "=="}, {"!=", "!="}, {">=", "<="}};
  trm_polynomial p = trm_terms_of(guard->size), positive = {0};
  for (int i = 0; i < p.count; i++)
    if (p.at[i].coefficient > 0) TRM_PUSH(trm_scratch(), positive, p.at[i]);
  trm_size sides[] = {trm_size_from(positive), 0};
  sides[1] = trm_size_from(trm_add_multiple(positive, &(trm_term){.coefficient = -1}, p));
  bool swaps = !trm_is_symbolic(sides[0]);
  return trm_format(arena, "%s %s %s%s%s", trm_show_size(sides[swaps]),
                    signs[guard->relation][swaps], trm_show_size(sides[!swaps]),
                    *guard->cause ? ", for " : "", guard->cause);
}

void trm_finish_formulas(trm_formulas *formulas) {
  trm_formulas *f = formulas;
  const trm_symbols *symbols = trm_current_symbols();
  trm_text text = {.arena = f->arena};
  for (int i = 0; i < symbols->fixed_slots.count; i++) {
    trm_fixed_slot fixed = symbols->fixed_slots.at[i];
    fixed.name = trm_copy_string(f->arena, fixed.name);
    TRM_PUSH(f->arena, f->fixed_slots, fixed);
    f->slot_count = TRM_MAX(f->slot_count, symbols->fixed_slots.at[i].slot + 1);
  }
  for (const trm_atom *atom = symbols->atoms.at; atom < symbols->atoms.at + symbols->atoms.count;
       atom++) {
    if (atom->kind != TRM_ATOM_SYMBOL) continue;
    step_for_atom(f, atom); /* Even one that nothing uses has been taken to be at least 2. */
    f->slot_count = TRM_MAX(f->slot_count, atom->slot + 1);
    trm_append(&text, "symbol %s, first %" PRId64 "\n", atom->name, atom->hint);
  }
  for (int i = 0; i < symbols->guards.count; i++) {
    const trm_guard *guard = &symbols->guards.at[i];
    const char *description = describe_guard(f->arena, guard);
    TRM_PUSH(f->arena, f->tests, (test){step_for(f, guard->size), guard->relation, description});
    trm_append(&text, "guard %s\n", description);
  }
  f->description = trm_text_chars(&text);
  f->values = TRM_NEW(f->arena, int64_t, f->steps.count);
  f->written = TRM_NEW(f->arena, int64_t, f->steps.count);

  int64_t *hints = TRM_NEW(trm_scratch(), int64_t, f->slot_count);
  for (int i = 0; i < f->fixed_slots.count; i++)
    hints[f->fixed_slots.at[i].slot] = f->fixed_slots.at[i].value;
  for (int i = 0; i < symbols->atoms.count; i++)
    if (symbols->atoms.at[i].kind == TRM_ATOM_SYMBOL)
      hints[symbols->atoms.at[i].slot] = symbols->atoms.at[i].hint;
  TRM_ASSERT(trm_evaluate_formulas(f, hints, f->slot_count) != TRM_DOES_NOT_FIT);
}

const char *trm_describe_formulas(const trm_formulas *formulas) { return formulas->description; }

void trm_walk_formulas(trm_walker *walker, trm_formulas *const *field) {
  const trm_formulas *f = *field;
  TRM_FOLLOW(walker, *field, 1);
  if (!f) return;
  TRM_FORGET(walker, f->arena);
  TRM_FORGET(walker, f->known_steps);
  TRM_FOLLOW_LIST(walker, f->steps);
  TRM_FOLLOW_LIST(walker, f->tests);
  TRM_FOLLOW_LIST(walker, f->bindings);
  TRM_FOLLOW_LIST(walker, f->fixed_slots);
  TRM_FOLLOW(walker, f->values, f->steps.count);
  TRM_FOLLOW(walker, f->written, f->steps.count);
  trm_follow_string(walker, &f->description);
  for (int i = 0; i < f->tests.count; i++) trm_follow_string(walker, &f->tests.at[i].description);
  for (int i = 0; i < f->bindings.count; i++) TRM_FOLLOW(walker, f->bindings.at[i].place, 1);
  for (int i = 0; i < f->fixed_slots.count; i++)
    trm_follow_string(walker, &f->fixed_slots.at[i].name);
}
