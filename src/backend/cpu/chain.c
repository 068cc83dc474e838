/* Joining neighbouring kernels whose results are too large for the cache. See runtime/cpu/chain.h.
 */
#include "runtime/cpu/chain.h"
#include "backend/cpu/cpu.h"
#include "compile/export.h"

enum {
  WEIGHT_EIGHTHS = 4,   /* Of the level 2 cache, for weights that every part finds there. */
  ROWS_FOR_CACHED = 24, /* The least in a part of a product, whose weights are there... */
  ROWS_FOR_OTHERS = 64, /* ...or are not. */
  NARROW = 5, /* A chain ends at a value so many times smaller than its largest: longer ones have
                 smaller parts. */
};

/* A chain being built. Its lists are in step with those of `plan`. */
typedef struct {
  trm_chain plan;
  const trm_op *kernels[TRM_MOST_LINKS];
  trm_link links[TRM_MOST_LINKS];
  trm_tensor *tensors[TRM_MOST_CHAIN_VALUES];
  const trm_op *borders[TRM_MOST_CHAIN_VALUES];
  trm_chain_value values[TRM_MOST_CHAIN_VALUES];
  int outside_uses[TRM_MOST_CHAIN_VALUES];
  TRM_VEC(trm_flow) flows;
} chain;

static void print(trm_text *text, const trm_op *op) {
  const chain *c = op->params;
  for (int i = 0; i < c->plan.link_count; i++) {
    if (i) trm_append(text, ";");
    c->kernels[i]->def->print(text, c->kernels[i]);
  }
}

static void export(trm_exporter *e, const trm_op *op, trm_operation *out) {
  const chain *c = op->params;
  trm_chain *plan = out->params = trm_copy(e->arena, &c->plan, sizeof c->plan);
  plan->links = trm_export_words(e, c->links, (size_t)plan->link_count * sizeof(trm_link));
  plan->values =
      trm_export_words(e, c->values, (size_t)plan->value_count * sizeof(trm_chain_value));
  plan->flows = trm_export_words(e, c->flows.at, (size_t)plan->flow_count * sizeof(trm_flow));
  for (int i = 0; i < plan->value_count; i++)
    if (c->borders[i]) plan->values[i].border = trm_export_op(e, c->borders[i]);
  TRM_VEC(const trm_source *) sources = {0};
  for (int i = 0; i < plan->link_count; i++) {
    const trm_operation *link = plan->links[i].op = trm_export_op(e, c->kernels[i]);
    plan->links[i].ports =
        trm_copy(e->arena, c->links[i].ports,
                 (size_t)(link->input_count + link->output_count) * sizeof(trm_port));
    for (int j = 0; j < link->source_count; j++) TRM_PUSH(trm_scratch(), sources, link->sources[j]);
  }
  trm_export_sources(e, out, sources.at, sources.count);
}

static const trm_op_def chain_def = {"Chain", .routine = &trm_chain_routine, .export = export,
                                     .print = print};

static int index_in(trm_tensor *const *list, int64_t count, const trm_tensor *x) {
  for (int i = 0; i < count; i++)
    if (list[i] == x) return i;
  return -1;
}

static int value_index(const chain *c, const trm_tensor *x) {
  return index_in(c->tensors, c->plan.value_count, x);
}

static void add_flow(chain *c, int value, bool is_store, const trm_view *view) {
  int64_t link = c->plan.link_count;
  TRM_PUSH(trm_scratch(), c->flows,
           (trm_flow){link, value, is_store,
                      trm_size_div(trm_view_count(view), c->links[link].rows), *view});
  c->values[value].is_read |= !is_store;
}

