/* Preparing a kernel that has no code for runtime/cpu/interpreter.h. */
#include "backend/cpu/cpu.h"

enum { SLOWDOWN = 2 }; /* Against generated code, for the size of tasks. */
enum { FEW_LANES = 4 };

static bool is_small_integer(trm_dtype dtype) {
  return !trm_is_float(dtype) && !trm_is_nibble(dtype) && trm_dtype_size(dtype) < sizeof(int32_t);
}

/* Whether the function of two small integers, taken as int32, is again one of their type. */
static bool stays_small(trm_fn fn) {
  return fn == TRM_MAXIMUM || fn == TRM_MINIMUM || fn == TRM_AND || fn == TRM_OR || fn == TRM_XOR;
}

static void choose_loop(trm_instruction *step) {
  trm_dtype from = step->from, to = step->dtype;
  trm_fn fn = step->fn;
  /* A store copies whole lanes as x | x. */
  bool copies = step->kind == TRM_STEP_STORE && fn == TRM_SET;
  if (copies) fn = TRM_OR;
  if (fn == TRM_SELECT || copies)
    from = to = trm_lane_bytes(to) == sizeof(int32_t) ? TRM_INT32 : TRM_INT64;
  if (is_small_integer(from) && stays_small(fn)) to = TRM_INT32;
  if (is_small_integer(from) &&
      (stays_small(fn) || fn == TRM_CAST || trm_function_of(fn)->gives_bool))
    from = TRM_INT32;
  bool keeps_bits =
      fn == TRM_BITCAST || (fn == TRM_CAST && !trm_is_float(from) && !trm_is_float(to));
  step->is_idle = keeps_bits && trm_dtype_size(from) == trm_dtype_size(to) &&
                  trm_dtype_size(to) >= sizeof(int32_t);
  for (const trm_loop *loop = trm_host_loops(); loop->run && !step->loop; loop++)
    if (loop->fn == fn && loop->from == from && loop->to == to) step->loop = loop->run;
}

static trm_instruction translate(const trm_kernel *kernel, const trm_nest *nest, int index,
                                 uint64_t varies, int row, trm_arena *arena) {
  const trm_step *step = &kernel->steps.at[index];
  bool is_apply = step->kind == TRM_STEP_APPLY;
  trm_instruction out = {
      .kind = step->kind,
      .fn = step->fn,
      .dtype = step->dtype,
      .from = is_apply ? kernel->steps.at[step->in[step->inputs - 1]].dtype : step->dtype,
      .inputs = step->inputs,
      .in = {step->in[0], step->in[1], step->in[2]},
      .phase = step->phase,
      .lane_bytes = (int)trm_lane_bytes(step->dtype),
      .fills_lane = trm_dtype_size(step->dtype) >= sizeof(int32_t),
      .is_full = varies & nest->reduced,
      .by_row = row && varies >> row & 1,
      .by_lane = varies >> nest->vector & 1,
      .indexed = step->indexed};
  if (is_apply || step->kind == TRM_STEP_REDUCE || step->kind == TRM_STEP_STORE) choose_loop(&out);
  if (step->kind == TRM_STEP_LITERAL || step->kind == TRM_STEP_REDUCE)
    trm_fill_lanes(
        step->dtype, out.group, TRM_GROUP,
        step->kind == TRM_STEP_LITERAL ? step->literal : trm_identity(step->fn, step->dtype));
  if (!trm_is_access(step) && step->kind != TRM_STEP_POSITION) return out;
  trm_size *strides = TRM_NEW(arena, trm_size, nest->rank);
  out.strides = trm_nest_strides(nest, step->view, strides) ? strides : NULL;
  out.view = !out.strides || step->kind == TRM_STEP_POSITION ? step->view : NULL;
  return out;
}

