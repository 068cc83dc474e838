#include "api/runner/value.h"

#include <stdlib.h>
#include <string.h>

#include "ops/primitive/primitives.h"

static void release(trm_datum *datum) {
  if (!datum || --datum->owners) return;
  for (int i = 0; i < datum->value.count; i++) release(trm_item(datum, i));
  free(datum);
}

void trm_value_free(trm_value *value) { release((trm_datum *)value); }

static void release_all(void *resource) {
  const trm_data *list = resource;
  for (int i = 0; i < list->count; i++) release(list->at[i]);
}

trm_data *trm_data_new(int count) {
  trm_data *list = TRM_NEW(trm_scratch(), trm_data, 1);
  *list = (trm_data){TRM_NEW(trm_scratch(), trm_datum *, count), count, count};
  trm_arena_defer(trm_scratch(), release_all, list);
  return list;
}

void trm_hold(trm_datum **place, trm_datum *datum) {
  if (datum) datum->owners++;
  release(*place);
  *place = datum;
}

void trm_data_add(trm_data *list, trm_datum *datum) {
  TRM_PUSH(trm_scratch(), *list, NULL);
  trm_hold(&list->at[list->count - 1], datum);
}

/* With no owner yet, and `bytes` after it. */
static trm_datum *allocate(trm_value_kind kind, size_t bytes) {
  trm_datum *datum = trm_allocator(sizeof *datum + bytes);
  if (!datum) trm_raise(TRM_OUT_OF_MEMORY, "cannot allocate %zu bytes", sizeof *datum + bytes);
  *datum = (trm_datum){.value.kind = kind};
  return datum;
}

static trm_datum *held(trm_datum **place, trm_datum *datum) {
  trm_hold(place, datum);
  return datum;
}

static trm_datum *allocate_tensor(const trm_type *type) {
  trm_type checked = trm_type_of(type->dtype, type->rank, type->dims);
  trm_datum *datum = allocate(TRM_VALUE_TENSOR, trm_type_bytes(&checked) + TRM_CACHE_LINE);
  char *data = (char *)(datum + 1);
  datum->value.type = checked;
  datum->value.data = data + (-(uintptr_t)data & (TRM_CACHE_LINE - 1));
  return datum;
}

trm_datum *trm_new_tensor(trm_datum **place, const trm_type *type) {
  return held(place, allocate_tensor(type));
}

trm_datum *trm_new_scalar(trm_datum **place, trm_dtype dtype, int64_t value) {
  trm_datum *datum = trm_new_tensor(place, &(trm_type){.dtype = dtype});
  trm_store(dtype, datum->value.data, 0, (trm_scalar){.i = value});
  return datum;
}

trm_datum *trm_new_sequence(trm_datum **place, trm_datum *const *items, int count) {
  for (int i = 0; i < count; i++) {
    TRM_REQUIRE(items[i] && items[i]->value.kind == TRM_VALUE_TENSOR,
                "a sequence holds only tensors");
    TRM_REQUIRE(items[i]->value.type.dtype == items[0]->value.type.dtype,
                "a sequence cannot hold both %s and %s", trm_show(&items[0]->value.type).text,
                trm_show(&items[i]->value.type).text);
  }
  trm_datum *datum = allocate(TRM_VALUE_SEQUENCE, (size_t)count * sizeof(trm_value *));
  const trm_value **own = (const trm_value **)(datum + 1);
  for (int i = 0; i < count; i++) {
    items[i]->owners++;
    own[i] = &items[i]->value;
  }
  datum->value.items = own;
  datum->value.count = count;
  return held(place, datum);
}

trm_datum *trm_new_none(trm_datum **place) { return held(place, allocate(TRM_VALUE_NONE, 0)); }

