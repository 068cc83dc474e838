/* A task copies a chunk of queries into its scratch, and then each block of keys and values in
 * turn. It takes the chunk panel by panel. Scores are made as k q', which puts the queries in the
 * lanes. */
#include "runtime/cpu/attention.h"

#include <math.h>
#include <string.h>

#include "base/bits.h"
#include "base/pool.h"

enum {
  PANEL = TRM_MOST_PANEL_COLUMNS, /* Queries. */
  CHUNK = 4 * PANEL,
  BLOCK = 128,        /* Keys. */
  MOST_OFFSETS = 512, /* No operand is wider, and no chunk longer. */
  TASKS_A_THREAD = 4,

};

/* A bias below the first hides its key from a query that has a score above the second. */
static const float HIDING_BIAS = -1e30F, VISIBLE_SCORE = -1e29F;

typedef struct {
  const trm_attention *a;
  const trm_cpu_attention *params;
  const trm_buffers *io;
  const trm_isa *isa;
  int64_t width, value_width; /* Padded to whole vectors. */
  size_t scratch_bytes;       /* Of one thread. */
  int64_t chunk, parts, round;
} call;

/* A thread's scratch. Queries and result gradients are there twice: in lanes, and in rows. */
typedef struct {
  float *query_lanes, *keys, *values, *scores, *bias, *largest, *sums, *fades;
  float *totals; /* Of the results, or of the queries' gradients. */
  float *queries, *dy, *dy_lanes, *slopes, *dots, *key_totals, *value_totals;
  size_t bytes;
} scratch;

static float *take(uintptr_t base, size_t *used, int64_t floats) {
  float *start = (float *)(base + *used);
  *used += (size_t)trm_ceil_div(floats * (int64_t)sizeof(float), TRM_CACHE_LINE) * TRM_CACHE_LINE;
  return start;
}

static scratch lay_out(const call *c, void *memory, bool is_gradient) {
  scratch s = {0};
  const struct {
    float **place;
    int64_t floats;
  } parts[] = {{&s.query_lanes, CHUNK * c->width},
               {&s.keys, BLOCK * c->width},
               {&s.values, BLOCK * c->value_width},
               {&s.scores, (int64_t)BLOCK * TRM_SCORE_ROW},
               {&s.bias, (int64_t)BLOCK * PANEL},
               {&s.largest, CHUNK},
               {&s.sums, CHUNK},
               {&s.fades, PANEL},
               {&s.totals, CHUNK * (is_gradient ? c->width : c->value_width)},
               {&s.queries, CHUNK * c->width},
               {&s.dy, CHUNK * c->value_width},
               {&s.dy_lanes, CHUNK * c->value_width},
               {&s.slopes, (int64_t)BLOCK * TRM_SCORE_ROW},
               {&s.dots, CHUNK},
               {&s.key_totals, BLOCK * c->width},
               {&s.value_totals, BLOCK * c->value_width}};
  for (int i = 0; i < TRM_COUNT(parts) && (is_gradient || parts[i].place != &s.queries); i++)
    *parts[i].place = take((uintptr_t)memory, &s.bytes, parts[i].floats);
  return s;
}

static int64_t padded(const trm_isa *isa, int64_t count) {
  return trm_ceil_div(count, isa->lanes) * isa->lanes;
}

static call call_of(const trm_operation *op, const trm_buffers *io) {
  const trm_cpu_attention *params = op->params;
  const trm_attention *a = &params->attention;
  const trm_isa *isa = params->isa;
  call c = {a, params, io, isa, padded(isa, a->width), padded(isa, a->value_width)};
  c.scratch_bytes = lay_out(&c, NULL, op->input_count > TRM_RESULT).bytes;
  return c;
}

/* A task's place: one head, and some of its queries. */
typedef struct {
  const call *c;
  scratch s;
  int64_t sample, head, first, count;
} task;

static task start_task(const call *c, int thread, bool is_gradient) {
  return (task){c,
                lay_out(c, (char *)c->io->out[1] + (size_t)thread * c->scratch_bytes, is_gradient)};
}

