/* The algebra of polynomials. */
#include <stdlib.h>
#include <string.h>

#include "base/sizes/symbols.h"

static _Noreturn void fail_for_overflow(void) { trm_raise(TRM_INVALID, "a size is too large"); }

static int compare_atoms(const trm_term *a, const trm_term *b) {
  for (int i = 0; i < TRM_MAX_DEGREE && (a->atoms[i] || b->atoms[i]); i++)
    if (a->atoms[i] != b->atoms[i]) return a->atoms[i] - b->atoms[i];
  return 0;
}

static uint16_t atom_at(const trm_term *term, int index) {
  return index < TRM_MAX_DEGREE ? term->atoms[index] : 0;
}

static trm_term multiply_terms(const trm_term *a, const trm_term *b) {
  trm_term product = {0};
  if (__builtin_mul_overflow(a->coefficient, b->coefficient, &product.coefficient))
    fail_for_overflow();
  for (int i = 0, j = 0; atom_at(a, i) || atom_at(b, j);) {
    if (i + j == TRM_MAX_DEGREE)
      trm_raise(TRM_UNSUPPORTED, "a size is a product of over %d others", TRM_MAX_DEGREE);
    uint16_t *next = &product.atoms[i + j];
    *next = atom_at(a, i) > atom_at(b, j) ? a->atoms[i++] : b->atoms[j++];
  }
  return product;
}

static bool divide_terms(const trm_term *a, const trm_term *b, trm_term *out) {
  if (a->coefficient % b->coefficient) return false;
  *out = (trm_term){.coefficient = a->coefficient / b->coefficient};
  int matched = 0;
  for (int i = 0; atom_at(a, i); i++) {
    if (a->atoms[i] == atom_at(b, matched))
      matched++;
    else
      out->atoms[i - matched] = a->atoms[i];
  }
  return !atom_at(b, matched);
}

/* Multiplying by a term keeps the order of terms, so this is a merge. */
trm_polynomial trm_add_multiple(trm_polynomial p, const trm_term *factor, trm_polynomial q) {
  trm_polynomial sum = {TRM_NEW(trm_scratch(), trm_term, p.count + q.count)};
  int taken = 0;
  for (int j = 0; j < q.count; j++) {
    trm_term next = multiply_terms(factor, &q.at[j]);
    while (taken < p.count && compare_atoms(&p.at[taken], &next) > 0)
      sum.at[sum.count++] = p.at[taken++];
    if (taken < p.count && !compare_atoms(&p.at[taken], &next) &&
        __builtin_add_overflow(next.coefficient, p.at[taken++].coefficient, &next.coefficient))
      fail_for_overflow();
    if (next.coefficient) sum.at[sum.count++] = next;
  }
  while (taken < p.count) sum.at[sum.count++] = p.at[taken++];
  return sum;
}

trm_polynomial trm_multiply_polynomials(trm_polynomial p, trm_polynomial q) {
  trm_polynomial product = {0};
  for (int i = 0; i < p.count; i++) product = trm_add_multiple(product, &p.at[i], q);
  return product;
}

trm_polynomial trm_divide_polynomials(trm_polynomial p, trm_polynomial q,
                                      trm_polynomial *out_remainder) {
  trm_polynomial quotient = {0}, remainder = {0};
  TRM_ASSERT(q.count);
  while (p.count) {
    trm_term step;
    if (divide_terms(p.at, q.at, &step)) {
      TRM_PUSH(trm_scratch(), quotient, step);
      step.coefficient = -step.coefficient;
      p = trm_add_multiple(p, &step, q);
    } else {
      TRM_PUSH(trm_scratch(), remainder, p.at[0]);
      p = (trm_polynomial){p.at + 1, p.count - 1};
    }
  }
  if (out_remainder) *out_remainder = remainder;
  return quotient;
}

static int64_t greatest_common_divisor(int64_t a, int64_t b) {
  return b ? greatest_common_divisor(b, a % b) : llabs(a);
}

trm_term trm_common_factor(trm_term term, trm_polynomial p) {
  for (int t = 0; t < p.count; t++) {
    const trm_term *other = &p.at[t];
    if (!term.coefficient) term = *other;
    trm_term common = {greatest_common_divisor(term.coefficient, other->coefficient)};
    for (int i = 0, j = 0, count = 0; atom_at(&term, i) && atom_at(other, j);) {
      int order = term.atoms[i] - other->atoms[j];
      if (!order) common.atoms[count++] = term.atoms[i];
      i += order >= 0;
      j += order <= 0;
    }
    term = common;
  }
  return term;
}

trm_polynomial trm_substitute(trm_polynomial p, trm_polynomial (*value)(int number)) {
  trm_polynomial sum = {0};
  for (int t = 0; t < p.count; t++) {
    trm_polynomial product = {&(trm_term){.coefficient = 1}, 1};
    for (int i = 0; atom_at(&p.at[t], i); i++)
      product = trm_multiply_polynomials(product, value(p.at[t].atoms[i]));
    sum = trm_add_multiple(sum, &(trm_term){.coefficient = p.at[t].coefficient}, product);
  }
  return sum;
}

int64_t trm_take_constant_term(trm_polynomial *p) {
  return p->count && !p->at[p->count - 1].atoms[0] ? p->at[--p->count].coefficient : 0;
}
