/* tremula/sizes.h. A call is (kind, given): bytes, and a tuple of integers. */
#include "binding.h"

static const char capsule_name[] = "tremula.Variants";

static int64_t *to_sizes(PyObject *keeper, PyObject *tuple, int *out_count) {
  Py_ssize_t count = PyTuple_Size(tuple);
  int64_t *sizes = count < 0 ? NULL : bind_alloc(keeper, count, sizeof *sizes);
  for (Py_ssize_t i = 0; sizes && i < count; i++)
    if (!PyArg_Parse(PyTuple_GetItem(tuple, i), "L", &sizes[i])) return NULL;
  *out_count = (int)count;
  return sizes;
}

static PyObject *give_size(PyObject *self, PyObject *args) {
  trm_module *module;
  int slot, varies;
  long long value;
  const char *name;
  trm_size size;
  if (!PyArg_ParseTuple(args, "O&iLps", bind_to_module, &module, &slot, &value, &varies, &name) ||
      bind_failed(trm_module_give_size(module, slot, value, varies, name, &size)))
    return NULL;
  return PyLong_FromLongLong(size);
}

static PyObject *size_apply(PyObject *self, PyObject *args) {
  trm_module *module;
  int fn;
  long long a, b;
  trm_size size;
  if (!PyArg_ParseTuple(args, "O&iLL", bind_to_module, &module, &fn, &a, &b) ||
      bind_failed(trm_size_apply(module, (trm_size_fn)fn, a, b, &size)))
    return NULL;
  return PyLong_FromLongLong(size);
}

static PyObject *size_is_expression(PyObject *self, PyObject *args) {
  trm_module *module;
  long long size;
  if (!PyArg_ParseTuple(args, "O&L", bind_to_module, &module, &size)) return NULL;
  return PyBool_FromLong(trm_size_is_expression(module, size));
}

static PyObject *add_sizes(PyObject *self, PyObject *args) {
  trm_module *module;
  int graph, count, tensor;
  PyObject *tuple, *keeper;
  if (!PyArg_ParseTuple(args, "O&iO", bind_to_module, &module, &graph, &tuple) ||
      !(keeper = PyList_New(0)))
    return NULL;
  const int64_t *sizes = to_sizes(keeper, tuple, &count);
  bool added = sizes && !bind_failed(trm_graph_add_sizes(
                            module, graph, &(trm_type){TRM_INT64, 1, {count}}, sizes, &tensor));
  Py_DECREF(keeper);
  return added ? PyLong_FromLong(tensor) : NULL;
}

static void free_variants(PyObject *capsule) {
  trm_variants_free(PyCapsule_GetPointer(capsule, capsule_name));
}

static PyObject *variants_create(PyObject *self, PyObject *unused) {
  trm_variants *variants;
  if (bind_failed(trm_variants_create(&variants))) return NULL;
  PyObject *capsule = PyCapsule_New(variants, capsule_name, free_variants);
  if (!capsule) trm_variants_free(variants);
  return capsule;
}

trm_variants *bind_to_call(PyObject *keeper, PyObject *triple, trm_call *out_call) {
  PyObject *capsule, *given;
  Py_ssize_t kind_bytes;
  if (!PyArg_ParseTuple(triple, "Oy#O", &capsule, &out_call->kind, &kind_bytes, &given))
    return NULL;
  out_call->kind_bytes = (size_t)kind_bytes;
  out_call->given = to_sizes(keeper, given, &out_call->given_count);
  return out_call->given ? PyCapsule_GetPointer(capsule, capsule_name) : NULL;
}

static PyObject *variants_find(PyObject *self, PyObject *args) {
  PyObject *triple, *keeper;
  long long after;
  if (!PyArg_ParseTuple(args, "O!L", &PyTuple_Type, &triple, &after) || !(keeper = PyList_New(0)))
    return NULL;
  trm_call call;
  int64_t number;
  trm_variants *variants = bind_to_call(keeper, triple, &call);
  bool failed = !variants || bind_failed(trm_variants_find(variants, &call, after, &number));
  Py_DECREF(keeper);
  return failed ? NULL : PyLong_FromLongLong(number);
}

PyMethodDef bind_sizes_methods[] = {
    {"give_size", give_size, METH_VARARGS, NULL},
    {"size_apply", size_apply, METH_VARARGS, NULL},
    {"size_is_expression", size_is_expression, METH_VARARGS, NULL},
    {"add_sizes", add_sizes, METH_VARARGS, NULL},
    {"variants_create", variants_create, METH_NOARGS, NULL},
    {"variants_find", variants_find, METH_VARARGS, NULL},
    {0},
};
