/* Compiling a module and running it.
 *
 * A session holds the compiled main graph, its working memory and a weight for each variable.
 * Any thread may call it; calls take turns. Later changes to the module do not reach it. */
#ifndef TREMULA_SESSION_H
#define TREMULA_SESSION_H

#include <tremula/graph.h>
#include <tremula/weights.h>

typedef struct trm_session trm_session;

/* Joins the sessions of several processes. All run the same program with as many replicas, which
 * are numbered process by process. Each function is called by all processes together, with the same
 * `bytes`, and returns false to end the run with TRM_SYSTEM. */
typedef struct trm_transport {
  int process, processes;
  /* `data` has an equal share for each process, and holds this one's. Fills in the others. */
  bool (*gather)(void *context, void *data, size_t bytes);
  /* Optional. Replaces float32 values with their sums, which are the same in every process. */
  bool (*add)(void *context, void *data, size_t bytes);
  void *context;
} trm_transport;

/* What a finite result becomes if it is too large for float16. */
typedef enum trm_overflow {
  TRM_OVERFLOW_INFINITY = 0,
  TRM_OVERFLOW_SATURATE = 1, /* The largest value, with its sign, as on an IPU. */
  TRM_OVERFLOW_NAN = 2,
} trm_overflow;

/* Zero is the default of every field. */
typedef struct trm_session_options {
  /* "cpu", "cuda", "cuda:N" or "reference". The TREMULA_DEVICE variable overrides it. */
  const char *device;
  int replicas; /* In this process. */
  trm_transport transport;
  /* Stop with TRM_FLOATING_POINT at the first op that makes a NaN or an infinity. */
  bool check_floating_point;
  /* Float16 and bfloat16 results round up or down at random, and so are right on average. */
  bool stochastic_rounding;
  /* Refuse a write in place that has no order against another use of the same storage. */
  bool refuse_ambiguous_writes;
  /* Optimisations to leave out, between commas. docs/architecture.md lists their names. */
  const char *disabled_passes;
  /* Variables whose memory can change with no trm_weight_touch. Every run reads them afresh. */
  const trm_tensor_id *volatile_variables;
  int volatile_count;
  /* The kernel cache. The default is TREMULA_CACHE_DIR, or a folder in the user's cache. */
  const char *cache_dir;
  /* Time every kernel, and save a report in this folder. The default is TREMULA_PROFILE. */
  const char *profile_dir;
  /* Called while compiling, each only if set. */
  void (*on_progress)(void *context, int percent);
  void (*on_program)(void *context, const char *pass, const char *text);
  trm_text_fn *on_source;
  /* Called about 20 times a second in a long run. True ends the run with TRM_CANCELLED: at once if
   * it has written no variable yet, and otherwise between two iterations of its outermost loop.
   * It is called only at such points, so it sees no update half done; but an inner loop that runs
   * on is asked once a second, and gets one more to end. A run that ends first succeeds. */
  bool (*should_stop)(void *context);
  void *context;
  int threads; /* On the CPU. The default is TREMULA_NUM_THREADS, or else every usable core. */
  trm_overflow float16_overflow;
  /* Among the job's processes on this machine. On "cuda" they take its GPUs in turn. */
  int local_process;
} trm_session_options;

/* "cuda" will take NVIDIA's libraries from this folder of pip's, as PyTorch does. A process can
 * hold only one version of each. Call it before any session is made. */
TRM_API void trm_use_nvidia_packages(const char *folder);

/* `options` may be NULL. */
TRM_API trm_status trm_session_create(trm_module *module, const trm_session_options *options,
                                      trm_session **out_session);
/* Accepts NULL. */
TRM_API void trm_session_free(trm_session *session);

typedef struct trm_session_info {
  const char *device;
  int replicas;
  int threads;
  int stream_count;
  int launch_count;     /* Length of the launch list. */
  size_t working_bytes; /* Planned memory for one replica's intermediate values. */
  bool is_random;       /* Whether a run can draw from the random state. */
  const char *guards;   /* A line for each symbol, and for each guard with the op that needs it. */
} trm_session_info;

