/* tremula/runner.h. A tensor is (type, buffer), a sequence a list of those, and an absent value
 * None. Running releases the interpreter lock. */
#include "binding.h"

static const char capsule_name[] = "tremula.Runner";

static void free_runner(PyObject *capsule) {
  trm_runner_free(PyCapsule_GetPointer(capsule, capsule_name));
}

static int to_runner(PyObject *capsule, void *out_runner) {
  return (*(trm_runner **)out_runner = PyCapsule_GetPointer(capsule, capsule_name)) != NULL;
}

static PyObject *create(PyObject *self, PyObject *args) {
  trm_onnx_model *model;
  trm_session_options options = {.should_stop = bind_should_stop};
  trm_runner *runner;
  if (!PyArg_ParseTuple(args, "O&zzi", bind_to_model, &model, &options.device,
                        &options.disabled_passes, &options.threads) ||
      bind_failed(trm_runner_create(model, &options, &runner)))
    return NULL;
  PyObject *capsule = PyCapsule_New(runner, capsule_name, free_runner);
  if (!capsule) trm_runner_free(runner);
  return capsule;
}

/* The memory of one of a run's tensors. It keeps the output that the tensor is, or is in. */
typedef struct {
  PyObject_HEAD const trm_value *tensor;
  PyObject *output;
} memory;

static int get_buffer(PyObject *self, Py_buffer *view, int flags) {
  const trm_value *tensor = ((memory *)self)->tensor;
  return PyBuffer_FillInfo(view, self, tensor->data, (Py_ssize_t)trm_type_bytes(&tensor->type),
                           false, flags);
}

static void free_memory(PyObject *self) {
  PyObject *class = (PyObject *)Py_TYPE(self);
  Py_XDECREF(((memory *)self)->output);
  PyObject_Free(self);
  Py_DECREF(class);
}

static PyObject *memory_of(const trm_value *tensor, PyObject *output) {
  static PyType_Slot slots[] = {{Py_bf_getbuffer, get_buffer}, {Py_tp_dealloc, free_memory}, {0}};
  static PyType_Spec spec = {"tremula.Memory", sizeof(memory), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  static PyObject *class;
  if (!class) class = PyType_FromSpec(&spec);
  memory *own = class ? (memory *)PyType_GenericAlloc((PyTypeObject *)class, 0) : NULL;
  if (!own) return NULL;
  own->tensor = tensor;
  own->output = Py_NewRef(output);
  return (PyObject *)own;
}

static PyObject *from_value(const trm_value *value, PyObject *output) {
  if (value->kind == TRM_VALUE_NONE) return Py_NewRef(Py_None);
  if (value->kind == TRM_VALUE_TENSOR)
    return Py_BuildValue("NN", bind_from_type(&value->type), memory_of(value, output));
  PyObject *items = PyList_New(value->count);
  for (int i = 0; items && i < value->count; i++) {
    PyObject *item = from_value(value->items[i], output);
    if (!item || PyList_SetItem(items, i, item)) Py_CLEAR(items);
  }
  return items;
}

static void free_output(PyObject *capsule) { trm_value_free(PyCapsule_GetPointer(capsule, NULL)); }

/* Takes the outputs, whether or not it fails. */
static PyObject *from_outputs(trm_value **outputs, int count) {
  PyObject *list = PyList_New(count);
  for (int i = 0; i < count; i++) {
    PyObject *output = list ? PyCapsule_New(outputs[i], NULL, free_output) : NULL;
    PyObject *item = output ? from_value(outputs[i], output) : NULL;
    if (!output) trm_value_free(outputs[i]);
    if (!item || PyList_SetItem(list, i, item)) Py_CLEAR(list);
    Py_XDECREF(output);
  }
  return list;
}

/* `keeper` holds the buffers. */
static bool to_value(PyObject *object, PyObject *keeper, bool is_item, trm_value *out) {
  *out = (trm_value){.kind = TRM_VALUE_NONE};
  if (object == Py_None) return true;
  if (PyList_Check(object) && !is_item) {
    int count = (int)PyList_Size(object);
    trm_value *items = bind_alloc(keeper, count, sizeof *items);
    const trm_value **pointers = items ? bind_alloc(keeper, count, sizeof(trm_value *)) : NULL;
    for (int i = 0; pointers && i < count; i++) {
      if (!to_value(PyList_GetItem(object, i), keeper, true, &items[i])) return false;
      pointers[i] = &items[i];
    }
    *out = (trm_value){.kind = TRM_VALUE_SEQUENCE, .count = count, .items = pointers};
    return pointers;
  }
  PyObject *array;
  Py_buffer view;
  out->kind = TRM_VALUE_TENSOR;
  if (!PyArg_ParseTuple(object, "O&O", bind_to_type, &out->type, &array) ||
      PyObject_GetBuffer(array, &view, PyBUF_SIMPLE))
    return false;
  out->data = view.buf; /* An array that others refer to, as the caller does, cannot move. */
  PyBuffer_Release(&view);
  return true;
}

static PyObject *run(PyObject *self, PyObject *args) {
  trm_runner *runner;
  PyObject *given, *keeper, *results = NULL;
  int output_count;
  if (!PyArg_ParseTuple(args, "O&O!i", to_runner, &runner, &PyList_Type, &given, &output_count) ||
      !(keeper = PyList_New(0)))
    return NULL;
  int count = (int)PyList_Size(given), taken = 0;
  trm_value *inputs = bind_alloc(keeper, count, sizeof *inputs);
  trm_value **outputs = inputs ? bind_alloc(keeper, output_count, sizeof(trm_value *)) : NULL;
  while (outputs && taken < count &&
         to_value(PyList_GetItem(given, taken), keeper, false, &inputs[taken]))
    taken++;
  if (outputs && taken == count) {
    PyThreadState *thread = PyEval_SaveThread();
    trm_status status = trm_runner_run(runner, inputs, count, outputs, output_count);
    PyEval_RestoreThread(thread);
    if (!status) results = from_outputs(outputs, output_count);
    if (bind_raise_interruption()) Py_CLEAR(results);
    bind_failed(status);
  }
  Py_DECREF(keeper);
  return results;
}

static PyObject *compilations(PyObject *self, PyObject *capsule) {
  trm_runner *runner;
  trm_runner_info info;
  if (!to_runner(capsule, &runner)) return NULL;
  PyThreadState *thread = PyEval_SaveThread();
  trm_status status = trm_runner_describe(runner, &info);
  PyEval_RestoreThread(thread);
  return bind_failed(status) ? NULL : PyLong_FromLongLong(info.compilations);
}

static void keep_text(void *out_text, const char *text) {
  PyGILState_STATE lock = PyGILState_Ensure();
  *(PyObject **)out_text = bind_from_text(text);
  PyGILState_Release(lock);
}

static PyObject *explain(PyObject *self, PyObject *capsule) {
  trm_runner *runner;
  PyObject *text = NULL;
  if (!to_runner(capsule, &runner)) return NULL;
  PyThreadState *thread = PyEval_SaveThread();
  trm_status status = trm_runner_explain(runner, keep_text, &text);
  PyEval_RestoreThread(thread);
  return bind_failed(status) ? NULL : text;
}

PyMethodDef bind_runner_methods[] = {
    {"runner_create", create, METH_VARARGS, NULL},
    {"runner_run", run, METH_VARARGS, NULL},
    {"runner_compilations", compilations, METH_O, NULL},
    {"runner_explain", explain, METH_O, NULL},
    {0},
};