/* Copies `rows` rows of an operand's `columns` columns, as they are or transposed. */
static void stage(const task *t, float *out, int operand, int64_t row, int64_t rows, int64_t column,
                  int64_t columns, bool transposes) {
  const call *c = t->c;
  const trm_strides *strides = &c->params->strides[operand];
  bool is_shared = operand == TRM_KEY || operand == TRM_VALUE;
  int64_t head = is_shared ? t->head / (c->a->heads / c->a->key_heads) : t->head;
  const float *in = (const float *)c->io->in[operand] + strides->offset +
                    t->sample * strides->of[0] + head * strides->of[1] + row * strides->of[2] +
                    column * strides->of[3];
  int64_t down[MOST_OFFSETS], across[MOST_OFFSETS], lanes = padded(c->isa, rows);
  for (int64_t i = 0; i < rows; i++) down[i] = i * strides->of[2];
  for (int64_t j = 0; j < columns; j++) across[j] = j * strides->of[3];
  /* Spare lanes repeat the last row, so that they see what it sees. */
  for (int64_t i = rows; i < lanes; i++) down[i] = down[rows - 1];
  if (transposes)
    c->isa->pack[TRM_SINGLES](out, lanes, in, across, columns, down, lanes);
  else
    c->isa->pack[TRM_SINGLES](out, padded(c->isa, columns), in, down, rows, across, columns);
}

static void stage_lanes(const task *t, float *out, int operand, int64_t columns) {
  for (int64_t at = 0; at < t->count; at += PANEL)
    stage(t, out + at * columns, operand, t->first + at, TRM_MIN(PANEL, t->count - at), 0, columns,
          true);
}

typedef struct {
  const float *at;
  int64_t rows, depth, row_step, depth_step;
} matrix;

/* Sets, or adds to, `out`, the product of `a` and a panel. */
static void multiply(const call *c, float *out, int64_t out_stride, matrix a, const float *panel,
                     int64_t width, bool accumulates) {
  const trm_tiles *tiles = &c->isa->tiles[TRM_SINGLES];
  int64_t rows[TRM_MOST_TILE_ROWS], most = tiles->rows(width);
  for (int i = 0; i < TRM_COUNT(rows); i++) rows[i] = i * a.row_step;
  trm_segment all = {0, a.depth};
  trm_tile_job job = {.b = panel,
                      .rows = rows,
                      .segments = &all,
                      .segment_count = 1,
                      .a_step = a.depth_step,
                      .width = width,
                      .c_stride = out_stride,
                      .accumulates = accumulates,
                      .prefetch = (uintptr_t)panel};
  for (int64_t done = 0, count; done < a.rows; done += count) {
    /* A last tile of very few rows would be slow, so the last two share what is left. */
    int64_t left = a.rows - done;
    count = left > most && left < 2 * most ? (left + 1) / 2 : TRM_MIN(left, most);
    job.a = a.at + done * a.row_step;
    job.c = out + done * out_stride;
    tiles->by_rows[count - 1](&job);
  }
}

/* How many keys the queries before `end` can see. */
static int64_t keys_seen(const trm_attention *a, int64_t end) {
  return a->is_causal ? TRM_MIN(a->keys, a->start + end) : a->keys;
}

static bool is_hidden(const task *t, const trm_softmax_job *job) {
  float bias = t->c->isa->largest(job->bias, job->keys * job->width);
  bool hides = bias <= HIDING_BIAS;
  for (int64_t j = 0; hides && bias != -INFINITY && j < job->width; j++)
    hides = job->largest[j] > VISIBLE_SCORE;
  return hides;
}

/* Makes the scores of the staged keys, which start at `key`, for the panel at `at` in the chunk.
 * False if they are all hidden. */
