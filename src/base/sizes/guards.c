/* Answering questions about sizes, and recording what the answers assume. */
#include <math.h>
#include <stdlib.h>

#include "base/sizes/symbols.h"

enum { CAUSE_BYTES = 256 };

static int64_t clamped(__int128 value) {
  return (int64_t)TRM_MAX(TRM_MIN(value, TRM_SIZE_LIMIT), -TRM_SIZE_LIMIT);
}

static trm_size_bounds multiply_bounds(trm_size_bounds a, trm_size_bounds b) {
  trm_size_bounds product = {TRM_SIZE_LIMIT, -TRM_SIZE_LIMIT};
  for (int corner = 0; corner < 4; corner++) {
    int64_t value =
        clamped((__int128)(corner & 1 ? a.low : a.high) * (corner & 2 ? b.low : b.high));
    product = (trm_size_bounds){TRM_MIN(product.low, value), TRM_MAX(product.high, value)};
  }
  return product;
}

/* A bound at the limit stands for none, so nothing brings it back. */
static int64_t add_bounds(int64_t a, int64_t b, int64_t none) {
  return a == none || b == none ? none : clamped((__int128)a + b);
}

trm_size_bounds trm_bounds_of(trm_size a) {
  if (!trm_is_symbolic(a)) return (trm_size_bounds){a, a};
  trm_polynomial p = trm_terms_of(a);
  trm_size_bounds sum = {0, 0};
  for (const trm_term *term = p.at; term < p.at + p.count; term++) {
    trm_size_bounds product = {term->coefficient, term->coefficient};
    for (int i = 0; i < TRM_MAX_DEGREE && term->atoms[i]; i++)
      product = multiply_bounds(product, trm_atom_at(term->atoms[i])->bounds);
    sum = (trm_size_bounds){add_bounds(sum.low, product.low, -TRM_SIZE_LIMIT),
                            add_bounds(sum.high, product.high, TRM_SIZE_LIMIT)};
  }
  return sum;
}

static trm_polynomial above_its_least(int number) {
  int64_t least = TRM_MIN(trm_atom_at(number)->bounds.low, TRM_LEAST_SYMBOL);
  trm_term terms[] = {{1, {(uint16_t)number}}, {.coefficient = least}};
  return (trm_polynomial){trm_copy(trm_scratch(), terms, sizeof terms), least ? 2 : 1};
}

/* Intervals lose what terms have in common, as in x * y - x. But with each atom written as its
 * least value plus something that is not negative, it is enough that no coefficient is negative. */
static bool cannot_be_negative(trm_size a) {
  if (trm_bounds_of(a).low >= 0) return true;
  trm_polynomial p = trm_terms_of(a);
  if (p.at[0].coefficient < 0) return false;
  for (const trm_term *term = p.at; term < p.at + p.count; term++)
    for (int i = 0; i < TRM_MAX_DEGREE && term->atoms[i]; i++)
      if (trm_atom_at(term->atoms[i])->bounds.low < 0) return false;
  p = trm_substitute(p, above_its_least);
  for (int i = 0; i < p.count; i++)
    if (p.at[i].coefficient < 0) return false;
  return true;
}

static void add_guard(trm_size a, trm_relation relation) {
  trm_symbols *symbols = trm_current_symbols();
  void **known = trm_table_slot(&symbols->known_guards, (int64_t[]){a, relation}, 2 * sizeof a);
  if (*known) return;
  char cause[CAUSE_BYTES];
  trm_describe_context(cause, sizeof cause);
  TRM_PUSH(symbols->arena, symbols->guards,
           (trm_guard){a, relation, trm_copy_string(symbols->arena, cause)});
  *known = symbols;
}

/* The atom, if the term is just that or its negative. */
static trm_atom *lone_atom(const trm_term *term) {
  bool is_lone = llabs(term->coefficient) == 1 && term->atoms[0] && !term->atoms[1];
  return is_lone ? trm_atom_at(term->atoms[0]) : NULL;
}

static void assume_not_negative(trm_size a) {
  if (cannot_be_negative(a)) return;
  trm_polynomial p = trm_terms_of(a);
  trm_take_constant_term(&p);
  a = trm_size_div(a, trm_size_factor(trm_size_from(p)));
  add_guard(a, TRM_IS_NOT_NEGATIVE);

  p = trm_terms_of(a);
  int64_t constant = trm_take_constant_term(&p);
  trm_atom *atom = p.count == 1 ? lone_atom(p.at) : NULL;
  if (atom && p.at[0].coefficient > 0) atom->bounds.low = TRM_MAX(atom->bounds.low, -constant);
  if (atom && p.at[0].coefficient < 0) atom->bounds.high = TRM_MIN(atom->bounds.high, constant);
}

static bool is_past_limit(trm_size a) {
  return !trm_is_symbolic(a) && (a >= TRM_SIZE_LIMIT / 2 || a <= -TRM_SIZE_LIMIT / 2);
}

bool trm_size_le(trm_size a, trm_size b) {
  bool holds = trm_hint(a) <= trm_hint(b);
  if ((!trm_is_symbolic(a) && !trm_is_symbolic(b)) || is_past_limit(a) || is_past_limit(b))
    return holds;
  if (holds && !trm_is_symbolic(a) && a <= trm_bounds_of(b).low) return true;
  assume_not_negative(holds ? trm_size_sub(b, a) : trm_size_sub(trm_size_sub(a, b), 1));
  return holds;
}

static void replace(trm_atom *atom, trm_size replacement) {
  atom->is_replaced = true;
  atom->replacement = replacement;
  trm_current_symbols()->replacements++;
}

