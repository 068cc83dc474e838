/* Every tile of every instruction set that the processor has, against plain loops. It needs only
 * the tiles, so it is quick to build for an emulator. Operands are small whole numbers or powers of
 * two, so every result is exact. */
#include "base/bits.h"
#include "base/error.h"
#include "check.h"
#include "runtime/cpu/isa.h"

enum { DEPTH = 64, BLOCK = 32, BLOCKS = DEPTH / BLOCK, ZERO = 8 };
enum { ROWS = TRM_MOST_TILE_ROWS, COLUMNS = TRM_MOST_PANEL_COLUMNS };

static int a[ROWS][DEPTH], b[DEPTH][COLUMNS];
static float scales[BLOCKS * COLUMNS], c[ROWS * COLUMNS];

static void fill(int *values, int count, int low, int high) {
  static unsigned counter;
  for (int i = 0; i < count; i++) {
    unsigned random = trm_threefry(1, 2, counter++), span = (unsigned)(high - low + 1);
    values[i] = random % 4 ? low + (int)(random / 4 % span) : random & 4 ? low : high;
  }
}

static void fill_operands(int a_low, int a_high, int b_low, int b_high) {
  fill(&a[0][0], ROWS * DEPTH, a_low, a_high);
  fill(&b[0][0], DEPTH * COLUMNS, b_low, b_high);
}

static const float *a_as_floats(void) {
  static float floats[ROWS * DEPTH];
  for (int i = 0; i < ROWS; i++)
    for (int k = 0; k < DEPTH; k++) floats[i * DEPTH + k] = (float)a[i][k];
  return floats;
}

static const uint8_t *a_as_bytes(void) {
  static uint8_t bytes[ROWS * DEPTH];
  for (int i = 0; i < ROWS * DEPTH; i++) bytes[i] = (uint8_t)a[i / DEPTH][i % DEPTH];
  return bytes;
}

static const uint32_t *b_as_words(int width, int bits) {
  static uint32_t words[DEPTH * COLUMNS];
  int each = TRM_WORD_BITS / bits;
  memset(words, 0, sizeof words);
  for (int k = 0; k < DEPTH; k++)
    for (int j = 0; j < width; j++)
      words[k / each * width + j] |= ((uint32_t)b[k][j] & ((1U << bits) - 1))
                                     << trm_code_shift(k % each);
  return words;
}

static float weight(const trm_tile_job *job, int k, int j) {
  return job->scales ? (float)(b[k][j] - ZERO) * scales[k / BLOCK * job->width + j]
                     : (float)b[k][j];
}

static void check_tiles(const trm_tiles *tiles, trm_tile_job job, bool gives_integers) {
  int64_t starts[ROWS];
  for (int64_t i = 0; i < ROWS; i++) starts[i] = i * DEPTH;
  job.rows = starts;
  job.segments = &(trm_segment){0, DEPTH};
  job.segment_count = job.a_step = 1;
  job.c = c;
  job.c_stride = COLUMNS;
  for (int rows = 1; rows <= tiles->rows(job.width); rows++) {
    for (int times = 1; times <= 2; times++) {
      job.accumulates = times > 1;
      tiles->by_rows[rows - 1](&job);
    }
    for (int i = 0; i < rows; i++)
      for (int j = 0; j < job.width; j++) {
        float sum = 0, found = c[i * COLUMNS + j];
        for (int k = 0; k < DEPTH; k++) sum += (float)a[i][k] * weight(&job, k, j);
        CHECK(2 * sum == (gives_integers ? (float)(int)trm_float_bits(found) : found));
      }
  }
}

