/* tremula/session.h. Compiling and running release the interpreter lock. */
#include "binding.h"

static const char capsule_name[] = "tremula.Session", tape_name[] = "tremula.Tape";

static void free_session(PyObject *capsule) {
  trm_session_free(PyCapsule_GetPointer(capsule, capsule_name));
}

int bind_to_session(PyObject *capsule, void *out_session) {
  return (*(trm_session **)out_session = PyCapsule_GetPointer(capsule, capsule_name)) != NULL;
}

typedef struct {
  PyObject *on_progress, *on_program, *on_source;
} observers;

/* After an exception the observers are skipped, and it is raised when compiling ends. */
static void observe(PyObject *observer, const char *format, ...) {
  PyGILState_STATE lock = PyGILState_Ensure();
  if (!PyErr_Occurred()) {
    va_list values;
    va_start(values, format);
    PyObject *args = Py_VaBuildValue(format, values);
    va_end(values);
    if (args) Py_DecRef(PyObject_CallObject(observer, args));
    Py_XDECREF(args);
  }
  PyGILState_Release(lock);
}

static PyObject *text_object(void *text) { return bind_from_text(text); }

static void on_progress(void *context, int percent) {
  observe(((observers *)context)->on_progress, "(i)", percent);
}

static void on_program(void *context, const char *pass, const char *text) {
  observe(((observers *)context)->on_program, "(sO&)", pass, text_object, text);
}

static void on_source(void *context, const char *text) {
  observe(((observers *)context)->on_source, "(s)", text);
}

/* What a signal's handler raised in this thread's run. It waits here while stream callbacks run. */
static _Thread_local struct { PyObject *type, *value, *traceback; } interruption;

bool bind_should_stop(void *context) {
  PyGILState_STATE lock = PyGILState_Ensure();
  bool stops = PyErr_CheckSignals();
  if (stops) PyErr_Fetch(&interruption.type, &interruption.value, &interruption.traceback);
  PyGILState_Release(lock);
  return stops;
}

bool bind_raise_interruption(void) {
  if (!interruption.type) return false;
  PyErr_Restore(interruption.type, interruption.value, interruption.traceback);
  interruption.type = NULL;
  return true;
}

static bool exchange(PyObject *transport, const char *method, void *data, size_t bytes) {
  PyGILState_STATE lock = PyGILState_Ensure();
  PyObject *result = PyObject_CallMethod(
      transport, method, "N", PyMemoryView_FromMemory(data, (Py_ssize_t)bytes, PyBUF_WRITE));
  Py_XDECREF(result);
  PyGILState_Release(lock);
  return result != NULL;
}

static bool gather(void *transport, void *data, size_t bytes) {
  return exchange(transport, "gather", data, bytes);
}

static bool add(void *transport, void *data, size_t bytes) {
  return exchange(transport, "add", data, bytes);
}

/* The transport is borrowed, and must outlive the session. With a call, the session is a variant.
 * Gives it, its number, and that of the variant that made room. */
static PyObject *session_create(PyObject *self, PyObject *args) {
  trm_module *module;
  observers watching;
  trm_session_options options = {.should_stop = bind_should_stop,
                                 .context = &watching,
                                 .transport = {.gather = gather, .add = add}};
  int checks, rounds, refuses, overflow;
  PyObject *volatile_ids, *triple;
  if (!PyArg_ParseTuple(args, "O&zii(iiO)pppizOyyOOOO", bind_to_module, &module, &options.device,
                        &options.replicas, &options.local_process, &options.transport.process,
                        &options.transport.processes, &options.transport.context, &checks, &rounds,
                        &refuses, &overflow, &options.disabled_passes, &volatile_ids,
                        &options.cache_dir, &options.profile_dir, &watching.on_progress,
                        &watching.on_program, &watching.on_source, &triple))
    return NULL;
  if (!*options.cache_dir) options.cache_dir = NULL;
  if (!*options.profile_dir) options.profile_dir = NULL;
  options.check_floating_point = checks;
  options.stochastic_rounding = rounds;
  options.refuse_ambiguous_writes = refuses;
  options.float16_overflow = (trm_overflow)overflow;
  if (watching.on_progress != Py_None) options.on_progress = on_progress;
  if (watching.on_program != Py_None) options.on_program = on_program;
  if (watching.on_source != Py_None) options.on_source = on_source;
  PyObject *keeper = PyList_New(0);
  if (keeper) options.volatile_variables = bind_ids(keeper, volatile_ids, &options.volatile_count);
  trm_call call;
  trm_variants *variants = NULL;
  if (!keeper || !options.volatile_variables ||
      (triple != Py_None && !(variants = bind_to_call(keeper, triple, &call)))) {
    Py_XDECREF(keeper);
    return NULL;
  }
  trm_session *session = NULL;
  int64_t number = 0, dropped = 0;
  PyThreadState *thread = PyEval_SaveThread();
  trm_status status = variants ? trm_variants_compile(variants, &call, module, &options, &session,
                                                      &number, &dropped)
                               : trm_session_create(module, &options, &session);
  PyEval_RestoreThread(thread);
  Py_DECREF(keeper);
  bind_raise_interruption();
  if (bind_failed(status)) return NULL;
  PyObject *capsule = PyErr_Occurred() ? NULL : PyCapsule_New(session, capsule_name, free_session);
  if (!capsule) trm_session_free(session);
  return Py_BuildValue("NLL", capsule, (long long)number, (long long)dropped);
}

