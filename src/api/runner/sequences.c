/* Sequences and optional values. */
#include <inttypes.h>

#include "api/runner/interpret.h"

static trm_data *items_of(const trm_task *task) {
  const trm_datum *sequence = trm_input_of_kind(task, 0, TRM_VALUE_SEQUENCE);
  trm_data *items = trm_data_new(sequence->value.count);
  for (int i = 0; i < items->count; i++) trm_hold(&items->at[i], trm_item(sequence, i));
  return items;
}

/* From the front, and at most `last`, which is also what an input that is left out means. */
static int position_at(const trm_task *task, int input, int length, int last) {
  int64_t given =
      trm_only_element(trm_task_input(task, input), TRM_INT64, "position", (trm_scalar){.i = last})
          .i;
  TRM_REQUIRE(given >= -length && given <= last && last >= 0,
              "position %" PRId64 " is out of range for a sequence of %d", given, length);
  return (int)(given < 0 ? given + length : given);
}

static void run_empty(trm_task *task) {
  trm_take_attr(&task->attrs, "dtype");
  trm_new_sequence(task->outputs->at, NULL, 0);
}

static void run_construct(trm_task *task) {
  trm_new_sequence(task->outputs->at, task->inputs->at, task->inputs->count);
}

static void run_length(trm_task *task) {
  trm_new_scalar(task->outputs->at, TRM_INT64,
                 trm_input_of_kind(task, 0, TRM_VALUE_SEQUENCE)->value.count);
}

static void run_at(trm_task *task) {
  const trm_datum *sequence = trm_input_of_kind(task, 0, TRM_VALUE_SEQUENCE);
  int length = sequence->value.count;
  trm_tensor_input(task, 1);
  trm_hold(task->outputs->at, trm_item(sequence, position_at(task, 1, length, length - 1)));
}

static void run_insert(trm_task *task) {
  trm_data *items = items_of(task);
  int position = position_at(task, 2, items->count, items->count);
  trm_data_add(items, NULL);
  for (int i = items->count - 1; i > position; i--) trm_hold(&items->at[i], items->at[i - 1]);
  trm_hold(&items->at[position], trm_input_of_kind(task, 1, TRM_VALUE_TENSOR));
  trm_new_sequence(task->outputs->at, items->at, items->count);
}

static void run_erase(trm_task *task) {
  trm_data *items = items_of(task);
  for (int i = position_at(task, 1, items->count, items->count - 1); i + 1 < items->count; i++)
    trm_hold(&items->at[i], items->at[i + 1]);
  trm_new_sequence(task->outputs->at, items->at, items->count - 1);
}

static void run_concat(trm_task *task) {
  const trm_data *items = items_of(task);
  int64_t axis = trm_take_int(&task->attrs, "axis", INT64_MAX);
  TRM_REQUIRE(axis != INT64_MAX, "attribute 'axis' is required");
  trm_join_tensors(task->outputs->at, items->at, items->count, axis,
                   trm_take_int(&task->attrs, "new_axis", 0));
}

/* `split` is a list of lengths, or one for all parts but the last, or left out for parts of 1. */
static void run_split(trm_task *task) {
  const trm_value *x = trm_tensor_input(task, 0);
  const trm_value *split = trm_task_input(task, 1) ? trm_tensor_input(task, 1) : NULL;
  int axis = trm_axis(trm_take_int(&task->attrs, "axis", 0), x->type.rank);
  bool drops_axis = !trm_take_int(&task->attrs, "keepdims", 1) && !split,
       is_list = split && split->type.rank;
  TRM_REQUIRE(!split || !trm_is_float(split->type.dtype), "'split' must hold integers");
  int64_t length = x->type.dims[axis], start = 0;
  TRM_REQUIRE(length <= INT32_MAX, "%s is too long to split", trm_show(&x->type).text);
  int64_t *positions = TRM_NEW(trm_scratch(), int64_t, length);
  for (int64_t i = 0; i < length; i++) positions[i] = i;
  trm_data *parts = trm_data_new(0);
  while (is_list ? parts->count < trm_type_elements(&split->type) : start < length) {
    int64_t size =
        split ? trm_load(split->type.dtype, split->data, is_list ? parts->count : 0).i : 1;
    if (!is_list) size = TRM_MIN(size, length - start);
    TRM_REQUIRE(size >= !is_list && size <= length - start,
                "a part of %" PRId64 " does not fit axis %d of %s", size, axis,
                trm_show(&x->type).text);
    trm_data_add(parts, NULL);
    trm_type *type =
        &trm_take_entries(&parts->at[parts->count - 1], x, axis, positions + start, size)
             ->value.type;
    for (int i = axis; drops_axis && i < type->rank; i++)
      type->dims[i] = i + 1 < type->rank ? type->dims[i + 1] : 0;
    type->rank -= drops_axis;
    start += size;
  }
  TRM_REQUIRE(start == length, "the parts add up to %" PRId64 ", not to axis %d of %s", start, axis,
              trm_show(&x->type).text);
  trm_new_sequence(task->outputs->at, parts->at, parts->count);
}

static bool is_present(const trm_datum *x) { return x && x->value.kind != TRM_VALUE_NONE; }

static void run_identity(trm_task *task) {
  trm_take_attr(&task->attrs, "type");
  if (trm_task_input(task, 0))
    trm_hold(task->outputs->at, task->inputs->at[0]);
  else
    trm_new_none(task->outputs->at);
}

static void run_has_element(trm_task *task) {
  trm_new_scalar(task->outputs->at, TRM_BOOL, is_present(trm_task_input(task, 0)));
}

static void run_get_element(trm_task *task) {
  TRM_REQUIRE(is_present(trm_task_input(task, 0)), "the optional value is absent");
  run_identity(task);
}

const trm_interpreter trm_sequence_interpreters[] = {
    {"SequenceEmpty", run_empty},
    {"SequenceConstruct", run_construct},
    {"SequenceLength", run_length},
    {"SequenceAt", run_at},
    {"SequenceInsert", run_insert},
    {"SequenceErase", run_erase},
    {"ConcatFromSequence", run_concat},
    {"SplitToSequence", run_split},
    {"Identity", run_identity},
    {"Optional", run_identity},
    {"OptionalHasElement", run_has_element},
    {"OptionalGetElement", run_get_element},
    {0},
};
