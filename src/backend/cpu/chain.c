/* Neighbouring kernels whose results are too large for the cache run part by part: one thread takes
 * a part through all of them. A value that only the chain reads never exists as a whole, so
 * attention needs memory for a few rows of its scores. */
#include "runtime/cpu/chain.h"
#include "backend/cpu/cpu.h"
#include "compile/export.h"

enum {

  MOST_PARTS = 4096,
  PART_BYTES = 256 * 1024,
  HUGE_PARTS = 64,

};

typedef struct {
  int count, threads;
  trm_size parts;
  TRM_VEC(trm_block) blocks;
  const trm_op *links[TRM_MOST_LINKS];
  const trm_port *ports[TRM_MOST_LINKS];
} chain;

static void print(trm_text *text, const trm_op *op) {
  const chain *c = op->params;
  trm_append(text, " of %s parts:", trm_show_size(c->parts));
  for (int i = 0; i < c->count; i++) {
    if (i) trm_append(text, ";");
    c->links[i]->def->print(text, c->links[i]);
  }
}

static void export(trm_exporter *e, const trm_op *op, trm_operation *out) {
  const chain *c = op->params;
  trm_chain_params *params = out->params = TRM_NEW(e->arena, trm_chain_params, 1);
  *params = (trm_chain_params){
      .count = c->count,
      .threads = c->threads,
      .block_count = c->blocks.count,
      .parts = c->parts,
      .blocks = trm_copy(e->arena, c->blocks.at, (size_t)c->blocks.count * sizeof(trm_block))};
  trm_export_size(e, &params->parts);
  TRM_VEC(const trm_source *) sources = {0};
  for (int i = 0; i < c->count; i++) {
    const trm_operation *link = params->links[i] = trm_export_op(e, c->links[i]);
    params->ports[i] = trm_copy(
        e->arena, c->ports[i], (size_t)(link->input_count + link->output_count) * sizeof(trm_port));
    for (int j = 0; j < link->source_count; j++) TRM_PUSH(trm_scratch(), sources, link->sources[j]);
  }
  trm_export_sources(e, out, sources.at, sources.count);
}

