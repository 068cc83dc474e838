/* Translating primitives into the steps of a kernel. */
#include "backend/fusion/group.h"

#include "backend/fusion/fusion.h"

enum { MOST_STEPS = 160 };

typedef struct {
  trm_grouping *s;
  trm_group *group;
  trm_kernel *kernel;
  bool failed;
} builder;

static const trm_view *keep(const trm_grouping *s, const trm_view *view) {
  trm_view simple = trm_view_canonical(view);
  return trm_copy(s->arena, &simple, sizeof simple);
}

static int add(builder *b, trm_step step) {
  if (b->failed) return 0;
  for (int i = 0; i < step.inputs; i++)
    step.phase = TRM_MAX(step.phase, b->kernel->steps.at[step.in[i]].phase);
  step.phase += step.kind == TRM_STEP_REDUCE;
  TRM_PUSH(trm_scratch(), b->kernel->steps, step);
  return b->kernel->steps.count - 1;
}

static trm_view seen_from(builder *b, const trm_view *frame, const trm_view *view) {
  trm_view composed = trm_view_canonical(view);
  if (!trm_view_is_identity(frame, b->kernel->count))
    b->failed |= !trm_view_compose(frame, view, &composed);
  return composed;
}

static int value_of(builder *b, trm_tensor *x, const trm_view *frame);

/* `view` has a run per axis of a table. Takes out the indexed one, which it gives, and stretches
 * the view over `moved`. */
static struct trm_run take_indexed_axis(const trm_op *op, trm_view *view, const trm_type *moved) {
  int64_t axis = ((const trm_axis_params *)op->params)->axis;
  struct trm_run indexed = view->run[axis];
  view->run[axis] = (struct trm_run){moved->dims[axis], 0};
  return indexed;
}

/* A Map or a Gather. */
static int compute(builder *b, const trm_op *op, const trm_view *frame) {
  trm_tensor *y = op->outputs.at[0];
  trm_step step = {TRM_STEP_APPLY, y->type.dtype, .view = frame, .tensor = y};
  for (int i = op->def == &trm_gather_def; i < op->inputs.count; i++)
    step.in[step.inputs++] = value_of(b, op->inputs.at[i], frame);
  if (op->def == &trm_map_def) {
    step.fn = trm_fn_of(op);
    return add(b, step);
  }
  trm_view view;
  step.kind = TRM_STEP_LOAD;
  step.tensor = trm_axis_view(op->inputs.at[0], &view);
  step.indexed = take_indexed_axis(op, &view, &y->type);
  view = seen_from(b, frame, &view);
  step.view = keep(b->s, &view);
  b->failed |= b->s->homes[step.tensor->id].group == b->group;
  return add(b, step);
}

static int value_of(builder *b, trm_tensor *x, const trm_view *frame) {
  trm_step step = {TRM_STEP_LITERAL, x->type.dtype};
  if (b->failed || trm_is_uniform(x, &step.literal)) return add(b, step);
  trm_view view;
  trm_tensor *base = trm_view_base(x, &view);
  view = seen_from(b, frame, &view);
  const trm_home *home = &b->s->homes[base->id];
  bool is_iota = trm_made_by(base, &trm_iota_def);
  if (home->group == b->group && !is_iota) {
    b->failed |= home->step < 0 || !trm_view_equal(&view, home->frame);
    return home->step;
  }
  for (int i = 0; i < b->kernel->steps.count; i++) {
    const trm_step *known = &b->kernel->steps.at[i];
    if (known->tensor == base && !known->indexed.size && known->kind != TRM_STEP_STORE &&
        trm_view_equal(known->view, &view))
      return i;
  }
  if (b->s->roles[base->id].floats) return compute(b, base->producer, frame);
  step.kind = is_iota ? TRM_STEP_POSITION : TRM_STEP_LOAD;
  step.tensor = base;
  step.view = keep(b->s, &view);
  return add(b, step);
}

/* From a tensor to its reduction along the axes of `axes`. */
static trm_view dropping(const trm_type *type, int64_t axes) {
  trm_view view = trm_view_dense(type);
  for (int64_t i = view.rank, unit = 1; i--;) {
    view.run[i].stride = axes >> i & 1 ? 0 : unit;
    if (!(axes >> i & 1)) unit = trm_size_mul(unit, type->dims[i]);
  }
  return trm_view_canonical(&view);
}

