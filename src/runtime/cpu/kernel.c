#include "runtime/cpu/kernel.h"

#include <string.h>

#include "base/pool.h"

enum { TASK_WORK = 48 * 1024 }; /* Steps times elements that are worth a task. */
enum { TASKS_A_THREAD = 8 };

/* Shares its work out among threads. */
static void resize(const trm_operation *op) {
  trm_kernel_params *kernel = op->params;
  trm_head *head = kernel->head;
  if (head) {
    head->kind->arrange(head, op->threads);
    *op->outputs[op->output_count - 1] =
        (trm_type){TRM_UINT8, 2, {head->threads, (int64_t)head->scratch_bytes}};
    kernel->prefetches = kernel->can_prefetch && trm_overflows_cache(kernel->count);
    return;
  }
  int64_t tasks = TRM_MIN(kernel->count * kernel->cost / TASK_WORK,
                          (kernel->has_owners ? 1 : TASKS_A_THREAD) * (int64_t)op->threads);
  tasks = TRM_MAX(tasks < op->threads ? tasks : tasks - tasks % op->threads, 1);
  kernel->grain = trm_ceil_div(kernel->outer_count, tasks);
}

void trm_finish_tile(const trm_head_call *call, const float *tile, int64_t stride, int64_t row,
                     int64_t rows, int64_t column, int64_t columns) {
  if (call->code) {
    call->code(call->arguments, row, rows, tile, stride, column, columns);
    return;
  }
  for (int64_t i = 0; i < rows; i++)
    memcpy((float *)call->arguments[0] + (row + i) * call->head->columns + column,
           tile + i * stride, (size_t)columns * sizeof(float));
}

typedef struct {
  const trm_kernel_params *kernel;
  void *const *arguments;
} loop_call;

static void run_range(const void *context, int64_t task, int thread) {
  (void)thread;
  const loop_call *call = context;
  const trm_kernel_params *kernel = call->kernel;
  int64_t first = task * kernel->grain;
  kernel->code(call->arguments, first, TRM_MIN(kernel->grain, kernel->outer_count - first), NULL, 0,
               0, 0);
}

static void copy(void *context, void *to, const void *from, size_t bytes) {
  trm_parallel_copy(((const trm_operation *)context)->threads, to, from, bytes);
}

void trm_run_kernel_range(const trm_operation *op, const trm_buffers *io, int64_t first,
                          int64_t end) {
  const trm_kernel_params *kernel = op->params;
  const trm_head *head = kernel->head;
  void *arguments[TRM_MAX_ARGUMENTS];

  trm_kernel_arguments(op, io, copy, (void *)op, arguments);
  if (head)
    head->kind->run_rows(&(trm_head_call){head, io->in, io->out[op->output_count - 1], kernel->code,
                                          arguments, kernel->prefetches},
                         first, end);
  else
    kernel->code(arguments, first, end - first, NULL, 0, 0, 0);
}

static void run(const trm_operation *op, const trm_buffers *io) {
  const trm_kernel_params *kernel = op->params;
  const trm_head *head = kernel->head;
  void *arguments[TRM_MAX_ARGUMENTS];
  trm_kernel_arguments(op, io, copy, (void *)op, arguments);
  if (head)
    trm_parallel((int)head->threads, head->tasks, head->kind->run,
                 &(trm_head_call){head, io->in, io->out[op->output_count - 1], kernel->code,
                                  arguments, kernel->prefetches});
  else
    trm_parallel(op->threads, (kernel->outer_count + kernel->grain - 1) / kernel->grain, run_range,
                 &(loop_call){kernel, arguments});
}

static int streamed_input(const trm_operation *op) {
  const trm_head *head = ((const trm_kernel_params *)op->params)->head;
  return head && head->streams_b ? 1 : -1;
}

const trm_routine trm_cpu_kernel_routine = {"Kernel", run, resize, trm_measure_kernel,
                                            .streamed_input = streamed_input};