static bool score(const task *t, int64_t at, int64_t key, trm_softmax_job *job) {
  const call *c = t->c;
  const trm_attention *a = c->a;
  const scratch *s = &t->s;
  int64_t query = t->first + at, queries = TRM_MIN(PANEL, t->count - at);
  uint32_t seed[2];
  memcpy(seed, c->io->in[TRM_DROPOUT_SEED], sizeof seed);
  *job = (trm_softmax_job){
      .scores = s->scores,
      .bias = a->has_bias ? s->bias : NULL,
      .bias_fills = a->bias_fills,
      .keys = TRM_MIN(BLOCK, keys_seen(a, query + queries) - key),
      .width = padded(c->isa, queries),
      .diagonal = a->is_causal ? a->start + query - key : BLOCK,
      .scale = trm_bits_float((unsigned)a->scale_bits),
      .least_draw = (uint32_t)a->least_draw,
      .seed = {seed[0], seed[1] + (uint32_t)(t->sample * a->heads + t->head) * TRM_HEAD_MIXER},
      .first_counter = (uint32_t)(query * a->keys + key),
      .counter_step = (uint32_t)a->keys,
      .dropout_factor = (float)trm_dropout_factor(a),
      .largest = s->largest + at,
      .sums = s->sums + at,
      .fades = s->fades};
  if (job->keys <= 0) return false;
  if (a->has_bias) {
    stage(t, s->bias, TRM_BIAS, query, queries, key, job->keys, true);
    if (is_hidden(t, job)) return false;
  }
  multiply(c, s->scores, TRM_SCORE_ROW, (matrix){s->keys, job->keys, a->width, c->width, 1},
           s->query_lanes + at * a->width, job->width, false);
  return true;
}

static int64_t stage_block(const task *t, int64_t key) {
  const trm_attention *a = t->c->a;
  int64_t keys = TRM_MIN(BLOCK, keys_seen(a, t->first + t->count) - key);
  stage(t, t->s.keys, TRM_KEY, key, keys, 0, a->width, false);
  stage(t, t->s.values, TRM_VALUE, key, keys, 0, a->value_width, false);
  return keys;
}

static void clear(float *at, int64_t count) { memset(at, 0, (size_t)count * sizeof *at); }

/* Where the task's queries are in a [batch,queries,heads,...] tensor, counted in rows. */
static int64_t first_row(const task *t) {
  return (t->sample * t->c->a->queries + t->first) * t->c->a->heads + t->head;
}

static int64_t all_rows(const trm_attention *a) { return a->batch * a->heads * a->queries; }

/* Where their largest scores are in the forward vector. Their inverse sums come all_rows later. */
static int64_t first_statistic(const task *t) {
  const trm_attention *a = t->c->a;
  return all_rows(a) * a->value_width + (t->sample * a->heads + t->head) * a->queries + t->first;
}

/* Forwards. */

static void attend(const void *context, int64_t index, int thread) {
  const call *c = context;
  const trm_attention *a = c->a;
  task t = start_task(c, thread, false);
  const scratch *s = &t.s;
  int64_t chunks = trm_ceil_div(a->queries, c->chunk), width = c->value_width;
  t.sample = index / chunks / a->heads;
  t.head = index / chunks % a->heads;
  t.first = index % chunks * c->chunk;
  t.count = TRM_MIN(c->chunk, a->queries - t.first);
  stage_lanes(&t, s->query_lanes, TRM_QUERY, a->width);
  clear(s->totals, t.count * width);
  clear(s->sums, CHUNK);
  for (int i = 0; i < CHUNK; i++) s->largest[i] = -INFINITY;
  for (int64_t key = 0; key < keys_seen(a, t.first + t.count); key += BLOCK) {
    stage_block(&t, key);
    for (int64_t at = 0; at < t.count; at += PANEL) {
      trm_softmax_job job;
      if (!score(&t, at, key, &job)) continue;
      c->isa->softmax(&job);
      int64_t queries = TRM_MIN(PANEL, t.count - at);
      float *totals = s->totals + at * width;
      if (key) c->isa->unpack(totals, width, totals, width, queries, width, s->fades, false);
      multiply(c, totals, width, (matrix){s->scores, queries, job.keys, 1, TRM_SCORE_ROW},
               s->values, width, true);
    }
  }
  float *out = c->io->out[0], *largest = out + first_statistic(&t),
        *inverses = largest + all_rows(a);
  for (int64_t i = 0; i < t.count; i++) {
    largest[i] = s->largest[i] == -INFINITY ? 0 : s->largest[i];
    bool is_zero = a->undefined_rows == TRM_ZERO_IF_NAN
                       ? !(s->sums[i] > 0)
                       : a->undefined_rows == TRM_ZERO_IF_HIDDEN && s->sums[i] == 0;
    if (is_zero) clear(s->totals + i * width, width);
    inverses[i] = is_zero ? 1 : 1 / s->sums[i];
  }
  c->isa->unpack(out + first_row(&t) * a->value_width, a->heads * a->value_width, s->totals, width,
                 t.count, a->value_width, inverses, false);
}