TRM_API void trm_session_describe(const trm_session *session, trm_session_info *out_info);

/* Streams are the main graph's inputs, in order, then its outputs, then those that HostLoad and
 * HostStore ops name. An input and an output may have the same name. */
typedef struct trm_stream_info {
  const char *name;
  trm_type type; /* Of one transfer to or from one replica. */
  bool is_output;
} trm_stream_info;

/* NULL if there is no such stream. Valid as long as the session. */
TRM_API const trm_stream_info *trm_session_stream(const trm_session *session, int index);

/* The host's end of a stream, for one run. */
typedef struct trm_binding {
  /* Any whole number of transfers, laid out [transfer][replica]. Each run starts at the first, and
   * comes back to it after the last. An input is never written. */
  void *data;
  size_t bytes;
  /* If set, it is called instead, to fill or to read one tensor. Returning false ends the run. */
  bool (*transfer)(void *context, int replica, void *tensor, size_t bytes);
  void *context;
} trm_binding;

/* For a module that was given sizes (see tremula/sizes.h): takes the numbers of the next runs, if
 * they pass the session's guards. The types of its streams then change. Otherwise nothing does. */
TRM_API trm_status trm_session_resize(trm_session *session, const int64_t *given, int count,
                                      bool *out_fits);

/* Runs the main graph once, with one binding per stream. */
TRM_API trm_status trm_session_run(trm_session *session, const trm_binding *bindings, int count);

/* Brings the profile's files up to date, as runs 1, 2, 4, 8... and trm_session_free also do.
 * `on_path`, if set, gets their path without its ending, which is .html or .trace.json. */
TRM_API trm_status trm_session_save_profile(trm_session *session, trm_text_fn *on_path,
                                            void *context);

typedef struct trm_variable_info {
  bool is_written;   /* By a run. */
  bool is_prepared;  /* Runs use something derived from it, which trm_weight_touch renews. */
  bool is_on_device; /* Runs use a copy on a GPU, likewise. */
} trm_variable_info;

TRM_API trm_status trm_session_describe_variable(const trm_session *session, trm_tensor_id variable,
                                                 trm_variable_info *out_info);

enum { TRM_ALL_REPLICAS = -1 };

/* Each replica starts with a weight of its own for each variable. This gives it a share of another
 * in its place. A run refuses to write a weight that overlaps another of its own, or a binding. */
TRM_API trm_status trm_session_attach(trm_session *session, trm_tensor_id variable, int replica,
                                      trm_weight *weight);
/* A share of the replica's weight, which the caller frees. */
TRM_API trm_status trm_session_weight(trm_session *session, trm_tensor_id variable, int replica,
                                      trm_weight **out_weight);
/* Runs on a GPU change their copies of weights. This brings those changes to the weights, except to
 * one that has been touched since, whose own value stands. On the CPU there is nothing to do. */
TRM_API trm_status trm_session_fetch(trm_session *session);

/* These copy to and from a replica's weight. Writing touches it, and reading fetches it. */
TRM_API trm_status trm_session_write_variable(trm_session *session, trm_tensor_id variable,
                                              int replica, const void *data, size_t bytes);
TRM_API trm_status trm_session_read_variable(trm_session *session, trm_tensor_id variable,
                                             int replica, void *out_data, size_t bytes);

/* Random ops that are given no seed tensor draw from this. Each replica draws its own numbers.
 * They depend only on `seed + draws * TRM_SEED_STEP`, so that sum can serve as a seed to resume. */
#define TRM_SEED_STEP UINT64_C(0x9E3779B97F4A7C15)
typedef struct trm_random_state {
  uint64_t seed;
  uint64_t draws;
} trm_random_state;

TRM_API void trm_session_get_random_state(trm_session *session, trm_random_state *out_state);
TRM_API void trm_session_set_random_state(trm_session *session, const trm_random_state *state);

#endif