/* A store may start from a Border that nothing else uses, which the chain then fills. */
static bool add_store(chain *c, const trm_op *op, const trm_step *store, const int *uses) {
  trm_tensor *y = op->outputs.at[store->operand - op->inputs.count];
  const trm_tensor *base = store->base ? op->inputs.at[store->base - 1] : NULL;
  int index = (int)c->plan.value_count;
  if (index == TRM_MOST_CHAIN_VALUES || store->indexed.size || store->fn != TRM_SET ||
      value_index(c, y) >= 0)
    return false;
  if (base && (!trm_made_by(base, &trm_border_def) || !base->producer->inputs.count ||
               uses[base->id] > 1 || base->graph != op->graph))
    return false;
  c->plan.value_count++;
  c->tensors[index] = y;
  c->borders[index] = base ? base->producer : NULL;
  c->outside_uses[index] = uses[y->id];
  c->values[index] = (trm_chain_value){.link = c->plan.link_count,
                                       .elements = trm_elements(y),
                                       .element_bytes = (int64_t)trm_dtype_size(y->type.dtype)};
  add_flow(c, index, true, store->view);
  return true;
}

/* False if the kernel cannot run by rows, or cannot say what of the chain's values a row reads. */
static bool add_link(chain *c, const trm_op *op, const int *uses) {
  const trm_kernel *kernel = trm_kernel_of(op);
  const trm_head *head = kernel->head;
  if (kernel->is_serial || (head ? !trm_runs_by_rows(head) : kernel->equal_parts < 2)) return false;
  c->kernels[c->plan.link_count] = op;
  c->links[c->plan.link_count] =
      (trm_link){.rows = head ? trm_size_div(kernel->count, head->columns) : kernel->equal_parts};
  const trm_step *steps = kernel->steps.at;
  for (int i = 0; i < kernel->steps.count; i++)
    if (steps[i].kind == TRM_STEP_STORE && !add_store(c, op, &steps[i], uses)) return false;
  for (int i = 0; i < op->inputs.count; i++) {
    const trm_tensor *x = op->inputs.at[i];
    int value = value_index(c, x);
    if (trm_made_by(x, &trm_border_def) && x->producer->inputs.count &&
        value_index(c, x->producer->inputs.at[0]) >= 0)
      return false;
    if (value < 0) continue;
    trm_view view;
    c->outside_uses[value]--;
    if (i < kernel->head_inputs && !trm_product_reads(head, i, &view)) return false;
    if (i < kernel->head_inputs) add_flow(c, value, false, &view);
    for (int j = 0; j < kernel->steps.count; j++) {
      if (steps[j].kind != TRM_STEP_LOAD || steps[j].operand != i) continue;
      if (steps[j].indexed.size) return false;
      add_flow(c, value, false, steps[j].view);
    }
  }
  c->plan.link_count++;
  c->plan.flow_count = c->flows.count;
  return true;
}

/* Whether it goes from one product to another through scores, which grow with the square of a
 * symbolic length. They get a chain, however small they are now. */
static bool holds_scores(const chain *c) {
  const trm_head *first = trm_kernel_of(c->kernels[0])->head;
  return first && trm_is_symbolic(first->columns) && !c->outside_uses[0] &&
         trm_kernel_of(c->kernels[c->plan.link_count - 1])->head;
}

/* Whether the runtime would find parts for the sizes at hand. */
static bool divides(const chain *c, int threads) {
  trm_arena mark = *trm_scratch();
  chain *hint = trm_copy(trm_scratch(), c, sizeof *c);
  size_t flow_bytes = (size_t)c->flows.count * sizeof(trm_flow);
  hint->plan.links = hint->links;
  hint->plan.values = hint->values;
  hint->plan.flows = trm_copy(trm_scratch(), c->flows.at, flow_bytes);
  trm_take_hints(hint->links, sizeof hint->links);
  trm_take_hints(hint->values, sizeof hint->values);
  trm_take_hints(hint->plan.flows, flow_bytes);
  trm_divide_chain(&hint->plan, threads, (int64_t[TRM_MOST_CHAIN_VALUES]){0});
  bool has_parts = hint->plan.parts > 0;
  trm_arena_rewind(trm_scratch(), mark);
  return has_parts;
}

/* Completes the links and values, and gives the bytes that the chain would keep from going to or
 * coming from memory. It is 0 if that does not pay. */
