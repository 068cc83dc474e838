/* A whole call of a session on PyTorch's tensors. A small model runs for microseconds, so each step
 * of the interpreter round it would show. */
#include <time.h>

#include "binding.h"

enum { MOST_STREAMS = 64 };
enum { SHAPE, DTYPE, IS_CPU, IS_CONTIGUOUS, DATA_PTR, NAME_COUNT };
static PyObject *names[NAME_COUNT];

static bool intern_names(void) {
  static const char *const texts[] = {"shape", "dtype", "is_cpu", "is_contiguous", "data_ptr"};
  for (int i = 0; i < NAME_COUNT; i++)
    if (!names[i] && !(names[i] = PyUnicode_InternFromString(texts[i]))) return false;
  return true;
}

/* Takes the reference to `value`, which may be NULL. */
static bool equals(PyObject *value, PyObject *expected) {
  bool is_equal = value && PyObject_RichCompareBool(value, expected, Py_EQ) > 0;
  Py_XDECREF(value);
  return is_equal;
}

static PyObject *call_method(PyObject *object, int name) {
  return PyObject_CallMethodObjArgs(object, names[name], NULL);
}

static bool bind_tensor(PyObject *tensor, PyObject *bytes, trm_binding *out) {
  PyObject *address = call_method(tensor, DATA_PTR);
  if (!address) return false;
  *out = (trm_binding){PyLong_AsVoidPtr(address), PyLong_AsSize_t(bytes)};
  Py_DECREF(address);
  return !PyErr_Occurred();
}

/* `form` is (class, shape, dtype, bytes). */
static bool bind_input(PyObject *x, PyObject *form, trm_binding *out) {
  return PyObject_IsInstance(x, PyTuple_GetItem(form, 0)) > 0 &&
         equals(PyObject_GetAttr(x, names[SHAPE]), PyTuple_GetItem(form, 1)) &&
         equals(PyObject_GetAttr(x, names[DTYPE]), PyTuple_GetItem(form, 2)) &&
         equals(PyObject_GetAttr(x, names[IS_CPU]), Py_True) &&
         equals(call_method(x, IS_CONTIGUOUS), Py_True) &&
         bind_tensor(x, PyTuple_GetItem(form, 3), out);
}

static bool note_time(PyObject *times, Py_ssize_t index) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  PyObject *seconds = PyFloat_FromDouble((double)now.tv_sec + (double)now.tv_nsec * 1e-9);
  return seconds && !PyList_SetItem(times, index, seconds);
}

/* call_with_tensors(session, tests, inputs, outputs, times, args) gives a list of new tensors; or
 * None, having done nothing, unless each test passes and `args` have the `inputs`' forms.
 *
 * A test is a function and what it must give. An output is a function that makes it, and its bytes.
 * The run's start and end go into the list `times`. */
static PyObject *call_with_tensors(PyObject *self, PyObject *const *given, Py_ssize_t count) {
  trm_session *session;
  if (count != 6) return PyErr_Format(PyExc_TypeError, "call_with_tensors takes 6 arguments");
  if (!intern_names() || !bind_to_session(given[0], &session)) return NULL;
  PyObject *tests = given[1], *inputs = given[2], *outputs = given[3], *times = given[4];
  Py_ssize_t taken = PyTuple_Size(inputs), made = PyTuple_Size(outputs);
  trm_binding bindings[MOST_STREAMS];
  bool fits = PyTuple_Size(given[5]) == taken && taken + made <= MOST_STREAMS && !PyErr_Occurred();
  for (Py_ssize_t i = 0; fits && i < PyTuple_Size(tests); i++) {
    PyObject *test = PyTuple_GetItem(tests, i);
    fits = equals(PyObject_CallNoArgs(PyTuple_GetItem(test, 0)), PyTuple_GetItem(test, 1));
  }
  for (Py_ssize_t i = 0; fits && i < taken; i++)
    fits = bind_input(PyTuple_GetItem(given[5], i), PyTuple_GetItem(inputs, i), &bindings[i]);
  if (!fits) return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);

  PyObject *results = PyList_New(made);
  for (Py_ssize_t i = 0; results && i < made; i++) {
    PyObject *output = PyTuple_GetItem(outputs, i);
    PyObject *y = PyObject_CallNoArgs(PyTuple_GetItem(output, 0));
    if (!y || PyList_SetItem(results, i, y) ||
        !bind_tensor(y, PyTuple_GetItem(output, 1), &bindings[taken + i]))
      Py_CLEAR(results);
  }
  if (results && !(note_time(times, 0) && bind_run(session, bindings, (int)(taken + made)) &&
                   note_time(times, 1)))
    Py_CLEAR(results);
  return results;
}

PyMethodDef bind_calls_methods[] = {
    {"call_with_tensors", (PyCFunction)(void (*)(void))call_with_tensors, METH_FASTCALL, NULL},
    {0},
};
