/* The routines that are compiled with the library, once for each instruction set. */
#ifndef TRM_RUNTIME_CPU_ISA_H
#define TRM_RUNTIME_CPU_ISA_H

#include <stdbool.h>
#include <stdint.h>

enum { TRM_MOST_TILE_ROWS = 8, TRM_MOST_PANEL_COLUMNS = 64, TRM_DOUBLE_TILE_ROWS = 6 };

/* Consecutive steps along the shared axis of a product. */
typedef struct trm_segment {
  int64_t offset, length;
} trm_segment;

/* A few rows of c = a b, summed in registers strip by strip. Row i of `a` starts at element
 * `rows[i]`, and `b` is a packed panel. Elements of `c` are float32, or int32 from tiles of bytes.
 */
typedef struct trm_tile_job {
  const void *a, *b;
  const int64_t *rows;
  const trm_segment *segments;
  int64_t segment_count, a_step, width;
  float *c;
  int64_t c_stride;
  bool accumulates;
  uintptr_t prefetch, prefetch_step; /* Memory that later tiles read. A tile moves it on. */

  /* Where `b` holds codes, each `block` of them has a row in two more panels, and an element is
   * code * scale + bias. With no `biases` it is (code - zero) * scale. */
  const float *scales, *biases;
  int64_t block;
  float zero;
  /* Where `a` holds codes too: the scale of each chunk of them, and the sum of its elements. */
  const float *a_scales, *a_sums;
  int64_t chunks_in_row;
  /* Where each `group_width` columns have an `a` of their own: that of the group which starts at
   * column j lies j elements on. A segment is one group's channels. `first_column` is the panel's,
   * among all `columns`. */
  int64_t group_width, first_column, columns;
} trm_tile_job;

typedef void trm_tile_fn(trm_tile_job *job);

/* The tiles for one pair of operand types. */
typedef struct trm_tiles {
  int64_t (*rows)(int64_t width);
  /* The step at which `tiles` tiles fetch as many bytes as their panel has. Optional. */
  uintptr_t (*prefetch_step)(int64_t width, int64_t tiles);
  trm_tile_fn *by_rows[TRM_MOST_TILE_ROWS]; /* From one row. */
} trm_tiles;

/* How floats are stored. All arithmetic on them is in float32. */
typedef enum trm_float_format {
  TRM_SINGLES,
  TRM_HALVES,
  TRM_BFLOATS,
  TRM_FLOAT_FORMATS,
} trm_float_format;

static inline int64_t trm_float_bytes(int64_t format) { return format == TRM_SINGLES ? 4 : 2; }

/* A product of a few rows, by a `b` that is read once, where it lies. One of its axes is
 * contiguous, and `stride` is that of the other. It sets every element of `c`. */
enum { TRM_MOST_THIN_ROWS = 4 };
typedef struct trm_thin_job {
  const float *a[TRM_MOST_THIN_ROWS];
  const void *b;
  int64_t rows, depth, columns, stride;
  float *c;
  int64_t c_stride;
} trm_thin_job;

typedef void trm_thin_fn(const trm_thin_job *job);

/* An element of a panel of codes is a word, which holds those of consecutive steps along the depth:
 * the first four in its bytes, and four more 4-bit ones in their upper halves. That is the order in
 * which processors' dot products take them. */
enum { TRM_WORD_BITS = 32, TRM_WORD_BYTES = 4 };
static inline int trm_code_shift(int step) {
  return step % TRM_WORD_BYTES * 8 + step / TRM_WORD_BYTES * 4;
}

/* The longest chunk: products of 8 by 4 bits over one still fit the 16-bit sums of AVX2. */
enum { TRM_MOST_CHUNK_CODES = 32 };

/* Float32 `a` by unsigned codes of one width. */
typedef struct trm_code_routines {
  trm_tiles one_row;
  /* Writes `depth` rows of the job's `b` as a float32 panel. */
  void (*decode)(float *out, const trm_tile_job *job, int64_t depth);
} trm_code_routines;

/* Products of 8-bit integers, all exact. */
typedef struct trm_integer_isa {
  bool has_signed_a; /* Otherwise `a` is unsigned. `b` is signed. */
  trm_tiles bytes;
  /* Optional: faster ones, for a `b` whose magnitudes are at most TRM_SMALL_CODE. */
  trm_tiles small_bytes;
  trm_tiles nibbles; /* Signed `a` by unsigned 4-bit codes, both with scales, into float32. */
} trm_integer_isa;

enum { TRM_SMALL_CODE = 64 }; /* Two products with bytes then sum to an int16. */

/* out[i * width + j] = in[rows[i] + columns[j]], and zero from `column_count` to `width`, which is
 * a whole number of vectors. */
typedef void trm_pack_fn(void *out, int64_t width, const void *in, const int64_t *rows,
                         int64_t row_count, const int64_t *columns, int64_t column_count);

/* Transforms `count` channels, a whole number of vectors, of one square of pixels. */
typedef struct trm_transform_job {
  const float *in[36];
  float *out;
  int64_t out_stride, count;
} trm_transform_job;

typedef void trm_transform_fn(const trm_transform_job *job);

typedef struct trm_transforms {
  trm_transform_fn *of_image, *of_weights, *to_result, *of_gradient, *to_weights;
} trm_transforms;

