#include "runtime/cpu/interpreter.h"

#include <stdlib.h>
#include <string.h>

/* One call. A step's lanes are current while its stamp is the block's or, if it is full, that of
 * the iteration of the reduced loops. */
typedef struct {
  const trm_interpretation *kernel;
  void *const *arguments;
  const char *tile; /* At the block's first element. */
  int64_t tile_stride;
  int64_t index[TRM_MAX_LOOPS], rows, columns, groups;
  int64_t clock, block_stamp, tap_stamp, stamps[TRM_MOST_STEPS];
  trm_lanes values[TRM_MOST_STEPS];
  _Alignas(64) char slots[TRM_BLOCK_BYTES], spare[2][TRM_MOST_BLOCK_LANES * sizeof(int64_t)];
} machine;

/* NOLINTBEGIN(bugprone-macro-parentheses): these macros take types. */
#define LOOSE(type) typedef type loose_##type __attribute__((aligned(1), may_alias))
LOOSE(int8_t);
LOOSE(uint8_t);
LOOSE(int16_t);
LOOSE(uint16_t);
LOOSE(int32_t);
LOOSE(int64_t);

/* Does `action(stored, lane)` with the C types in which elements lie in memory and in lanes. */
#define BY_TYPE(dtype, action)                                                                  \
  switch (trm_dtype_size(dtype) + 16 * (size_t)((dtype) == TRM_INT8 || (dtype) == TRM_INT16)) { \
  case 1: action(uint8_t, int32_t); break;                                                      \
  case 2: action(uint16_t, int32_t); break;                                                     \
  case 4: action(int32_t, int32_t); break;                                                      \
  case 8: action(int64_t, int64_t); break;                                                      \
  case 16 + 1: action(int8_t, int32_t); break;                                                  \
  default: action(int16_t, int32_t);                                                            \
  }