static const trm_op_def chain_def = {"Chain", .routine = &trm_chain_routine, .export = export,
                                     .print = print};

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
    int64_t bytes = trm_hint(trm_size_in_bytes(&op->inputs.at[i]->type));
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
  for (int i = 0; i < TRM_MIN(available, 2 * TRM_MOST_LINKS) && count < TRM_MOST_LINKS; i++) {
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

typedef struct {
  chain chain;
  int64_t kept; /* Bytes that go from link to link in the cache. */
} candidate;

/* Takes the longest chain in so many parts, if it keeps more than the best so far. */
static void consider(candidate *best, trm_op *const *links, int available, trm_size parts) {
  int64_t kept = 0;
  for (int count = 0; count < available; count++) {
    int64_t passed = bytes_passed(links, count, parts);
    if (passed < 0) return;
    kept += passed;
    if (kept <= best->kept) continue;
    best->kept = kept;
    best->chain.count = count + 1;
    best->chain.parts = parts;
  }
}

/* The chain from `links[0]` that keeps the most bytes in the cache, in parts that just fit there.
 * For a huge value, larger parts are still better than none. */
static chain best_chain(trm_op *const *links, int available, int threads) {
  candidate best = {{.threads = threads}};
  const trm_tensor *first = links[0]->outputs.at[0];
  int64_t least = 2 * (int64_t)threads;
  /* A much larger value is the one to choose the parts for, so its kernel starts the chain. */
  if (trm_hint(trm_elements(links[1]->outputs.at[0])) >= 4 * trm_hint(trm_elements(first)))
    return best.chain;
  /* Of symbolic sizes, only the matrices of a stack are known to be equal parts. */
  if (trm_is_symbolic_type(&first->type)) {
    const trm_head *head = trm_kernel_of(links[0])->head;
    if (head && trm_hint(head->matrices) >= least)
      consider(&best, links, available, head->matrices);
    return best.chain;
  }
  int64_t fitting = (int64_t)trm_type_bytes(&first->type) / PART_BYTES;
  if (fitting < least) return best.chain;
  /* From parts that just fit to ones an eighth of that, and then the larger ones. */
  int64_t finest = TRM_MIN(8 * fitting, MOST_PARTS), finer = TRM_MAX(finest - fitting, 0);
  int64_t tries = fitting < HUGE_PARTS ? finer : finest - least;
  for (int64_t i = 0; i <= tries; i++) {
    int64_t parts = i <= finer ? finest - finer + i : finest - i;
    if (trm_elements(first) % parts == 0 && (parts % threads == 0 || parts >= 4 * least))
      consider(&best, links, available, parts);
  }
  return best.chain;
}

static int uses_in(trm_op *const *links, int count, const trm_tensor *x) {
  int uses = 0;
  for (int i = 0; i < count; i++)
    for (int j = 0; j < links[i]->inputs.count; j++) uses += links[i]->inputs.at[j] == x;
  return uses;
}

static trm_port take_block(chain *c, trm_arena *arena, int link, int output) {
  TRM_PUSH(arena, c->blocks, (trm_block){link, output});
  return (trm_port){.block = c->blocks.count - 1};
}

/* A value of the chain's own takes the place of one that dies here, if the kernel allows it. */
static trm_port inner_port(chain *c, trm_op *const *links, int link, int output,
                           const trm_port *own) {
  const trm_op *op = links[link];
  trm_size bytes = trm_size_in_bytes(&op->outputs.at[output]->type);
  for (int i = 0; !output && i < op->inputs.count; i++)
    if (own[i].block != TRM_NO_BLOCK && trm_size_in_bytes(&op->inputs.at[i]->type) == bytes &&
        uses_in(links + link, c->count - link, op->inputs.at[i]) == 1 &&
        op->def->may_overwrite(op, output, i))
      return own[i];
  return take_block(c, &op->graph->module->arena, link, output);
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
    trm_port *ports = TRM_NEW(arena, trm_port, link->inputs.count + link->outputs.count);
    c->ports[i] = ports;
    for (int j = 0; j < link->inputs.count; j++) {
      const trm_tensor *x = link->inputs.at[j];
      ports[j] = (trm_port){TRM_NO_BLOCK, index_in(inputs, x)};
      for (int k = 0; k < i; k++)
        if (x->producer == links[k])
          ports[j] = c->ports[k][links[k]->inputs.count + index_in(links[k]->outputs, x)];
    }
    for (int j = 0; j < link->outputs.count; j++) {
      trm_tensor *y = link->outputs.at[j];
      trm_port *at = &ports[link->inputs.count + j];
      if (j == result_count(link)) {
        *at = take_block(c, arena, i, j);
      } else if (uses[y->id] == uses_in(links, c->count, y)) {
        *at = inner_port(c, links, i, j, ports);
      } else {
        *at = (trm_port){TRM_NO_BLOCK, inputs.count + outputs.count};
        TRM_PUSH(arena, outputs, y);
      }
    }
  }
  trm_op *op = trm_add_primitive(&(trm_builder){graph, links[0]->source}, &chain_def, inputs, c,
                                 sizeof *c, NULL);
  op->outputs = outputs;
  for (int i = 0; i < outputs.count; i++) outputs.at[i]->producer = op;
  trm_op_add_output(op, &(trm_type){TRM_UINT8, 2, {c->threads, 0}});
}

static void chain_graph(trm_graph *graph, const int *uses, int threads) {
  trm_ops ops = graph->ops;
  graph->ops = (trm_ops){0};
  for (int i = 0; i < ops.count;) {
    trm_op *op = ops.at[i];
    for (int j = 0; j < TRM_COUNT(op->bodies) && op->bodies[j]; j++)
      chain_graph(op->bodies[j], uses, threads);
    trm_op *links[TRM_MOST_LINKS];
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