trm_datum *trm_borrow(trm_datum **place, const trm_value *value) {
  if (value->kind == TRM_VALUE_NONE) return trm_new_none(place);
  if (value->kind == TRM_VALUE_SEQUENCE) {
    TRM_REQUIRE(value->count >= 0, "a sequence cannot have %d tensors", value->count);
    trm_data *items = trm_data_new(value->count);
    for (int i = 0; i < value->count; i++) {
      TRM_REQUIRE(value->items[i]->kind == TRM_VALUE_TENSOR, "a sequence holds only tensors");
      trm_borrow(&items->at[i], value->items[i]);
    }
    return trm_new_sequence(place, items->at, items->count);
  }
  TRM_REQUIRE(value->kind == TRM_VALUE_TENSOR, "there is no kind of value %d", value->kind);
  trm_type type = trm_type_of(value->type.dtype, value->type.rank, value->type.dims);
  TRM_REQUIRE(value->data || !trm_type_elements(&type), "%s needs data", trm_show(&type).text);
  trm_datum *datum = allocate(TRM_VALUE_TENSOR, 0);
  datum->value.type = type;
  datum->value.data = value->data;
  datum->is_borrowed = true;
  return held(place, datum);
}

void trm_unshare(trm_datum **place) {
  const trm_datum *datum = *place;
  const trm_value *value = &datum->value;
  if (value->kind == TRM_VALUE_SEQUENCE) {
    trm_data *items = trm_data_new(value->count);
    for (int i = 0; i < items->count; i++) trm_hold(&items->at[i], trm_item(datum, i));
    trm_hold(place, NULL);
    for (int i = 0; i < items->count; i++) trm_unshare(&items->at[i]);
    trm_new_sequence(place, items->at, items->count);
  } else if (value->kind == TRM_VALUE_TENSOR && (datum->is_borrowed || datum->owners > 1)) {
    trm_datum *copy = allocate_tensor(&value->type);
    if (value->data) memcpy(copy->value.data, value->data, trm_type_bytes(&value->type));
    trm_hold(place, copy);
  }
}

trm_datum *trm_join_tensors(trm_datum **place, trm_datum *const *parts, int count, int64_t axis,
                            bool is_new) {
  TRM_REQUIRE(count, "there is nothing to join");
  const trm_type *first = &parts[0]->value.type;
  int at = trm_axis(axis, first->rank + is_new);
  int64_t dims[TRM_MAX_RANK + 1], length = 0;
  for (int i = 0; i < count; i++) {
    trm_type part = parts[i]->value.type;
    length += is_new ? 1 : part.dims[at];
    if (!is_new) part.dims[at] = first->dims[at];
    TRM_REQUIRE(parts[i]->value.kind == TRM_VALUE_TENSOR && trm_same_type(&part, first),
                "cannot join %s and %s", trm_show(first).text,
                trm_show(&parts[i]->value.type).text);
  }
  for (int i = 0; i < first->rank + is_new; i++)
    dims[i] = i == at ? length : first->dims[i - (is_new && i > at)];
  trm_type type = trm_type_of(first->dtype, first->rank + is_new, dims);
  trm_datum *whole = trm_new_tensor(place, &type);
  whole->varying = 1U << at;
  char *out = whole->value.data;
  size_t rows = trm_type_elements(&type) ? (size_t)trm_size_product(dims, at) : 0;
  for (size_t row = 0; row < rows; row++)
    for (int i = 0; i < count; i++) {
      size_t bytes = trm_type_bytes(&parts[i]->value.type) / rows;
      if (bytes) out = mempcpy(out, (const char *)parts[i]->value.data + row * bytes, bytes);
    }
  return whole;
}

trm_datum *trm_take_entries(trm_datum **place, const trm_value *x, int axis,
                            const int64_t *positions, int64_t count) {
  trm_type type = x->type;
  trm_lines lines = trm_lines_along(&type, axis);
  type.dims[axis] = count;
  trm_datum *taken = trm_new_tensor(place, &type);
  size_t bytes = (size_t)lines.inner * trm_dtype_size(type.dtype);
  char *out = taken->value.data;
  for (int64_t row = 0; bytes && count && row < lines.outer; row++)
    for (int64_t i = 0; i < count; i++)
      out = mempcpy(
          out, (const char *)x->data + (size_t)(row * lines.length + positions[i]) * bytes, bytes);
  return taken;
}
