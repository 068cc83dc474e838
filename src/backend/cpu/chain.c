/* Neighbouring kernels whose results are too large for the cache run part by part: one thread takes
 * a part through all of them. A value that only the chain reads never exists as a whole, so
 * attention needs memory for a few rows of its scores. */
#include "backend/cpu/cpu.h"
#include "base/pool.h"

enum {
  MOST_LINKS = 8,
  MOST_PARTS = 4096,
  PART_BYTES = 256 * 1024,
  HUGE_PARTS = 64,
};

/* Where a link finds an operand: in an operand of the chain, or else in its thread's scratch. */
typedef struct {
  int operand;
  size_t offset, step; /* Kernels address a whole tensor, so scratch slides back with each part. */
} port;

typedef struct {
  int count, threads;
  int64_t parts;
  size_t scratch_bytes;
  const trm_op *links[MOST_LINKS];
  const port *ports[MOST_LINKS];
  TRM_VEC(const trm_source *) sources;
} chain;

typedef struct {
  const trm_op *op;
  const trm_buffers *io;
} chain_call;

static void run_part(const void *context, int64_t part, int thread) {
  const trm_op *op = ((const chain_call *)context)->op;
  const trm_buffers *io = ((const chain_call *)context)->io;
  const chain *c = op->params;
  uintptr_t scratch = (uintptr_t)io->out[op->outputs.count - 1] + (size_t)thread * c->scratch_bytes;
  for (int i = 0; i < c->count; i++) {
    const trm_op *link = c->links[i];
    void *memory[2 * TRM_MAX_ARGUMENTS];
    for (int j = 0; j < link->inputs.count + link->outputs.count; j++) {
      port at = c->ports[i][j];
      memory[j] = at.operand < 0 ? (void *)(scratch + at.offset - (size_t)part * at.step)
                  : at.operand < op->inputs.count ? (void *)io->in[at.operand]
                                                  : io->out[at.operand - op->inputs.count];
    }
    trm_run_kernel_part(link, &(trm_buffers){(const void **)memory, memory + link->inputs.count},
                        part, c->parts);
  }
}

static void evaluate(const trm_op *op, const trm_buffers *io) {
  const chain *c = op->params;
  trm_parallel(c->threads, c->parts, run_part, &(chain_call){op, io});
}

static void print(trm_text *text, const trm_op *op) {
  const chain *c = op->params;
  trm_append(text, " of %d parts:", (int)c->parts);
  for (int i = 0; i < c->count; i++) {
    if (i) trm_append(text, ";");
    c->links[i]->def->print(text, c->links[i]);
  }
}

static const trm_op_def chain_def = {"Chain", .evaluate = evaluate, .print = print};

void trm_describe_work(const trm_op *op, trm_work *work) {
  if (trm_kernel_of(op)) trm_describe_kernel(op, work);
  if (op->def != &chain_def) return;
  const chain *c = op->params;
  work->sources = c->sources.at;
  work->source_count = c->sources.count;
  for (int i = 0; i < c->count; i++) {
    trm_work own = {0};
    trm_describe_kernel(c->links[i], &own);
    work->flops += own.flops;
  }
}

static int index_in(trm_tensors list, const trm_tensor *x) {
  for (int i = 0; i < list.count; i++)
    if (list.at[i] == x) return i;
  return -1;
}

static int result_count(const trm_op *link) {
  return link->outputs.count - (trm_kernel_of(link)->head != NULL);
}

static bool is_made_in(trm_op *const *links, int count, const trm_tensor *x) {
  for (int i = 0; i < count; i++)
    if (x->producer == links[i]) return true;
  return false;
}

/* The bytes that `links[count]` reads from the links before it, or -1 if it cannot follow them. */
static int64_t bytes_passed(trm_op *const *links, int count, int64_t parts) {
  const trm_op *op = links[count];
  bool is_sliced[2 * TRM_MAX_ARGUMENTS];
  int64_t passed = 0;
  if (!trm_kernel_divides(op, parts, is_sliced)) return -1;
  for (int i = 0; i < result_count(op); i++)
    if (!is_sliced[op->inputs.count + i]) return -1;
  for (int i = 0; i < op->inputs.count; i++) {
    int64_t bytes = (int64_t)trm_type_bytes(&op->inputs.at[i]->type);
    if (!is_made_in(links, count, op->inputs.at[i])) continue;
    if (!is_sliced[i]) return -1;
    passed += bytes;
  }
  return passed;
}

static bool updates_a_variable(const trm_op *op) {
  for (int i = 0; i < op->outputs.count; i++)
    if (index_in(op->graph->outputs, op->outputs.at[i]) >= 0) return true;
  return false;
}

/* Lists the kernels from `ops[0]` on, passing over ops that can as well run before them all. */
static int list_links(trm_op *const *ops, int available, trm_op **links) {
  int count = 0;
  for (int i = 0; i < TRM_MIN(available, 2 * MOST_LINKS) && count < MOST_LINKS; i++) {
    trm_op *op = ops[i];
    if (op->prepares || op->bodies[0] || op->def->flags & TRM_OP_EFFECT || updates_a_variable(op))
      break;
    if (trm_kernel_of(op)) {
      links[count++] = op;
      continue;
    }
    for (int j = 0; j < op->inputs.count; j++)
      if (is_made_in(links, count, op->inputs.at[j])) return count;
  }
  return count;
}

/* The chain from `links[0]` that keeps the most bytes in the cache, in parts that just fit there.
 * For a huge value, larger parts are still better than none. */