/* Whether steps along this run lead to places that no steps along the others reach. */
static bool is_apart(const trm_view *view, int run) {
  trm_size step = trm_size_abs(view->run[run].stride), reach = 0;
  for (int i = 0; i < view->rank; i++) {
    trm_size stride = trm_size_abs(view->run[i].stride);
    if (i == run) continue;
    if (trm_hint(stride) <= trm_hint(step))
      reach = trm_size_mad(trm_size_sub(view->run[i].size, 1), stride, reach);
    else if (!trm_size_divides(trm_size_mul(step, view->run[run].size), stride, NULL))
      return false;
  }
  return trm_size_stays_below(reach, step);
}

/* Drops the axes along which an update's stores may collide. */
static trm_view collisions(const trm_op *op) {
  if (op->def == &trm_scatter_def)
    return dropping(&op->inputs.at[2]->type,
                    (int64_t)1 << ((const trm_axis_params *)op->params)->axis);
  const trm_view *view = &((const trm_place_params *)op->params)->view;
  trm_view kept = *view;
  for (int64_t i = view->rank, unit = 1; i--;) {
    kept.run[i].stride = is_apart(view, (int)i) ? unit : 0;
    if (kept.run[i].stride) unit = trm_size_mul(unit, kept.run[i].size);
  }
  return kept;
}

static bool may_collide(const trm_op *op) {
  return op->def == &trm_scatter_def ||
         (op->def == &trm_place_def &&
          !trm_view_is_injective(&((const trm_place_params *)op->params)->view));
}

/* A Place or a Scatter. */
static void add_update(builder *b, const trm_op *op, const trm_view *frame) {
  trm_tensor *y = op->outputs.at[0], *updates = op->inputs.at[op->inputs.count - 1];
  trm_step step = {TRM_STEP_STORE, y->type.dtype, .inputs = 1, .tensor = y, .base = 1};
  trm_view view = trm_view_dense(&y->type);
  step.in[0] = value_of(b, updates, frame);
  if (op->def == &trm_scatter_def) {
    step.fn = (trm_fn)((const trm_axis_params *)op->params)->fn;
    step.in[step.inputs++] = value_of(b, op->inputs.at[1], frame);
    step.indexed = take_indexed_axis(op, &view, &updates->type);
  } else {
    const trm_place_params *params = op->params;
    step.fn = (trm_fn)params->fn;
    view = seen_from(b, frame, &params->view);
  }
  step.view = keep(b->s, &view);
  /* The base is filled before the kernel starts. */
  const trm_tensor *base = op->inputs.at[0];
  if (trm_made_by(base, &trm_border_def) && base->producer->inputs.count)
    base = base->producer->inputs.at[0];
  b->failed |= b->s->homes[base->id].group == b->group;
  add(b, step);
}

static int add_reduction(builder *b, const trm_op *op, const trm_view *frame) {
  const trm_reduce_params *params = op->params;
  trm_tensor *x = op->inputs.at[0];
  trm_view view = dropping(&x->type, params->axes);
  if (!b->kernel->reduction) b->kernel->reduction = keep(b->s, &view);
  b->failed |= b->kernel->head || !trm_view_equal(&view, b->kernel->reduction);
  return add(
      b,
      (trm_step){TRM_STEP_REDUCE, x->type.dtype, (trm_fn)params->fn, 1, {value_of(b, x, frame)}});
}

/* The tensor whose elements the op walks over. */
static int64_t domain_of(const trm_op *op) {
  bool reads_more = op->def == &trm_reduce_def || op->def->flags & TRM_OP_UPDATES;
  return trm_elements(reads_more ? op->inputs.at[op->inputs.count - 1] : op->outputs.at[0]);
}

static trm_home translate(builder *b, const trm_op *op, const trm_view *frame) {
  trm_tensor *y = op->outputs.at[0];
  trm_home home = {b->group, -1, frame};
  if (op->def == &trm_head_def)
    home.step = add(b, (trm_step){TRM_STEP_TILE, y->type.dtype});
  else if (op->def->flags & TRM_OP_UPDATES)
    add_update(b, op, frame);
  else if (op->def == &trm_reduce_def)
    home.step = add_reduction(b, op, frame);
  else if (op->def == &trm_materialise_def || op->def == &trm_dense_def)
    home.step = value_of(b, op->inputs.at[0], frame);
  else if (op->def == &trm_view_def || op->def == &trm_iota_def)
    home.step = value_of(b, y, frame);
  else
    home.step = compute(b, op, frame);
  if (op->def == &trm_reduce_def) home.frame = b->kernel->reduction;
  return home;
}

