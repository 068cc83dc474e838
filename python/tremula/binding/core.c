/* The module itself, errors, and the conversions that every part uses. */
#include <string.h>

#include "binding.h"

static PyObject *error_class;

PyObject *bind_from_text(const char *text) {
  if (!text) return Py_NewRef(Py_None);
  return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace");
}

bool bind_failed(trm_status status) {
  if (!status) return false;
  if (!PyErr_Occurred()) {
    PyObject *error =
        PyObject_CallFunction(error_class, "Ni", bind_from_text(trm_status_message(status)),
                              (int)trm_status_code(status));
    if (error) PyErr_SetObject(error_class, error);
    Py_XDECREF(error);
  }
  trm_status_free(status);
  return true;
}

int bind_to_type(PyObject *pair, void *out_type) {
  trm_type *type = out_type;
  int dtype;
  PyObject *dims;
  if (!PyArg_ParseTuple(pair, "iO!", &dtype, &PyTuple_Type, &dims)) return 0;
  /* The core refuses a rank over its limit before it reads any size. */
  *type = (trm_type){(trm_dtype)dtype, (int)PyTuple_Size(dims), {0}};
  for (int i = 0; i < type->rank && i < TRM_MAX_RANK && !PyErr_Occurred(); i++)
    type->dims[i] = PyLong_AsLongLong(PyTuple_GetItem(dims, i));
  return !PyErr_Occurred();
}

PyObject *bind_from_type(const trm_type *type) {
  PyObject *dims = PyTuple_New(type->rank);
  for (int i = 0; dims && i < type->rank; i++)
    PyTuple_SetItem(dims, i, PyLong_FromLongLong(type->dims[i]));
  return Py_BuildValue("iN", (int)type->dtype, dims);
}

void *bind_alloc(PyObject *keeper, Py_ssize_t count, size_t size) {
  size_t bytes = ((size_t)count + 1) * size;
  PyObject *block = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)bytes);
  void *memory =
      block && !PyList_Append(keeper, block) ? memset(PyByteArray_AsString(block), 0, bytes) : NULL;
  Py_XDECREF(block);
  return memory;
}

int32_t *bind_ids(PyObject *keeper, PyObject *tuple, int *out_count) {
  Py_ssize_t count = PyTuple_Size(tuple);
  int32_t *ids = count < 0 ? NULL : bind_alloc(keeper, count, sizeof *ids);
  for (Py_ssize_t i = 0; ids && i < count; i++)
    if (!PyArg_Parse(PyTuple_GetItem(tuple, i), "i", &ids[i])) return NULL;
  *out_count = (int)count;
  return ids;
}

static PyObject *version(PyObject *self, PyObject *unused) { return bind_from_text(trm_version()); }

/* Importing tremula._errors, as the package does, calls this. */
static PyObject *set_error_class(PyObject *self, PyObject *class) {
  Py_XDECREF(error_class);
  error_class = Py_NewRef(class);
  return Py_NewRef(Py_None);
}

static PyObject *use_nvidia_packages(PyObject *self, PyObject *bytes) {
  const char *folder = PyBytes_AsString(bytes);
  if (folder) trm_use_nvidia_packages(folder);
  return folder ? Py_NewRef(Py_None) : NULL;
}

PyMethodDef bind_core_methods[] = {
    {"use_nvidia_packages", use_nvidia_packages, METH_O, NULL},
    {"version", version, METH_NOARGS, NULL},
    {"set_error_class", set_error_class, METH_O, NULL},
    {0},
};

#define TRM_FAMILY(name) extern PyMethodDef bind_##name##_methods[];
#include "binding_parts.inc"
#undef TRM_FAMILY

PyMODINIT_FUNC PyInit__core(void) {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tremula._core", .m_size = -1};
  PyObject *module = PyModule_Create(&definition);
  if (module && !bind_add_constants(module)) Py_CLEAR(module);
#define TRM_FAMILY(name) \
  if (module && PyModule_AddFunctions(module, bind_##name##_methods)) Py_CLEAR(module);
#include "binding_parts.inc"
#undef TRM_FAMILY
  return module;
}
