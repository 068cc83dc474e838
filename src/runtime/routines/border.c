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
  int64_t tasks;
} filling;

static void fill(const filling *f, int64_t first, int64_t end) {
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

static void fill_axis(const filling *f, int axis, int64_t offset, int64_t first, int64_t end) {
  int64_t stride = f->dense.run[axis].stride;
  int64_t low = TRM_MIN(TRM_MAX(f->params->before[axis], first), end);
  int64_t high = TRM_MAX(TRM_MIN(f->params->before[axis] + f->params->inside[axis], end), low);
  fill(f, offset + first * stride, offset + low * stride);
  for (int64_t i = low; axis + 1 < f->params->depth && i < high; i++)
    fill_axis(f, axis + 1, offset + i * stride, 0, f->dense.run[axis + 1].size);
  fill(f, offset + high * stride, offset + end * stride);
}

static void run_task(const void *context, int64_t task, int thread) {
  (void)thread;
  const filling *f = context;
  int64_t size = f->dense.run[0].size, tasks = f->tasks;
  fill_axis(f, 0, 0, size * task / tasks, size * (task + 1) / tasks);
}

static void evaluate(const trm_operation *op, const trm_buffers *io) {
  if (!op->input_count) return;
  const trm_border_params *params = op->params;
  const trm_type *type = op->outputs[0];
  size_t size = trm_dtype_size(type->dtype);
  filling f = {params,
               trm_view_dense(type),
               io->in[0],
               io->out[0],
               size,
               !memcmp(io->in[0], &(int64_t){0}, size),
               TRM_MIN((int64_t)trm_type_bytes(type) / TASK_BYTES + 1, op->threads)};
  trm_parallel(op->threads, f.tasks, run_task, &f);
}

const trm_routine trm_border_routine = {"Border", evaluate};
