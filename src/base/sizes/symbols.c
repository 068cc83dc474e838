/* Symbols, the handles of expressions, and arithmetic on them. */
#include "base/sizes/symbols.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { INDEX_SHIFT = 16, MAX_EXPRESSIONS = 1 << (TRM_SIZE_TAG_SHIFT - INDEX_SHIFT) };

trm_symbols *trm_symbols_new(trm_arena *arena) {
  trm_symbols *symbols = TRM_NEW(arena, trm_symbols, 1);
  symbols->arena = symbols->known_slots.arena = symbols->known_atoms.arena = arena;
  symbols->known_expressions.arena = symbols->known_guards.arena = arena;
  return symbols;
}

trm_symbols *trm_current_symbols(void) {
  const trm_frame *frame = trm_current_frame();
  return frame ? frame->symbols : NULL;
}

void trm_use_symbols(trm_symbols *symbols) {
  trm_current_frame()->symbols = symbols;
  if (symbols) symbols->is_frozen = false;
}

void trm_freeze_symbols(void) {
  if (trm_current_symbols()) trm_current_symbols()->is_frozen = true;
}

/* The low bits are a checksum, so that plain arithmetic on a handle does not give another. */
static trm_size handle_of(int index) {
  uint32_t checksum = ((uint32_t)index + 1) * 0x9E3779B1U >> INDEX_SHIFT;
  return (int64_t)TRM_SIZE_TAG << TRM_SIZE_TAG_SHIFT | (int64_t)index << INDEX_SHIFT | checksum;
}

int trm_expression_index(trm_size handle) {
  return (int)(handle >> INDEX_SHIFT & (MAX_EXPRESSIONS - 1));
}

bool trm_is_handle_of(const trm_symbols *symbols, trm_size x) {
  int index = trm_expression_index(x);
  return symbols && index < symbols->expressions.count && x == handle_of(index);
}

bool trm_holds_symbols(const void *words, size_t bytes) {
  if (!trm_current_symbols()) return false;
  for (size_t i = 0; i < bytes / sizeof(trm_size); i++)
    if (trm_is_symbolic(((const trm_size *)words)[i])) return true;
  return false;
}

static trm_expression *expression_of(trm_size handle) {
  return &trm_current_symbols()->expressions.at[trm_expression_index(handle)];
}

trm_atom *trm_atom_at(int number) { return &trm_current_symbols()->atoms.at[number - 1]; }

int64_t trm_hint(trm_size a) { return trm_is_symbolic(a) ? expression_of(a)->hint : a; }

void trm_take_hints(void *words, size_t bytes) {
  for (trm_size *word = words; word < (trm_size *)words + bytes / sizeof *word; word++)
    *word = trm_hint(*word);
}

static trm_polynomial single(trm_term term) {
  return (trm_polynomial){trm_copy(trm_scratch(), &term, sizeof term), term.coefficient != 0};
}

trm_polynomial trm_terms_of(trm_size a) {
  return trm_is_symbolic(a) ? expression_of(a)->polynomial : single((trm_term){.coefficient = a});
}

static int64_t value_at_hints(trm_polynomial p) {
  int64_t sum = 0;
  bool overflows = false;
  for (int t = 0; t < p.count; t++) {
    int64_t product = p.at[t].coefficient;
    for (int i = 0; i < TRM_MAX_DEGREE && p.at[t].atoms[i]; i++)
      overflows |= __builtin_mul_overflow(product, trm_atom_at(p.at[t].atoms[i])->hint, &product);
    overflows |= __builtin_add_overflow(sum, product, &sum);
  }
  TRM_REQUIRE(!overflows && sum > -TRM_SIZE_LIMIT && sum < TRM_SIZE_LIMIT, "a size is too large");
  return sum;
}

