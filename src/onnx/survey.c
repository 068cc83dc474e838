/* Which ops a model uses, and which of them cannot be imported. */
#include <string.h>

#include "onnx/import.h"

typedef struct {
  trm_onnx_model *model;
  trm_table positions; /* In `uses`. */
  TRM_VEC(trm_onnx_op_use) uses;
  TRM_VEC(const trm_onnx_graph *) graphs;
} survey;

const char *trm_onnx_needs_runner(const char *domain, const char *type) {
  static const struct {
    const char *types, *reason;
  } families[] = {
      {"SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength "
       "SequenceMap SplitToSequence ConcatFromSequence",
       "works on sequences"},
      {"Optional OptionalGetElement OptionalHasElement", "works on optional values"},
      {"NonZero Unique Compress NonMaxSuppression", "gives a shape that depends on data"},
  };
  for (int i = 0; !*domain && i < TRM_COUNT(families); i++)
    if (trm_word_index(families[i].types, type) >= 0) return families[i].reason;
  return NULL;
}

static const char *refusal_of(const trm_onnx_node *node) {
  const trm_rule *rule = trm_rules_of(node->domain);
  if (!strcmp(node->domain, "com.microsoft.nchwc"))
    return "is laid out for the processor that ONNX Runtime optimised it on: use the original "
           "file, or save it with graph_optimization_level set to ORT_ENABLE_EXTENDED";
  if (!rule) return "belongs to an unknown domain";
  /* Some of Microsoft's ops have the name of a table op, and another meaning. */
  if ((rule != trm_microsoft_rules && trm_op_def_find(node->type)) ||
      trm_onnx_needs_runner(node->domain, node->type))
    return NULL;
  for (; rule->types; rule++)
    if ((rule->rename || rule->stands_alone) && trm_word_index(rule->types, node->type) >= 0)
      return NULL;
  const char *textual = "StringConcat StringNormalizer StringSplit RegexFullMatch TfIdfVectorizer";
  return trm_word_index(textual, node->type) >= 0 ? "works on strings or text"
                                                  : "is not implemented";
}

static void count_use(survey *s, const trm_onnx_node *node) {
  const char *key = !*node->domain ? node->type
                                   : trm_format(trm_scratch(), "%s %zu %s", node->type,
                                                strlen(node->domain), node->domain);
  /* Only the keys of other domains include their final zero, so no two kinds collide. */
  void **slot = trm_table_slot(&s->positions, key, strlen(key) + (*node->domain != 0));
  if (!*slot) {
    *slot = trm_copy(trm_scratch(), &s->uses.count, sizeof s->uses.count);
    TRM_PUSH(&s->model->arena, s->uses,
             (trm_onnx_op_use){node->domain, node->type, 0, refusal_of(node)});
  }
  s->uses.at[*(int *)*slot].count++;
}

static void queue_subgraphs(survey *s, trm_onnx_attrs attrs) {
  for (int i = 0; i < attrs.count; i++)
    if (attrs.at[i].graph) TRM_PUSH(trm_scratch(), s->graphs, attrs.at[i].graph);
}

static void visit(survey *s, const trm_onnx_node *node) {
  queue_subgraphs(s, node->attrs);
  trm_onnx_function *function = trm_onnx_callee(s->model, node);
  if (!function) {
    count_use(s, node);
  } else if (!function->is_surveyed) {
    function->is_surveyed = true;
    TRM_PUSH(trm_scratch(), s->graphs, &function->body);
    queue_subgraphs(s, function->defaults);
  }
}

/* ONNX gives each value one definition; a second would silently replace the first. */
static void require_unique_names(const trm_onnx_graph *graph) {
  trm_arena mark = *trm_scratch();
  trm_table defined = {.arena = trm_scratch()};
  trm_names names = {0};
  for (int i = 0; i < graph->inputs.count; i++)
    TRM_PUSH(trm_scratch(), names, graph->inputs.at[i].value.name);
  for (int i = 0; i < graph->initializers.count; i++)
    TRM_PUSH(trm_scratch(), names, graph->initializers.at[i].value.name);
  for (int i = 0; i < graph->nodes.count; i++)
    for (int j = 0; j < graph->nodes.at[i].outputs.count; j++)
      TRM_PUSH(trm_scratch(), names, graph->nodes.at[i].outputs.at[j]);
  for (int i = 0; i < names.count; i++) {
    void **slot = trm_table_slot(&defined, names.at[i], strlen(names.at[i]));
    TRM_REQUIRE(!*slot || !*names.at[i], "'%s' is defined twice", names.at[i]);
    *slot = &defined;
  }
  trm_arena_rewind(trm_scratch(), mark);
}

void trm_onnx_survey(trm_onnx_model *model) {
  survey s = {.model = model, .positions.arena = trm_scratch()};
  TRM_PUSH(trm_scratch(), s.graphs, &model->graph);
  for (int i = 0; i < s.graphs.count; i++) {
    const trm_onnx_graph *graph = s.graphs.at[i];
    require_unique_names(graph);
    for (int j = 0; j < graph->nodes.count; j++) visit(&s, &graph->nodes.at[j]);
  }
  model->info.ops = s.uses.at;
  model->info.op_count = s.uses.count;
}

void trm_onnx_require_supported(const trm_onnx_model *model, bool has_runner) {
  trm_text list = {.arena = trm_scratch()};
  for (int i = 0; i < model->info.op_count; i++) {
    const trm_onnx_op_use *use = &model->info.ops[i];
    const char *refusal =
        use->refusal || has_runner ? use->refusal : trm_onnx_needs_runner(use->domain, use->type);
    if (refusal)
      trm_append(&list, "\n  %s%s%s (%d node%s) %s", use->domain, *use->domain ? "." : "",
                 use->type, use->count, use->count == 1 ? "" : "s", refusal);
  }
  if (list.length) trm_raise(TRM_UNSUPPORTED, "the model has unsupported ops:%s", list.chars);
}