static void admit(builder *b, const trm_op *op, trm_home home) {
  b->s->homes[op->outputs.at[0]->id] = home;
  TRM_PUSH(trm_scratch(), b->group->members, (trm_op *)op);
}

static const trm_view *whole_domain(const builder *b) {
  return keep(b->s, &(trm_view){0, 1, {{b->kernel->count, 1}}});
}

void trm_start_group(trm_grouping *s, trm_group *group, const trm_op *op) {
  builder b = {s, group, &group->kernel, false};
  b.kernel->count = domain_of(op);
  if (op->def == &trm_head_def) {
    b.kernel->head = trm_copy(s->arena, op->params, op->params_bytes);
  }
  if (may_collide(op)) {
    trm_view view = collisions(op);
    b.kernel->reduction = keep(s, &view);
    b.kernel->is_serial = true;
  }
  admit(&b, op, translate(&b, op, whole_domain(&b)));
  TRM_ASSERT(!b.failed);
}

/* Whether the printer can handle the kernel, with `home` as its newest value. */
static bool is_printable(const builder *b, trm_home home) {
  const trm_kernel *kernel = b->kernel;
  int arguments = b->group->members.count + 2; /* Each may be stored, and the sizes come last. */
  for (int i = 0; i < kernel->steps.count; i++) arguments += trm_is_access(&kernel->steps.at[i]);
  if (kernel->steps.count > MOST_STEPS || arguments > TRM_MAX_ARGUMENTS) return false;
  trm_nest nest = trm_nest_of(kernel);
  if (!nest.is_exact || (kernel->head && nest.size[nest.vector] != kernel->head->columns))
    return false;
  /* Columns are walked once. A short one that is unrolled now may become long with more steps. */
  if (nest.schedule == TRM_ROWS) return true;
  const trm_step *last = &kernel->steps.at[home.step < 0 ? kernel->steps.count - 1 : home.step];
  bool is_late = (last->kind == TRM_STEP_REDUCE && last->phase > 1) ||
                 (last->phase && home.frame != kernel->reduction);
  return !is_late || nest.reduced >> (nest.rank - 1) & 1;
}

static int64_t reduced_size(const trm_view *reduction) {
  int64_t count = 1;
  for (int i = 0; i < reduction->rank; i++)
    if (reduction->run[i].stride) count = trm_size_mul(count, reduction->run[i].size);
  return count;
}

bool trm_join_group(trm_grouping *s, trm_group *group, const trm_op *op) {
  builder b = {s, group, &group->kernel, false};
  trm_kernel *kernel = b.kernel;
  if (kernel->is_serial || op->def == &trm_head_def || op->def == &trm_dense_def ||
      op->def->flags & TRM_OP_OPAQUE || may_collide(op))
    return false;
  const trm_view *reduction = kernel->reduction;
  bool is_whole = domain_of(op) == kernel->count;
  if (!is_whole &&
      (!reduction || op->def == &trm_reduce_def || domain_of(op) != reduced_size(reduction)))
    return false;
  int steps = kernel->steps.count;
  trm_arena mark = *s->arena;
  trm_home home = translate(&b, op, is_whole ? whole_domain(&b) : reduction);
  if (!b.failed && is_printable(&b, home)) {
    admit(&b, op, home);
    return true;
  }
  kernel->steps.count = steps;
  kernel->reduction = reduction;
  trm_arena_rewind(s->arena, mark);
  return false;
}

void trm_finish_group(trm_grouping *s, trm_group *group) {
  builder b = {s, group, &group->kernel, false};
  for (int i = 0; i < group->members.count; i++) {
    trm_tensor *y = group->members.at[i]->outputs.at[0];
    const trm_home *home = &s->homes[y->id];
    if (home->step >= 0 && s->roles[y->id].is_stored)
      add(&b, (trm_step){TRM_STEP_STORE,
                         y->type.dtype,
                         TRM_SET,
                         1,
                         {home->step},
                         .view = home->frame,
                         .tensor = y});
  }
}
