#include "api/variants.h"

#include <string.h>

static void drop(trm_variants *variants, int index) {
  trm_session_free(variants->at[index]->session);
  variants->count--;
  for (int i = index; i < variants->count; i++) variants->at[i] = variants->at[i + 1];
}

static void drop_all(void *resource) {
  trm_variants *variants = resource;
  while (variants->count) drop(variants, variants->count - 1);
}

trm_variants *trm_variants_new(trm_arena *owner, trm_workspace *workspace) {
  trm_variants *variants = TRM_NEW(owner, trm_variants, 1);
  variants->workspace = workspace;
  trm_arena_defer(owner, drop_all, variants);
  return variants;
}

static bool is_of_kind(const trm_variant *variant, const trm_call *call) {
  const trm_call *first = &variant->first;
  return first->given_count == call->given_count && first->kind_bytes == call->kind_bytes &&
         (!call->kind_bytes || !memcmp(first->kind, call->kind, call->kind_bytes));
}

/* Older variants come first, since they have fewer symbols, and so the faster code. */
trm_variant *trm_find_variant(trm_variants *variants, const trm_call *call, int64_t after) {
  for (int i = 0; i < variants->count; i++) {
    trm_variant *variant = variants->at[i];
    bool fits = variant->number > after && is_of_kind(variant, call);
    if (fits)
      trm_propagate(trm_session_resize(variant->session, call->given, call->given_count, &fits));
    if (!fits) continue;
    variant->found_at = ++variants->clock;
    return variant;
  }
  return NULL;
}

bool *trm_varying_slots(const trm_variants *variants, const trm_call *call) {
  bool *varies = TRM_NEW(trm_scratch(), bool, call->given_count);
  for (int i = 0; i < variants->count; i++) {
    const trm_variant *variant = variants->at[i];
    for (int slot = 0; is_of_kind(variant, call) && slot < call->given_count; slot++)
      varies[slot] |= variant->varies[slot] || variant->first.given[slot] != call->given[slot];
  }
  return varies;
}

static const char *reason_for(const trm_variants *variants, const trm_call *call) {
  for (int i = variants->count; i--;) {
    const trm_formulas *formulas = variants->at[i]->session->executable.formulas;
    if (formulas && is_of_kind(variants->at[i], call))
      return trm_describe_misfit(formulas, call->given);
  }
  return variants->count ? "its types or ranks are new" : "it is the first";
}

static int found_longest_ago(const trm_variants *variants) {
  int oldest = 0;
  for (int i = 1; i < variants->count; i++)
    if (variants->at[i]->found_at < variants->at[oldest]->found_at) oldest = i;
  return oldest;
}

static void free_session(void *session) { trm_session_free(session); }

trm_variant *trm_add_variant(trm_variants *variants, const trm_call *call, trm_module *module,
                             const trm_session_options *options, int64_t *out_dropped) {
  trm_session *session = trm_compile_session(module, options, variants->workspace);
  trm_arena_defer(trm_scratch(), free_session, session);
  trm_arena *arena = &session->arena;
  size_t slots = (size_t)call->given_count;
  trm_variant *variant = TRM_NEW(arena, trm_variant, 1);
  *variant = (trm_variant){
      .session = session,
      .number = variants->clock + 1,
      .found_at = variants->clock + 1,
      .first = {trm_copy(arena, call->kind, call->kind_bytes), call->kind_bytes,
                trm_copy(arena, call->given, slots * sizeof *call->given), call->given_count},
      .varies = trm_copy(arena, trm_varying_slots(variants, call), slots),
      .reason = trm_copy_string(arena, reason_for(variants, call))};
  variants->clock++;
  session->owners++;
  if (out_dropped) *out_dropped = 0;
  if (variants->count == TRM_MOST_VARIANTS) {
    int oldest = found_longest_ago(variants);
    if (out_dropped) *out_dropped = variants->at[oldest]->number;
    drop(variants, oldest);
  }
  return variants->at[variants->count++] = variant;
}

trm_status trm_variants_create(trm_variants **out_variants) {
  TRM_ENTER();
  /* Built in scratch memory, so that a failure frees it, and then taken from there. */
  trm_arena *arena = trm_arena_child(trm_scratch());
  *out_variants = trm_variants_new(arena, trm_workspace_new(arena));
  (*out_variants)->arena = *arena;
  *arena = (trm_arena){0};
  return TRM_LEAVE();
}

void trm_variants_free(trm_variants *variants) {
  if (!variants) return;
  trm_arena arena = variants->arena; /* It lives in its own arena. */
  trm_arena_free(&arena);
}

trm_status trm_variants_find(trm_variants *variants, const trm_call *call, int64_t after,
                             int64_t *out_number) {
  TRM_ENTER();
  const trm_variant *variant = trm_find_variant(variants, call, after);
  *out_number = variant ? variant->number : 0;
  return TRM_LEAVE();
}

trm_status trm_variants_compile(trm_variants *variants, const trm_call *call, trm_module *module,
                                const trm_session_options *options, trm_session **out_session,
                                int64_t *out_number, int64_t *out_dropped) {
  TRM_ENTER();
  const trm_variant *variant = trm_add_variant(variants, call, module, options, out_dropped);
  variant->session->owners++;
  *out_session = variant->session;
  *out_number = variant->number;
  return TRM_LEAVE();
}
