/* The C API's constants, under their own names, and its tables of element types and ops. */
#include "binding.h"

/* The build lists every enumerator of the public headers. */
static const struct {
  const char *name;
  long value;
} enumerators[] = {
#define TRM_ENUMERATOR(name) {#name, name},
#include "enumerators.inc"
#undef TRM_ENUMERATOR
};

bool bind_add_constants(PyObject *module) {
  for (size_t i = 0; i < sizeof enumerators / sizeof *enumerators; i++)
    if (PyModule_AddIntConstant(module, enumerators[i].name, enumerators[i].value)) return false;
  PyObject *step = PyLong_FromUnsignedLongLong(TRM_SEED_STEP);
  bool added = !PyModule_AddObjectRef(module, "TRM_SEED_STEP", step);
  Py_XDECREF(step);
  return added;
}

static PyObject *dtype_name(PyObject *self, PyObject *args) {
  int code;
  if (!PyArg_ParseTuple(args, "i", &code)) return NULL;
  return bind_from_text(trm_dtype_name((trm_dtype)code));
}

static PyObject *op_type_name(PyObject *self, PyObject *args) {
  int index;
  return PyArg_ParseTuple(args, "i", &index) ? bind_from_text(trm_op_type_name(index)) : NULL;
}

static PyObject *op_type_traits(PyObject *self, PyObject *args) {
  const char *type;
  unsigned traits;
  if (!PyArg_ParseTuple(args, "s", &type)) return NULL;
  return bind_failed(trm_op_type_traits(type, &traits)) ? NULL : PyLong_FromUnsignedLong(traits);
}

PyMethodDef bind_constants_methods[] = {
    {"dtype_name", dtype_name, METH_VARARGS, NULL},
    {"op_type_name", op_type_name, METH_VARARGS, NULL},
    {"op_type_traits", op_type_traits, METH_VARARGS, NULL},
    {0},
};
