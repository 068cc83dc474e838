/* Each element becomes an unsigned key with the same order. Radix selection drops those that cannot
 * have a wanted rank, and a radix sort orders the rest. Both keep ties in order, and take time in
 * proportion to the length, whatever the data. */

#include "base/pool.h"
#include "runtime/cpu/lines.h"

enum {
  DIGIT_BITS = 8,
  DIGITS = 1 << DIGIT_BITS,
  SHORT_LINE = 48, /* Insertion sorts it faster. */
  BLOCK = 64,      /* Keys that are made at a time. */
  SAMPLE = 32,     /* One part in so many of a line gives a bound for its first few ranks. */
  TASK_ELEMENTS = 4096,
};

typedef struct {
  uint64_t key;
  int64_t index;
} item;

typedef struct {
  item *at, *spare; /* Each has room for the line. */
  int64_t count;
} items;

typedef struct {
  const trm_sort_params *params;
  const trm_buffers *io;
  trm_dtype dtype;
  int64_t lines, length, wanted, lines_a_task;
} sorting;

static sorting sorting_of(const trm_operation *op, const trm_buffers *io) {
  const trm_type *type = op->inputs[0];
  trm_lines lines = trm_lines_along(type, type->rank - 1);
  return (sorting){op->params,
                   io,
                   type->dtype,
                   lines.outer,
                   lines.length,
                   op->outputs[0]->dims[type->rank - 1],
                   trm_ceil_div(TASK_ELEMENTS, lines.length)};
}

static int width_of(const trm_operation *op, const sorting *s) {
  return (int)TRM_MIN(op->threads, trm_ceil_div(s->lines, s->lines_a_task));
}

/* A float's key is its signed magnitude, so that both zeros tie. All NaNs get the largest. Gives
 * whether any key is at most `bound`. */
#define DEFINE_KEYS(name, word, unsigned_word, infinity)                                       \
  static bool name(unsigned_word keys[], const char *data, int64_t count, bool is_float,       \
                   bool is_descending, unsigned_word bound) {                                  \
    const unsigned_word sign = ~((unsigned_word)-1 >> 1), flip = is_descending ? ~sign : sign; \
    word any = 0;                                                                              \
    typedef unsigned_word loose __attribute__((aligned(1), may_alias));                        \
    const word if_float = -(word)is_float;                                                     \
    _Pragma("omp simd reduction(|:any)") for (int64_t i = 0; i < count; i++) {                 \
      word x = (word)((const loose *)data)[i], magnitude = x & (word)~sign,                    \
           negative = -(word)(x < 0) & if_float;                                               \
      word is_nan = -(word)(magnitude > (infinity)) & if_float,                                \
           ordered = (x ^ (negative & (word)~sign)) - negative;                                \
      keys[i] = (unsigned_word)((ordered & ~is_nan) | (is_nan & ((infinity) + 1))) ^ flip;     \
      any |= -(word)(keys[i] <= bound);                                                        \
    }                                                                                          \
    return any;                                                                                \
  }

DEFINE_KEYS(make_short_keys, int32_t, uint32_t, 0x7f800000)
DEFINE_KEYS(make_long_keys, int64_t, uint64_t, 0x7ff0000000000000)

/* Lists those of a line's first `length` elements whose keys are at most `bound`. */
static void list_items(const sorting *s, int64_t line, int64_t length, uint64_t bound,
                       items *list) {
  int64_t bytes = (int64_t)trm_dtype_size(s->dtype), count = 0;
  bool is_float = trm_is_float(s->dtype), is_descending = s->params->is_descending;
  item *out = list->at;
  for (int64_t first = 0; first < length; first += BLOCK) {
    const char *data = (const char *)s->io->in[0] + (line * s->length + first) * bytes;
    int64_t size = TRM_MIN(BLOCK, length - first);
    uint32_t short_keys[BLOCK];
    uint64_t long_keys[BLOCK];
    bool is_short = bytes == sizeof *short_keys;
    if (is_short
            ? !make_short_keys(short_keys, data, size, is_float, is_descending, (uint32_t)bound)
            : !make_long_keys(long_keys, data, size, is_float, is_descending, bound))
      continue;
    for (int64_t i = 0; i < size; i++) {
      uint64_t key = is_short ? short_keys[i] : long_keys[i];
      out[count] = (item){key, first + i};
      count += key <= bound;
    }
  }
  list->count = count;
}

