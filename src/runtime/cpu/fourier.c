#include "runtime/cpu/fourier.h"

#include <math.h>
#include <string.h>

#include "base/pool.h"

enum { TASK_ELEMENTS = 16384 };

/* A group is as many signals as a vector has lanes. */
typedef struct {
  const trm_cpu_fourier *params;
  const trm_buffers *io;
  trm_panels groups;
  int64_t groups_a_task, tasks, threads, scratch_floats;
} call;

static call call_of(const trm_operation *op, const trm_buffers *io) {
  const trm_cpu_fourier *params = op->params;
  const trm_fourier_shape *shape = &params->shape;
  int64_t lanes = params->isa->lanes, signals = op->outputs[0]->dims[0];
  int64_t groups = trm_ceil_div(signals, lanes);
  call c = {.params = params,
            .io = io,
            .groups = {.isa = params->isa,
                       .columns = signals,
                       .width = lanes,
                       .count = groups,
                       .padded_columns = groups * lanes},
            .groups_a_task = trm_ceil_div(TASK_ELEMENTS, shape->length * lanes),
            .scratch_floats = trm_fourier_vectors(shape) * lanes};
  c.tasks = trm_ceil_div(groups, c.groups_a_task);
  c.threads = TRM_MIN(op->threads, c.tasks);
  return c;
}

static void transform_groups(const void *context, int64_t task, int thread) {
  const call *c = context;
  const trm_fourier_shape *shape = &c->params->shape;
  int64_t lanes = c->groups.width, given = shape->given * shape->given_parts;
  int64_t first = task * c->groups_a_task, end = TRM_MIN(first + c->groups_a_task, c->groups.count);
  float *work = (float *)c->io->out[1] + thread * c->scratch_floats;
  for (int64_t group = first; group < end; group++) {
    trm_pack_rows(work, &c->groups, &c->params->signals, c->io->in[TRM_FOURIER_SIGNALS], 0, group,
                  0, given);
    memset(work + given * lanes, 0,
           (size_t)((shape->length * shape->given_parts - given) * lanes) * sizeof *work);
    c->params->isa->fourier(&(trm_fourier_job){
        .shape = *shape,
        .work = work,
        .roots = c->io->in[TRM_FOURIER_ROOTS],
        .places = c->io->in[TRM_FOURIER_PLACES],
        .out = (float *)c->io->out[0] + group * lanes * shape->wanted * shape->wanted_parts,
        .signals = TRM_MIN(lanes, c->groups.columns - group * lanes)});
  }
}

static void run(const trm_operation *op, const trm_buffers *io) {
  call c = call_of(op, io);
  trm_parallel((int)c.threads, c.tasks, transform_groups, &c);
}

static void resize(const trm_operation *op) {
  call c = call_of(op, NULL);
  op->outputs[1]->dims[0] = c.threads * c.scratch_floats * (int64_t)sizeof(float);
}

/* The customary count, which is that of radix 2. */
static void measure(const trm_operation *op, trm_work *work) {
  double points = (double)trm_fourier_points(&((const trm_cpu_fourier *)op->params)->shape);
  work->flops = 5 * points * log2(points) * (double)op->outputs[0]->dims[0];
}

const trm_routine trm_cpu_fourier_routine = {"Fourier", run, resize, measure,
                                             .needs_scratch = true};
