/* Fills the border of the memory into which a Pad or a Concat places its operands. */
#include <string.h>

#include "base/pool.h"
#include "runtime/routines/routines.h"

enum { TASK_BYTES = 256 * 1024 };

typedef struct {
  const trm_border_params *params;
  trm_view dense;
  const void *value;
  char *out;
  size_t size;
  bool is_zero;
  trm_interval elements;
} filling;

static void fill(const filling *f, int64_t first, int64_t end) {
  first = TRM_MAX(first, f->elements.first);
  end = TRM_MIN(end, f->elements.end);
  if (first >= end) return;
  char *at = f->out + (size_t)first * f->size;
  size_t bytes = (size_t)(end - first) * f->size;
  if (f->is_zero) {
    memset(at, 0, bytes);
    return;
  }
  memcpy(at, f->value, f->size);
  for (size_t done = f->size; done < bytes; done *= 2)
    memcpy(at + done, at, TRM_MIN(done, bytes - done));
}

static void fill_axis(const filling *f, int axis, int64_t offset) {
  int64_t size = f->dense.run[axis].size, stride = f->dense.run[axis].stride;
  int64_t low = f->params->before[axis], high = low + f->params->inside[axis];
  fill(f, offset, offset + low * stride);
  if (axis + 1 < f->params->depth)
    for (int64_t i = TRM_MAX(low, (f->elements.first - offset) / stride);
         i < high && offset + i * stride < f->elements.end; i++)
      fill_axis(f, axis + 1, offset + i * stride);
  fill(f, offset + high * stride, offset + size * stride);
}

void trm_fill_border(const trm_operation *op, const void *value, void *out, trm_interval elements) {
  const trm_type *type = op->outputs[0];
  size_t size = trm_dtype_size(type->dtype);
  fill_axis(&(filling){op->params, trm_view_dense(type), value, out, size,
                       !memcmp(value, &(int64_t){0}, size), elements},
            0, 0);
}

typedef struct {
  const trm_operation *op;
  const trm_buffers *io;
  int64_t each;
} call;

static void run_task(const void *context, int64_t task, int thread) {
  (void)thread;
  const call *c = context;
  trm_fill_border(c->op, c->io->in[0], c->io->out[0],
                  (trm_interval){task * c->each, (task + 1) * c->each});
}

static void evaluate(const trm_operation *op, const trm_buffers *io) {
  if (!op->input_count) return;
  const trm_type *type = op->outputs[0];
  int64_t tasks = TRM_MIN((int64_t)trm_type_bytes(type) / TASK_BYTES + 1, TRM_MAX(op->threads, 1));
  trm_parallel(op->threads, tasks, run_task,
               &(call){op, io, trm_ceil_div(trm_type_elements(type), tasks)});
}

const trm_routine trm_border_routine = {"Border", evaluate};
