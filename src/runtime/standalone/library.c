#include "runtime/standalone/library.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <sys/mman.h>

#include "base/pool.h"
#include "runtime/variables.h"

struct trm_standalone {
  trm_arena arena;
  const trm_exported *exported;
  pthread_mutex_t turn;
  trm_weight **weights; /* By the file's tensor. */
  void **tensors;       /* Their memory. */
  trm_session **variants;
  trm_random_state random;
};

static _Thread_local char last_error[1024];

const char *trm_standalone_error(void) { return last_error; }

static int outcome(trm_status status) {
  trm_code code = trm_status_code(status);
  if (status) snprintf(last_error, sizeof last_error, "%s", trm_status_message(status));
  trm_status_free(status);
  return (int)code;
}

static void free_weight(void *weight) { trm_weight_free(weight); }
static void free_session(void *session) { trm_session_free(session); }

static trm_status prepare(trm_session *session) {
  TRM_ENTER();
  trm_session_take_turn(session);
  trm_begin_work(session);
  session->device->calls->refresh(&session->replicas[0]);
  return TRM_LEAVE();
}

static trm_status start(trm_session *session, trm_workspace *workspace) {
  TRM_ENTER();
  trm_start_session(session, workspace);
  return TRM_LEAVE();
}

static trm_session *load_variant(trm_standalone *library, const trm_image *image, int threads) {
  const trm_exported *exported = library->exported;
  const trm_target *target = trm_host_target();
  trm_session *session = trm_session_new(&(trm_session_options){.threads = threads});
  trm_arena_defer(&library->arena, free_session, session);
  trm_image_links links = {target, exported->symbols, exported->kernels[target->vectors],
                           library->tensors};
  session->executable = *trm_load_image(&session->arena, image, &links);
  session->executable.threads = threads ? threads : trm_thread_count();
  session->device = trm_open_host(&session->arena);
  return session;
}

static void take_weights(const trm_standalone *library, const trm_weight_source *source) {
  const trm_executable *first = &library->variants[0]->executable;
  TRM_REQUIRE(source->find, "the function that finds weights is NULL");
  for (int i = 0; i < first->variables.count; i++) {
    const char *name = first->variables.at[i].name;
    size_t bytes = library->exported->weights.bytes[i];
    const void *data = name ? source->find(source->context, name, bytes) : library->tensors[i];
    TRM_REQUIRE(data, "no weight '%s' of %zu bytes was found", name, bytes);
    memmove(library->tensors[i], data, bytes);
  }
}

static void start_variant(const trm_standalone *library, trm_session *session,
                          trm_workspace *workspace) {
  trm_propagate(start(session, workspace));
  for (int i = 0; i < session->executable.variables.count; i++)
    trm_propagate(trm_session_attach(session, session->executable.variables.at[i].id, 0,
                                     library->weights[i]));
  trm_propagate(prepare(session));
}

/* If nothing changes or saves the weights, those that only preparations read are done with. */
static void release_originals(const trm_standalone *library) {
  const trm_executable *first = &library->variants[0]->executable;
  bool *is_read = TRM_NEW(trm_scratch(), bool, first->variables.count);
  for (int v = 0; v < library->exported->variant_count; v++) {
    const trm_executable *each = &library->variants[v]->executable;
    for (int i = 0; i < each->variables.count; i++)
      is_read[i] |= !each->variables.at[i].is_prepared;
    for (const trm_launch *launch = each->launches.at + each->prepare_count;
         launch < each->launches.at + each->launches.count; launch++)
      for (int i = 0; i < launch->ref_count; i++) {
        int variable = launch->refs[i].base - TRM_BASE_VARIABLES;
        if (variable >= 0 && variable < each->variables.count) is_read[variable] = true;
      }
  }
  for (int i = 0; i < first->variables.count; i++) {
    const trm_pages *pages = &library->weights[i]->pages;
    if (!is_read[i] && pages->mapped_bytes)
      madvise(pages->start, pages->mapped_bytes, MADV_DONTNEED);
  }
}