/* The panel is packed from a transposed matrix. */
static void test_floats(const trm_isa *isa, int width, trm_float_format format) {
  static float singles[DEPTH * COLUMNS], panel[DEPTH * COLUMNS];
  static uint16_t shorts[DEPTH * COLUMNS];
  int64_t rows[DEPTH], columns[COLUMNS];
  fill_operands(-100, 100, -100, 100);
  for (int i = 0; i < DEPTH * COLUMNS; i++) {
    int column = i / DEPTH;
    singles[i] = (float)b[rows[i % DEPTH] = i % DEPTH][column];
    shorts[i] =
        (uint16_t)(format == TRM_HALVES ? trm_to_float16(singles[i]) : trm_to_bfloat16(singles[i]));
  }
  for (int64_t j = 0; j < COLUMNS; j++) columns[j] = j * DEPTH;
  const void *source = format == TRM_SINGLES ? (const void *)singles : shorts;
  trm_tile_job job = {.a = a_as_floats(), .b = panel, .width = width};
  isa->pack[format](panel, width, source, rows, DEPTH, columns, width);
  check_tiles(&isa->tiles[format], job, false);
  isa->pack_widening[format](panel, width, source, rows, DEPTH, columns, width);
  check_tiles(&isa->tiles[TRM_SINGLES], job, false);
}

static trm_tile_job job_for_codes(int width, int bits) {
  fill_operands(INT8_MIN, INT8_MAX, 0, (1 << bits) - 1);
  for (int i = 0; i < BLOCKS * width; i++) scales[i] = (float)(1 << i % 3);
  return (trm_tile_job){
      .b = b_as_words(width, bits), .width = width, .scales = scales, .block = BLOCK, .zero = ZERO};
}

static void test_codes(const trm_code_routines *routines, int width, int bits) {
  static float decoded[DEPTH * COLUMNS];
  trm_tile_job job = job_for_codes(width, bits);
  job.a = a_as_floats();
  check_tiles(&routines->one_row, job, false);
  routines->decode(decoded, &job, DEPTH);
  for (int i = 0; i < DEPTH * width; i++) CHECK(decoded[i] == weight(&job, i / width, i % width));
}

static void test_integers(const trm_integer_isa *isa, int width) {
  int low = isa->has_signed_a ? INT8_MIN : 0;
  fill_operands(low, low + UINT8_MAX, INT8_MIN, INT8_MAX);
  check_tiles(&isa->bytes,
              (trm_tile_job){.a = a_as_bytes(), .b = b_as_words(width, 8), .width = width}, true);
  fill_operands(low, low + UINT8_MAX, -TRM_SMALL_CODE, TRM_SMALL_CODE);
  if (isa->small_bytes.rows)
    check_tiles(&isa->small_bytes,
                (trm_tile_job){.a = a_as_bytes(), .b = b_as_words(width, 8), .width = width}, true);

  float ones[ROWS * BLOCKS], sums[ROWS * BLOCKS] = {0};
  trm_tile_job job = job_for_codes(width, 4);
  for (int i = 0, at = 0; i < ROWS; i++)
    for (int k = 0; k < DEPTH; k++, at++) sums[at / BLOCK] += (float)a[i][k];
  for (int i = 0; i < ROWS * BLOCKS; i++) ones[i] = 1;
  job.a = a_as_bytes();
  job.a_scales = ones;
  job.a_sums = sums;
  job.chunks_in_row = BLOCKS;
  check_tiles(&isa->nibbles, job, false);
}

static trm_status test_target(const char *name) {
  TRM_ENTER();
  setenv("TREMULA_CPU_ISA", name, true);
  const trm_target *target = trm_host_target();
  const trm_isa *isa = target->isa;
  for (int width = isa->lanes; width <= COLUMNS; width += isa->lanes) {
    for (int format = 0; format < TRM_FLOAT_FORMATS; format++)
      test_floats(isa, width, (trm_float_format)format);
    test_codes(&isa->nibbles, width, 4);
    test_codes(&isa->bytes, width, 8);
    test_integers(target->integers, width);
  }
  return TRM_LEAVE();
}

/* The arguments are instruction sets that the processor must have. */
int main(int count, char **arguments) {
  const char *const names[] = {"portable", "neon-dot", "avx2", "avx-vnni", "avx512", "avx512-vnni"};
  for (int i = 0; i < TRM_COUNT(names); i++) {
    trm_status status = test_target(names[i]);
    if (status) CHECK_FAILS(status, TRM_UNSUPPORTED, "this CPU runs only portable");
  }
  for (int i = 1; i < count; i++) CHECK_OK(test_target(arguments[i]));
  return 0;
}
