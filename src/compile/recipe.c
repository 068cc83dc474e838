#include "compile/recipe.h"

#include "base/table.h"

typedef struct {
  const trm_program *program;
  trm_preparation *preparation;
  trm_text text;
  trm_table numbers; /* From a tensor's id to its place in the order of first mention. */
  bool can_share;
} writer;

static void add_number(writer *w, int64_t number) {
  trm_append_bytes(&w->text, &number, sizeof number);
}

static int variable_index(const trm_graph *main, const trm_tensor *x) {
  int index = 0;
  while (main->inputs.at[index] != x) index++;
  return index;
}

static void add_tensor(writer *w, const trm_tensor *x) {
  void **number = trm_table_slot(&w->numbers, &x->id, sizeof x->id);
  bool is_new = !*number;
  if (is_new) *number = (void *)w->numbers.count;
  add_number(w, (int64_t)*number);
  if (!is_new) return;
  add_number(w, x->kind);
  add_number(w, x->type.dtype);
  add_number(w, x->type.rank);
  trm_append_bytes(&w->text, x->type.dims, (size_t)x->type.rank * sizeof *x->type.dims);
  if (x->kind == TRM_TENSOR_INPUT)
    TRM_PUSH(w->program->arena, w->preparation->sources,
             variable_index(trm_program_main(w->program), x));
  else if (x->kind == TRM_TENSOR_CONSTANT && trm_elements(x) > TRM_FOLD_ELEMENTS)
    w->can_share = false;
  else if (x->kind == TRM_TENSOR_CONSTANT)
    trm_append_bytes(&w->text, x->data, trm_type_bytes(&x->type));
}

/* A primitive's parameters hold no address that could be reused, and its definition is static,
 * unless it has a way of its own to say what it does. */
static void add_op(writer *w, const trm_op *op, const int64_t *offsets) {
  if (op->def->identify) {
    add_number(w, (int64_t)op->def->identify);
    w->can_share &= op->def->identify(&w->text, op);
  } else {
    add_number(w, (int64_t)op->def);
    add_number(w, (int64_t)op->params_bytes);
    trm_append_bytes(&w->text, op->params, op->params_bytes);
  }
  add_number(w, op->inputs.count);
  add_number(w, op->outputs.count);
  for (int i = 0; i < op->inputs.count; i++) add_tensor(w, op->inputs.at[i]);
  for (int i = 0; i < op->outputs.count; i++) {
    add_tensor(w, op->outputs.at[i]);
    add_number(w, offsets[op->outputs.at[i]->id]);
  }
}

void trm_write_recipe(const trm_program *program, trm_op *const *ops, int count,
                      const int64_t *offsets, trm_preparation *preparation) {
  writer w = {.program = program,
              .preparation = preparation,
              .text = {.arena = trm_scratch()},
              .numbers = {.arena = trm_scratch()},
              .can_share = true};
  for (int i = 0; i < count; i++) add_op(&w, ops[i], offsets);
  if (!w.can_share || !preparation->sources.count) return;
  preparation->recipe = trm_copy(program->arena, w.text.chars, w.text.length);
  preparation->recipe_length = w.text.length;
}