static trm_status load(trm_standalone *library, const char *path, int threads,
                       const trm_weight_source *source) {
  TRM_ENTER();
  const trm_exported *exported = library->exported;
  trm_arena *arena = &library->arena;
  TRM_REQUIRE(path, "the path of the weights is NULL");
  library->weights = TRM_NEW(arena, trm_weight *, exported->weights.count);
  library->tensors = TRM_NEW(arena, void *, exported->weights.count);
  for (int i = 0; i < exported->weights.count; i++) {
    library->weights[i] = trm_weight_new(exported->weights.bytes[i]);
    trm_arena_defer(arena, free_weight, library->weights[i]);
    library->tensors[i] = library->weights[i]->data;
  }
  trm_read_weights_file(&exported->weights, path, library->tensors);
  trm_workspace *workspace = trm_workspace_new(arena);
  library->variants = TRM_NEW(arena, trm_session *, exported->variant_count);
  for (int i = 0; i < exported->variant_count; i++)
    library->variants[i] = load_variant(library, &exported->variants[i], threads);
  if (source) take_weights(library, source);
  for (int i = 0; i < exported->variant_count; i++)
    start_variant(library, library->variants[i], workspace);
  if (!exported->can_save) release_originals(library);
  return TRM_LEAVE();
}

static trm_status open_library(const trm_exported *exported, const char *path, int threads,
                               const trm_weight_source *source, trm_standalone **out_library) {
  TRM_ENTER();
  TRM_REQUIRE(out_library, "the place for the model is NULL");
  *out_library = NULL;
  trm_arena arena = {0};
  trm_standalone *library = TRM_NEW(&arena, trm_standalone, 1);
  *library = (trm_standalone){arena, exported, PTHREAD_MUTEX_INITIALIZER};
  trm_status status = load(library, path, threads, source);
  if (status) trm_standalone_close(library);
  trm_propagate(status);
  *out_library = library;
  return TRM_LEAVE();
}

int trm_standalone_open(const trm_exported *exported, const char *path, int threads,
                        const trm_weight_source *source, trm_standalone **out_library) {
  return outcome(open_library(exported, path, threads, source, out_library));
}

void trm_standalone_close(trm_standalone *library) {
  if (!library) return;
  trm_arena arena = library->arena; /* It lives in its own arena. */
  trm_arena_free(&arena);
}

static void end_turn(void *library) { pthread_mutex_unlock(&((trm_standalone *)library)->turn); }

static void take_turn(trm_standalone *library) {
  TRM_REQUIRE(library, "the model is NULL");
  pthread_mutex_lock(&library->turn);
  trm_on_leave(end_turn, library);
}

static trm_session *variant_for(const trm_standalone *library, const int64_t *sizes) {
  const trm_exported *exported = library->exported;
  TRM_REQUIRE(sizes || !exported->size_count, "the sizes are NULL");
  trm_text given = {.arena = trm_scratch()};
  for (int i = 0; i < exported->variant_count; i++) {
    bool fits;
    trm_propagate(trm_session_resize(library->variants[i], sizes, exported->size_count, &fits));
    if (fits) return library->variants[i];
  }
  for (int i = 0; i < exported->size_count; i++)
    trm_append(&given, "%s%s = %" PRId64, i ? ", " : "", exported->size_names[i], sizes[i]);
  trm_raise(TRM_INVALID, "the library cannot run with %s: %s", trm_text_chars(&given),
            trm_describe_misfit(library->variants[0]->executable.formulas, sizes));
}