static PyObject *describe_session(PyObject *self, PyObject *capsule) {
  trm_session *session;
  trm_session_info info;
  if (!bind_to_session(capsule, &session)) return NULL;
  trm_session_describe(session, &info);
  PyObject *streams = PyTuple_New(info.stream_count);
  for (int i = 0; streams && i < info.stream_count; i++) {
    const trm_stream_info *stream = trm_session_stream(session, i);
    PyTuple_SetItem(
        streams, i,
        Py_BuildValue("NNN", bind_from_text(stream->name), bind_from_type(&stream->type),
                      PyBool_FromLong(stream->is_output)));
  }
  return Py_BuildValue("siiinNNN", info.device, info.replicas, info.threads, info.launch_count,
                       (Py_ssize_t)info.working_bytes, streams, PyBool_FromLong(info.is_random),
                       bind_from_text(info.guards));
}

/* The type of each stream, at the sizes that the session now has. */
static PyObject *stream_types(PyObject *self, PyObject *args) {
  trm_session *session;
  int first, count;
  if (!PyArg_ParseTuple(args, "O&ii", bind_to_session, &session, &first, &count)) return NULL;
  PyObject *types = PyTuple_New(count);
  for (int i = 0; types && i < count; i++) {
    const trm_stream_info *stream = trm_session_stream(session, first + i);
    PyObject *type = stream ? bind_from_type(&stream->type)
                            : PyErr_Format(PyExc_IndexError, "there is no stream %d", first + i);
    if (!type || PyTuple_SetItem(types, i, type)) Py_CLEAR(types);
  }
  return types;
}

/* The callback gets the replica, and a memoryview that it must not keep. */
static bool call_transfer(void *callback, int replica, void *tensor, size_t bytes) {
  PyGILState_STATE lock = PyGILState_Ensure();
  PyObject *result = PyObject_CallFunction(
      callback, "iN", replica, PyMemoryView_FromMemory(tensor, (Py_ssize_t)bytes, PyBUF_WRITE));
  Py_XDECREF(result);
  PyGILState_Release(lock);
  return result != NULL;
}

/* From (address, bytes), or a contiguous buffer, which `held` then holds. */
static bool to_memory(PyObject *object, bool is_written, trm_binding *out, Py_buffer *held) {
  held->obj = NULL;
  if (PyTuple_CheckExact(object) && PyTuple_Size(object) == 2) {
    *out = (trm_binding){.data = PyLong_AsVoidPtr(PyTuple_GetItem(object, 0)),
                         .bytes = PyLong_AsSize_t(PyTuple_GetItem(object, 1))};
    return !PyErr_Occurred();
  }
  if (PyObject_GetBuffer(object, held, is_written ? PyBUF_WRITABLE : PyBUF_SIMPLE)) return false;
  *out = (trm_binding){.data = held->buf, .bytes = (size_t)held->len};
  return true;
}

typedef struct {
  int direction;
  trm_tape *tape;
} pass;

/* The whole program, unless given one pass. */
static bool run_bound(trm_session *session, const pass *one, const trm_binding *bindings,
                      int count) {
  PyThreadState *thread = PyEval_SaveThread();
  trm_status status =
      one ? trm_session_run_pass(session, (trm_direction)one->direction, one->tape, bindings, count)
          : trm_session_run(session, bindings, count);
  PyEval_RestoreThread(thread);
  bool failed = bind_raise_interruption();
  failed |= bind_failed(status);
  return !failed;
}