static void run_forward(const trm_operation *op, const trm_buffers *io) {
  call c = call_of(op, io);
  int64_t heads = c.a->batch * c.a->heads, wanted = TASKS_A_THREAD * (int64_t)op->threads;
  for (c.chunk = CHUNK; c.chunk > PANEL && heads * trm_ceil_div(c.a->queries, c.chunk) < wanted;)
    c.chunk /= 2;
  trm_parallel(op->threads, heads * trm_ceil_div(c.a->queries, c.chunk), attend, &c);
}

/* Backwards. Chunks and blocks are dealt out into parts. In round r, task i of a key head takes the
 * keys of part i with the queries of part i + r, so no two tasks add to one gradient at once. */

static void stage_chunk(const task *t) {
  const call *c = t->c;
  const trm_attention *a = c->a;
  const scratch *s = &t->s;
  stage_lanes(t, s->query_lanes, TRM_QUERY, a->width);
  stage_lanes(t, s->dy_lanes, TRM_RESULT_GRADIENT, a->value_width);
  stage(t, s->queries, TRM_QUERY, t->first, t->count, 0, a->width, false);
  stage(t, s->dy, TRM_RESULT_GRADIENT, t->first, t->count, 0, a->value_width, false);
  clear(s->totals, t->count * c->width);
  const float *forward = c->io->in[TRM_RESULT], *largest = forward + first_statistic(t);
  for (int64_t i = 0; i < padded(c->isa, t->count); i++) {
    int64_t row = TRM_MIN(i, t->count - 1);
    const float *y = forward + (first_row(t) + row * a->heads) * a->value_width,
                *dy = s->dy + row * c->value_width;
    float dot = 0;
#pragma omp simd reduction(+ : dot)
    for (int64_t j = 0; j < a->value_width; j++) dot += y[j] * dy[j];
    s->dots[i] = dot;
    s->largest[i] = largest[row];
    s->sums[i] = largest[all_rows(a) + row];
  }
}

/* The row of a key in the gradient of the keys or of the values. */
static float *key_gradient(const task *t, int operand, int64_t key) {
  const trm_attention *a = t->c->a;
  float *keys = (float *)t->c->io->out[0] + all_rows(a) * a->width;
  int64_t row = (t->sample * a->keys + key) * a->key_heads + t->head / (a->heads / a->key_heads);
  if (operand == TRM_KEY) return keys + row * a->width;
  return keys + a->batch * a->keys * a->key_heads * a->width + row * a->value_width;
}