static int64_t weigh(chain *c, int threads) {
  int64_t passed[TRM_MOST_LINKS] = {0}, kept = 0, largest = 0, weights = 0, reread = 0,
          level2 = trm_this_machine()->level2_bytes;
  for (int i = 0, outputs = 0; i < c->plan.value_count; i++) {
    trm_chain_value *value = &c->values[i];
    int64_t bytes = value->is_read * trm_hint(value->elements) * value->element_bytes;
    value->output = c->outside_uses[i] ? outputs++ : -1;
    kept += c->outside_uses[i] ? bytes : 2 * bytes;
    largest = TRM_MAX(largest, bytes);
    passed[value->link] += bytes;
  }
  for (int i = 0; i < c->plan.link_count; i++) {
    const trm_head *head = trm_kernel_of(c->kernels[i])->head;
    int64_t bytes = head ? trm_product_weight_bytes(head) : 0;
    weights += bytes;
    reread += bytes * trm_ceil_div(trm_hint(c->links[i].rows), ROWS_FOR_OTHERS);
  }
  bool are_cached = weights <= level2 / 8 * WEIGHT_EIGHTHS;
  for (int i = 0; i < c->plan.link_count; i++)
    if (trm_kernel_of(c->kernels[i])->head)
      c->links[i].least_rows = are_cached ? ROWS_FOR_CACHED : ROWS_FOR_OTHERS;
  for (int i = 0; i + 1 < c->plan.link_count; i++)
    if (!passed[i] || (NARROW * passed[i] < largest && !holds_scores(c))) return 0;
  if (holds_scores(c)) return kept + largest * TRM_MOST_LINKS; /* No other may take its links. */
  return largest >= level2 && (are_cached || reread <= kept) && divides(c, threads) ? kept : 0;
}

static bool updates_a_variable(const trm_op *op) {
  for (int i = 0; i < op->outputs.count; i++)
    if (index_in(op->graph->outputs.at, op->graph->outputs.count, op->outputs.at[i]) >= 0)
      return true;
  return false;
}

static bool reads_from(const chain *c, const trm_op *op) {
  for (int i = 0; i < op->inputs.count; i++)
    if (value_index(c, op->inputs.at[i]) >= 0) return true;
  return false;
}

/* The best choice for the ops from one on. */
typedef struct {
  chain *first; /* That starts with this op, or NULL. */
  int length;   /* The ops up to its last link. */
  int64_t kept; /* By all its chains. */
} choice;

/* `later[i]` is the choice from `ops[i]` on. A chain passes over ops that can as well run before
 * it. */
static choice choose(trm_op *const *ops, int available, const choice *later, const int *uses,
                     int threads) {
  choice best = {NULL, 1, later[1].kept};
  if (!trm_kernel_of(ops[0])) return best;
  chain growing = {0};
  trm_arena mark = *trm_scratch();
  for (int i = 0;
       i < TRM_MIN(available, 2 * TRM_MOST_LINKS) && growing.plan.link_count < TRM_MOST_LINKS;
       i++) {
    const trm_op *op = ops[i];
    if (op->prepares || op->bodies[0] || op->def->flags & TRM_OP_EFFECT || updates_a_variable(op))
      break;
    if (i && !trm_kernel_of(op) && !reads_from(&growing, op)) continue;
    if (!trm_kernel_of(op) || (i && !reads_from(&growing, op)) || !add_link(&growing, op, uses))
      break;
    int64_t kept = i ? weigh(&growing, threads) : 0;
    if (kept && kept + later[i + 1].kept > best.kept)
      best = (choice){trm_copy(trm_scratch(), &growing, sizeof growing), i + 1,
                      kept + later[i + 1].kept};
    if (kept && holds_scores(&growing)) break;
  }
  if (!best.first) trm_arena_rewind(trm_scratch(), mark);
  return best;
}

