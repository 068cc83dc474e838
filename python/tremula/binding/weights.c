/* tremula/weights.h, and the calls of a session that take weights. Those wait for any run in
 * progress, which may itself need the interpreter, so they release its lock. */
#include "binding.h"

static const char capsule_name[] = "tremula.Weight";

static void free_weight(PyObject *capsule) {
  trm_weight_free(PyCapsule_GetPointer(capsule, capsule_name));
}

static int to_weight(PyObject *capsule, void *out_weight) {
  return (*(trm_weight **)out_weight = PyCapsule_GetPointer(capsule, capsule_name)) != NULL;
}

static PyObject *from_weight(trm_weight *weight) {
  PyObject *capsule = PyCapsule_New(weight, capsule_name, free_weight);
  if (!capsule) trm_weight_free(weight);
  return capsule;
}

static PyObject *weight_borrow(PyObject *self, PyObject *args) {
  unsigned long long address, bytes;
  trm_weight *weight;
  if (!PyArg_ParseTuple(args, "KK", &address, &bytes) ||
      bind_failed(trm_weight_borrow((void *)(uintptr_t)address, bytes, &weight)))
    return NULL;
  return from_weight(weight);
}

static PyObject *weight_touch(PyObject *self, PyObject *capsule) {
  trm_weight *weight;
  if (!to_weight(capsule, &weight)) return NULL;
  trm_weight_touch(weight);
  return Py_NewRef(Py_None);
}

static PyObject *session_attach(PyObject *self, PyObject *args) {
  trm_session *session;
  trm_weight *weight;
  int variable, replica;
  if (!PyArg_ParseTuple(args, "O&iiO&", bind_to_session, &session, &variable, &replica, to_weight,
                        &weight))
    return NULL;
  PyThreadState *thread = PyEval_SaveThread();
  trm_status status = trm_session_attach(session, variable, replica, weight);
  PyEval_RestoreThread(thread);
  return bind_failed(status) ? NULL : Py_NewRef(Py_None);
}

static PyObject *session_weight(PyObject *self, PyObject *args) {
  trm_session *session;
  trm_weight *weight;
  int variable, replica;
  if (!PyArg_ParseTuple(args, "O&ii", bind_to_session, &session, &variable, &replica)) return NULL;
  PyThreadState *thread = PyEval_SaveThread();
  trm_status status = trm_session_weight(session, variable, replica, &weight);
  PyEval_RestoreThread(thread);
  return bind_failed(status) ? NULL : from_weight(weight);
}

static PyObject *session_fetch(PyObject *self, PyObject *capsule) {
  trm_session *session;
  if (!bind_to_session(capsule, &session)) return NULL;
  PyThreadState *thread = PyEval_SaveThread();
  trm_status status = trm_session_fetch(session);
  PyEval_RestoreThread(thread);
  return bind_failed(status) ? NULL : Py_NewRef(Py_None);
}

static PyObject *describe_variable(PyObject *self, PyObject *args) {
  trm_session *session;
  trm_variable_info info;
  int variable;
  if (!PyArg_ParseTuple(args, "O&i", bind_to_session, &session, &variable) ||
      bind_failed(trm_session_describe_variable(session, variable, &info)))
    return NULL;
  return Py_BuildValue("NNN", PyBool_FromLong(info.is_written), PyBool_FromLong(info.is_prepared),
                       PyBool_FromLong(info.is_on_device));
}

PyMethodDef bind_weights_methods[] = {
    {"weight_borrow", weight_borrow, METH_VARARGS, NULL},
    {"weight_touch", weight_touch, METH_O, NULL},
    {"session_attach", session_attach, METH_VARARGS, NULL},
    {"session_weight", session_weight, METH_VARARGS, NULL},
    {"session_fetch", session_fetch, METH_O, NULL},
    {"describe_variable", describe_variable, METH_VARARGS, NULL},
    {0},
};
