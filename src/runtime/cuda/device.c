#include "runtime/cuda/device.h"

#include "base/mapped.h"
#include "base/pages.h"
#include "base/table.h"
#include "runtime/routines/routines.h"
#include "runtime/session.h"

enum { ALIGNMENT = 256, SHORTEST_GRAPH = 2, MOST_SPOILT_RECORDINGS = 3 };

typedef uint32_t seed[2];

/* The launches from one to the next that the host must do. Shadows swap after each run, so there is
 * a graph for each of the two arrangements. */
typedef struct {
  bool has_run;
  int spoilt_recordings;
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
  bool *is_prepared;   /* By replica. */
  stretch *stretches;  /* By replica, then by first launch. */
  char *mirrors;       /* For each replica, room on the host for any op that runs there. */
  size_t mirror_bytes;
  /* Those that a stretch draws. The host sends them ahead of it, so that they do not end its graph.
   */
  seed *host_seeds, *seeds;
  int seed_count;
  uintptr_t first_shadow; /* Where it was at the start. */
} gpu_state;

static trm_gpu_device *device_of(const trm_session *session) {
  return (trm_gpu_device *)session->device;
}

static size_t padded(size_t bytes) { return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

static size_t operand_bytes(const trm_launch *launch, int index) {
  if (launch->kind == TRM_LAUNCH_COPY) return (size_t)launch->amount;
  if (launch->kind == TRM_LAUNCH_JUMP_UNLESS) return 1;
  return trm_type_bytes(trm_operand_type(launch->op, index));
}

static bool draws_seed(const trm_launch *launch) {
  return launch->kind == TRM_LAUNCH_EVALUATE && launch->op->routine == &trm_next_seed_routine;
}

static bool is_gpu_work(const trm_launch *launch) {
  return launch->kind == TRM_LAUNCH_COPY || draws_seed(launch) ||
         (launch->kind == TRM_LAUNCH_EVALUATE && launch->op->device_call);
}

static uintptr_t reserve(trm_gpu_device *device, size_t bytes) {
  void *memory;
  TRM_GPU(device, allocate, bytes, &memory);
  return (uintptr_t)memory;
}

static void upload_constant(trm_gpu_device *device, uintptr_t to, const void *from, size_t bytes) {
  TRM_GPU(device, upload, (void *)to, from, bytes);
  trm_release_mapped(from, bytes);
}

typedef struct {
  uintptr_t data;
  size_t bytes, offset;
} constant;

static void move_constants(trm_gpu_device *device, const trm_executable *executable) {
  trm_table known = {.arena = trm_scratch()};
  TRM_VEC(constant *) constants = {0};
  TRM_VEC(trm_ref *) refs = {0};
  size_t total = 0;
  for (int i = 0; i < executable->launches.count; i++) {
    const trm_launch *launch = &executable->launches.at[i];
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
  uintptr_t start = reserve(device, total);
  for (int i = 0; i < refs.count; i++) refs.at[i]->offset += start;
  for (int i = 0; i < constants.count; i++)
    upload_constant(device, start + constants.at[i]->offset, (const void *)constants.at[i]->data,
                    constants.at[i]->bytes);
}

static void survey(trm_session *session, gpu_state *state) {
  const trm_executable *executable = &session->executable;
  for (int i = 0; i < executable->launches.count; i++) {
    const trm_launch *launch = &executable->launches.at[i];
    size_t bytes = 0;
    for (int j = 0; j < launch->ref_count; j++) {
      int variable = launch->refs[j].base - TRM_BASE_VARIABLES;
      if (variable >= 0 && variable < session->executable.variables.count)
        state->is_on_gpu[variable] = true;
      bytes += padded(operand_bytes(launch, j));
    }
    state->seed_count += draws_seed(launch);
    if (!is_gpu_work(launch)) state->mirror_bytes = TRM_MAX(state->mirror_bytes, bytes);
  }
  for (int i = 0; i < executable->shadows.count; i++)
    state->is_on_gpu[executable->shadows.at[i].variable] = true;
}

static void place_replica(trm_session *session, uintptr_t *bases) {
  trm_gpu_device *device = device_of(session);
  const trm_executable *executable = &session->executable;
  const trm_variable *variables = executable->variables.at;
  bases[TRM_BASE_WORK] = reserve(device, executable->working_bytes);
  size_t prepared_bytes = 0;
  for (int i = 0; i < executable->preparations.count; i++) {
    bases[executable->preparations.at[i].base] = prepared_bytes;
    prepared_bytes += padded(executable->preparations.at[i].bytes);
  }
  uintptr_t prepared = reserve(device, prepared_bytes);
  for (int i = 0; i < executable->preparations.count; i++)
    bases[executable->preparations.at[i].base] += prepared;
  for (int i = 0; i < executable->variables.count; i++)
    if (device_of(session)->state->is_on_gpu[i])
      bases[TRM_BASE_VARIABLES + i] = reserve(device, trm_type_bytes(&variables[i].type));
  for (int i = 0; i < executable->shadows.count; i++)
    bases[executable->shadows.at[i].base] =
        reserve(device, trm_type_bytes(&variables[executable->shadows.at[i].variable].type));
}

static uintptr_t first_shadow(const trm_session *session) {
  const trm_executable *executable = &session->executable;
  return executable->shadows.count ? session->replicas[0].bases[executable->shadows.at[0].base] : 0;
}

/* Variables that no launch names, which are remote buffers, stay on the host. */
static void allocate(trm_session *session) {
  trm_arena *arena = &session->arena;
  gpu_state *state = device_of(session)->state = TRM_NEW(arena, gpu_state, 1);
  state->is_on_gpu = TRM_NEW(arena, bool, session->executable.variables.count);
  state->is_prepared = TRM_NEW(arena, bool, session->replica_count);
  state->copies =
      TRM_NEW(arena, weight_copy, session->replica_count * session->executable.variables.count);
  state->stretches = TRM_NEW(
      arena, stretch, (size_t)session->replica_count * (size_t)session->executable.launches.count);
  survey(session, state);
  trm_enter_gpu(device_of(session));
  state->host_seeds = TRM_NEW(arena, seed, state->seed_count);
  state->seeds = (seed *)reserve(device_of(session), (size_t)state->seed_count * sizeof(seed));
  state->mirrors = trm_alloc_pages(arena, state->mirror_bytes * (size_t)session->replica_count);
  move_constants(device_of(session), &session->executable);
  for (int i = 0; i < session->replica_count; i++)
    place_replica(session, session->replicas[i].bases);
  state->first_shadow = first_shadow(session);
}

/* Closing the device frees its memory. */
static void release(trm_session *session) { (void)session; }

static void begin(trm_session *session) { TRM_GPU(device_of(session), enter); }

static void end(trm_session *session) {
  const trm_gpu_device *device = device_of(session);
  device->driver->enter(device->gpu);
  device->driver->wait(device->gpu);
  device->driver->leave(device->gpu);
}

static void wait(trm_session *session) { TRM_GPU(device_of(session), wait); }

static bool copies(const trm_session *session, int variable) {
  return device_of(session)->state->is_on_gpu[variable];
}

static weight_copy *copy_of(const trm_replica *replica, int variable) {
  const trm_session *session = replica->session;
  return &device_of(session)
              ->state->copies[replica->index * session->executable.variables.count + variable];
}

/* The results of preparations are the session's own, and are all made again after any source is
 * uploaded. */
static void refresh(trm_replica *replica) {
  trm_session *session = replica->session;
  const trm_executable *executable = &session->executable;
  bool *is_prepared = &device_of(session)->state->is_prepared[replica->index];
  for (int i = 0; i < session->executable.variables.count; i++) {
    const trm_weight *weight = replica->weights[i];
    weight_copy *copy = copy_of(replica, i);
    uint64_t version = weight->version;
    bool may_differ =
        copy->version != version || (executable->variables.at[i].is_volatile && !copy->is_newer);
    if (!copies(session, i) || !may_differ) continue;
    *is_prepared &= !executable->variables.at[i].is_prepared;
    if (weight->bytes)
      TRM_GPU(device_of(session), upload, (void *)replica->bases[TRM_BASE_VARIABLES + i],
              weight->data, weight->bytes);
    *copy = (weight_copy){.version = version};
  }
  for (int i = 0; !*is_prepared && i < executable->preparations.count; i++)
    if (executable->preparations.at[i].sources.count)
      trm_run_preparation(replica, &executable->preparations.at[i]);
  *is_prepared = true;
}

static bool adopts(trm_replica *replica, int shadow) {
  (void)replica, (void)shadow;
  return true;
}

static void mark_written(trm_replica *replica, int variable) {
  if (copies(replica->session, variable))
    copy_of(replica, variable)->is_newer = true;
  else
    trm_weight_touch(replica->weights[variable]);
}

static void fetch(trm_replica *replica, int variable) {
  trm_session *session = replica->session;
  trm_weight *weight = replica->weights[variable];
  weight_copy *copy = copy_of(replica, variable);
  if (!copy->is_newer || copy->version != weight->version || !weight->bytes) return;
  if (!session->has_begun) trm_begin_work(session);
  TRM_GPU(device_of(session), download, weight->data,
          (const void *)replica->bases[TRM_BASE_VARIABLES + variable], weight->bytes);
  wait(session);
  trm_weight_touch(weight);
  *copy = (weight_copy){.version = weight->version};
}

static bool condition(trm_replica *replica) {
  trm_session *session = replica->session;
  TRM_GPU(device_of(session), download, device_of(session)->state->mirrors, replica->arguments[0],
          1);
  wait(session);
  return *device_of(session)->state->mirrors;
}

/* Points the replica's arguments at its mirror, and fills in the inputs. */
static void mirror_inputs(trm_replica *replica, const trm_launch *launch) {
  trm_session *session = replica->session;
  char *at = device_of(session)->state->mirrors +
             (size_t)replica->index * device_of(session)->state->mirror_bytes;
  for (int i = 0; i < launch->ref_count; at += padded(operand_bytes(launch, i++))) {
    if (i < launch->op->input_count)
      TRM_GPU(device_of(session), download, at, replica->arguments[i], operand_bytes(launch, i));
    replica->arguments[i] = at;
  }
  if (launch->op->input_count) wait(session);
}

static void return_outputs(trm_replica *replica, const trm_launch *launch) {
  trm_gpu_device *device = device_of(replica->session);
  TRM_GPU(device, enter);
  for (int i = launch->op->input_count; i < launch->ref_count; i++)
    TRM_GPU(device, upload, trm_address(replica, launch->refs[i]), replica->arguments[i],
            operand_bytes(launch, i));
}

static void collective(trm_session *session, const trm_launch *launch) {
  for (int i = 0; i < session->replica_count; i++) mirror_inputs(&session->replicas[i], launch);
  trm_run_collective(session, launch->op);
  for (int i = 0; i < session->replica_count; i++) return_outputs(&session->replicas[i], launch);
}

/* Transfers with plain memory are queued, so that the host runs ahead of the GPU. */
static void run_on_host(trm_replica *replica, const trm_launch *launch) {
  trm_gpu_device *device = device_of(replica->session);
  const trm_operation *op = launch->op;
  void **arguments = replica->arguments;
  bool loads = op->routine == &trm_host_load_routine,
       transfers = loads || op->routine == &trm_host_store_routine;
  void *memory = transfers ? trm_host_memory(replica, trm_stream_of(op)) : NULL;
  if (memory) {
    if (loads)
      TRM_GPU(device, upload, arguments[0], memory, operand_bytes(launch, 0));
    else
      TRM_GPU(device, download, memory, arguments[0], operand_bytes(launch, 0));
    trm_transfer(&replica->host, trm_stream_of(op), memory);
    return;
  }
  if (op->routine->runs_if_true && !condition(replica)) return;
  if (loads) wait(replica->session); /* Its source may look at earlier outputs. */
  mirror_inputs(replica, launch);
  device->driver->leave(device->gpu); /* It may call back. */
  op->routine->run(op, &(trm_buffers){(const void *const *)arguments, arguments + op->input_count,
                                      &replica->host});
  return_outputs(replica, launch);
}

static void queue(trm_replica *replica, const trm_launch *first, const trm_launch *end) {
  trm_gpu_device *device = device_of(replica->session);
  void **arguments = replica->arguments;
  seed *next_seed = device->state->seeds;
  for (const trm_launch *launch = first; launch < end; launch++) {
    for (int i = 0; i < launch->ref_count; i++)
      arguments[i] = trm_address(replica, launch->refs[i]);
    if (launch->kind == TRM_LAUNCH_COPY) {
      TRM_GPU(device, copy, arguments[1], arguments[0], (size_t)launch->amount);
      continue;
    }
    if (draws_seed(launch)) {
      TRM_GPU(device, copy, arguments[0], next_seed++, sizeof(seed));
      continue;
    }
    trm_context context = {trm_describe_source, launch->op->source, NULL};
    trm_context_push(&context);
    trm_queue_operation(device, launch->op, arguments);
    trm_context_pop(&context);
  }
}

static void send_seeds(trm_replica *replica, const trm_launch *first, const trm_launch *end) {
  trm_gpu_device *device = device_of(replica->session);
  size_t count = 0;
  for (const trm_launch *launch = first; launch < end; launch++)
    if (draws_seed(launch))
      replica->host.next_seed(&replica->host, device->state->host_seeds[count++]);
  TRM_GPU(device, upload, device->state->seeds, device->state->host_seeds, count * sizeof(seed));
}

static trm_status try_to_queue(trm_replica *replica, const trm_launch *first,
                               const trm_launch *end) {
  TRM_ENTER();
  queue(replica, first, end);
  return TRM_LEAVE();
}

/* NULL if it fails, as when another thread waits for the whole GPU. Any real fault then shows again
 * in the plain launches. */
static void *record(trm_replica *replica, const trm_launch *first, const trm_launch *end) {
  const trm_gpu_device *device = device_of(replica->session);
  if (device->driver->begin_recording(device->gpu)) return NULL;
  trm_status failure = try_to_queue(replica, first, end);
  void *graph = device->driver->end_recording(device->gpu);
  if (failure) graph = NULL;
  trm_status_free(failure);
  return graph;
}

/* The first time is not recorded: the libraries load their code then. */
static void run_stretch(trm_replica *replica, const trm_launch *first, const trm_launch *end) {
  const trm_session *session = replica->session;
  trm_gpu_device *device = device_of(session);
  stretch *own =
      &device->state
           ->stretches[(size_t)replica->index * (size_t)session->executable.launches.count +
                       (size_t)(first - session->executable.launches.at)];
  void **graph = &own->graphs[first_shadow(session) != device->state->first_shadow];
  send_seeds(replica, first, end);
  if (!*graph && device->uses_graphs && own->has_run && end - first >= SHORTEST_GRAPH &&
      own->spoilt_recordings < MOST_SPOILT_RECORDINGS) {
    *graph = record(replica, first, end);
    own->spoilt_recordings += !*graph;
  }
  if (*graph)
    TRM_GPU(device, replay, *graph);
  else
    queue(replica, first, end);
  own->has_run = true;
}

/* A profile times each launch alone. */
static void launch(trm_replica *replica, const trm_launch *first, int end) {
  trm_session *session = replica->session;
  const trm_launch *launches = session->executable.launches.at;
  if (is_gpu_work(first)) {
    while (!session->profile && replica->next < end && is_gpu_work(&launches[replica->next]))
      session->interrupt.has_written |= launches[replica->next++].writes_variable;
    run_stretch(replica, first, &launches[replica->next]);
  } else {
    run_on_host(replica, first);
  }
  if (session->profile) wait(session);
}

const trm_device_calls trm_gpu_calls = {.allocate = allocate,
                                        .release = release,
                                        .begin = begin,
                                        .end = end,
                                        .wait = wait,
                                        .launch = launch,
                                        .condition = condition,
                                        .collective = collective,
                                        .copies = copies,
                                        .refresh = refresh,
                                        .adopts = adopts,
                                        .mark_written = mark_written,
                                        .fetch = fetch};
