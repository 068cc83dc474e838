/* Sizes that may be expressions.
 *
 * A trm_size is a plain number, or a handle on a polynomial in the current trm_symbols. Equal
 * polynomials have one handle, so sizes can be copied, and `==` is never wrongly true. All else
 * goes through this file. To plain arithmetic a handle is a number over every limit.
 *
 * Each symbol has a hint: its value for the inputs at hand. A question is answered for the hints,
 * and the answer becomes a guard, which other inputs must pass to use the same executable. */
#ifndef TRM_BASE_SIZE_H
#define TRM_BASE_SIZE_H

#include <tremula/sizes.h>

#include "base/text.h"

typedef struct trm_symbols trm_symbols;

/* They live as long as the arena, which must not move. */
trm_symbols *trm_symbols_new(trm_arena *arena);
/* Makes them, which may be NULL, the current ones until the nearest TRM_ENTER ends. */
void trm_use_symbols(trm_symbols *symbols);
trm_symbols *trm_current_symbols(void);
/* Until their next trm_use_symbols, no equation replaces a symbol, so each handle stays the only
 * one of its polynomial. Passes rely on that. */
void trm_freeze_symbols(void);

/* Stands for the number at `slot` among those that each call gives. It is a symbol if it `varies`
 * and is at least 2. Otherwise it is `value`, and that is a guard. */
trm_size trm_size_given(int slot, int64_t value, bool varies, const char *name);

enum { TRM_SIZE_TAG = 0x5EED51, TRM_SIZE_TAG_SHIFT = 40 };
bool trm_is_handle_of(const trm_symbols *symbols, trm_size x);
static inline bool trm_is_symbolic(trm_size x) {
  return x >> TRM_SIZE_TAG_SHIFT == TRM_SIZE_TAG && trm_is_handle_of(trm_current_symbols(), x);
}
/* Whether any aligned word of a struct is symbolic. */
bool trm_holds_symbols(const void *words, size_t bytes);

/* Gives each such word its hint. */
void trm_take_hints(void *words, size_t bytes);

/* Arithmetic. Division rounds down, and a divisor is positive. */

trm_size trm_symbolic_sum(trm_size a, trm_size b);
trm_size trm_symbolic_difference(trm_size a, trm_size b);
trm_size trm_symbolic_product(trm_size a, trm_size b);

static inline trm_size trm_size_add(trm_size a, trm_size b) {
  return trm_is_symbolic(a) || trm_is_symbolic(b) ? trm_symbolic_sum(a, b) : a + b;
}
static inline trm_size trm_size_sub(trm_size a, trm_size b) {
  return trm_is_symbolic(a) || trm_is_symbolic(b) ? trm_symbolic_difference(a, b) : a - b;
}
static inline trm_size trm_size_mul(trm_size a, trm_size b) {
  return trm_is_symbolic(a) || trm_is_symbolic(b) ? trm_symbolic_product(a, b) : a * b;
}
static inline trm_size trm_size_neg(trm_size a) { return trm_size_sub(0, a); }
/* a * b + c. */
static inline trm_size trm_size_mad(trm_size a, trm_size b, trm_size c) {
  return trm_size_add(trm_size_mul(a, b), c);
}
trm_size trm_size_product(const trm_size *sizes, int count);
trm_size trm_size_div(trm_size a, trm_size b);
trm_size trm_size_mod(trm_size a, trm_size b);
trm_size trm_size_ceil_div(trm_size a, trm_size b);
/* The product, rounded to float32 and then down, as Resize does it. */
trm_size trm_size_scaled(trm_size a, float scale);

/* Whether `a` is `b` times a polynomial, for all values. If so, gives that unless asked for none.
 */
bool trm_size_divides(trm_size b, trm_size a, trm_size *out_quotient);
/* The largest number that does divide it so. */
int64_t trm_size_factor(trm_size a);
/* In its present form, given the symbols that equations have since replaced. */
static inline trm_size trm_size_settled(trm_size a) { return trm_size_add(a, 0); }

/* For heuristics and messages. It adds no guard. */
int64_t trm_hint(trm_size a);
/* The hint, with a guard. */
int64_t trm_size_fix(trm_size a);

/* The same for every current symbol. */
void trm_fix_symbols(void);

/* Questions. Either answer is a guard. An equation that holds also replaces a symbol, if it can. */

bool trm_size_eq(trm_size a, trm_size b);
bool trm_size_le(trm_size a, trm_size b);
static inline bool trm_size_lt(trm_size a, trm_size b) { return !trm_size_le(b, a); }
static inline trm_size trm_size_min(trm_size a, trm_size b) { return trm_size_le(a, b) ? a : b; }
static inline trm_size trm_size_max(trm_size a, trm_size b) { return trm_size_le(a, b) ? b : a; }
static inline trm_size trm_size_abs(trm_size a) { return trm_size_le(0, a) ? a : trm_size_neg(a); }

/* For optimisations, to which no is always a safe answer. Yes is a guard. It is given only if it
 * also holds for far larger symbols, so that a small hint does not pick a plan for small sizes. */
bool trm_size_stays_below(trm_size a, trm_size b);
/* Likewise, a = quotient * b + remainder, in polynomials. `a` is not negative. */
bool trm_size_splits(trm_size a, trm_size b, trm_size *out_quotient, trm_size *out_remainder);

/* What holds of every value that passes the guards so far. */
typedef struct trm_size_bounds {
  int64_t low, high;
} trm_size_bounds;
trm_size_bounds trm_bounds_of(trm_size a);

/* "2*batch+1". Symbols have users' names, so it is not for generated code. */
void trm_print_size(trm_text *text, trm_size a);
/* The same, in scratch memory. */
const char *trm_show_size(trm_size a);

#endif