trm_size trm_size_from(trm_polynomial p) {
  if (!p.count) return 0;
  if (!p.at[0].atoms[0]) return p.at[0].coefficient;
  trm_symbols *symbols = trm_current_symbols();
  size_t bytes = (size_t)p.count * sizeof *p.at;
  void **known = trm_table_slot(&symbols->known_expressions, p.at, bytes);
  if (!*known) {
    if (symbols->expressions.count == MAX_EXPRESSIONS)
      trm_raise(TRM_UNSUPPORTED, "there are over %d different sizes", MAX_EXPRESSIONS);
    trm_size handle = handle_of(symbols->expressions.count);
    TRM_PUSH(symbols->arena, symbols->expressions,
             (trm_expression){.polynomial = {trm_copy(symbols->arena, p.at, bytes), p.count},
                              .hint = value_at_hints(p),
                              .settled = handle});
    *known = (void *)handle;
  }
  return (trm_size)*known;
}

static trm_polynomial settled_terms(trm_size a);

static trm_polynomial after_replacement(int number) {
  const trm_atom *atom = trm_atom_at(number);
  return atom->is_replaced ? settled_terms(atom->replacement)
                           : single((trm_term){1, {(uint16_t)number}});
}

static trm_polynomial settled_terms(trm_size a) {
  if (!trm_is_symbolic(a)) return trm_terms_of(a);
  int replacements = trm_current_symbols()->replacements;
  if (expression_of(a)->settled_at != replacements) {
    trm_size settled = trm_size_from(trm_substitute(trm_terms_of(a), after_replacement));
    expression_of(a)->settled = settled;
    expression_of(a)->settled_at = replacements;
  }
  return trm_terms_of(expression_of(a)->settled);
}

trm_size trm_atom_size(const trm_atom *atom) {
  trm_symbols *symbols = trm_current_symbols();
  int64_t key[] = {atom->kind, atom->slot, atom->operands[0], atom->operands[1], 0};
  memcpy(&key[TRM_COUNT(key) - 1], &atom->scale, sizeof atom->scale);
  void **known = trm_table_slot(&symbols->known_atoms, key, sizeof key);
  if (!*known) {
    if (symbols->atoms.count == UINT16_MAX)
      trm_raise(TRM_UNSUPPORTED, "there are over %d symbols and quotients", UINT16_MAX);
    TRM_PUSH(symbols->arena, symbols->atoms, *atom);
    *known = (void *)(intptr_t)symbols->atoms.count;
  }
  return trm_size_from(after_replacement((int)(intptr_t)*known));
}

trm_size trm_size_given(int slot, int64_t value, bool varies, const char *name) {
  trm_symbols *symbols = trm_current_symbols();
  TRM_REQUIRE(!trm_table_find(&symbols->known_slots, &slot, sizeof slot), "slot %d is given twice",
              slot);
  *trm_table_slot(&symbols->known_slots, &slot, sizeof slot) = symbols;
  if (varies && value >= TRM_LEAST_SYMBOL && value < TRM_SIZE_LIMIT)
    return trm_atom_size(&(trm_atom){.kind = TRM_ATOM_SYMBOL,
                                     .slot = slot,
                                     .name = trm_copy_string(symbols->arena, name),
                                     .hint = value,
                                     .bounds = {TRM_LEAST_SYMBOL, TRM_SIZE_LIMIT}});
  TRM_PUSH(symbols->arena, symbols->fixed_slots,
           (trm_fixed_slot){slot, value, trm_copy_string(symbols->arena, name)});
  return value;
}

typedef enum { SUM = 1, DIFFERENCE, PRODUCT, EXACT_QUOTIENT } operation;
#define NO_QUOTIENT INT64_MIN

