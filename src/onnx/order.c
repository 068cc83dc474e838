/* Putting nodes after those whose results they read. ONNX asks writers for that order, but tools
 * that edit models often break it, and other runtimes do not mind. */
#include <string.h>

#include "onnx/model.h"

typedef struct vertex {
  const trm_onnx_node *node;
  TRM_VEC(struct vertex *) needs;
  int needs_done;
  enum { UNSEEN, ON_PATH, PLACED } state;
  struct vertex *needed_by; /* The one before it on the path of the search. */
} vertex;

typedef struct scope {
  trm_table makers; /* A vertex for each name that the graph defines. */
  vertex *reader;   /* The node whose reads, and whose subgraphs' reads, are being noted. */
  struct scope *parent;
} scope;

static vertex *maker_in(const scope *s, const char *name) {
  return trm_table_find(&s->makers, name, strlen(name));
}

static void define(scope *s, const char *name, vertex *maker) {
  void **slot = trm_table_slot(&s->makers, name, strlen(name));
  if (!*slot) *slot = maker;
}

static bool is_defined_already(const scope *s, const char *name) {
  for (; s; s = s->parent) {
    const vertex *maker = maker_in(s, name);
    if (maker && maker < s->reader) return true;
  }
  return false;
}

/* A name means its nearest earlier definition, or else the nearest later one. */
static void note_read(scope *s, const char *name) {
  if (!*name) return;
  bool is_earlier = is_defined_already(s, name);
  for (; s; s = s->parent) {
    vertex *maker = maker_in(s, name);
    if (!maker || (is_earlier && maker >= s->reader)) continue;
    TRM_PUSH(s->makers.arena, s->reader->needs, maker);
    return;
  }
}

static _Noreturn void fail_for_cycle(const vertex *last, const vertex *first) {
  trm_text names = {.arena = trm_scratch()};
  for (const vertex *v = last; v != first->needed_by; v = v->needed_by)
    trm_append(&names, "%s '%s' feeds ", v->node->type, v->node->origin.name);
  trm_raise(TRM_INVALID, "the nodes form a cycle: %s%s '%s'", names.chars, last->node->type,
            last->node->origin.name);
}

/* A depth-first search, with no recursion since a path can be as long as the graph. Nodes that are
 * in order stay as they are. Gives the end of those placed. */
static trm_onnx_node *place(vertex *v, trm_onnx_node *out) {
  while (v) {
    v->state = ON_PATH;
    if (v->needs_done == v->needs.count) {
      v->state = PLACED;
      *out++ = *v->node;
      v = v->needed_by;
      continue;
    }
    vertex *needed = v->needs.at[v->needs_done++];
    if (needed->state == ON_PATH) fail_for_cycle(v, needed);
    if (needed->state == PLACED) continue;
    needed->needed_by = v;
    v = needed;
  }
  return out;
}

static void order(trm_onnx_graph *graph, scope *parent, bool has_own_inputs);

static void note_reads(scope *s, const trm_onnx_node *node) {
  for (int i = 0; i < node->inputs.count; i++) note_read(s, node->inputs.at[i]);
  /* PopART lists as the inputs of a branch the outer tensors that it reads. */
  bool has_branches = !strcmp(node->type, "If");
  for (int i = 0; i < node->attrs.count; i++)
    if (node->attrs.at[i].graph) order((trm_onnx_graph *)node->attrs.at[i].graph, s, !has_branches);
}

static void order(trm_onnx_graph *graph, scope *parent, bool has_own_inputs) {
  int count = graph->nodes.count;
  trm_arena *arena = trm_arena_child(trm_scratch());
  const trm_onnx_node *nodes = trm_copy(arena, graph->nodes.at, (size_t)count * sizeof *nodes);
  /* The first vertex makes what the graph starts with, and the last reads its outputs. */
  vertex *start = TRM_NEW(arena, vertex, count + 2), *vertices = start + 1;
  start->state = PLACED;
  scope s = {.makers.arena = arena, .parent = parent};
  for (int i = 0; has_own_inputs && i < graph->inputs.count; i++)
    define(&s, graph->inputs.at[i].value.name, start);
  for (int i = 0; i < graph->initializers.count; i++)
    define(&s, graph->initializers.at[i].value.name, start);
  for (int i = 0; i < count; i++) {
    vertices[i].node = &nodes[i];
    for (int j = 0; j < nodes[i].outputs.count; j++)
      define(&s, nodes[i].outputs.at[j], &vertices[i]);
  }

  for (s.reader = vertices; s.reader < vertices + count; s.reader++) note_reads(&s, s.reader->node);
  for (int i = 0; i < graph->outputs.count; i++) note_read(&s, graph->outputs.at[i].value.name);

  trm_onnx_node *out = graph->nodes.at;
  for (int i = 0; i < count; i++)
    if (vertices[i].state == UNSEEN) out = place(&vertices[i], out);
  trm_arena_free(arena);
}

void trm_onnx_order_nodes(trm_onnx_graph *graph) { order(graph, NULL, true); }