/* A block of attention's scores, with a row for each key and a query in each lane, so that no step
 * of a softmax crosses lanes. Rows are longer than the lanes, to spread them over the cache's sets.
 */
enum { TRM_SCORE_ROW = TRM_MOST_PANEL_COLUMNS + 16 };

typedef struct trm_softmax_job {
  float *scores;
  const float *bias; /* Optional. Its rows have `width` elements. */
  bool bias_fills;   /* As in trm_attention. */
  int64_t keys, width;
  int64_t diagonal; /* Lane j sees the keys up to this plus j. */
  float scale;
  /* With dropout, the counter of an element is `first_counter`, plus its key, plus `counter_step`
   * times its lane. */
  uint32_t least_draw, seed[2], first_counter, counter_step;
  float dropout_factor;

  /* Forwards, the scores become exponentials of their distance from the largest so far. The sums of
   * those go on, and `fades` is what earlier ones have had to be multiplied by. */
  float *largest, *sums, *fades;
  /* Backwards, `sums` are inverted. The scores become probabilities, and `slopes` go from the
   * gradient of those to that of the unscaled scores. `dots` has each result times its gradient. */
  float *slopes;
  const float *dots;
} trm_softmax_job;

/* A Fourier transform of `given` elements, and then zeros, to the first `wanted`. Real numbers have
 * one part. */
typedef struct trm_fourier_shape {
  int64_t length, sign, given, given_parts, wanted, wanted_parts;
} trm_fourier_shape;

/* The length of the complex transform that does the work. Where one side is real, it takes those
 * numbers in pairs. */
static inline int64_t trm_fourier_points(const trm_fourier_shape *shape) {
  bool has_real_side = shape->given_parts == 1 || shape->wanted_parts == 1;
  return has_real_side && shape->length % 2 == 0 ? shape->length / 2 : shape->length;
}

/* How many vectors it works in. Only pairs for a real result are made apart from the signal. */
static inline int64_t trm_fourier_vectors(const trm_fourier_shape *shape) {
  int64_t points = trm_fourier_points(shape);
  return 2 * (shape->given_parts == 2 && points < shape->length ? shape->length + points : points);
}

typedef struct trm_fourier_job {
  trm_fourier_shape shape;
  float *work;           /* It starts with a vector for each part of all `length` elements. */
  const float *roots;    /* Both parts of exp(sign 2 pi i j / length), for each j. */
  const int32_t *places; /* Where the stages leave each frequency of the points. */
  float *out;            /* [signals][wanted][wanted_parts] */
  int64_t signals;       /* The lanes in use. */
} trm_fourier_job;

typedef struct trm_isa {
  int lanes;      /* Floats in a vector. */
  int panel_unit; /* The fewest vectors in a strip that keep the CPU busy. */

  trm_tiles tiles[TRM_FLOAT_FORMATS]; /* By the format of `b`. */
  trm_tiles grouped; /* For float32 with a `group_width`, which is a power of two. */
  /* By the format of `in`. The first writes that format, and the second float32. */
  trm_pack_fn *pack[TRM_FLOAT_FORMATS], *pack_widening[TRM_FLOAT_FORMATS];
  /* By the format of `b`, in which the depth is contiguous, or the columns are. */
  trm_thin_fn *thin_by_depth[TRM_FLOAT_FORMATS], *thin_by_columns[TRM_FLOAT_FORMATS];
  trm_code_routines nibbles, bytes;
  trm_transforms winograd[2]; /* For tiles of 2x2 and of 4x4. */
  /* out[i] = the sum of the magnitudes of `count` floats, in whole vectors, at in + i * stride. */
  void (*magnitudes)(float *out, int64_t rows, const float *in, int64_t stride, int64_t count);
  void (*softmax)(const trm_softmax_job *job), (*softmax_gradient)(const trm_softmax_job *job);
  /* The largest of `count` floats, in whole vectors, or NaN. */
  float (*largest)(const float *in, int64_t count);
  /* out[i * out_stride + j] = (that, if it `accumulates`) + in[i * width + j] * factors[i], for j
   * below `columns`. With no factors they are 1. */
  void (*unpack)(float *out, int64_t out_stride, const float *in, int64_t width, int64_t rows,
                 int64_t columns, const float *factors, bool accumulates);
  void (*fourier)(const trm_fourier_job *job);
  /* c = (c, if it `accumulates`) + a b, for a [depth][TRM_DOUBLE_TILE_ROWS] and b [depth][columns].
   */
  void (*double_tile)(double *c, int64_t c_stride, const double *a, const double *b, int64_t depth,
                      bool accumulates);
  int double_tile_columns;
} trm_isa;

/* The instruction sets for which generated code differs. */
typedef enum trm_vector_set { TRM_PORTABLE, TRM_AVX2, TRM_AVX512, TRM_VECTOR_SETS } trm_vector_set;

typedef struct trm_target {
  const char *name;
  const trm_isa *isa;
  const trm_integer_isa *integers;
  trm_vector_set vectors;
} trm_target;

/* The best that the CPU has, or the one that TREMULA_CPU_ISA names. */
const trm_target *trm_host_target(void);

#endif
