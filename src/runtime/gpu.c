#include "runtime/gpu.h"

#include "backend/cuda/cuda.h"
#include "base/mapped.h"
#include "base/pages.h"
#include "base/table.h"

enum { ALIGNMENT = 256, SHORTEST_GRAPH = 2 };

/* The launches from one to the next that the host must do. Shadows swap after each run, so there is
 * a graph for each of the two arrangements. */
typedef struct {
  bool has_run;
  void *graphs[2];
} stretch;

/* The GPU's copy of a weight. */
typedef struct {
  uint64_t version; /* Of the weight, when the two were last equal. */
  bool is_newer;    /* A run has changed the copy since. */
} weight_copy;

typedef struct trm_gpu_state {
  weight_copy *copies; /* By replica, then by variable. */
  bool *is_on_gpu;     /* By variable. */
  stretch *stretches;  /* By replica, then by first launch. */
  char *mirrors;       /* For each replica, room on the host for any op that runs there. */
  size_t mirror_bytes;
  uintptr_t first_shadow; /* Where it was at the start. */
} gpu_state;

static size_t padded(size_t bytes) { return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

static size_t operand_bytes(const trm_launch *launch, int index) {
  const trm_op *op = launch->op;
  if (launch->kind == TRM_LAUNCH_COPY) return (size_t)launch->amount;
  if (launch->kind == TRM_LAUNCH_JUMP_UNLESS) return 1;
  int output = index - op->inputs.count;
  return trm_type_bytes(&(output < 0 ? op->inputs.at[index] : op->outputs.at[output])->type);
}

static bool is_gpu_work(const trm_device *device, const trm_launch *launch) {
  return launch->kind == TRM_LAUNCH_COPY ||
         (launch->kind == TRM_LAUNCH_EVALUATE && trm_runs_on_gpu(device, launch->op));
}

static uintptr_t allocate(trm_device *device, size_t bytes) {
  void *memory;
  TRM_GPU(device, allocate, bytes, &memory);
  return (uintptr_t)memory;
}

static void upload_constant(trm_device *device, uintptr_t to, const void *from, size_t bytes) {
  TRM_GPU(device, upload, (void *)to, from, bytes);
  trm_release_mapped(from, bytes);
}

typedef struct {
  uintptr_t data;
  size_t bytes, offset;
} constant;

static void move_constants(trm_device *device, const trm_plan *plan) {
  trm_table known = {.arena = trm_scratch()};
  TRM_VEC(constant *) constants = {0};
  TRM_VEC(trm_ref *) refs = {0};
  size_t total = 0;
  for (int i = 0; i < plan->launches.count; i++) {
    const trm_launch *launch = &plan->launches.at[i];
    for (int j = 0; j < launch->ref_count; j++) {
      trm_ref *ref = &launch->refs[j];
      if (ref->base != TRM_BASE_ZERO) continue;
      constant *own = trm_copy(
          trm_scratch(), &(constant){ref->offset, operand_bytes(launch, j), total}, sizeof *own);
      constant **slot = (constant **)trm_table_slot(&known, own, offsetof(constant, offset));
      if (!*slot) {
        TRM_PUSH(trm_scratch(), constants, *slot = own);
        total += padded(own->bytes);
      }
      ref->offset = (*slot)->offset;
      TRM_PUSH(trm_scratch(), refs, ref);
    }
  }
  uintptr_t start = allocate(device, total);
  for (int i = 0; i < refs.count; i++) refs.at[i]->offset += start;
  for (int i = 0; i < constants.count; i++)
    upload_constant(device, start + constants.at[i]->offset, (const void *)constants.at[i]->data,
                    constants.at[i]->bytes);
}

static void survey(trm_session *session, gpu_state *state) {
  const trm_plan *plan = &session->plan;
  for (int i = 0; i < plan->launches.count; i++) {
    const trm_launch *launch = &plan->launches.at[i];
    size_t bytes = 0;
    for (int j = 0; j < launch->ref_count; j++) {
      int variable = launch->refs[j].base - TRM_BASE_VARIABLES;
      if (variable >= 0 && variable < session->variables.count) state->is_on_gpu[variable] = true;
      bytes += padded(operand_bytes(launch, j));
    }
    if (!is_gpu_work(session->program.device, launch))
      state->mirror_bytes = TRM_MAX(state->mirror_bytes, bytes);
  }
  for (int i = 0; i < plan->shadows.count; i++)
    state->is_on_gpu[plan->shadows.at[i].variable] = true;
}

static void place_replica(trm_session *session, uintptr_t *bases) {
  trm_device *device = session->program.device;
  const trm_plan *plan = &session->plan;
  trm_tensors variables = trm_program_main(&session->program)->inputs;
  bases[TRM_BASE_WORK] = allocate(device, plan->working_bytes);
  size_t prepared_bytes = 0;
  for (int i = 0; i < plan->preparations.count; i++) {
    bases[plan->preparations.at[i].base] = prepared_bytes;
    prepared_bytes += padded(plan->preparations.at[i].bytes);
  }
  uintptr_t prepared = allocate(device, prepared_bytes);
  for (int i = 0; i < plan->preparations.count; i++)
    bases[plan->preparations.at[i].base] += prepared;
  for (int i = 0; i < variables.count; i++)
    if (session->gpu->is_on_gpu[i])
      bases[TRM_BASE_VARIABLES + i] = allocate(device, trm_type_bytes(&variables.at[i]->type));
  for (int i = 0; i < plan->shadows.count; i++)
    bases[plan->shadows.at[i].base] =
        allocate(device, trm_type_bytes(&variables.at[plan->shadows.at[i].variable]->type));
}

static uintptr_t first_shadow(const trm_session *session) {
  const trm_plan *plan = &session->plan;
  return plan->shadows.count ? session->replicas[0].bases[plan->shadows.at[0].base] : 0;
}

void trm_place_on_gpu(trm_session *session) {
  trm_arena *arena = &session->arena;
  gpu_state *state = session->gpu = TRM_NEW(arena, gpu_state, 1);
  state->is_on_gpu = TRM_NEW(arena, bool, session->variables.count);
  state->copies = TRM_NEW(arena, weight_copy, session->replica_count * session->variables.count);
  state->stretches = TRM_NEW(arena, stretch,
                             (size_t)session->replica_count * (size_t)session->plan.launches.count);
  survey(session, state);
  state->mirrors = trm_alloc_pages(arena, state->mirror_bytes * (size_t)session->replica_count);
  move_constants(session->program.device, &session->plan);
  for (int i = 0; i < session->replica_count; i++)
    place_replica(session, session->replicas[i].bases);
  state->first_shadow = first_shadow(session);
}

static void settle(void *resource) {
  const trm_device *device = resource;
  device->driver->wait(device->gpu);
}

void trm_use_gpu(trm_session *session) {
  TRM_GPU(session->program.device, enter);
  trm_arena_defer(trm_scratch(), settle, session->program.device);
}

void trm_wait_for_gpu(trm_session *session) { TRM_GPU(session->program.device, wait); }

bool trm_is_on_gpu(const trm_session *session, int variable) {
  return session->gpu && session->gpu->is_on_gpu[variable];
}

static weight_copy *copy_of(const trm_replica *replica, int variable) {
  const trm_session *session = replica->session;
  return &session->gpu->copies[replica->index * session->variables.count + variable];
}

void trm_upload_changed_weights(trm_replica *replica) {
  trm_session *session = replica->session;
  for (int i = 0; i < session->variables.count; i++) {
    const trm_weight *weight = replica->weights[i];
    weight_copy *copy = copy_of(replica, i);
    uint64_t version = weight->version;
    bool may_differ =
        copy->version != version || (session->program.is_volatile[i] && !copy->is_newer);
    if (!trm_is_on_gpu(session, i) || !may_differ) continue;
    replica->is_prepared_on_gpu &= !session->plan.is_prepared[i];
    if (weight->bytes)
      TRM_GPU(session->program.device, upload, (void *)replica->bases[TRM_BASE_VARIABLES + i],
              weight->data, weight->bytes);
    *copy = (weight_copy){.version = version};
  }
}

void trm_mark_newer_on_gpu(trm_replica *replica, int variable) {
  copy_of(replica, variable)->is_newer = true;
}

void trm_fetch_from_gpu(trm_replica *replica, int variable) {
  trm_session *session = replica->session;
  trm_weight *weight = replica->weights[variable];
  weight_copy *copy = copy_of(replica, variable);
  if (!copy->is_newer || copy->version != weight->version || !weight->bytes) return;
  trm_use_gpu(session);
  TRM_GPU(session->program.device, download, weight->data,
          (const void *)replica->bases[TRM_BASE_VARIABLES + variable], weight->bytes);
  trm_wait_for_gpu(session);
  trm_weight_touch(weight);
  *copy = (weight_copy){.version = weight->version};
}

bool trm_gpu_condition(trm_replica *replica) {
  trm_session *session = replica->session;
  TRM_GPU(session->program.device, download, session->gpu->mirrors, replica->arguments[0], 1);
  trm_wait_for_gpu(session);
  return *session->gpu->mirrors;
}

/* Points the replica's arguments at its mirror, and fills in the inputs. */
static void mirror_inputs(trm_replica *replica, const trm_launch *launch) {
  trm_session *session = replica->session;
  char *at = session->gpu->mirrors + (size_t)replica->index * session->gpu->mirror_bytes;
  for (int i = 0; i < launch->ref_count; at += padded(operand_bytes(launch, i++))) {
    if (i < launch->op->inputs.count)
      TRM_GPU(session->program.device, download, at, replica->arguments[i],
              operand_bytes(launch, i));
    replica->arguments[i] = at;
  }
  if (launch->op->inputs.count) trm_wait_for_gpu(session);
}

static void return_outputs(trm_replica *replica, const trm_launch *launch) {
  trm_device *device = replica->session->program.device;
  TRM_GPU(device, enter); /* A callback may have chosen another. */
  for (int i = launch->op->inputs.count; i < launch->ref_count; i++)
    TRM_GPU(device, upload, trm_address(replica, launch->refs[i]), replica->arguments[i],
            operand_bytes(launch, i));
}

void trm_run_gpu_collective(trm_session *session, const trm_launch *launch) {
  for (int i = 0; i < session->replica_count; i++) mirror_inputs(&session->replicas[i], launch);
  trm_run_collective(session, launch->op);
  for (int i = 0; i < session->replica_count; i++) return_outputs(&session->replicas[i], launch);
}

/* Transfers with plain memory are queued, so that the host runs ahead of the GPU. */
static void run_on_host(trm_replica *replica, const trm_launch *launch) {
  trm_device *device = replica->session->program.device;
  const trm_op *op = launch->op;
  void **arguments = replica->arguments;
  bool loads = op->def == &trm_host_load_def, transfers = loads || op->def == &trm_host_store_def;
  void *memory = transfers ? trm_host_memory(replica, op) : NULL;
  if (memory) {
    if (loads)
      TRM_GPU(device, upload, arguments[0], memory, operand_bytes(launch, 0));
    else
      TRM_GPU(device, download, memory, arguments[0], operand_bytes(launch, 0));
    trm_transfer(&replica->host, op, memory);
    return;
  }
  if (op->def->flags & TRM_OP_MAY_STOP && !trm_gpu_condition(replica)) return;
  if (loads) trm_wait_for_gpu(replica->session); /* Its source may look at earlier outputs. */
  mirror_inputs(replica, launch);
  op->def->evaluate(op, &(trm_buffers){(const void *const *)arguments, arguments + op->inputs.count,
                                       &replica->host});
  return_outputs(replica, launch);
}

static void queue(trm_replica *replica, const trm_launch *first, const trm_launch *end) {
  trm_device *device = replica->session->program.device;
  void **arguments = replica->arguments;
  for (const trm_launch *launch = first; launch < end; launch++) {
    for (int i = 0; i < launch->ref_count; i++)
      arguments[i] = trm_address(replica, launch->refs[i]);
    if (launch->kind == TRM_LAUNCH_COPY) {
      TRM_GPU(device, copy, arguments[1], arguments[0], (size_t)launch->amount);
      continue;
    }
    trm_context context = {trm_describe_source, launch->op->source, NULL};
    trm_context_push(&context);
    trm_queue_op(device, launch->op, arguments);
    trm_context_pop(&context);
  }
}

/* The first time is not recorded: the libraries choose their plans and load their code then. A
 * profile times each launch alone. */
void trm_advance_on_gpu(trm_replica *replica, int end) {
  trm_session *session = replica->session;
  trm_device *device = session->program.device;
  const trm_launch *launches = session->plan.launches.at, *first = &launches[replica->next - 1];
  stretch *own =
      &session->gpu->stretches[(size_t)replica->index * (size_t)session->plan.launches.count +
                               (size_t)(first - launches)];
  void **graph = &own->graphs[first_shadow(session) != session->gpu->first_shadow];
  if (!is_gpu_work(device, first)) {
    run_on_host(replica, first);
  } else {
    while (!session->profile && replica->next < end &&
           is_gpu_work(device, &launches[replica->next]))
      session->interrupt.has_written |= launches[replica->next++].writes_variable;
    bool records = !*graph && own->has_run && &launches[replica->next] - first >= SHORTEST_GRAPH;
    if (records) TRM_GPU(device, begin_recording);
    if (!*graph) queue(replica, first, &launches[replica->next]);
    if (records) TRM_GPU(device, end_recording, graph);
    if (*graph) TRM_GPU(device, replay, *graph);
    own->has_run = true;
  }
  if (session->profile) trm_wait_for_gpu(session);
}