static trm_status give_shapes(trm_standalone *library, const int64_t *sizes,
                              int64_t *const *out_shapes) {
  TRM_ENTER();
  take_turn(library);
  TRM_REQUIRE(out_shapes, "the place for the shapes is NULL");
  const trm_executable *executable = &variant_for(library, sizes)->executable;
  for (int i = 0; i < executable->streams.count; i++) {
    const trm_type *type = &executable->streams.at[i].type;
    int64_t *shape = out_shapes[i];
    if (shape && library->exported->transfers[i] > 1) *shape++ = library->exported->transfers[i];
    for (int axis = 0; shape && axis < type->rank; axis++) shape[axis] = type->dims[axis];
  }
  return TRM_LEAVE();
}

int trm_standalone_shapes(trm_standalone *library, const int64_t *sizes,
                          int64_t *const *out_shapes) {
  return outcome(give_shapes(library, sizes, out_shapes));
}

static trm_status run(trm_standalone *library, const int64_t *sizes, const void *const *streams) {
  TRM_ENTER();
  take_turn(library);
  trm_session *session = variant_for(library, sizes);
  int count = session->executable.streams.count;
  trm_binding bindings[count + 1];
  for (int i = 0; i < count; i++) {
    const trm_stream_info *stream = &session->executable.streams.at[i];
    bindings[i] = (trm_binding){(void *)streams[i], trm_type_bytes(&stream->type) *
                                                        (size_t)library->exported->transfers[i]};
    TRM_REQUIRE(streams[i] || !bindings[i].bytes, "'%s' is NULL", stream->name);
  }
  bool is_random = session->executable.is_random;
  if (is_random) trm_session_set_random_state(session, &library->random);
  trm_propagate(trm_session_run(session, bindings, count));
  if (is_random) trm_session_get_random_state(session, &library->random);
  return TRM_LEAVE();
}

int trm_standalone_run(trm_standalone *library, const int64_t *sizes, const void *const *streams) {
  return outcome(run(library, sizes, streams));
}

static trm_status set_seed(trm_standalone *library, uint64_t seed) {
  TRM_ENTER();
  take_turn(library);
  library->random = (trm_random_state){seed};
  return TRM_LEAVE();
}

int trm_standalone_seed(trm_standalone *library, uint64_t seed) {
  return outcome(set_seed(library, seed));
}

static trm_status set_learning_rate(trm_standalone *library, int group, double rate) {
  TRM_ENTER();
  take_turn(library);
  const trm_exported *exported = library->exported;
  TRM_REQUIRE(group < exported->group_count, "there is no group %d of %d", group,
              exported->group_count);
  TRM_REQUIRE(isfinite(rate), "the learning rate is %g", rate);
  int first = TRM_MAX(group, 0), end = group < 0 ? exported->group_count : group + 1;
  for (int i = first; i < end; i++)
    TRM_REQUIRE(exported->learning_rates[i] >= 0,
                "the learning rate of group %d was exported as a constant", i);
  for (int i = first; i < end; i++)
    ((double *)library->tensors[exported->settings])[exported->learning_rates[i]] = rate;
  trm_weight_touch(library->weights[exported->settings]);
  return TRM_LEAVE();
}

int trm_standalone_set_learning_rate(trm_standalone *library, int group, double rate) {
  return outcome(set_learning_rate(library, group, rate));
}

const void *trm_standalone_find_weight(const trm_standalone *library, const char *name,
                                       size_t bytes) {
  if (!library || !name) return NULL;
  const trm_executable *first = &library->variants[0]->executable;
  for (int i = 0; i < first->variables.count; i++) {
    const char *own = first->variables.at[i].name;
    if (own && !strcmp(own, name) && library->exported->weights.bytes[i] == bytes)
      return library->tensors[i];
  }
  return NULL;
}

static trm_status save(trm_standalone *library, const char *path) {
  TRM_ENTER();
  take_turn(library);
  TRM_REQUIRE(path, "the path of the weights is NULL");
  trm_write_weights_file(&library->exported->weights, path, library->tensors);
  return TRM_LEAVE();
}

int trm_standalone_save(trm_standalone *library, const char *path) {
  return outcome(save(library, path));
}