static trm_size work_out(operation op, trm_size a, trm_size b) {
  trm_polynomial p = settled_terms(a), q = settled_terms(b), remainder = {0};
  if (op == PRODUCT) return trm_size_from(trm_multiply_polynomials(p, q));
  if (op != EXACT_QUOTIENT)
    return trm_size_from(trm_add_multiple(p, &(trm_term){.coefficient = op == SUM ? 1 : -1}, q));
  trm_polynomial quotient = q.count ? trm_divide_polynomials(p, q, &remainder) : q;
  return q.count && !remainder.count ? trm_size_from(quotient) : NO_QUOTIENT;
}

static trm_size remembered(operation op, trm_size a, trm_size b) {
  trm_symbols *symbols = trm_current_symbols();
  if (!symbols->memos) symbols->memos = TRM_NEW(symbols->arena, trm_memo, 1 << TRM_MEMO_BITS);
  trm_memo *memo =
      &symbols->memos[trm_hash((int64_t[]){a, b, op}, 3 * sizeof a) >> (64 - TRM_MEMO_BITS)];
  if (memo->a != a || memo->b != b || memo->operation != (int)op ||
      memo->replacements != symbols->replacements) {
    trm_arena mark = *trm_scratch();
    trm_size result = work_out(op, a, b);
    *memo = (trm_memo){a, b, result, op, symbols->replacements};
    trm_arena_rewind(trm_scratch(), mark);
  }
  return memo->result;
}

trm_size trm_symbolic_sum(trm_size a, trm_size b) { return remembered(SUM, a, b); }
trm_size trm_symbolic_difference(trm_size a, trm_size b) { return remembered(DIFFERENCE, a, b); }
trm_size trm_symbolic_product(trm_size a, trm_size b) { return remembered(PRODUCT, a, b); }

trm_size trm_size_product(const trm_size *sizes, int count) {
  trm_size product = 1;
  for (int i = 0; i < count; i++) product = trm_size_mul(product, sizes[i]);
  return product;
}

bool trm_size_divides(trm_size b, trm_size a, trm_size *out_quotient) {
  if (!trm_is_symbolic(a) && !trm_is_symbolic(b)) {
    bool divides = b && a % b == 0;
    if (divides && out_quotient) *out_quotient = a / b;
    return divides;
  }
  trm_size quotient = remembered(EXACT_QUOTIENT, a, b);
  if (quotient != NO_QUOTIENT && out_quotient) *out_quotient = quotient;
  return quotient != NO_QUOTIENT;
}

int64_t trm_size_factor(trm_size a) {
  return trm_is_symbolic(a) ? trm_common_factor((trm_term){0}, settled_terms(a)).coefficient
                            : llabs(a);
}

static trm_size quotient_atom(trm_size a, trm_size b) {
  trm_size_bounds top = trm_bounds_of(a), bottom = trm_bounds_of(b);
  trm_size_bounds bounds = {-TRM_SIZE_LIMIT, TRM_SIZE_LIMIT};
  if (bottom.low > 0) {
    bounds.low = trm_floor_div(top.low, top.low < 0 ? bottom.low : bottom.high);
    if (top.high < TRM_SIZE_LIMIT) bounds.high = TRM_MAX(top.high, 0) / bottom.low;
  }
  return trm_atom_size(&(trm_atom){.kind = TRM_ATOM_QUOTIENT,
                                   .operands = {a, b},
                                   .hint = trm_floor_div(trm_hint(a), trm_hint(b)),
                                   .bounds = bounds});
}

static trm_size over(trm_polynomial p, trm_term factor) {
  return trm_size_from(trm_divide_polynomials(p, (trm_polynomial){&factor, 1}, NULL));
}

/* Equal quotients should have one form. So whole multiples of the divisor come out, and what
 * is left is put in its lowest terms: (4x + 6y + 11) / 4 is x + 2 + (3y + 1) / 2. */