static void differentiate_block(const task *t, int64_t key) {
  const call *c = t->c;
  const trm_attention *a = c->a;
  const scratch *s = &t->s;
  int64_t keys = stage_block(t, key), width = c->width, value_width = c->value_width;
  clear(s->key_totals, keys * width);
  clear(s->value_totals, keys * value_width);
  for (int64_t at = 0; at < t->count; at += PANEL) {
    trm_softmax_job job;
    if (!score(t, at, key, &job)) continue;
    int64_t queries = TRM_MIN(PANEL, t->count - at);
    job.slopes = s->slopes;
    job.dots = s->dots + at;
    multiply(c, s->slopes, TRM_SCORE_ROW,
             (matrix){s->values, job.keys, a->value_width, value_width, 1},
             s->dy_lanes + at * a->value_width, job.width, false);
    c->isa->softmax_gradient(&job);
    multiply(c, s->value_totals, value_width,
             (matrix){s->scores, job.keys, queries, TRM_SCORE_ROW, 1}, s->dy + at * value_width,
             value_width, true);
    multiply(c, s->key_totals, width, (matrix){s->slopes, job.keys, queries, TRM_SCORE_ROW, 1},
             s->queries + at * width, width, true);
    multiply(c, s->totals + at * width, width,
             (matrix){s->slopes, queries, job.keys, 1, TRM_SCORE_ROW}, s->keys, width, true);
  }
  c->isa->unpack(key_gradient(t, TRM_KEY, key), a->key_heads * a->width, s->key_totals, width, keys,
                 a->width, NULL, true);
  c->isa->unpack(key_gradient(t, TRM_VALUE, key), a->key_heads * a->value_width, s->value_totals,
                 value_width, keys, a->value_width, NULL, true);
}

static void clear_key_gradients(const task *t, int64_t part) {
  const trm_attention *a = t->c->a;
  for (int64_t first = part * BLOCK; first < a->keys; first += t->c->parts * BLOCK) {
    for (int64_t key = first; key < TRM_MIN(first + BLOCK, a->keys); key++) {
      clear(key_gradient(t, TRM_KEY, key), a->width);
      clear(key_gradient(t, TRM_VALUE, key), a->value_width);
    }
  }
}

static void differentiate(const void *context, int64_t index, int thread) {
  const call *c = context;
  const trm_attention *a = c->a;
  task t = start_task(c, thread, true);
  int64_t part = index % c->parts, group = a->heads / a->key_heads;
  t.sample = index / c->parts / a->key_heads;
  t.head = index / c->parts % a->key_heads * group;
  if (!c->round) clear_key_gradients(&t, part);
  for (int64_t end = t.head + group; t.head < end; t.head++) {
    for (t.first = (part + c->round) % c->parts * CHUNK; t.first < a->queries;
         t.first += c->parts * CHUNK) {
      t.count = TRM_MIN(CHUNK, a->queries - t.first);
      int64_t keys = keys_seen(a, t.first + t.count);
      if (c->round && part * BLOCK >= keys) continue;
      stage_chunk(&t);
      for (int64_t key = part * BLOCK; key < keys; key += c->parts * BLOCK)
        differentiate_block(&t, key);
      c->isa->unpack((float *)c->io->out[0] + first_row(&t) * a->width, a->heads * a->width,
                     t.s.totals, c->width, t.count, a->width, NULL, c->round > 0);
    }
  }
}

static void run_backward(const trm_operation *op, const trm_buffers *io) {
  call c = call_of(op, io);
  int64_t heads = c.a->batch * c.a->key_heads;
  c.parts = TRM_MIN(trm_ceil_div(c.a->queries, CHUNK), trm_ceil_div(c.a->keys, BLOCK));
  c.parts = TRM_MIN(c.parts, trm_ceil_div((int64_t)TASKS_A_THREAD * op->threads, heads));
  for (; c.round < c.parts; c.round++)
    trm_parallel(op->threads, heads * c.parts, differentiate, &c);
}

static void resize(const trm_operation *op) {
  call c = call_of(op, NULL);
  op->outputs[1]->dims[0] = (int64_t)op->threads * (int64_t)c.scratch_bytes;
}

static void measure(const trm_operation *op, trm_work *work) {
  const trm_attention *a = op->params;
  int64_t widths =
      op->input_count > TRM_RESULT ? 3 * a->width + 2 * a->value_width : a->width + a->value_width;
  double seen = (double)(keys_seen(a, 1) + keys_seen(a, a->queries)) / 2;
  work->flops = 2 * (double)(all_rows(a) * widths) * seen;
}

const trm_routine trm_attention_routine = {"Attention", run_forward, resize, measure,
                                           .needs_scratch = true};
const trm_routine trm_attention_gradient_routine = {"AttentionGradient", run_backward, resize,
                                                    measure, .needs_scratch = true};