static int count_terms_with(trm_polynomial p, uint16_t number) {
  int count = 0;
  for (const trm_term *term = p.at; term < p.at + p.count; term++)
    for (int i = 0; i < TRM_MAX_DEGREE; i++) count += term->atoms[i] == number;
  return count;
}

/* Solves a = 0 for the newest atom that it can: t - s gives t = s, and s - 2 * floor(s / 2) makes s
 * a multiple of 2 from now on. */
static void solve(trm_size a) {
  trm_polynomial p = trm_terms_of(a);
  for (int i = 0; i < p.count; i++) {
    if (!lone_atom(&p.at[i]) || count_terms_with(p, p.at[i].atoms[0]) > 1) continue;
    trm_polynomial rest =
        trm_add_multiple(p, &(trm_term){.coefficient = -1}, (trm_polynomial){&p.at[i], 1});
    replace(lone_atom(&p.at[i]), trm_size_mul(trm_size_from(rest), -p.at[i].coefficient));
    return;
  }
}

static void assume_zero(trm_size a) {
  trm_polynomial p = trm_terms_of(a);
  trm_term common = trm_common_factor((trm_term){0}, p);
  /* If the common factor is what makes it zero, it has to stay. */
  if (!trm_hint(trm_size_from((trm_polynomial){&common, 1})))
    common = (trm_term){.coefficient = common.coefficient};
  if (p.at[0].coefficient < 0) common.coefficient = -common.coefficient;
  a = trm_size_from(trm_divide_polynomials(p, (trm_polynomial){&common, 1}, NULL));
  add_guard(a, TRM_IS_ZERO);
  if (!trm_current_symbols()->is_frozen) solve(a);
}

bool trm_size_eq(trm_size a, trm_size b) {
  if (a == b || (!trm_is_symbolic(a) && !trm_is_symbolic(b)) || is_past_limit(a) ||
      is_past_limit(b))
    return a == b;
  trm_size difference = trm_size_sub(a, b);
  if (!trm_is_symbolic(difference)) return !difference;
  int64_t hint = trm_hint(difference);
  if (!hint)
    assume_zero(difference);
  else if (!cannot_be_negative(trm_size_mad(difference, hint < 0 ? -1 : 1, -1)))
    add_guard(difference, TRM_IS_NOT_ZERO);
  return !hint;
}

int64_t trm_size_fix(trm_size a) {
  int64_t hint = trm_hint(a);
  trm_size_eq(a, hint);
  /* An equation such as x * y = 6 cannot be solved, so its atoms are fixed one by one. */
  while (trm_is_symbolic(a = trm_size_settled(a)) && !trm_current_symbols()->is_frozen) {
    trm_term first = {1, {trm_terms_of(a).at[0].atoms[0]}};
    trm_size atom = trm_size_from((trm_polynomial){&first, 1});
    trm_size_eq(atom, trm_hint(atom));
  }
  return hint;
}

void trm_fix_symbols(void) {
  for (int number = 1; trm_current_symbols() && number <= trm_current_symbols()->atoms.count;
       number++)
    trm_size_fix(trm_atom_size(trm_atom_at(number)));
}

/* The value where each symbol is far above its hint, and a multiple of whatever that is. */
static double far_value(trm_size a) {
  if (!trm_is_symbolic(a)) return (double)a;
  enum { FAR = 64 };
  trm_polynomial p = trm_terms_of(a);
  double sum = 0;
  for (const trm_term *term = p.at; term < p.at + p.count; term++) {
    double product = (double)term->coefficient;
    for (int i = 0; i < TRM_MAX_DEGREE && term->atoms[i]; i++) {
      const trm_atom *atom = trm_atom_at(term->atoms[i]);
      double first = far_value(atom->operands[0]);
      double value = atom->kind == TRM_ATOM_SYMBOL   ? (double)atom->hint * FAR
                     : atom->kind == TRM_ATOM_SCALED ? first * atom->scale
                                                     : first / far_value(atom->operands[1]);
      product *= fmin(floor(value), (double)atom->bounds.high);
    }
    sum += product;
  }
  return sum;
}

static bool is_below_near_and_far(trm_size a, trm_size b) {
  if (trm_hint(a) >= trm_hint(b)) return false;
  return (!trm_is_symbolic(a) && !trm_is_symbolic(b)) || far_value(trm_size_sub(b, a)) > 0;
}

bool trm_size_stays_below(trm_size a, trm_size b) {
  return is_below_near_and_far(a, b) && trm_size_lt(a, b);
}

bool trm_size_splits(trm_size a, trm_size b, trm_size *out_quotient, trm_size *out_remainder) {
  if (!trm_is_symbolic(a) && !trm_is_symbolic(b)) {
    *out_quotient = a / b;
    *out_remainder = a % b;
    return true;
  }
  trm_polynomial rest;
  trm_size quotient = trm_size_from(trm_divide_polynomials(
      trm_terms_of(trm_size_settled(a)), trm_terms_of(trm_size_settled(b)), &rest));
  /* Dividing polynomials can be off by a number: s - 1 over s leaves -1. */
  trm_size remainder = trm_size_from(rest);
  int64_t carry = trm_floor_div(trm_hint(remainder), trm_hint(b));
  *out_quotient = trm_size_add(quotient, carry);
  *out_remainder = remainder = trm_size_mad(b, -carry, remainder);
  return is_below_near_and_far(-1, remainder) && trm_size_stays_below(remainder, b) &&
         trm_size_le(0, remainder);
}