static int input_index(trm_tensors *inputs, trm_tensor *x) {
  int index = index_in(inputs->at, inputs->count, x);
  if (index < 0) TRM_PUSH(trm_scratch(), *inputs, x);
  return index < 0 ? inputs->count - 1 : index;
}

/* The base of a store is the value itself. */
static trm_port port_for(const chain *c, trm_tensor *x, trm_tensors *inputs) {
  for (int i = 0; i < c->plan.value_count; i++)
    if (c->tensors[i] == x || (c->borders[i] && c->borders[i] == x->producer)) return (trm_port){i};
  return (trm_port){TRM_FROM_OUTSIDE, input_index(inputs, x)};
}

static bool is_part_of(const chain *c, const trm_op *op) {
  for (int i = 0; i < c->plan.link_count; i++)
    if (c->kernels[i] == op) return true;
  for (int i = 0; i < c->plan.value_count; i++)
    if (c->borders[i] == op) return true;
  return false;
}

/* Its links and borders are among the graph's last ops, and it takes their place. */
static void add_chain(trm_graph *graph, chain *c) {
  trm_arena *arena = &graph->module->arena;
  trm_tensors inputs = {0}, outputs = {0};
  for (int i = 0; i < c->plan.link_count; i++) {
    const trm_op *link = c->kernels[i];
    trm_port *ports = TRM_NEW(arena, trm_port, link->inputs.count + link->outputs.count);
    c->links[i].ports = ports;
    for (int j = 0; j < link->inputs.count; j++)
      *ports++ = port_for(c, link->inputs.at[j], &inputs);
    for (int j = 0; j < link->outputs.count; j++) {
      int value = value_index(c, link->outputs.at[j]);
      *ports++ = (trm_port){value < 0 ? TRM_HEAD_SCRATCH : value};
    }
  }
  int left = (int)c->plan.link_count, first = graph->ops.count;
  for (int i = 0; i < c->plan.value_count; i++) {
    if (c->borders[i]) c->values[i].filling = input_index(&inputs, c->borders[i]->inputs.at[0]);
    if (c->values[i].output >= 0) TRM_PUSH(arena, outputs, c->tensors[i]);
    left += c->borders[i] != NULL;
  }
  while (left) left -= is_part_of(c, graph->ops.at[--first]);
  int end = graph->ops.count;
  graph->ops.count = first;
  for (int i = first; i < end; i++)
    if (!is_part_of(c, graph->ops.at[i])) graph->ops.at[graph->ops.count++] = graph->ops.at[i];
  c->flows.at = trm_copy(arena, c->flows.at, (size_t)c->plan.flow_count * sizeof(trm_flow));
  trm_op *op = trm_add_primitive(&(trm_builder){graph, c->kernels[0]->source}, &chain_def, inputs,
                                 c, sizeof *c, NULL);
  op->outputs = outputs;
  for (int i = 0; i < outputs.count; i++) outputs.at[i]->producer = op;
  trm_op_add_output(op, &(trm_type){TRM_UINT8, 1, {0}});
}

static void chain_graph(trm_graph *graph, const int *uses, int threads) {
  trm_ops ops = graph->ops;
  choice *choices = TRM_NEW(trm_scratch(), choice, ops.count + 1);
  for (int i = ops.count; i--;) {
    const trm_op *op = ops.at[i];
    for (int j = 0; j < TRM_COUNT(op->bodies) && op->bodies[j]; j++)
      chain_graph(op->bodies[j], uses, threads);
    choices[i] = choose(ops.at + i, ops.count - i, choices + i, uses, threads);
  }
  graph->ops = (trm_ops){0};
  for (int i = 0; i < ops.count; i += choices[i].length) {
    for (int j = 0; j < choices[i].length; j++)
      TRM_PUSH(&graph->module->arena, graph->ops, ops.at[i + j]);
    if (choices[i].first) add_chain(graph, choices[i].first);
  }
}

void trm_form_chains(trm_program *program) {
  chain_graph(trm_program_main(program), trm_count_uses(program->module), program->threads);
}