void trm_fill_lanes(trm_dtype dtype, void *lanes, int64_t count, trm_scalar value) {
  uint64_t bits = 0;
  trm_store(dtype, &bits, 0, value);
#define FILL(stored, lane) \
  for (int64_t i = 0; i < count; i++) ((loose_##lane *)lanes)[i] = *(loose_##stored *)&bits
  BY_TYPE(dtype, FILL) /* NOLINT(bugprone-signed-char-misuse) */
}

static bool reduces_lanes(const machine *m) { return m->kernel->reduced >> m->kernel->vector & 1; }
static bool reduces_rows(const machine *m) { return m->kernel->reduced >> m->kernel->row & 1; }
static int64_t rows_of(const machine *m, const trm_instruction *step) {
  return step->by_row ? m->rows : 1;
}
static int64_t groups_of(const machine *m, const trm_instruction *step) {
  return step->by_lane ? m->groups : 1;
}

static char *lane_at(trm_lanes lanes, int64_t bytes, int64_t row, int64_t lane) {
  return lanes.at + row * lanes.row_step + lane / TRM_GROUP * lanes.group_step +
         lane % TRM_GROUP * bytes;
}

/* The step's own room in the block. */
static trm_lanes slot_of(machine *m, const trm_instruction *step) {
  int64_t group = TRM_GROUP * step->lane_bytes;
  return (trm_lanes){m->slots + step->slot, step->by_row ? groups_of(m, step) * group : 0,
                     step->by_lane ? group : 0};
}

static void spread(char *group, int64_t bytes) {
  if (bytes == sizeof(int32_t))
    for (int i = 1; i < TRM_GROUP; i++) ((loose_int32_t *)group)[i] = *(loose_int32_t *)group;
  else
    for (int i = 1; i < TRM_GROUP; i++) ((loose_int64_t *)group)[i] = *(loose_int64_t *)group;
}

static void apply_plainly(const trm_instruction *step, const trm_lanes *lanes, int64_t rows,
                          int64_t groups) {
  int64_t bytes = trm_lane_bytes(step->from), own = step->lane_bytes;
  for (int64_t row = 0; row < rows; row++)
    for (int64_t lane = 0; lane < groups * TRM_GROUP; lane++) {
      const char *first = lane_at(lanes[1], bytes, row, lane);
      trm_scalar x = trm_load(step->fn == TRM_BITCAST ? step->dtype : step->from, first, 0);
      if (step->fn == TRM_CAST)
        x = trm_convert(x, step->from, step->dtype);
      else if (step->fn != TRM_BITCAST)
        x = trm_apply(step->fn, step->from, x,
                      trm_load(step->from, lane_at(lanes[2], bytes, row, lane), 0));
      char *out = lane_at(lanes[0], own, row, lane);
      if (step->fn == TRM_BITCAST && trm_is_float(step->dtype)) /* A NaN keeps its bits. */
        memcpy(memset(out, 0, (size_t)own), first, trm_dtype_size(step->dtype));
      else
        trm_fill_lanes(step->dtype, out, 1, x);
    }
}

static void apply(const trm_instruction *step, const trm_lanes lanes[4], int64_t rows,
                  int64_t groups) {
  if (step->loop)
    step->loop(lanes, rows, groups);
  else
    apply_plainly(step, lanes, rows, groups);
}

static trm_lanes value_of(machine *m, int index);

/* Memory. */

/* Where some lanes of a row lie, in elements from the step's argument. */
typedef struct {
  int64_t start, stride, count;
  const int64_t *places; /* If not NULL, it has that of each lane, or NOWHERE. */
} strip;

#define NOWHERE INT64_MIN /* An index is out of range. */

static int64_t dot(const machine *m, const trm_size *strides) {
  int64_t sum = 0;
  for (int i = 1; i < m->kernel->loop_count; i++) sum += m->index[i] * strides[i];
  return sum;
}

/* `origin` is the dot of its strides, or else of the loops' units. */
static strip locate(machine *m, const trm_instruction *step, int64_t origin, int64_t row,
                    int64_t first, int64_t count, int64_t *places) {
  const trm_interpretation *k = m->kernel;
  const trm_size *strides = step->strides ? step->strides : k->units;
  strip s = {origin + (k->row ? row * strides[k->row] : 0) + first * strides[k->vector],
             strides[k->vector], count};
  if (step->strides && !step->indexed.size) return s;
  const trm_instruction *index = step->indexed.size ? &k->steps[step->in[step->inputs - 1]] : NULL;
  for (int64_t i = 0; i < count; i++) {
    int64_t at = s.start + i * s.stride;
    places[i] = step->strides ? at : trm_view_position(step->view, at) - step->view->offset;
    if (!index) continue;
    const char *lane =
        lane_at(m->values[index - k->steps], trm_lane_bytes(index->dtype), row, first + i);
    int64_t x =
        index->dtype == TRM_INT32 ? *(const loose_int32_t *)lane : *(const loose_int64_t *)lane;
    if (x < 0) x += step->indexed.size;
    places[i] = x >= 0 && x < step->indexed.size ? places[i] + x * step->indexed.stride : NOWHERE;
    if (step->strides && !index->by_lane && places[0] != NOWHERE)
      return (strip){places[0], s.stride, count};
  }
  s.places = places;
  return s;
}

/* The rest of the last group becomes zero. */
static void read_strip(trm_dtype dtype, const void *memory, strip s, char *lanes) {
#define READ(stored, lane)                                                                         \
  do {                                                                                             \
    const loose_##stored *in = memory;                                                             \
    loose_##lane *out = (void *)lanes;                                                             \
    if (s.count % TRM_GROUP)                                                                       \
      memset(out + s.count / TRM_GROUP * TRM_GROUP, 0, sizeof(lane[TRM_GROUP]));                   \
    if (s.places)                                                                                  \
      for (int64_t i = 0; i < s.count; i++) out[i] = s.places[i] == NOWHERE ? 0 : in[s.places[i]]; \
    else if (s.stride != 1)                                                                        \
      for (int64_t i = 0; i < s.count; i++) out[i] = in[s.start + i * s.stride];                   \
    else if (sizeof(stored) == sizeof(lane))                                                       \
      memcpy(out, in + s.start, (size_t)s.count * sizeof(lane));                                   \
    else                                                                                           \
      _Pragma("omp simd") for (int64_t i = 0; i < s.count; i++) out[i] = in[s.start + i];          \
  } while (0)
  BY_TYPE(dtype, READ) /* NOLINT(bugprone-signed-char-misuse) */
  if (dtype != TRM_BOOL) return;
#pragma omp simd
  for (int64_t i = 0; i < s.count; i++) ((int32_t *)lanes)[i] = ((int32_t *)lanes)[i] != 0;
}

/* `step` is 1 or, if all lanes are alike, 0. */
static void write_strip(trm_dtype dtype, void *memory, strip s, const char *lanes, int64_t step) {
#define WRITE(stored, lane)                                                                       \
  do {                                                                                            \
    const loose_##lane *in = (const void *)lanes;                                                 \
    loose_##stored *out = memory;                                                                 \
    if (s.places) {                                                                               \
      for (int64_t i = 0; i < s.count; i++)                                                       \
        if (s.places[i] != NOWHERE) out[s.places[i]] = (stored)in[i * step];                      \
    } else if (s.stride != 1 || !step) {                                                          \
      for (int64_t i = 0; i < s.count; i++) out[s.start + i * s.stride] = (stored)in[i * step];   \
    } else if (sizeof(stored) == sizeof(lane)) {                                                  \
      memmove(out + s.start, in, (size_t)s.count * sizeof(lane));                                 \
    } else {                                                                                      \
      _Pragma("omp simd") for (int64_t i = 0; i < s.count; i++) out[s.start + i] = (stored)in[i]; \
    }                                                                                             \
  } while (0)
  BY_TYPE(dtype, WRITE)
}

/* NOLINTEND(bugprone-macro-parentheses) */

/* Whether an output is in the same place. A store could then change values that are still needed.
 */
static bool is_overwritten(const machine *m, const trm_instruction *load) {
  const trm_instruction *steps = m->kernel->steps;
  for (int i = m->kernel->step_count; i--;)
    if (steps[i].kind == TRM_STEP_STORE &&
        m->arguments[steps[i].argument] == m->arguments[load->argument])
      return true;
  return false;
}

/* Whether the block is in memory as it would be in lanes, but for the distance between rows. */
static bool lies_as_lanes(const machine *m, const trm_instruction *step) {
  return step->strides && !step->indexed.size && step->strides[m->kernel->vector] == 1 &&
         llabs(step->strides[m->kernel->row]) < INT32_MAX / (int64_t)sizeof(double) &&
         m->columns % TRM_GROUP == 0 && step->fills_lane;
}

static trm_lanes in_memory(const machine *m, const trm_instruction *step, int64_t origin) {
  int64_t bytes = step->lane_bytes;
  return (trm_lanes){(char *)m->arguments[step->argument] + origin * bytes,
                     step->strides[m->kernel->row] * bytes, TRM_GROUP * bytes};
}

static trm_lanes load(machine *m, const trm_instruction *step) {
  const trm_interpretation *k = m->kernel;
  if (step->inputs) value_of(m, step->in[0]);
  char *memory = m->arguments[step->argument];
  int64_t bytes = step->lane_bytes, origin = dot(m, step->strides ? step->strides : k->units);
  if (lies_as_lanes(m, step) && !is_overwritten(m, step)) return in_memory(m, step, origin);
  trm_lanes lanes = slot_of(m, step);
  for (int64_t row = 0; row < rows_of(m, step); row++) {
    char *out = lanes.at + row * lanes.row_step;
    read_strip(
        step->dtype, memory,
        locate(m, step, origin, row, 0, step->by_lane ? m->columns : 1, (int64_t *)m->spare[0]),
        out);
    if (!step->by_lane) spread(out, bytes);
  }
  return lanes;
}

static trm_lanes count_positions(machine *m, const trm_instruction *step) {
  trm_lanes lanes = slot_of(m, step);
  int64_t origin = dot(m, step->strides ? step->strides : m->kernel->units),
          bytes = step->lane_bytes;
  for (int64_t row = 0; row < rows_of(m, step); row++) {
    strip s =
        locate(m, step, origin, row, 0, step->by_lane ? m->columns : 1, (int64_t *)m->spare[0]);
    for (int64_t i = 0; i < groups_of(m, step) * TRM_GROUP; i++) {
      int64_t lane = TRM_MIN(i, s.count - 1),
              at = step->view->offset + (s.places ? s.places[lane] : s.start + lane * s.stride);
      char *out = lanes.at + row * lanes.row_step + i * bytes;
      if (step->fills_lane && bytes == sizeof(int32_t))
        *(int32_t *)out = (int32_t)at;
      else
        trm_fill_lanes(step->dtype, out, 1, (trm_scalar){.i = at});
    }
  }
  return lanes;
}

static trm_lanes read_tile(machine *m, const trm_instruction *step) {
  if (m->columns % TRM_GROUP == 0 && m->tile_stride < INT32_MAX / (int64_t)sizeof(float))
    return (trm_lanes){(char *)m->tile, m->tile_stride * (int64_t)sizeof(float),
                       sizeof(float[TRM_GROUP])};
  trm_lanes lanes = slot_of(m, step);
  for (int64_t row = 0; row < m->rows; row++)
    read_strip(step->dtype, m->tile, (strip){row * m->tile_stride, 1, m->columns},
               lanes.at + row * lanes.row_step);
  return lanes;
}

/* Lanes that may meet at one place are combined one after the other. */
static void store(machine *m, const trm_instruction *step) {
  trm_lanes lanes = m->values[step->in[0]], old = {m->spare[1], 0, TRM_GROUP * step->lane_bytes};
  void *memory = m->arguments[step->argument];
  int64_t origin = dot(m, step->strides ? step->strides : m->kernel->units),
          bytes = step->lane_bytes;
  if (step->fn == TRM_SET && lies_as_lanes(m, step)) {
    step->loop((trm_lanes[]){in_memory(m, step, origin), lanes, lanes, lanes}, rows_of(m, step),
               m->groups);
    return;
  }
  int64_t columns = step->by_lane ? m->columns : 1,
          width = step->fn != TRM_SET && reduces_lanes(m) ? 1 : columns;
  for (int64_t row = 0; row < rows_of(m, step); row++)
    for (int64_t first = 0; first < columns; first += width) {
      strip s = locate(m, step, origin, row, first, width, (int64_t *)m->spare[0]);
      trm_lanes new = {lane_at(lanes, bytes, row, first), 0, lanes.group_step};
      if (step->fn != TRM_SET) {
        read_strip(step->dtype, memory, s, old.at);
        if (width == 1)
          new.at = memcpy(memset(old.at + old.group_step, 0, (size_t)old.group_step), new.at,
                          (size_t)bytes);
        apply(step, (trm_lanes[]){old, old, new, new}, 1, trm_ceil_div(width, TRM_GROUP));
        new = old;
      }
      write_strip(step->dtype, memory, s, new.at, new.group_step != 0);
    }
}

/* Steps. */

static trm_lanes compute(machine *m, const trm_instruction *step) {
  trm_lanes lanes[4];
  lanes[0] = slot_of(m, step);
  for (int i = 0; i < 3; i++) lanes[1 + i] = i < step->inputs ? value_of(m, step->in[i]) : lanes[i];
  if (step->is_idle) return lanes[1];
  apply(step, lanes, rows_of(m, step), groups_of(m, step));
  return lanes[0];
}

static trm_lanes value_of(machine *m, int index) {
  const trm_instruction *step = &m->kernel->steps[index];
  int64_t stamp = step->is_full ? m->tap_stamp : m->block_stamp;
  if (m->stamps[index] == stamp) return m->values[index];
  m->stamps[index] = stamp;
  switch (step->kind) {
  case TRM_STEP_LITERAL: return m->values[index] = (trm_lanes){(char *)step->group};
  case TRM_STEP_POSITION: return m->values[index] = count_positions(m, step);
  case TRM_STEP_TILE: return m->values[index] = read_tile(m, step);
  case TRM_STEP_LOAD: return m->values[index] = load(m, step);
  case TRM_STEP_REDUCE: return m->values[index] = slot_of(m, step);
  default: return m->values[index] = compute(m, step);
  }
}

static bool accumulates(const trm_instruction *step, int phase) {
  return step->kind == TRM_STEP_REDUCE && step->phase == phase + 1;
}

static void start_totals(machine *m, const trm_instruction *step) {
  int64_t group = TRM_GROUP * step->lane_bytes;
  for (int64_t i = 0; i < rows_of(m, step) * groups_of(m, step); i++)
    memcpy(m->slots + step->slot + i * group, step->group, (size_t)group);
}

static trm_lanes across(trm_lanes x) { return (trm_lanes){x.at, x.group_step, x.row_step}; }

/* Where the lanes are reduced, a row has one group of totals. The loop then goes across the rows
 * first, so that no sum waits for the one before. */
static void accumulate(machine *m, const trm_instruction *step) {
  trm_lanes totals = slot_of(m, step), terms = value_of(m, step->in[0]);
  if (!reduces_lanes(m)) {
    apply(step, (trm_lanes[]){totals, totals, terms, terms},
          reduces_rows(m) ? m->rows : rows_of(m, step), groups_of(m, step));
    return;
  }
  int64_t whole = m->columns / TRM_GROUP, bytes = step->lane_bytes, rows = rows_of(m, step);
  apply(step, (trm_lanes[]){across(totals), across(totals), across(terms), across(terms)}, whole,
        rows);
  if (whole == m->groups) return;
  trm_lanes rest = {m->spare[0], TRM_GROUP * bytes};
  for (int64_t row = 0; row < rows; row++)
    memcpy(memcpy(rest.at + row * rest.row_step, step->group, (size_t)rest.row_step),
           lane_at(terms, bytes, row, whole * TRM_GROUP), (size_t)(m->columns % TRM_GROUP * bytes));
  apply(step, (trm_lanes[]){totals, totals, rest, rest}, rows, 1);
}

/* Joins each lane with one that lies half as far away each time. The first ends with the total. */
static void join_lanes(machine *m, const trm_instruction *step) {
  trm_lanes totals = slot_of(m, step);
  int64_t bytes = step->lane_bytes, group = TRM_GROUP * bytes, rows = rows_of(m, step);
  for (int64_t half = group / 2; half >= bytes; half /= 2) {
    trm_lanes others = {m->spare[0], group};
    memcpy(mempcpy(others.at, totals.at + half, (size_t)(rows * group - half)), step->group,
           (size_t)half);
    apply(step, (trm_lanes[]){totals, totals, others, others}, rows, 1);
  }
  for (int64_t row = 0; row < rows; row++) spread(totals.at + row * group, bytes);
}

/* All loads come first, since an output may be in the buffer of an input. */
static void run_stores(machine *m, bool are_full, int phase) {
  const trm_interpretation *k = m->kernel;
  for (int turn = 0; turn < 2; turn++)
    for (const trm_instruction *step = k->steps; step < k->steps + k->step_count; step++) {
      if (step->kind != TRM_STEP_STORE || step->is_full != are_full ||
          (are_full && step->phase != phase))
        continue;
      for (int i = 0; !turn && i < step->inputs; i++) value_of(m, step->in[i]);
      if (turn) store(m, step);
    }
}

static void set_columns(machine *m, int64_t first, int64_t end) {
  m->index[m->kernel->vector] = first;
  m->columns = TRM_MIN(end - first, m->kernel->block_lanes);
  m->groups = trm_ceil_div(m->columns, TRM_GROUP);
}

static void set_rows(machine *m, int64_t most) {
  const trm_interpretation *k = m->kernel;
  m->rows = TRM_MIN(TRM_MIN(k->block_lanes / TRM_GROUP / m->groups, most),
                    k->sizes[k->row] - m->index[k->row]);
}

/* Goes to the next iteration of the reduced loops. After the last it is at the first again. */
static bool next_tap(machine *m) {
  const trm_interpretation *k = m->kernel;
  for (int i = k->loop_count; i--;) {
    if (!(k->reduced >> i & 1)) continue;
    int64_t next = m->index[i] + (i == k->vector ? m->columns : i == k->row ? m->rows : 1);
    m->index[i] = next < k->sizes[i] ? next : 0;
    if (i == k->vector) set_columns(m, m->index[i], k->sizes[i]);
    if (i == k->row) set_rows(m, INT64_MAX);
    if (m->index[i]) return true;
  }
  return false;
}

/* If the reduced loops fit one block, later phases find the values of earlier ones. */
static void run_block(machine *m) {
  const trm_interpretation *k = m->kernel;
  m->block_stamp = m->tap_stamp = ++m->clock;
  for (int phase = 0; phase < k->phase_count; phase++) {
    for (int i = 0; i < k->step_count; i++)
      if (accumulates(&k->steps[i], phase)) start_totals(m, &k->steps[i]);
    for (bool goes_on = true; goes_on;) {
      for (int i = 0; i < k->step_count; i++)
        if (accumulates(&k->steps[i], phase)) accumulate(m, &k->steps[i]);
      run_stores(m, true, phase);
      goes_on = next_tap(m);
      if (goes_on || m->tap_stamp != m->block_stamp) m->tap_stamp = ++m->clock;
    }
    for (int i = 0; reduces_lanes(m) && i < k->step_count; i++)
      if (accumulates(&k->steps[i], phase)) join_lanes(m, &k->steps[i]);
  }
  run_stores(m, false, 0);
}

void trm_interpret_kernel(void *const *arguments, int64_t first, int64_t count, const float *tile,
                          int64_t tile_stride, int64_t column, int64_t columns) {
  const trm_interpretation *k = arguments[TRM_MAX_ARGUMENTS - 1];
  machine m;
  m.kernel = k;
  m.arguments = arguments;
  m.tile_stride = tile_stride;
  m.clock = 0;
  memset(m.stamps, 0, (size_t)k->step_count * sizeof *m.stamps);
  int64_t length = k->sizes[k->vector],
          blocks = tile || reduces_lanes(&m) ? 1 : trm_ceil_div(length, k->block_lanes);
  for (int64_t outer = first; outer < first + count; outer += reduces_rows(&m) ? 1 : m.rows) {
    for (int64_t i = k->loop_count, rest = outer / blocks; i--;) {
      bool is_outer = i != k->vector && !(k->reduced >> i & 1) && k->sizes[i] > 1;
      m.index[i] = is_outer ? rest % k->sizes[i] : 0;
      if (is_outer) rest /= k->sizes[i];
    }
    int64_t start = tile ? column : outer % blocks * k->block_lanes,
            end = tile ? column + columns : length;
    set_columns(&m, start, end);
    set_rows(&m, reduces_rows(&m) ? INT64_MAX : blocks > 1 ? 1 : first + count - outer);
    do {
      set_columns(&m, start, end);
      if (tile) m.tile = (const char *)(tile + (outer - first) * tile_stride + start - column);
      run_block(&m);
    } while (tile && (start += m.columns) < end);
  }
}