bool bind_run(trm_session *session, const trm_binding *bindings, int count) {
  return run_bound(session, NULL, bindings, count);
}

static PyObject *run_on(trm_session *session, const pass *one, PyObject *tuple) {
  int count = (int)PyTuple_Size(tuple), bound = 0;
  if (count < 0) return NULL;
  Py_buffer *held = PyMem_Calloc((size_t)count + 1, sizeof(Py_buffer) + sizeof(trm_binding));
  if (!held) return PyErr_NoMemory();
  trm_binding *bindings = (trm_binding *)(held + count);
  for (; bound < count; bound++) {
    PyObject *item = PyTuple_GetItem(tuple, bound);
    const trm_stream_info *stream = trm_session_stream(session, bound);
    if (PyCallable_Check(item))
      bindings[bound] = (trm_binding){.transfer = call_transfer, .context = item};
    else if (!to_memory(item, stream && stream->is_output, &bindings[bound], &held[bound]))
      break;
  }
  bool failed = bound < count || !run_bound(session, one, bindings, count);
  for (int i = 0; i < bound; i++) PyBuffer_Release(&held[i]);
  PyMem_Free(held);
  return failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *run(PyObject *self, PyObject *const *args, Py_ssize_t arg_count) {
  trm_session *session;
  if (arg_count != 2) return PyErr_Format(PyExc_TypeError, "run takes a session and a tuple");
  return bind_to_session(args[0], &session) ? run_on(session, NULL, args[1]) : NULL;
}

static void free_tape(PyObject *capsule) {
  trm_tape_free(PyCapsule_GetPointer(capsule, tape_name));
}

static PyObject *tape_create(PyObject *self, PyObject *unused) {
  trm_tape *tape;
  if (bind_failed(trm_tape_create(&tape))) return NULL;
  PyObject *capsule = PyCapsule_New(tape, tape_name, free_tape);
  if (!capsule) trm_tape_free(tape);
  return capsule;
}

static PyObject *run_pass(PyObject *self, PyObject *args) {
  trm_session *session;
  pass one = {0};
  PyObject *tape, *bindings;
  if (!PyArg_ParseTuple(args, "O&iOO", bind_to_session, &session, &one.direction, &tape,
                        &bindings) ||
      (tape != Py_None && !(one.tape = PyCapsule_GetPointer(tape, tape_name))))
    return NULL;
  return run_on(session, &one, bindings);
}

static PyObject *copy_variable(PyObject *self, PyObject *args) {
  trm_session *session;
  int variable, replica, reads;
  PyObject *object;
  trm_binding memory;
  Py_buffer held;
  if (!PyArg_ParseTuple(args, "O&iiOp", bind_to_session, &session, &variable, &replica, &object,
                        &reads) ||
      !to_memory(object, reads, &memory, &held))
    return NULL;
  PyThreadState *thread = PyEval_SaveThread();
  trm_status status =
      reads ? trm_session_read_variable(session, variable, replica, memory.data, memory.bytes)
            : trm_session_write_variable(session, variable, replica, memory.data, memory.bytes);
  PyEval_RestoreThread(thread);
  PyBuffer_Release(&held);
  return bind_failed(status) ? NULL : Py_NewRef(Py_None);
}

/* Sets the state if one is given, and returns it. */
static PyObject *random_state(PyObject *self, PyObject *args) {
  trm_session *session;
  unsigned long long seed = 0, draws = 0;
  if (!PyArg_ParseTuple(args, "O&|(KK)", bind_to_session, &session, &seed, &draws)) return NULL;
  trm_random_state state = {seed, draws};
  bool sets = PyTuple_Size(args) > 1;
  PyThreadState *thread = PyEval_SaveThread();
  if (sets)
    trm_session_set_random_state(session, &state);
  else
    trm_session_get_random_state(session, &state);
  PyEval_RestoreThread(thread);
  return Py_BuildValue("KK", (unsigned long long)state.seed, (unsigned long long)state.draws);
}

PyMethodDef bind_session_methods[] = {
    {"session_create", session_create, METH_VARARGS, NULL},
    {"describe_session", describe_session, METH_O, NULL},
    {"stream_types", stream_types, METH_VARARGS, NULL},
    {"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL, NULL},
    {"tape_create", tape_create, METH_NOARGS, NULL},
    {"run_pass", run_pass, METH_VARARGS, NULL},
    {"copy_variable", copy_variable, METH_VARARGS, NULL},
    {"random_state", random_state, METH_VARARGS, NULL},
    {0},
};