static chain best_chain(trm_op *const *links, int available, int threads) {
  chain best = {.threads = threads};
  const trm_tensor *first = links[0]->outputs.at[0];
  int64_t fitting = (int64_t)trm_type_bytes(&first->type) / PART_BYTES, most = 0;
  int64_t least = 2 * (int64_t)threads, finest = TRM_MIN(8 * fitting, MOST_PARTS);
  /* A much larger value is the one to choose the parts for, so its kernel starts the chain. */
  if (fitting < least || trm_elements(links[1]->outputs.at[0]) >= 4 * trm_elements(first))
    return best;
  int64_t finer = TRM_MAX(finest - fitting, 0),
          tries = fitting < HUGE_PARTS ? finer : finest - least;
  for (int64_t i = 0; i <= tries; i++) {
    int64_t parts = i <= finer ? finest - finer + i : finest - i, kept = 0;
    if (trm_elements(first) % parts || (parts % threads && parts < 4 * least)) continue;
    for (int count = 0; count < available; count++) {
      int64_t passed = bytes_passed(links, count, parts);
      if (passed < 0) break;
      kept += passed;
      if (kept <= most) continue;
      most = kept;
      best.count = count + 1;
      best.parts = parts;
    }
  }
  return best;
}

static int uses_in(trm_op *const *links, int count, const trm_tensor *x) {
  int uses = 0;
  for (int i = 0; i < count; i++)
    for (int j = 0; j < links[i]->inputs.count; j++) uses += links[i]->inputs.at[j] == x;
  return uses;
}

static port take_scratch(chain *c, size_t bytes, size_t step) {
  port at = {-1, c->scratch_bytes, step};
  c->scratch_bytes += (bytes + 63) / 64 * 64;
  return at;
}

/* A value of the chain's own takes the place of one that dies here, if the kernel allows it. */
static port inner_port(chain *c, trm_op *const *links, int link, int output, const port *own) {
  const trm_op *op = links[link];
  size_t step = trm_type_bytes(&op->outputs.at[output]->type) / (size_t)c->parts;
  for (int i = 0; !output && i < op->inputs.count; i++)
    if (own[i].operand < 0 && own[i].step == step &&
        uses_in(links + link, c->count - link, op->inputs.at[i]) == 1 &&
        op->def->may_overwrite(op, output, i))
      return own[i];
  return take_scratch(c, step, step);
}

static void add_chain(trm_graph *graph, chain *c, trm_op *const *links, const int *uses) {
  trm_arena *arena = &graph->module->arena;
  trm_tensors inputs = {0}, outputs = {0};
  for (int i = 0; i < c->count; i++)
    for (int j = 0; j < links[i]->inputs.count; j++) {
      trm_tensor *x = links[i]->inputs.at[j];
      if (!is_made_in(links, i, x) && index_in(inputs, x) < 0) TRM_PUSH(trm_scratch(), inputs, x);
    }
  for (int i = 0; i < c->count; i++) {
    const trm_op *link = c->links[i] = links[i];
    const trm_kernel *kernel = trm_kernel_of(link);
    port *ports = TRM_NEW(arena, port, link->inputs.count + link->outputs.count);
    c->ports[i] = ports;
    for (int j = 0; j < link->inputs.count; j++) {
      const trm_tensor *x = link->inputs.at[j];
      ports[j] = (port){index_in(inputs, x)};
      for (int k = 0; k < i; k++)
        if (x->producer == links[k])
          ports[j] = c->ports[k][links[k]->inputs.count + index_in(links[k]->outputs, x)];
    }
    for (int j = 0; j < link->outputs.count; j++) {
      trm_tensor *y = link->outputs.at[j];
      port *at = &ports[link->inputs.count + j];
      if (j == result_count(link)) {
        *at = take_scratch(c, kernel->head->scratch_bytes, 0);
      } else if (uses[y->id] == uses_in(links, c->count, y)) {
        *at = inner_port(c, links, i, j, ports);
      } else {
        *at = (port){inputs.count + outputs.count};
        TRM_PUSH(arena, outputs, y);
      }
    }
    for (int j = 0; j < kernel->sources.count; j++)
      TRM_PUSH(arena, c->sources, kernel->sources.at[j]);
  }
  trm_op *op = trm_add_primitive(&(trm_builder){graph, links[0]->source}, &chain_def, inputs, c,
                                 sizeof *c, NULL);
  op->outputs = outputs;
  for (int i = 0; i < outputs.count; i++) outputs.at[i]->producer = op;
  trm_op_add_output(op, &(trm_type){TRM_UINT8, 2, {c->threads, (int64_t)c->scratch_bytes}});
}

static void chain_graph(trm_graph *graph, const int *uses, int threads) {
  trm_ops ops = graph->ops;
  graph->ops = (trm_ops){0};
  for (int i = 0; i < ops.count;) {
    trm_op *op = ops.at[i];
    for (int j = 0; j < TRM_COUNT(op->bodies) && op->bodies[j]; j++)
      chain_graph(op->bodies[j], uses, threads);
    trm_op *links[MOST_LINKS];
    int available = trm_kernel_of(op) ? list_links(ops.at + i, ops.count - i, links) : 0;
    chain found = available > 1 ? best_chain(links, available, threads) : (chain){0};
    if (!found.count) TRM_PUSH(&graph->module->arena, graph->ops, ops.at[i++]);
    for (int taken = 0; taken < found.count; i++)
      if (ops.at[i] == links[taken])
        taken++;
      else
        TRM_PUSH(&graph->module->arena, graph->ops, ops.at[i]);
    if (found.count) add_chain(graph, &found, links, uses);
  }
}

void trm_form_chains(trm_program *program) {
  chain_graph(trm_program_main(program), trm_count_uses(program->module), program->threads);
}
