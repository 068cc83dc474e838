/* Kernels address whole tensors. So a value's address is set back by as much as its window has
 * moved on, and what two windows share is moved to the front. */
#include "runtime/cpu/chain.h"

#include <string.h>

#include "base/pool.h"
#include "runtime/routines/routines.h"

/* It starts a thread's scratch. */
typedef struct {
  int64_t next_part;
  trm_chain_part last;
} progress;

typedef struct {
  const trm_operation *op;
  const trm_buffers *io;
} chain_call;

static char *scratch_of(const chain_call *call, int thread) {
  const trm_chain *chain = call->op->params;
  return (char *)call->io->out[call->op->output_count - 1] + (size_t)thread * chain->thread_bytes;
}

/* Where element 0 would be. Every element keeps its place in its cache line. */
static char *origin_of(const trm_chain_value *value, char *scratch, trm_interval window) {
  size_t skipped = (size_t)(window.first * value->element_bytes) / TRM_CACHE_LINE * TRM_CACHE_LINE;
  return (char *)((uintptr_t)scratch + value->offset - skipped);
}

/* Gives the operands of a link. */
static trm_buffers connect(const chain_call *call, const trm_link *link, char *scratch,
                           char *const *origins, void **memory) {
  const trm_chain *chain = call->op->params;
  for (int i = 0; i < link->op->input_count + link->op->output_count; i++) {
    trm_port at = link->ports[i];
    memory[i] = at.value == TRM_FROM_OUTSIDE   ? (void *)call->io->in[at.operand]
                : at.value == TRM_HEAD_SCRATCH ? scratch + chain->head_offset
                                               : origins[at.value];
  }
  return (trm_buffers){(const void **)memory, memory + link->op->input_count};
}

static char *move_window(const chain_call *call, const trm_chain_value *value, char *scratch,
                         trm_interval old, trm_interval new) {
  char *origin = origin_of(value, scratch, new);
  int64_t bytes = value->element_bytes, shared = TRM_MIN(old.end, new.end) - new.first;
  if (new.first >= old.first && shared > 0) {
    memmove(origin + new.first *bytes, origin_of(value, scratch, old) + new.first *bytes,
            (size_t)(shared * bytes));
    new.first += shared;
  }
  if (value->border) trm_fill_border(value->border, call->io->in[value->filling], origin, new);
  return origin;
}

static void run_part(const void *context, int64_t index, int thread) {
  const chain_call *call = context;
  const trm_chain *chain = call->op->params;
  char *scratch = scratch_of(call, thread), *origins[TRM_MOST_CHAIN_VALUES];
  progress *own = (progress *)scratch;
  bool goes_on = own->next_part == index;
  trm_chain_part part;
  trm_find_part(chain, index, goes_on ? &own->last : NULL, &part);
  for (int i = 0; i < chain->value_count; i++) {
    const trm_chain_value *value = &chain->values[i];
    origins[i] =
        value->output >= 0
            ? call->io->out[value->output]
            : move_window(call, value, scratch, goes_on ? own->last.windows[i] : (trm_interval){0},
                          part.windows[i]);
  }
  for (int i = 0; i < chain->link_count; i++) {
    const trm_link *link = &chain->links[i];
    const trm_kernel_params *kernel = link->op->params;
    if (part.rows[i].first >= part.rows[i].end) continue;
    void *memory[2 * TRM_MAX_ARGUMENTS];
    trm_buffers io = connect(call, link, scratch, origins, memory);
    int64_t each = kernel->head ? 1 : kernel->outer_count / link->rows;
    trm_run_kernel_range(link->op, &io, part.rows[i].first * each, part.rows[i].end * each);
  }
  *own = (progress){index + 1, part};
}

static void run(const trm_operation *op, const trm_buffers *io) {
  const trm_chain *chain = op->params;
  chain_call call = {op, io};
  char *scratch = scratch_of(&call, 0), *origins[TRM_MOST_CHAIN_VALUES];
  for (int i = 0; i < chain->value_count; i++) {
    const trm_chain_value *value = &chain->values[i];
    origins[i] = value->output >= 0 ? io->out[value->output] : scratch + value->offset;
    if (value->border && (value->output >= 0 || !chain->parts))
      trm_border_routine.run(value->border,
                             &(trm_buffers){io->in + value->filling, (void **)origins + i});
  }
  for (int i = 0; !chain->parts && i < chain->link_count; i++) {
    void *memory[2 * TRM_MAX_ARGUMENTS];
    trm_buffers operands = connect(&call, &chain->links[i], scratch, origins, memory);
    trm_cpu_kernel_routine.run(chain->links[i].op, &operands);
  }
  for (int i = 0; i < TRM_MIN(op->threads, chain->parts); i++)
    ((progress *)scratch_of(&call, i))->next_part = -1;
  trm_parallel(op->threads, chain->parts, run_part, &call);
}

static size_t in_lines(size_t bytes) {
  return (bytes + TRM_CACHE_LINE - 1) / TRM_CACHE_LINE * TRM_CACHE_LINE;
}

static void resize(const trm_operation *op) {
  trm_chain *chain = op->params;
  int64_t windows[TRM_MOST_CHAIN_VALUES];
  trm_divide_chain(chain, op->threads, windows);
  size_t used = in_lines(sizeof(progress)), head_bytes = 0;
  for (int i = 0; i < chain->value_count; i++) {
    trm_chain_value *value = &chain->values[i];
    if (value->border) value->border->threads = op->threads;
    value->offset = used;
    if (value->output < 0)
      used += in_lines((size_t)(windows[i] * value->element_bytes)) + TRM_CACHE_LINE;
  }
  for (int i = 0; i < chain->link_count; i++) {
    trm_operation *link = chain->links[i].op;
    trm_kernel_params *kernel = link->params;
    link->threads = chain->parts ? 1 : op->threads;
    trm_cpu_kernel_routine.resize(link);
    kernel->prefetches &= !chain->parts;
    if (kernel->head)
      head_bytes = TRM_MAX(head_bytes, trm_type_bytes(link->outputs[link->output_count - 1]));
  }
  chain->head_offset = used;
  chain->thread_bytes = used + in_lines(head_bytes);
  *op->outputs[op->output_count - 1] = (trm_type){
      TRM_UINT8, 2, {TRM_MAX(TRM_MIN(op->threads, chain->parts), 1), (int64_t)chain->thread_bytes}};
}

static void measure(const trm_operation *op, trm_work *work) {
  const trm_chain *chain = op->params;
  for (int i = 0; i < chain->link_count; i++) {
    trm_work own;
    trm_measure_kernel(chain->links[i].op, &own);
    work->flops += own.flops;
  }
}

const trm_routine trm_chain_routine = {"Chain", run, resize, measure};
