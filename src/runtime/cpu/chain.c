#include "runtime/cpu/chain.h"

#include "base/pool.h"

typedef struct {
  const trm_operation *op;
  const trm_buffers *io;
} chain_call;

static void run_part(const void *context, int64_t part, int thread) {
  const trm_operation *op = ((const chain_call *)context)->op;
  const trm_buffers *io = ((const chain_call *)context)->io;
  const trm_chain_params *c = op->params;
  uintptr_t scratch = (uintptr_t)io->out[op->output_count - 1] + (size_t)thread * c->scratch_bytes;
  for (int i = 0; i < c->count; i++) {
    const trm_operation *link = c->links[i];
    void *memory[2 * TRM_MAX_ARGUMENTS];
    for (int j = 0; j < link->input_count + link->output_count; j++) {
      trm_port at = c->ports[i][j];
      const trm_block *in = at.block == TRM_NO_BLOCK ? NULL : &c->blocks[at.block];
      memory[j] = in ? (void *)(scratch + in->offset - (size_t)part * in->step)
                  : at.operand < op->input_count ? (void *)io->in[at.operand]
                                                 : io->out[at.operand - op->input_count];
    }
    trm_run_kernel_part(link, &(trm_buffers){(const void **)memory, memory + link->input_count},
                        part, c->parts);
  }
}

static void run(const trm_operation *op, const trm_buffers *io) {
  const trm_chain_params *c = op->params;
  trm_parallel(c->threads, c->parts, run_part, &(chain_call){op, io});
}

static void resize(const trm_operation *op) {
  trm_chain_params *c = op->params;
  for (int i = 0; i < c->count; i++) {
    c->links[i]->threads = op->threads;
    c->links[i]->routine->resize(c->links[i]);
  }
  c->scratch_bytes = 0;
  for (trm_block *each = c->blocks; each < c->blocks + c->block_count; each++) {
    const trm_operation *link = c->links[each->link];
    const trm_head *head = ((const trm_kernel_params *)link->params)->head;
    bool is_scratch = head && each->output == link->output_count - 1;
    each->offset = c->scratch_bytes;
    each->step = is_scratch ? 0 : trm_type_bytes(link->outputs[each->output]) / (size_t)c->parts;
    size_t bytes = is_scratch ? head->scratch_bytes : each->step;
    c->scratch_bytes += (bytes + TRM_CACHE_LINE - 1) / TRM_CACHE_LINE * TRM_CACHE_LINE;
  }
  op->outputs[op->output_count - 1]->dims[1] = (int64_t)c->scratch_bytes;
}

static void measure(const trm_operation *op, trm_work *work) {
  const trm_chain_params *c = op->params;
  for (int i = 0; i < c->count; i++) {
    trm_work own;
    trm_measure_kernel(c->links[i], &own);
    work->flops += own.flops;
  }
}

const trm_routine trm_chain_routine = {"Chain", run, resize, measure};
