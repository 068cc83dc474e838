/* Whether a kernel can run in equal parts, and what each part then touches. */
#include "backend/cpu/cpu.h"

/* Whether part i of the view's domain reaches only part i of the tensor. */
static bool stays_in_part(const trm_view *whole, const trm_tensor *x, int64_t parts) {
  trm_view view = *whole, outer = {0}, inner = {.offset = whole->offset};
  trm_size share, slice;
  if (!trm_size_divides(parts, trm_view_count(&view), &share) ||
      !trm_size_divides(parts, trm_elements(x), &slice) || !trm_view_split(&view, share))
    return false;
  for (int i = 0; i < view.rank; i++)
    trm_view_add(trm_view_count(&outer) != parts ? &outer : &inner, view.run[i].size,
                 view.run[i].stride);
  outer = trm_view_canonical(&outer);
  return outer.rank == 1 && outer.run[0].stride == slice && trm_view_fits(&inner, slice);
}

bool trm_kernel_divides(const trm_op *op, int64_t parts, bool *out_is_sliced) {
  const trm_kernel *kernel = trm_kernel_of(op);
  const trm_head *head = kernel->head;
  trm_view reads[2];
  if (head ? !head->run_part || !trm_product_divides(head, parts, reads)
           : !trm_size_divides(parts, kernel->equal_parts, NULL))
    return false;
  for (int i = 0; i < op->inputs.count + op->outputs.count; i++)
    out_is_sliced[i] = i >= kernel->head_inputs ||
                       (i < TRM_COUNT(reads) && stays_in_part(&reads[i], op->inputs.at[i], parts));
  for (int i = 0; i < kernel->steps.count; i++) {
    const trm_step *step = &kernel->steps.at[i];
    if (step->base) return false;
    if (!trm_is_access(step)) continue;
    int output = step->operand - op->inputs.count;
    const trm_tensor *x = output < 0 ? op->inputs.at[step->operand] : op->outputs.at[output];
    out_is_sliced[step->operand] &= !step->indexed.size && stays_in_part(step->view, x, parts);
  }
  return true;
}