/* Gives each step room for a block that is as long as can be. */
static void place_values(trm_interpretation *k) {
  int64_t bytes = 0;
  for (int i = 0; i < k->step_count; i++) {
    k->steps[i].slot = (int)bytes;
    if (k->steps[i].kind != TRM_STEP_LITERAL && k->steps[i].kind != TRM_STEP_STORE)
      bytes += trm_lane_bytes(k->steps[i].dtype);
  }
  k->block_lanes = TRM_MOST_BLOCK_LANES;
  while (k->block_lanes * bytes > TRM_BLOCK_BYTES) k->block_lanes /= 2;
  for (int i = 0; i < k->step_count; i++) k->steps[i].slot *= (int)k->block_lanes;
}

static void count_iterations(trm_kernel *kernel, const trm_nest *nest, int64_t block_lanes,
                             bool is_turned) {
  kernel->outer_count = kernel->equal_parts = 1;
  bool leads = true;
  for (int i = 0; i < nest->rank; i++) {
    leads &= !(nest->reduced >> i & 1) && (i != nest->vector || !is_turned);
    if (nest->reduced >> i & 1 || (kernel->head && i == nest->vector)) continue;
    trm_size count =
        i == nest->vector ? trm_size_ceil_div(nest->size[i], block_lanes) : nest->size[i];
    kernel->outer_count = trm_size_mul(kernel->outer_count, count);
    if (leads && (i != nest->vector || trm_size_divides(block_lanes, nest->size[i], NULL)))
      kernel->equal_parts = kernel->outer_count;
  }
}

/* The innermost loop that is neither reduced nor the vector loop, or else 0. */
static int innermost(const trm_nest *nest) {
  for (int i = nest->rank; --i;)
    if (i != nest->vector && !(nest->reduced >> i & 1) && nest->size[i] != 1) return i;
  return 0;
}

/* Where lanes are not reduced, the rows of a block can be terms of their totals. */
static int choose_row(const trm_kernel *kernel, const trm_nest *nest) {
  int row = innermost(nest);
  for (int i = nest->rank; --i && !kernel->is_serial && !(nest->reduced >> nest->vector & 1);)
    if (nest->reduced >> i & 1 && trm_hint(nest->size[i]) >= trm_hint(nest->size[row]) &&
        nest->size[i] != 1)
      row = i;
  return row;
}

void trm_interpret_instead(trm_kernel *kernel, trm_arena *arena) {
  trm_nest nest = trm_nest_of(kernel);
  /* Each row costs a few calls, so a short vector loop changes places with the one around it. */
  int around = innermost(&nest);
  bool is_turned = !kernel->head && !kernel->is_serial && !nest.reduced &&
                   trm_hint(nest.size[nest.vector]) <= FEW_LANES &&
                   trm_hint(nest.size[around]) > FEW_LANES;
  if (is_turned) nest.vector = around;
  int count = kernel->steps.count;
  TRM_ASSERT(count <= TRM_MOST_STEPS);
  uint64_t *varies = TRM_NEW(trm_scratch(), uint64_t, count);
  trm_find_variation(kernel, &nest, varies);
  trm_interpretation *k = kernel->interpretation = TRM_NEW(arena, trm_interpretation, 1);
  *k = (trm_interpretation){
      .steps = TRM_NEW(arena, trm_instruction, count),
      .sizes = trm_copy(arena, nest.size, (size_t)nest.rank * sizeof(trm_size)),
      .units = trm_copy(arena, nest.unit, (size_t)nest.rank * sizeof(trm_size)),
      .step_count = count,
      .loop_count = nest.rank,
      .vector = nest.vector,
      .reduced = nest.reduced};
  k->row = choose_row(kernel, &nest);
  for (int i = 0, arguments = 0; i < count; i++) {
    trm_instruction *step = &k->steps[i];
    *step = translate(kernel, &nest, i, varies[i], k->row, arena);
    if (trm_is_access(&kernel->steps.at[i])) step->argument = arguments++;
    if (step->kind == TRM_STEP_REDUCE || (step->kind == TRM_STEP_STORE && step->is_full))
      k->phase_count = TRM_MAX(k->phase_count, step->phase + (step->kind == TRM_STEP_STORE));
  }
  place_values(k);
  count_iterations(kernel, &nest, k->block_lanes, is_turned);
  kernel->code = trm_interpret_kernel;
  kernel->cost *= SLOWDOWN;
  kernel->has_owners = kernel->can_prefetch = false;
}
