/* The inside of a trm_symbols: polynomials with integer coefficients, over atoms. */
#ifndef TRM_BASE_SIZES_SYMBOLS_H
#define TRM_BASE_SIZES_SYMBOLS_H

#include "base/error.h"
#include "base/size.h"
#include "base/table.h"

/* No expression's value passes this. A plain number that does is past any of them. */
#define TRM_SIZE_LIMIT ((int64_t)1 << 56)

typedef enum trm_atom_kind {
  TRM_ATOM_SYMBOL,   /* The number that a call gives at `slot`. */
  TRM_ATOM_QUOTIENT, /* Of `operands`, rounded down. */
  TRM_ATOM_SCALED,   /* See trm_size_scaled. */
} trm_atom_kind;

typedef struct trm_atom {
  trm_atom_kind kind;
  int slot;
  const char *name;
  trm_size operands[2];
  float scale;
  int64_t hint;
  trm_size_bounds bounds;
  /* An equation has put `replacement` in its place, in all polynomials but atoms' operands. */
  bool is_replaced;
  trm_size replacement;
} trm_atom;

enum { TRM_MAX_DEGREE = 16 };

typedef struct trm_term {
  int64_t coefficient;
  uint16_t atoms[TRM_MAX_DEGREE]; /* Their numbers, from 1, highest first; then zeros. */
} trm_term;

/* In lexicographic order, highest first, so a constant comes last. Zero has no terms. */
typedef TRM_VEC(trm_term) trm_polynomial;

typedef struct trm_expression {
  trm_polynomial polynomial;
  int64_t hint;
  trm_size settled; /* Its form after the first `settled_at` replacements. */
  int settled_at;
} trm_expression;

typedef enum trm_relation { TRM_IS_ZERO, TRM_IS_NOT_ZERO, TRM_IS_NOT_NEGATIVE } trm_relation;

typedef struct trm_guard {
  trm_size size;
  trm_relation relation;
  const char *cause; /* The op that asked. May be empty. */
} trm_guard;

typedef struct trm_fixed_slot {
  int slot;
  int64_t value;
  const char *name;
} trm_fixed_slot;

/* A recent result of arithmetic. Passes ask for the same few again and again. */
typedef struct trm_memo {
  trm_size a, b, result;
  int operation, replacements;
} trm_memo;

enum { TRM_MEMO_BITS = 10 };

struct trm_symbols {
  trm_arena *arena;
  TRM_VEC(trm_atom) atoms;
  TRM_VEC(trm_expression) expressions;
  TRM_VEC(trm_guard) guards;
  TRM_VEC(trm_fixed_slot) fixed_slots;
  trm_table known_slots, known_atoms, known_expressions, known_guards;
  trm_memo *memos; /* NULL until there is a symbol. */
  int replacements;
  bool is_frozen;
};

trm_atom *trm_atom_at(int number);
/* The polynomial that is just this atom. An equal one from before is used again. */
trm_size trm_atom_size(const trm_atom *atom);
int trm_expression_index(trm_size handle);

/* Polynomials are never changed. Those that these give may be in scratch memory. */

/* As it was made, whatever has been replaced since. */
trm_polynomial trm_terms_of(trm_size a);
trm_size trm_size_from(trm_polynomial p);
/* p + factor * q. */
trm_polynomial trm_add_multiple(trm_polynomial p, const trm_term *factor, trm_polynomial q);
trm_polynomial trm_multiply_polynomials(trm_polynomial p, trm_polynomial q);
/* p = quotient * q + remainder, where the first term of `q` divides no term of the remainder. */
trm_polynomial trm_divide_polynomials(trm_polynomial p, trm_polynomial q,
                                      trm_polynomial *out_remainder);
/* The largest term that divides `term` and each of `p`. A zero `term` is left out. */
trm_term trm_common_factor(trm_term term, trm_polynomial p);
/* `p`, with `value(number)` for each atom. */
trm_polynomial trm_substitute(trm_polynomial p, trm_polynomial (*value)(int number));
/* Takes the constant term off. */
int64_t trm_take_constant_term(trm_polynomial *p);

static inline int64_t trm_floor_div(int64_t a, int64_t b) {
  return a / b - (a % b && (a < 0) != (b < 0));
}

static inline int64_t trm_scale_size(int64_t a, float scale) {
  double product = (double)a * scale;
  if (a < 1 << 24) product = (float)product;
  return product < (double)TRM_SIZE_LIMIT ? (int64_t)product : TRM_SIZE_LIMIT;
}

#endif