static trm_size divide_by_number(trm_size a, int64_t b) {
  trm_polynomial rest, p = trm_terms_of(a);
  int64_t constant = trm_take_constant_term(&p), carried = trm_floor_div(constant, b);
  trm_size whole = trm_size_from(trm_divide_polynomials(p, trm_terms_of(b), &rest));
  whole = trm_size_add(whole, carried);
  if (!rest.count) return whole;
  trm_term common = trm_common_factor((trm_term){.coefficient = b}, rest);
  trm_size top = trm_size_add(over(rest, common), (constant - carried * b) / common.coefficient);
  return trm_size_add(whole, quotient_atom(top, b / common.coefficient));
}

trm_size trm_size_div(trm_size a, trm_size b) {
  a = trm_size_settled(a);
  b = trm_size_settled(b);
  TRM_ASSERT(trm_size_lt(0, b));
  if (!trm_is_symbolic(b)) return trm_is_symbolic(a) ? divide_by_number(a, b) : trm_floor_div(a, b);
  trm_size exact;
  if (trm_size_divides(b, a, &exact)) return exact;
  trm_polynomial p = trm_terms_of(a), q = trm_terms_of(b);
  trm_term common = trm_common_factor(trm_common_factor((trm_term){0}, p), q);
  trm_size top = over(p, common), bottom = over(q, common);
  return !trm_is_symbolic(bottom) && bottom > 0 ? trm_size_div(top, bottom) : quotient_atom(a, b);
}

trm_size trm_size_mod(trm_size a, trm_size b) {
  return trm_size_sub(a, trm_size_mul(trm_size_div(a, b), b));
}

trm_size trm_size_ceil_div(trm_size a, trm_size b) {
  trm_size exact;
  if (trm_size_divides(b, a, &exact)) return exact;
  return trm_size_add(trm_size_div(trm_size_sub(a, 1), b), 1);
}

trm_size trm_size_scaled(trm_size a, float scale) {
  a = trm_size_settled(a);
  if (!trm_is_symbolic(a)) return trm_scale_size(a, scale);
  return trm_atom_size(&(trm_atom){.kind = TRM_ATOM_SCALED,
                                   .operands = {a},
                                   .scale = scale,
                                   .hint = trm_scale_size(trm_hint(a), scale),
                                   .bounds = {0, TRM_SIZE_LIMIT}});
}

static void print_operand(trm_text *text, trm_size a) {
  bool is_sum = trm_terms_of(a).count > 1;
  trm_append(text, "%s", is_sum ? "(" : "");
  trm_print_size(text, a);
  trm_append(text, "%s", is_sum ? ")" : "");
}

static void print_atom(trm_text *text, const trm_atom *atom) {
  if (atom->kind == TRM_ATOM_SYMBOL) {
    trm_append(text, "%s", atom->name);
    return;
  }
  trm_append(text, "floor(");
  print_operand(text, atom->operands[0]);
  if (atom->kind == TRM_ATOM_SCALED) {
    trm_append(text, "*%g", atom->scale);
  } else {
    trm_append(text, "/");
    print_operand(text, atom->operands[1]);
  }
  trm_append(text, ")");
}

void trm_print_size(trm_text *text, trm_size a) {
  if (!trm_is_symbolic(a)) {
    trm_append(text, "%" PRId64, a);
    return;
  }
  trm_polynomial p = trm_terms_of(a);
  for (const trm_term *term = p.at; term < p.at + p.count; term++) {
    bool has_number = llabs(term->coefficient) != 1 || !term->atoms[0];
    trm_append(text, "%s", term->coefficient < 0 ? "-" : term > p.at ? "+" : "");
    if (has_number) trm_append(text, "%lld", llabs(term->coefficient));
    for (int i = TRM_MAX_DEGREE, printed = has_number; i--;) {
      if (!term->atoms[i]) continue;
      trm_append(text, "%s", printed++ ? "*" : "");
      print_atom(text, trm_atom_at(term->atoms[i]));
    }
  }
}

const char *trm_show_size(trm_size a) {
  trm_text text = {.arena = trm_scratch()};
  trm_print_size(&text, a);
  return text.chars;
}
