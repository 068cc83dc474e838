/* Every address in an executable for the CPU. */
#include "export/export.h"
#include "runtime/cpu/attention.h"
#include "runtime/cpu/chain.h"
#include "runtime/cpu/doubles.h"
#include "runtime/cpu/fourier.h"
#include "runtime/cpu/lines.h"
#include "runtime/cpu/thin.h"
#include "runtime/cpu/transpose.h"
#include "runtime/cpu/winograd/heads.h"
#include "runtime/routines/range.h"
#include "runtime/routines/stretch.h"

#define ROUTINE(name) \
  { &trm_##name##_routine, "trm_routine", "trm_" #name "_routine" }
#define KIND(name) \
  { &trm_##name##_kind, "trm_head_kind", "trm_" #name "_kind" }

/* Printing and collectives are not among them. */
static const trm_symbol symbols[] = {
    ROUTINE(abort),
    ROUTINE(attention),
    ROUTINE(attention_gradient),
    ROUTINE(border),
    ROUTINE(chain),
    ROUTINE(check_range),
    ROUTINE(concat),
    ROUTINE(copy),
    ROUTINE(cpu_fourier),
    ROUTINE(cpu_kernel),
    ROUTINE(cpu_scan),
    ROUTINE(cpu_sort),
    ROUTINE(double_product),
    ROUTINE(find_outside),
    ROUTINE(gather),
    ROUTINE(host_load),
    ROUTINE(host_store),
    ROUTINE(iota),
    ROUTINE(map),
    ROUTINE(next_seed),
    ROUTINE(pack),
    ROUTINE(pad),
    ROUTINE(place),
    ROUTINE(reduce),
    ROUTINE(remote_load),
    ROUTINE(remote_store),
    ROUTINE(replica_index),
    ROUTINE(resize_table),
    ROUTINE(scan),
    ROUTINE(scatter),
    ROUTINE(sizes),
    ROUTINE(sort),
    ROUTINE(trap),
    ROUTINE(view),
    ROUTINE(winograd_weights),
    KIND(product),
    KIND(thin),
    KIND(transpose),
    KIND(winograd),
    KIND(winograd_gradient),
};

static bool link_symbol(trm_image_walker *w, const void *field) {
  for (const trm_symbol *each = symbols; each < symbols + TRM_COUNT(symbols); each++) {
    if (each->address != *(const void *const *)field) continue;
    w->link_symbol(w, field, each);
    return true;
  }
  return false;
}

static bool is_new(trm_image_walker *w, const void *address) {
  void **slot = trm_table_slot(&w->visited, &address, sizeof address);
  bool was_absent = !*slot;
  *slot = w;
  return address && was_absent;
}

/* The paths of the machine that exports stay there. */
static void walk_source(trm_image_walker *w, const trm_source *const *field) {
  TRM_FOLLOW(&w->walker, *field, 1);
  if (!is_new(w, *field)) return;
  trm_follow_string(&w->walker, &(*field)->type);
  trm_follow_string(&w->walker, &(*field)->origin.name);
  TRM_FORGET(&w->walker, (*field)->origin.file);
}

static void walk_panels(trm_image_walker *w, const trm_panels *panels) {
  w->link_isa(w, &panels->isa);
  if (panels->format != TRM_SINGLES) w->export->tile_families |= TRM_USES_SHORTS;
}

static void walk_winograd_weights(trm_image_walker *w, const trm_winograd_weights *weights) {
  w->export->tile_families |= TRM_USES_WINOGRAD;
  w->link_isa(w, &weights->t.transforms);
  walk_panels(w, &weights->source);
  walk_panels(w, &weights->panels);
}

static void walk_head(trm_image_walker *w, const trm_head *head) {
  unsigned *families = &w->export->tile_families;
  TRM_ASSERT(link_symbol(w, &head->kind));
  if (head->kind == &trm_product_kind) {
    const trm_product_head *p = (const trm_product_head *)head;
    walk_panels(w, &p->panels);
    w->link_isa(w, &p->types.tiles);
    w->link_isa(w, &p->types.small_tiles);
    w->link_isa(w, &p->types.decoder);
    *families |= p->types.block ? TRM_USES_CODES : p->types.a_bytes == 1 ? TRM_USES_BYTES : 0;
    if (p->types.group_width) *families |= TRM_USES_GROUPS;
  } else if (head->kind == &trm_thin_kind) {
    w->link_isa(w, &((const trm_thin_head *)head)->multiply);
    *families |= TRM_USES_THIN;
  } else if (head->kind == &trm_transpose_kind) {
    w->link_isa(w, &((const trm_transpose_head *)head)->isa);
  } else if (head->kind == &trm_winograd_kind) {
    const trm_winograd_head *c = (const trm_winograd_head *)head;
    walk_winograd_weights(w, &c->w);
    w->link_isa(w, &c->squares.transform);
  } else {
    const trm_winograd_gradient_head *g = (const trm_winograd_gradient_head *)head;
    w->link_isa(w, &g->t.transforms);
    w->link_isa(w, &g->image.transform);
    w->link_isa(w, &g->gradient.transform);
    walk_panels(w, &g->panels);
    *families |= TRM_USES_WINOGRAD;
  }
}

static void walk_kernel(trm_image_walker *w, const trm_kernel_params *kernel) {
  TRM_FOLLOW(&w->walker, kernel->accesses, kernel->access_count);
  TRM_FOLLOW(&w->walker, kernel->sizes, kernel->size_count);
  w->link_kernel(w, &kernel->code);
  if (!kernel->head) return;
  w->walker.follow(&w->walker, &kernel->head, kernel->head->kind->bytes);
  walk_head(w, kernel->head);
}

static void walk_operation(trm_image_walker *w, trm_operation *const *field);

static void walk_chain(trm_image_walker *w, const trm_chain *chain) {
  TRM_FOLLOW(&w->walker, chain->links, chain->link_count);
  TRM_FOLLOW(&w->walker, chain->values, chain->value_count);
  TRM_FOLLOW(&w->walker, chain->flows, chain->flow_count);
  for (const trm_link *link = chain->links; link < chain->links + chain->link_count; link++) {
    walk_operation(w, &link->op);
    TRM_FOLLOW(&w->walker, link->ports, link->op->input_count + link->op->output_count);
  }
  for (int i = 0; i < chain->value_count; i++) walk_operation(w, &chain->values[i].border);
}

static void use_tiles(trm_image_walker *w, const trm_isa *const *isa, enum trm_tile_family family) {
  w->link_isa(w, isa);
  w->export->tile_families |= family;
}

static void walk_params(trm_image_walker *w, const trm_operation *op) {
  const trm_routine *routine = op->routine;
  size_t bytes = routine == &trm_cpu_kernel_routine ? sizeof(trm_kernel_params)
                 : routine == &trm_chain_routine    ? sizeof(trm_chain)
                                                    : op->params_bytes;
  w->walker.follow(&w->walker, &op->params, bytes);
  if (routine == &trm_cpu_kernel_routine) walk_kernel(w, op->params);
  if (routine == &trm_chain_routine) walk_chain(w, op->params);
  if (routine == &trm_pack_routine) walk_panels(w, &((const trm_pack_params *)op->params)->panels);
  if (routine == &trm_winograd_weights_routine) walk_winograd_weights(w, op->params);
  if (routine == &trm_attention_routine || routine == &trm_attention_gradient_routine)
    use_tiles(w, &((const trm_cpu_attention *)op->params)->isa, TRM_USES_ATTENTION);
  if (routine == &trm_cpu_fourier_routine)
    use_tiles(w, &((const trm_cpu_fourier *)op->params)->isa, TRM_USES_FOURIER);
  if (routine == &trm_double_product_routine)
    use_tiles(w, &((const trm_double_product *)op->params)->isa, TRM_USES_DOUBLES);
}

static void walk_operation(trm_image_walker *w, trm_operation *const *field) {
  const trm_operation *op = *field;
  trm_walker *walker = &w->walker;
  TRM_FOLLOW(walker, *field, 1);
  if (!is_new(w, op)) return;
  if (op->routine && !link_symbol(w, &op->routine)) {
    trm_context_push(&(trm_context){trm_describe_source, op->source, NULL});
    trm_raise(TRM_UNSUPPORTED, "an exported library cannot do a %s", op->routine->name);
  }
  walk_params(w, op);
  TRM_FOLLOW(walker, op->inputs, op->input_count);
  TRM_FOLLOW(walker, op->outputs, op->output_count);
  for (int i = 0; i < op->input_count; i++) TRM_FOLLOW(walker, op->inputs[i], 1);
  for (int i = 0; i < op->output_count; i++) TRM_FOLLOW(walker, op->outputs[i], 1);
  walk_source(w, &op->source);
  TRM_FORGET(walker, op->sources);
}

/* Recipes are only compared, so each becomes its number. */
static void number_recipe(trm_export *e, trm_preparation *preparation) {
  if (!preparation->recipe_length) return;
  void **number = trm_table_slot(&e->recipes, preparation->recipe, preparation->recipe_length);
  if (!*number) *number = (void *)e->recipes.count;
  preparation->recipe = trm_copy(e->arena, number, sizeof *number);
  preparation->recipe_length = sizeof *number;
}

void trm_walk_executable(trm_image_walker *w, trm_executable *executable) {
  trm_walker *walker = &w->walker;
  trm_follow_string(walker, &executable->backend);
  trm_walk_formulas(walker, &executable->formulas);
  TRM_FORGET(walker, executable->constants);
  TRM_FOLLOW_LIST(walker, executable->shadows);
  TRM_FOLLOW_LIST(walker, executable->streams);
  for (int i = 0; i < executable->streams.count; i++)
    trm_follow_string(walker, &executable->streams.at[i].name);
  TRM_FOLLOW_LIST(walker, executable->variables);
  for (int i = 0; i < executable->variables.count; i++) {
    trm_follow_string(walker, &executable->variables.at[i].name);
    TRM_FORGET(walker, executable->variables.at[i].first_value);
  }
  TRM_FOLLOW_LIST(walker, executable->launches);
  for (int i = 0; i < executable->launches.count; i++) {
    const trm_launch *launch = &executable->launches.at[i];
    walk_operation(w, &launch->op);
    TRM_FOLLOW(walker, launch->refs, launch->ref_count);
    for (int j = 0; j < launch->ref_count; j++)
      if (launch->refs[j].base == TRM_BASE_ZERO) w->link_constant(w, &launch->refs[j].offset);
  }
  TRM_FOLLOW_LIST(walker, executable->preparations);
  for (int i = 0; i < executable->preparations.count; i++) {
    trm_preparation *preparation = &executable->preparations.at[i];
    number_recipe(w->export, preparation);
    TRM_FOLLOW_LIST(walker, preparation->sources);
    TRM_FOLLOW(walker, preparation->recipe, preparation->recipe_length);
  }
  TRM_FOLLOW_LIST(walker, executable->working);
  for (int i = 0; i < executable->working.count; i++) {
    TRM_FOLLOW(walker, executable->working.at[i].type, 1);
    TRM_FORGET(walker, executable->working.at[i].source);
  }
  TRM_FOLLOW_LIST(walker, executable->placements);
  for (int i = 0; i < executable->placements.count; i++) {
    const trm_placement *placement = &executable->placements.at[i];
    TRM_FOLLOW(walker, placement->ref, 1);
    if (placement->ref->base == TRM_BASE_ZERO) w->link_constant(w, &placement->start);
  }
}
