/* The public functions on a module's sizes. */
#include "ir/sizes.h"

static void use_symbols(trm_module *module) {
  if (!module->symbols) module->symbols = trm_symbols_new(&module->arena);
  trm_use_symbols(module->symbols);
}

trm_status trm_module_give_size(trm_module *module, int slot, int64_t value, bool varies,
                                const char *name, trm_size *out_size) {
  TRM_ENTER();
  TRM_REQUIRE(slot >= 0, "there is no slot %d", slot);
  use_symbols(module);
  *out_size = trm_size_given(slot, value, varies, name ? name : "?");
  return TRM_LEAVE();
}

static trm_size apply(trm_size_fn fn, trm_size a, trm_size b) {
  int64_t unused;
  switch (fn) {
  case TRM_SIZE_ADD:
    TRM_REQUIRE(!__builtin_add_overflow(trm_hint(a), trm_hint(b), &unused), "a size is too large");
    return trm_size_add(a, b);
  case TRM_SIZE_MUL:
    TRM_REQUIRE(!__builtin_mul_overflow(trm_hint(a), trm_hint(b), &unused), "a size is too large");
    return trm_size_mul(a, b);
  case TRM_SIZE_DIV:
    TRM_REQUIRE(!trm_size_eq(b, 0), "a size is divided by zero");
    TRM_REQUIRE(a != INT64_MIN && b != INT64_MIN, "a size is too large");
    return trm_size_lt(0, b) ? trm_size_div(a, b) : trm_size_div(trm_size_neg(a), trm_size_neg(b));
  case TRM_SIZE_HINT: return trm_hint(a);
  case TRM_SIZE_EQ: return trm_size_eq(a, b);
  case TRM_SIZE_LE: return trm_size_le(a, b);
  case TRM_SIZE_FIX: return trm_size_fix(a);
  }
  trm_raise(TRM_INVALID, "there is no function %d of sizes", fn);
}

trm_status trm_size_apply(trm_module *module, trm_size_fn fn, trm_size a, trm_size b,
                          trm_size *out_result) {
  TRM_ENTER();
  trm_use_symbols(module->symbols);
  *out_result = apply(fn, a, b);
  return TRM_LEAVE();
}

bool trm_size_is_expression(trm_module *module, trm_size size) {
  return trm_is_handle_of(module->symbols, size);
}

trm_status trm_graph_add_sizes(trm_module *module, trm_graph_id graph, const trm_type *type,
                               const trm_size *sizes, trm_tensor_id *out_tensor) {
  TRM_ENTER();
  trm_use_symbols(module->symbols);
  trm_type checked = trm_type_of(type->dtype, type->rank, type->dims);
  TRM_REQUIRE(trm_type_elements(&checked) <= TRM_MOST_SIZES, "%s is over the limit of %d sizes",
              trm_show(&checked).text, TRM_MOST_SIZES);
  trm_builder b = {.graph = trm_graph_at(module, graph)};
  *out_tensor = trm_size_tensor(&b, &checked, sizes)->id;
  return TRM_LEAVE();
}