/* Gives how many bits the keys' distances from the least take. */
static int spread_of(const items *list, uint64_t *out_least) {
  uint64_t least = UINT64_MAX, most = 0;
  for (int64_t i = 0; i < list->count; i++) {
    least = TRM_MIN(least, list->at[i].key);
    most = TRM_MAX(most, list->at[i].key);
  }
  *out_least = least;
  return most > least ? 64 - __builtin_clzll(most - least) : 0;
}

/* Keeps the items whose leading digit is that of a wanted rank, for as long as that pays. Gives the
 * rank that `first` has among those. */
static int64_t narrow(items *list, int64_t first, int64_t wanted) {
  for (int round = 0; round < 64 / DIGIT_BITS && list->count > SHORT_LINE + 2 * wanted; round++) {
    uint64_t least;
    int bits = spread_of(list, &least), shift = TRM_MAX(bits - DIGIT_BITS, 0);
    if (!bits) break;
    int64_t counts[DIGITS] = {0}, kept = 0, all = list->count;
    item *at = list->at;
    for (int64_t i = 0; i < all; i++) counts[(at[i].key - least) >> shift]++;
    uint64_t low = 0, high;
    for (; counts[low] <= first; low++) first -= counts[low];
    for (high = low; (kept += counts[high]) < first + wanted;) high++;
    if (kept == all) break;
    kept = 0;
    for (int64_t i = 0; i < all; i++) {
      item each = at[i];
      at[kept] = each;
      kept += ((each.key - least) >> shift) - low <= high - low;
    }
    list->count = kept;
  }
  return first;
}

static void insertion_sort(item *at, int64_t count) {
  for (int64_t i = 1, j; i < count; i++) {
    item each = at[i];
    for (j = i; j && at[j - 1].key > each.key; j--) at[j] = at[j - 1];
    at[j] = each;
  }
}

static void sort_items(items *list) {
  if (list->count <= SHORT_LINE) {
    insertion_sort(list->at, list->count);
    return;
  }
  uint64_t least;
  for (int shift = 0, bits = spread_of(list, &least); shift < bits; shift += DIGIT_BITS) {
    int64_t starts[DIGITS + 1] = {0}, count = list->count;
    item *from = list->at, *to = list->spare;
    for (int64_t i = 0; i < count; i++) starts[((from[i].key - least) >> shift) % DIGITS + 1]++;
    for (int i = 1; i < DIGITS; i++) starts[i] += starts[i - 1];
    for (int64_t i = 0; i < count; i++)
      to[starts[((from[i].key - least) >> shift) % DIGITS]++] = from[i];
    *list = (items){to, from, count};
  }
}

/* Gives the item of rank `first`. The other wanted ones follow it. */
static const item *rank_items(items *list, int64_t first, int64_t wanted) {
  first = narrow(list, first, wanted);
  sort_items(list);
  return list->at + first;
}

static void sort_lines(const void *context, int64_t task, int thread) {
  const sorting *s = context;
  item *scratch = (item *)s->io->out[1] + 2 * s->length * thread;
  int64_t first = s->params->first_rank, end = first + s->wanted, sample = s->length / SAMPLE;
  for (int64_t line = task * s->lines_a_task;
       line < TRM_MIN((task + 1) * s->lines_a_task, s->lines); line++) {
    items list = {scratch, scratch + s->length};
    uint64_t bound = UINT64_MAX;
    if (4 * end <= sample) { /* No rank of the whole line has a larger key than in a part of it. */
      list_items(s, line, sample, bound, &list);
      bound = rank_items(&list, end - 1, 1)->key;
    }
    list_items(s, line, s->length, bound, &list);
    const item *ranked = rank_items(&list, first, s->wanted);
    int64_t *out = (int64_t *)s->io->out[0] + line * s->wanted;
    for (int64_t i = 0; i < s->wanted; i++) out[i] = ranked[i].index;
  }
}

static void run(const trm_operation *op, const trm_buffers *io) {
  sorting s = sorting_of(op, io);
  trm_parallel(width_of(op, &s), trm_ceil_div(s.lines, s.lines_a_task), sort_lines, &s);
}

static void resize(const trm_operation *op) {
  sorting s = sorting_of(op, NULL);
  op->outputs[1]->dims[0] = 2 * s.length * (int64_t)sizeof(item) * width_of(op, &s);
}

const trm_routine trm_cpu_sort_routine = {"Sort", run, resize, .needs_scratch = true};
